//! Samples the host: NVML's figures, joined with what each probe reads. A probe that is slow affects only its own row.

mod ancestry;
mod notebooks;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    io::ErrorKind,
    io::Read,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use ancestry::Ancestry;
pub use notebooks::KernelNames;
use rustix::event::PollFlags;
use vramscope_analysis::{
    findings::{self, leftover::leftover_finding},
    ledger::with_unattributed,
};
use vramscope_gpu::{Sampler, open_sampler_with_timeouts};
use vramscope_protocol::{
    MIB,
    device::Device,
    event::{Event, EventKind},
    finding::FindingKind,
    owner::Owners,
    process::Process,
    process_id::ProcessId,
    record::{FORMAT_VERSION, Hello, Record, State},
};
use vramscope_system::{names, rundir};

use crate::{
    discover,
    leftovers::leftovers,
    link::{self, Link},
    session::ProbeSession,
    target::Target,
    watched::WatchedProcess,
};

/// How often /tmp is searched for run directories, and a socket that failed is tried again.
const SEARCH_PERIOD: Duration = Duration::from_secs(1);
/// How often /proc is read for a process that NVML lists and whose probe answers. Others are read in every sample.
const CHECK_PERIOD: Duration = Duration::from_millis(500);
/// For each ten processes, between two looks for answers.
const GATHERING: Duration = Duration::from_micros(200);
/// Less than a context is not worth a look at every process. That look is repeated at most this often.
const WORTH_EXPLAINING: (u64, Duration) = (256 * MIB, Duration::from_secs(2));

pub struct Sample {
    pub state: State,
    pub events: Vec<Event>,
    /// Of the processes that have just ended.
    pub last_peaks: Vec<Record>,
    pub sockets: BTreeMap<ProcessId, PathBuf>,
    /// As each probe last told them.
    pub owners: BTreeMap<ProcessId, Arc<Owners>>,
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

/// The folder is the process's user's, so a link or a pipe there is not followed.
fn take_last_peaks(process: ProcessId, socket: &Path) -> Option<Record> {
    const MAX_BYTES: u64 = 64 << 10;
    let path = rundir::last_peaks(socket);
    let file = File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(&path).ok()?;
    let _ = fs::remove_file(path);
    Some(Record::LastPeaks { process, marks: serde_json::from_reader(file.take(MAX_BYTES)).ok()? })
}

type FindDirectories = Box<dyn Fn() -> Vec<PathBuf> + Send>;

pub struct Monitor {
    pub kernel_names: KernelNames,
    /// If it is set, only that process and its descendants are watched.
    pub root: Option<u32>,
    /// The samples then have the allocators' high-water marks.
    pub is_recording: bool,
    /// If it is set, only these processes are watched. A probe that is busy can then not delay a sample.
    pub only: Option<Vec<u32>>,
    /// Probes are told that this watcher would make room for a held call.
    pub offers_room: bool,
    ancestry: Ancestry,
    find_directories: FindDirectories,
    nvml: Result<Box<dyn Sampler>, String>,
    watched: BTreeMap<u32, WatchedProcess>,
    directories: Vec<PathBuf>,
    failed_sockets: BTreeSet<PathBuf>,
    searched: Option<Instant>,
    checked: Instant,
    events: Vec<Event>,
    /// Of parked processes, by PID.
    notes: BTreeMap<u32, PathBuf>,
    /// When they were last looked for, and what was unattributed then.
    leftovers: (Vec<Process>, Option<(Instant, u64)>),
}

impl Default for Monitor {
    fn default() -> Self {
        Self::new(open_sampler_with_timeouts(), Box::new(discover::directories))
    }
}

impl Monitor {
    /// It also looks for the probe of a process in a container that NVML does not list.
    pub fn also_for(pid: u32) -> Self {
        let find = move || [discover::directories(), discover::container_directories(pid)].concat();
        Self::new(open_sampler_with_timeouts(), Box::new(find))
    }

    /// `nvml` may be the reason why there is no sampler. `find_directories` lists the run directories to look in.
    fn new(nvml: Result<Box<dyn Sampler>, String>, find_directories: FindDirectories) -> Self {
        Self {
            kernel_names: KernelNames::new(),
            root: None,
            is_recording: false,
            only: None,
            offers_room: false,
            ancestry: Ancestry::default(),
            nvml,
            find_directories,
            watched: BTreeMap::new(),
            directories: Vec::new(),
            failed_sockets: BTreeSet::new(),
            searched: None,
            checked: Instant::now(),
            events: Vec::new(),
            notes: BTreeMap::new(),
            leftovers: (Vec::new(), None),
        }
    }

    pub fn hello(&self) -> Hello {
        Hello {
            format_version: FORMAT_VERSION,
            host: vramscope_system::host_name(),
            driver: self.nvml.as_ref().ok().and_then(|nvml| nvml.driver_version()),
            notice: self.nvml.as_ref().err().cloned(),
            ..Hello::default()
        }
    }

