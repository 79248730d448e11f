//! The probe's own account of for how long its process has been idle, which it keeps with nobody watching.
//!
//! What vramscope itself does must not count as work, or one rung of a cleanup would rule out the next.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash},
    time::Instant,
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
    /// and then uses next to no CPU, but it moves these.
    counters: Option<u64>,
    has_asked_for_counters: bool,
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
            self.counters = None;
            self.has_asked_for_counters = false;
        }
    }

    /// True once each time that it comes to rest, if no watcher has the counters read anyway.
    pub fn wants_counters(&mut self) -> bool {
        self.since().is_some() && self.counters.is_none() && !std::mem::replace(&mut self.has_asked_for_counters, true)
    }

    pub fn counted(&mut self, counters: impl Hash) {
        let digest = BuildHasherDefault::<DefaultHasher>::default().hash_one(counters);
        if self.counters.replace(digest).is_some_and(|before| before != digest) {
            self.observe(true);
        }
    }

    pub fn is_acting(&self) -> bool {
        self.acting_since.is_some()
    }

    pub fn begin_action(&mut self) {
        self.acting_since = Some(self.programs_seconds());
    }

    pub fn end_action(&mut self) {
        self.action_seconds += self.acting_since.take().map_or(0.0, |start| self.programs_seconds() - start);
        self.counters = None;
        self.has_asked_for_counters = false;
    }
}
