//! Writes batches of samples, rolls them up, and keeps the file within its limit.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use rusqlite::{Connection, TransactionBehavior, params};
use vramscope_protocol::{
    MIB, Time,
    event::Event,
    process::Process,
    process_id::ProcessId,
    timeline::{Point, Subject},
};

use super::{
    History, damaged,
    events::insert_event,
    log, milliseconds, peaks,
    points::{self, TIERS},
    seconds,
};

/// A process's row is rewritten this often, and whenever its idleness changes.
const REWRITE_SECONDS: f64 = 60.0;
/// Past this share of the limit, all that is kept is cut to `SHORTER` of its age, again and again.
const NEARLY_FULL: f64 = 0.85;
const SHORTER: f64 = 0.8;
const MAX_LOGGED: u32 = 100_000;
/// A report takes a few kilobytes, so older entries keep only their outcome.
const MAX_REPORTS: u32 = 2000;
/// The write-ahead file is cut back to this after a large change.
const WAL_BYTES: u64 = 4 * MIB;

/// What has happened since the last batch.
#[derive(Default)]
pub struct Batch {
    pub time: Time,
    pub points: Vec<(Subject, Vec<Point>)>,
    pub processes: Vec<Process>,
    /// Those that came and went in between are here too.
    pub gone: Vec<Process>,
    pub events: Vec<Event>,
}

pub struct Writer {
    connection: Connection,
    limit_bytes: u64,
    /// When each living process's row was written, and the idleness in it.
    written: BTreeMap<ProcessId, (Time, Option<Time>)>,
}

/// Those of devices, and of processes that lived at `time` or later.
fn series_since(connection: &Connection, time: i64) -> Result<Vec<i64>> {
    let recent = "SELECT id FROM processes WHERE last_seen IS NULL OR last_seen >= ?";
    let mut select =
        connection.prepare_cached(&format!("SELECT key FROM series WHERE process = '' OR process IN ({recent})"))?;
    Ok(select.query_map([time], |row| row.get(0))?.collect::<Result<_, _>>()?)
}

fn series_key(connection: &Connection, subject: &Subject) -> Result<i64> {
    let names = (subject.process.map_or(String::new(), String::from), subject.device.map_or(-1, i64::from));
    connection
        .prepare_cached("INSERT OR IGNORE INTO series (process, device) VALUES (?, ?)")?
        .execute(names.clone())?;
    Ok(connection
        .prepare_cached("SELECT key FROM series WHERE process = ? AND device = ?")?
        .query_row(names, |row| row.get(0))?)
}

impl Writer {
    /// Checks the whole file, and closes what the last writer left open.
    pub fn open(history: &History, limit_bytes: u64) -> Result<Self> {
        let mut connection = history.connect()?;
        let verdict: String = connection.query_row("PRAGMA quick_check(1)", [], |row| row.get(0))?;
        if verdict != "ok" {
            return Err(damaged(verdict));
        }
        // Samples outlast a killed server this way too, and only a power cut loses the last of them.
        connection.execute_batch(&format!("PRAGMA synchronous = NORMAL; PRAGMA journal_size_limit = {WAL_BYTES}"))?;
        let change = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        let seen: i64 = change.query_row("SELECT seen FROM clock", [], |row| row.get(0))?;
        for series in series_since(&change, i64::MAX)? {
            // What was not seen is a gap, and not a flat line.
            points::insert(&change, 0, series, &[Point::total(seconds(seen + 1), None)])?;
        }
        change.execute("UPDATE processes SET last_seen = ?, idle_since = NULL WHERE last_seen IS NULL", [seen + 1])?;
        change.commit()?;
        Ok(Self { connection, limit_bytes, written: BTreeMap::new() })
    }

    pub fn write(&mut self, batch: &Batch) -> Result<()> {
        self.write_whole(batch).inspect_err(|_| self.written.clear())?;
        self.keep_within_limit(milliseconds(batch.time))
    }

    fn write_whole(&mut self, batch: &Batch) -> Result<()> {
        let change = self.connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        let now = milliseconds(batch.time);
        for (subject, points) in &batch.points {
            points::insert(&change, 0, series_key(&change, subject)?, points)?;
        }
        let living: BTreeSet<_> = batch.processes.iter().map(|process| process.id).collect();
        for process in batch.processes.iter().chain(batch.gone.iter().filter(|gone| !living.contains(&gone.id))) {
            let (id, is_living) = (process.id.to_string(), living.contains(&process.id));
            let is_current =
                |(then, idle): &(Time, _)| (batch.time - then).abs() < REWRITE_SECONDS && *idle == process.idle_since;
            if !(is_living && self.written.get(&process.id).is_some_and(is_current)) {
                let mut upsert = change.prepare_cached(
                    "INSERT INTO processes VALUES (?1, ?2, ?3, ?4, 0, ?5) \
                     ON CONFLICT DO UPDATE SET last_seen = ?3, idle_since = ?4, body = ?5",
                )?;
                let last_seen = (!is_living).then_some(now);
                let idle = process.idle_since.map(milliseconds);
                upsert.execute(params![id, now, last_seen, idle, serde_json::to_string(process)?])?;
                self.written.insert(process.id, (batch.time, process.idle_since));
            }
            let its = batch
                .points
                .iter()
                .filter(|(subject, _)| subject.process == Some(process.id) && subject.device.is_some());
            let peak: u64 = its.filter_map(|(_, points)| points.iter().map(Point::height).max()).sum();
            let mut raise =
                change.prepare_cached("UPDATE processes SET peak_bytes = ?2 WHERE id = ?1 AND peak_bytes < ?2")?;
            raise.execute(params![id, peak.max(process.known_bytes()) as i64])?;
        }
        self.written.retain(|id, _| living.contains(id));
        for event in &batch.events {
            insert_event(&change, event)?;
            log::note_event(
                &change,
                event,
                batch.processes.iter().chain(&batch.gone).find(|one| one.id == event.process),
            )?;
        }
        change.execute("UPDATE clock SET seen = ?", [now])?;
        if roll_up(&change, now)? {
            expire(&change, now, f64::INFINITY)?;
        }
        Ok(change.commit()?)
    }

