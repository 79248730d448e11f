//! Sets the ranks of a job side by side: which failed first, and which is unlike its fellows.

pub mod folder;
pub mod numbers;

use std::collections::{BTreeMap, BTreeSet};

use vramscope_protocol::{
    MIB, Time,
    event::EventKind,
    finding::{Cause, Finding, FindingKind},
    lines::Line,
    process_id::ProcessId,
    ranks::{Difference, JobReport, PassedOver, RankReport},
    record::Record,
    report::Report,
};

use crate::{
    findings::{oom::live::after_its_end, trend::LEAST_SECONDS},
    ledger::lines::by_line,
    recorded_peak::Peaks,
    stream::host_state::HostState,
};

/// A peak differs if it is off the median by so much, and by one part in so many.
const LEAST_DIFFERENCE: (u64, u64) = (16 * MIB, 20);

/// All that is kept of a file.
#[derive(Clone, Default)]
pub struct Rank {
    pub report: RankReport,
    /// Bytes by line or by holder.
    items: BTreeMap<String, u64>,
    job_size: Option<u32>,
    /// When the file ends, where it says.
    end_time: Option<Time>,
    /// Whether its snapshot has an error, and when that snapshot ends.
    snapshot_merit: Option<(bool, Option<Time>)>,
    /// When a recording of the whole job ends, and whether the rank was still running then.
    followed_until: Option<(Time, bool)>,
}

fn items_of(lines: &[Line]) -> BTreeMap<String, u64> {
    lines.iter().map(|line| (line.label().into(), line.size_bytes)).collect()
}

pub fn has_run_out(rank: &RankReport) -> bool {
    rank.failure.as_ref().is_some_and(|failure| failure.cause.is_none_or(Cause::is_gpu_memory))
}

/// False for a file that may be any rank's, or the whole job's.
pub fn is_rank(report: &RankReport) -> bool {
    report.rank.or(report.pid).is_some()
}

impl Rank {
    /// A rank works on one GPU, and may have a stray context on another.
    pub fn of_snapshot(report: Report, file: &str) -> Self {
        let fullest = report.devices.iter().max_by_key(|device| device.peak_bytes);
        let last = |kind| report.findings.iter().rfind(|finding| finding.kind == kind).cloned();
        let failure = last(FindingKind::Oom);
        let own = RankReport {
            peak_bytes: fullest.map(|device| device.peak_bytes),
            peak_ceiling_bytes: fullest.and_then(|device| device.peak_ceiling_bytes),
            snapshot_file: Some(file.into()),
            in_use_bytes: fullest.and_then(|device| device.in_use_bytes),
            failure_time: failure.as_ref().and_then(|failure| failure.time),
            failure,
            leak: last(FindingKind::Leak),
            can_tell_leaks: fullest.is_some_and(|device| device.can_tell_leaks),
            ..RankReport::default()
        };
        let end_time = fullest.and_then(|device| Some(device.start_time? + device.seconds));
        let items = fullest.map(|device| items_of(&device.peak_lines)).unwrap_or_default();
        Self { items, end_time, snapshot_merit: Some((own.failure.is_some(), end_time)), ..own.into() }
    }

    pub fn of_log(rank: Option<u32>, failure: Finding) -> Self {
        Self::from(RankReport { rank, failure_time: failure.time, failure: Some(failure), ..RankReport::default() })
    }

