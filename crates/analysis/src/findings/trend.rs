//! Tells a leak from the other ways in which memory rises.
//!
//! It looks only at the floor: the least that was in use in each of ten spans of time. A leak lifts that floor in
//! nearly every span, by about as much each time. A saw-tooth does not lift it, a single step lifts it once, and
//! warm-up lifts it less and less. Longer spans find slower leaks, and those whose steps are far apart.

use std::collections::VecDeque;

use vramscope_protocol::{
    MIB,
    finding::Finding,
    ledger::{Ledger, Row},
};

use super::leak::leak_finding;

/// The spans, in seconds. The shortest finds a leak in about 22 s, and the longest one of 4 MiB an hour.
const SPANS: [f64; 6] = [2.0, 8.0, 30.0, 120.0, 600.0, 3600.0];
pub const WINDOW: usize = 10;
/// For how long a process must be watched before a leak could have been seen.
pub const LEAST_SECONDS: f64 = SPANS[0] * (WINDOW + 1) as f64;
/// Earlier floors, in which a rise like the present one may have been given back.
const KEPT: usize = 60;
/// Spans with no sample that are bridged. After more, as when the watcher was stopped, it starts again.
const MAX_GAP: i64 = 3;
/// Less than this in a window is not worth an alarm.
const LEAST_GROWTH: f64 = (32 * MIB) as f64;

const SERIES: [Series; 5] = [
    Series::Row(Row::InUse),
    Series::Row(Row::Unclaimed),
    Series::Row(Row::Context),
    Series::OutsideLibraries,
    Series::Total,
];

/// A figure that can leak.
#[derive(Clone, Copy, PartialEq)]
enum Series {
    Row(Row),
    /// Unclaimed memory and the context together. New memory counts as context until the probe next scans for it, which
    /// may be seconds later. So a steady leak makes each row move in jumps, and only their sum rise steadily.
    OutsideLibraries,
    /// Of a process that has no probe.
    Total,
}

impl Series {
    fn bytes(self, ledger: &Ledger, has_probe: bool) -> Option<u64> {
        match self {
            Self::Row(row) => ledger.row(row),
            Self::OutsideLibraries => Some(ledger.unclaimed_bytes? + ledger.context_bytes?),
            Self::Total => ledger.total_bytes.filter(|_| !has_probe),
        }
    }
}

/// The rise for each span, if these floors rise steadily.
pub fn steady_rise(floors: &[f64; WINDOW], least_growth: f64) -> Option<f64> {
    let growth = floors[WINDOW - 1] - floors[0];
    if growth < least_growth {
        return None;
    }
    let steps = || floors.windows(2).map(|pair| pair[1] - pair[0]);
    let middle = (WINDOW - 1) as f64 / 2.0;
    let mean = floors.iter().sum::<f64>() / WINDOW as f64;
    let offsets = || floors.iter().enumerate().map(|(at, floor)| (at as f64 - middle, floor - mean));
    let slope = offsets().map(|(x, y)| x * y).sum::<f64>() / offsets().map(|(x, _)| x * x).sum::<f64>();
    let (early, late) = (floors[3] - floors[0], floors[WINDOW - 1] - floors[WINDOW - 4]);
    let is_steady = steps().filter(|step| *step > growth / 50.0).count() >= 7
        && steps().all(|step| step <= 0.3 * growth)
        && offsets().all(|(x, y)| (y - slope * x).abs() <= growth / 8.0)
        && late >= 0.6 * early;
    // The first floors are often from before the rise began, so the rate leaves them out.
    is_steady.then(|| (floors[WINDOW - 2..].iter().sum::<f64>() - floors[3] - floors[4]) / (2 * (WINDOW - 5)) as f64)
}

#[derive(Default)]
struct Scale {
    /// The number of the span that is open, and its floor so far.
    open: Option<(i64, f64)>,
    floors: VecDeque<f64>,
    /// Set while the alarm is raised.
    rise: Option<f64>,
}

impl Scale {
    fn observe(&mut self, number: i64, bytes: f64) {
        match self.open {
            Some((open, floor)) if open == number => return self.open = Some((open, floor.min(bytes))),
            Some((open, floor)) if (1..=MAX_GAP + 1).contains(&(number - open)) => {
                for _ in open..number {
                    self.close(floor);
                }
            }
            _ => *self = Self::default(),
        }
        self.open = Some((number, bytes));
    }

