//! Devices and processes, as `ps` and the routes list them.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use utoipa::{
    PartialSchema, ToSchema,
    openapi::{RefOr, Schema},
};

use crate::{
    Time,
    action::{Asked, Waiting},
    finding::Finding,
    ledger::Ledger,
    lines::Stacks,
    problem::Problem,
    text,
};

/// One GPU. A figure that the driver does not give is null.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Device {
    /// NVML's index, as `nvidia-smi` shows it.
    pub device: u32,
    pub uuid: String,
    pub name: String,
    pub total_bytes: Option<u64>,
    pub used_bytes: Option<u64>,
    pub free_bytes: Option<u64>,
    /// In use beyond the processes that can be seen.
    pub unattributed_bytes: Option<u64>,
    pub utilization_percent: Option<u32>,
    pub temperature_celsius: Option<u32>,
    pub power_watts: Option<u32>,
}

impl Device {
    /// What processes can have. The total also has what the driver reserves.
    pub fn capacity(&self) -> Option<u64> {
        Some(self.used_bytes? + self.free_bytes?)
    }

    /// With what is unattributed beside these processes.
    pub fn beside(&self, processes: &[Process]) -> Self {
        let ledgers = processes.iter().flat_map(|process| &process.memory).filter(|ledger| ledger.uuid == self.uuid);
        let attributed = ledgers.map(Ledger::known_bytes).fold(0, u64::saturating_add);
        Self { unattributed_bytes: self.used_bytes.map(|used| used.saturating_sub(attributed)), ..self.clone() }
    }
}

/// What `--device` takes: NVML's index, a UUID or `cpu`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "serde_json::Value", into = "serde_json::Value")]
pub enum DeviceRef {
    Index(u32),
    Uuid(String),
    Cpu,
}

impl DeviceRef {
    /// Whether this names the GPU with that index and UUID. The start of a UUID will do, as for `CUDA_VISIBLE_DEVICES`.
    pub fn names(&self, index: u32, uuid: &str) -> bool {
        match self {
            Self::Index(wanted) => *wanted == index,
            Self::Uuid(start) => uuid.starts_with(start),
            Self::Cpu => false,
        }
    }
}

impl FromStr for DeviceRef {
    type Err = Problem;

    fn from_str(typed: &str) -> Result<Self, Problem> {
        let lower = typed.trim().to_lowercase();
        let hex = lower.strip_prefix("gpu-").unwrap_or(&lower);
        if lower == "cpu" {
            Ok(Self::Cpu)
        } else if let Ok(index) = lower.parse() {
            Ok(Self::Index(index))
        } else if hex.len() >= 8 && hex.chars().all(|c| c.is_ascii_hexdigit() || c == '-') {
            Ok(Self::Uuid(format!("GPU-{hex}")))
        } else {
            let why = if lower.starts_with("cuda") { " CUDA's numbers vary with CUDA_VISIBLE_DEVICES." } else { "" };
            Err(Problem::invalid(format!(
                "{:?} is not a device.{why} Give the index that `vramscope ps` shows, a UUID or `cpu`.",
                text::clip(typed, 60)
            )))
        }
    }
}

impl fmt::Display for DeviceRef {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Index(index) => index.fmt(f),
            Self::Uuid(uuid) => uuid.fmt(f),
            Self::Cpu => "cpu".fmt(f),
        }
    }
}

impl TryFrom<serde_json::Value> for DeviceRef {
    type Error = Problem;

    fn try_from(value: serde_json::Value) -> Result<Self, Problem> {
        value.as_str().map_or_else(|| value.to_string().parse(), str::parse)
    }
}

impl From<DeviceRef> for serde_json::Value {
    fn from(device: DeviceRef) -> Self {
        match device {
            DeviceRef::Index(index) => index.into(),
            other => other.to_string().into(),
        }
    }
}

/// A PID with its start time, written `PID-START`, so that a reused PID is never hit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct ProcessId {
    pub pid: u32,
    /// In clock ticks since boot.
    pub start: u64,
}

impl ToSchema for ProcessId {}

