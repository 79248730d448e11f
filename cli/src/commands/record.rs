//! `vramscope record`: the live stream, with the maps and owners that a page would ask for, written to a file.

use std::{
    collections::BTreeMap,
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use vramscope_host::{
    live::{Live, PERIOD, SAMPLE_TIMEOUT},
    monitor::Monitor,
    target::Target,
};
use vramscope_protocol::{
    ledger::Ledger,
    process_id::ProcessId,
    record::{Hello, Record},
};
use vramscope_store::recording::Writer;

use crate::{arguments, output::remark};

/// Maps are most of a recording, so a process's is taken at most this often. The file is flushed as often.
const DETAIL_PERIOD: Duration = Duration::from_secs(1);

/// What a process looked like when its details were last asked for, and the thread that asks.
#[derive(Default)]
struct Details {
    seen: Option<(Vec<Ledger>, Option<bool>, usize)>,
    asking: Option<JoinHandle<Vec<Record>>>,
}

pub fn record(options: arguments::Record) -> Result<()> {
    let is_interrupted = super::catch_interrupts()?;
    let mut writer = Writer::create(&options.file)?;
    let mut monitor = Monitor::default();
    monitor.is_recording = true;
    let hello = monitor.hello();
    if let Some(notice) = &hello.notice {
        remark(notice);
    }
    let label = options.label.unwrap_or_else(|| format!("Recorded on {}", hello.host));
    let mut live = Live::default();
    let events = live
        .advance(monitor.sample(5 * SAMPLE_TIMEOUT))
        .into_iter()
        .filter(|record| matches!(record, Record::Event(_)));
    let mut records =
        vec![Record::Hello(Hello { recording: Some(label), ..hello }), Record::State(live.host_state.state())];
    records.extend(events);
    remark(format!("Recording to {}. Ctrl-C stops.", options.file.display()));

    let failed = |error| anyhow!("The recording stopped: {error}. You can still open {}.", options.file.display());
    let (started, mut detailed) = (Instant::now(), None::<Instant>);
    let mut details: BTreeMap<ProcessId, Details> = BTreeMap::new();
    loop {
        let next = Instant::now() + PERIOD;
        records.drain(..).try_for_each(|record| writer.write(&record)).map_err(failed)?;
        if is_interrupted() || options.duration.is_some_and(|duration| started.elapsed() >= duration) {
            return writer.flush().map_err(failed);
        }
        if detailed.is_none_or(|last| last.elapsed() >= DETAIL_PERIOD) {
            detailed = Some(Instant::now());
            details.retain(|id, _| live.host_state.processes.contains_key(id));
            for process in live.host_state.processes.values().filter(|process| process.attached) {
                let entry = details.entry(process.id).or_default();
                let events = live.host_state.events.iter().filter(|event| event.process == process.id).count();
                let now = Some((process.memory.clone(), process.cell_running, events));
                if entry.asking.is_none() && entry.seen != now {
                    let target = live.target(process.id)?;
                    let holders = options.holders && process.cell_running == Some(false);
                    *entry = Details { seen: now, asking: Some(thread::spawn(move || ask(&target, holders))) };
                }
            }
            writer.flush().map_err(failed)?;
        }
        thread::sleep(next.saturating_duration_since(Instant::now()));
        records = live.advance(monitor.sample(SAMPLE_TIMEOUT));
        let finished = details.values_mut().filter_map(|entry| entry.asking.take_if(|thread| thread.is_finished()));
        records.extend(finished.flat_map(|thread| thread.join().unwrap_or_default()));
    }
}

pub fn ask(target: &Target, with_holders: bool) -> Vec<Record> {
    let process = target.process.id;
    let map = target.map().ok().map(|map| Record::Map { process, map });
    let holders = with_holders.then(|| target.holders(target.process.default_device()).ok()).flatten();
    let owners = target.owners().ok().filter(|found| !found.devices.is_empty());
    map.into_iter()
        .chain(owners.map(|owners| Record::Owners { process, owners }))
        .chain(holders.map(|holders| Record::Holders { process, holders }))
        .collect()
}
