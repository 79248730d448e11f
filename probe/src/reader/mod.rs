//! Reads the libraries and the driver. `figures` makes ledger rows and maps of what was read.
//!
//! Counters are read every time, and where possible straight from memory, which the program does not notice. Segments and the
//! driver's scan cost more, so they are read when something has moved and their budget allows.

mod figures;

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use figures::share_of;
use vramscope_analysis::ledger::{cell::Gauges, lines::by_line};
use vramscope_gpu::{Driver, Gpu, Pointer, Pool, loaded_driver};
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
    program::{Program, Usage},
    scan,
};

/// Reading segments holds the GIL, so it gets a second in every 2,000.
const SEGMENT_SHARE: f64 = 0.0005;
/// How often a ledger is kept for an error's evidence, and each line's memory is measured.
pub const SAMPLE_SECONDS: f64 = 1.0;
/// The scan holds only a driver lock, and briefly.
const SCAN_SHARE: f64 = 0.005;
/// Direct readings miss a library's first allocation if it does not move NVML's figure, so they go on no longer than this.
const COUNT_PERIOD: Duration = Duration::from_secs(1);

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
    usage: Usage,
    time: Time,
    segments: Vec<Segment>,
    share: Share,
    lines: Vec<Line>,
}

/// What must stay the same for a scan to stay true: NVML's figure less all that is explained, and the pools' use.
type ScanKey = Vec<(Option<i64>, u64)>;

#[derive(Default)]
struct DeviceState {
    usages: Vec<Usage>,
    /// When those last changed.
    moved: Option<Instant>,
    /// Whether they were the same in the last two looks.
    is_still: bool,
    /// Each pool with its reserved and used bytes. The handles serve only to tell pools apart.
    pools: Vec<(usize, u64, u64)>,
    layouts: BTreeMap<String, Layout>,
    unclaimed_bytes: Option<u64>,
}

impl DeviceState {
    fn update(&mut self, usages: Vec<Usage>) {
        self.is_still = usages == self.usages;
        self.moved = if self.is_still { self.moved } else { Some(Instant::now()) };
        self.usages = usages;
    }

    /// What the libraries took from the driver directly.
    fn direct_bytes(&self) -> u64 {
        self.usages.iter().filter(|usage| !usage.pooled).map(|usage| usage.reserved_bytes).sum()
    }
}

pub struct Reader {
    pub totals: Vec<Total>,
    /// When the libraries and the driver were last asked, and NVML's figures then.
    counted: Option<(Instant, Vec<Total>)>,
    devices: BTreeMap<u32, DeviceState>,
    pub gpus: Vec<Gpu>,
    scanned: Vec<Pointer>,
    /// One live address in each pool that the scan found.
    pool_addresses: BTreeMap<usize, (u32, u64)>,
    scan_key: Option<ScanKey>,
    last_key: ScanKey,
    segment_budget: Budget,
    scan_budget: Budget,
}

impl Default for Reader {
    fn default() -> Self {
        Self {
            totals: Vec::new(),
            counted: None,
            devices: BTreeMap::new(),
            gpus: Vec::new(),
            scanned: Vec::new(),
            pool_addresses: BTreeMap::new(),
            scan_key: None,
            last_key: Vec::new(),
            segment_budget: Budget::new(SEGMENT_SHARE),
            scan_budget: Budget::new(SCAN_SHARE),
        }
    }
}

