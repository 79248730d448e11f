//! The evidence of an out-of-memory error. It is a recording, so `vramscope open` shows it as it does any other.

use std::{
    collections::BTreeSet,
    fs::OpenOptions,
    io::{self, BufWriter, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use rustix::fs::{Access, access};
use vramscope_analysis::ledger::{join_ledger, with_unattributed};
use vramscope_protocol::{
    Time,
    event::{Event, EventKind},
    finding::Finding,
    holder::Holders,
    ledger::Ledger,
    owner::Owners,
    process::Process,
    process_id::ProcessId,
    record::{Change, FORMAT_VERSION, Hello, MemoryChange, Record, State},
};
use vramscope_system::{datadir, names};

use crate::{engine::Engine, program::Program};

/// The devices, this process, and then its neighbours.
pub fn state(engine: &mut Engine, program: &dyn Program, id: ProcessId, name: Option<String>) -> State {
    let own = names::describe(id);
    let own =
        Process { memory: engine.ledgers(program), attached: true, name: name.unwrap_or(own.name.clone()), ..own };
    let mut state = State { time: vramscope_system::now(), devices: Vec::new(), processes: vec![own] };
    if let Some(nvml) = engine.loaded_nvml() {
        let pids: BTreeSet<u32> = nvml.cards().iter().flat_map(|card| card.usage.keys().copied()).collect();
        let others = pids
            .into_iter()
            .filter(|pid| *pid != id.pid && nvml.may_use_gpu(*pid))
            .filter_map(vramscope_system::identify);
        state.processes.extend(others.map(|other| {
            let ledgers =
                nvml.usage_of(other.pid).map(|(device, bytes)| join_ledger(device.device, &device.uuid, bytes, None));
            // Other users' command lines stay out of a file that may be attached to a bug report.
            Process { memory: ledgers.collect(), command: String::new(), ..names::describe(other) }
        }));
        state.devices = nvml.cards().iter().map(|card| with_unattributed(&card.device, &state.processes)).collect();
    }
    state
}

/// A new file's name, in the first directory that can be written.
pub fn place(id: ProcessId, time: Time) -> Option<PathBuf> {
    let is_usable =
        |directory: &PathBuf| datadir::make(directory).is_ok() && access(directory, Access::WRITE_OK).is_ok();
    let name = format!("oom-{:.0}-{}.jsonl", 1000.0 * time, id.pid);
    datadir::evidence_directories().into_iter().find(is_usable).map(|directory| directory.join(name))
}

fn append(file: &Path, is_new: bool, records: impl IntoIterator<Item = Record>) -> io::Result<()> {
    let mut sink = BufWriter::new(OpenOptions::new().append(true).create_new(is_new).mode(0o600).open(file)?);
    records.into_iter().try_for_each(|record| writeln!(sink, "{}", record.to_json()))?;
    sink.flush()
}

pub fn write(
    file: &Path,
    finding: &Finding,
    state: State,
    engine: &Engine,
    events: Vec<(Time, EventKind)>,
    owners: Owners,
) -> io::Result<()> {
    let (process, time) = (state.processes[0].id, state.time);
    let hello = Hello {
        format_version: FORMAT_VERSION,
        host: vramscope_system::host_name(),
        recording: Some(format!("{} ran out of memory", state.processes[0].name)),
        focus: Some(process),
        ..Hello::default()
    };
    let index_of = |uuid: &str| state.devices.iter().find(|device| device.uuid == uuid).map(|device| device.device);
    let mut map = engine.reader.map();
    for part in &mut map.devices {
        part.device = index_of(&part.uuid).unwrap_or(part.device);
    }

    let mut records = vec![Record::Hello(hello)];
    let start = engine.recent.ledgers.front().map_or(time - 1.0, |(start, _)| *start);
    records.push(Record::State(State { time: start, ..state.clone() }));
    for (time, ledgers) in &engine.recent.ledgers {
        let indexed = ledgers.iter().map(|l| Ledger { device: index_of(&l.uuid).unwrap_or(l.device), ..l.clone() });
        let memory = vec![MemoryChange { id: process, memory: indexed.collect() }];
        records.push(Record::Change(Change { time: *time, memory, ..Change::default() }));
    }
    let events = events.into_iter().chain([(time, EventKind::Finding { finding: finding.clone().into() })]);
    records.push(Record::State(state));
    records.extend(events.map(|(time, what)| Record::Event(Event { time, process, what })));
    records.push(Record::Map { process, map });
    records.push(Record::Owners { process, owners });
    append(file, true, records)?;
    datadir::prune_evidence();
    Ok(())
}

/// A `revised` verdict has the time of the first, and takes its place.
pub fn complete(
    file: &Path,
    process: ProcessId,
    holders: Option<&Holders>,
    revised: Option<&Finding>,
) -> io::Result<()> {
    let event = |finding: &Finding| {
        let what = EventKind::Finding { finding: finding.clone().into() };
        Record::Event(Event { time: finding.time.unwrap_or_default(), process, what })
    };
    let holders = holders.map(|holders| Record::Holders { process, holders: holders.clone() });
    append(file, false, revised.map(event).into_iter().chain(holders))
}
