//! Sets the ranks of a job side by side: which failed first, and which is unlike its fellows.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::LazyLock,
};

use regex_lite::Regex;
use vramscope_protocol::{
    MIB,
    event::EventKind,
    finding::{Cause, Finding, FindingKind},
    lines::Line,
    process_id::ProcessId,
    ranks::{Difference, JobReport, RankReport},
    record::Record,
    report::Report,
};

use crate::{findings::trend::LEAST_SECONDS, ledger::lines::by_line, stream::host_state::HostState};

/// A peak differs if it is off the median by so much, and by one part in so many.
const LEAST_DIFFERENCE: (u64, u64) = (16 * MIB, 20);

/// All that is kept of a file.
#[derive(Clone, Default)]
pub struct Rank {
    pub report: RankReport,
    /// Bytes by line or by holder.
    items: BTreeMap<String, u64>,
    job_size: Option<u32>,
}

fn items_of(lines: &[Line]) -> BTreeMap<String, u64> {
    lines.iter().map(|line| (line.label().into(), line.size_bytes)).collect()
}

pub fn has_run_out(rank: &RankReport) -> bool {
    rank.failure.as_ref().is_some_and(|failure| failure.cause.is_none_or(Cause::is_gpu_memory))
}

impl Rank {
    /// A rank works on one GPU, and may have a stray context on another.
    pub fn of_snapshot(report: Report) -> Self {
        let fullest = report.devices.iter().max_by_key(|device| device.peak_bytes);
        let last = |kind| report.findings.iter().rfind(|finding| finding.kind == kind).cloned();
        let failure = last(FindingKind::Oom);
        let own = RankReport {
            peak_bytes: fullest.map(|device| device.peak_bytes),
            in_use_bytes: fullest.and_then(|device| device.in_use_bytes),
            failure_time: failure.as_ref().and_then(|failure| failure.time),
            failure,
            leak: last(FindingKind::Leak),
            can_tell_leaks: fullest.is_some_and(|device| device.can_tell_leaks),
            ..RankReport::default()
        };
        Self { items: fullest.map(|device| items_of(&device.peak_lines)).unwrap_or_default(), ..own.into() }
    }

    pub fn of_log(failure: Finding) -> Self {
        Self::from(RankReport { failure_time: failure.time, failure: Some(failure), ..RankReport::default() })
    }

    /// One for each process that held GPU memory. Evidence has neighbours too, which are left out.
    pub fn of_recording(records: Vec<Record>) -> Vec<Self> {
        let (mut state, mut ranks, mut first_seen) =
            (HostState::default(), BTreeMap::<ProcessId, Self>::new(), BTreeMap::new());
        let mut probed = BTreeSet::new();
        for record in records {
            match &record {
                Record::Event(event) => {
                    if let EventKind::Finding { finding } = &event.what {
                        let own = &mut ranks.entry(event.process).or_default().report;
                        match finding.kind {
                            FindingKind::Oom => {
                                (own.failure, own.failure_time) = (Some((**finding).clone()), Some(event.time))
                            }
                            _ => own.leak = Some((**finding).clone()),
                        }
                    }
                }
                Record::Map { process, map } => {
                    let lines = by_line(map.devices.iter().flat_map(|part| &part.segments));
                    lines.first().inspect(|_| ranks.entry(*process).or_default().items = items_of(&lines));
                }
                Record::Holders { process, holders } => {
                    let own = &mut ranks.entry(*process).or_default().items;
                    if own.is_empty() {
                        own.extend(holders.holders.iter().map(|holder| (holder.path.clone(), holder.retained_bytes)));
                    }
                }
                _ => {}
            }
            state.apply(record);
            for process in state.processes.values().filter(|process| !process.memory.is_empty()) {
                let Self { report: own, job_size, .. } = ranks.entry(process.id).or_default();
                *job_size = process.job.as_ref().and_then(|job| job.size);
                let in_use = process
                    .memory
                    .iter()
                    .filter_map(|ledger| Some(ledger.in_use_bytes? + ledger.unclaimed_bytes.unwrap_or(0)))
                    .max();
                // A total has the context and the cache in it, so it counts only if no probe ever tells more.
                if in_use.is_some() && probed.insert(process.id) {
                    own.peak_bytes = None;
                }
                let live = if probed.contains(&process.id) {
                    in_use
                } else {
                    process.memory.iter().filter_map(|ledger| ledger.total_bytes).max()
                };
                (own.rank, own.pid) = (process.rank, Some(process.pid));
                (own.peak_bytes, own.in_use_bytes) = (own.peak_bytes.max(live), live.or(own.in_use_bytes));
                own.can_tell_leaks = state.time - *first_seen.entry(process.id).or_insert(state.time) >= LEAST_SECONDS;
            }
        }
        ranks.retain(|id, rank| rank.report.pid.is_some() && state.hello.focus.is_none_or(|focus| focus == *id));
        ranks.values_mut().for_each(|rank| rank.report.host = Some(state.hello.host.clone()));
        ranks.into_values().collect()
    }