impl Reader {
    pub fn read(&mut self, program: &dyn Program, effort: Effort) -> Vec<Reading> {
        let Some(driver) = loaded_driver() else { return Vec::new() };
        if matches!(effort, Effort::Fresh | Effort::Exact) || self.read_counters_directly().is_none() {
            self.count(driver, program);
        }
        let key = self.key();
        let is_steady = effort == Effort::Idle || key == self.last_key;
        // Without NVML's figure nothing tells when to scan, so the budget alone does.
        let moved = self.scan_key.as_ref() != Some(&key);
        let blind = key.iter().any(|(unexplained, _)| unexplained.is_none());
        let is_allowed = effort == Effort::Fresh || self.scan_budget.allows(moved && is_steady);
        if effort == Effort::Exact || ((moved || blind) && is_allowed) {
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

    /// Reads the counters with no call to a library or the driver, if all that have memory can be read so.
    fn read_counters_directly(&mut self) -> Option<()> {
        self.counted.as_ref().filter(|(then, totals)| then.elapsed() < COUNT_PERIOD && *totals == self.totals)?;
        let now = |last: &Usage| {
            let is_empty = last.reserved_bytes == 0 && last.unknown.is_none();
            counters::refreshed(last).or_else(|| is_empty.then(|| last.clone()))
        };
        self.gpus.iter().try_for_each(|gpu| {
            let state =
                self.devices.get_mut(&gpu.ordinal).filter(|state| state.pools.iter().all(|pool| pool.1 == 0))?;
            state.usages.iter().map(now).collect::<Option<_>>().map(|usages| state.update(usages))
        })
    }

    /// Reads the counters of every device in use.
    fn count(&mut self, driver: &dyn Driver, program: &dyn Program) {
        self.counted = Some((Instant::now(), self.totals.clone()));
        let in_use = |gpu: &Gpu| {
            gpu.has_context
                || self.totals.iter().any(|(uuid, _)| *uuid == gpu.uuid)
                || self.scanned.iter().any(|pointer| pointer.ordinal == gpu.ordinal)
        };
        self.gpus = driver.gpus().into_iter().filter(in_use).collect();
        for gpu in &self.gpus {
            let (usages, pools) = driver.bound(gpu, |gpu| {
                let figures = |pool: Pool| driver.pool_bytes(pool).map(|(reserved, used)| (pool.0, reserved, used));
                (program.usage(gpu), self.pools(driver, gpu).into_iter().filter_map(figures).collect())
            });
            let state = self.devices.entry(gpu.ordinal).or_default();
            state.update(usages);
            state.pools = pools;
        }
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

    fn key(&self) -> ScanKey {
        let key = |gpu: &Gpu| {
            let state = &self.devices[&gpu.ordinal];
            let total = self.totals.iter().find(|(uuid, _)| *uuid == gpu.uuid).and_then(|(_, total)| *total);
            let explained = state.direct_bytes() + state.pools.iter().map(|pool| pool.1).sum::<u64>();
            (total.map(|total| total as i64 - explained as i64), state.pools.iter().map(|pool| pool.2).sum())
        };
        self.gpus.iter().map(key).collect()
    }

    fn rescan(&mut self, driver: &dyn Driver, program: &dyn Program) {
        let direct: BTreeMap<u32, u64> = self.devices.iter().map(|(at, state)| (*at, state.direct_bytes())).collect();
        let pools: Vec<_> = self.devices.values().flat_map(|state| &state.pools).copied().collect();
        self.scanned = self.scan_budget.spend(|| scan::scan(driver, &pools));
        let pooled = self.scanned.iter().filter(|pointer| pointer.pool != 0);
        self.pool_addresses = pooled.map(|pointer| (pointer.pool, (pointer.ordinal, pointer.address))).collect();
        self.count(driver, program);
        self.scan_key = Some(self.key());
        for (ordinal, state) in &mut self.devices {
            // A segment that came or went during the scan would be taken for a stranger's.
            if direct.get(ordinal).is_some_and(|bytes| *bytes != state.direct_bytes()) {
                self.scan_key = None;
                continue;
            }
            let found = self.scanned.iter().filter(|pointer| pointer.ordinal == *ordinal && pointer.pool == 0);
            let found: u64 = found.map(|pointer| pointer.size_bytes).sum();
            state.unclaimed_bytes = Some(found.saturating_sub(state.direct_bytes()));
        }
    }

    fn read_segments(&mut self, driver: &dyn Driver, program: &dyn Program, gpu: &Gpu, effort: Effort) {
        let Some(state) = self.devices.get_mut(&gpu.ordinal) else { return };
        state.layouts.retain(|library, _| state.usages.iter().any(|usage| usage.library == *library));
        let insist = effort == Effort::Exact;
        let is_steady = state.moved.is_some_and(|moved| self.segment_budget.is_steady(moved.elapsed()));
        // Stacks were asked for, and only segments tell which line grows.
        let wants_lines = state.usages.iter().any(|usage| usage.stacks == Some(Stacks::On))
            && state
                .layouts
                .values()
                .all(|layout| (vramscope_system::now() - layout.time).abs() >= SAMPLE_SECONDS / 2.0);
        // A kernel that runs no cell may still train on a thread.
        let is_idle = effort == Effort::Idle && state.is_still;
        let is_generous = is_idle || is_steady || wants_lines || !program.waits_for_segments();
        let allowed = insist || effort == Effort::Fresh || self.segment_budget.allows(is_generous);
        for usage in state.usages.iter().filter(|usage| allowed && !usage.pooled) {
            if !insist && state.layouts.get(&usage.library).is_some_and(|layout| layout.usage == *usage) {
                continue;
            }
            let read = || driver.bound(gpu, |gpu| program.segments(gpu, &usage.library, insist));
            let Some(segments) = self.segment_budget.spend(read) else {
                state.layouts.remove(&usage.library);
                continue;
            };
            let (share, lines) = (share_of(&usage.library, &segments), by_line(segments.iter()));
            state.layouts.insert(
                usage.library.clone(),
                Layout { usage: usage.clone(), time: vramscope_system::now(), segments, share, lines },
            );
        }
    }

    /// Returns the free memory of the driver's pools. Call it with the device bound.
    pub fn trim(&self, driver: &dyn Driver, gpu: &Gpu) {
        for pool in self.pools(driver, gpu) {
            driver.trim(pool);
        }
    }
}
