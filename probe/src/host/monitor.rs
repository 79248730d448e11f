//! Samples the host: NVML's figures, joined with what each probe reads. A probe that is slow affects only its own row.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::{self, ErrorKind},
    path::PathBuf,
    time::{Duration, Instant},
};

use procfs::process::Stat;
use rustix::event::PollFlags;
use vramscope_model::{
    MIB,
    action::Waiting,
    event::{Event, Happening},
    host::{Device, Process, ProcessId},
    ledger::{Ledger, Reading},
    record::{FORMAT_VERSION, Hello, State},
    text,
    wire::{Reply, Request, Status, Total},
};

use super::{
    discover,
    idle::Idleness,
    link::{self, Link},
    names,
    target::Target,
};
use crate::nvml::Sampler;

/// A probe that owes an answer for this long is shown as not answering.
const LATE: Duration = Duration::from_millis(1500);
/// How often /tmp is searched for run directories, and a socket that failed is tried again.
const SEARCH_PERIOD: Duration = Duration::from_secs(1);

pub struct Sample {
    pub state: State,
    pub events: Vec<Event>,
    pub sockets: BTreeMap<ProcessId, PathBuf>,
}

impl Sample {
    pub fn target(&self, process: &Process) -> Target {
        Target {
            process: process.clone(),
            socket: self.sockets.get(&process.id).cloned(),
            devices: self.state.devices.clone(),
        }
    }
}

struct Attachment {
    link: Link,
    socket: PathBuf,
    status: Status,
    /// Since when each answer is owed.
    status_asked: Option<Instant>,
    read_asked: Option<Instant>,
    /// NVML's figures when the pending reading, and the last one, were asked for.
    asked_totals: Vec<Total>,
    read_totals: Vec<Total>,
    readings: Option<Vec<Reading>>,
    refusal: Option<String>,
    is_fresh: bool,
}

struct Watched {
    process: Process,
    stat: Stat,
    probe: Option<Attachment>,
    idleness: Idleness,
}

pub struct Monitor {
    nvml: Result<Sampler, String>,
    watched: BTreeMap<u32, Watched>,
    directories: Vec<PathBuf>,
    failed_sockets: BTreeSet<PathBuf>,
    searched: Option<Instant>,
    events: Vec<Event>,
}

impl Default for Monitor {
    fn default() -> Self {
        let (watched, directories, failed_sockets, events) = Default::default();
        Self { nvml: Sampler::open(), watched, directories, failed_sockets, searched: None, events }
    }
}

impl Monitor {
    pub fn hello(&self) -> Hello {
        Hello {
            format_version: FORMAT_VERSION,
            host: rustix::system::uname().nodename().to_string_lossy().into(),
            driver: self.nvml.as_ref().ok().and_then(Sampler::driver_version),
            notice: self.nvml.as_ref().err().cloned(),
            ..Hello::default()
        }
    }

    /// Takes one sample, waiting up to `patience` for the probes. A late answer goes into a later sample.
    /// With no patience at all, probes are found and not asked.
    pub fn sample(&mut self, patience: Duration) -> Sample {
        let started = Instant::now();
        if let Ok(nvml) = &mut self.nvml {
            nvml.read_gauges();
            nvml.read_memory();
        }
        self.take_stock();
        self.connect();
        let any_answered = !patience.is_zero() && self.consult(started, started + patience);
        if let Some(nvml) = self.nvml.as_mut().ok().filter(|_| any_answered) {
            nvml.read_memory();
        }
        let time = crate::now();
        let nvml = self.nvml.as_ref().ok();
        let processes: Vec<Process> =
            self.watched.values_mut().map(|watched| watched.settle(nvml, time, patience)).collect();
        let cards = nvml.into_iter().flat_map(|nvml| &nvml.cards);
        let devices = cards
            .map(|card| Device { unattributed_bytes: unattributed(&card.device, &processes), ..card.device.clone() });
        let sockets =
            self.watched.values().filter_map(|w| Some((w.process.id, w.probe.as_ref()?.socket.clone()))).collect();
        Sample {
            state: State { time, devices: devices.collect(), processes },
            events: std::mem::take(&mut self.events),
            sockets,
        }
    }

    /// Forgets processes that have ended or left the GPU, and takes on new ones.
    fn take_stock(&mut self) {
        let cards = self.nvml.iter().flat_map(|nvml| &nvml.cards);
        let listed: BTreeSet<u32> = cards.flat_map(|card| card.usage.keys().copied()).collect();
        self.watched.retain(|pid, watched| {
            let Some(stat) = crate::stat(*pid).filter(|stat| stat.starttime == watched.process.id.start) else {
                self.events.push(Event { time: crate::now(), process: watched.process.id, what: Happening::Exit });
                return false;
            };
            watched.stat = stat;
            watched.probe.is_some() || listed.contains(pid)
        });
        for pid in listed {
            if !self.watched.contains_key(&pid) && names::may_use_gpu(pid) {
                self.watch(pid);
            }
        }
    }

