//! Plays a trace through the allocator's rules, to learn every block's true size and the figures after every event.
//!
//! A trace has sizes as they were asked for, and is a ring, so it may begin anywhere. What there was at its start is
//! found by going back from the segments at its end.

use std::collections::{BTreeMap, hash_map::Entry};

use rustc_hash::FxHashMap;
use vramscope_protocol::{MIB, map::BlockState};

use super::{
    DeviceSnapshot, Move, Pool, Snapshot, Step,
    runs::{Run, Runs},
};

/// Sizes are rounded up to this. In the large pool, a remainder of up to `UNSPLIT` stays with the block.
const GRAIN: u64 = 512;
const UNSPLIT: u64 = MIB;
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

#[derive(Default)]
struct Allocator {
    runs: Runs,
    /// By address, each with its end and its place in `allocations`.
    in_use: BTreeMap<u64, (u64, usize)>,
    pending: BTreeMap<u64, usize>,
    /// The latest of those, which the next event nearly always releases.
    just_freed: Option<(u64, usize)>,
    allocations: Vec<Allocation>,
    level: Level,
}

impl Allocator {
    /// Books a block that is not in `in_use` just now, as taken (1) or given back (-1). With `max_split`, its size is
    /// first made what the allocator would have made it.
    fn book(&mut self, block: &mut Allocation, sign: i64, max_split: Option<u64>) {
        if let Some(run) = self.runs.at(block.address) {
            // The free stretch around it ends here.
            let to = self.in_use.range(block.address..).next().map_or(run.end, |(start, _)| run.end.min(*start));
            if let Some(max_split) = max_split.filter(|_| !run.pool.is_small && !run.pool.is_expandable) {
                let available =
                    self.pending.range(block.address..).next().map_or(to, |(start, _)| to.min(*start)) - block.address;
                if available >= block.size_bytes
                    && (available - block.size_bytes <= UNSPLIT || block.size_bytes >= max_split)
                {
                    block.size_bytes = available;
                }
            }
            if run.pool.is_expandable || to == run.end {
                let before = self.in_use.range(..block.address).next_back();
                let from = before.map_or(run.start, |(_, (end, _))| run.start.max(*end));
                let rest = run.returnable(from, block.address) + run.returnable(block.address + block.size_bytes, to);
                self.level.cached = self.level.cached.wrapping_add(sign * (rest - run.returnable(from, to)));
            }
        }
        self.level.in_use = self.level.in_use.wrapping_add(sign * block.size_bytes as i64);
    }

    fn allocate(&mut self, mut block: Allocation, max_split: Option<u64>) {
        self.pending.extend(self.just_freed.take());
        // A trace may leave kinds of event out.
        self.free(block.address, block.born, true);
        self.book(&mut block, 1, max_split);
        self.in_use.insert(block.address, (block.address + block.size_bytes, self.allocations.len()));
        self.allocations.push(block);
    }

    fn free(&mut self, address: u64, moment: u32, is_released: bool) {
        if let Some((_, at)) = self.in_use.remove(&address) {
            let mut block = self.allocations[at];
            self.book(&mut block, -1, None);
            self.allocations[at].freed = moment;
            if let Some((address, at)) = self.just_freed.replace((address, at)) {
                let _ = self.pending.insert(address, at);
            }
        }
        let waiting = |this: &mut Self| {
            this.just_freed
                .take_if(|last| last.0 == address)
                .map(|last| last.1)
                .or_else(|| this.pending.remove(&address))
        };
        if let Some(at) = is_released.then(|| waiting(self)).flatten() {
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
fn guess_pool(step: &Step, is_expandable: bool, streams: &[u64], large_page_bytes: u64) -> Pool {
    let is_small =
        if is_expandable { !step.size_bytes.is_multiple_of(large_page_bytes) } else { step.size_bytes == 2 * MIB };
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
        size_bytes: size_bytes.max(1).next_multiple_of(GRAIN),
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

    let mut allocator = Allocator { runs: first_runs.clone(), ..Allocator::default() };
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
                allocator.free(step.address, moment, step.kind == Move::Release || !has_releases)
            }
            Move::Oom => {}
            _ => {
                if let Some(&(_, run, is_new)) = due.next() {
                    if is_new {
                        allocator.runs.add(run)
                    } else {
                        allocator.runs.remove(run.start, run.end)
                    }
                    allocator.book_run(run, if is_new { 1 } else { -1 });
                }
            }
        }
        levels.push(allocator.level);
    }
    Replay { allocations: allocator.allocations, levels, first_runs, changes }
}
