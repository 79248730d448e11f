//! Rescue: a process's settings, its held call, what was done for it, and what its probe asks of a helper process.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    Time,
    action_kind::ActionKind,
    cleanup::{CleanupStep, DEFAULT_IDLE_SECONDS},
    problem::{Problem, Result},
    process_id::ProcessId,
};

/// A process that has been idle for this long loses little with its cache.
pub const CACHE_IDLE_SECONDS: f64 = 60.0;
pub const MAX_SECONDS: f64 = 366.0 * 86_400.0;

/// The strongest action that a rescue may take on an idle process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum RescueLevel {
    Off,
    #[default]
    #[serde(alias = "empty-cache")]
    EmptyCache,
    Reclaim,
    Park,
}

impl RescueLevel {
    pub const ALL: [Self; 4] = [Self::Off, Self::EmptyCache, Self::Reclaim, Self::Park];

    /// As it is typed.
    pub fn word(self) -> &'static str {
        ["off", "empty-cache", "reclaim", "park"][self as usize]
    }

    pub fn action(self) -> Option<ActionKind> {
        [None, Some(ActionKind::EmptyCache), Some(ActionKind::Reclaim), Some(ActionKind::Park)][self as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct RescueSettings {
    pub rescue: RescueLevel,
    /// How long a process must have been idle for `reclaim` and `park`. For its cache, a minute is enough.
    pub idle_seconds: f64,
    /// How long a refused allocation waits for another process to free memory.
    pub wait_seconds: f64,
    /// The most host RAM that PyTorch gets for what does not fit.
    pub spill_bytes: u64,
    /// The process parks itself once it has been idle for this long. Zero is never.
    pub park_after_seconds: f64,
}

impl Default for RescueSettings {
    fn default() -> Self {
        Self {
            rescue: RescueLevel::default(),
            idle_seconds: DEFAULT_IDLE_SECONDS,
            wait_seconds: 0.0,
            spill_bytes: 0,
            park_after_seconds: 0.0,
        }
    }
}

/// A setting that is left out stays as it is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RescueChange {
    pub rescue: Option<RescueLevel>,
    pub idle_seconds: Option<f64>,
    pub wait_seconds: Option<f64>,
    pub spill_bytes: Option<u64>,
    pub park_after_seconds: Option<f64>,
}

impl RescueSettings {
    pub fn changed(self, change: RescueChange) -> Result<Self> {
        let times = [change.idle_seconds, change.wait_seconds, change.park_after_seconds];
        if times.into_iter().flatten().any(|seconds| !(0.0..=MAX_SECONDS).contains(&seconds)) {
            return Err(Problem::invalid("A time must be from 0 to a year."));
        }
        Ok(Self {
            rescue: change.rescue.unwrap_or(self.rescue),
            idle_seconds: change.idle_seconds.unwrap_or(self.idle_seconds),
            wait_seconds: change.wait_seconds.unwrap_or(self.wait_seconds),
            spill_bytes: change.spill_bytes.unwrap_or(self.spill_bytes),
            park_after_seconds: change.park_after_seconds.unwrap_or(self.park_after_seconds),
        })
    }

    pub fn cache_idle_seconds(&self) -> f64 {
        self.idle_seconds.min(CACHE_IDLE_SECONDS)
    }

    /// Whether a rescue may act on a process that has been idle for so long, and has this much cache.
    pub fn may_use(&self, idle_seconds: f64, cached_bytes: u64) -> bool {
        (self.rescue > RescueLevel::Off && cached_bytes > 0 && idle_seconds >= self.cache_idle_seconds())
            || (self.rescue > RescueLevel::EmptyCache && idle_seconds >= self.idle_seconds)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum HoldReason {
    /// The driver has refused an allocation.
    #[default]
    Allocation,
    /// The process is parked, and has called CUDA.
    Wake,
    /// The driver has refused memory in the middle of a wake.
    Restore,
}

/// A call into the driver that waits for memory.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct HeldCall {
    pub reason: HoldReason,
    pub since: Time,
    pub size_bytes: u64,
    /// Null before the process has any memory on that GPU.
    pub uuid: Option<String>,
    /// Set while it waits for `serve --rescue`. Each such request has a new number.
    pub server_request: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct RescueStatus {
    #[serde(flatten)]
    pub settings: RescueSettings,
    /// How often the process has been rescued.
    pub count: u64,
    pub held: Option<HeldCall>,
    /// What PyTorch has in host RAM now, for lack of GPU memory.
    pub spilled_bytes: u64,
    /// Why some of the settings cannot work in this process.
    pub limitation: Option<String>,
}

/// A request for memory that the driver refused, and that the program got after all.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Rescue {
    pub uuid: Option<String>,
    pub requested_bytes: u64,
    /// For how long the call was held.
    pub seconds: f64,
    /// What was done to other processes. With none, and nothing else freed or spilled, the call only waited.
    pub steps: Vec<CleanupStep>,
    /// What the process's other libraries gave back.
    pub own_bytes: u64,
    pub spilled_bytes: u64,
}

impl Rescue {
    pub fn freed_bytes(&self) -> u64 {
        self.own_bytes + self.steps.iter().filter_map(|step| step.freed_bytes).sum::<u64>()
    }
}

/// The argument of the helper process.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HelperRequest {
    pub process: ProcessId,
    pub settings: RescueSettings,
    pub task: HelperTask,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HelperTask {
    /// It prints a `MadeRoom`. The other tasks print lines for the user.
    MakeRoom(HeldCall),
    Wake(WakeFor),
    Park,
    /// Each rescue's time, and the bytes that were freed for it.
    Log(Vec<(Time, u64)>),
}

/// What wants a parked process awake.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WakeFor {
    /// A CUDA call that was made since the process was parked.
    Call,
    /// One that the parking itself stopped.
    StoppedCall,
    GpuCell,
    /// Code that can also run while the kernel is parked, so it does not wait for room.
    AnyCell,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct MadeRoom {
    /// Those that freed something.
    pub steps: Vec<CleanupStep>,
    /// The idle processes have nothing to give, whatever the size.
    pub has_nothing: bool,
    /// The request would not fit even if all other processes ended.
    pub is_too_large: bool,
}
