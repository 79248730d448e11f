//! Works out a snapshot's or a recording's report: each device's figures, and the findings.

use std::collections::{BTreeMap, BTreeSet};

use vramscope_protocol::{
    Time,
    event::EventKind,
    finding::{Finding, FindingKind},
    ledger::{Ledger, Row},
    lines::Line,
    process::Process,
    process_id::ProcessId,
    record::Record,
    report::{DeviceReport, LineChange, Report},
    timeline::{Point, Timeline, thin},
};

use crate::{
    findings::trend,
    ledger::lines::{self, by_line},
    recorded_peak::Peaks,
    snapshot::Trace,
    stream::host_state::HostState,
};

/// The width of a report's chart.
const COLUMNS: u32 = 380;

pub const CUT_SHORT: &str =
    "The recording ends early: its recorder was killed, or is still running. Everything before that is shown.";

/// A probe's rows are unknown for a moment now and then. Only past this is its total taken for what is in use.
const BLANK_SECONDS: f64 = 2.0;

/// The processes' ledgers on a device, as one point. Where a process has no rows, its total counts as in use.
fn sum<'a>(time: Time, ledgers: impl Iterator<Item = &'a Ledger> + Clone) -> (Point, u64) {
    let add = |figure: &dyn Fn(&Ledger) -> Option<u64>| ledgers.clone().filter_map(figure).reduce(u64::saturating_add);
    let [in_use_bytes, cached_bytes, stranded_bytes, unclaimed_bytes, context_bytes] =
        Row::ALL.map(|row| add(&|l| l.row(row)));
    let total_bytes = add(&|ledger| Some(ledger.known_bytes())).or(Some(0));
    let point = Point {
        in_use_bytes,
        cached_bytes,
        stranded_bytes,
        unclaimed_bytes,
        context_bytes,
        ..Point::total(time, total_bytes)
    };
    let live =
        |l: &Ledger| l.in_use_bytes.map(|bytes| bytes.saturating_add(l.unclaimed_bytes.unwrap_or(0))).or(l.total_bytes);
    (point, add(&live).unwrap_or(0))
}

/// One device, as a recording goes on.
#[derive(Default)]
struct DeviceHistory {
    timeline: Timeline,
    peak_bytes: u64,
    /// When every probe last told its rows.
    last_whole: Option<Time>,
    /// One that has lost its probe is ending, and its total has its context and its cache in it.
    probed: BTreeSet<ProcessId>,
    /// When each process was first seen to have a figure there, and the longest that one has been seen for.
    first_seen: BTreeMap<ProcessId, Time>,
    longest_seconds: Option<f64>,
}

impl DeviceHistory {
    fn advance(&mut self, host_state: &HostState, device: u32) {
        let ledgers =
            host_state.processes.values().flat_map(|process| process.memory.iter().map(move |l| (process, l)));
        let ledgers = ledgers.filter(|(_, ledger)| ledger.device == device);
        let (point, _) = sum(host_state.time, ledgers.clone().map(|(_, ledger)| ledger));
        self.timeline.push(point);
        self.probed.extend(ledgers.clone().filter(|(process, _)| process.attached).map(|(process, _)| process.id));
        let is_ending = |process: &Process| !process.attached && self.probed.contains(&process.id);
        let running = ledgers.clone().filter(|(process, _)| !is_ending(process));
        let (_, live_bytes) = sum(host_state.time, running.map(|(_, ledger)| ledger));
        let is_whole = ledgers.clone().all(|(process, ledger)| !process.attached || ledger.in_use_bytes.is_some());
        self.last_whole = if is_whole { Some(host_state.time) } else { self.last_whole };
        if is_whole || self.last_whole.is_none_or(|then| host_state.time - then >= BLANK_SECONDS) {
            self.peak_bytes = self.peak_bytes.max(live_bytes);
        }
        for (process, _) in ledgers.filter(|(_, ledger)| ledger.in_use_bytes.or(ledger.total_bytes).is_some()) {
            let seconds = host_state.time - *self.first_seen.entry(process.id).or_insert(host_state.time);
            self.longest_seconds = Some(self.longest_seconds.map_or(seconds, |longest| longest.max(seconds)));
        }
    }
}

