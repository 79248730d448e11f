//! Lists every device allocation of this process with no hook, by asking the driver about its reserved addresses.
//!
//! Outside pools it can miss a small allocation that lies behind a freed one in the same 2 MiB page.

use std::{collections::BTreeMap, ops::Range};

use procfs::process::{MMPermissions, MMapPath, MemoryMap};
use vramscope_analysis::ledger::POOL_LIBRARY;
use vramscope_gpu::{Driver, Pointer};
use vramscope_protocol::{
    MIB,
    map::{Block, BlockState, Segment},
};

/// The driver maps memory in pages of this size, and packs small allocations within them.
const PAGE: u64 = 2 * MIB;
const ALIGNMENT: u64 = 512;
/// About 50 ms of questions to the driver.
const MAX_CLOSER_LOOKS: u64 = 500_000;

/// Every allocation, in address order. `pools` are those known so far, each as its handle, reserved and used bytes.
pub fn scan(driver: &dyn Driver, maps: &[MemoryMap], pools: &[(usize, u64, u64)]) -> Vec<Pointer> {
    let mut found = BTreeMap::new();
    for map in maps.iter().filter(|map| is_reservation(map)) {
        sweep(driver, map.address.0..map.address.1, PAGE, &mut found);
    }
    // A pool tells how much is in use, so there the scan knows what it has missed, and can look closer.
    for (handle, reserved, used) in pools {
        let mut step = PAGE;
        loop {
            let own = || found.values().filter(|pointer| pointer.pool == *handle);
            let (Some(first), Some(last)) = (own().next(), own().next_back()) else { break };
            let around = first.address.saturating_sub(*reserved)..last.address + reserved;
            step /= 4;
            let is_whole = own().map(|pointer| pointer.size_bytes).sum::<u64>() >= *used;
            if is_whole || step < ALIGNMENT || (around.end - around.start) / step > MAX_CLOSER_LOOKS {
                break;
            }
            sweep(driver, around, step, &mut found);
        }
    }
    found.into_values().collect()
}

fn sweep(driver: &dyn Driver, range: Range<u64>, step: u64, found: &mut BTreeMap<u64, Pointer>) {
    let mut at = range.start.next_multiple_of(step);
    while at < range.end {
        match driver.pointer(at).and_then(|pointer| backed(pointer, at)) {
            Some(pointer) => {
                at = (pointer.address + pointer.size_bytes).next_multiple_of(ALIGNMENT);
                found.insert(pointer.address, pointer);
            }
            None => at = (at + 1).next_multiple_of(step),
        }
    }
}

/// The memory that is really behind `at`. For an expandable segment the driver's range is the whole reservation.
fn backed(mut pointer: Pointer, at: u64) -> Option<Pointer> {
    if pointer.context == 0 && pointer.pool == 0 {
        pointer.address = pointer.mapping_address;
        pointer.size_bytes = pointer.mapping_bytes;
    }
    (pointer.address..pointer.address + pointer.size_bytes).contains(&at).then_some(pointer)
}

/// A pool's segments: the runs of chunks that its live allocations touch, then the rest, whose place is unknown.
pub fn pool_segments<'a>(live: impl Iterator<Item = &'a Pointer>, reserved_bytes: u64) -> Vec<Segment> {
    let blank = Segment { library: POOL_LIBRARY.into(), ..Segment::default() };
    let mut runs: Vec<(Segment, Vec<(u64, u64)>)> = Vec::new();
    for pointer in live {
        // The mapping is the chunk in which the scan met the allocation, which may not be its first.
        let chunk = pointer.mapping_bytes.max(PAGE);
        let base =
            pointer.mapping_address - pointer.mapping_address.saturating_sub(pointer.address).next_multiple_of(chunk);
        let end = base + (pointer.address + pointer.size_bytes - base).next_multiple_of(chunk);
        if runs.last().is_none_or(|(run, _)| run.address + run.size_bytes < base) {
            runs.push((Segment { address: base, page_bytes: Some(chunk), ..blank.clone() }, Vec::new()));
        }
        if let Some((run, blocks)) = runs.last_mut() {
            run.size_bytes = end - run.address;
            blocks.push((pointer.address, pointer.size_bytes));
        }
    }
    let mut segments: Vec<_> = runs.into_iter().map(|(run, blocks)| run.with_live(blocks)).collect();
    let size_bytes = reserved_bytes.saturating_sub(segments.iter().map(|segment| segment.size_bytes).sum());
    if size_bytes > 0 {
        segments.push(Segment { size_bytes, ..blank }.with_live([]));
    }
    segments
}

