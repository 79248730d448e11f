//! What a watcher and a probe say to each other: one JSON object a line, over a Unix socket.
//!
//! A probe outlives upgrades, and only a watcher of the same `PROTOCOL` uses it. A watcher therefore asks for the status
//! first. That request, and the `protocol` and `version` in its reply, are the same in every protocol.

use std::cmp::Ordering;

use serde::{Deserialize, Serialize};

use crate::{
    Time,
    action::{Action, ActionRequest, Asked, Waiting},
    device::DeviceRef,
    event::EventKind,
    finding::Finding,
    holder::Holders,
    ledger::Reading,
    lines::Stacks,
    map::Map,
    owner::Owners,
    peak::{Peak, PeakRequest},
    problem::Problem,
    process::JobPlace,
    rescue::{MadeRoom, RescueChange, RescueStatus},
    text::clip,
};

/// Raise it with each release in which a request or a reply has changed.
pub const PROTOCOL: u32 = 4;

/// Room for thousands of holders' ids, and little enough to buffer inside someone else's job.
pub const MAX_REQUEST_BYTES: usize = 256 << 10;

/// About two million events. It is held in the program's RAM three times over on its way.
pub const MAX_SNAPSHOT_BYTES: usize = 180 << 20;

/// NVML's figure for the process on the device with that UUID. The probe scans when the unexplained part of it moves.
pub type Total = (String, Option<u64>);

/// All that a probe can be asked. None of it is code.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "ask", rename_all = "snake_case")]
pub enum Request {
    /// Answered even while the GIL or the driver is stuck, as are `act`, `action` and `cancel`.
    Status {
        events_since: u64,
        /// The watcher is a server that could make room now, if a held call asks for it.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        offers_room: bool,
    },
    Read {
        totals: Vec<Total>,
        /// Set by a watcher that has no reading yet. It gets one that is up to date, whatever that costs.
        #[serde(default)]
        is_first: bool,
        /// What the watcher has seen. The probe needs it for a verdict, and tells it to watchers that have just come.
        #[serde(default)]
        leaks: Vec<Finding>,
        /// The answer is to have the owners too, unless memory has moved since these totals.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        wants_owners: bool,
        /// The readings are to have high-water marks, and the probe leaves the last ones in a file when the program ends.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        is_recording: bool,
    },
    Map {
        /// The revision that the watcher has. While that is still the latest, the reply has no map.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        known: Option<u64>,
    },
    /// The totals serve a probe to which NVML gives none, as in a container.
    Owners {
        totals: Vec<Total>,
    },
    /// PyTorch's own snapshot, pickled.
    Snapshot,
    Holders {
        device: Option<DeviceRef>,
    },
    /// Starts waiting for a step. The probe gives up unless its watcher keeps asking for `LastPeak`.
    Peak {
        request: PeakRequest,
    },
    /// With `is_waiting`, it is answered with nothing until the step has been recorded.
    LastPeak {
        is_waiting: bool,
    },
    /// Ends the wait for a step at once.
    CancelPeak,
    /// Switches the recording of stacks, and answers with the status.
    Stacks {
        enabled: bool,
    },
    /// Changes the settings, and answers with the status.
    Rescue {
        change: RescueChange,
    },
    /// A server's answer to the held call's `server_request`. It is answered with the status.
    RoomMade {
        server_request: u64,
        room: MadeRoom,
    },
    Act {
        request: ActionRequest,
        #[serde(default)]
        asked: Option<Asked>,
    },
    /// What was done from outside, for the owner to be told of. It is answered with the status.
    Announce {
        what: EventKind,
    },
    Action {
        id: String,
    },
    Cancel {
        id: String,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    Status(Status),
    /// With the owners, if the watcher wants them and they fit these readings.
    Readings(Vec<Reading>, Option<Owners>),
    Map(Option<Map>),
    Owners(Owners),
    Peak(Option<Box<Peak>>),
    /// In base64.
    Snapshot(String),
    Holders(Holders),
    Action(Box<Action>),
    Error(Problem),
}

/// The part of a status that every protocol has.
#[derive(Clone, Debug, Deserialize)]
pub struct ProbeVersion {
    pub protocol: u32,
    pub version: String,
}

impl ProbeVersion {
    /// Reads a reply to `Request::Status`, of any protocol.
    pub fn in_reply(line: &[u8]) -> Option<Self> {
        #[derive(Deserialize)]
        struct AnyReply {
            status: ProbeVersion,
        }
        serde_json::from_slice(line).ok().map(|reply: AnyReply| reply.status)
    }

    /// If this vramscope cannot use the probe: why, and what to do.
    pub fn mismatch(&self) -> Option<String> {
        let (theirs, ours) = (clip(&self.version, 20), env!("CARGO_PKG_VERSION"));
        let restart = match self.protocol.cmp(&PROTOCOL) {
            Ordering::Equal => return None,
            Ordering::Less => "restart the process, or ",
            Ordering::Greater => "",
        };
        Some(format!(
            "The process has a probe from vramscope {theirs}, which vramscope {ours} cannot use: {restart}use vramscope \
             {theirs}."
        ))
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    pub protocol: u32,
    pub version: String,
    /// Why the probe turned itself off.
    pub failure: Option<String>,
    /// The notebook's name, where only the kernel knows it.
    pub name: Option<String>,
    /// From the program's own process group, which also knows a rank that no variable gave.
    pub place: Option<JobPlace>,
    pub cell_running: Option<bool>,
    pub waiting: Vec<Waiting>,
    pub adapters: Vec<AdapterStatus>,
    pub leaks: Vec<Finding>,
    pub stacks: Option<Stacks>,
    /// Why the probe names no owners.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub owners_failure: Option<String>,
    /// The program has let other processes open some of its GPU memory.
    pub has_shared_memory: bool,
    pub idle_since: Option<Time>,
    pub rescue: Box<RescueStatus>,
    /// When the last step was recorded.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peak_time: Option<Time>,
    /// For how long the probe has held the GIL, by the clock.
    pub interpreter_seconds: f64,
    pub events: Vec<(Time, EventKind)>,
    /// The next `events_since`.
    pub event_count: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AdapterStatus {
    pub library: String,
    /// Why the adapter turned itself off.
    pub failure: Option<String>,
    /// What an adapter that is on has given up, and why.
    #[serde(default)]
    pub limitation: Option<String>,
}
