//! Where the memory is: a probe's reading, joined with NVML's figure into a ledger.

pub mod cell;
pub mod excess;
pub mod lines;
pub mod segments;

use vramscope_protocol::{
    device::Device,
    ledger::{Ledger, Reading, Row, Share},
    process::Process,
};

/// In place of a library, for the driver's stream-ordered pools.
pub const POOL_LIBRARY: &str = "cuda pool";

/// Splits `total_bytes` by a probe's reading. A reading that does not fit in the total is from another moment, and
/// leaves the rows unknown.
pub fn join_ledger(device: u32, uuid: &str, total_bytes: Option<u64>, reading: Option<&Reading>) -> Ledger {
    let high_water = reading.and_then(|reading| reading.high_water);
    let swapped_bytes = reading.and_then(|reading| reading.swapped_bytes);
    let bare = Ledger { device, uuid: uuid.into(), total_bytes, high_water, swapped_bytes, ..Ledger::default() };
    let Some(reading) = reading.filter(|r| total_bytes.is_none_or(|total| r.resident_bytes() <= total)) else {
        return bare;
    };
    let sum = |row: fn(&Share) -> u64| Some(reading.shares.iter().map(row).fold(0, u64::saturating_add));
    let rest = total_bytes.map(|total| total - reading.resident_bytes());
    // The scan also sees memory that is mapped from other processes, which NVML counts under its owner.
    let unclaimed_bytes = reading.unclaimed_bytes.map(|bytes| bytes.min(rest.unwrap_or(u64::MAX)));
    let unknown = reading.unknown.as_ref();
    let known = |row: Row, bytes: Option<u64>| bytes.filter(|_| unknown.is_none_or(|it| !it.rows.contains(&row)));
    Ledger {
        in_use_bytes: known(Row::InUse, sum(|share| share.in_use_bytes)),
        cached_bytes: known(Row::Cached, sum(|share| share.cached_bytes)),
        stranded_bytes: known(Row::Stranded, sum(|share| share.stranded_bytes)),
        unclaimed_bytes: known(Row::Unclaimed, unclaimed_bytes),
        context_bytes: known(Row::Context, rest.map(|rest| rest - unclaimed_bytes.unwrap_or(0))),
        libraries: if unknown.is_some() { Vec::new() } else { reading.shares.clone() },
        unknown_reason: unknown.map(|unknown| unknown.reason.clone()),
        excess: reading.excess.clone(),
        ..bare
    }
}

/// Joins a reading with whichever of several `totals` it belongs to, when memory moved while it was taken. The context
/// hardly ever changes, so the right total is the one that keeps it nearest to `usual_context_bytes`.
pub fn join_nearest(
    device: u32,
    uuid: &str,
    totals: &[u64],
    reading: Option<&Reading>,
    usual_context_bytes: u64,
) -> Option<Ledger> {
    let joined = totals.iter().map(|total| join_ledger(device, uuid, Some(*total), reading));
    joined
        .filter(|ledger| ledger.context_bytes.is_some())
        .min_by_key(|ledger| ledger.context_bytes.unwrap_or(0).abs_diff(usual_context_bytes))
}

/// The device, with what is unattributed beside these processes.
pub fn with_unattributed(device: &Device, processes: &[Process]) -> Device {
    let ledgers = processes.iter().flat_map(|process| &process.memory).filter(|ledger| ledger.uuid == device.uuid);
    let attributed = ledgers.map(Ledger::known_bytes).fold(0, u64::saturating_add);
    // The rest is the instances' processes, or the host's.
    let used = device.used_bytes.filter(|_| !device.is_split && !device.shares_host_ram);
    Device { unattributed_bytes: used.map(|used| used.saturating_sub(attributed)), ..device.clone() }
}

#[cfg(test)]
mod tests {
    use vramscope_protocol::ledger::Unknown;

    use super::*;

    fn rows(total: Option<u64>, unclaimed: u64) -> [Option<u64>; 5] {
        let share = Share { in_use_bytes: 10, cached_bytes: 20, stranded_bytes: 30, ..Share::default() };
        let reading = Reading { shares: vec![share; 2], unclaimed_bytes: Some(unclaimed), ..Reading::default() };
        let ledger = join_ledger(0, "GPU-0", total, Some(&reading));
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
        let ledger = join_ledger(0, "GPU-0", Some(100), Some(&reading));
        assert_eq!(Row::ALL.map(|row| ledger.row(row)), [Some(10), None, None, None, Some(70)]);
        assert_eq!(ledger.unknown_reason.as_deref(), Some("why"));
    }

    #[test]
    fn rows_show_without_a_total() {
        assert_eq!(rows(None, 5), [Some(20), Some(40), Some(60), Some(5), None]);
    }
}