    /// One for each process that held GPU memory. Evidence has neighbours too, which are left out.
    pub fn of_recording(records: Vec<Record>, is_cut_short: bool) -> Vec<Self> {
        let (mut state, mut ranks, mut first_seen) =
            (HostState::default(), BTreeMap::<ProcessId, Self>::new(), BTreeMap::new());
        let (mut probed, mut peaks) = (BTreeSet::new(), Peaks::default());
        for record in records {
            match &record {
                Record::Event(event) => {
                    if let EventKind::Finding { finding } = &event.what {
                        let own = &mut ranks.entry(event.process).or_default().report;
                        match finding.kind {
                            FindingKind::Oom => {
                                (own.failure, own.failure_time) =
                                    (Some((**finding).clone()), finding.time.or(Some(event.time)))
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
            peaks.apply(&mut state, record);
            for process in state.processes.values().filter(|process| !process.memory.is_empty()) {
                let Self { report: own, job_size, .. } = ranks.entry(process.id).or_default();
                *job_size = process.job.as_ref().and_then(|job| job.size).or(*job_size);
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
                (own.rank, own.pid) = (process.rank.or(own.rank), Some(process.pid));
                (own.peak_bytes, own.in_use_bytes) = (own.peak_bytes.max(live), live.or(own.in_use_bytes));
                own.can_tell_leaks = state.time - *first_seen.entry(process.id).or_insert(state.time) >= LEAST_SECONDS;
            }
        }
        ranks.retain(|id, rank| rank.report.pid.is_some() && state.hello.focus.is_none_or(|focus| focus == *id));
        for (id, rank) in &mut ranks {
            let (own, bounds) = (&mut rank.report, peaks.bounds(&state, |process, _| process == *id));
            own.host = Some(state.hello.host.clone());
            own.peak_bytes = bounds.iter().map(|(least, _)| Some(*least)).fold(own.peak_bytes, Option::max);
            own.peak_ceiling_bytes = bounds.iter().try_fold(0, |highest: u64, (_, most)| Some(highest.max((*most)?)));
            own.is_cut_short = is_cut_short;
            rank.end_time = Some(state.time);
            rank.followed_until = state.hello.follows_job.then(|| (state.time, state.processes.contains_key(id)));
        }
        ranks.into_values().collect()
    }

    /// Where no time says otherwise, `later` is the later file.
    fn absorb(&mut self, later: Self) {
        let (own, other) = (&mut self.report, later.report);
        let is_later = self.end_time.zip(later.end_time).is_none_or(|(own, other)| other >= own);
        // A rank that ran out may also have logged a timeout.
        if other.failure.is_some()
            && (own.failure.is_none()
                || (has_run_out(&other), other.failure_time) > (has_run_out(own), own.failure_time))
        {
            (own.failure, own.failure_time) = (other.failure, other.failure_time);
        }
        if later.snapshot_merit >= self.snapshot_merit {
            (self.snapshot_merit, own.snapshot_file) = (later.snapshot_merit, other.snapshot_file);
        }
        if !later.items.is_empty() && (self.items.is_empty() || other.peak_bytes >= own.peak_bytes) {
            self.items = later.items;
        }
        own.peak_ceiling_bytes = match (own.peak_bytes, other.peak_bytes) {
            (Some(_), Some(_)) => own.peak_ceiling_bytes.zip(other.peak_ceiling_bytes).map(|(a, b)| a.max(b)),
            _ => own.peak_ceiling_bytes.or(other.peak_ceiling_bytes),
        };
        own.peak_bytes = own.peak_bytes.max(other.peak_bytes);
        own.in_use_bytes = other.in_use_bytes.filter(|_| is_later).or(own.in_use_bytes);
        own.files.extend(other.files);
        (own.rank, own.host, own.pid) =
            (own.rank.or(other.rank), own.host.take().or(other.host), own.pid.or(other.pid));
        (own.leak, own.problem) = (other.leak.or(own.leak.take()), own.problem.take().or(other.problem));
        own.can_tell_leaks |= other.can_tell_leaks;
        own.is_cut_short |= other.is_cut_short;
        self.job_size = self.job_size.or(later.job_size);
        self.end_time = later.end_time.filter(|_| is_later).or(self.end_time);
        if later.followed_until > self.followed_until {
            self.followed_until = later.followed_until;
        }
    }

    /// A log that names no rank, as a launcher's is.
    fn is_shared_log(&self) -> bool {
        !is_rank(&self.report) && self.report.peak_bytes.is_none() && self.report.failure.is_some()
    }

    fn finish(&self, difference: Option<Difference>) -> RankReport {
        let is_cut_short = self.report.is_cut_short || self.followed_until.is_some_and(|(_, is_running)| is_running);
        let peak_ceiling_bytes = self.report.peak_ceiling_bytes.filter(|_| !is_cut_short);
        let mut files = self.report.files.clone();
        files.sort_by_key(|file| Some(file) != self.report.snapshot_file.as_ref());
        let failure = self.report.failure.clone().map(after_its_end);
        RankReport { files, failure, difference, is_cut_short, peak_ceiling_bytes, ..self.report.clone() }
    }
}

impl From<RankReport> for Rank {
    fn from(report: RankReport) -> Self {
        Self { report, ..Self::default() }
    }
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

/// Files of one process, or of one rank, make one row. `quiet_ranks` have a log without an error.
pub fn job_report(mut found: Vec<Rank>, mut passed_over: Vec<PassedOver>, quiet_ranks: BTreeSet<u32>) -> JobReport {
    let mut all: Vec<Rank> = Vec::new();
    let has_ranks = found.iter().any(|one| is_rank(&one.report));
    let shared_logs: Vec<_> = found.extract_if(.., |one| has_ranks && one.is_shared_log()).collect();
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
    for log in shared_logs {
        let requested = |one: &Rank| one.report.failure.as_ref().and_then(|failure| failure.requested_bytes);
        let repeats = |one: &Rank| {
            has_run_out(&one.report)
                && requested(one).zip(requested(&log)).is_none_or(|(own, logged)| own.abs_diff(logged) <= own / 100)
        };
        let reason = match has_run_out(&log.report) {
            true if !all.iter().any(repeats) => {
                all.push(log);
                continue;
            }
            true => "names no rank, and repeats an error that is listed.",
            false => "names no rank, and its error is not about GPU memory.",
        };
        passed_over.push(PassedOver { file: log.report.files.concat(), reason: reason.into(), may_matter: false });
    }
    all.sort_by_key(|one| one.report.rank.unwrap_or(u32::MAX));
    let usual = median(all.iter().filter_map(|one| one.report.peak_bytes)).unwrap_or(0);
    let ranks: Vec<_> = all.iter().map(|one| one.finish(difference(one, &all, usual))).collect();
    let failed: Vec<_> = (0..ranks.len()).filter(|at| has_run_out(&ranks[*at])).collect();
    let can_tell = failed.len() == 1 || failed.iter().all(|at| ranks[*at].failure_time.is_some());
    let time = |at: &usize| ranks[*at].failure_time.unwrap_or(0.0);
    let numbers: BTreeSet<_> = ranks.iter().filter_map(|rank| rank.rank).collect();
    // Of logs alone, only those with an error are rows, so a gap between rows shows nothing.
    let has_figures = ranks.iter().any(|rank| rank.peak_bytes.is_some());
    let least_size = numbers.last().max(quiet_ranks.last()).filter(|_| has_figures).map(|last| last.saturating_add(1));
    JobReport {
        whole_size: all
            .iter()
            .filter_map(|one| one.job_size)
            .max()
            .or(least_size)
            .filter(|size| *size as usize > numbers.len()),
        first_failure: failed.into_iter().filter(|_| can_tell).min_by(|a, b| time(a).total_cmp(&time(b))),
        ranks,
        passed_over,
    }
}
