//! What happened in a process: the marks on its timeline.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    Time,
    action::{Action, ActionState, Asked},
    action_kind::ActionKind,
    finding::Finding,
    process_id::ProcessId,
    rescue::Rescue,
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
    /// A span that the program has named, from `start` to the event's time.
    Phase {
        name: String,
        start: Time,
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
        /// Why the requested action was not done.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        skipped: Option<String>,
        /// A step failed. The error is only in the report, as it may name variables.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        failed: bool,
        /// The probe's number for it. Its id is the process's id, a dash and this.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        number: Option<String>,
    },
    /// A request for memory failed, or a leak was first seen.
    Finding {
        finding: Box<Finding>,
    },
    /// The driver refused memory, and the program got it after all.
    Rescue {
        rescue: Box<Rescue>,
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
    /// Where it is a span.
    pub fn start(&self) -> Option<Time> {
        if let Self::Cell { start, .. } | Self::Phase { start, .. } = self { Some(*start) } else { None }
    }

    /// Whether a loop can make thousands of these in a minute.
    pub fn is_frequent(&self) -> bool {
        matches!(self, Self::Phase { .. } | Self::Dropped { .. })
    }

    /// An action that did what was asked.
    pub fn done(action: ActionKind, freed_bytes: Option<u64>, asked: Option<Asked>) -> Self {
        Self::Action { action, freed_bytes, asked, skipped: None, failed: false, number: None }
    }

    pub fn of_action(report: &Action, asked: Option<Asked>) -> Self {
        let (skipped, failed) = (report.skipped.clone(), report.state == ActionState::Failed);
        let number = Some(report.id.clone());
        Self::Action { action: report.action, freed_bytes: report.freed_bytes, asked, skipped, failed, number }
    }

    /// If it is a cell or a phase, what it did on the device with that UUID.
    pub fn cell_memory(&self, uuid: &str) -> Option<&CellMemory> {
        let (Self::Cell { memory, .. } | Self::Phase { memory, .. }) = self else { return None };
        memory.iter().find(|memory| memory.uuid == uuid)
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

/// What a cell did to the memory in use on one device.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct CellMemory {
    pub uuid: String,
    pub change_bytes: i64,
    pub peak_bytes: u64,
    /// The true peak may have been higher, between two samples.
    pub peak_is_sampled: bool,
    /// How far the peak was above what was in use when the cell began.
    pub rise_bytes: u64,
}
