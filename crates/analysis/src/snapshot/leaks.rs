//! A trace's leaks.
//!
//! A trace may last a second, so time tells little. A line leaks if the same work, in round after round of the program's
//! loop, has left blocks that are all still there, and the floor has risen with them. One line may start all of the
//! training, so "the same work" is the whole stack: weights, an optimizer's state and a step under way are no series.

use std::{cmp::Reverse, collections::BTreeMap};

use rustc_hash::FxHashMap;
use vramscope_protocol::{
    MIB,
    finding::{Finding, FindingKind},
    ledger::Row,
    text::size,
};

use super::{TraceEntry, replay::Allocation, trace::Trace};
use crate::findings::{
    leak::LEAK_ADVICE,
    trend::{WINDOW, steady_rise},
};

const LEAST_LEAK: u64 = 4 * MIB;
const LEAST_ROUNDS: usize = 3;
/// The share of the trace from a leak's first round to its last: where a model is called in between, and where the
/// loop may be one that only builds or loads something.
const LEAST_SPREAD: (f64, f64) = (0.1, 0.3);
/// Over this long, a floor that rises steadily is a leak whatever the lines say, as it is in a live process.
const LONG_SECONDS: f64 = 20.0;
/// A floor of fewer events says nothing.
const LEAST_EVENTS: u32 = 10 * WINDOW as u32;
/// Judging a line takes a pass over the trace, so only those that have left most are judged.
const MAX_LINES: usize = 64;

pub struct Leak {
    pub size_bytes: u64,
    pub finding: Finding,
}

#[derive(Clone, Copy)]
struct Round {
    /// The event at which it began.
    start: u32,
    /// What is left of it.
    size_bytes: u64,
}

/// A block that is still there, with its round's number.
type Left<'a> = (&'a Allocation, &'a TraceEntry, u32);

fn bytes_of<'a>(blocks: impl IntoIterator<Item = &'a Left<'a>>) -> u64 {
    blocks.into_iter().fold(0, |sum, (block, ..)| block.size_bytes.saturating_add(sum))
}

fn total(rounds: &[Round]) -> u64 {
    rounds.iter().fold(0, |sum, round| round.size_bytes.saturating_add(sum))
}

/// The rounds that count, of the sites that recur, and those sites.
fn series(blocks: &[Left]) -> (Vec<Round>, Vec<u16>) {
    let mut sites = FxHashMap::<u16, (usize, Option<u32>)>::default();
    for (_, step, round) in blocks {
        let (count, last) = sites.entry(step.site).or_default();
        *count += usize::from(last.replace(*round) != Some(*round));
    }
    sites.retain(|_, (count, _)| *count >= LEAST_ROUNDS);
    let recurring: Vec<_> = blocks.iter().filter(|(_, step, _)| sites.contains_key(&step.site)).collect();
    let round = |blocks: &[&Left]| Round { start: blocks[0].0.born, size_bytes: bytes_of(blocks.iter().copied()) };
    let mut rounds: Vec<_> = recurring.chunk_by(|one, next| one.2 == next.2).map(round).collect();
    // A scalar that is kept between two real rounds is none.
    let least = total(&rounds) / rounds.len().max(1) as u64 / 10;
    rounds.retain(|round| round.size_bytes >= least);
    if let [.., before, last] = &mut rounds[..] {
        // The last round may be under way, and hold what it would have freed.
        last.size_bytes = last.size_bytes.min(before.size_bytes);
    }
    let mut sites: Vec<_> = sites.into_keys().collect();
    sites.sort_unstable();
    (rounds, sites)
}

impl Trace {
    fn floor(&self, from: u32, to: u32) -> i64 {
        self.replay.levels[from as usize..=to as usize].iter().map(|level| level.in_use).min().unwrap_or(0)
    }

    /// The blocks that were allocated within the trace, up to that event.
    fn born_by(&self, event: u32) -> impl Iterator<Item = (&Allocation, &TraceEntry)> {
        let blocks = self.replay.allocations.iter().take_while(move |block| block.born <= event);
        blocks.filter_map(|block| Some((block, self.step(block.born)?)))
    }