impl PartialSchema for ProcessId {
    fn schema() -> RefOr<Schema> {
        String::schema()
    }
}

impl fmt::Display for ProcessId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}-{}", self.pid, self.start)
    }
}

impl FromStr for ProcessId {
    type Err = Problem;

    fn from_str(id: &str) -> Result<Self, Problem> {
        let parse =
            || id.split_once('-').and_then(|(a, b)| Some(Self { pid: a.parse().ok()?, start: b.parse().ok()? }));
        parse().ok_or_else(|| {
            Problem::not_found(format!(
                "{:?} is not a process id. Take the `id` field, not the PID, from /api/v1/processes.",
                text::clip(id, 60)
            ))
        })
    }
}

impl TryFrom<String> for ProcessId {
    type Error = Problem;

    fn try_from(id: String) -> Result<Self, Problem> {
        id.parse()
    }
}

impl From<ProcessId> for String {
    fn from(id: ProcessId) -> Self {
        id.to_string()
    }
}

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
    /// Set for ranks and workers.
    pub parent: Option<Parent>,
    /// Whether the watcher's user may read its holders and act on it.
    pub permitted: bool,
    /// Whether it has a probe.
    pub attached: bool,
    /// Why an attached process has no ledger rows, or stale ones.
    pub probe_trouble: Option<String>,
    /// Null for all but attached kernels.
    pub cell_running: Option<bool>,
    /// Since when it was seen to be idle. Null while it works, and where it was not seen.
    pub idle_since: Option<Time>,
    /// Resident host RAM.
    pub host_bytes: Option<u64>,
    /// One ledger for each device.
    pub memory: Vec<Ledger>,
    /// Actions that wait for a safe point.
    pub waiting: Vec<Waiting>,
    /// Its leaks and bare contexts. Out-of-memory errors are events.
    pub findings: Vec<Finding>,
    /// Null where it has no probe that can record them.
    pub stacks: Option<Stacks>,
    pub parked: Option<Parked>,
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

    /// The device to search when none is chosen: its GPUs, or `cpu` if it uses none.
    pub fn default_device(&self) -> Option<DeviceRef> {
        self.memory.is_empty().then_some(DeviceRef::Cpu)
    }

    /// Why its figures are late or missing, although it has a probe.
    pub fn limitation(&self) -> Option<String> {
        let unknown = self.memory.iter().find_map(|ledger| ledger.unknown_reason.as_ref());
        self.probe_trouble.clone().or(unknown.map(|why| format!("Some rows are unknown. {why}")))
    }

    /// What to tell someone who needs this process's probe and finds none.
    pub fn how_to_attach(&self) -> String {
        match self.kind {
            ProcessKind::Notebook => format!("Run `vramscope attach {}`.", self.pid),
            ProcessKind::Script => {
                "Start it with `vramscope run -- COMMAND`, or call `vramscope.start()` in it.".into()
            }
            ProcessKind::Program => "Start it with `vramscope run -- COMMAND`.".into(),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Devices {
    pub devices: Vec<Device>,
    /// Why there are no devices, and the fix.
    pub notice: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Processes {
    pub processes: Vec<Process>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn devices_are_read_as_people_type_them() {
        assert_eq!(" CPU ".parse(), Ok(DeviceRef::Cpu));
        assert_eq!("1".parse(), Ok(DeviceRef::Index(1)));
        for typed in ["GPU-045BE935-3059", "gpu-045be935-3059", "045be935-3059"] {
            assert!(typed.parse::<DeviceRef>().unwrap().names(7, "GPU-045be935-3059-0ec1"));
        }
        assert!("cuda:0".parse::<DeviceRef>().unwrap_err().detail.contains("CUDA_VISIBLE_DEVICES"));
        assert!(serde_json::from_str::<DeviceRef>("-1").is_err());
    }

    #[test]
    fn a_bare_pid_is_no_id() {
        assert_eq!("12-34".parse(), Ok(ProcessId { pid: 12, start: 34 }));
        assert_eq!("12".parse::<ProcessId>().unwrap_err().status, 404);
    }
}
