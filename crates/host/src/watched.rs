//! One process as the monitor follows it: its ledgers, its idleness, its trends, and whether it is parked.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    time::{Duration, Instant},
};

use procfs::process::Stat;
use vramscope_analysis::{
    findings::{leak::advice_in, trend::Trend},
    idle::{Activity, IdleDetector},
    ledger::join_ledger,
};
use vramscope_gpu::Sampler;
use vramscope_protocol::{
    MIB, Time,
    action::Waiting,
    action_kind::ActionKind,
    event::{Event, EventKind},
    finding::Finding,
    ledger::{Ledger, Reading, Row},
    owner::{Origin, Purpose},
    process::{JobPlace, Parked, Process},
    process_id::ProcessId,
    text,
};
use vramscope_system::{cpu_seconds_in, names, park_note};

use crate::{language::language, session::ProbeSession};

/// A probe that owes an answer for this long is shown as not answering.
const LATE: Duration = Duration::from_millis(1500);
/// A trend needs about this long before it can tell a leak.
const TOO_YOUNG: Duration = Duration::from_secs(25);
/// How often a steady leak's outlook is worked out again.
const RESTATED_SECONDS: f64 = 5.0;

pub struct WatchedProcess {
    pub process: Process,
    pub stat: Stat,
    pub probe: Option<ProbeSession>,
    /// It outlasts the probe, which stops a while before its process ends.
    pub last_socket: Option<PathBuf>,
    pub leaks: Vec<Finding>,
    pub notebook_folder: Option<String>,
    owner: u32,
    idleness: IdleDetector,
    /// When NVML last named it as running kernels.
    last_worked: Option<Time>,
    since: Instant,
    /// By device UUID.
    trends: BTreeMap<String, Trend>,
}

impl WatchedProcess {
    pub fn new(id: ProcessId, stat: Stat) -> Self {
        let process = names::describe(id);
        let owner = vramscope_system::owner(id.pid).unwrap_or(0);
        Self {
            notebook_folder: process.kernel_id.as_ref().and_then(|_| names::notebook_folder(id.pid)),
            process,
            stat,
            probe: Option::default(),
            last_socket: None,
            leaks: Vec::default(),
            owner,
            idleness: IdleDetector::default(),
            last_worked: Option::default(),
            since: Instant::now(),
            trends: BTreeMap::default(),
        }
    }

    /// `found` is its note in a run directory, if there is one.
    pub fn read_note(&mut self, found: Option<&PathBuf>, events: &mut Vec<Event>) {
        let path = self.probe.as_ref().map(|probe| park_note::beside(&probe.socket)).or(found.cloned());
        let parked =
            path.and_then(|path| park_note::open_existing(&path, self.owner, false)).map(|file| park_note::read(&file));
        let before = std::mem::replace(&mut self.process.parked, parked);
        let since = |parked: &Option<Parked>| parked.as_ref().map(|parked| parked.since).filter(|since| *since > 0.0);
        let (time, action, freed_bytes, asked) = match &self.process.parked {
            now if since(now) == since(&before) => return,
            Some(parked) => (parked.since, ActionKind::Park, Some(parked.size_bytes), Some(parked.asked.clone())),
            None => (vramscope_system::now(), ActionKind::Wake, None, None),
        };
        events.push(Event { time, process: self.process.id, what: EventKind::done(action, freed_bytes, asked) });
    }

