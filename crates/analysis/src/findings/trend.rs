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

use super::leak::{Series, leak_finding};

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
/// A row is named once scans have found this much of a window's growth in the row.
const LEAST_SCANNED_SHARE: f64 = 0.25;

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

/// A series that leaks.
#[derive(Clone, Copy)]
struct Leak {
    series: Series,
    bytes_per_second: f64,
    /// The place in `SPANS` of the shortest span that shows the leak.
    scale: usize,
}

/// One series at every span.
#[derive(Default)]
struct Scales([Scale; SPANS.len()]);

impl Scales {
    fn observe(&mut self, series: Series, seconds: f64, bytes: Option<u64>) -> Option<Leak> {
        let bytes = bytes.map(|bytes| bytes as f64);
        let level = self.0[0].floors.back().copied();
        let mut found = None;
        for (at, (scale, span)) in self.0.iter_mut().zip(SPANS).enumerate() {
            let number = (seconds / span).floor() as i64;
            if let Some(bytes) = bytes {
                scale.observe(number, bytes);
            }
            // A row that is unknown for a moment keeps its alarm.
            let latest = bytes.or(scale.open.filter(|open| number - open.0 <= 1 && at == 0).map(|open| open.1));
            let rise = latest.and_then(|bytes| scale.rise(bytes));
            let goes_on = |rise: &f64| at == 0 || level.is_some_and(|level| scale.goes_on(level, *rise));
            found =
                found.or(rise.filter(goes_on).map(|rise| Leak { series, bytes_per_second: rise / span, scale: at }));
        }
        found
    }

    /// How far the floor has risen over the window of one scale.
    fn growth(&self, scale: usize) -> f64 {
        let floors = &self.0[scale].floors;
        floors.back().zip(floors.iter().nth_back(WINDOW - 1)).map_or(0.0, |(last, first)| last - first)
    }
}

fn fastest(leaks: impl IntoIterator<Item = Option<Leak>>) -> Option<Leak> {
    leaks.into_iter().flatten().max_by(|one, other| one.bytes_per_second.total_cmp(&other.bytes_per_second))
}

/// Follows one process on one device.
#[derive(Default)]
pub struct Trend {
    total: Scales,
    in_use: Scales,
    unclaimed: Scales,
    /// As of each scan. Between scans, the ledger's row also holds whatever is new.
    context: Scales,
    outside_libraries: Scales,
    scan_count: u64,
    scanned_context_bytes: Option<u64>,
    /// Where scans have placed the present leak outside libraries.
    leaking_row: Option<Row>,
}

impl Trend {
    /// Takes a sample in, and returns the leak that there is now. `seconds` is on any steady clock. `scan_count` is
    /// that of the probe's reading, or `None` for a process that has no probe.
    pub fn observe(
        &mut self,
        seconds: f64,
        ledger: &Ledger,
        scan_count: Option<u64>,
        free_bytes: Option<u64>,
    ) -> Option<Finding> {
        let leak = fastest([
            self.total.observe(Series::Total, seconds, ledger.total_bytes.filter(|_| scan_count.is_none())),
            self.observe_outside_libraries(seconds, ledger, scan_count.unwrap_or(0)),
            self.in_use.observe(Series::Row(Row::InUse), seconds, ledger.in_use_bytes),
        ])?;
        Some(leak_finding(ledger, leak.series, leak.bytes_per_second, free_bytes))
    }

