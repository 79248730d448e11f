//! Keeps a costly reading to a share of the program's time.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

use rustix::time::{ClockId, clock_gettime};

/// For a reading that was asked for, costs the program nothing, or is of memory at rest and so will not be repeated.
const GENEROUS_SHARE: f64 = 0.03;
/// A shorter pause may be only a training step that waits for the GPU.
const MIN_STEADY_TIME: Duration = Duration::from_secs(1);

pub struct Budget {
    share: f64,
    /// The most seconds that are saved up while nothing is read.
    savings: f64,
    /// Seconds that may be spent. A costly reading leaves a debt.
    balance: f64,
    settled: Instant,
    last_cost: f64,
}

impl Budget {
    pub fn new(share: f64, savings: Duration) -> Self {
        let savings = savings.as_secs_f64();
        Self { share, savings, balance: savings, settled: Instant::now(), last_cost: 0.0 }
    }

    fn balance(&self) -> f64 {
        (self.balance + self.settled.elapsed().as_secs_f64() * self.share).min(self.savings)
    }

    /// The time since the last reading.
    pub fn rested(&self) -> Duration {
        self.settled.elapsed()
    }

    pub fn allows(&self, is_generous: bool) -> bool {
        self.balance() >= 0.0
            || (is_generous && self.settled.elapsed().as_secs_f64() * GENEROUS_SHARE >= self.last_cost)
    }

    /// Whether a running program that has allocated nothing for this long is at rest, and not between two steps.
    pub fn is_steady(&self, pause: Duration) -> bool {
        pause >= MIN_STEADY_TIME && pause.as_secs_f64() * GENEROUS_SHARE >= self.last_cost
    }

    /// Runs `work` and charges its CPU time. Waiting for the GIL costs the program nothing.
    pub fn spend<T>(&mut self, work: impl FnOnce() -> T) -> T {
        let start = cpu_seconds();
        let result = work();
        self.last_cost = cpu_seconds() - start;
        // The debt is that of one reading at most. Otherwise a burst of readings at rest would block those to come.
        self.balance = self.balance().max(0.0) - self.last_cost;
        self.settled = Instant::now();
        result
    }
}

static GIL_NANOSECONDS: AtomicU64 = AtomicU64::new(0);

/// Counts `work`, which holds the GIL, for the probe's status. It goes by the clock, since the program waits
/// just as long if this thread loses its core meanwhile.
pub fn holding_gil<T>(work: impl FnOnce() -> T) -> T {
    let (start, result) = (Instant::now(), work());
    GIL_NANOSECONDS.fetch_add(start.elapsed().as_nanos() as u64, Relaxed);
    result
}

pub fn gil_seconds() -> f64 {
    GIL_NANOSECONDS.load(Relaxed) as f64 / 1e9
}

fn cpu_seconds() -> f64 {
    let time = clock_gettime(ClockId::ThreadCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_dearer_a_reading_the_longer_a_program_must_pause_for_it() {
        let is_steady = |last_cost, milliseconds| {
            Budget { last_cost, ..Budget::new(0.001, Duration::ZERO) }.is_steady(Duration::from_millis(milliseconds))
        };
        assert_eq!([1, 500, 1000].map(|pause| is_steady(0.001, pause)), [false, false, true]);
        assert_eq!([1000, 3000, 4000].map(|pause| is_steady(0.1, pause)), [false, false, true]);
    }
}
