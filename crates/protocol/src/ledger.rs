//! The ledger: NVML's figure for one process on one device, split into five rows that add up to it.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// A row of the ledger, in the order in which rows are listed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Row {
    InUse,
    Cached,
    Stranded,
    Unclaimed,
    Context,
}

impl Row {
    pub const ALL: [Row; 5] = [Row::InUse, Row::Cached, Row::Stranded, Row::Unclaimed, Row::Context];
}

/// One library's part of a ledger.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Share {
    pub library: String,
    pub in_use_bytes: u64,
    pub cached_bytes: u64,
    pub stranded_bytes: u64,
    /// Why its free memory cannot be returned, and the setting that prevents that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
}

impl Share {
    pub fn reserved_bytes(&self) -> u64 {
        self.in_use_bytes.saturating_add(self.cached_bytes).saturating_add(self.stranded_bytes)
    }
}

/// Rows that a probe cannot read, and why.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Unknown {
    #[serde(deserialize_with = "crate::lenient::known_items")]
    pub rows: Vec<Row>,
    pub reason: String,
}

/// What the libraries count and NVML does not, such as managed memory.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Excess {
    pub size_bytes: u64,
    /// A sentence that says whose it is, and where.
    pub reason: String,
}

/// The most that has been in use in a process's allocators, by their own high-water marks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct HighWater {
    pub least_bytes: u64,
    /// Null if an allocator keeps no such mark. It is above `least_bytes` if several do.
    pub most_bytes: Option<u64>,
}

/// What a probe sees on one device. It becomes a ledger when it is joined with NVML's figure.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Reading {
    pub uuid: String,
    /// CUDA's number for the device inside the process.
    pub ordinal: u32,
    pub shares: Vec<Share>,
    pub unclaimed_bytes: Option<u64>,
    /// How many scans have measured `unclaimed_bytes`. Memory that came after the last scan counts as context.
    #[serde(default)]
    pub scan_count: u64,
    /// Where stacks are recorded, the line whose memory has grown most of late.
    #[serde(default)]
    pub growing_line: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unknown: Option<Unknown>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub excess: Option<Excess>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub high_water: Option<HighWater>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub swapped_bytes: Option<u64>,
}

impl Reading {
    /// All that the libraries and pools took from the driver.
    pub fn reserved_bytes(&self) -> u64 {
        self.shares.iter().map(Share::reserved_bytes).fold(0, u64::saturating_add)
    }

    /// As much of that as NVML counts.
    pub fn resident_bytes(&self) -> u64 {
        self.reserved_bytes().saturating_sub(self.excess.as_ref().map_or(0, |excess| excess.size_bytes))
    }
}

/// One process's memory on one device. Null is unknown.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Ledger {
    pub device: u32,
    pub uuid: String,
    /// NVML's figure.
    pub total_bytes: Option<u64>,
    pub in_use_bytes: Option<u64>,
    pub cached_bytes: Option<u64>,
    pub stranded_bytes: Option<u64>,
    pub unclaimed_bytes: Option<u64>,
    pub context_bytes: Option<u64>,
    /// The host RAM that holds swapped tensors, if there are any. It is in no row, and not in the total.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub swapped_bytes: Option<u64>,
    /// It is empty while rows are unknown.
    #[serde(default)]
    pub libraries: Vec<Share>,
    /// Why rows are null although the process has a probe.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unknown_reason: Option<String>,
    /// Where there is one, the rows add up to the total and this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub excess: Option<Excess>,
    /// In recordings only, where an allocator has such a mark.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub high_water: Option<HighWater>,
}

impl Ledger {
    pub fn row(&self, row: Row) -> Option<u64> {
        [self.in_use_bytes, self.cached_bytes, self.stranded_bytes, self.unclaimed_bytes, self.context_bytes]
            [row as usize]
    }

    /// NVML's figure or, where it has none, the sum of the rows that are known.
    pub fn known_bytes(&self) -> u64 {
        let rows: u64 = Row::ALL.iter().filter_map(|row| self.row(*row)).fold(0, u64::saturating_add);
        self.total_bytes.unwrap_or(rows.saturating_sub(self.excess.as_ref().map_or(0, |excess| excess.size_bytes)))
    }
}
