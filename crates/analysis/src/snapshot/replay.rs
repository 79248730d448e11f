//! Plays a trace through the allocator's rules, to learn every block's true size and the figures after every event.
//!
//! A trace has sizes as they were asked for, and is a ring, so it may begin anywhere. What there was at its start is
//! found by going back from the segments at its end.

use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;
use vramscope_protocol::{
    map::BlockState,
    pytorch::{BLOCK_ROUNDING, MAX_SMALL_REQUEST, SMALL_SEGMENT},
};

use super::{
    DeviceSnapshot, Move, Pool, Snapshot, TraceEntry,
    places::Places,
    runs::{Run, Runs},
};

pub const NEVER: u32 = u32::MAX;

/// Moment 0 is before the first event, and moment n just after the nth.
#[derive(Clone, Copy)]
pub struct Allocation {
    pub address: u64,
    pub size_bytes: u64,
    /// The moments from which it is in use, is no longer, and can be used again.
    pub born: u32,
    pub freed: u32,
    pub released: u32,
    pub line: Option<u32>,
}

#[derive(Clone, Copy, Default)]
pub struct Level {
    pub in_use: i64,
    pub cached: i64,
    pub reserved: i64,
}

#[derive(Default)]
pub struct Replay {
    /// In the order of their birth.
    pub allocations: Vec<Allocation>,
    /// One for each moment.
    pub levels: Vec<Level>,
    pub first_runs: Runs,
    /// Each with its moment, and whether it comes or goes.
    pub changes: Vec<(u32, Run, bool)>,
}

struct Allocator {
    runs: Runs,
    /// Every address that a block ever has, in order. The sets below hold places in this list.
    addresses: Vec<u64>,
    places: FxHashMap<u64, usize>,
    /// For each place, the last of `allocations` to be there.
    latest: Vec<usize>,
    /// The runs that were looked up since `runs` last changed, and for each place which of them it was last in.
    found: Vec<Run>,
    hints: Vec<usize>,
    in_use: Places,
    pending: Places,
    allocations: Vec<Allocation>,
    level: Level,
}

impl Allocator {
    fn new(runs: Runs, mut addresses: Vec<u64>) -> Self {
        addresses.sort_unstable();
        addresses.dedup();
        Self {
            runs,
            places: addresses.iter().copied().zip(0..).collect(),
            latest: vec![0; addresses.len()],
            found: Vec::new(),
            hints: vec![0; addresses.len()],
            in_use: Places::below(addresses.len()),
            pending: Places::below(addresses.len()),
            addresses,
            allocations: Vec::new(),
            level: Level::default(),
        }
    }

    fn run_at(&mut self, place: usize) -> Option<Run> {
        let address = self.addresses[place];
        if !self.found.get(self.hints[place]).is_some_and(|run| (run.start..run.end).contains(&address)) {
            self.found.push(self.runs.at(address)?);
            self.hints[place] = self.found.len() - 1;
        }
        Some(self.found[self.hints[place]])
    }

    /// Books a block that is not in `in_use` just now, as taken (1) or given back (-1). With `max_split`, its size is
    /// first made what the allocator would have made it.
    fn book(&mut self, block: &mut Allocation, place: usize, sign: i64, max_split: Option<u64>) {
        if let Some(run) = self.run_at(place) {
            // The free stretch around it ends here.
            let to = self.in_use.after(place).map_or(run.end, |next| run.end.min(self.addresses[next]));
            if let Some(max_split) = max_split.filter(|_| !run.pool.is_small && !run.pool.is_expandable) {
                let available =
                    self.pending.after(place).map_or(to, |next| to.min(self.addresses[next])) - block.address;
                if available >= block.size_bytes
                    && (available - block.size_bytes <= MAX_SMALL_REQUEST || block.size_bytes >= max_split)
                {
                    block.size_bytes = available;
                }
            }
            if run.pool.is_expandable || to == run.end {
                let before = self.in_use.before(place).map(|before| self.allocations[self.latest[before]]);
                let from = before.map_or(run.start, |before| run.start.max(before.address + before.size_bytes));
                let rest = run.returnable(from, block.address) + run.returnable(block.address + block.size_bytes, to);
                self.level.cached = self.level.cached.wrapping_add(sign * (rest - run.returnable(from, to)));
            }
        }
        self.level.in_use = self.level.in_use.wrapping_add(sign * block.size_bytes as i64);
    }

    fn allocate(&mut self, mut block: Allocation, max_split: Option<u64>) {
        let place = self.places[&block.address];
        // A trace may leave kinds of event out.
        self.free(place, block.born, true);
        self.book(&mut block, place, 1, max_split);
        self.in_use.insert(place);
        self.latest[place] = self.allocations.len();
        self.allocations.push(block);
    }

    fn free(&mut self, place: usize, moment: u32, is_released: bool) {
        let at = self.latest[place];
        if self.in_use.remove(place) {
            let mut block = self.allocations[at];
            self.book(&mut block, place, -1, None);
            self.allocations[at].freed = moment;
            self.pending.insert(place);
        }
        if is_released && self.pending.remove(place) {
            self.allocations[at].released = moment;
        }
    }

    fn book_run(&mut self, run: Run, sign: i64) {
        self.level.reserved = self.level.reserved.wrapping_add(sign * (run.end - run.start) as i64);
        self.level.cached = self.level.cached.wrapping_add(sign * run.returnable(run.start, run.end));
    }
}

