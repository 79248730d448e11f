//! Gathers the allocators' own high-water marks, which have a peak that came and went between two readings.

use std::collections::BTreeMap;

use vramscope_analysis::ledger::POOL_LIBRARY;
use vramscope_gpu::{Gpu, loaded_driver};
use vramscope_protocol::ledger::HighWater;

use super::Reader;

/// One device's marks so far.
#[derive(Default)]
pub struct Marks {
    by_library: BTreeMap<String, u64>,
    /// An allocator with no mark has had memory, or a mark was reset unseen.
    is_open: bool,
}

impl Marks {
    fn note(&mut self, library: &str, bytes: u64) {
        let mark = self.by_library.entry(library.into()).or_default();
        self.is_open |= bytes < *mark;
        *mark = bytes.max(*mark);
    }
}

impl Reader {
    /// `before_reset` is PyTorch's highest mark at the moments when the program reset it.
    pub fn high_water(&mut self, gpu: &Gpu, before_reset: u64) -> Option<HighWater> {
        let driver = loaded_driver()?;
        let peaks = |gpu: &Gpu| self.pools(driver, gpu).into_iter().map(|pool| driver.pool_peak(pool)).sum();
        let of_pools: Option<u64> = driver.bound(gpu, peaks);
        let state = self.devices.get_mut(&gpu.ordinal)?;
        let (marks, mut fixed_bytes) = (&mut state.marks, 0);
        for usage in state.counts.usages.iter().filter(|usage| !usage.pooled) {
            match usage.peak_bytes {
                Some(bytes) if usage.library == "pytorch" => marks.note(&usage.library, bytes.max(before_reset)),
                Some(bytes) => marks.note(&usage.library, bytes),
                None if usage.is_fixed => fixed_bytes += usage.in_use_bytes,
                None => marks.is_open |= usage.reserved_bytes > 0 || usage.unknown.is_some(),
            }
        }
        match of_pools {
            Some(0) if !marks.by_library.contains_key(POOL_LIBRARY) => {}
            Some(bytes) => marks.note(POOL_LIBRARY, bytes),
            None => marks.is_open |= state.counts.pools.iter().any(|pool| pool.1 > 0),
        }
        let (least, sum) = (*marks.by_library.values().max()?, marks.by_library.values().sum::<u64>());
        Some(HighWater { least_bytes: least + fixed_bytes, most_bytes: (!marks.is_open).then_some(sum + fixed_bytes) })
    }
}
