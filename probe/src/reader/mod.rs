//! Reads the libraries and the driver. `figures` makes ledger rows and maps of what was read.
//!
//! What can be read without the program's help is read every time: PyTorch's counters and the driver's pools. `pace` says
//! when the libraries are asked. Segments and the driver's scan cost more, so they are read when something has moved and
//! their budget allows.

mod counts;
mod figures;
mod high_water;
mod host_memory;
mod pace;

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use counts::Counts;
use figures::share_of;
use pace::{Pace, Unexplained};
use vramscope_analysis::ledger::{
    cell::Gauges,
    excess::{DriverView, FoundExcess, find_excess},
    lines::by_line,
};
use vramscope_gpu::{Driver, Gpu, Pointer, Pool, loaded_driver, managed_bytes, watch_allocations};
use vramscope_protocol::{
    Time,
    ledger::{Reading, Share},
    lines::{Line, Stacks},
    map::Segment,
    wire::Total,
};

use crate::{
    budget::Budget,
    counters,
    program::{LibraryUsage, Program},
    scan,
    swap::Swaps,
};

/// Reading segments holds the GIL, so it gets a second in every 10,000.
const SEGMENT_SHARE: f64 = 0.0001;
/// The program loses several times what a reading takes, so only a few small ones may follow each other at once.
const SEGMENT_SAVINGS: Duration = Duration::from_millis(2);
/// How often a ledger is kept for an error's evidence, and each line's memory is measured.
pub const SAMPLE_SECONDS: f64 = 1.0;
/// The scan holds only a driver lock, and briefly.
const SCAN_SHARE: f64 = 0.005;
const SCAN_SAVINGS: Duration = Duration::from_millis(25);
/// What a busy program does inside a driver pool changes only which of the pool's free memory is stranded.
const BUSY_POOL_PERIOD: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq)]
pub enum Effort {
    /// Within the budgets.
    Routine,
    /// Within the budgets for memory at rest, since the kernel runs no cell.
    Idle,
    /// Whatever has moved is read, past the budgets.
    Fresh,
    /// Exact, whatever it costs: someone has asked.
    Exact,
}

/// A library's segments, and its counters when they were read.
#[derive(Default)]
struct Layout {
    usage: LibraryUsage,
    time: Time,
    spilled: Vec<vramscope_analysis::heap::LiveBlock>,
    segments: Vec<Segment>,
    share: Share,
    lines: Vec<Line>,
}

/// What must stay the same for a scan to stay true: NVML's figure less all that is explained, and the pools' use.
type ScanKey = Vec<(Option<i64>, u64)>;

#[derive(Default)]
struct DeviceState {
    counts: Counts,
    /// When the libraries' counters last changed.
    moved: Option<Instant>,
    /// Whether they were the same in the last two looks.
    is_still: bool,
    layouts: BTreeMap<String, Layout>,
    /// The counters when the libraries were last asked for segments, also of those that had none to give.
    asked_for_segments: Vec<LibraryUsage>,
    unclaimed_bytes: Option<u64>,
    scan_count: u64,
    excess: Option<FoundExcess>,
    marks: high_water::Marks,
}

impl DeviceState {
    fn update(&mut self, counts: Counts) {
        self.is_still = counts.usages == self.counts.usages;
        self.moved = if self.is_still { self.moved } else { Some(Instant::now()) };
        self.counts = counts;
    }
}

pub struct Reader {
    pub totals: Vec<Total>,
    pub swaps: Swaps,
    pace: Pace,
    devices: BTreeMap<u32, DeviceState>,
    pub gpus: Vec<Gpu>,
    scanned: Vec<Pointer>,
    /// One live address in each pool that the scan found.
    pool_addresses: BTreeMap<usize, (u32, u64)>,
    scan_key: Option<ScanKey>,
    last_key: ScanKey,
    /// Counts the readings of segments.
    revision: u64,
    segment_budget: Budget,
    scan_budget: Budget,
}

