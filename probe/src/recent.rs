//! What led up to now, as far as watchers have asked: recent ledgers, and each line's memory a while ago.

use std::collections::{BTreeMap, VecDeque};

use vramscope_analysis::ledger::lines;
use vramscope_protocol::{
    Time,
    ledger::{Ledger, Reading},
    lines::Line,
};

use crate::reader::{Reader, SAMPLE_SECONDS};

/// Five minutes, for the timeline in an error's evidence.
const MAX_LEDGERS: usize = 300;
/// Lines' floors are compared from one such period to the next.
const BASELINE_SECONDS: f64 = 5.0;

#[derive(Default)]
struct Growth {
    older: Vec<Line>,
    newer: (Time, Vec<Line>),
    line: Option<String>,
}

#[derive(Default)]
pub struct RecentHistory {
    pub ledgers: VecDeque<(Time, Vec<Ledger>)>,
    /// By device UUID.
    growth: BTreeMap<String, Growth>,
}

impl RecentHistory {
    /// Takes the readings in, and names the growing line in each.
    pub fn follow(&mut self, reader: &Reader, readings: &mut [Reading]) {
        let now = vramscope_system::now();
        if self.ledgers.back().is_none_or(|(last, _)| (now - last).abs() >= SAMPLE_SECONDS) {
            if self.ledgers.len() == MAX_LEDGERS {
                self.ledgers.pop_front();
            }
            self.ledgers
                .push_back((now, readings.iter().map(|reading| reader.ledger(reading.ordinal, reading)).collect()));
            for reading in &*readings {
                self.growth.entry(reading.uuid.clone()).or_default().measure(now, reader.lines(reading.ordinal));
            }
        }
        for reading in readings {
            reading.growing_line = self.growth.get(&reading.uuid).and_then(|growth| growth.line.clone());
        }
    }
}

impl Growth {
    /// Each line is taken at its floor, or one whose tensors come and go would be blamed for being caught at its height.
    fn measure(&mut self, now: Time, lines: Vec<Line>) {
        let bytes_now =
            |name: &Option<String>| lines.iter().find(|line| line.line == *name).map_or(0, |line| line.size_bytes);
        for floor in &mut self.newer.1 {
            floor.size_bytes = floor.size_bytes.min(bytes_now(&floor.line));
        }
        let grown =
            lines::growth(&self.older, &self.newer.1).into_iter().find(|(line, bytes)| line.is_some() && *bytes > 0);
        if lines.is_empty() {
            *self = Self::default();
        } else if (now - self.newer.0).abs() >= BASELINE_SECONDS {
            // A slow leak does not grow in every period, so the last line that did is kept.
            self.line = grown.and_then(|(line, _)| line).or(self.line.take());
            self.older = std::mem::replace(&mut self.newer, (now, lines)).1;
        }
    }
}