/// Segments that add up to `unclaimed_bytes`: each large allocation outside `claimed`, then the rest as one.
pub fn unclaimed_segments<'a>(
    scanned: impl Iterator<Item = &'a Pointer>,
    claimed: &[Segment],
    unclaimed_bytes: u64,
) -> Vec<Segment> {
    let segment = |address, size_bytes| Segment {
        library: "unclaimed".into(),
        address,
        size_bytes,
        blocks: vec![Block::new(address, size_bytes, BlockState::Unclaimed)],
        ..Segment::default()
    };
    let mut ranges: Vec<_> = claimed.iter().map(|known| (known.address, known.address + known.size_bytes)).collect();
    ranges.sort_unstable();
    let is_claimed =
        |address| ranges[..ranges.partition_point(|r| r.0 <= address)].last().is_some_and(|r| address < r.1);
    // A library that does not tell its addresses could own any of them.
    let can_tell = claimed.iter().all(|known| known.address != 0);
    let mut rest = unclaimed_bytes;
    let mut segments = Vec::new();
    for pointer in scanned.filter(|p| can_tell && p.size_bytes >= PAGE && !is_claimed(p.address)) {
        if let Some(left) = rest.checked_sub(pointer.size_bytes) {
            rest = left;
            segments.push(segment(pointer.address, pointer.size_bytes));
        }
    }
    if rest > 0 {
        segments.push(segment(0, rest));
    }
    segments
}

/// The driver reserves its addresses as anonymous mappings that cannot be accessed.
fn is_reservation(map: &MemoryMap) -> bool {
    map.perms == MMPermissions::PRIVATE && map.pathname == MMapPath::Anonymous
}

#[cfg(test)]
mod tests {
    use procfs::{FromBufRead, process::MemoryMaps};
    use vramscope_analysis::ledger::segments::AllocatorRules;

    use super::*;

    #[test]
    fn only_anonymous_reservations_are_scanned() {
        let reservation = |line: &str| {
            let map = MemoryMaps::from_buf_read(line.as_bytes()).unwrap().0.remove(0);
            is_reservation(&map).then_some(map.address)
        };
        assert_eq!(reservation("200000-600000 ---p 00000000 00:00 0 "), Some((0x200000, 0x600000)));
        assert_eq!(reservation("200000-600000 rw-p 00000000 00:00 0 "), None);
        assert_eq!(reservation("200000-600000 ---p 00001000 fe:00 12   /usr/lib/libc.so"), None);
    }

    #[test]
    fn a_pool_keeps_every_chunk_that_a_live_allocation_touches() {
        let live = [(0x302000000, 10 * MIB, 0x302000000), (0x347600800, 3 * MIB, 0x346000000)];
        let live = live.map(|(address, size_bytes, mapping_address)| Pointer {
            address,
            size_bytes,
            mapping_address,
            mapping_bytes: 32 * MIB,
            ..Pointer::default()
        });
        let crossing = Pointer { address: 0x347f00000, ..live[1] };
        let cached = |live: &[Pointer]| -> u64 {
            pool_segments(live.iter(), 1120 * MIB).iter().map(|segment| segment.returnable_bytes(|_| false)).sum()
        };
        assert_eq!(cached(&live), (1120 - 64) * MIB);
        assert_eq!(cached(&[live[0], crossing]), (1120 - 96) * MIB);
        assert_eq!(cached(&[live[0], Pointer { mapping_address: 0x348000000, ..crossing }]), (1120 - 96) * MIB);
    }
}
