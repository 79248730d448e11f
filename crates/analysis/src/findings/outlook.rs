//! Decides when growth is worth a line in the program's own output. The line is given once for each GPU.

use std::collections::VecDeque;

use vramscope_protocol::{
    finding::Finding,
    ledger::Ledger,
    text::{size, span},
};

use super::trend::{LEAST_SECONDS, Trend};

/// The forecast reaches at most this many times as far as the rise has lasted, since most rises soon end.
const REACH: f64 = 60.0;
const SOON_SECONDS: f64 = 24.0 * 3600.0;
/// Finding the free memory takes the GIL, so it is done no oftener than this.
const LOOK_SECONDS: f64 = 30.0;

/// Follows the memory that is in use on one GPU.
#[derive(Default)]
pub struct Outlook {
    trend: Trend,
    pub leak: Option<Finding>,
    rising_since: Option<f64>,
    next_look: f64,
    has_spoken: bool,
    /// The last samples, since it is a step's peak that fails and not its floor.
    recent: VecDeque<(f64, u64)>,
}

impl Outlook {
    /// True if it is time to call `warning`.
    pub fn observe(&mut self, seconds: f64, ledger: &Ledger) -> bool {
        self.recent.push_back((seconds, ledger.in_use_bytes.unwrap_or(0)));
        self.recent.retain(|(time, _)| *time >= seconds - LEAST_SECONDS);
        self.leak = self.trend.observe(seconds, ledger, Some(0), None);
        self.rising_since = self.leak.as_ref().map(|_| self.rising_since.unwrap_or(seconds - LEAST_SECONDS));
        self.leak.is_some() && !self.has_spoken && seconds >= self.next_look
    }

    /// `ceiling_bytes` is the most that can be in use. With none, the growth is not to be reported now.
    pub fn warning(&mut self, seconds: f64, device: u32, ceiling_bytes: Option<u64>) -> Option<String> {
        let risen = seconds - self.rising_since?;
        self.next_look = seconds + LOOK_SECONDS.max(risen / 4.0);
        let rate = self.leak.as_ref()?.growth_per_minute_bytes.filter(|rate| *rate > 0)?;
        let peak = self.recent.iter().map(|(_, bytes)| *bytes).max()?;
        let left = 60.0 * ceiling_bytes?.saturating_sub(peak) as f64 / rate as f64;
        self.has_spoken = left <= SOON_SECONDS.min(REACH * risen);
        self.has_spoken.then(|| {
            let (rate, left) = (size(rate), span(left));
            format!("Memory in use on GPU {device} grows {rate} a minute. At that rate it runs out in about {left}.")
        })
    }
}

#[cfg(test)]
mod tests {
    use vramscope_protocol::MIB;

    use super::*;

    /// In three hours on a GPU of 80 GiB, the second of each warning.
    fn warnings(mib: impl Fn(f64) -> f64) -> Vec<u32> {
        let mut outlook = Outlook::default();
        let mut is_warned = |seconds: f64| {
            let ledger = Ledger { in_use_bytes: Some(mib(seconds) as u64 * MIB), ..Ledger::default() };
            outlook.observe(seconds, &ledger) && outlook.warning(seconds, 0, Some(80 << 30)).is_some()
        };
        (0..3 * 3600).filter(|second| is_warned(f64::from(*second))).collect()
    }

    #[test]
    fn a_fast_leak_is_reported_at_once_a_slow_one_later_and_a_short_rise_never() {
        assert!(matches!(warnings(|time| 100.0 * time)[..], [..30]));
        assert!(matches!(warnings(|time| 5.0 * time)[..], [200..400]));
        assert_eq!(warnings(|time| 5.0 * time.min(120.0)), [0; 0]);
        assert_eq!(warnings(|time| 9000.0 + 60000.0 * (time % 2.0)), [0; 0]);
    }
}
