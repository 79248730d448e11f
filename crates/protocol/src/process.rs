//! Processes, as `ps` and the routes list them.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    Time,
    action::{Asked, Waiting},
    device::DeviceRef,
    finding::Finding,
    ledger::Ledger,
    lines::Stacks,
    process_id::ProcessId,
    rescue::{HeldCall, RescueStatus},
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ProcessKind {
    /// A Jupyter kernel.
    Notebook,
    /// Any other Python program.
    Script,
    #[default]
    #[serde(other)]
    Program,
}

/// The process that started a rank or a worker.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Parent {
    pub pid: u32,
    pub name: String,
}

/// What a launcher's variables say of the job that a process is in.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Job {
    /// The same in all of its processes, on every host.
    pub name: String,
    /// How many ranks it has in all.
    pub size: Option<u32>,
}

/// Where a process stands in its job. Ray's workers have a job and no rank.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobPlace {
    pub rank: Option<u32>,
    pub job: Option<Job>,
}

impl JobPlace {
    pub fn has_other_ranks(&self) -> bool {
        self.rank > Some(0) || self.job.as_ref().is_some_and(|job| job.size > Some(1))
    }
}

/// A process's GPU state, while it is in host RAM.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Parked {
    pub since: Time,
    pub asked: Asked,
    pub size_bytes: u64,
    /// What it held on each device, and needs there to wake.
    pub memory: Vec<Ledger>,
    /// A restore failed, and the state is gone.
    pub is_lost: bool,
}

/// A process that holds GPU memory, is parked or has a probe.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Process {
    pub id: ProcessId,
    pub pid: u32,
    /// The notebook, script or program.
    pub name: String,
    pub kind: ProcessKind,
    pub command: String,
    pub user: String,
    /// The container, pod or Slurm job that it runs in.
    pub container: Option<String>,
    /// Jupyter's id for the kernel, in any language, that it is.
    pub kernel_id: Option<String>,
    pub rank: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub job: Option<Job>,
    /// Set for ranks and workers.
    pub parent: Option<Parent>,
    /// The nearest listed process that it descends from. `kill` of that one ends this one too.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ancestor: Option<ProcessId>,
    /// Whether the watcher's user may read its holders and act on it.
    pub permitted: bool,
    /// Whether it has a probe that this vramscope can use.
    pub attached: bool,
    /// Why a process that has a probe has no ledger rows, or stale ones.
    pub probe_trouble: Option<String>,
    /// Null for all but attached kernels.
    pub cell_running: Option<bool>,
    /// When its probe last recorded a step for `peak`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub peak_time: Option<Time>,
    /// Since when it was seen to be idle. Null while it works, and where it was not seen.
    pub idle_since: Option<Time>,
    /// Resident host RAM.
    pub host_bytes: Option<u64>,
    /// One ledger for each device.
    pub memory: Vec<Ledger>,
    /// Actions that wait for a safe point.
    pub waiting: Vec<Waiting>,
    /// Its leaks and unused contexts. Out-of-memory errors are events.
    pub findings: Vec<Finding>,
    /// Null where it has no probe that can record them.
    #[serde(default, deserialize_with = "crate::lenient::or_none")]
    pub stacks: Option<Stacks>,
    pub parked: Option<Parked>,
    /// Null where it has no probe, or the probe has not answered yet.
    #[serde(deserialize_with = "crate::lenient::or_none")]
    pub rescue: Option<RescueStatus>,
}

impl Process {
    /// Adds one figure up over the devices. It is unknown if it is unknown on any of them.
    pub fn sum(&self, figure: impl Fn(&Ledger) -> Option<u64>) -> Option<u64> {
        self.memory.iter().map(figure).sum()
    }

    /// All that it is known to hold, on every device.
    pub fn known_bytes(&self) -> u64 {
        self.memory.iter().map(Ledger::known_bytes).sum()
    }

    /// Its call into the driver that waits for memory.
    pub fn held_call(&self) -> Option<&HeldCall> {
        self.rescue.as_ref()?.held.as_ref()
    }

    /// Whether `attach` is what would show more of it.
    pub fn lacks_probe(&self) -> bool {
        !self.attached && self.probe_trouble.is_none()
    }

    /// If it has a probe of another protocol: why that cannot be used, and what to do.
    pub fn unusable_probe(&self) -> Option<&str> {
        self.probe_trouble.as_deref().filter(|_| !self.attached)
    }

    pub fn has_other_ranks(&self) -> bool {
        JobPlace { rank: self.rank, job: self.job.clone() }.has_other_ranks()
    }

    /// Whether it is a rank that may be in the middle of a step.
    pub fn is_running_rank(&self) -> bool {
        self.has_other_ranks() && self.cell_running != Some(false)
    }

    /// The device to search when none is chosen: its GPUs, or `cpu` if it uses none.
    pub fn default_device(&self) -> Option<DeviceRef> {
        self.memory.is_empty().then_some(DeviceRef::Cpu)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Processes {
    pub processes: Vec<Process>,
}
