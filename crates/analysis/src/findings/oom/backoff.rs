//! Which caught errors are looked into. A program may catch them in a loop, so each look doubles the pause before the next.

use std::time::{Duration, Instant};

const FIRST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(600);
/// The pause is also at least this many times what the last look took.
const PAUSE_PER_COST: u32 = 100;

/// When the next error may be looked into, and the pause that led there.
#[derive(Default)]
pub struct Backoff(Option<(Instant, Duration)>);

impl Backoff {
    /// Whether to look into an error that happens now. If so, the next pause begins.
    pub fn is_due(&mut self, now: Instant) -> bool {
        let pause = match self.0 {
            Some((until, _)) if now < until => return false,
            Some((until, pause)) if now < until + LONGEST_PAUSE => (2 * pause).min(LONGEST_PAUSE),
            _ => FIRST_PAUSE,
        };
        self.0 = Some((now + pause, pause));
        true
    }

    /// Lengthens the pause after a look that took long.
    pub fn charge(&mut self, started: Instant, cost: Duration) {
        if let Some((until, _)) = &mut self.0 {
            *until = (*until).max(started + PAUSE_PER_COST * cost);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_in_a_loop_of_errors_and_start_again_after_a_quiet_time() {
        let (start, mut backoff) = (Instant::now(), Backoff::default());
        let seconds = (0..20).chain(1000..1003);
        let due: Vec<_> = seconds.filter(|at| backoff.is_due(start + Duration::from_secs(*at))).collect();
        assert_eq!(due, [0, 2, 6, 14, 1000, 1002]);
    }

    #[test]
    fn a_slow_look_lengthens_the_pause() {
        let (start, mut backoff) = (Instant::now(), Backoff::default());
        assert!(backoff.is_due(start));
        backoff.charge(start, Duration::from_millis(300));
        assert_eq!([29, 30].map(|at| backoff.is_due(start + Duration::from_secs(at))), [false, true]);
    }
}
