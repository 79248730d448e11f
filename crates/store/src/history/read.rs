//! What is asked of history. Where there is no file yet, the answer is empty.

use anyhow::Result;
use rusqlite::{Connection, OptionalExtension, Params, params};
use serde::de::DeserializeOwned;
use vramscope_protocol::{
    Time,
    event::Event,
    past::{Logged, PastProcess},
    process_id::ProcessId,
    timeline::{Series, Subject, Timeline},
};

use super::{History, milliseconds, points, seconds};

/// The latest so many are returned.
const MAX_EVENTS: u32 = 5000;
/// Events that are not phases are preferred among so many. Looking further back would take seconds in a long job.
const SCANNED_EVENTS: u32 = 100_000;
const MAX_ROWS: u32 = 1000;

/// What a newer version wrote, and this one cannot read, is left out.
fn bodies<T: DeserializeOwned>(connection: &Connection, select: &str, values: impl Params) -> Result<Vec<T>> {
    let texts = connection.prepare(select)?.query_map(values, |row| row.get(0))?.collect::<Result<Vec<String>, _>>()?;
    Ok(texts.iter().filter_map(|text| serde_json::from_str(text).ok()).collect())
}

impl History {
    /// A process's timelines or, without one, the devices'.
    pub fn timelines(&self, process: Option<ProcessId>, since: Time, until: Time) -> Result<Vec<Series>> {
        let Some(connection) = self.existing()? else { return Ok(Vec::new()) };
        let view = connection.unchecked_transaction()?;
        let mut select = view.prepare("SELECT key, device FROM series WHERE process = ? ORDER BY device")?;
        let keys =
            select.query_map([process.map_or(String::new(), String::from)], |row| Ok((row.get(0)?, row.get(1)?)))?;
        let series = |row: rusqlite::Result<(i64, i64)>| {
            let (key, device) = row?;
            let points = Timeline(points::view(&view, key, since, until)?);
            Ok(Series { subject: Subject { process, device: device.try_into().ok() }, points })
        };
        keys.map(series).collect()
    }

    pub fn events(&self, process: Option<ProcessId>, since: Time, until: Time) -> Result<Vec<Event>> {
        let Some(connection) = self.existing()? else { return Ok(Vec::new()) };
        let whose = if process.is_some() { "process = ?1" } else { "?1 IS NULL" };
        let select = format!(
            "SELECT body FROM (SELECT body, time FROM events WHERE {whose} AND time BETWEEN ?2 AND ?3 \
             ORDER BY time DESC LIMIT {SCANNED_EVENTS}) ORDER BY body ->> 'kind' IN ('phase', 'dropped'), time DESC LIMIT ?4"
        );
        bodies(
            &connection,
            &select,
            params![process.map(String::from), milliseconds(since), milliseconds(until), MAX_EVENTS],
        )
    }

    /// Those that have gone, and lived at some moment in that time.
    pub fn past_processes(&self, process: Option<ProcessId>, since: Time, until: Time) -> Result<Vec<PastProcess>> {
        let Some(connection) = self.existing()? else { return Ok(Vec::new()) };
        let whose = if process.is_some() { "id = ?1" } else { "?1 IS NULL" };
        let select = format!(
            "SELECT json_set(body, '$.first_seen', first_seen / 1e3, '$.last_seen', last_seen / 1e3, '$.peak_bytes', peak_bytes) \
             FROM processes WHERE {whose} AND last_seen >= ?2 AND first_seen <= ?3 ORDER BY last_seen DESC LIMIT ?4"
        );
        bodies(
            &connection,
            &select,
            params![process.map(String::from), milliseconds(since), milliseconds(until), MAX_ROWS],
        )
    }

    pub fn logged(&self, process: Option<ProcessId>, since: Time, until: Time) -> Result<Vec<Logged>> {
        let Some(connection) = self.existing()? else { return Ok(Vec::new()) };
        let select = "SELECT json_set(json_remove(body, '$.report'), '$.id', action) FROM log \
                      WHERE (?1 IS NULL OR body ->> 'process' = ?1) AND time BETWEEN ?2 AND ?3 ORDER BY time DESC LIMIT ?4";
        bodies(
            &connection,
            select,
            params![process.map(String::from), milliseconds(since), milliseconds(until), MAX_ROWS],
        )
    }

    /// When a server last saw the process, and since when it had then been idle.
    pub fn idleness(&self, process: ProcessId) -> Result<Option<(Time, Option<Time>)>> {
        let Some(connection) = self.existing()? else { return Ok(None) };
        let select = "SELECT seen, idle_since FROM clock, processes WHERE id = ? AND last_seen IS NULL";
        let row = |row: &rusqlite::Row| Ok((seconds(row.get(0)?), row.get::<_, Option<i64>>(1)?.map(seconds)));
        Ok(connection.query_row(select, [process.to_string()], row).optional()?)
    }
}