    fn close(&mut self, floor: f64) {
        if self.floors.len() == KEPT {
            self.floors.pop_front();
        }
        self.floors.push_back(floor);
        let floors = &*self.floors.make_contiguous();
        let Some((earlier, window)) = floors.split_last_chunk::<WINDOW>() else { return };
        let fresh = steady_rise(window, LEAST_GROWTH).filter(|_| self.rise.is_some() || !is_sawtooth(earlier, window));
        // Once raised, an alarm outlasts a few uneven spans.
        self.rise = fresh.or(self.rise.filter(|rise| floor - window[WINDOW - 4] >= *rise));
    }

    /// Long spans are judged late, when the rise may be over. `level` is the floor of the last few seconds.
    fn goes_on(&self, level: f64, rise: f64) -> bool {
        self.floors.iter().nth_back(1).is_some_and(|floor| level >= floor + rise / 2.0)
    }

    fn rise(&self, bytes: f64) -> Option<f64> {
        self.rise.filter(|rise| self.floors.back().is_some_and(|floor| bytes >= floor - 3.0 * rise))
    }
}

/// Whether an earlier steady rise went as high as this one has, and was given back.
fn is_sawtooth(earlier: &[f64], window: &[f64; WINDOW]) -> bool {
    let (start, level) = (window[0], window[WINDOW - 1]);
    let rises = earlier.windows(WINDOW).filter_map(|floors| floors.first_chunk::<WINDOW>());
    let mut peaks = rises.filter(|floors| steady_rise(floors, LEAST_GROWTH).is_some()).map(|floors| floors[WINDOW - 1]);
    peaks.any(|peak| peak + (level - start) / 4.0 >= level)
}

/// Follows one process on one device.
#[derive(Default)]
pub struct Trend {
    series: [[Scale; SPANS.len()]; SERIES.len()],
}

/// Takes a sample into each of one series' scales. Returns the bytes a second by which it leaks, and the scale that says so.
fn leak_rate(scales: &mut [Scale; SPANS.len()], seconds: f64, bytes: Option<f64>) -> Option<(f64, usize)> {
    let level = scales[0].floors.back().copied();
    let mut found = None;
    for (at, (scale, span)) in scales.iter_mut().zip(SPANS).enumerate() {
        let number = (seconds / span).floor() as i64;
        if let Some(bytes) = bytes {
            scale.observe(number, bytes);
        }
        // A row that is unknown for a moment keeps its alarm.
        let latest = bytes.or(scale.open.filter(|open| number - open.0 <= 1 && at == 0).map(|open| open.1));
        let rise = latest.and_then(|bytes| scale.rise(bytes));
        let goes_on = |rise: &f64| at == 0 || level.is_some_and(|level| scale.goes_on(level, *rise));
        found = found.or(rise.filter(goes_on).map(|rise| (rise / span, at)));
    }
    found
}

impl Trend {
    /// Takes a sample in, and returns the leak that there is now. `seconds` is on any steady clock.
    pub fn observe(
        &mut self,
        seconds: f64,
        ledger: &Ledger,
        has_probe: bool,
        free_bytes: Option<u64>,
    ) -> Option<Finding> {
        let mut fastest = None::<(f64, usize, Series)>;
        for (scales, series) in self.series.iter_mut().zip(SERIES) {
            let bytes = series.bytes(ledger, has_probe).map(|bytes| bytes as f64);
            if let Some((rate, scale)) = leak_rate(scales, seconds, bytes)
                && fastest.is_none_or(|(best, ..)| rate > best)
            {
                fastest = Some((rate, scale, series));
            }
        }
        let (rate, scale, series) = fastest?;
        let row = match series {
            Series::Row(row) => Some(row),
            Series::OutsideLibraries if self.growth(Row::Context, scale) > self.growth(Row::Unclaimed, scale) => {
                Some(Row::Context)
            }
            Series::OutsideLibraries => Some(Row::Unclaimed),
            Series::Total => None,
        };
        Some(leak_finding(ledger, row, rate, free_bytes))
    }