fn ending_in(device: u32, end: Point) -> DeviceReport {
    let Point { in_use_bytes, cached_bytes, stranded_bytes, .. } = end;
    let reserved_bytes = [in_use_bytes, cached_bytes, stranded_bytes].into_iter().sum();
    DeviceReport { device, reserved_bytes, in_use_bytes, cached_bytes, stranded_bytes, ..DeviceReport::default() }
}

pub fn snapshot_report(name: String, traces: &[Trace], mut notes: Vec<String>) -> Report {
    let device = |trace: &Trace| {
        let (last, peak_event) = (trace.event_count(), trace.peak());
        let (end, peak) = (trace.figures(last), trace.figures(peak_event));
        DeviceReport {
            peak_bytes: peak.in_use_bytes.unwrap_or(0),
            peak_ceiling_bytes: peak.in_use_bytes.filter(|_| last > 0),
            can_tell_leaks: trace.can_tell_leaks(),
            can_tell_peak: last > 0,
            start_time: trace.start_time,
            seconds: end.time,
            peak_event,
            peak_seconds: peak.time,
            event_count: last,
            allocation_count: trace.allocation_count(),
            peak_lines: trace.lines_at(peak_event),
            lines: trace.lines_at(last),
            peak_parts: trace.parts_at(peak_event),
            peak_phase: trace.phase_at(peak_event),
            phases: trace.phases(),
            timeline: trace.timeline(0.0, end.time, COLUMNS),
            segments: trace.segments_at(last),
            ..ending_in(trace.device, end)
        }
    };
    let devices: Vec<_> = traces.iter().map(device).collect();
    let how = "Call `torch.cuda.memory._record_memory_history()` before the work";
    if devices.is_empty() {
        notes.push("PyTorch held no GPU memory when the snapshot was taken.".into());
    } else if devices.iter().all(|device| device.event_count == 0) {
        notes.push(format!("The snapshot has no trace, so the peak and leaks are unknown. {how}."));
    } else if devices.iter().all(|device| device.peak_lines.is_empty()) {
        notes.push(format!("The snapshot has no stacks that include your code. {how}, with the default arguments."));
    }
    Report { name, devices, findings: traces.iter().flat_map(Trace::findings).collect(), notes, ..Report::default() }
}

