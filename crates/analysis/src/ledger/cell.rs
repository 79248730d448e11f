//! A cell's change and peak in memory that is in use, from the libraries' own counters. None of them is reset.
//!
//! A peak is exact where the least that it can have been meets the most. Otherwise it is the highest figure seen.

use std::collections::{BTreeMap, BTreeSet};

use vramscope_protocol::event::{CellMemory, EventKind};

/// One library's counters on one device.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Gauge {
    pub in_use_bytes: u64,
    /// The most that was in use since the program last reset its statistics.
    pub peak_bytes: Option<u64>,
    /// The sum of every allocation so far.
    pub taken_bytes: Option<u64>,
}

/// By device UUID, then by library.
pub type Gauges = BTreeMap<String, BTreeMap<String, Gauge>>;

/// The cells that moved memory on a device, largest first.
pub fn ranked<'a>(events: impl Iterator<Item = &'a EventKind>, uuid: &str) -> Vec<(&'a EventKind, &'a CellMemory)> {
    let weight = |memory: &CellMemory| memory.rise_bytes.max(memory.change_bytes.unsigned_abs());
    let events = events.filter(|what| matches!(what, EventKind::Cell { .. }));
    let mut cells: Vec<_> =
        events.filter_map(|what| Some((what, what.cell_memory(uuid).filter(|memory| weight(memory) > 0)?))).collect();
    cells.sort_by_key(|(_, memory)| std::cmp::Reverse(weight(memory)));
    cells
}

/// Follows one running cell.
pub struct Meter {
    start: Gauges,
    sampled: BTreeMap<String, u64>,
}

impl Meter {
    pub fn new(start: Gauges) -> Self {
        Self { start, sampled: BTreeMap::new() }
    }

    pub fn sample(&mut self, now: &Gauges) {
        for (uuid, libraries) in now {
            let highest = self.sampled.entry(uuid.clone()).or_default();
            *highest = libraries.values().map(|gauge| gauge.in_use_bytes).sum::<u64>().max(*highest);
        }
    }

    pub fn finish(mut self, end: &Gauges) -> Vec<CellMemory> {
        self.sample(end);
        let none = BTreeMap::new();
        let unused = Gauge { in_use_bytes: 0, peak_bytes: Some(0), taken_bytes: Some(0) };
        let on_device = |(uuid, after): (&String, &BTreeMap<String, Gauge>)| {
            let before = self.start.get(uuid).unwrap_or(&none);
            let libraries: BTreeSet<_> = before.keys().chain(after.keys()).collect();
            let pairs: Vec<_> = libraries
                .into_iter()
                .map(|library| {
                    (before.get(library).unwrap_or(&unused), after.get(library).cloned().unwrap_or_default())
                })
                .collect();
            let start: u64 = pairs.iter().map(|(before, _)| before.in_use_bytes).sum();
            let end: u64 = pairs.iter().map(|(_, after)| after.in_use_bytes).sum();
            let low = |(before, after): &(&Gauge, Gauge)| before.in_use_bytes.min(after.in_use_bytes);
            let floor: u64 = pairs.iter().map(low).sum();
            let least = pairs.iter().map(|pair| floor - low(pair) + least_peak(pair.0, &pair.1));
            let peak_bytes = least.chain([start, self.sampled[uuid]]).max().unwrap_or(0);
            let most: Option<u64> = pairs.iter().map(|(before, after)| highest_peak(before, after)).sum();
            CellMemory {
                uuid: uuid.clone(),
                change_bytes: end as i64 - start as i64,
                peak_bytes,
                peak_is_sampled: most.is_none_or(|most| most > peak_bytes),
                rise_bytes: peak_bytes - start,
            }
        };
        end.iter().map(on_device).collect()
    }
}

/// A peak counter that has moved, up or down, shows a level that this cell reached.
fn least_peak(before: &Gauge, after: &Gauge) -> u64 {
    let reached = after.peak_bytes.filter(|_| after.peak_bytes != before.peak_bytes);
    reached.unwrap_or(0).max(before.in_use_bytes).max(after.in_use_bytes)
}

fn highest_peak(before: &Gauge, after: &Gauge) -> Option<u64> {
    // A counter that went down was reset by the cell, and says nothing of the time before that.
    let by_peak = after.peak_bytes.filter(|_| after.peak_bytes >= before.peak_bytes);
    let taken = after.taken_bytes.zip(before.taken_bytes).and_then(|(after, before)| after.checked_sub(before));
    by_peak.into_iter().chain(taken.map(|taken| before.in_use_bytes + taken)).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gauges(torch: [u64; 3], cupy: Option<u64>) -> Gauges {
        let torch = Gauge { in_use_bytes: torch[0], peak_bytes: Some(torch[1]), taken_bytes: Some(torch[2]) };
        let cupy = cupy.map(|in_use_bytes| ("cupy".into(), Gauge { in_use_bytes, ..Gauge::default() }));
        [("GPU".into(), cupy.into_iter().chain([("pytorch".into(), torch)]).collect())].into()
    }

    fn cell(start: Gauges, sample: Option<Gauges>, end: Gauges) -> (i64, u64, bool) {
        let mut meter = Meter::new(start);
        if let Some(sample) = &sample {
            meter.sample(sample);
        }
        let memory = &meter.finish(&end)[0];
        (memory.change_bytes, memory.peak_bytes, memory.peak_is_sampled)
    }

    #[test]
    fn a_peak_is_exact_where_the_counters_settle_it() {
        assert_eq!(cell(Gauges::new(), None, gauges([10, 90, 200], None)), (10, 90, false));
        let start = || gauges([10, 90, 200], None);
        assert_eq!(cell(start(), None, gauges([5, 95, 900], None)), (-5, 95, false));
        assert_eq!(cell(start(), None, gauges([30, 90, 220], None)), (20, 30, false));
        assert_eq!(cell(start(), None, gauges([0, 90, 200], None)), (-10, 10, false));
    }

    #[test]
    fn below_an_older_peak_after_a_reset_or_beside_another_library_it_is_sampled() {
        let start = |cupy| gauges([10, 90, 200], cupy);
        assert_eq!(cell(start(None), Some(gauges([40, 90, 230], None)), gauges([10, 90, 300], None)), (0, 40, true));
        assert_eq!(cell(start(None), None, gauges([10, 50, 900], None)), (0, 50, true));
        assert_eq!(cell(start(Some(7)), None, gauges([10, 95, 900], Some(9))), (2, 102, true));
    }
}
