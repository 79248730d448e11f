//! One device of a snapshot, after its replay: the timeline, and the map and the lines at any event.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use vramscope_protocol::{
    Time,
    lines::{Line, NoLine},
    map::{BlockState, Segment},
    report::Moment,
    text::size,
    timeline::Point,
};

use super::{
    Annotation, DeviceSnapshot, Move, Snapshot, TraceEntry, Work,
    replay::{Allocation, Level, Replay, replay},
    runs::Run,
};
use crate::ledger::{
    lines::{by_line, tally},
    segments::AllocatorRules,
};

pub struct Trace {
    pub device: u32,
    /// Seconds since the epoch. Without it, each event counts as a second.
    pub start_time: Option<Time>,
    /// Their times are microseconds since the first.
    pub(super) steps: Vec<TraceEntry>,
    pub(super) replay: Replay,
    pub(super) lines: Arc<[String]>,
    pub(super) annotations: Vec<Annotation>,
    /// Whether any stack is in a forward pass.
    pub(super) has_model: bool,
    /// The file's own segments, if it has any list of them.
    last: Option<Vec<Segment>>,
}

fn level_of(segments: &[Segment]) -> Level {
    let sum = |figure: fn(&Segment) -> u64| segments.iter().map(figure).sum::<u64>() as i64;
    Level {
        in_use: sum(Segment::live_bytes),
        cached: sum(|one| one.returnable_bytes(|_| false)),
        reserved: sum(|one| one.size_bytes),
    }
}

impl Trace {
    pub fn all(mut snapshot: Snapshot) -> Vec<Self> {
        let lines: Arc<[String]> = std::mem::take(&mut snapshot.lines).into();
        let parts = std::mem::take(&mut snapshot.devices);
        let places: FxHashMap<&str, u32> = lines.iter().map(String::as_str).zip(0..).collect();
        let trace = |mut part: DeviceSnapshot| {
            let mut replay = replay(&part, &snapshot, |line| places.get(line).copied());
            let last = (!part.lacks_segments).then_some(part.segments);
            if let Some(segments) = &last {
                replay.levels[part.steps.len()] = level_of(segments);
            }
            let first = part.steps.iter().map(|step| step.time).find(|time| *time > 0);
            let mut latest = 0;
            for (at, step) in (1..).zip(&mut part.steps) {
                latest = first.map_or(at * 1_000_000, |first| step.time.saturating_sub(first).max(latest));
                step.time = latest;
            }
            let (start_time, lines) = (first.map(|first| first as f64 / 1e6), lines.clone());
            let has_model = part.steps.iter().any(|step| step.work == Work::Forward);
            Self {
                device: part.device,
                start_time,
                steps: part.steps,
                replay,
                lines,
                annotations: part.annotations,
                has_model,
                last,
            }
        };
        parts.into_iter().map(trace).collect()
    }

    pub fn event_count(&self) -> u32 {
        self.steps.len() as u32
    }

    pub fn allocation_count(&self) -> usize {
        self.replay.allocations.len()
    }

    pub(super) fn step(&self, event: u32) -> Option<&TraceEntry> {
        self.steps.get(event.checked_sub(1)? as usize)
    }

    pub(super) fn line(&self, place: Option<u32>) -> Option<&str> {
        self.lines.get(place? as usize).map(String::as_str)
    }

    /// The last event up to that time.
    pub fn event_at(&self, time: Time) -> u32 {
        self.steps.partition_point(|step| step.time as f64 / 1e6 <= time) as u32
    }

    /// A trace that leaves segments' events out may use more than it is known to have reserved.
    pub fn figures(&self, event: u32) -> Point {
        let Level { in_use, cached, reserved } = self.replay.levels[event as usize];
        let (in_use, reserved) = (in_use.max(0), reserved.max(in_use).max(0));
        let cached = cached.clamp(0, reserved - in_use);
        Point {
            in_use_bytes: Some(in_use as u64),
            cached_bytes: Some(cached as u64),
            stranded_bytes: Some((reserved - in_use - cached) as u64),
            ..Point::total(self.step(event).map_or(0.0, |step| step.time as f64 / 1e6), Some(reserved as u64))
        }
    }

    /// The first event at which most was in use.
    pub fn peak(&self) -> u32 {
        (0..=self.event_count()).rev().max_by_key(|event| self.replay.levels[*event as usize].in_use).unwrap_or(0)
    }

    /// For each of so many columns, the points at which least and most was in use, and the last.
    pub fn timeline(&self, since: Time, until: Time, columns: u32) -> Vec<Point> {
        let in_use = |event: &u32| self.replay.levels[*event as usize].in_use;
        let mut events = vec![if since > 0.0 { self.event_at(since) } else { 0 }];
        for column in 1..=columns {
            let last = events[events.len() - 1];
            let edge = since + (until - since) * f64::from(column) / f64::from(columns);
            let within = last + 1..=self.event_at(if column == columns { until } else { edge });
            let mut picked = [within.clone().min_by_key(in_use), within.clone().max_by_key(in_use), within.last()];
            picked.sort_unstable();
            events.extend(picked.into_iter().flatten());
        }
        events.dedup();
        events.into_iter().map(|event| self.figures(event)).collect()
    }