pub fn recording_report(name: String, records: Vec<Record>, is_cut_short: bool) -> Report {
    let mut peaks = Peaks::default();
    let (mut host_state, mut findings) = (HostState::default(), Vec::new());
    let mut histories = BTreeMap::<u32, DeviceHistory>::new();
    // Those that stand in a process are restated as they go on. The last statement counts.
    let mut standing = BTreeMap::new();
    for record in records {
        if let Record::Event(event) = &record
            && let EventKind::Finding { finding } = &event.what
            && finding.kind == FindingKind::Oom
        {
            // A verdict that was revised comes again, with the same time.
            findings.retain(|(id, first): &(_, Finding)| {
                *id != event.process || first.time.is_none() || first.time != finding.time
            });
            findings.push((event.process, (**finding).clone()));
        }
        let moves = record.time().is_some();
        peaks.apply(&mut host_state, record);
        for device in host_state.devices.iter().map(|device| device.device).filter(|_| moves) {
            histories.entry(device).or_default().advance(&host_state, device);
        }
        for process in host_state.processes.values() {
            let key = |finding: &Finding| (process.id, finding.kind as u8, finding.device);
            standing.extend(process.findings.iter().map(|finding| (key(finding), finding.clone())));
        }
    }
    findings.extend(standing.into_iter().map(|((process, ..), finding)| (process, finding)));
    let is_cut_short = is_cut_short || (host_state.hello.follows_job && !host_state.processes.is_empty());
    let named = |(id, finding): (_, Finding)| {
        let process = host_state.processes.values().chain(&host_state.exited).find(|process| process.id == id);
        let who = process.map_or(String::new(), |process| format!("{} (PID {}): ", process.name, process.pid));
        Finding { summary: who + &finding.summary, ..finding }
    };
    let device = |(device, history): (u32, DeviceHistory)| {
        let DeviceHistory { timeline: Timeline(points), peak_bytes, longest_seconds, .. } = history;
        let living = host_state
            .maps
            .iter()
            .filter(|(id, _)| host_state.processes.contains_key(id))
            .flat_map(|(_, map)| &map.devices);
        let segments: Vec<_> =
            living.filter(|part| part.device == device).flat_map(|part| part.segments.clone()).collect();
        let (start, end) = (points[0].time, points[points.len() - 1]);
        let seconds = host_state.time - start;
        let relative = |point: Point| Point { time: point.time - start, ..point };
        let is_here = |uuid: &str| host_state.devices.iter().any(|one| one.device == device && one.uuid == uuid);
        let bounds = peaks.bounds(&host_state, |_, uuid| is_here(uuid));
        let peak_bytes = bounds.iter().map(|(least, _)| *least).fold(peak_bytes, u64::max);
        let ceiling = bounds.iter().try_fold(0, |sum: u64, (_, most)| Some(sum.saturating_add((*most)?)));
        DeviceReport {
            peak_bytes,
            peak_ceiling_bytes: ceiling.filter(|_| !is_cut_short).map(|bytes| bytes.max(peak_bytes)),
            can_tell_leaks: longest_seconds >= Some(trend::LEAST_SECONDS),
            can_tell_peak: longest_seconds.is_some(),
            start_time: Some(start),
            seconds,
            lines: by_line(segments.iter()),
            timeline: thin(&points, seconds / f64::from(COLUMNS)).into_iter().map(relative).collect(),
            segments,
            ..ending_in(device, end)
        }
    };
    let mut notes = Vec::from_iter(is_cut_short.then(|| CUT_SHORT.to_owned()));
    if histories.is_empty() {
        notes.push("No process held GPU memory during the recording.".into());
    }
    let devices = histories.into_iter().map(device).collect();
    let findings = findings.into_iter().map(named).collect();
    Report { name, devices, findings, notes, is_cut_short, changes: None, against: None }
}

/// Over all devices. Lines that hold the same in both are left out. With no stacks, all memory is in the row with no line.
pub fn line_changes(later: &Report, earlier: &Report) -> Vec<LineChange> {
    let growth = |pick: fn(&DeviceReport) -> (&[Line], u64)| {
        let lines_of = |(lines, size_bytes): (&[Line], u64)| match lines {
            [] => vec![Line { line: None, size_bytes, block_count: 0, source: None }],
            _ => lines.to_vec(),
        };
        let [before, after] =
            [earlier, later].map(|report| report.devices.iter().map(pick).flat_map(lines_of).collect::<Vec<_>>());
        lines::growth(&before, &after)
    };
    let mut both = BTreeMap::<_, (i64, i64)>::new();
    for (line, bytes) in growth(|device| (&device.lines, device.in_use_bytes.unwrap_or(0))) {
        both.entry(line).or_default().0 = bytes;
    }
    for (line, bytes) in growth(|device| (&device.peak_lines, device.peak_bytes)) {
        both.entry(line).or_default().1 = bytes;
    }
    let change = |(line, (change_bytes, peak_change_bytes))| LineChange { line, change_bytes, peak_change_bytes };
    let mut changes: Vec<_> = both.into_iter().filter(|(_, bytes)| *bytes != (0, 0)).map(change).collect();
    changes.sort_by_key(|one| {
        std::cmp::Reverse(one.change_bytes.unsigned_abs().max(one.peak_change_bytes.unsigned_abs()))
    });
    changes
}
