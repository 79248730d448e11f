//! What a trace's memory was for, by the stack that allocated each block, and the phases that its annotations name.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;
use vramscope_protocol::{
    peak::{Amounts, Category, Parts, Phase},
    report::NamedPhase,
};

use super::{Move, Trace, Work, replay::NEVER};

/// cuBLAS gets one for each thread, for good.
const WORKSPACE_BYTES: [u64; 2] = [32 << 20, 8_519_680];
const MAX_PHASES: usize = 30;
const MAX_SPANS: usize = 100;

impl Trace {
    /// That of the allocation which is this event.
    pub fn phase_at(&self, event: u32) -> Option<Phase> {
        match self.work_at(event) {
            Work::Forward => Some(Phase::Forward),
            Work::Backward => Some(Phase::Backward),
            Work::Update => Some(Phase::Optimizer),
            _ => None,
        }
    }

    /// `None` where no stack tells of a model.
    pub fn parts_at(&self, event: u32) -> Option<Parts> {
        if !self.has_model {
            return None;
        }
        // What a backward pass leaves behind is gradients, and what an update leaves is state.
        let changes =
            (1..).zip(&self.steps).filter(|(at, step)| step.kind == Move::Alloc && self.work_at(*at) != Work::Unknown);
        let mut starts: Vec<(u32, Work)> = Vec::new();
        for (at, work) in changes.map(|(at, _)| (at, self.work_at(at))) {
            starts.extend(starts.last().is_none_or(|last| last.1 != work).then_some((at, work)));
        }
        let next_start =
            |born: u32| starts.get(starts.partition_point(|(at, _)| *at <= born)).map_or(NEVER, |next| next.0);
        let mut amounts = Amounts::default();
        for block in self.occupying(event).filter(|block| event < block.freed) {
            let category = match self.work_at(block.born) {
                Work::Forward | Work::Backward
                    if block.freed == NEVER && WORKSPACE_BYTES.contains(&block.size_bytes) =>
                {
                    Category::Other
                }
                Work::Weights => Category::Parameters,
                Work::Forward => Category::Activations,
                Work::Backward if block.freed >= next_start(block.born) => Category::Gradients,
                Work::Update if block.freed >= next_start(block.born) => Category::Optimizer,
                Work::Backward | Work::Update => Category::Temporary,
                Work::Unknown | Work::NoStack => Category::Other,
            };
            amounts[category as usize] = amounts[category as usize].saturating_add(block.size_bytes);
        }
        Some(amounts.into())
    }

    /// The highest peak comes first.
    pub fn phases(&self) -> Vec<NamedPhase> {
        let end = self.figures(self.event_count()).time;
        let seconds = |time: u64| Some((time as f64 / 1e6 - self.start_time?).min(end));
        let (mut open, mut spans) = (FxHashMap::<&str, Vec<f64>>::default(), FxHashMap::<&str, Vec<_>>::default());
        for (one, time) in self.annotations.iter().filter_map(|one| Some((one, seconds(one.time)?))) {
            let starts = open.entry(&one.name).or_default();
            match one.is_start {
                true => starts.push(time),
                // The trace is a ring, so it may begin after its annotations do.
                false => spans.entry(unnumbered(&one.name)).or_default().extend(
                    starts.pop().filter(|start| *start <= time && time >= 0.0).map(|start| (start.max(0.0), time)),
                ),
            }
        }
        let mut spans: Vec<_> = spans.into_iter().filter(|(_, spans)| !spans.is_empty()).collect();
        spans.sort_by(|a, b| length(&b.1).total_cmp(&length(&a.1)).then(a.0.cmp(b.0)));
        let mut phases: Vec<_> =
            spans.into_iter().take(MAX_PHASES).map(|(name, spans)| self.phase(name, spans)).collect();
        phases.sort_by_key(|phase| Reverse(phase.peak_bytes));
        phases
    }

    fn phase(&self, name: &str, mut spans: Vec<(f64, f64)>) -> NamedPhase {
        spans.sort_by(|a, b| a.0.total_cmp(&b.0));
        // No event is looked at twice, however the spans nest.
        let (mut most, mut reached) = (0, 0);
        for (start, end) in &spans {
            let events = self.event_at(*start).max(reached)..=self.event_at(*end);
            reached = reached.max(*events.end());
            most = events.map(|event| self.replay.levels[event as usize].in_use).fold(most, i64::max);
        }
        NamedPhase {
            name: name.into(),
            count: spans.len(),
            peak_bytes: most as u64,
            spans: spans.split_off(spans.len().saturating_sub(MAX_SPANS)),
        }
    }
}

fn length(spans: &[(f64, f64)]) -> f64 {
    spans.iter().map(|(start, end)| end - start).sum()
}

/// The profiler names its steps `ProfilerStep#3`.
fn unnumbered(name: &str) -> &str {
    name.rsplit_once('#').filter(|(_, number)| number.parse::<u64>().is_ok()).map_or(name, |(name, _)| name)
}