    /// By line. A round ends with any allocation that is not nested, so that the layers of a forward pass are one round.
    fn left_at(&self, end: u32) -> BTreeMap<u32, Vec<Left<'_>>> {
        let (mut by_line, mut round) = (BTreeMap::<u32, Vec<Left>>::new(), 0);
        for (block, step) in self.born_by(end) {
            round += u32::from(!step.is_nested);
            if let Some(line) = block.line.filter(|_| block.freed > end) {
                by_line.entry(line).or_default().push((block, step, round));
            }
        }
        by_line
    }

    /// The most that these sites held at once before that event, of what they have freed by it.
    fn earlier_peak(&self, line: u32, sites: &[u16], event: u32) -> i64 {
        let is_theirs = |(block, step): &(&Allocation, &TraceEntry)| {
            block.line == Some(line) && block.freed < event && sites.binary_search(&step.site).is_ok()
        };
        let moves = |(block, _): (&Allocation, _)| {
            [(block.born, block.size_bytes as i64), (block.freed, -(block.size_bytes as i64))]
        };
        let mut moves: Vec<_> = self.born_by(event).filter(is_theirs).flat_map(moves).collect();
        moves.sort_unstable();
        let rise = |(level, most): (i64, i64), (_, bytes): &(u32, i64)| (level.saturating_add(*bytes), most.max(level));
        moves.iter().fold((0, 0), rise).1
    }

    fn leak_of(&self, line: u32, blocks: &[Left], end: u32) -> Option<Leak> {
        let (rounds, sites) = series(blocks);
        let [first, second, .., last] = rounds[..] else { return None };
        let (count, bytes, spread) = (rounds.len(), total(&rounds), last.start - first.start);
        let is_even = rounds.iter().all(|round| round.size_bytes <= bytes / 2)
            && rounds.windows(2).all(|pair| pair[1].start - pair[0].start <= spread / 4 * 3);
        let goes_on = end - last.start <= (end / 4).max(spread / (count as u32 - 1) * 2);
        let share = f64::from(spread) / f64::from(end);
        let calls_a_model = || self.steps[first.start as usize..last.start as usize].iter().any(|step| step.is_nested);
        let rise = || self.floor(last.start - 1, end).saturating_sub(self.floor(first.start - 1, second.start));
        let is_leak = bytes >= LEAST_LEAK
            && is_even
            && goes_on
            && (share >= LEAST_SPREAD.1 || share >= LEAST_SPREAD.0 && calls_a_model())
            && rise() >= (bytes / 3) as i64
            && self.earlier_peak(line, &sites, first.start) < (bytes / 2) as i64;
        let how = format!("in {count} rounds, about {} each", size(bytes / count as u64));
        is_leak.then(|| self.leak(Some(line), bytes, (first.start, last.start), how))
    }

    fn leak(&self, line: Option<u32>, size_bytes: u64, (from, to): (u32, u32), how: String) -> Leak {
        let seconds =
            self.start_time.map(|_| self.figures(to).time - self.figures(from).time).filter(|seconds| *seconds > 0.0);
        let finding = Finding {
            kind: FindingKind::Leak,
            summary: format!("Memory in use grew by {} {how}, and did not come down.", size(size_bytes)),
            advice: LEAK_ADVICE.into(),
            line: self.line(line).map(Into::into),
            growth_per_minute_bytes: seconds.map(|seconds| (60.0 * size_bytes as f64 / seconds) as u64),
            row: Some(Row::InUse),
            ..self.finding_at(to)
        };
        Leak { size_bytes, finding }
    }

    /// Where no line leaves a series, the floor alone may tell: with no stacks, over a long time, or where the loop
    /// replaces a tensor by a larger one, as `torch.cat` does.
    fn rising_floor(&self, by_line: &BTreeMap<u32, Vec<Left>>, end: u32) -> Option<Leak> {
        let edge = |at: usize| (u64::from(end) * at as u64 / WINDOW as u64) as u32;
        let floors: [i64; WINDOW] = std::array::from_fn(|at| self.floor(edge(at), edge(at + 1)));
        steady_rise(&floors.map(|floor| floor as f64), 8.0 * LEAST_LEAK as f64)?;
        let grown = floors[WINDOW - 1].saturating_sub(floors[0]) as u64;
        let is_replaced = |(block, step, _): &&Left| {
            let is_forerunner =
                |(other, its): &(&Allocation, &TraceEntry)| (other.line, its.site) == (block.line, step.site);
            !step.is_nested && self.born_by(end / 3).filter(is_forerunner).count() >= LEAST_ROUNDS
        };
        let largest = by_line.values().flatten().max_by_key(|(block, ..)| block.size_bytes);
        let replaced = largest.filter(|(block, ..)| block.size_bytes >= grown / 2).filter(is_replaced);
        let fullest = || by_line.iter().max_by_key(|(_, blocks)| bytes_of(*blocks)).map(|(line, _)| *line);
        let line = replaced.and_then(|(block, ..)| block.line).or_else(fullest);
        let tells = end >= LEAST_EVENTS && (by_line.is_empty() || self.is_long(end) || replaced.is_some());
        tells.then(|| self.leak(line, grown, (0, end), "steadily".into()))
    }

    fn is_long(&self, end: u32) -> bool {
        self.start_time.is_some() && self.figures(end).time >= LONG_SECONDS
    }

    /// Whether a leak could have shown in it: some work recurs, or there is enough for the floor to tell.
    pub fn can_tell_leaks(&self) -> bool {
        let (end, mut round) = (self.event_count(), 0);
        let mut rounds = FxHashMap::<_, (usize, Option<u32>)>::default();
        for (block, step) in self.born_by(end) {
            round += u32::from(!step.is_nested);
            let Some(line) = block.line else { continue };
            let (count, last) = rounds.entry((line, step.site)).or_default();
            *count += usize::from(last.replace(round) != Some(round));
            if *count >= LEAST_ROUNDS {
                return true;
            }
        }
        end >= LEAST_EVENTS && (rounds.is_empty() || self.is_long(end))
    }

    /// As they stood at that event, largest first.
    pub(super) fn leaks(&self, end: u32) -> Vec<Leak> {
        let by_line = self.left_at(end);
        let mut lines: Vec<_> = by_line.iter().collect();
        lines.sort_by_cached_key(|(_, blocks)| Reverse(bytes_of(*blocks)));
        let mut leaks: Vec<_> =
            lines.iter().take(MAX_LINES).filter_map(|(line, blocks)| self.leak_of(**line, blocks, end)).collect();
        if leaks.is_empty() {
            leaks.extend(self.rising_floor(&by_line, end));
        }
        leaks.sort_by_key(|leak| Reverse(leak.size_bytes));
        let least = leaks.first().map_or(0, |leak| leak.size_bytes / 20);
        leaks.retain(|leak| leak.size_bytes >= least);
        leaks
    }
}
