//! What happened in a process: the marks on its timeline.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Time, action::ActionKind, host::ProcessId, text};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Happening {
    /// A cell ran, from `start` to the event's time.
    Cell {
        count: Option<u64>,
        start: Time,
    },
    /// A cell ended in an exception of this type.
    Error {
        name: String,
    },
    Action {
        action: ActionKind,
        freed_bytes: Option<u64>,
    },
    /// This many events left the probe's ring before they were read.
    Dropped {
        count: u64,
    },
    Exit,
    #[serde(other)]
    Other,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Event {
    pub time: Time,
    pub process: ProcessId,
    #[serde(flatten)]
    pub what: Happening,
}

impl Event {
    pub fn label(&self) -> String {
        match &self.what {
            Happening::Cell { count: Some(count), .. } => format!("In [{count}]"),
            Happening::Cell { count: None, .. } => "A cell".into(),
            Happening::Error { name } => name.clone(),
            Happening::Action { action, freed_bytes: Some(bytes) } => {
                format!("{} freed {}", action.label(), text::size(*bytes))
            }
            Happening::Action { action, freed_bytes: None } => action.label().into(),
            Happening::Dropped { count } => format!("{count} earlier events were dropped"),
            Happening::Exit => "Exited".into(),
            Happening::Other => "An event from a newer version".into(),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Events {
    /// Oldest first.
    pub events: Vec<Event>,
}
