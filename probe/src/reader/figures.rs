//! Ledger rows, gauges and maps, from what was last read. The last exact figures correct the counters.

use std::collections::BTreeMap;

use vramscope_analysis::ledger::POOL_LIBRARY;
use vramscope_analysis::ledger::{
    cell::{Gauge, Gauges},
    excess::Cause,
    join_ledger,
    segments::AllocatorRules,
};
use vramscope_gpu::Gpu;
use vramscope_protocol::{
    ledger::{Excess, Ledger, Reading, Row, Share, Unknown},
    lines::{Line, Stacks},
    map::{DeviceMap, Map, Segment},
};

use super::{Layout, Reader};
use crate::{
    program::{CountersAddress, LibraryUsage},
    scan,
    swap::Swapped,
};

impl Reader {
    /// The reading, joined with the figure that NVML gave before it. `index` is NVML's.
    pub fn ledger(&self, index: u32, reading: &Reading) -> Ledger {
        join_ledger(index, &reading.uuid, self.total(&reading.uuid), Some(reading))
    }

    pub fn lines(&self, ordinal: u32) -> Vec<Line> {
        self.devices[&ordinal].layouts.values().flat_map(|layout| &layout.lines).cloned().collect()
    }

    pub fn spilled_blocks(&self, gpu: &Gpu) -> impl Iterator<Item = vramscope_analysis::heap::LiveBlock> {
        let layouts = self.devices.get(&gpu.ordinal).into_iter().flat_map(|state| state.layouts.values());
        layouts.flat_map(|layout| &layout.spilled).cloned()
    }

    /// Figures that move when the program allocates or frees.
    pub fn activity(&self) -> Vec<u64> {
        let libraries =
            self.devices.values().flat_map(|state| &state.counts.usages).flat_map(|u| [u.activity, u.in_use_bytes]);
        let pools = self.devices.values().flat_map(|state| &state.counts.pools).map(|pool| pool.2);
        libraries.chain(pools).chain([vramscope_gpu::allocations_version()]).collect()
    }

    /// By the UUID of each GPU.
    pub fn cached_bytes(&self) -> BTreeMap<String, u64> {
        let cached = |gpu: &Gpu| self.reading(gpu).shares.iter().map(|share| share.cached_bytes).sum();
        self.gpus.iter().map(|gpu| (gpu.uuid.clone(), cached(gpu))).collect()
    }

    /// What the driver's pools had reserved on that device.
    pub fn pool_bytes(&self, ordinal: u32) -> u64 {
        self.devices.get(&ordinal).into_iter().flat_map(|state| &state.counts.pools).map(|pool| pool.1).sum()
    }

    /// Whether a pool of the driver's had free memory.
    pub fn has_pool_cache(&self) -> bool {
        self.devices.values().flat_map(|state| &state.counts.pools).any(|(_, reserved, used)| reserved > used)
    }

    pub fn stacks(&self) -> Option<Stacks> {
        self.devices.values().flat_map(|state| &state.counts.usages).find_map(|usage| usage.stacks)
    }

    pub fn unknown(&self, gpu: &Gpu) -> Option<Unknown> {
        self.devices[&gpu.ordinal].counts.usages.iter().find_map(|usage| usage.unknown.clone())
    }

    pub fn excess(&self, gpu: &Gpu) -> Option<Excess> {
        self.devices[&gpu.ordinal].excess.as_ref().map(|found| found.excess.clone())
    }

    /// What is in use by both a library's count and a driver pool's.
    pub fn counted_twice(&self, gpu: &Gpu) -> u64 {
        let found = self.devices[&gpu.ordinal].excess.as_ref();
        found.filter(|found| found.cause == Cause::DriverPool).map_or(0, |found| found.excess.size_bytes)
    }

    pub fn counters_address(&self, gpu: &Gpu) -> Option<CountersAddress> {
        self.devices.get(&gpu.ordinal)?.counts.usages.iter().find_map(|usage| usage.counters_address)
    }

    pub fn limit(&self, uuid: &str, library: &str) -> Option<u64> {
        let state = &self.devices[&self.gpus.iter().find(|gpu| gpu.uuid == uuid)?.ordinal];
        state.counts.usages.iter().find(|usage| usage.library == library)?.limit_bytes
    }

    /// What is in use, as of the last reading.
    pub fn gauges(&self) -> Gauges {
        let on_device = |gpu: &Gpu| {
            let state = &self.devices[&gpu.ordinal];
            let gauge = |&LibraryUsage { ref library, in_use_bytes, peak_bytes, taken_bytes, .. }| {
                (library.clone(), Gauge { in_use_bytes, peak_bytes, taken_bytes })
            };
            let in_use_bytes = state.counts.unowned_pooled_bytes();
            let has_pool = state.counts.pools.iter().any(|pool| pool.1 > 0);
            let pools = has_pool.then(|| (POOL_LIBRARY.into(), Gauge { in_use_bytes, ..Gauge::default() }));
            (gpu.uuid.clone(), state.counts.usages.iter().map(gauge).chain(pools).collect())
        };
        self.gpus.iter().map(on_device).collect()
    }

    fn pool_segments(&self, gpu: &Gpu) -> Vec<Segment> {
        let segments = |(handle, reserved, _): &(usize, u64, u64)| {
            scan::pool_segments(self.scanned.iter().filter(|pointer| pointer.pool == *handle), *reserved)
        };
        self.devices[&gpu.ordinal].counts.pools.iter().flat_map(segments).collect()
    }

