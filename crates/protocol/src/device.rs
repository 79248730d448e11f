//! GPUs, and the ways in which a user names one.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{problem::Problem, text};

/// One GPU. A figure that the driver does not give is null.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Device {
    /// NVML's index, as `nvidia-smi` shows it. The MIG instances of GPU 0 are 100, 101 and so on, and those of GPU 1 start
    /// at 200.
    pub device: u32,
    pub uuid: String,
    pub name: String,
    pub total_bytes: Option<u64>,
    pub used_bytes: Option<u64>,
    pub free_bytes: Option<u64>,
    /// Used memory with no visible process.
    pub unattributed_bytes: Option<u64>,
    pub utilization_percent: Option<u32>,
    pub temperature_celsius: Option<u32>,
    pub power_watts: Option<u32>,
    /// MIG is on. Its memory and processes are those of the devices whose `parent` it is.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_split: bool,
    /// For a MIG instance, the index of its GPU.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub parent: Option<u32>,
    /// The GPU has no memory of its own, so the total, used and free bytes are the host's.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub shares_host_ram: bool,
}

impl Device {
    /// What processes can have. The total also has what the driver reserves.
    pub fn capacity(&self) -> Option<u64> {
        Some(self.used_bytes? + self.free_bytes?)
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

    /// The refusal for a GPU on which the asking process has no memory.
    pub fn unused(&self) -> Problem {
        Problem::not_found(format!("This process holds nothing on GPU {self}. Leave the device out."))
    }
}

impl FromStr for DeviceRef {
    type Err = Problem;

    fn from_str(typed: &str) -> Result<Self, Problem> {
        let lower = typed.trim().to_lowercase();
        let whole = || ("GPU", lower.strip_prefix("gpu-").unwrap_or(&lower));
        let (kind, hex) = lower.strip_prefix("mig-").map_or_else(whole, |hex| ("MIG", hex));
        if lower == "cpu" {
            Ok(Self::Cpu)
        } else if let Ok(index) = lower.parse() {
            Ok(Self::Index(index))
        } else if hex.len() >= 8 && hex.chars().all(|c| c.is_ascii_hexdigit() || c == '-') {
            Ok(Self::Uuid(format!("{kind}-{hex}")))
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

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Devices {
    pub devices: Vec<Device>,
    /// Why there are no devices, and the fix.
    pub notice: Option<String>,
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
}
