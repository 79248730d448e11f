//! The log of actions. An entry is on disk before its action starts, and gets the outcome and the report afterwards.

use anyhow::Result;
use rusqlite::{Connection, OptionalExtension, params};
use serde::Serialize;
use vramscope_analysis::actions::ActionInfo;
use vramscope_protocol::{
    action::{Action, ActionState, Asked},
    action_kind::ActionKind,
    event::{Event, EventKind},
    past::Logged,
    problem::Problem,
    process::Process,
};

use super::{History, events::insert_event, milliseconds};

const IS_OPEN: &str = "body ->> 'state' IN ('waiting', 'running')";

/// The fields of `Logged` that say how an action ended, and the report that is kept with them.
#[derive(Clone, Default, Serialize)]
pub struct ActionOutcome {
    pub state: ActionState,
    pub freed_bytes: Option<u64>,
    pub error: Option<String>,
    pub skipped: Option<String>,
    /// If it is missing, a stored report stays as it is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub report: Option<Action>,
}

impl From<&Action> for ActionOutcome {
    fn from(report: &Action) -> Self {
        let error = report.error.as_ref().map(ToString::to_string);
        let (state, freed_bytes, skipped) = (report.state, report.freed_bytes, report.skipped.clone());
        Self { state, freed_bytes, error, skipped, report: state.is_over().then(|| report.clone()) }
    }
}

impl From<&Problem> for ActionOutcome {
    fn from(problem: &Problem) -> Self {
        Self { state: ActionState::Failed, error: Some(problem.detail.clone()), ..Self::default() }
    }
}

/// A row whose action was not seen to end.
pub struct OpenEntry {
    pub entry: String,
    /// The action's id, once its probe has accepted it.
    pub action: Option<String>,
    pub logged: Logged,
}

fn insert(connection: &Connection, entry: &str, logged: &Logged) -> Result<()> {
    let row = params![entry, milliseconds(logged.time), logged.id, serde_json::to_string(logged)?];
    Ok(connection.execute("INSERT OR IGNORE INTO log VALUES (?, ?, ?, ?)", row).map(drop)?)
}

/// Unless it `is_certain`, an outcome that is known already stands.
fn close(connection: &Connection, entry: &str, outcome: &ActionOutcome, is_certain: bool) -> Result<()> {
    let mut patch = serde_json::to_value(outcome)?;
    patch["ended"] = outcome.state.is_over().then(vramscope_system::now).into();
    let update = format!("UPDATE log SET body = json_patch(body, ?) WHERE entry = ? AND (? OR {IS_OPEN})");
    Ok(connection.execute(&update, params![patch.to_string(), entry, is_certain]).map(drop)?)
}

/// Logs what a server saw done: by the process itself, by another user, or after a wait.
pub(super) fn note_event(connection: &Connection, event: &Event, process: Option<&Process>) -> Result<()> {
    let Event { time, what: EventKind::Action { action, freed_bytes, asked, skipped, failed, number }, .. } =
        event.clone()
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
    let outcome = ActionOutcome { state, freed_bytes, skipped: skipped.clone(), ..ActionOutcome::default() };
    let (process, id) = (event.process, number.map(|number| format!("{}-{number}", event.process)));
    let logged = Logged { time, process, name, user, action, by, state, freed_bytes, skipped, id, ..Logged::default() };
    insert(connection, &entry, &logged)?;
    // A park is seen as soon as it begins.
    if action.is_done_by_probe() { close(connection, &entry, &outcome, false) } else { Ok(()) }
}

impl History {
    /// For an action that has ended, where its asker may not have stayed to log that.
    pub fn keep_report(&self, report: &Action) -> Result<()> {
        let connection = self.connect()?;
        let select = "SELECT entry FROM log WHERE action = ? AND body -> 'report' IS NULL";
        let entry: Option<String> = connection.query_row(select, [&report.id], |row| row.get(0)).optional()?;
        let Some(entry) = entry else { return Ok(()) };
        close(&connection, &entry, &report.into(), false)?;
        let update = "UPDATE log SET body = json_set(body, '$.report', json(?)) WHERE entry = ?";
        Ok(connection.execute(update, [serde_json::to_string(report)?, entry]).map(drop)?)
    }

    pub fn report(&self, action: &str) -> Result<Option<Action>> {
        let Some(connection) = self.existing()? else { return Ok(None) };
        let select = "SELECT body -> 'report' FROM log WHERE action = ? AND body -> 'report' IS NOT NULL";
        let text: Option<String> = connection.query_row(select, [action], |row| row.get(0)).optional()?;
        Ok(text.map(|text| serde_json::from_str(&text)).transpose()?)
    }

    /// An entry is written before its action starts, and gets the outcome afterwards.
    pub fn log(&self, entry: &str, logged: &Logged) -> Result<()> {
        insert(&self.connect()?, entry, logged)
    }

    /// With its id, anyone can ask the probe how the action ended.
    pub fn log_accepted(&self, entry: &str, action: &str) -> Result<()> {
        Ok(self.connect()?.execute("UPDATE log SET action = ? WHERE entry = ?", [action, entry]).map(drop)?)
    }

    /// `is_certain` is false for a guess, as when the process has gone. What a server saw happen then stands.
    pub fn log_outcome(&self, entry: &str, logged: &Logged, outcome: &ActionOutcome, is_certain: bool) -> Result<()> {
        let connection = self.connect()?;
        if (logged.action, outcome.state, is_certain) == (ActionKind::Kill, ActionState::Done, true) {
            // No probe is left to tell of it.
            let asked = Asked { by: logged.by.clone(), entry: entry.into(), ..Asked::default() };
            let what = EventKind::done(logged.action, outcome.freed_bytes, Some(asked));
            insert_event(&connection, &Event { time: logged.time, process: logged.process, what })?;
        }
        close(&connection, entry, outcome, is_certain && outcome.state.is_over())
    }

    pub fn open_entries(&self) -> Result<Vec<OpenEntry>> {
        let Some(connection) = self.existing()? else { return Ok(Vec::new()) };
        let mut select = connection.prepare(&format!("SELECT entry, action, body FROM log WHERE {IS_OPEN}"))?;
        let rows = select.query_map([], |row| row.try_into())?.collect::<Result<Vec<(_, _, String)>, _>>()?;
        let open = |(entry, action, body): (_, _, String)| {
            Some(OpenEntry { entry, action, logged: serde_json::from_str(&body).ok()? })
        };
        Ok(rows.into_iter().filter_map(open).collect())
    }
}
