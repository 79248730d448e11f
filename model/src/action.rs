//! Actions: what can be asked for, and the report that comes back.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    holder::Holder,
    host::{DeviceRef, ProcessId},
    problem::{Problem, Result},
    text,
};

/// A route, a command and a button follow from each variant.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ActionKind {
    #[default]
    #[serde(alias = "empty-cache")]
    EmptyCache,
    Reclaim,
    Compact,
    Drop,
    Offload,
    Reset,
    Park,
    Wake,
    Kill,
}

impl ActionKind {
    pub const ALL: [Self; 9] = [
        Self::EmptyCache,
        Self::Reclaim,
        Self::Compact,
        Self::Drop,
        Self::Offload,
        Self::Reset,
        Self::Park,
        Self::Wake,
        Self::Kill,
    ];

    /// The subcommand, the button's label and the summary.
    fn words(self) -> [&'static str; 3] {
        match self {
            Self::EmptyCache => ["empty-cache", "Empty cache", "Return every pool's free blocks. Nothing is lost"],
            Self::Reclaim => {
                ["reclaim", "Reclaim", "Forget stored errors and outputs, and clear caches. Variables stay"]
            }
            Self::Compact => ["compact", "Compact", "Move live tensors together, so that stranded memory is returned"],
            Self::Drop => ["drop", "Drop", "Let go of the named holders"],
            Self::Offload => ["offload", "Offload", "Move the named holders' tensors to host RAM, in place"],
            Self::Reset => ["reset", "Reset", "Drop every variable that holds memory on the device. All else stays"],
            Self::Park => ["park", "Park", "Move the whole GPU state to host RAM until it is woken. Nothing is lost"],
            Self::Wake => ["wake", "Wake", "Bring a parked process's GPU state back, if there is room"],
            Self::Kill => ["kill", "Kill", "End the process and its workers"],
        }
    }

    pub fn command(self) -> &'static str {
        self.words()[0]
    }

    pub fn label(self) -> &'static str {
        self.words()[1]
    }

    pub fn summary(self) -> &'static str {
        self.words()[2]
    }

    /// Whether it lists what will be lost, and waits for a yes.
    pub fn asks(self) -> bool {
        !matches!(self, Self::EmptyCache | Self::Wake)
    }

    /// The others are done from outside, and need no probe.
    pub fn is_done_by_probe(self) -> bool {
        !matches!(self, Self::Park | Self::Wake | Self::Kill)
    }

    pub fn takes_holders(self) -> bool {
        matches!(self, Self::Drop | Self::Offload)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
// A misspelt "dry_run" must not turn a question into a real action.
#[serde(deny_unknown_fields)]
pub struct ActionRequest {
    pub action: ActionKind,
    #[serde(default)]
    pub dry_run: bool,
    /// NVML's index, a UUID or "cpu". By default, every GPU that the process uses.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<serde_json::Value>)]
    pub device: Option<DeviceRef>,
    /// For `drop` and `offload`: holders' ids, or variables' names.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub holders: Vec<String>,
    /// The id of a dry run. Nothing is touched that was not on its list.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub plan: Option<String>,
}

impl ActionRequest {
    pub fn check(&self) -> Result<()> {
        let name = self.action.command();
        let fault = match (self.action.takes_holders(), self.holders.is_empty()) {
            (true, true) if self.plan.is_none() => format!("`{name}` needs a holder. `vramscope holders` lists them."),
            (false, false) => format!("`{name}` takes no holders. Leave them out, or use `drop` or `offload`."),
            _ if self.device == Some(DeviceRef::Cpu)
                && matches!(self.action, ActionKind::Compact | ActionKind::Offload | ActionKind::Park) =>
            {
                format!("`{name}` moves memory off a GPU, so it does not apply to `cpu`. Use `drop` there.")
            }
            _ => return Ok(()),
        };
        Err(Problem::invalid(fault))
    }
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
}

impl ActionState {
    pub fn is_over(self) -> bool {
        !matches!(self, Self::Waiting | Self::Running)
    }
}

/// Who counted `freed_bytes`.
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
    Reset,
    ClearWorkspaces,
    ClearCaches,
    FreeOrphans,
    Offload,
    Compact,
    Park,
    Wake,
    Kill,
}

impl StepKind {
    pub fn label(self) -> &'static str {
        match self {
            Self::EmptyCache => "Return cached blocks",
            Self::Collect => "Collect garbage",
            Self::Forget => "Forget errors and outputs",
            Self::Drop => "Drop holders",
            Self::Reset => "Drop variables",
            Self::ClearWorkspaces => "Clear cuBLAS workspaces",
            Self::ClearCaches => "Clear FFT, autocast and IPC caches",
            Self::FreeOrphans => "Free proven orphans",
            Self::Offload => "Move tensors to host RAM",
            Self::Compact => "Move tensors together",
            Self::Park => "Move the GPU state to host RAM",
            Self::Wake => "Move the GPU state back",
            Self::Kill => "End the process",
        }
    }
}

