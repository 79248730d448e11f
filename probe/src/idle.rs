//! The probe's own account of for how long its process has been idle, which it keeps with nobody watching.
//!
//! What vramscope itself does must not count as work, or one rung of a cleanup would rule out the next.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash},
    time::{Duration, Instant},
};

use libc::clockid_t;
use vramscope_analysis::idle::IdleDetector;
use vramscope_protocol::Time;

#[derive(Default)]
pub struct IdleTracker {
    idleness: IdleDetector,
    /// Of the probe's threads.
    own_clocks: Vec<clockid_t>,
    /// The CPU time that actions have taken on the program's threads, and the program's when the present one began.
    action_seconds: f64,
    acting_since: Option<f64>,
    /// The allocators' counters, as they have been since it came to rest. A job that wakes only to launch a kernel now
    /// and then uses next to no CPU, but it moves these. The time is when they were first seen so.
    counters: Option<(u64, Instant)>,
    /// The last look found them changed. They are then kept, so that such a job does not seem idle between two looks.
    have_counters_moved: bool,
    /// For how long it had been idle when it last asked for them.
    asked_after_seconds: f64,
}

fn seconds(clock: clockid_t) -> f64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it writes one timespec, or fails.
    unsafe { libc::clock_gettime(clock, &mut time) };
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

impl IdleTracker {
    pub fn since(&self) -> Option<Time> {
        self.idleness.since
    }

    /// Each of the probe's threads calls it once.
    pub fn exclude_this_thread(&mut self) {
        let mut clock = 0;
        // SAFETY: it writes one clock id.
        let is_known = unsafe { libc::pthread_getcpuclockid(libc::pthread_self(), &mut clock) } == 0;
        if is_known {
            self.own_clocks.push(clock);
        }
    }

    pub fn programs_seconds(&self) -> f64 {
        seconds(libc::CLOCK_PROCESS_CPUTIME_ID) - self.own_clocks.iter().map(|clock| seconds(*clock)).sum::<f64>()
    }

    pub fn observe(&mut self, is_working: bool) {
        let cpu_seconds = self.acting_since.unwrap_or_else(|| self.programs_seconds()) - self.action_seconds;
        self.idleness.observe(Instant::now(), vramscope_system::now(), cpu_seconds, is_working);
        if self.since().is_none() {
            self.counters = self.counters.filter(|_| self.have_counters_moved);
            self.asked_after_seconds = 0.0;
        }
    }

    /// True when it comes to rest, and whenever its idle time has doubled. That is about twenty times in a week.
    pub fn wants_counters(&mut self) -> bool {
        let Some(seconds) = self.since().map(|since| vramscope_system::now() - since) else { return false };
        let is_due = seconds > 2.0 * self.asked_after_seconds;
        if is_due {
            self.asked_after_seconds = seconds;
        }
        is_due
    }

    pub fn counted(&mut self, counters: impl Hash) {
        let digest = BuildHasherDefault::<DefaultHasher>::default().hash_one(counters);
        self.have_counters_moved = self.counters.is_some_and(|(before, _)| before != digest);
        self.counters = self.counters.filter(|_| !self.have_counters_moved).or(Some((digest, Instant::now())));
        if self.have_counters_moved {
            self.observe(true);
        }
    }

    /// For how long the counters are known not to have moved.
    pub fn steady_time(&self) -> Duration {
        self.counters.map(|(_, since)| since.elapsed()).unwrap_or_default()
    }

    pub fn begin_action(&mut self) {
        self.acting_since = Some(self.programs_seconds());
    }

    pub fn end_action(&mut self) {
        self.action_seconds += self.acting_since.take().map_or(0.0, |start| self.programs_seconds() - start);
        self.counters = None;
        self.asked_after_seconds = 0.0;
    }
}
