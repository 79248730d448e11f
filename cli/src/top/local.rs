//! This host, sampled with no server, and recordings.

use std::{
    path::Path,
    sync::{Arc, Mutex, PoisonError, mpsc::Sender},
    thread,
    time::Duration,
};

use anyhow::bail;
use rustix::process::Signal;
use vramscope_analysis::stream::playback::Playback;
use vramscope_host::{
    live::SAMPLE_TIMEOUT,
    monitor::Monitor,
    runner::{ActionRunner, Requester, Unfinished},
    target::Target,
};
use vramscope_protocol::{
    action::{Action, ActionRequest},
    device::DeviceRef,
    holder::Holders,
    map::Map,
    owner::Owners,
    peak::{Peak, PeakRequest},
    problem::{Problem, Result},
    process_id::ProcessId,
    record::Record,
};
use vramscope_render::process::departure;
use vramscope_render::shell::quote_path;
use vramscope_store::{files::Contents, history::History, recording};

use super::{
    host::{Feed, Host},
    source::{Message, Source},
};

/// The first picture does not wait for probes, so the second comes soon.
const FIRST_PAUSE: Duration = Duration::from_millis(100);

struct Local {
    targets: Mutex<Vec<Target>>,
    runner: ActionRunner,
}

impl Local {
    fn sample(&self, monitor: &mut Monitor, timeout: Duration) -> Vec<Record> {
        let sample = monitor.sample(timeout);
        *self.targets.lock().unwrap_or_else(PoisonError::into_inner) =
            sample.state.processes.iter().map(|process| sample.target(process)).collect();
        [Record::State(sample.state)].into_iter().chain(sample.events.into_iter().map(Record::Event)).collect()
    }

    fn target(&self, id: ProcessId) -> Result<Target> {
        let found = self
            .targets
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .iter()
            .find(|target| target.process.id == id)
            .cloned();
        found.ok_or_else(|| Problem::not_found(departure(&format!("PID {}", id.pid), !vramscope_system::is_alive(id))))
    }
}

impl Source for Local {
    fn holders(&self, id: ProcessId, device: Option<DeviceRef>) -> Result<Holders> {
        self.target(id)?.holders(device)
    }

    fn owners(&self, id: ProcessId) -> Result<Owners> {
        self.target(id)?.owners()
    }

    fn map(&self, id: ProcessId) -> Result<Map> {
        self.target(id)?.map()
    }

    fn peak(&self, id: ProcessId, go_on: &dyn Fn() -> bool) -> Result<Peak> {
        self.target(id)?.peak(PeakRequest::default(), go_on).inspect(|peak| History::new(None).offer_peak(id, peak))
    }

    fn last_peak(&self, id: ProcessId) -> Result<Peak> {
        self.target(id)?.last_peak()
    }

    fn attach(&self, id: ProcessId) -> Result<()> {
        self.target(id)?.check_permission()?;
        vramscope_host::attach::in_child(id.pid).map(drop)
    }

    fn act(&self, id: ProcessId, request: ActionRequest, go_on: &dyn Fn(&Action) -> bool) -> Result<Action> {
        self.runner.perform(
            &self.target(id)?,
            request,
            &Requester::new("vramscope top"),
            go_on,
            Unfinished::IsCancelled,
        )
    }

    fn signal(&self, id: ProcessId, signal: Signal) -> Result<()> {
        vramscope_host::kill::signal(&self.target(id)?, signal)
    }
}

/// With no GPU and no probe there is nothing to show, so it plays the built-in recording unless `is_forced`.
pub fn open(interval: Duration, is_forced: bool, sender: Sender<Message>) -> anyhow::Result<Host> {
    let mut monitor = Monitor::default();
    let local = Arc::new(Local { targets: Mutex::default(), runner: ActionRunner::new(History::new(None)) });
    let mut host = Host::new(Feed::Local, Some(local.clone()));
    host.state.hello = monitor.hello();
    host.advance(local.sample(&mut monitor, Duration::ZERO));
    if host.state.devices.is_empty() && host.state.processes.is_empty() && !is_forced {
        let mut records = recording::demo()?.records;
        if let Some(Record::Hello(hello)) = records.first_mut() {
            hello.recording = Some("No GPU here, so this is a recording".into());
        }
        return Ok(play(0, records, interval, sender));
    }
    thread::spawn(move || {
        for pause in [FIRST_PAUSE].into_iter().chain(std::iter::repeat(interval)) {
            thread::sleep(pause);
            if sender.send(Message::Sample(0, local.sample(&mut monitor, 5 * SAMPLE_TIMEOUT))).is_err() {
                break;
            }
        }
    });
    Ok(host)
}

pub fn open_recording(at: usize, path: &Path, interval: Duration, sender: Sender<Message>) -> anyhow::Result<Host> {
    let Contents::Recording(recording) = crate::input::read_file(path)? else {
        bail!("{0} is not a recording. Run `vramscope report {0}` or `vramscope explain {0}`.", quote_path(path));
    };
    Ok(play(at, recording.records, interval, sender))
}

fn play(at: usize, records: Vec<Record>, interval: Duration, sender: Sender<Message>) -> Host {
    let playback = Playback::new(records);
    let start = playback.range.0;
    let mut host = Host::new(Feed::Recording(playback, start, interval.as_secs_f64()), None);
    host.advance(Vec::new());
    thread::spawn(move || while (thread::sleep(interval), sender.send(Message::Sample(at, Vec::new()))).1.is_ok() {});
    host
}
