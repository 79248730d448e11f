//! Checks the owners' sum against NVML's figure, and decides when a driver's calls are not understood.

use vramscope_protocol::{MIB, text::size};

/// A disagreement must last this long with both figures still. Until then they may be from different moments.
const STEADY_SECONDS: f64 = 2.0;
/// No context is this small, so a process that has more has allocated.
const LEAST_CONTEXT_BYTES: u64 = 32 * MIB;

#[derive(Clone, Copy, PartialEq)]
pub struct Figures {
    pub total_bytes: u64,
    pub seen_bytes: u64,
    /// It moves with every call that was seen.
    pub version: u64,
    /// Whether the watching began before the first context.
    pub is_complete: bool,
    /// Whether the driver has itself repeated a size that was read.
    pub is_confirmed: bool,
}

#[derive(Debug, PartialEq)]
pub enum Verdict {
    AddsUp,
    /// It may be that memory moved between the two figures.
    NotNow,
    NotUnderstood(String),
}

/// One device's check.
#[derive(Default)]
pub struct Check {
    has_matched: bool,
    disagreement: Option<(f64, Figures)>,
}

impl Check {
    pub fn observe(&mut self, seconds: f64, now: Figures) -> Verdict {
        let Figures { total_bytes, seen_bytes, is_complete, is_confirmed, .. } = now;
        self.has_matched |= seen_bytes == total_bytes && seen_bytes > 0;
        let adds_up = match seen_bytes {
            0 => !is_complete || total_bytes < LEAST_CONTEXT_BYTES || is_confirmed,
            _ => seen_bytes <= total_bytes && (is_confirmed || self.has_matched),
        };
        // After a late start, nothing may have confirmed a size yet, and that disproves nothing.
        if adds_up || (!is_complete && seen_bytes <= total_bytes) {
            self.disagreement = None;
            return if adds_up { Verdict::AddsUp } else { Verdict::NotNow };
        }
        match self.disagreement.filter(|(_, then)| *then == now) {
            Some((since, _)) if seconds - since >= STEADY_SECONDS => Verdict::NotUnderstood(format!(
                "This driver's calls are not understood: they add up to {}, but NVML counts {}. Upgrade vramscope, \
                 or report this problem.",
                size(seen_bytes),
                size(total_bytes)
            )),
            Some(_) => Verdict::NotNow,
            None => {
                self.disagreement = Some((seconds, now));
                Verdict::NotNow
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn figures(seen: u64, version: u64) -> Figures {
        Figures { total_bytes: 500 * MIB, seen_bytes: seen * MIB, version, is_complete: true, is_confirmed: false }
    }

    #[test]
    fn only_a_disagreement_that_stands_still_is_held_against_the_driver() {
        for seen in [0, 100, 900] {
            let mut check = Check::default();
            assert!((0..9).all(|at| check.observe(at as f64, figures(seen, at)) == Verdict::NotNow));
            assert!(matches!(check.observe(10.0, figures(seen, 8)), Verdict::NotUnderstood(_)));
        }
    }

    #[test]
    fn once_it_has_matched_a_shortfall_is_only_unnamed() {
        let mut check = Check::default();
        assert_eq!(check.observe(0.0, figures(500, 1)), Verdict::AddsUp);
        assert_eq!(check.observe(9.0, figures(300, 2)), Verdict::AddsUp);
    }
}
