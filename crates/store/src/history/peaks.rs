//! The last step that each process recorded. The table is made when it is first needed, and readers that do not know it
//! ignore it, so the schema's version is the same with and without the table.

use anyhow::Result;
use rusqlite::{Connection, OptionalExtension, params};
use vramscope_protocol::{peak::Peak, process_id::ProcessId};

use super::{History, milliseconds};

/// A step takes tens of kilobytes, most of them for its curves.
const MAX_PEAKS: u32 = 100;
/// `body` is the API's Peak.
const TABLE: &str =
    "CREATE TABLE IF NOT EXISTS peaks (process TEXT PRIMARY KEY, time INTEGER NOT NULL, body TEXT NOT NULL)";

pub(super) fn expire(connection: &Connection, horizon: i64) -> Result<()> {
    if connection.table_exists(None, "peaks")? {
        connection.execute("DELETE FROM peaks WHERE time < ?", [horizon])?;
    }
    Ok(())
}

impl History {
    pub fn keep_peak(&self, process: ProcessId, peak: &Peak) -> Result<()> {
        let connection = self.connect()?;
        connection.execute(TABLE, [])?;
        connection.execute(
            "INSERT INTO peaks VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET time = ?2, body = ?3 WHERE time < ?2",
            params![process.to_string(), milliseconds(peak.time), serde_json::to_string(peak)?],
        )?;
        let surplus = "SELECT rowid FROM peaks ORDER BY time DESC LIMIT -1 OFFSET ?";
        Ok(connection.execute(&format!("DELETE FROM peaks WHERE rowid IN ({surplus})"), [MAX_PEAKS]).map(drop)?)
    }

    /// For a command, since its process may end before a server has read the step. Without history, nothing is stored.
    pub fn offer_peak(&self, process: ProcessId, peak: &Peak) {
        if self.path.exists() {
            let _ = self.keep_peak(process, peak);
        }
    }

    pub fn peak(&self, process: ProcessId) -> Result<Option<Peak>> {
        let Some(connection) = self.existing()? else { return Ok(None) };
        if !connection.table_exists(None, "peaks")? {
            return Ok(None);
        }
        let select = "SELECT body FROM peaks WHERE process = ?";
        let text: Option<String> = connection.query_row(select, [process.to_string()], |row| row.get(0)).optional()?;
        Ok(text.map(|text| serde_json::from_str(&text)).transpose()?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_process_keeps_its_newest_step_and_the_oldest_steps_go_first() {
        let folder = tempfile::tempdir().unwrap();
        let history = History::new(Some(folder.path()));
        let id = |pid| ProcessId { pid, start: 1 };
        let keep = |pid, time| history.keep_peak(id(pid), &Peak { time, ..Peak::default() }).unwrap();
        let time_of = |pid| history.peak(id(pid)).unwrap().map(|peak| peak.time);
        expire(&history.connect().unwrap(), 0).unwrap();
        assert_eq!(time_of(0), None);
        (0..=MAX_PEAKS).for_each(|pid| keep(pid, pid.into()));
        keep(2, 500.0);
        keep(2, 400.0);
        assert_eq!([0, 1, 2].map(time_of), [None, Some(1.0), Some(500.0)]);
        expire(&history.connect().unwrap(), milliseconds(450.0)).unwrap();
        assert_eq!([1, 2].map(time_of), [None, Some(500.0)]);
    }
}