    /// How far a row's floor has risen over the window of one scale.
    fn growth(&self, row: Row, scale: usize) -> f64 {
        let at = SERIES.iter().position(|series| *series == Series::Row(row));
        let floors = at.map(|at| &self.series[at][scale].floors);
        floors.and_then(|floors| Some(floors.back()? - floors.iter().nth_back(WINDOW - 1)?)).unwrap_or(0.0)
    }
}

#[cfg(test)]
mod tests {
    use vramscope_protocol::ledger::Reading;

    use super::*;
    use crate::ledger::join_ledger;

    /// The seconds at which there was an alarm, with its MiB a second, in a run sampled at 10 Hz.
    fn alarms(seconds: u32, mut mib: impl FnMut(f64) -> f64) -> Vec<(f64, f64)> {
        let mut trend = Trend::default();
        let mut sample = |time: f64| {
            let ledger = join_ledger(0, "GPU-0", Some(((600.0 + mib(time)) * MIB as f64) as u64), None);
            let finding = trend.observe(time + 1234.5, &ledger, false, Some(75 << 30))?;
            Some((time, finding.growth_per_minute_bytes? as f64 / 60.0 / MIB as f64))
        };
        (0..10 * seconds).filter_map(|tick| sample(f64::from(tick) / 10.0)).collect()
    }

    #[test]
    fn a_leak_is_found_in_time_with_its_rate_and_ends_with_its_growth() {
        let mut random = fastrand::Rng::with_seed(1);
        let found = alarms(100, |time| 50.0 * time.min(60.0) + if random.bool() { 4000.0 } else { 0.0 });
        assert!(found[0].0 < 23.0 && found[found.len() - 1].0 < 70.0, "{:?}", found.last());
        assert!(found.iter().all(|(time, rate)| *time > 60.0 || (rate - 50.0).abs() < 2.5));
    }

    #[test]
    fn a_leak_is_found_in_time_however_seldom_the_probe_scans() {
        for (ticks_between_scans, row) in
            [(1, Row::Unclaimed), (35, Row::Unclaimed), (90, Row::Unclaimed), (9999, Row::Context)]
        {
            let mut trend = Trend::default();
            let found = (0..240).find_map(|tick: u64| {
                let scanned = 4 * MIB * (tick - tick % ticks_between_scans);
                let reading = Reading { unclaimed_bytes: Some(scanned), ..Reading::default() };
                let ledger = join_ledger(0, "GPU-0", Some((500 + 4 * tick) * MIB), Some(&reading));
                trend.observe(tick as f64 / 10.0, &ledger, true, None)
            });
            assert_eq!(found.map(|leak| (leak.row, leak.growth_per_minute_bytes)), Some((Some(row), Some(2400 * MIB))));
        }
    }

    #[test]
    fn slow_and_stepwise_leaks_are_found_too() {
        assert!((alarms(3000, |time| time / 20.0)[0].1 - 0.05).abs() < 0.005);
        assert!((alarms(400, |time| 1024.0 * (time / 25.0).floor())[0].1 - 41.0).abs() < 8.0);
    }

    #[test]
    fn other_rises_raise_no_alarm() {
        type Shape = fn(f64) -> f64;
        let shapes: [(&str, Shape); 6] = [
            ("step", |time| if time > 50.0 { 9000.0 } else { 0.0 }),
            ("stairs", |time| 2000.0 * (time / 5.0).floor().min(3.0)),
            ("warm-up", |time| 9000.0 * (1.0 - (-time / 12.0).exp())),
            ("loading", |time| 900.0 * time.min(10.0)),
            ("saw-tooth", |time| 300.0 * (time % 13.0)),
            ("cache", |time| 900.0 * (1.0 + time).log2().floor()),
        ];
        for (name, shape) in shapes {
            assert_eq!(alarms(7200, shape).first(), None, "{name}");
        }
        let mut random = fastrand::Rng::with_seed(2);
        let mut level = 0.0;
        let noisy = |time: f64| {
            level = if time % 2.0 < 0.05 { 4000.0 * random.f64() } else { level };
            level
        };
        assert_eq!(alarms(20_000, noisy).first(), None);
    }

    #[test]
    fn of_a_slow_saw_tooth_only_the_first_tooth_is_taken_for_a_leak() {
        assert!(alarms(3000, |time| 100.0 * (time % 45.0)).iter().all(|(time, _)| *time < 46.0));
    }
}
