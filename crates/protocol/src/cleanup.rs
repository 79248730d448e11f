//! The request for a `cleanup`, and its report.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    action_kind::ActionKind,
    device::DeviceRef,
    problem::{Problem, Result},
    process_id::ProcessId,
};

pub const LADDER: [ActionKind; 5] =
    [ActionKind::EmptyCache, ActionKind::Reclaim, ActionKind::Park, ActionKind::Reset, ActionKind::Kill];
/// Long enough that nobody who has only gone for lunch is touched by default.
pub const DEFAULT_IDLE_SECONDS: f64 = 3600.0;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CleanupRequest {
    /// What one GPU is to have free. Without it, every allowed step that frees something is taken.
    pub need_bytes: Option<u64>,
    /// Above the first rung, only processes that have been idle for this long are touched. The default is an hour.
    pub idle_seconds: Option<f64>,
    /// The highest rung: empty_cache, reclaim, park, reset or kill.
    #[serde(deserialize_with = "ActionKind::known")]
    pub up_to: ActionKind,
    /// For how long to wait for room, if the need cannot be met at once.
    pub wait_seconds: f64,
    pub pids: Vec<u32>,
    pub users: Vec<String>,
    /// Touch only Jupyter kernels.
    pub notebooks: bool,
    /// Processes whose name, command, user or container has one of these in it are left alone. `*` is any text.
    pub exclude: Vec<String>,
    #[schema(value_type = Option<serde_json::Value>)]
    pub device: Option<DeviceRef>,
    pub dry_run: bool,
}

impl CleanupRequest {
    pub fn rungs(&self) -> Result<&'static [ActionKind]> {
        let fault = match LADDER.iter().position(|rung| *rung == self.up_to) {
            _ if self.device == Some(DeviceRef::Cpu) => "`cleanup` frees GPUs. Leave the device out, or name a GPU.",
            _ if self.wait_seconds < 0.0 || self.idle_seconds < Some(0.0) && self.idle_seconds.is_some() => {
                "A time is negative. Give 0 or more."
            }
            _ if self.wait_seconds > 0.0 && self.need_bytes.is_none() => {
                "There is nothing to wait for. Give a need too."
            }
            Some(top) => return Ok(&LADDER[..=top]),
            None => "That is no rung of the ladder. Go up to empty-cache, reclaim, park, reset or kill.",
        };
        Err(Problem::invalid(fault))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct CleanupStep {
    pub process: ProcessId,
    pub pid: u32,
    pub name: String,
    pub user: String,
    pub action: ActionKind,
    pub predicted_bytes: u64,
    pub freed_bytes: Option<u64>,
    /// Why it was not done.
    pub skipped: Option<String>,
}

/// A process that a rung leaves alone.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Spared {
    pub pid: u32,
    pub name: String,
    pub reason: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Cleanup {
    pub dry_run: bool,
    pub need_bytes: Option<u64>,
    /// Whether the need is met or, in a dry run, would be.
    pub met: bool,
    /// The GPU that has the room, or comes closest. With no need it is null, unless one was chosen.
    pub device: Option<u32>,
    pub uuid: Option<String>,
    /// On that GPU: at the end or, in a dry run, now.
    pub free_bytes: Option<u64>,
    pub predicted_bytes: u64,
    /// Null in a dry run.
    pub freed_bytes: Option<u64>,
    pub steps: Vec<CleanupStep>,
    pub spared: Vec<Spared>,
    pub notes: Vec<String>,
}
