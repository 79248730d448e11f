//! Decides when the libraries are asked for their counters, which takes the GIL from the program.

use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

/// A program that uses less of a core than this loses nothing by a question.
const BUSY_SHARE: f64 = 0.1;
/// A shorter time says too little about the program's use of the CPU.
const MIN_WINDOW: Duration = Duration::from_millis(50);
/// While all is read directly, only a library's first allocation can be missed, if it does not move NVML's figure.
const QUIET_DIRECT_PERIOD: Duration = Duration::from_secs(1);
const BUSY_DIRECT_PERIOD: Duration = Duration::from_secs(10);
/// Nothing else tells of what moves inside a library's own pool.
const BUSY_PERIOD: Duration = Duration::from_secs(3);

/// For each GPU, NVML's figure less what the libraries and pools explain.
pub type Unexplained = Vec<(String, Option<i64>)>;

#[derive(Default)]
pub struct Pace {
    /// The process's CPU seconds at a moment.
    cpu: Option<(Instant, f64)>,
    pub is_busy: bool,
    asked: Option<(Instant, Unexplained)>,
}

impl Pace {
    pub fn measure_load(&mut self) {
        if self.cpu.is_some_and(|(then, _)| then.elapsed() < MIN_WINDOW) {
            return;
        }
        let time = clock_gettime(ClockId::ProcessCPUTime);
        let seconds = time.tv_sec as f64 + time.tv_nsec as f64 / 1e9;
        let before = self.cpu.replace((Instant::now(), seconds));
        self.is_busy = before.is_some_and(|(then, used)| seconds - used > BUSY_SHARE * then.elapsed().as_secs_f64());
    }

    pub fn note_asked(&mut self, unexplained: Unexplained) {
        self.asked = Some((Instant::now(), unexplained));
    }

    /// `is_direct` says that every library which has memory was read without being asked.
    pub fn is_due(&self, unexplained: &Unexplained, is_direct: bool) -> bool {
        let has_figures = !unexplained.is_empty() && unexplained.iter().all(|(_, bytes)| bytes.is_some());
        let period = match (self.is_busy, is_direct) {
            (false, false) => Duration::ZERO,
            (false, true) => QUIET_DIRECT_PERIOD,
            (true, true) if has_figures => BUSY_DIRECT_PERIOD,
            (true, _) => BUSY_PERIOD,
        };
        self.asked.as_ref().is_none_or(|(then, before)| before != unexplained || then.elapsed() >= period)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_busy_program_is_asked_at_once_only_when_nvml_has_moved() {
        let figure = |bytes| vec![("GPU-0".to_string(), Some(bytes))];
        let is_due = |is_busy, seconds, bytes, is_direct| {
            let asked = Some((Instant::now() - Duration::from_secs(seconds), figure(500)));
            Pace { is_busy, asked, cpu: None }.is_due(&figure(bytes), is_direct)
        };
        assert_eq!([0, 3, 11].map(|seconds| is_due(true, seconds, 500, false)), [false, true, true]);
        assert_eq!([0, 3, 11].map(|seconds| is_due(true, seconds, 500, true)), [false, false, true]);
        assert!(is_due(true, 0, 502, true) && is_due(false, 0, 500, false));
    }
}
