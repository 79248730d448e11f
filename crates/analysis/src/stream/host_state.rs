//! The state that a record stream builds. The server, a live page and a replay all keep one.

use std::collections::{BTreeMap, VecDeque};

use vramscope_protocol::{
    Time,
    device::Device,
    event::{Event, EventKind},
    holder::Holders,
    ledger::Ledger,
    map::Map,
    owner::Owners,
    past::PastProcess,
    peak::Peak,
    process::Process,
    process_id::ProcessId,
    record::{Change, Hello, MemoryChange, Record, State},
    timeline::{Point, Series, Subject, Timeline},
};

use super::retention::trim_events;

/// A few busy notebooks' day of cells.
const MAX_EVENTS: usize = 5000;
/// Exited processes whose timelines are kept. More would let a host that runs short jobs grow without end.
const MAX_EXITED: usize = 100;
/// A step back of more than this is a clock that was set.
const JUMP_SECONDS: f64 = 5.0;

#[derive(Clone, Debug, Default)]
pub struct HostState {
    pub hello: Hello,
    pub time: Time,
    pub devices: Vec<Device>,
    pub processes: BTreeMap<ProcessId, Process>,
    /// As they were last seen, oldest first.
    pub exited: VecDeque<Process>,
    pub timelines: BTreeMap<Subject, Timeline>,
    pub events: VecDeque<Event>,
    pub maps: BTreeMap<ProcessId, Map>,
    pub holders: BTreeMap<ProcessId, Holders>,
    pub owners: BTreeMap<ProcessId, Owners>,
    pub peaks: BTreeMap<ProcessId, Box<Peak>>,
    /// The last ledgers of a listed process that has left its GPUs, as many do just before they end.
    left_gpus: BTreeMap<ProcessId, Vec<Ledger>>,
}

impl HostState {
    pub fn state(&self) -> State {
        State { time: self.time, devices: self.devices.clone(), processes: self.processes.values().cloned().collect() }
    }

    /// A listed process and those that descend from it, which is all that its `kill` ends.
    pub fn family(&self, root: ProcessId) -> impl Iterator<Item = &Process> {
        self.processes.values().filter(move |process| {
            let ancestry = std::iter::successors(Some(process.id), |id| self.processes.get(id)?.ancestor);
            ancestry.take(self.processes.len()).any(|id| id == root)
        })
    }

    /// When the process's last cell or action ended, which outdates its holders. Other events come in the middle of a
    /// script's work, and are no reason to pause the script for a search.
    pub fn last_pause(&self, id: ProcessId) -> Option<Time> {
        let is_pause = |event: &&Event| {
            matches!(event.what, EventKind::Cell { .. } | EventKind::Error { .. } | EventKind::Action { .. })
        };
        self.events.iter().rev().filter(|event| event.process == id).find(is_pause).map(|event| event.time)
    }

    /// `None` also for a process that left the list alive, as after `exec`, or while nobody watched.
    pub fn exit_time(&self, id: ProcessId) -> Option<Time> {
        self.events.iter().rev().find(|one| one.process == id && one.what == EventKind::Exit).map(|exit| exit.time)
    }

    /// The change that turns this state into `state`.
    pub fn diff(&self, state: &State) -> Change {
        let mut change = Change { time: state.time, ..Change::default() };
        change.devices = (state.devices != self.devices).then(|| state.devices.clone());
        let mut unseen: BTreeMap<_, _> = self.processes.iter().collect();
        for process in &state.processes {
            match unseen.remove(&process.id) {
                Some(old) if old == process => {}
                Some(old) if (Process { memory: process.memory.clone(), ..old.clone() }) == *process => {
                    change.memory.push(MemoryChange { id: process.id, memory: process.memory.clone() });
                }
                _ => change.processes.push(process.clone()),
            }
        }
        change.gone = unseen.into_keys().copied().collect();
        change
    }

    pub fn apply(&mut self, record: Record) {
        match record {
            Record::Hello(hello) => self.hello = hello,
            Record::State(state) => self.change(self.diff(&state)),
            Record::Change(change) => self.change(change),
            Record::Event(event) => self.note(event),
            Record::Map { process, map } => drop(self.maps.insert(process, map)),
            Record::Holders { process, holders } => drop(self.holders.insert(process, holders)),
            Record::Owners { process, owners } => drop(self.owners.insert(process, owners)),
            Record::Peak { process, peak } => drop(self.peaks.insert(process, peak)),
            Record::Dropped { .. } | Record::LastPeaks { .. } | Record::End | Record::Other => {}
        }
    }

    /// Starts again from a new stream's `hello`. With no devices or processes left, every timeline gets a fresh point.
    pub fn reconnect(&mut self, hello: Hello) {
        self.hello = hello;
        self.devices = Vec::new();
        self.processes = BTreeMap::new();
        self.left_gpus = BTreeMap::new();
    }

    /// What was not seen from `time` on is a gap in the timelines, and not a flat line.
    pub fn mark_gap(&mut self, time: Time) {
        for timeline in self.timelines.values_mut() {
            timeline.push(Point::total(time, None));
        }
    }

    /// Adds what a server's history has of the time before this viewer was listening.
    pub fn add_history(&mut self, series: Vec<Series>, events: Vec<Event>, gone: Vec<PastProcess>) {
        for one in series {
            self.timelines.entry(one.subject).or_default().merge(one.points);
        }
        for event in events {
            self.note(event);
        }
        for past in gone {
            if self.exited.iter().all(|known| known.id != past.process.id) {
                self.exited.push_back(past.process);
            }
        }
    }