    fn absorb(&mut self, Self { report: other, items, job_size }: Self) {
        self.job_size = self.job_size.or(job_size);
        let own = &mut self.report;
        own.files.extend(other.files);
        if other.failure.is_some() && (own.failure.is_none() || other.failure_time > own.failure_time) {
            (own.failure, own.failure_time) = (other.failure, other.failure_time);
        }
        (own.peak_bytes, own.in_use_bytes) =
            (own.peak_bytes.max(other.peak_bytes), other.in_use_bytes.or(own.in_use_bytes));
        (own.host, own.pid, own.leak) =
            (own.host.take().or(other.host), own.pid.or(other.pid), other.leak.or(own.leak.take()));
        own.can_tell_leaks |= other.can_tell_leaks;
        own.problem = own.problem.take().or(other.problem);
        if !items.is_empty() {
            self.items = items;
        }
    }
}

impl From<RankReport> for Rank {
    fn from(report: RankReport) -> Self {
        Self { report, ..Self::default() }
    }
}

/// For each path, the number after `rank`. If none has that, it is the one number in which the paths differ.
pub fn ranks_in_names(paths: &[String]) -> Vec<Option<u32>> {
    static NAMED: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"(?i)rank[-_=. ]?(\d+)|attempt_\d+/(\d+)/").expect("it is a constant"));
    let named = |path: &String| NAMED.captures_iter(path).last()?.iter().flatten().last()?.as_str().parse().ok();
    if paths.iter().any(|path| named(path).is_some()) {
        return paths.iter().map(named).collect();
    }
    let numbers: Vec<Vec<_>> = paths
        .iter()
        .map(|path| path.split(|c: char| !c.is_ascii_digit()).filter(|part| !part.is_empty()).collect())
        .collect();
    let differs = |at: &usize| numbers.iter().any(|own| own.get(*at) != numbers[0].get(*at));
    let places: Vec<_> = (0..numbers.iter().map(Vec::len).max().unwrap_or(0)).filter(differs).collect();
    let only = |own: &Vec<&str>| {
        own.get(*places.first().filter(|_| places.len() == 1)?)?.parse().ok().filter(|rank| *rank < 100_000)
    };
    numbers.iter().map(only).collect()
}

fn median(values: impl Iterator<Item = u64>) -> Option<u64> {
    let mut values: Vec<_> = values.collect();
    values.sort_unstable();
    values.get(values.len().checked_sub(1)? / 2).copied()
}

fn difference(own: &Rank, all: &[Rank], usual: u64) -> Option<Difference> {
    let peak = own
        .report
        .peak_bytes
        .filter(|peak| peak.abs_diff(usual) >= LEAST_DIFFERENCE.0.max(usual / LEAST_DIFFERENCE.1))?;
    let change_bytes = peak as i64 - usual as i64;
    // A rank that has failed may be the only one whose holders are known. Its largest is then the one to name.
    let fellows = || all.iter().filter(|other| !other.items.is_empty() && !std::ptr::eq(*other, own));
    let names: BTreeSet<_> = own.items.keys().chain(fellows().take(3).flat_map(|other| other.items.keys())).collect();
    let bytes = |rank: &Rank, name| rank.items.get(name).copied().unwrap_or(0);
    let changes = names.into_iter().map(|name| {
        (name, bytes(own, name) as i64 - median(fellows().map(|other| bytes(other, name))).unwrap_or(0) as i64)
    });
    let largest = changes
        .max_by_key(|(_, change)| change * change_bytes.signum())
        .filter(|(_, change)| !own.items.is_empty() && change.signum() == change_bytes.signum());
    let what_change_bytes = largest.map(|(_, change)| change).filter(|_| fellows().next().is_some());
    Some(Difference { change_bytes, what: largest.map(|(name, _)| name.clone()), what_change_bytes })
}

/// Files of one process, or of one rank, make one row.
pub fn job_report(found: Vec<Rank>) -> JobReport {
    let mut all: Vec<Rank> = Vec::new();
    for one in found {
        let is_same = |RankReport { rank, host, pid, .. }: &RankReport| match pid.zip(one.report.pid) {
            Some((pid, other)) => pid == other && *host == one.report.host,
            None => rank.is_some() && *rank == one.report.rank,
        };
        match all.iter_mut().find(|known| is_same(&known.report)) {
            Some(known) => known.absorb(one),
            None => all.push(one),
        }
    }
    all.sort_by_key(|one| one.report.rank.unwrap_or(u32::MAX));
    let usual = median(all.iter().filter_map(|one| one.report.peak_bytes)).unwrap_or(0);
    let ranks: Vec<_> =
        all.iter().map(|one| RankReport { difference: difference(one, &all, usual), ..one.report.clone() }).collect();
    let failed: Vec<_> = (0..ranks.len()).filter(|at| has_run_out(&ranks[*at])).collect();
    let can_tell = failed.len() == 1 || failed.iter().all(|at| ranks[*at].failure_time.is_some());
    let time = |at: &usize| ranks[*at].failure_time.unwrap_or(0.0);
    let numbers: BTreeSet<_> = ranks.iter().filter_map(|rank| rank.rank).collect();
    JobReport {
        whole_size: all.iter().filter_map(|one| one.job_size).max().filter(|size| *size as usize > numbers.len()),
        first_failure: failed.into_iter().filter(|_| can_tell).min_by(|a, b| time(a).total_cmp(&time(b))),
        ranks,
    }
}
