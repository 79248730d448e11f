//! `vramscope record`: the live stream, with the maps, owners and steps that a page would ask for, written to a file.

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
    Time,
    event::EventKind,
    finding::FindingKind,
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
    seen: Option<(Vec<Ledger>, Option<bool>, Option<Time>)>,
    /// The time of the last leak or action, and of the last recorded step.
    news_time: Option<Time>,
    peak_time: Option<Time>,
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
                let own = || live.host_state.events.iter().rev().filter(|event| event.process == process.id);
                let seen = Some((process.memory.clone(), process.cell_running, own().next().map(|event| event.time)));
                let peak_time = process.peak_time;
                if entry.asking.is_none() && (entry.seen != seen || entry.peak_time != peak_time) {
                    let news_time = own().find(|event| calls_for_search(&event.what)).map(|event| event.time);
                    let has_new_peak = peak_time != entry.peak_time;
                    let is_due = process
                        .cell_running
                        .map_or(has_new_peak || news_time != entry.news_time, |is_running| !is_running);
                    let (target, with_holders) = (live.target(process.id)?, options.holders && is_due);
                    let asking = thread::spawn(move || {
                        let peak = has_new_peak.then(|| target.last_peak().ok()).flatten();
                        let peak = peak.map(|peak| Record::Peak { process: target.process.id, peak: peak.into() });
                        ask(&target, with_holders).into_iter().chain(peak).collect()
                    });
                    *entry = Details { seen, news_time, peak_time, asking: Some(asking) };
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

/// A search pauses a script, so a script is searched only when its holders explain something.
fn calls_for_search(event: &EventKind) -> bool {
    match event {
        EventKind::Finding { finding } => finding.kind == FindingKind::Leak,
        other => matches!(other, EventKind::Action { .. }),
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
