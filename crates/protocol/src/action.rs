//! Actions: what can be asked for, and the report that comes back.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    action_kind::ActionKind,
    advice::Tip,
    device::DeviceRef,
    holder::{Holder, Loss},
    problem::Problem,
    process_id::ProcessId,
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
// A misspelt "dry_run" must not turn a question into a real action.
#[serde(deny_unknown_fields)]
pub struct ActionRequest {
    #[serde(deserialize_with = "ActionKind::known")]
    pub action: ActionKind,
    #[serde(default)]
    pub dry_run: bool,
    /// NVML's index, a UUID or "cpu". By default, every GPU that the process uses.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<serde_json::Value>)]
    pub device: Option<DeviceRef>,
    /// For `swap`, `drop`, `clear` and `offload`: holders or parts of them, each by its id or as it is written in Python.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub holders: Vec<String>,
    /// For `swap`: return the memory to the GPU. The report's action is then `swap_back`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub back: bool,
    /// The id of a dry run. Nothing is touched that was not on its list.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub plan: Option<String>,
    /// Accepts the risk of a dry run that has this flag. Without it, such an action is refused.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub may_hang_ranks: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ActionState {
    #[default]
    Waiting,
    Running,
    Done,
    Cancelled,
    Failed,
    /// From a newer version.
    #[serde(other)]
    Unknown,
}

impl ActionState {
    pub fn is_over(self) -> bool {
        !matches!(self, Self::Waiting | Self::Running)
    }
}

/// What measured `freed_bytes`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Meter {
    Nvml,
    /// NVML has no figure, a cell was running, or the device is `cpu`.
    Allocator,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum StepKind {
    EmptyCache,
    Collect,
    Forget,
    Drop,
    Clear,
    Reset,
    ClearWorkspaces,
    ClearCaches,
    /// Makes libraries release what they keep, such as compiled code or a process group.
    Release,
    ReleasePools,
    TrimGraphs,
    ShrinkStacks,
    FreeOrphans,
    Offload,
    Compact,
    Swap,
    /// Moves the tensors beside swapped ones together.
    CompactNeighbours,
    SwapBack,
    Park,
    Wake,
    Kill,
    /// From a newer version.
    #[serde(other)]
    Unknown,
}

/// Each step returns what it frees to the driver, so that it gets the credit.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Step {
    pub step: StepKind,
    /// Null where the step cannot be sized beforehand.
    pub predicted_bytes: Option<u64>,
    pub freed_bytes: Option<u64>,
    /// Why the step is skipped.
    pub skipped: Option<String>,
    pub note: Option<String>,
}

impl Step {
    pub fn new(step: StepKind, predicted_bytes: Option<u64>) -> Self {
        Self { step, predicted_bytes, freed_bytes: None, skipped: None, note: None }
    }

    /// What it freed or, until it is done, what it would.
    pub fn bytes(&self) -> Option<u64> {
        self.freed_bytes.or(self.predicted_bytes)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Action {
    pub id: String,
    pub process: ProcessId,
    pub action: ActionKind,
    pub state: ActionState,
    pub dry_run: bool,
    /// The sum of the steps that can be sized.
    pub predicted_bytes: Option<u64>,
    /// Null until it is done, and in a dry run.
    pub freed_bytes: Option<u64>,
    /// For `wake` and `swap_back`: what goes back to the GPU.
    pub restored_bytes: Option<u64>,
    #[serde(default, deserialize_with = "crate::lenient::or_none")]
    pub measured_by: Option<Meter>,
    pub steps: Vec<Step>,
    pub losses: Vec<Loss>,
    /// The process is a running rank, and freeing its memory now could hang its job.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub may_hang_ranks: bool,
    /// What the action waits for, if that may take long.
    pub waiting_for: Option<String>,
    /// The largest holders of what stays in use.
    pub remaining: Vec<Holder>,
    /// What was left alone, and what to know about the outcome.
    pub notes: Vec<String>,
    /// What could be done next.
    pub tips: Vec<Tip>,
    pub error: Option<Problem>,
    /// The reason, if the state is `done` but the requested action was not done.
    pub skipped: Option<String>,
}

impl Action {
    /// Whether only cached blocks could be returned. Nothing else keeps garbage from being collected.
    pub fn lacks_main_thread(&self) -> bool {
        self.steps.iter().any(|step| step.step == StepKind::Collect && step.skipped.is_some())
    }
}

/// An action that waits for a safe point.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Waiting {
    pub id: String,
    pub action: ActionKind,
    pub waiting_for: String,
}

/// Who requested an action from outside its process.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Asked {
    /// The user and the interface, as in `root, by vramscope cleanup`.
    pub by: String,
    /// The action's entry in the log.
    pub entry: String,
    /// The owner did not see it done, and is told in their notebook.
    pub is_announced: bool,
    /// Null if a person asked for this very action.
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "crate::lenient::or_none")]
    pub trigger: Option<Trigger>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Trigger {
    Cleanup,
    /// Another process ran out of memory.
    Rescue,
    /// `--park-after`.
    Idleness,
    /// The parked process wants its GPU.
    CudaCall,
}