    fn watch(&mut self, pid: u32) -> Option<&mut Watched> {
        let stat = crate::stat(pid)?;
        let id = ProcessId { pid, start: stat.starttime };
        let new = || Watched { process: names::describe(id), stat, probe: None, idleness: Idleness::default() };
        Some(self.watched.entry(pid).or_insert_with(new))
    }

    fn connect(&mut self) {
        if self.searched.is_none_or(|searched| searched.elapsed() >= SEARCH_PERIOD) {
            let bare = self.watched.iter().filter(|(_, watched)| watched.probe.is_none());
            self.directories = discover::directories();
            self.directories.extend(bare.flat_map(|(pid, _)| discover::container_directories(*pid)));
            (self.searched, self.failed_sockets) = (Some(Instant::now()), BTreeSet::new());
        }
        let linked: BTreeSet<_> = self.watched.values().filter_map(|w| Some(&w.probe.as_ref()?.socket)).collect();
        let sockets = self.directories.iter().flat_map(|directory| discover::sockets(directory));
        let new: Vec<_> =
            sockets.filter(|path| !linked.contains(path) && !self.failed_sockets.contains(path)).collect();
        for socket in new {
            self.failed_sockets.insert(socket.clone());
            match Link::connect(&socket) {
                Ok(link) => {
                    if let Some(watched) = self.watch(link.pid).filter(|watched| watched.probe.is_none()) {
                        watched.probe = Some(Attachment::new(link, socket));
                    }
                }
                Err(error) if error.kind() == ErrorKind::ConnectionRefused => discover::sweep(&socket),
                Err(_) => {}
            }
        }
    }

    /// Asks every probe that owes nothing, and waits for those answers. True if any reading came.
    fn consult(&mut self, started: Instant, deadline: Instant) -> bool {
        for (pid, watched) in &mut self.watched {
            let usage = self.nvml.iter().flat_map(|nvml| nvml.usage_of(*pid));
            let totals = usage.map(|(device, bytes)| (device.uuid.clone(), bytes)).collect();
            watched.probe.take_if(|probe| probe.ask(totals).is_err());
        }
        loop {
            for watched in self.watched.values_mut() {
                let id = watched.process.id;
                watched.probe.take_if(|probe| probe.collect(id, &mut self.events).is_err());
            }
            let probes = || self.watched.values().filter_map(|watched| watched.probe.as_ref());
            let owing = probes().filter(|probe| probe.status_asked.max(probe.read_asked) >= Some(started));
            if !link::wait(owing.map(|probe| &probe.link), PollFlags::IN, deadline) {
                return probes().any(|probe| probe.is_fresh);
            }
        }
    }
}

impl Attachment {
    fn new(link: Link, socket: PathBuf) -> Self {
        let (status, status_asked, read_asked, asked_totals, read_totals, readings, refusal) = Default::default();
        Self {
            link,
            socket,
            status,
            status_asked,
            read_asked,
            asked_totals,
            read_totals,
            readings,
            refusal,
            is_fresh: false,
        }
    }

    fn ask(&mut self, totals: Vec<Total>) -> io::Result<()> {
        let now = Instant::now();
        self.is_fresh = false;
        if self.read_asked.is_none() {
            self.link.send(&Request::Read { totals: totals.clone(), is_first: self.readings.is_none() }, now)?;
            (self.read_asked, self.asked_totals) = (Some(now), totals);
        }
        if self.status_asked.is_none() {
            self.link.send(&Request::Status { events_since: self.status.event_count }, now)?;
            self.status_asked = Some(now);
        }
        Ok(())
    }

    fn collect(&mut self, process: ProcessId, events: &mut Vec<Event>) -> io::Result<()> {
        while let Some(reply) = self.link.try_receive()? {
            match reply {
                Reply::Status(mut status) if self.status_asked.take().is_some() => {
                    events.extend(status.events.drain(..).map(|(time, what)| Event { time, process, what }));
                    self.status = status;
                }
                Reply::Readings(readings) if self.read_asked.take().is_some() => {
                    (self.readings, self.refusal, self.is_fresh) = (Some(readings), None, true);
                    self.read_totals = std::mem::take(&mut self.asked_totals);
                }
                Reply::Error(problem) if self.read_asked.take().is_some() => {
                    (self.readings, self.refusal) = (None, Some(problem.detail));
                }
                _ => return Err(ErrorKind::InvalidData.into()),
            }
        }
        Ok(())
    }