    pub(crate) fn reading(&self, gpu: &Gpu) -> Reading {
        let state = &self.devices[&gpu.ordinal];
        let (reserved, mut used) = state.counts.pools.iter().fold((0, 0), |sum, pool| (sum.0 + pool.1, sum.1 + pool.2));
        let free = u64::saturating_sub(reserved, used);
        let cached_bytes = share_of(POOL_LIBRARY, &self.pool_segments(gpu)).cached_bytes.min(free);
        let mut shares = Vec::new();
        for usage in &state.counts.usages {
            shares.push(if usage.pooled {
                let reserved_bytes = usage.reserved_bytes.min(used);
                used -= reserved_bytes;
                estimate(&LibraryUsage { reserved_bytes, ..usage.clone() }, None)
            } else {
                estimate(usage, state.layouts.get(&usage.library))
            });
        }
        let stranded_bytes = free - cached_bytes;
        shares.push(Share {
            library: POOL_LIBRARY.into(),
            in_use_bytes: used,
            cached_bytes,
            stranded_bytes,
            note: None,
        });
        shares.retain(|share| share.reserved_bytes() > 0);
        let unknown = self.unknown(gpu);
        // What a library cannot count would pass for a stranger's.
        let is_uncounted = unknown.as_ref().is_some_and(|unknown| unknown.rows.contains(&Row::Unclaimed));
        Reading {
            uuid: gpu.uuid.clone(),
            ordinal: gpu.ordinal,
            shares,
            unclaimed_bytes: state.unclaimed_bytes.filter(|_| !is_uncounted),
            scan_count: state.scan_count,
            growing_line: None,
            unknown,
            excess: self.excess(gpu),
            high_water: None,
            swapped_bytes: self.swaps.on(gpu.ordinal).map(Swapped::host_bytes).filter(|bytes| *bytes > 0),
        }
    }

    /// The device's segments as of the last `read`.
    pub fn segments(&self, gpu: &Gpu) -> Vec<Segment> {
        let state = &self.devices[&gpu.ordinal];
        // A map that lacks a library's segments would show them as unclaimed, or its free memory as cached.
        if self.unknown(gpu).is_some() {
            return Vec::new();
        }
        let of_library = |usage: &LibraryUsage| {
            state.layouts.get(&usage.library).map_or_else(|| amounts(estimate(usage, None)), |l| l.segments.clone())
        };
        let mut segments: Vec<_> =
            state.counts.usages.iter().filter(|usage| !usage.pooled).flat_map(of_library).collect();
        let direct = self.scanned.iter().filter(|pointer| pointer.ordinal == gpu.ordinal && pointer.pool == 0);
        let unclaimed = scan::unclaimed_segments(direct, &segments, state.unclaimed_bytes.unwrap_or(0));
        // To the driver's pool, an arena in it is one live block, which would join all the arena's arrays together.
        let pooled =
            |share: &Share| state.counts.usages.iter().all(|usage| usage.library != share.library || usage.pooled);
        let in_pools = match state.counts.usages.iter().any(|usage| usage.pooled && usage.arena.is_some()) {
            true => self.reading(gpu).shares.into_iter().filter(pooled).flat_map(amounts).collect(),
            false => self.pool_segments(gpu),
        };
        segments.extend(in_pools.into_iter().chain(unclaimed));
        segments
    }

    fn stale_layouts(&self) -> impl Iterator<Item = &Layout> {
        self.devices.values().flat_map(|s| s.layouts.values().filter(|layout| !s.counts.usages.contains(&layout.usage)))
    }

    /// `None` for a map that is up to date.
    pub fn map_revision(&self) -> Option<u64> {
        self.stale_layouts().next().map(|_| self.revision)
    }

    pub fn map(&self) -> Map {
        let device =
            |gpu: &Gpu| DeviceMap { device: gpu.ordinal, uuid: gpu.uuid.clone(), segments: self.segments(gpu) };
        Map {
            time: self.stale_layouts().map(|layout| layout.time).fold(vramscope_system::now(), f64::min),
            revision: self.map_revision(),
            devices: self.gpus.iter().map(device).collect(),
        }
    }
}

pub(crate) fn share_of(library: &str, segments: &[Segment]) -> Share {
    Share {
        library: library.into(),
        in_use_bytes: segments.iter().map(Segment::live_bytes).sum(),
        cached_bytes: segments.iter().map(|segment| segment.returnable_bytes(|_| false)).sum(),
        stranded_bytes: segments.iter().map(Segment::stranded_bytes).sum(),
        note: None,
    }
}

/// The share by the counters, corrected by how far off they were when the segments were last read.
fn estimate(usage: &LibraryUsage, layout: Option<&Layout>) -> Share {
    let error = layout.map_or(0, |layout| layout.share.stranded_bytes as i64 - layout.usage.stranded_bytes as i64);
    let free = usage.reserved_bytes.saturating_sub(usage.in_use_bytes);
    let stranded_bytes = usage.stranded_bytes.saturating_add_signed(error).min(free);
    let (library, note) = (usage.library.clone(), usage.arena.clone());
    Share {
        library,
        in_use_bytes: usage.reserved_bytes - free,
        cached_bytes: free - stranded_bytes,
        stranded_bytes,
        note,
    }
}

/// Stand-ins for the segments of a library that tells only amounts.
fn amounts(share: Share) -> Vec<Segment> {
    let blank = Segment { library: share.library, ..Segment::default() };
    let kept = Segment {
        size_bytes: share.in_use_bytes + share.stranded_bytes,
        pinned: share.note.is_some(),
        ..blank.clone()
    };
    let segments =
        [kept.with_live([(0, share.in_use_bytes)]), Segment { size_bytes: share.cached_bytes, ..blank }.with_live([])];
    segments.into_iter().filter(|segment| segment.size_bytes > 0).collect()
}