    /// Takes one sample, waiting up to `timeout` for the probes. A late answer goes into a later sample.
    /// With a timeout of zero, probes are found and not asked.
    pub fn sample(&mut self, timeout: Duration) -> Sample {
        if let Ok(nvml) = &mut self.nvml {
            nvml.read_what_is_due();
        }
        let sockets = self.list_directories();
        let before = self.watched.values().filter(|_| self.is_recording);
        let mut recorded: Vec<_> = before.filter_map(|one| Some((one.process.id, one.last_socket.clone()?))).collect();
        self.update_process_list();
        recorded.retain(|(id, _)| !self.watched.contains_key(&id.pid));
        let last_peaks = recorded.into_iter().filter_map(|(id, socket)| take_last_peaks(id, &socket)).collect();
        self.connect(sockets);
        for (pid, watched) in &mut self.watched {
            watched.read_note(self.notes.get(pid), &mut self.events);
        }
        let started = Instant::now();
        let has_moved = !timeout.is_zero() && self.ask_probes(started, started + timeout);
        if let Some(nvml) = self.nvml.as_mut().ok().filter(|_| has_moved) {
            nvml.read_memory();
        }
        let time = vramscope_system::now();
        let nvml = self.nvml.as_deref().ok();
        let mut processes = Vec::with_capacity(self.watched.len());
        for watched in self.watched.values_mut() {
            watched.settle(nvml, time, timeout);
            watched.look_for_leaks(nvml, time, &mut self.events);
            processes.push(watched.process.clone());
        }
        let folders = self.watched.values().map(|watched| watched.notebook_folder.as_deref());
        notebooks::name_notebooks(processes.iter_mut().zip(folders), &self.kernel_names);
        let found: Vec<_> = processes.iter().map(|process| findings::detect(process, &processes)).collect();
        for ((process, mut found), watched) in processes.iter_mut().zip(found).zip(self.watched.values()) {
            for finding in found.iter_mut().filter(|finding| finding.kind == FindingKind::BareContext) {
                finding.line = finding.uuid.as_ref().and_then(|uuid| watched.context_line(uuid));
            }
            process.findings.extend(found);
        }
        let devices =
            nvml.into_iter().flat_map(|nvml| nvml.cards()).map(|card| with_unattributed(&card.device, &processes));
        let devices: Vec<_> = devices.collect();
        if self.root.is_none() && self.only.is_none() {
            self.add_leftovers(&devices, &mut processes);
        }
        self.ancestry.fill_in(&mut processes);
        ancestry::find_first_ranks(&mut processes);
        let probes = || self.watched.values().filter_map(|watched| Some((watched.process.id, watched.probe.as_ref()?)));
        Sample {
            state: State { time, devices, processes },
            sockets: probes().map(|(id, probe)| (id, probe.socket.clone())).collect(),
            owners: probes().filter_map(|(id, probe)| Some((id, probe.owners.latest.clone()?))).collect(),
            events: std::mem::take(&mut self.events),
            last_peaks,
        }
    }

    fn add_leftovers(&mut self, devices: &[Device], processes: &mut Vec<Process>) {
        let ((least, period), (found, last)) = (WORTH_EXPLAINING, &mut self.leftovers);
        let bytes: u64 = devices.iter().filter_map(|device| device.unattributed_bytes).filter(|b| *b >= least).sum();
        if bytes == 0 {
            self.leftovers = Default::default();
            return;
        }
        if last.is_none_or(|(then, before)| before.abs_diff(bytes) >= least && then.elapsed() >= period) {
            let describe = |id: ProcessId| Process { findings: vec![leftover_finding()], ..names::describe(id) };
            *found = leftovers().into_iter().map(describe).collect();
            *last = Some((Instant::now(), bytes));
        }
        for leftover in found.iter().filter(|leftover| vramscope_system::is_alive(leftover.id)) {
            match processes.iter_mut().find(|listed| listed.id == leftover.id) {
                Some(listed) if listed.memory.is_empty() => listed.findings.extend(leftover.findings.clone()),
                Some(_) => {}
                None => processes.push(leftover.clone()),
            }
        }
    }

    /// Forgets processes that have ended or left the GPU, and takes on new ones.
    fn update_process_list(&mut self) {
        let cards = self.nvml.iter().flat_map(|nvml| nvml.cards());
        let listed: BTreeSet<u32> = cards.flat_map(|card| card.usage.keys().copied()).collect();
        let is_due = self.checked.elapsed() >= CHECK_PERIOD;
        self.checked = if is_due { Instant::now() } else { self.checked };
        self.watched.retain(|pid, watched| {
            if !is_due && listed.contains(pid) && watched.probe.as_ref().is_some_and(|probe| probe.is_fresh) {
                return true;
            }
            // One that is being woken has lost its note, or is not yet listed, for a sample.
            let stays = watched.probe.is_some() || listed.contains(pid) || watched.process.parked.is_some();
            let stat = vramscope_system::stat(*pid).filter(|stat| stat.starttime == watched.process.id.start);
            // The driver may let go of a process before the kernel has finished with it.
            let Some(stat) = stat.filter(|stat| stays || !vramscope_system::is_exiting(stat)) else {
                self.events.push(Event {
                    time: vramscope_system::now(),
                    process: watched.process.id,
                    what: EventKind::Exit,
                });
                return false;
            };
            watched.stat = stat;
            stays
        });
        for pid in listed.into_iter().chain(self.notes.keys().copied().collect::<Vec<_>>()) {
            if !self.watched.contains_key(&pid) && self.nvml.iter().all(|nvml| nvml.may_use_gpu(pid)) {
                self.watch(pid);
            }
        }
    }