    pub(super) fn work_at(&self, event: u32) -> Work {
        match self.step(event).map_or(Work::Unknown, |step| step.work) {
            Work::NoStack if self.has_model => Work::Backward,
            work => work,
        }
    }

    /// Divides the row of what has no line, as far as the trace tells.
    fn explain_lineless(&self, event: u32, lines: &mut Vec<Line>) {
        let Some(at) = lines.iter().position(|line| line.line.is_none()).filter(|_| self.event_count() > 0) else {
            return;
        };
        for source in [NoLine::BeforeTrace, NoLine::BackwardPass] {
            let is_its =
                |born| if source == NoLine::BeforeTrace { born == 0 } else { self.work_at(born) == Work::Backward };
            let own = self.occupying(event).filter(|one| event < one.freed && one.line.is_none() && is_its(one.born));
            let (bytes, count) =
                own.fold((0_u64, 0), |(bytes, count), one| (bytes.saturating_add(one.size_bytes), count + 1));
            let rest = &mut lines[at];
            let (size_bytes, block_count) = (bytes.min(rest.size_bytes), count.min(rest.block_count));
            (rest.size_bytes, rest.block_count) = (rest.size_bytes - size_bytes, rest.block_count - block_count);
            lines.push(Line { line: None, size_bytes, block_count, source: Some(source) });
        }
        lines.retain(|line| line.size_bytes > 0);
        lines.sort_by_key(|line| std::cmp::Reverse(line.size_bytes));
    }

    pub(super) fn occupying(&self, event: u32) -> impl Iterator<Item = &Allocation> {
        self.replay.allocations.iter().take_while(move |one| one.born <= event).filter(move |one| event < one.released)
    }

    /// It is empty where no block has a line.
    pub fn lines_at(&self, event: u32) -> Vec<Line> {
        let live = self.occupying(event).filter(|one| event < one.freed);
        let mut lines = match by_line(self.last.iter().flatten()) {
            lines if event == self.event_count() && !lines.is_empty() => lines,
            _ => tally(live.map(|one| (self.line(one.line), one.size_bytes))),
        };
        self.explain_lineless(event, &mut lines);
        if lines.iter().any(|line| line.line.is_some()) { lines } else { Vec::new() }
    }

    pub fn segments_at(&self, event: u32) -> Vec<Segment> {
        if let Some(last) = self.last.as_ref().filter(|_| event == self.event_count()) {
            return last.clone();
        }
        let mut runs = self.replay.first_runs.clone();
        for (_, run, is_new) in self.replay.changes.iter().take_while(|change| change.0 <= event) {
            if *is_new { runs.add(*run) } else { runs.remove(run.start, run.end) }
        }
        let mut blocks: Vec<_> = self.occupying(event).collect();
        blocks.sort_unstable_by_key(|block| block.address);
        let segment = |run: &Run| {
            let mut segment = Segment { size_bytes: run.end - run.start, ..run.pool.segment(run.start) };
            let mut at = run.start;
            let own = blocks[blocks.partition_point(|block| block.address < run.start)..].iter();
            for block in own.take_while(|block| block.address < run.end) {
                let start = block.address.max(at);
                let end = (block.address + block.size_bytes).clamp(at, run.end);
                let state = if event < block.freed { BlockState::InUse } else { BlockState::Pending };
                for (bytes, state, line) in [(start - at, BlockState::Free, None), (end - start, state, block.line)] {
                    if bytes > 0 {
                        segment.push(bytes, state, self.line(line));
                    }
                }
                at = end;
            }
            if at < run.end {
                segment.push(run.end - at, BlockState::Free, None);
            }
            segment
        };
        runs.iter().map(segment).collect()
    }

    pub fn moment(&self, event: u32) -> Moment {
        let event = event.min(self.event_count());
        let what = self.step(event).map_or("The start".into(), |step| {
            let verb = match step.kind {
                Move::Alloc => "allocated",
                Move::Free => "freed",
                Move::Release => "ready for reuse",
                Move::Reserve | Move::Map => "taken from the driver",
                Move::Return | Move::Unmap => "returned to the driver",
                Move::Oom => "refused",
            };
            format!(
                "{} {verb}{}",
                size(step.size_bytes),
                self.line(step.line).map_or(String::new(), |line| format!(" at `{line}`"))
            )
        });
        Moment {
            event,
            what,
            figures: self.figures(event),
            parts: self.parts_at(event),
            lines: self.lines_at(event),
            segments: self.segments_at(event),
        }
    }
}
