//! Memory over time, in bounded space. A point holds until the next one.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    Time,
    ledger::{Ledger, Row},
    process_id::ProcessId,
};

/// Five minutes of constant change at full rate. Past it the older half is thinned, keeping its peaks and floors.
const MAX_POINTS: usize = 3000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Point {
    pub time: Time,
    pub total_bytes: Option<u64>,
    pub in_use_bytes: Option<u64>,
    pub cached_bytes: Option<u64>,
    pub stranded_bytes: Option<u64>,
    pub unclaimed_bytes: Option<u64>,
    pub context_bytes: Option<u64>,
    /// As in the ledger.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub swapped_bytes: Option<u64>,
}

impl Point {
    pub fn total(time: Time, total_bytes: Option<u64>) -> Self {
        Self { time, total_bytes, ..Self::default() }
    }

    pub fn of(time: Time, ledger: &Ledger) -> Self {
        let [in_use_bytes, cached_bytes, stranded_bytes, unclaimed_bytes, context_bytes] =
            Row::ALL.map(|row| ledger.row(row));
        let Ledger { total_bytes, swapped_bytes, .. } = *ledger;
        Self {
            time,
            total_bytes,
            in_use_bytes,
            cached_bytes,
            stranded_bytes,
            unclaimed_bytes,
            context_bytes,
            swapped_bytes,
        }
    }

    pub fn rows(&self) -> [Option<u64>; 5] {
        [self.in_use_bytes, self.cached_bytes, self.stranded_bytes, self.unclaimed_bytes, self.context_bytes]
    }

    /// The top of the stacked rows, which is above the total where a ledger has an excess.
    pub fn top(&self) -> u64 {
        self.rows().into_iter().flatten().fold(0, u64::saturating_add).max(self.height())
    }

    /// The total or, where there is none, the sum of the rows.
    pub fn height(&self) -> u64 {
        self.total_bytes.unwrap_or_else(|| self.rows().iter().flatten().sum())
    }
}

/// A process on a device, a whole device (no process), or a process's host RAM (no device).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
pub struct Subject {
    pub process: Option<ProcessId>,
    pub device: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(transparent)]
pub struct Timeline(pub Vec<Point>);

impl Timeline {
    pub fn push(&mut self, mut point: Point) {
        if let Some(last) = self.0.last() {
            if (Point { time: last.time, ..point }) == *last {
                return;
            }
            // The clock may be set back, and searches by time need order.
            point.time = point.time.max(last.time);
        }
        self.0.push(point);
        if self.0.len() > MAX_POINTS {
            let recent = self.0.split_off(MAX_POINTS / 2);
            let span = self.0[self.0.len() - 1].time - self.0[0].time;
            self.0 = thin(&self.0, span / (MAX_POINTS / 12) as f64);
            self.0.extend(recent);
        }
    }

    /// Takes `other`'s points for the time that it covers.
    pub fn merge(&mut self, other: Timeline) {
        if let (Some(first), Some(last)) = (other.0.first(), other.0.last()) {
            let start = self.0.partition_point(|point| point.time < first.time);
            let end = self.0.partition_point(|point| point.time <= last.time);
            self.0.splice(start..end.max(start), other.0);
        }
    }

    /// The point that holds at `time`.
    pub fn at(&self, time: Time) -> Option<&Point> {
        self.0[..self.0.partition_point(|point| point.time <= time)].last()
    }

    /// The points that hold at some moment from `start` to `end`.
    pub fn between(&self, start: Time, end: Time) -> &[Point] {
        let after = |time| self.0.partition_point(|point| point.time <= time);
        &self.0[after(start).saturating_sub(1).min(after(end))..after(end)]
    }
}

/// Keeps the lowest, the highest and the last point of every `step` seconds or, with a step of 0, of every moment.
pub fn thin(points: &[Point], step: f64) -> Vec<Point> {
    let rank = |point: &Point| (point.height(), point.in_use_bytes);
    let mut kept = Vec::new();
    let place = |point: &Point| if step > 0.0 { (point.time / step).floor() } else { point.time };
    for bucket in points.chunk_by(|a, b| place(a) == place(b)) {
        let low = (0..bucket.len()).min_by_key(|i| rank(&bucket[*i]));
        let high = (0..bucket.len()).max_by_key(|i| rank(&bucket[*i]));
        let wanted = |i: &usize| [low, high, Some(bucket.len() - 1)].contains(&Some(*i));
        kept.extend((0..bucket.len()).filter(wanted).map(|i| bucket[i]));
    }
    kept
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Series {
    #[serde(flatten)]
    pub subject: Subject,
    pub points: Timeline,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct History {
    pub series: Vec<Series>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn thinning_is_bounded_and_keeps_the_peak() {
        let mut timeline = Timeline::default();
        for tick in 0..100_000_u64 {
            timeline.push(Point::total(tick as f64 / 10.0, Some(if tick == 777 { 9999 } else { tick % 50 })));
        }
        assert!(timeline.0.len() <= MAX_POINTS);
        assert_eq!(timeline.at(77.7).unwrap().total_bytes, Some(9999));
        assert!(timeline.0.is_sorted_by(|a, b| a.time <= b.time));
    }

    #[test]
    fn only_changes_are_kept_and_time_never_runs_back() {
        let mut timeline = Timeline::default();
        for (time, bytes) in [(10.0, 1), (11.0, 1), (12.0, 2), (5.0, 3)] {
            timeline.push(Point::total(time, Some(bytes)));
        }
        assert_eq!(timeline.0.iter().map(|point| point.time).collect::<Vec<_>>(), [10.0, 12.0, 12.0]);
        assert_eq!(timeline.between(10.5, 11.5).len(), 1);
        assert!(timeline.between(1.0, 2.0).is_empty());
    }
}