    fn watch(&mut self, pid: u32) -> Option<&mut WatchedProcess> {
        let is_left_out = self.only.as_ref().is_some_and(|only| !only.contains(&pid));
        if is_left_out || self.root.is_some_and(|root| !ancestry::descends_from(pid, root)) {
            return None;
        }
        let stat = vramscope_system::stat(pid)?;
        let id = ProcessId { pid, start: stat.starttime };
        Some(self.watched.entry(pid).or_insert_with(|| WatchedProcess::new(id, stat)))
    }

    /// Returns the sockets that there are, and keeps the notes.
    fn list_directories(&mut self) -> Vec<PathBuf> {
        if self.searched.is_none_or(|searched| searched.elapsed() >= SEARCH_PERIOD) {
            self.directories = (self.find_directories)();
            let cards = self.nvml.iter().flat_map(|nvml| nvml.cards());
            let notes = self.directories.iter().flat_map(|directory| discover::entries(directory));
            let parked = notes.filter(|entry| discover::is_note(entry)).filter_map(|note| discover::process_of(&note));
            let pids: BTreeSet<_> =
                cards.flat_map(|card| card.usage.keys().copied()).chain(parked.map(|id| id.pid)).collect();
            let bare =
                pids.into_iter().filter(|pid| self.watched.get(pid).is_none_or(|watched| watched.probe.is_none()));
            self.directories.extend(bare.flat_map(discover::container_directories));
            self.searched = Some(Instant::now());
            self.failed_sockets = BTreeSet::new();
        }
        let entries = self.directories.iter().flat_map(|directory| discover::entries(directory));
        let (notes, sockets): (Vec<_>, _) = entries.partition(|entry| discover::is_note(entry));
        for note in &notes {
            discover::sweep(note);
        }
        let living =
            |note: PathBuf| Some((discover::process_of(&note).filter(|id| vramscope_system::is_alive(*id))?.pid, note));
        self.notes = notes.into_iter().filter_map(living).collect();
        sockets
    }

    fn connect(&mut self, sockets: Vec<PathBuf>) {
        let linked: BTreeSet<_> = self.watched.values().filter_map(|w| Some(&w.probe.as_ref()?.socket)).collect();
        let new: Vec<_> =
            sockets.into_iter().filter(|path| !linked.contains(path) && !self.failed_sockets.contains(path)).collect();
        for socket in new {
            self.failed_sockets.insert(socket.clone());
            match Link::connect(&socket) {
                Ok(link) => {
                    if let Some(watched) = self.watch(link.pid).filter(|watched| watched.probe.is_none()) {
                        watched.last_socket = Some(socket.clone());
                        watched.probe = Some(ProbeSession::new(link, socket));
                    }
                }
                Err(error) if error.kind() == ErrorKind::ConnectionRefused => discover::sweep(&socket),
                Err(_) => {}
            }
        }
    }

    /// Asks every probe that owes nothing, and waits for those answers. True if any says that memory has moved, so
    /// that NVML's figure may be from before that.
    fn ask_probes(&mut self, started: Instant, deadline: Instant) -> bool {
        for (pid, watched) in self.watched.iter_mut().filter(|(_, watched)| watched.probe.is_some()) {
            let usage = self.nvml.iter().flat_map(|nvml| nvml.usage_of(*pid));
            let totals = usage.map(|(device, bytes)| (device.uuid.clone(), bytes));
            let totals = watched.process.parked.is_none().then(|| totals.collect());
            watched.probe.take_if(|probe| {
                probe.ask(totals, watched.leaks.clone(), self.is_recording, self.offers_room).is_err()
            });
        }
        loop {
            // Answers come one by one. With many probes, a look at all for each would cost the square of their number.
            std::thread::sleep(GATHERING * (self.watched.len() / 10) as u32);
            for watched in self.watched.values_mut() {
                let id = watched.process.id;
                watched.probe.take_if(|probe| probe.collect(id, &mut self.events).is_err());
            }
            let probes = || self.watched.values().filter_map(|watched| watched.probe.as_ref());
            let owing = probes().filter(|probe| probe.owes_since(started));
            if !link::wait(owing.map(|probe| &probe.link), PollFlags::IN, deadline) {
                return probes().any(|probe| probe.is_fresh && probe.has_moved);
            }
        }
    }
}

#[cfg(test)]
mod tests;
