//! Owners: the libraries and purposes for which the driver gave memory out.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Time, advice::Advice, ledger::Row};

/// What memory was taken for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Purpose {
    /// A context with nothing in it, apart from its kernel stacks.
    Context,
    /// A stack for every thread that the GPU can run at once.
    Stacks,
    Code,
    Streams,
    /// CUDA graphs, and what they allocate when they are launched.
    Graphs,
    /// A library's own pool, from which it serves its arrays.
    Allocator,
    /// A stream-ordered pool of the driver.
    Pool,
    Buffers,
    Textures,
    /// Page-locked host memory.
    Pinned,
    #[default]
    #[serde(other)]
    Other,
}

/// As much of an owner's memory as one line of the user's code caused.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Origin {
    /// As in `train.py:3` or `In [2]:1`.
    pub line: String,
    /// The module that the line was importing.
    pub import: Option<String>,
    pub size_bytes: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Owner {
    /// The library, or its file where it is not a known one.
    pub name: String,
    pub purpose: Purpose,
    /// Both together, as in `NCCL buffers`.
    pub label: String,
    pub size_bytes: u64,
    /// The ledger's row that has it. Null for an allocator, whose memory is in use, cached or stranded.
    #[serde(deserialize_with = "crate::lenient::or_none")]
    pub row: Option<Row>,
    /// Why this memory is allocated.
    pub why: String,
    #[serde(flatten)]
    pub advice: Advice,
    /// Largest first. What was taken on a library's own thread has none.
    pub origins: Vec<Origin>,
}

/// One process's owners on one GPU. They and `unnamed_bytes` add up to `total_bytes`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct DeviceOwners {
    pub device: u32,
    pub uuid: String,
    /// NVML's figure.
    pub total_bytes: Option<u64>,
    pub unnamed_bytes: Option<u64>,
    pub unnamed_reason: Option<String>,
    /// Largest first.
    pub owners: Vec<Owner>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Owners {
    pub time: Time,
    pub devices: Vec<DeviceOwners>,
    /// Host RAM that is locked for transfers. It is in no GPU's total. Null where owners are off.
    pub pinned_host_bytes: Option<u64>,
    /// Its owners, largest first.
    pub pinned_host: Vec<Owner>,
    /// The probe was loaded after CUDA had started. Earlier memory has no known owner or, if it is pinned, is left out.
    pub is_partial: bool,
}