/// Undoes the segments' events, last first.
fn rewind(part: &DeviceSnapshot, streams: &[u64]) -> (Runs, Vec<(u32, Run, bool)>) {
    let mut runs = Runs::default();
    for (segment, pool) in part.segments.iter().zip(&part.pools) {
        runs.add(Run { start: segment.address, end: segment.address + segment.size_bytes, pool: *pool });
    }
    let mut changes = Vec::new();
    for (at, step) in part.steps.iter().enumerate().rev() {
        let (is_new, is_expandable) = match step.kind {
            Move::Reserve | Move::Map => (true, step.kind == Move::Map),
            Move::Return | Move::Unmap => (false, step.kind == Move::Unmap),
            _ => continue,
        };
        let (start, end) = (step.address, step.address + step.size_bytes);
        let beside =
            || runs.at(end).or(runs.at(start.wrapping_sub(1))).filter(|run| is_expandable && run.pool.is_expandable);
        let pool = runs
            .at(start)
            .or_else(beside)
            .map_or_else(|| guess_pool(step, is_expandable, streams, part.large_segment_bytes), |run| run.pool);
        let run = Run { start, end, pool };
        if is_new {
            runs.remove(start, end)
        } else {
            runs.add(run)
        }
        changes.push((at as u32 + 1, run, is_new));
    }
    changes.reverse();
    (runs, changes)
}

/// For a segment that is gone by the end.
fn guess_pool(step: &TraceEntry, is_expandable: bool, streams: &[u64], large_page_bytes: u64) -> Pool {
    let is_small = if is_expandable {
        !step.size_bytes.is_multiple_of(large_page_bytes)
    } else {
        step.size_bytes == SMALL_SEGMENT
    };
    Pool {
        stream: streams[usize::from(step.stream)],
        is_small,
        is_expandable,
        private: step.is_private.then_some(0),
        large_page_bytes,
    }
}

/// `line_of` gives a line's place in the snapshot's list.
pub fn replay(part: &DeviceSnapshot, snapshot: &Snapshot, line_of: impl Fn(&str) -> Option<u32>) -> Replay {
    let (first_runs, changes) = rewind(part, &snapshot.streams);
    let max_split = Some(snapshot.max_split_bytes.unwrap_or(u64::MAX));
    let block = |address, size_bytes: u64, born, line| Allocation {
        address,
        size_bytes: size_bytes.max(1).next_multiple_of(BLOCK_ROUNDING),
        born,
        freed: NEVER,
        released: NEVER,
        line,
    };
    // For each address, the moment of its last allocation. What is freed before it has one was there at the start.
    let (mut latest, mut earlier, mut has_releases) = (FxHashMap::<u64, u32>::default(), Vec::new(), false);
    for (moment, step) in (1..).zip(&part.steps) {
        match step.kind {
            Move::Alloc => _ = latest.insert(step.address, moment),
            Move::Free | Move::Release => {
                has_releases |= step.kind == Move::Release;
                if let Entry::Vacant(unseen) = latest.entry(step.address) {
                    unseen.insert(0);
                    earlier.push((block(step.address, step.size_bytes, 0, None), max_split));
                }
            }
            _ => {}
        }
    }
    // The blocks that are left at the end have their true sizes.
    let mut known = FxHashMap::default();
    for segment in &part.segments {
        for left in segment.blocks.iter().filter(|left| left.state != BlockState::Free) {
            let (size_bytes, line) = (left.size_bytes, segment.line_of(left).and_then(&line_of));
            match latest.get(&left.address) {
                Some(moment) => _ = known.insert(*moment, (size_bytes, line)),
                None if left.is_live() => {
                    earlier.push((Allocation { size_bytes, ..block(left.address, 0, 0, line) }, None))
                }
                None => {}
            }
        }
    }

    let addresses = latest.into_keys().chain(earlier.iter().map(|(block, _)| block.address));
    let mut allocator = Allocator::new(first_runs.clone(), addresses.collect());
    allocator.allocations.reserve(earlier.len() + part.steps.len());
    for run in first_runs.iter() {
        allocator.book_run(*run, 1);
    }
    // From the top down, so that each block has the one after it in place.
    earlier.sort_by_key(|(block, _)| std::cmp::Reverse(block.address));
    for (block, max_split) in earlier {
        allocator.allocate(block, max_split);
    }
    let mut levels = Vec::with_capacity(part.steps.len() + 1);
    let mut due = changes.iter();
    levels.push(allocator.level);
    for (moment, step) in (1..).zip(&part.steps) {
        match step.kind {
            Move::Alloc => {
                let asked = block(step.address, step.size_bytes, moment, step.line);
                match known.get(&moment) {
                    Some(&(size_bytes, line)) => {
                        allocator.allocate(Allocation { size_bytes, line: step.line.or(line), ..asked }, None)
                    }
                    None => allocator.allocate(asked, max_split),
                }
            }
            Move::Free | Move::Release => {
                allocator.free(allocator.places[&step.address], moment, step.kind == Move::Release || !has_releases)
            }
            Move::Oom => {}
            _ => {
                if let Some(&(_, run, is_new)) = due.next() {
                    if is_new {
                        allocator.runs.add(run)
                    } else {
                        allocator.runs.remove(run.start, run.end)
                    }
                    allocator.found.clear();
                    allocator.book_run(run, if is_new { 1 } else { -1 });
                }
            }
        }
        levels.push(allocator.level);
    }
    Replay { allocations: allocator.allocations, levels, first_runs, changes }
}