    fn note(&mut self, event: Event) {
        // A probe tells its whole ring to each watcher that connects, so an event may come twice, and late.
        let at = self.events.partition_point(|other| other.time <= event.time);
        if !self.events.range(..at).rev().take_while(|other| other.time == event.time).any(|other| *other == event) {
            self.events.insert(at, event);
        }
        trim_events(&mut self.events, MAX_EVENTS, |event| &event.what);
    }

    fn change(&mut self, change: Change) {
        let set_back = self.time - change.time;
        if set_back > JUMP_SECONDS {
            // Otherwise nothing new would show until the clock had caught up.
            for point in self.timelines.values_mut().flat_map(|timeline| &mut timeline.0) {
                point.time -= set_back;
            }
        }
        self.time = change.time;
        if let Some(devices) = change.devices {
            for device in &devices {
                self.plot(None, Some(device.device), Point::total(self.time, device.used_bytes));
            }
            self.devices = devices;
        }
        for MemoryChange { id, memory } in change.memory {
            if let Some(process) = self.processes.get(&id) {
                self.update(Process { memory, ..process.clone() });
            }
        }
        for process in change.processes {
            self.update(process);
        }
        for id in change.gone {
            self.retire(id);
        }
    }

    fn update(&mut self, process: Process) {
        let id = Some(process.id);
        let before = self.processes.remove(&process.id).map(|old| old.memory).unwrap_or_default();
        for left in before.iter().filter(|old| process.memory.iter().all(|new| new.device != old.device)) {
            self.plot(id, Some(left.device), Point::total(self.time, Some(0)));
        }
        for ledger in &process.memory {
            self.plot(id, Some(ledger.device), Point::of(self.time, ledger));
        }
        self.plot(id, None, Point::total(self.time, process.host_bytes));
        if !process.memory.is_empty() || process.parked.is_some() {
            self.left_gpus.remove(&process.id);
        } else if !before.is_empty() {
            self.left_gpus.insert(process.id, before);
        }
        self.exited.retain(|old| old.id != process.id);
        self.processes.insert(process.id, process);
    }

    fn retire(&mut self, id: ProcessId) {
        let Some(mut process) = self.processes.remove(&id) else { return };
        for device in process.memory.iter().map(|ledger| Some(ledger.device)).chain([None]) {
            self.plot(Some(id), device, Point::total(self.time, Some(0)));
        }
        if let Some(memory) = self.left_gpus.remove(&id) {
            process.memory = memory;
        }
        self.exited.push_back(process);
        if self.exited.len() > MAX_EXITED
            && let Some(oldest) = self.exited.pop_front()
        {
            self.timelines.retain(|subject, _| subject.process != Some(oldest.id));
            self.maps.remove(&oldest.id);
            self.holders.remove(&oldest.id);
            self.owners.remove(&oldest.id);
            self.peaks.remove(&oldest.id);
        }
    }

    fn plot(&mut self, process: Option<ProcessId>, device: Option<u32>, point: Point) {
        self.timelines.entry(Subject { process, device }).or_default().push(point);
    }
}

#[cfg(test)]
mod tests {
    use vramscope_protocol::event::EventKind;

    use super::*;
    use crate::ledger::join_ledger;

    fn state(time: Time, processes: &[(u32, &str, u64)]) -> State {
        let process = |&(pid, name, bytes): &(u32, &str, u64)| Process {
            id: ProcessId { pid, start: 1 },
            name: name.into(),
            memory: vec![join_ledger(0, "GPU-0", Some(bytes), None)],
            ..Process::default()
        };
        State { time, devices: Vec::new(), processes: processes.iter().map(process).collect() }
    }

    #[test]
    fn changes_rebuild_the_state() {
        let mut host_state = HostState::default();
        host_state.apply(Record::State(state(1.0, &[(1, "a", 5), (2, "b", 5), (3, "c", 5), (4, "d", 5)])));
        let next = state(2.0, &[(1, "a", 5), (2, "b", 6), (3, "renamed", 5), (5, "e", 5)]);
        let change = host_state.diff(&next);
        assert_eq!((change.memory.len(), change.processes.len(), change.gone.len()), (1, 2, 1));
        host_state.apply(serde_json::from_str(&Record::Change(change).to_json()).unwrap());
        assert_eq!(host_state.state(), next);
        let exited = Subject { process: Some(ProcessId { pid: 4, start: 1 }), device: Some(0) };
        assert_eq!(host_state.timelines[&exited].at(2.0).unwrap().total_bytes, Some(0));
    }

    #[test]
    fn a_process_that_leaves_its_gpu_as_it_ends_keeps_its_last_reading() {
        let (mut host_state, mut bare) = (HostState::default(), state(2.0, &[(1, "a", 0)]));
        bare.processes[0].memory.clear();
        for state in [state(1.0, &[(1, "a", 5)]), bare, state(3.0, &[])] {
            host_state.apply(Record::State(state));
        }
        assert_eq!(host_state.exited[0].known_bytes(), 5);
    }

    #[test]
    fn events_are_kept_once_and_in_order() {
        let mut host_state = HostState::default();
        for time in [2.0, 1.0, 2.0] {
            host_state.apply(Record::Event(Event { time, process: ProcessId::default(), what: EventKind::Exit }));
        }
        assert_eq!(host_state.events.iter().map(|event| event.time).collect::<Vec<_>>(), [1.0, 2.0]);
    }
}