    fn keep_within_limit(&mut self, now: i64) -> Result<()> {
        let used = "SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, pragma_freelist_count, pragma_page_size";
        let is_full = |connection: &Connection| {
            Ok::<_, anyhow::Error>(
                connection.query_row(used, [], |row| row.get::<_, f64>(0))? > NEARLY_FULL * self.limit_bytes as f64,
            )
        };
        if !is_full(&self.connection)? {
            return Ok(());
        }
        let change = self.connection.unchecked_transaction()?;
        let oldest: Option<i64> = change.query_row("SELECT min(first_seen) FROM processes", [], |row| row.get(0))?;
        let mut longest = seconds(now - oldest.unwrap_or(0).max(points::marks(&change)?[TIERS.len() - 1].0));
        while is_full(&change)? && longest > TIERS[1].0 {
            longest *= SHORTER;
            expire(&change, now, longest)?;
        }
        change.commit()?;
        // It gives back one page for each row that is read.
        Ok(self.connection.pragma_query(None, "incremental_vacuum", |_| Ok(()))?)
    }
}

/// Rolls up every step that has ended. True if one of five minutes or more had.
fn roll_up(connection: &Connection, now: i64) -> Result<bool> {
    let mut highest = 0;
    for (tier, (_, rolled_to)) in points::marks(connection)?.into_iter().enumerate().skip(1) {
        let ended = now - now % milliseconds(TIERS[tier].0);
        // They differ also where the clock was set back.
        if ended != rolled_to {
            for series in series_since(connection, rolled_to)? {
                points::insert(
                    connection,
                    tier,
                    series,
                    &points::between(connection, tier - 1, series, rolled_to, ended)?,
                )?;
            }
            connection.execute("UPDATE tiers SET rolled_to = ? WHERE tier = ?", [ended, tier as i64])?;
            highest = tier;
        }
    }
    Ok(highest > 1)
}

/// Deletes what is older than its tier keeps. Where the whole is cut to `longest` seconds, each tier is cut to a tenth
/// of the one above, if that is less than it keeps.
fn expire(connection: &Connection, now: i64, longest: f64) -> Result<()> {
    let marks = points::marks(connection)?;
    let mut kept = longest;
    for (tier, (kept_from, _)) in marks.iter().enumerate().rev() {
        // Nothing goes before it has been rolled up.
        let rolled_to = marks.get(tier + 1).map_or(now, |above| above.1);
        let horizon = now.saturating_sub(milliseconds(kept.min(TIERS[tier].1))).min(rolled_to);
        if *kept_from > now {
            // The clock was set back. What this tier had of the time before now is gone.
            connection.execute("UPDATE tiers SET kept_from = ? WHERE tier = ?", [now, tier as i64])?;
        } else if horizon > *kept_from {
            let mut delete =
                connection.prepare_cached("DELETE FROM points WHERE tier = ? AND series = ? AND time < ?")?;
            for series in series_since(connection, *kept_from)? {
                delete.execute([tier as i64, series, horizon])?;
            }
            connection.execute("UPDATE tiers SET kept_from = ? WHERE tier = ?", [horizon, tier as i64])?;
        }
        kept /= 10.0;
    }
    let horizon = now.saturating_sub(milliseconds(longest));
    connection
        .execute("DELETE FROM series WHERE process IN (SELECT id FROM processes WHERE last_seen < ?)", [horizon])?;
    connection.execute("DELETE FROM processes WHERE last_seen < ?", [horizon])?;
    connection.execute("DELETE FROM events WHERE time < ?", [horizon])?;
    peaks::expire(connection, horizon)?;
    // A program may act on itself in a loop. That must not push out what others did.
    let by_itself = "entry LIKE '%@%'";
    connection.execute(&format!("DELETE FROM log WHERE {by_itself} AND time < ?"), [horizon])?;
    for (whose, most) in [(by_itself, MAX_LOGGED / 10), ("true", MAX_LOGGED)] {
        let surplus = format!("SELECT rowid FROM log WHERE {whose} ORDER BY time DESC LIMIT -1 OFFSET ?");
        connection.execute(&format!("DELETE FROM log WHERE rowid IN ({surplus})"), [most])?;
    }
    let older = "SELECT rowid FROM log WHERE body -> 'report' IS NOT NULL ORDER BY time DESC LIMIT -1 OFFSET ?";
    connection.execute(
        &format!("UPDATE log SET body = json_remove(body, '$.report') WHERE rowid IN ({older})"),
        [MAX_REPORTS],
    )?;
    Ok(())
}