    fn observe_outside_libraries(&mut self, seconds: f64, ledger: &Ledger, scan_count: u64) -> Option<Leak> {
        if ledger.context_bytes.is_some() && scan_count != self.scan_count {
            (self.scan_count, self.scanned_context_bytes) = (scan_count, ledger.context_bytes);
        }
        let context_bytes = ledger.context_bytes.and(self.scanned_context_bytes);
        let in_one_row = fastest([
            self.unclaimed.observe(Series::Row(Row::Unclaimed), seconds, ledger.unclaimed_bytes),
            self.context.observe(Series::Row(Row::Context), seconds, context_bytes),
        ]);
        // The sum's rate is the true one, since a row's rate depends on when the scans came.
        let sum_bytes = ledger.context_bytes.map(|bytes| bytes + ledger.unclaimed_bytes.unwrap_or(0));
        let Some(leak) = self.outside_libraries.observe(Series::OutsideLibraries, seconds, sum_bytes) else {
            self.leaking_row = None;
            return in_one_row;
        };
        let (unclaimed, context) = (self.unclaimed.growth(leak.scale), self.context.growth(leak.scale));
        if unclaimed.max(context) > LEAST_SCANNED_SHARE * self.outside_libraries.growth(leak.scale).max(LEAST_GROWTH) {
            self.leaking_row = Some(if context > unclaimed { Row::Context } else { Row::Unclaimed });
        }
        Some(Leak { series: self.leaking_row.map_or(leak.series, Series::Row), ..leak })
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
            let finding = trend.observe(time + 1234.5, &ledger, None, Some(75 << 30))?;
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

    /// The finding at each tenth of a second for 90 s, while `row` grows 4 MiB a tick and the probe scans every `period`.
    fn scanned_findings(row: Row, period: u64, phase: u64) -> Vec<Option<Finding>> {
        let mut trend = Trend::default();
        let sample = |tick: u64| {
            let scanned_at = tick.saturating_sub((tick + phase) % period);
            let unclaimed_bytes = Some(if row == Row::Unclaimed { 4 * MIB * scanned_at } else { 0 });
            let reading = Reading { unclaimed_bytes, ..Reading::default() };
            let ledger = join_ledger(0, "GPU-0", Some((500 + 4 * tick) * MIB), Some(&reading));
            trend.observe(tick as f64 / 10.0, &ledger, Some(1 + (tick + phase) / period), None)
        };
        (0..900).map(sample).collect()
    }

    #[test]
    fn a_leak_has_its_rate_in_time_and_never_the_wrong_row_however_seldom_the_probe_scans() {
        let scans = (1..=400).step_by(11).flat_map(|period| [0, period / 3, period - 1].map(|phase| (period, phase)));
        for ((period, phase), row) in scans.flat_map(|scans| [Row::Unclaimed, Row::Context].map(|row| (scans, row))) {
            let findings = scanned_findings(row, period, phase);
            let leaks: Vec<_> = findings[220..].iter().map(|leak| leak.as_ref().unwrap()).collect();
            let case = format!("{row:?}, every {period} from {phase}");
            assert!(leaks.iter().all(|leak| leak.growth_per_minute_bytes == Some(2400 * MIB)), "{case}");
            let unnamed = leaks.iter().take_while(|leak| leak.row.is_none()).count();
            assert!(unnamed as u64 <= period && leaks[unnamed..].iter().all(|leak| leak.row == Some(row)), "{case}");
        }
    }

    #[test]
    fn growth_that_no_scan_has_seen_is_given_no_row() {
        for row in [Row::Unclaimed, Row::Context] {
            let leak = scanned_findings(row, 9999, 0).pop().flatten().unwrap();
            assert_eq!(leak.row, None);
            assert_eq!(leak.summary, "Memory that no library reports grows 2.3 GiB a minute.");
        }
    }

    #[test]
    fn a_leak_in_the_context_is_found_beside_unclaimed_memory_that_comes_and_goes() {
        let mut trend = Trend::default();
        let found = (0..240).find_map(|tick: u64| {
            let unclaimed_bytes = tick / 50 % 2 * 4000 * MIB;
            let reading = Reading { unclaimed_bytes: Some(unclaimed_bytes), ..Reading::default() };
            let ledger = join_ledger(0, "GPU-0", Some((500 + tick) * MIB + unclaimed_bytes), Some(&reading));
            trend.observe(tick as f64 / 10.0, &ledger, Some(1 + tick), None)
        });
        assert_eq!(found.and_then(|leak| leak.row), Some(Row::Context));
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