    /// Brings the process's entry up to date.
    pub fn settle(&mut self, nvml: Option<&dyn Sampler>, time: f64, timeout: Duration) {
        let mismatch = self.probe.as_ref().and_then(|probe| probe.link.mismatch());
        let (process, probe) = (&mut self.process, self.probe.as_ref().filter(|_| mismatch.is_none()));
        let cards = || nvml.into_iter().flat_map(|nvml| nvml.cards());
        let listed = cards()
            .filter_map(|card| Some((card.device.uuid.as_str(), (card.device.device, *card.usage.get(&process.pid)?))));
        let readings = probe.iter().flat_map(|probe| probe.readings.iter().flatten());
        let read = readings.map(|reading| {
            let index = cards().find(|card| card.device.uuid == reading.uuid).map(|card| card.device.device);
            (reading.uuid.as_str(), (index.unwrap_or(reading.ordinal), None))
        });
        let ledger = |(uuid, (index, total)): (&str, _)| match probe {
            Some(probe) => probe.ledger(index, uuid, total, process.memory.iter().find(|last| last.uuid == uuid)),
            None => join_ledger(index, uuid, total, None),
        };
        let mut memory: Vec<Ledger> = match &process.parked {
            Some(parked) if cards().all(|card| !card.usage.contains_key(&process.pid)) => {
                let nothing = Reading { unclaimed_bytes: Some(0), ..Reading::default() };
                parked.memory.iter().map(|was| join_ledger(was.device, &was.uuid, Some(0), Some(&nothing))).collect()
            }
            _ => read.chain(listed).collect::<BTreeMap<_, _>>().into_iter().map(ledger).collect(),
        };
        memory.sort_by_key(|ledger| ledger.device);

        let status = probe.and_then(|probe| probe.status.as_ref());
        process.attached = probe.is_some();
        let awake = probe.filter(|_| process.parked.is_none());
        process.probe_trouble = mismatch.or_else(|| awake?.trouble(LATE.max(timeout.mul_f32(0.9))));
        process.stacks = status.and_then(|status| status.stacks);
        process.rescue = status.map(|status| *status.rescue.clone());
        process.cell_running = status.and_then(|status| status.cell_running);
        process.peak_time = status.and_then(|status| status.peak_time);
        let waiting = status.into_iter().flat_map(|status| &status.waiting);
        process.waiting = waiting.map(|w| Waiting { id: format!("{}-{}", process.id, w.id), ..w.clone() }).collect();
        if let Some(name) = status.and_then(|status| status.name.as_ref()) {
            process.name = text::clip(name, names::MAX_NAME);
        }
        if let Some(JobPlace { rank, job }) = status.and_then(|status| status.place.clone()) {
            (process.rank, process.job) = (rank, process.job.take().or(job));
        }
        // Whole mebibytes, or every sample would be a change.
        process.host_bytes = Some(self.stat.rss * procfs::page_size() / MIB * MIB);

        let on_gpu = cards().filter(|card| memory.iter().any(|ledger| ledger.uuid == card.device.uuid));
        let working: Vec<_> =
            on_gpu.map(|card| card.working.as_ref().map(|pids| pids.contains(&process.pid))).collect();
        self.last_worked = if working.contains(&Some(true)) { Some(time) } else { self.last_worked };
        let is_working = process.cell_running == Some(true)
            || memory != process.memory
            || working.iter().any(|works| *works != Some(false));
        self.idleness.observe(Instant::now(), time, cpu_seconds_in(&self.stat), is_working);
        // A probe sees the allocators, so where NVML does not say who works, its word stands.
        process.idle_since = match probe.filter(|probe| probe.link.version.is_some()) {
            Some(_) if self.last_worked == Some(time) || process.probe_trouble.is_some() => None,
            Some(_) => {
                let by_nvml = self.last_worked.map_or(Activity::Unknown, Activity::IdleSince);
                Activity::seen(status.and_then(|status| status.idle_since)).and(by_nvml).idle_since()
            }
            None => self.idleness.since,
        };
        process.memory = memory;
    }

    /// The line that made its context on that GPU.
    pub fn context_line(&self, uuid: &str) -> Option<String> {
        let context = self.probe.as_ref()?.owners.of(uuid).iter().find(|owner| owner.purpose == Purpose::Context)?;
        let Origin { line, import, .. } = context.origins.first()?;
        Some(import.as_ref().map_or(line.clone(), |module| format!("{line}, by import {module}")))
    }

    pub fn look_for_leaks(&mut self, nvml: Option<&dyn Sampler>, time: f64, events: &mut Vec<Event>) {
        let process = &mut self.process;
        let probe = self.probe.as_ref().filter(|_| process.attached);
        let age = self.since.elapsed();
        let leak = |ledger: &Ledger| {
            let card = nvml.and_then(|nvml| nvml.cards().iter().find(|card| card.device.uuid == ledger.uuid));
            let trend = self.trends.entry(ledger.uuid.clone()).or_default();
            let free = card.and_then(|c| c.device.free_bytes);
            let scan_count = probe.map(|probe| probe.reading(&ledger.uuid).map_or(0, |reading| reading.scan_count));
            let found = trend.observe(age.as_secs_f64(), ledger, scan_count, free)?;
            let line = probe.zip(found.row).and_then(|(probe, row)| match row {
                Row::InUse => probe.reading(&ledger.uuid)?.growing_line.clone(),
                _ => probe.owners.growing_line(&ledger.uuid, row),
            });
            let mut found = Finding { line, ..found };
            // Its figures are kept until its rate changes, or every sample would be a change.
            let is_same = |old: &&Finding| {
                (&old.uuid, old.row, old.growth_per_minute_bytes, &old.line)
                    == (&found.uuid, found.row, found.growth_per_minute_bytes, &found.line)
            };
            let kept = self
                .leaks
                .iter()
                .find(is_same)
                .filter(|old| old.time.is_some_and(|then| (time - then).abs() < RESTATED_SECONDS));
            if let Some(probe) = probe.filter(|_| kept.is_none() && found.row == Some(Row::InUse)) {
                let origins = probe.owners.of(&ledger.uuid).iter().flat_map(|owner| &owner.origins);
                let lines = found.line.iter().chain(origins.map(|origin| &origin.line)).map(String::as_str);
                found.advice = language(process.pid, lines).map_or(found.advice, |language| advice_in(language).into());
            }
            Some(kept.cloned().unwrap_or(Finding { time: Some(time), ..found }))
        };
        let leaks: Vec<_> = process.memory.iter().filter_map(leak).collect();
        let new = leaks.iter().filter(|leak| self.leaks.iter().all(|old| old.uuid != leak.uuid));
        events.extend(new.map(|leak| Event {
            time,
            process: process.id,
            what: EventKind::Finding { finding: leak.clone().into() },
        }));
        // A watcher that has just come, such as `ps`, has seen nothing yet. The probe tells what another has.
        let heard = probe
            .filter(|_| leaks.is_empty() && age < TOO_YOUNG)
            .and_then(|probe| Some(probe.status.as_ref()?.leaks.clone()));
        process.findings = heard.unwrap_or_else(|| leaks.clone());
        self.leaks = leaks;
    }
}
