//! The address ranges that the allocator has from the driver at one moment.

use std::collections::BTreeMap;

use vramscope_protocol::pytorch::SMALL_SEGMENT;

use super::Pool;

/// A segment, or pages of an expandable one that touch each other.
#[derive(Clone, Copy, Debug)]
pub struct Run {
    pub start: u64,
    pub end: u64,
    pub pool: Pool,
}

impl Run {
    /// What emptying the cache would return of a free stretch in it.
    pub fn returnable(&self, from: u64, to: u64) -> i64 {
        let page = match self.pool {
            Pool { private: Some(_), .. } => return 0,
            Pool { is_expandable: false, .. } => {
                return if from <= self.start && to >= self.end { (self.end - self.start) as i64 } else { 0 };
            }
            Pool { is_small: true, .. } => SMALL_SEGMENT,
            Pool { large_page_bytes, .. } => large_page_bytes.max(1),
        };
        let offset = |address: u64| address.clamp(self.start, self.end) - self.start;
        ((offset(to) / page).saturating_sub(offset(from).div_ceil(page)) * page) as i64
    }
}

#[derive(Clone, Default)]
pub struct Runs(BTreeMap<u64, Run>);

impl Runs {
    pub fn iter(&self) -> impl Iterator<Item = &Run> {
        self.0.values()
    }

    pub fn at(&self, address: u64) -> Option<Run> {
        self.0.range(..=address).next_back().map(|(_, run)| *run).filter(|run| address < run.end)
    }

    pub fn add(&mut self, mut run: Run) {
        self.remove(run.start, run.end);
        let pool = run.pool;
        let continues = |other: &Run| pool.is_expandable && other.pool == pool;
        run.start = self.at(run.start.wrapping_sub(1)).filter(continues).map_or(run.start, |before| before.start);
        if let Some(after) = self.at(run.end).filter(continues) {
            self.0.remove(&after.start);
            run.end = after.end;
        }
        self.0.extend((run.start < run.end).then_some((run.start, run)));
    }

    pub fn remove(&mut self, start: u64, end: u64) {
        let last_touched =
            |runs: &Self| runs.0.range(..end).next_back().map(|(_, run)| *run).filter(|run| run.end > start);
        while let Some(run) = last_touched(self).filter(|_| start < end) {
            self.0.remove(&run.start);
            let parts = [Run { end: start, ..run }, Run { start: end, ..run }];
            self.0.extend(parts.into_iter().filter(|part| part.start < part.end).map(|part| (part.start, part)));
        }
    }
}
