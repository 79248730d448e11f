//! Keeps one probe's owners up to date for the monitor, asking for them only when they may have changed.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use vramscope_analysis::owners::growing_line;
use vramscope_protocol::{
    ledger::Row,
    owner::{Owner, Owners},
    wire::Total,
};

/// They are asked for this often while NVML's figures move, and for long enough afterwards that the probe's check can
/// come to a verdict.
const MOVING_PERIOD: Duration = Duration::from_secs(1);
const SETTLING: Duration = Duration::from_secs(5);
/// Pinned memory does not move those figures.
const STILL_PERIOD: Duration = Duration::from_secs(30);
/// Growth is measured over at least this long.
const GROWTH_SECONDS: f64 = 10.0;

#[derive(Default)]
pub struct OwnerFeed {
    pub latest: Option<Arc<Owners>>,
    /// Two older ones, the oldest first.
    earlier: [Option<Arc<Owners>>; 2],
    asked: Option<Instant>,
    moved: Option<(Instant, Vec<Total>)>,
}

fn on_device<'a>(owners: &'a Option<Arc<Owners>>, uuid: &str) -> Option<&'a [Owner]> {
    Some(&owners.as_ref()?.devices.iter().find(|part| part.uuid == uuid)?.owners)
}

impl OwnerFeed {
    /// Whether to ask now. If so, it counts as asked.
    pub fn is_due(&mut self, totals: &[Total]) -> bool {
        self.moved.take_if(|(_, before)| before != totals);
        let (moved, _) = self.moved.get_or_insert_with(|| (Instant::now(), totals.into()));
        let period = if moved.elapsed() < SETTLING { MOVING_PERIOD } else { STILL_PERIOD };
        let is_due =
            self.asked.is_none_or(|asked| asked.elapsed() >= period) && (!totals.is_empty() || self.latest.is_some());
        self.asked = if is_due { Some(Instant::now()) } else { self.asked };
        is_due
    }

    pub fn update(&mut self, owners: Owners) {
        let owners = Arc::new(owners);
        if self.earlier[1].as_ref().is_none_or(|then| (owners.time - then.time).abs() >= GROWTH_SECONDS) {
            self.earlier = [self.earlier[1].take(), Some(owners.clone())];
        }
        self.latest = Some(owners);
    }

    pub fn of(&self, uuid: &str) -> &[Owner] {
        on_device(&self.latest, uuid).unwrap_or_default()
    }

    pub fn growing_line(&self, uuid: &str, row: Row) -> Option<String> {
        growing_line(self.earlier.iter().find_map(|then| on_device(then, uuid))?, self.of(uuid), row)
    }
}