impl Default for Reader {
    fn default() -> Self {
        Self {
            totals: Vec::new(),
            swaps: Swaps::default(),
            pace: Pace::default(),
            devices: BTreeMap::new(),
            gpus: Vec::new(),
            scanned: Vec::new(),
            pool_addresses: BTreeMap::new(),
            scan_key: None,
            last_key: Vec::new(),
            revision: 0,
            segment_budget: Budget::new(SEGMENT_SHARE, SEGMENT_SAVINGS),
            scan_budget: Budget::new(SCAN_SHARE, SCAN_SAVINGS),
        }
    }
}

impl Reader {
    pub fn read(&mut self, program: &dyn Program, effort: Effort) -> Vec<Reading> {
        let Some(driver) = loaded_driver() else { return Vec::new() };
        watch_allocations(false);
        self.pace.measure_load();
        self.pace.is_busy &= program.waits_for_readings();
        if matches!(effort, Effort::Fresh | Effort::Exact) || self.read_directly(driver).is_none() {
            self.count(driver, program);
        }
        let key = self.key();
        if self.is_scan_due(&key, effort) {
            self.rescan(driver, program);
        }
        self.last_key = key;
        let gpus = self.gpus.clone();
        let reading = |gpu: &Gpu| {
            self.read_segments(driver, program, gpu, effort);
            self.reading(gpu)
        };
        gpus.iter().map(reading).collect()
    }

    fn is_scan_due(&self, key: &ScanKey, effort: Effort) -> bool {
        let is_steady = effort == Effort::Idle || *key == self.last_key;
        let moved = self.scan_key.as_ref() != Some(key);
        // Without NVML's figure nothing tells when to scan, so the budget alone does.
        let blind = key.iter().any(|(unexplained, _)| unexplained.is_none());
        let is_within_pools =
            self.scan_key.as_ref().is_some_and(|old| old.iter().map(|one| one.0).eq(key.iter().map(|one| one.0)));
        let can_wait = is_within_pools && !blind && self.pace.is_busy && self.scan_budget.rested() < BUSY_POOL_PERIOD;
        match effort {
            Effort::Exact => true,
            Effort::Fresh => moved || blind,
            _ => (moved || blind) && !can_wait && self.scan_budget.allows(moved && is_steady),
        }
    }

    /// Brings the counters up to date with no call to a library. `None` if it is time to ask them.
    fn read_directly(&mut self, driver: &dyn Driver) -> Option<()> {
        let (mut read, mut is_direct) = (BTreeMap::new(), true);
        for gpu in &self.gpus {
            let last = &self.devices.get(&gpu.ordinal)?.counts;
            let has_pool = last.pools.iter().any(|pool| pool.1 > 0);
            let pools =
                if has_pool { driver.bound(gpu, |gpu| self.read_pools(driver, gpu)) } else { last.pools.clone() };
            let mut now = Counts { usages: last.usages.clone(), pools };
            let mut pooled_growth = Some(now.pooled_bytes() as i64 - last.pooled_bytes() as i64);
            for usage in &mut now.usages {
                if let Some(fresh) = counters::refreshed(usage) {
                    *usage = host_memory::correct(&self.swaps, gpu.ordinal, fresh);
                } else if let Some(growth) = pooled_growth.take_if(|_| usage.pooled && usage.arena.is_none()) {
                    usage.in_use_bytes = usage.in_use_bytes.saturating_add_signed(growth);
                    usage.reserved_bytes = usage.in_use_bytes;
                } else {
                    is_direct &= (usage.reserved_bytes == 0 || usage.is_fixed) && usage.unknown.is_none();
                }
            }
            is_direct &= !has_pool;
            read.insert(gpu.ordinal, now);
        }
        if self.pace.is_due(&self.unexplained(|ordinal| read.get(&ordinal)), is_direct) {
            return None;
        }
        for (ordinal, counts) in read {
            self.devices.get_mut(&ordinal)?.update(counts);
        }
        Some(())
    }