/// Each step returns what it frees to the driver, so that it gets the credit.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Step {
    pub step: StepKind,
    /// Null where the step cannot be sized beforehand.
    pub predicted_bytes: Option<u64>,
    pub freed_bytes: Option<u64>,
    /// Why it is not done.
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

    /// Those bytes as a report shows them.
    pub fn figure(&self) -> String {
        if self.skipped.is_some() { "skipped".into() } else { text::maybe_size(self.bytes()) }
    }

    /// Whether it did or would do something, or has a reason to give.
    pub fn is_worth_showing(&self) -> bool {
        self.bytes() != Some(0) || self.remark().is_some()
    }

    /// Why it was skipped, or else its note.
    pub fn remark(&self) -> Option<String> {
        self.skipped.as_ref().or(self.note.as_ref()).cloned()
    }
}

/// One thing that the user loses.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Loss {
    /// A holder's id, or a process's.
    pub id: String,
    pub what: String,
    pub size_bytes: Option<u64>,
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
    /// For `wake`: what goes back to the GPU.
    pub restored_bytes: Option<u64>,
    pub measured_by: Option<Meter>,
    pub steps: Vec<Step>,
    pub losses: Vec<Loss>,
    /// What it waits for, if that may take long.
    pub waiting_for: Option<String>,
    /// The largest holders of what stays in use.
    pub remaining: Vec<Holder>,
    /// What else could be tried, and what was left alone.
    pub notes: Vec<String>,
    pub error: Option<Problem>,
    /// Set when it ended as `done` though nothing that was asked for was done: the reason.
    pub skipped: Option<String>,
}

impl Action {
    /// Whether only cached blocks could be returned. Nothing else keeps garbage from being collected.
    pub fn lacks_main_thread(&self) -> bool {
        self.steps.iter().any(|step| step.step == StepKind::Collect && step.skipped.is_some())
    }

    /// The value for `skipped`. An action that found nothing to do has done what was asked.
    pub fn why_nothing_was_done(&self) -> Option<String> {
        use StepKind::*;
        let freed = if self.dry_run { self.predicted_bytes } else { self.freed_bytes };
        let is_futile = self.losses.is_empty() && freed.unwrap_or(0) == 0;
        let is_missed = |step: &&Step| match (self.action, step.step) {
            (ActionKind::Drop, Drop) | (ActionKind::Offload, Offload) => true,
            (ActionKind::Compact, Compact) => step.predicted_bytes != Some(0) || self.lacks_main_thread(),
            (ActionKind::Reclaim | ActionKind::Reset, Collect | Forget | Reset | FreeOrphans) => is_futile,
            _ => false,
        };
        let steps = self.steps.iter().filter(|_| self.state == ActionState::Done);
        steps.filter(is_missed).find_map(|step| step.skipped.clone())
    }

    /// The outcome in brief.
    pub fn headline(&self) -> String {
        let rest = if self.lacks_main_thread() { " The other steps need the program's main thread." } else { "" };
        let open = self.steps.iter().any(|step| step.predicted_bytes.is_none() && step.skipped.is_none());
        let predicted = match self.predicted_bytes {
            Some(bytes) if open => format!("at least {}", text::size(bytes)),
            Some(bytes) => text::size(bytes),
            None => "an unknown amount".into(),
        };
        let meter = if self.measured_by == Some(Meter::Nvml) { "NVML's" } else { "the allocator's" };
        match (self.state, self.freed_bytes) {
            (ActionState::Waiting, _) => format!("Waits for {}.", self.waiting_for.as_deref().unwrap_or("its turn")),
            (ActionState::Running, _) => self
                .waiting_for
                .as_ref()
                .map_or("Running.".into(), |what| format!("It has begun, and waits for {what}.")),
            (ActionState::Cancelled, _) => "Cancelled. Nothing was touched.".into(),
            (ActionState::Failed, _) => self.error.as_ref().map_or("Failed.".into(), ToString::to_string),
            (ActionState::Done, _) if self.action == ActionKind::Wake => {
                let verb = if self.dry_run { "There is room for" } else { "It is awake, with" };
                self.restored_bytes.map_or("It is awake.".into(), |bytes| format!("{verb} its {}.", text::size(bytes)))
            }
            (ActionState::Done, _) if self.dry_run => format!("Would free {predicted}.{rest}"),
            (ActionState::Done, freed) if self.skipped.is_some() => {
                let cached = freed.filter(|bytes| *bytes > 0).map(text::size);
                let cached = cached.map(|size| format!(" Only {size} of cache and garbage was returned."));
                format!("Nothing that was asked for was done.{}{rest}", cached.unwrap_or_default())
            }
            (ActionState::Done, Some(freed)) => {
                format!("Freed {} by {meter} count (predicted: {predicted}).{rest}", text::size(freed))
            }
            (ActionState::Done, None) => "Done. What it freed could not be measured.".into(),
        }
    }
}

/// An action that waits for a safe point.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Waiting {
    pub id: String,
    pub action: ActionKind,
    pub waiting_for: String,
}

/// Who asked for an action from outside its process.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Asked {
    /// A user and a way in, as in `root, by vramscope cleanup`.
    pub by: String,
    /// The action's entry in the log.
    pub entry: String,
    /// The owner did not see it done, and is told in their notebook.
    pub is_announced: bool,
}
