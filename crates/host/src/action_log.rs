//! What the runner needs from the log of actions, which the server keeps in its history.

use std::path::Path;

use anyhow::Result;
use serde::Serialize;
use vramscope_protocol::{
    action::{Action, ActionState},
    past::Logged,
    problem::Problem,
};

/// The fields of `Logged` that say how an action ended, and the report that is kept with them.
#[derive(Clone, Default, Serialize)]
pub struct Outcome {
    pub state: ActionState,
    pub freed_bytes: Option<u64>,
    pub error: Option<String>,
    pub skipped: Option<String>,
    /// Missing, it leaves one that is stored as it is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub report: Option<Action>,
}

impl From<&Action> for Outcome {
    fn from(report: &Action) -> Self {
        let error = report.error.as_ref().map(ToString::to_string);
        let (state, freed_bytes, skipped) = (report.state, report.freed_bytes, report.skipped.clone());
        Self { state, freed_bytes, error, skipped, report: state.is_over().then(|| report.clone()) }
    }
}

impl From<&Problem> for Outcome {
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

/// An entry is written before its action starts, and gets the outcome afterwards.
pub trait ActionLog: Send + Sync {
    /// For messages.
    fn location(&self) -> &Path;

    fn log(&self, entry: &str, logged: &Logged) -> Result<()>;

    /// With its id, anyone can ask the probe how the action ended.
    fn log_accepted(&self, entry: &str, action: &str) -> Result<()>;

    /// `is_certain` is false for a guess, as when the process has gone. What a server saw happen then stands.
    fn log_outcome(&self, entry: &str, logged: &Logged, outcome: &Outcome, is_certain: bool) -> Result<()>;

    fn open_entries(&self) -> Result<Vec<OpenEntry>>;
}
