//! The log of actions. An entry is on disk before its action starts, and gets the outcome afterwards.

use std::path::Path;

use anyhow::Result;
use rusqlite::{Connection, params};
use vramscope_analysis::actions::ActionInfo;
use vramscope_host::action_log::{ActionLog, OpenEntry, Outcome};
use vramscope_protocol::{
    action::{ActionState, Asked},
    action_kind::ActionKind,
    event::{Event, EventKind},
    past::Logged,
    process::Process,
};

use super::{History, events::insert_event, milliseconds};

const IS_OPEN: &str = "body ->> 'state' IN ('waiting', 'running')";

fn insert(connection: &Connection, entry: &str, logged: &Logged) -> Result<()> {
    let row = params![entry, milliseconds(logged.time), serde_json::to_string(logged)?];
    Ok(connection.execute("INSERT OR IGNORE INTO log VALUES (?, ?, NULL, ?)", row).map(drop)?)
}

/// Unless it `is_certain`, an outcome that is known already stands.
fn close(connection: &Connection, entry: &str, outcome: &Outcome, is_certain: bool) -> Result<()> {
    let update = format!("UPDATE log SET body = json_patch(body, ?) WHERE entry = ? AND (? OR {IS_OPEN})");
    Ok(connection.execute(&update, params![serde_json::to_string(outcome)?, entry, is_certain]).map(drop)?)
}

/// Logs what a server saw done: by the process itself, by another user, or after a wait.
pub(super) fn note_event(connection: &Connection, event: &Event, process: Option<&Process>) -> Result<()> {
    let Event { time, what: EventKind::Action { action, freed_bytes, asked, skipped, failed }, .. } = event.clone()
    else {
        return Ok(());
    };
    let (entry, by) = match asked {
        Some(asked) => (asked.entry, asked.by),
        None if action.is_done_by_probe() => (format!("{}@{time}", event.process), "the process itself".into()),
        None => return Ok(()),
    };
    let (name, user) = process.map(|process| (process.name.clone(), process.user.clone())).unwrap_or_default();
    let state = if failed { ActionState::Failed } else { ActionState::Done };
    let outcome = Outcome { state, freed_bytes, error: None, skipped: skipped.clone() };
    let logged =
        Logged { time, process: event.process, name, user, action, by, state, freed_bytes, error: None, skipped };
    insert(connection, &entry, &logged)?;
    // A park is seen as soon as it begins.
    if action.is_done_by_probe() { close(connection, &entry, &outcome, false) } else { Ok(()) }
}

impl History {
    pub fn log_cancelled(&self, action: &str) -> Result<()> {
        let update =
            format!("UPDATE log SET body = json_set(body, '$.state', 'cancelled') WHERE action = ? AND {IS_OPEN}");
        Ok(self.connect()?.execute(&update, [action]).map(drop)?)
    }
}

impl ActionLog for History {
    fn location(&self) -> &Path {
        self.path()
    }

    fn log(&self, entry: &str, logged: &Logged) -> Result<()> {
        insert(&self.connect()?, entry, logged)
    }

    fn log_accepted(&self, entry: &str, action: &str) -> Result<()> {
        Ok(self.connect()?.execute("UPDATE log SET action = ? WHERE entry = ?", [action, entry]).map(drop)?)
    }

    fn log_outcome(&self, entry: &str, logged: &Logged, outcome: &Outcome, is_certain: bool) -> Result<()> {
        let connection = self.connect()?;
        if (logged.action, outcome.state, is_certain) == (ActionKind::Kill, ActionState::Done, true) {
            // No probe is left to tell of it.
            let asked = Asked { by: logged.by.clone(), entry: entry.into(), is_announced: false };
            let what = EventKind::done(logged.action, outcome.freed_bytes, Some(asked));
            insert_event(&connection, &Event { time: logged.time, process: logged.process, what })?;
        }
        close(&connection, entry, outcome, is_certain && outcome.state.is_over())
    }

    fn open_entries(&self) -> Result<Vec<OpenEntry>> {
        let Some(connection) = self.existing()? else { return Ok(Vec::new()) };
        let mut select = connection.prepare(&format!("SELECT entry, action, body FROM log WHERE {IS_OPEN}"))?;
        let rows = select.query_map([], |row| row.try_into())?.collect::<Result<Vec<(_, _, String)>, _>>()?;
        let open = |(entry, action, body): (_, _, String)| {
            Some(OpenEntry { entry, action, logged: serde_json::from_str(&body).ok()? })
        };
        Ok(rows.into_iter().filter_map(open).collect())
    }
}
