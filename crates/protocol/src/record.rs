//! The record stream. The WebSocket carries one record a message, and a recording one a line.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    Time,
    advice::View,
    device::Device,
    event::Event,
    holder::Holders,
    ledger::{HighWater, Ledger},
    map::Map,
    owner::Owners,
    peak::Peak,
    process::Process,
    process_id::ProcessId,
    ranks::JobReport,
};

pub const FORMAT_VERSION: u32 = 1;

/// The first record of every stream.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Hello {
    pub format_version: u32,
    pub host: String,
    pub driver: Option<String>,
    /// Set in a recording: what it shows.
    pub recording: Option<String>,
    /// Why there are no devices, and the fix.
    pub notice: Option<String>,
    pub read_only: bool,
    /// This viewer's token is look-only.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_look_only: bool,
    /// The process that a recording is about, at which the page opens.
    pub focus: Option<ProcessId>,
    /// The recorder follows a command to its end, so a process that is still there at the end was not seen whole.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub follows_job: bool,
    /// Set where the server was started on snapshots: their ids.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub snapshots: Vec<u32>,
    /// Set where it was started on the files of several ranks.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub job: Option<Box<JobReport>>,
    /// What a viewer is told while a recording plays, earliest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub captions: Vec<Caption>,
}

impl Hello {
    pub fn caption_at(&self, time: Time) -> Option<&Caption> {
        self.captions.iter().rfind(|caption| caption.time <= time)
    }
}

/// It is shown from its time until the next one's.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Caption {
    pub time: Time,
    /// A word or two. Captions that follow each other with one title are a chapter.
    pub title: String,
    pub text: String,
    /// The process that it is about. Null is the whole host.
    pub process: Option<ProcessId>,
    /// The part of that process's screen that it is about.
    pub view: Option<View>,
}

/// What the server knows of the recording that it shows, beyond the records.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct RecordingFile {
    /// It ends in the middle of a record, as when its recorder was killed.
    pub is_cut_short: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct MemoryChange {
    pub id: ProcessId,
    pub memory: Vec<Ledger>,
}

/// What differs from the records before. An empty one says that time has passed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Change {
    pub time: Time,
    /// Every device, if any changed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub devices: Option<Vec<Device>>,
    /// New and changed processes, each whole.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub processes: Vec<Process>,
    /// Processes of which only the ledgers changed.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub memory: Vec<MemoryChange>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub gone: Vec<ProcessId>,
}

impl Change {
    pub fn is_empty(&self) -> bool {
        self.devices.is_none() && self.processes.is_empty() && self.memory.is_empty() && self.gone.is_empty()
    }
}

/// Everything at one moment. It replaces what came before.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct State {
    pub time: Time,
    pub devices: Vec<Device>,
    pub processes: Vec<Process>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Record {
    Hello(Hello),
    State(State),
    Change(Change),
    Event(Event),
    /// This client was too slow and missed records. A full state follows.
    Dropped {
        count: u64,
    },
    /// In recordings only, as are `holders`, `owners` and `peak`. A live client asks the routes.
    Map {
        process: ProcessId,
        map: Map,
    },
    Holders {
        process: ProcessId,
        holders: Holders,
    },
    Owners {
        process: ProcessId,
        owners: Owners,
    },
    /// A step that was recorded.
    Peak {
        process: ProcessId,
        peak: Box<Peak>,
    },
    /// A process's high-water marks as it ended, by UUID. A process that is killed leaves none.
    LastPeaks {
        process: ProcessId,
        marks: BTreeMap<String, HighWater>,
    },
    /// A recording has been sent whole.
    End,
    #[serde(other)]
    Other,
}

impl Record {
    /// The time to which this record moves a replay.
    pub fn time(&self) -> Option<Time> {
        match self {
            Self::State(State { time, .. }) | Self::Change(Change { time, .. }) => Some(*time),
            _ => None,
        }
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("records have only string keys")
    }
}