    fn unexplained<'a>(&self, counts: impl Fn(u32) -> Option<&'a Counts>) -> Unexplained {
        let on_gpu = |(uuid, total): &Total| {
            let counts = self.gpus.iter().find(|gpu| gpu.uuid == *uuid).and_then(|gpu| counts(gpu.ordinal));
            (uuid.clone(), total.map(|total| total as i64 - counts.map_or(0, Counts::explained_bytes) as i64))
        };
        self.totals.iter().map(on_gpu).collect()
    }

    fn read_pools(&self, driver: &dyn Driver, gpu: &Gpu) -> Vec<(usize, u64, u64)> {
        let figures = |pool: Pool| driver.pool_bytes(pool).map(|(reserved, used)| (pool.0, reserved, used));
        self.pools(driver, gpu).into_iter().filter_map(figures).collect()
    }

    /// Asks for the counters of every device in use.
    fn count(&mut self, driver: &dyn Driver, program: &dyn Program) {
        let in_use = |gpu: &Gpu| {
            gpu.has_context
                || self.totals.iter().any(|(uuid, _)| *uuid == gpu.uuid)
                || self.scanned.iter().any(|pointer| pointer.ordinal == gpu.ordinal)
        };
        self.gpus = driver.gpus().into_iter().filter(in_use).collect();
        for gpu in &self.gpus {
            let usages = |gpu: &Gpu| {
                program.usage(gpu).into_iter().map(|it| host_memory::correct(&self.swaps, gpu.ordinal, it)).collect()
            };
            let counts = driver.bound(gpu, |gpu| Counts { usages: usages(gpu), pools: self.read_pools(driver, gpu) });
            self.devices.entry(gpu.ordinal).or_default().update(counts);
        }
        let unexplained = self.unexplained(|ordinal| Some(&self.devices.get(&ordinal)?.counts));
        self.pace.note_asked(unexplained);
    }

    /// Like `recount`, but it asks the libraries only as often as a watcher's readings do.
    pub fn glance(&mut self, program: &dyn Program) -> Gauges {
        if let Some(driver) = loaded_driver() {
            self.pace.measure_load();
            if self.read_directly(driver).is_none() {
                self.count(driver, program);
            }
        }
        self.gauges()
    }

    /// Reads the counters alone.
    pub fn recount(&mut self, program: &dyn Program) -> Gauges {
        if let Some(driver) = loaded_driver() {
            self.count(driver, program);
        }
        self.gauges()
    }

    fn pools(&self, driver: &dyn Driver, gpu: &Gpu) -> Vec<Pool> {
        let witnesses = self.pool_addresses.values().filter(|(ordinal, _)| *ordinal == gpu.ordinal);
        let witnessed = witnesses.filter_map(|(_, address)| driver.pointer(*address)).map(|found| Pool(found.pool));
        let mut pools: Vec<Pool> =
            driver.device_pools(gpu).into_iter().chain(witnessed).filter(|pool| pool.0 != 0).collect();
        pools.sort_by_key(|pool| pool.0);
        pools.dedup();
        pools
    }

    /// NVML's figure.
    fn total(&self, uuid: &str) -> Option<u64> {
        self.totals.iter().find(|(other, _)| other == uuid)?.1
    }

    fn key(&self) -> ScanKey {
        let key = |gpu: &Gpu| {
            let counts = &self.devices[&gpu.ordinal].counts;
            (self.total(&gpu.uuid).map(|total| total as i64 - counts.explained_bytes() as i64), counts.pooled_bytes())
        };
        self.gpus.iter().map(key).collect()
    }

    fn rescan(&mut self, driver: &dyn Driver, program: &dyn Program) {
        let direct: BTreeMap<_, _> =
            self.devices.iter().map(|(at, state)| (*at, state.counts.direct_bytes())).collect();
        let pools: Vec<_> = self.devices.values().flat_map(|state| &state.counts.pools).copied().collect();
        let managed_bytes;
        (self.scanned, managed_bytes) = self.scan_budget.spend(|| {
            let maps = vramscope_system::memory_maps("self").unwrap_or_default();
            (scan::scan(driver, &maps, &pools), self::managed_bytes(&maps, self.gpus.len()))
        });
        let pooled = self.scanned.iter().filter(|pointer| pointer.pool != 0);
        self.pool_addresses = pooled.map(|pointer| (pointer.pool, (pointer.ordinal, pointer.address))).collect();
        self.count(driver, program);
        // A block that was freed during the scan is still in its result, and would keep its chunk stranded.
        let pools_now = self.devices.values().flat_map(|state| &state.counts.pools);
        self.scan_key = pools_now.eq(&pools).then(|| self.key());
        for gpu in &self.gpus {
            let total = self.total(&gpu.uuid);
            let Some(state) = self.devices.get_mut(&gpu.ordinal) else { continue };
            let counts = &state.counts;
            // A segment that came or went during the scan would be taken for a stranger's.
            if direct.get(&gpu.ordinal).is_some_and(|bytes| *bytes != counts.direct_bytes()) {
                self.scan_key = None;
                continue;
            }
            let found = self.scanned.iter().filter(|pointer| pointer.ordinal == gpu.ordinal && pointer.pool == 0);
            let view = DriverView {
                found_bytes: found.map(|pointer| pointer.size_bytes).sum(),
                managed_bytes,
                pooled_bytes: counts.unowned_pooled_bytes(),
                room_bytes: total.map(|total| total.saturating_sub(counts.explained_bytes() - counts.direct_bytes())),
                is_still: state.is_still,
            };
            state.unclaimed_bytes = Some(view.found_bytes.saturating_sub(counts.direct_bytes()));
            state.scan_count += 1;
            state.excess = find_excess(&counts.claims().collect::<Vec<_>>(), view);
        }
    }

    fn read_segments(&mut self, driver: &dyn Driver, program: &dyn Program, gpu: &Gpu, effort: Effort) {
        let Some(state) = self.devices.get_mut(&gpu.ordinal) else { return };
        state.layouts.retain(|library, _| state.counts.usages.iter().any(|usage| usage.library == *library));
        state.asked_for_segments.retain(|then| state.counts.usages.iter().any(|usage| usage.library == then.library));
        let insist = effort == Effort::Exact;
        let is_steady = state.moved.is_some_and(|moved| self.segment_budget.is_steady(moved.elapsed()));
        // Stacks were asked for, and only segments tell which line grows.
        let wants_lines = state.counts.usages.iter().any(|usage| usage.stacks == Some(Stacks::On))
            && state
                .layouts
                .values()
                .all(|layout| (vramscope_system::now() - layout.time).abs() >= SAMPLE_SECONDS / 2.0);
        // A kernel that runs no cell may still train on a thread.
        let is_idle = effort == Effort::Idle && state.is_still;
        let is_generous = is_idle || is_steady || wants_lines || !program.waits_for_readings();
        let allowed = insist || effort == Effort::Fresh || self.segment_budget.allows(is_generous);
        let is_stale = |usage: &&LibraryUsage| insist || state.asked_for_segments.iter().all(|then| then != *usage);
        let stale: Vec<_> =
            state.counts.usages.iter().filter(|usage| allowed && !usage.pooled).filter(is_stale).collect();
        if stale.is_empty() {
            return;
        }
        // They are charged together, since a budget remembers only the last debt.
        let read = |usage: &&LibraryUsage| driver.bound(gpu, |gpu| program.segments(gpu, &usage.library, insist));
        let found: Vec<_> = self.segment_budget.spend(|| stale.iter().map(read).collect());
        self.revision += 1;
        let mut is_miscounted = false;
        for (usage, segments) in stale.into_iter().zip(found) {
            let Some(segments) = segments else {
                state.layouts.remove(&usage.library);
                continue;
            };
            let (segments, spilled, has_changed) = match usage.library == host_memory::LIBRARY {
                true => host_memory::on_gpu(&self.swaps, gpu.ordinal, segments),
                false => (segments, Vec::new(), false),
            };
            is_miscounted |= has_changed;
            let (share, lines) = (share_of(&usage.library, &segments), by_line(segments.iter()));
            state.layouts.insert(
                usage.library.clone(),
                Layout { usage: usage.clone(), time: vramscope_system::now(), segments, spilled, share, lines },
            );
        }
        state.asked_for_segments = state.counts.usages.clone();
        if is_miscounted {
            self.count(driver, program);
        }
    }

    /// Returns the free memory of the driver's pools. Call it with the device bound.
    pub fn trim(&self, driver: &dyn Driver, gpu: &Gpu) {
        for pool in self.pools(driver, gpu) {
            driver.trim(pool);
        }
    }
}
