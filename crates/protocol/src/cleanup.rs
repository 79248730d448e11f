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
    /// The free memory needed on one GPU. Without this field, every allowed step that frees something is taken.
    pub need_bytes: Option<u64>,
    /// Beyond empty_cache, only processes that have been idle for this long are touched. The default is an hour.
    pub idle_seconds: Option<f64>,
    /// The strongest action to use: empty_cache, reclaim, park, reset or kill.
    #[serde(deserialize_with = "ActionKind::known")]
    pub up_to: ActionKind,
    /// How long to wait for free memory, if `need_bytes` cannot be met immediately.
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
                "A time cannot be negative. Give 0 or more."
            }
            _ if self.wait_seconds > 0.0 && self.need_bytes.is_none() => {
                "There is nothing to wait for. Also give the amount of memory that you need."
            }
            Some(top) => return Ok(&LADDER[..=top]),
            None => "`up_to` must be empty_cache, reclaim, park, reset or kill.",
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
    /// Why the step was skipped.
    pub skipped: Option<String>,
}

/// A process that an action skips.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Spared {
    pub pid: u32,
    pub name: String,
    pub reason: String,
}

/// A kernel that has no probe, so that what it could free is not known.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Attachable {
    pub process: ProcessId,
    pub pid: u32,
    pub name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Cleanup {
    pub dry_run: bool,
    pub need_bytes: Option<u64>,
    /// Whether the need is met or, in a dry run, would be.
    pub met: bool,
    /// The GPU that has enough free memory, or comes closest. Null without `need_bytes`, unless a GPU was chosen.
    pub device: Option<u32>,
    pub uuid: Option<String>,
    /// On that GPU: at the end or, in a dry run, now.
    pub free_bytes: Option<u64>,
    pub predicted_bytes: u64,
    /// Where the need cannot be met: the most that the allowed steps could free.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub available_bytes: Option<u64>,
    /// Null in a dry run.
    pub freed_bytes: Option<u64>,
    pub steps: Vec<CleanupStep>,
    pub spared: Vec<Spared>,
    /// In a dry run: the kernels that would first get a probe, if they are idle. The plan is then made again.
    #[serde(default)]
    pub attachable: Vec<Attachable>,
    pub notes: Vec<String>,
}