    fn trouble(&self, late: Duration) -> Option<String> {
        let is_late = |asked: Option<Instant>| asked.is_some_and(|asked| asked.elapsed() >= late);
        match (is_late(self.status_asked), is_late(self.read_asked)) {
            (true, _) => Some("Its probe does not answer. If the process is stopped, send it SIGCONT.".into()),
            (_, true) => Some("Its probe is waiting for the interpreter or the driver.".into()),
            _ => self.refusal.clone(),
        }
    }

    /// Joins the last reading with whichever of NVML's figures, from before it or from now, it belongs to.
    fn ledger(&self, index: u32, uuid: &str, total: Option<u64>, last: Option<&Ledger>) -> Ledger {
        let reading = self.readings.iter().flatten().find(|reading| reading.uuid == uuid);
        let then = self.read_totals.iter().find(|(other, _)| other == uuid).and_then(|(_, total)| *total);
        if then == total {
            return Ledger::join(index, uuid, total, reading);
        }
        // Memory moved meanwhile. The context hardly ever does, so the figure that keeps it steady is the right one.
        let usual = last.and_then(|ledger| ledger.context_bytes).unwrap_or(0);
        let candidates = [total, then].into_iter().flatten().filter(|_| self.is_fresh);
        let joined = candidates.map(|total| Ledger::join(index, uuid, Some(total), reading));
        let steadiest =
            joined.filter_map(|l| Some((l.context_bytes?.abs_diff(usual), l))).min_by_key(|(drift, _)| *drift);
        steadiest.map_or_else(|| Ledger::join(index, uuid, total, None), |(_, ledger)| ledger)
    }
}

impl Watched {
    /// Brings the process's entry up to date, and returns a copy.
    fn settle(&mut self, nvml: Option<&Sampler>, time: f64, patience: Duration) -> Process {
        let (process, probe) = (&mut self.process, self.probe.as_ref());
        let cards = || nvml.into_iter().flat_map(|nvml| &nvml.cards);
        let listed = cards()
            .filter_map(|card| Some((card.device.uuid.as_str(), (card.device.device, *card.usage.get(&process.pid)?))));
        let read = probe.iter().flat_map(|probe| probe.readings.iter().flatten()).map(|reading| {
            let index = cards().find(|card| card.device.uuid == reading.uuid).map(|card| card.device.device);
            (reading.uuid.as_str(), (index.unwrap_or(reading.ordinal), None))
        });
        let ledger = |(uuid, (index, total)): (&str, _)| match probe {
            Some(probe) => probe.ledger(index, uuid, total, process.memory.iter().find(|last| last.uuid == uuid)),
            None => Ledger::join(index, uuid, total, None),
        };
        let mut memory: Vec<Ledger> = read.chain(listed).collect::<BTreeMap<_, _>>().into_iter().map(ledger).collect();
        memory.sort_by_key(|ledger| ledger.device);

        let status = probe.map(|probe| &probe.status);
        process.attached = probe.is_some();
        process.probe_trouble = probe.and_then(|probe| probe.trouble(LATE.max(patience.mul_f32(0.9))));
        process.cell_running = status.and_then(|status| status.cell_running);
        let waiting = status.into_iter().flat_map(|status| &status.waiting);
        process.waiting = waiting.map(|w| Waiting { id: format!("{}-{}", process.id, w.id), ..w.clone() }).collect();
        if let Some(name) = status.and_then(|status| status.name.as_ref()) {
            process.name = text::clip(name, names::MAX_NAME);
        }
        // Whole mebibytes, or every sample would be a change.
        process.host_bytes = Some(self.stat.rss * procfs::page_size() / MIB * MIB);

        let on_gpu = cards().filter(|card| memory.iter().any(|ledger| ledger.uuid == card.device.uuid));
        let is_working = process.cell_running == Some(true)
            || memory != process.memory
            || on_gpu.into_iter().any(|card| card.working.as_ref().is_none_or(|pids| pids.contains(&process.pid)));
        let cpu_seconds = (self.stat.utime + self.stat.stime) as f64 / procfs::ticks_per_second() as f64;
        self.idleness.observe(Instant::now(), time, cpu_seconds, is_working);
        (process.idle_since, process.memory) = (self.idleness.since, memory);
        process.clone()
    }
}

fn unattributed(device: &Device, processes: &[Process]) -> Option<u64> {
    let ledgers = processes.iter().flat_map(|process| &process.memory).filter(|ledger| ledger.uuid == device.uuid);
    Some(device.used_bytes?.saturating_sub(ledgers.map(Ledger::known_bytes).fold(0, u64::saturating_add)))
}
