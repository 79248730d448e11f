//! What history keeps beside timelines and events: processes that have gone, and the log of actions.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    Time, action::ActionState, action_kind::ActionKind, device::DeviceRef, process::Process, process_id::ProcessId,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct PastProcess {
    /// As it was last seen.
    #[serde(flatten)]
    pub process: Process,
    pub first_seen: Time,
    pub last_seen: Time,
    pub peak_bytes: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct PastProcesses {
    /// Latest first.
    pub processes: Vec<PastProcess>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Logged {
    pub time: Time,
    pub process: ProcessId,
    pub name: String,
    /// The process's owner.
    pub user: String,
    pub action: ActionKind,
    /// The one device that it was limited to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<serde_json::Value>)]
    pub device: Option<DeviceRef>,
    /// Who requested the action.
    pub by: String,
    pub state: ActionState,
    pub freed_bytes: Option<u64>,
    pub error: Option<String>,
    /// Why the requested action was not done, though its state is `done`.
    #[serde(default)]
    pub skipped: Option<String>,
    /// The action's id, which is used to request its report. Null for an action that was refused before it began.
    #[serde(default)]
    pub id: Option<String>,
    /// When it was seen to end. Null until then, and for what a process did by its own probe.
    #[serde(default)]
    pub ended: Option<Time>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Log {
    /// Latest first.
    pub actions: Vec<Logged>,
}
