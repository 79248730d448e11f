//! A process is idle for as long as it was seen to run no cell, do no GPU work and use next to no CPU.

use std::time::{Duration, Instant};

use vramscope_protocol::Time;

/// CPU time is counted in ticks of 10 ms, so it takes a while to tell "next to none".
const WINDOW: Duration = Duration::from_secs(2);
/// An idle kernel's heartbeat and its probe stay well below this share of a core.
const IDLE_CPU_SHARE: f64 = 0.03;

#[derive(Default)]
pub struct IdleDetector {
    /// When the window opened, and the process's CPU seconds then.
    window: Option<(Instant, f64)>,
    pub since: Option<Time>,
    /// The same moment on the steady clock.
    began: Option<Instant>,
}

impl IdleDetector {
    pub fn observe(&mut self, at: Instant, time: Time, cpu_seconds: f64, is_working: bool) {
        self.judge(at, cpu_seconds, is_working);
        // It follows a clock that is set, which must not make a process look idle for longer. Otherwise it stays put.
        let since = self.began.map(|began| ((time - at.duration_since(began).as_secs_f64()) * 1000.0).round() / 1000.0);
        self.since = since.map(|since| self.since.filter(|known| (known - since).abs() < 1.0).unwrap_or(since));
    }

    fn judge(&mut self, at: Instant, cpu_seconds: f64, is_working: bool) {
        if let Some((opened, cpu_before)) = self.window.filter(|_| !is_working) {
            let length = at.duration_since(opened);
            let is_quiet = cpu_seconds - cpu_before <= IDLE_CPU_SHARE * length.max(WINDOW).as_secs_f64();
            if is_quiet && length < WINDOW {
                return;
            }
            // A gap, as when the watcher was stopped, is time in which the process was not seen.
            self.began = (is_quiet && length < 3 * WINDOW).then(|| self.began.unwrap_or(opened));
        } else {
            self.began = None;
        }
        self.window = Some((at, cpu_seconds));
    }
}

/// What one observer, a probe or a watcher, can say of a process.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activity {
    Unknown,
    Busy,
    IdleSince(Time),
}

impl Activity {
    /// From an observer's `idle_since`, which is `None` while the process works.
    pub fn seen(idle_since: Option<Time>) -> Self {
        idle_since.map_or(Self::Busy, Self::IdleSince)
    }

    /// Each observer sees work that the other cannot. So a process is idle only since the last work that either saw.
    pub fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::Unknown, known) | (known, Self::Unknown) => known,
            (Self::IdleSince(one), Self::IdleSince(other)) => Self::IdleSince(one.max(other)),
            (Self::Busy, _) | (_, Self::Busy) => Self::Busy,
        }
    }

    pub fn idle_since(self) -> Option<Time> {
        if let Self::IdleSince(since) = self { Some(since) } else { None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_observers_agree_on_the_later_work() {
        use Activity::{Busy, IdleSince, Unknown};
        for (one, other, both) in [
            (IdleSince(1.0), IdleSince(2.0), IdleSince(2.0)),
            (IdleSince(1.0), Busy, Busy),
            (Unknown, IdleSince(1.0), IdleSince(1.0)),
            (Unknown, Unknown, Unknown),
        ] {
            assert_eq!([one.and(other), other.and(one)], [both; 2]);
        }
    }

    #[test]
    fn work_cpu_and_gaps_each_end_idleness() {
        let (start, mut idleness) = (Instant::now(), IdleDetector::default());
        let mut see = |second: u64, cpu, is_working| {
            idleness.observe(start + Duration::from_secs(second), second as f64, cpu, is_working);
            idleness.since
        };
        assert_eq!([see(0, 0.0, false), see(2, 0.01, false), see(4, 0.02, false)], [None, Some(0.0), Some(0.0)]);
        assert_eq!([see(5, 0.02, true), see(7, 0.02, false), see(9, 1.0, false)], [None, Some(5.0), None]);
        assert_eq!([see(11, 1.0, false), see(60, 1.0, false)], [Some(9.0), None]);
    }
}
