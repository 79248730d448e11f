//! What happened in a process: the marks on its timeline.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    Time,
    action::{Action, ActionKind, ActionState, Asked},
    cell::CellMemory,
    finding::Finding,
    host::ProcessId,
    text,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
// Generated clients know it by this name.
#[schema(as = Happening)]
pub enum EventKind {
    /// A cell ran, from `start` to the event's time.
    Cell {
        count: Option<u64>,
        start: Time,
        /// The notebook's id for the cell, where the front end sends it.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        id: Option<String>,
        /// One entry for each GPU. It is empty where that could not be read.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        memory: Vec<CellMemory>,
    },
    /// A cell ended in an exception of this type.
    Error {
        name: String,
    },
    Action {
        action: ActionKind,
        freed_bytes: Option<u64>,
        /// Missing where the process did it to itself.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        asked: Option<Asked>,
        /// Why nothing that was asked for was done.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        skipped: Option<String>,
        /// A step failed. The error is only in the report, as it may name variables.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        failed: bool,
    },
    /// A request for memory failed, or a leak was first seen.
    Finding {
        finding: Box<Finding>,
    },
    /// This many events left the probe's ring before they were read.
    Dropped {
        count: u64,
    },
    Exit,
    #[serde(other)]
    Other,
}

impl EventKind {
    /// An action that did what was asked.
    pub fn done(action: ActionKind, freed_bytes: Option<u64>, asked: Option<Asked>) -> Self {
        Self::Action { action, freed_bytes, asked, skipped: None, failed: false }
    }

    pub fn of_action(report: &Action, asked: Option<Asked>) -> Self {
        let (skipped, failed) = (report.skipped.clone(), report.state == ActionState::Failed);
        Self::Action { action: report.action, freed_bytes: report.freed_bytes, asked, skipped, failed }
    }

    /// Whether it is an action by which the owner lost nothing.
    pub fn is_harmless(&self) -> bool {
        use ActionKind::{EmptyCache, Park, Wake};
        matches!(self, Self::Action { action: EmptyCache | Park | Wake, .. } | Self::Action { skipped: Some(_), .. })
    }

    /// If it is a cell, what it did on the device with that UUID.
    pub fn cell_memory(&self, uuid: &str) -> Option<&CellMemory> {
        let Self::Cell { memory, .. } = self else { return None };
        memory.iter().find(|memory| memory.uuid == uuid)
    }

    /// What the owner is told of it, if someone else did it.
    pub fn announcement(&self) -> Option<String> {
        let Self::Action { action, freed_bytes, asked: Some(asked), failed, .. } = self else { return None };
        let kept = match action {
            _ if self.is_harmless() => "Nothing was lost.",
            _ if *failed => "It failed part of the way. `vramscope log` says what it had done by then.",
            ActionKind::Reclaim => "Your variables are kept. Stored errors and outputs that held GPU memory are gone.",
            ActionKind::Compact => "Your variables are kept.",
            ActionKind::Offload => "Some tensors are now on the CPU.",
            _ => "Variables that held GPU memory are gone.",
        };
        let freed = freed_bytes.filter(|bytes| *bytes > 0).map(|bytes| format!(", which freed {}", text::size(bytes)));
        let (by, action, freed) = (&asked.by, action.command(), freed.unwrap_or_default());
        asked
            .is_announced
            .then(|| format!("`{action}` was run on this process{freed}. It was asked for by {by}. {kept}"))
    }

    pub fn label(&self) -> String {
        match self {
            Self::Cell { count: Some(count), .. } => format!("In [{count}]"),
            Self::Cell { count: None, .. } => "A cell".into(),
            Self::Error { name } => name.clone(),
            Self::Action { action: ActionKind::Wake, .. } => "Woken".into(),
            Self::Action { action, failed: true, .. } => format!("{} failed", action.label()),
            Self::Action { action, skipped: Some(_), .. } => format!("{} was skipped", action.label()),
            Self::Action { action, freed_bytes: Some(bytes), .. } => {
                format!("{} freed {}", action.label(), text::size(*bytes))
            }
            Self::Action { action, freed_bytes: None, .. } => action.label().into(),
            Self::Finding { finding } => finding.title().into(),
            Self::Dropped { count } => format!("{count} earlier events were dropped"),
            Self::Exit => "Exited".into(),
            Self::Other => "An event from a newer version".into(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Event {
    pub time: Time,
    pub process: ProcessId,
    #[serde(flatten)]
    pub what: EventKind,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Events {
    /// Oldest first.
    pub events: Vec<Event>,
}
