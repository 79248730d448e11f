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

    pub fn label(self) -> &'static str {
        ["In use", "Cached", "Stranded", "Unclaimed", "Context"][self as usize]
    }

    /// From Okabe and Ito's palette, which colour-blind readers can tell apart. They are the same in both themes.
    pub fn colour(self) -> [u8; 3] {
        match self {
            Row::InUse => [0x2b, 0x7f, 0xd0],
            Row::Cached => [0x4c, 0xc9, 0xa6],
            Row::Stranded => [0xe6, 0x9f, 0x00],
            Row::Unclaimed => [0xcc, 0x79, 0xa7],
            Row::Context => [0x98, 0xa2, 0xb3],
        }
    }

    pub fn meaning(self) -> &'static str {
        match self {
            Row::InUse => "Live tensors and arrays",
            Row::Cached => "Free, and can be returned now",
            Row::Stranded => "Free, but its allocator cannot return it now",
            Row::Unclaimed => "Allocated outside any known library",
            Row::Context => "The CUDA context and loaded code",
        }
    }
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
    pub rows: Vec<Row>,
    pub reason: String,
}

/// What a probe sees on one device. It becomes a ledger when it is joined with NVML's figure.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Reading {
    pub uuid: String,
    /// CUDA's number for the device inside the process.
    pub ordinal: u32,
    pub shares: Vec<Share>,
    pub unclaimed_bytes: Option<u64>,
    /// Where stacks are recorded, the line whose memory has grown most of late.
    #[serde(default)]
    pub growing_line: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unknown: Option<Unknown>,
}

impl Reading {
    /// All that the libraries and pools took from the driver.
    pub fn reserved_bytes(&self) -> u64 {
        self.shares.iter().map(Share::reserved_bytes).fold(0, u64::saturating_add)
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
    /// It is empty while rows are unknown.
    #[serde(default)]
    pub libraries: Vec<Share>,
    /// Why rows are null although the process has a probe.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unknown_reason: Option<String>,
}

impl Ledger {
    /// Splits `total_bytes` by a probe's reading. A reading that does not fit in the total is from another moment, and
    /// leaves the rows unknown.
    pub fn join(device: u32, uuid: &str, total_bytes: Option<u64>, reading: Option<&Reading>) -> Self {
        let bare = Self { device, uuid: uuid.into(), total_bytes, ..Self::default() };
        let Some(reading) = reading.filter(|r| total_bytes.is_none_or(|total| r.reserved_bytes() <= total)) else {
            return bare;
        };
        let sum = |row: fn(&Share) -> u64| Some(reading.shares.iter().map(row).fold(0, u64::saturating_add));
        let rest = total_bytes.map(|total| total - reading.reserved_bytes());
        // The scan also sees memory that is mapped from other processes, which NVML counts under its owner.
        let unclaimed_bytes = reading.unclaimed_bytes.map(|bytes| bytes.min(rest.unwrap_or(u64::MAX)));
        let unknown = reading.unknown.as_ref();
        let known = |row: Row, bytes: Option<u64>| bytes.filter(|_| unknown.is_none_or(|it| !it.rows.contains(&row)));
        Self {
            in_use_bytes: known(Row::InUse, sum(|share| share.in_use_bytes)),
            cached_bytes: known(Row::Cached, sum(|share| share.cached_bytes)),
            stranded_bytes: known(Row::Stranded, sum(|share| share.stranded_bytes)),
            unclaimed_bytes: known(Row::Unclaimed, unclaimed_bytes),
            context_bytes: known(Row::Context, rest.map(|rest| rest - unclaimed_bytes.unwrap_or(0))),
            libraries: if unknown.is_some() { Vec::new() } else { reading.shares.clone() },
            unknown_reason: unknown.map(|unknown| unknown.reason.clone()),
            ..bare
        }
    }

    pub fn row(&self, row: Row) -> Option<u64> {
        [self.in_use_bytes, self.cached_bytes, self.stranded_bytes, self.unclaimed_bytes, self.context_bytes]
            [row as usize]
    }

    /// NVML's figure or, where it has none, the sum of the rows that are known.
    pub fn known_bytes(&self) -> u64 {
        self.total_bytes.unwrap_or_else(|| Row::ALL.iter().filter_map(|row| self.row(*row)).sum())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rows(total: Option<u64>, unclaimed: u64) -> [Option<u64>; 5] {
        let share = Share { in_use_bytes: 10, cached_bytes: 20, stranded_bytes: 30, ..Share::default() };
        let reading = Reading { shares: vec![share; 2], unclaimed_bytes: Some(unclaimed), ..Reading::default() };
        let ledger = Ledger::join(0, "GPU-0", total, Some(&reading));
        Row::ALL.map(|row| ledger.row(row))
    }

    #[test]
    fn rows_add_up_to_the_total() {
        assert_eq!(rows(Some(200), 5), [20, 40, 60, 5, 75].map(Some));
        assert_eq!(rows(Some(200), 500), [20, 40, 60, 80, 0].map(Some));
    }

    #[test]
    fn a_reading_from_another_moment_is_not_shown() {
        assert_eq!(rows(Some(100), 0), [None; 5]);
    }

    #[test]
    fn rows_that_a_probe_cannot_read_are_unknown_with_its_reason() {
        let unknown = Unknown { rows: vec![Row::Cached, Row::Stranded], reason: "why".into() };
        let share = Share { in_use_bytes: 10, cached_bytes: 20, ..Share::default() };
        let reading = Reading { shares: vec![share], unknown: Some(unknown), ..Reading::default() };
        let ledger = Ledger::join(0, "GPU-0", Some(100), Some(&reading));
        assert_eq!(Row::ALL.map(|row| ledger.row(row)), [Some(10), None, None, None, Some(70)]);
        assert_eq!(ledger.unknown_reason.as_deref(), Some("why"));
    }

    #[test]
    fn rows_show_without_a_total() {
        assert_eq!(rows(None, 5), [Some(20), Some(40), Some(60), Some(5), None]);
    }
}
