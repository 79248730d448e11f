//! Findings: something that is wrong, the figures behind it, and its cure.

use serde::{Deserialize, Serialize};
use strum::VariantArray;
use utoipa::ToSchema;

use crate::{Time, advice::Advice, ledger::Row};

/// Each kind has a module in the analysis crate's `findings`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema, VariantArray)]
#[serde(rename_all = "snake_case")]
pub enum FindingKind {
    Leak,
    Oom,
    /// A rank holds a context, and nothing else, on another rank's GPU.
    BareContext,
    /// A forked worker keeps the memory of a process that has ended.
    Leftover,
    #[default]
    #[serde(other)]
    Other,
}

impl FindingKind {
    pub const ALL: &[Self] = Self::VARIANTS;
}

/// Why a request for memory failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// There was enough free memory, in pieces or pools that the request could not use.
    Fragmentation,
    /// Other processes held the memory.
    Neighbour,
    Leak,
    /// The program's own data filled the GPU, or its limit.
    LiveData,
    /// The request alone would not have fitted.
    TooLarge,
    /// A setting of a server or a library requests more memory than is available.
    Setting,
    /// The host's RAM, pinned memory or /dev/shm ran out.
    HostMemory,
    /// One kernel needs more on-chip shared memory than the GPU has.
    KernelResources,
    /// The error only looks like a lack of memory, or follows from an error elsewhere.
    NotMemory,
    /// The program continued.
    Warning,
    #[serde(other)]
    Unknown,
}

impl Cause {
    /// Whether a GPU's memory ran out.
    pub fn is_gpu_memory(self) -> bool {
        !matches!(self, Self::HostMemory | Self::KernelResources | Self::NotMemory | Self::Warning)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Finding {
    pub kind: FindingKind,
    pub time: Option<Time>,
    /// In a snapshot, its place in the trace.
    pub event: Option<u32>,
    pub device: Option<u32>,
    pub uuid: Option<String>,
    /// What is wrong, with its figures.
    pub summary: String,
    #[serde(flatten)]
    pub advice: Advice,
    /// The user's line of code that allocated it, where stacks were recorded.
    pub line: Option<String>,
    /// Set for an out-of-memory error, like the next three fields.
    pub cause: Option<Cause>,
    pub requested_bytes: Option<u64>,
    /// The library or server whose message it was.
    pub library: Option<String>,
    /// The file that `vramscope open` shows.
    pub evidence: Option<String>,
    /// Set for a leak, like the next two fields.
    pub growth_per_minute_bytes: Option<u64>,
    pub full_in_seconds: Option<u64>,
    /// The ledger row that grows. It is unknown without a probe, and until the probe has scanned the new memory.
    #[serde(default, deserialize_with = "crate::lenient::or_none")]
    pub row: Option<Row>,
}
