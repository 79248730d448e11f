//! The server's live state, and the stream of records that it sends to viewers.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    thread,
    time::{Duration, Instant},
};

use axum::extract::ws::Utf8Bytes;
use tokio::sync::broadcast;
use vramscope_analysis::stream::host_state::HostState;
use vramscope_host::{
    monitor::{KernelNames, Monitor, Sample},
    target::Target,
};
use vramscope_protocol::{
    event::Event,
    owner::Owners,
    problem::{Problem, Result},
    process_id::ProcessId,
    record::{Record, RecordingFile},
};

use crate::history::{History, Recorder};

/// Ten samples a second: a change reaches a viewer within two of them.
pub const PERIOD: Duration = Duration::from_millis(100);
/// How long a sample waits for probes. A busy program yields the GIL within 5 ms.
pub const SAMPLE_TIMEOUT: Duration = Duration::from_millis(40);
/// While nothing changes, an empty change is sent this often, so that viewers know that time passes.
const HEARTBEAT_SECONDS: f64 = 1.0;
/// A viewer this many records behind is skipped ahead to a full state. The records are shared between viewers.
const BACKLOG: usize = 512;
/// Events that wait to go into history. While that cannot be written, more are dropped.
const MAX_UNSAVED: usize = 10_000;

#[derive(Default)]
pub struct Live {
    pub host_state: HostState,
    sockets: BTreeMap<ProcessId, PathBuf>,
    /// For the metrics, which must not wait for a probe.
    pub owners: BTreeMap<ProcessId, Arc<Owners>>,
    unsaved: Vec<Event>,
    /// The full state as viewers get it. After a restart or a network fault, they all come at once.
    state_text: Option<Utf8Bytes>,
    /// Why history is not being written.
    pub history_fault: Option<String>,
    /// Set where the server was started on a recording.
    pub recording_file: Option<RecordingFile>,
    /// What Jupyter has said since the last sample.
    pub new_kernel_names: Option<KernelNames>,
}

impl Live {
    /// Takes a sample in, and returns the records that say what changed.
    pub fn advance(&mut self, sample: Sample) -> Vec<Record> {
        let change = self.host_state.diff(&sample.state);
        let is_news = !change.is_empty() || (change.time - self.host_state.time).abs() >= HEARTBEAT_SECONDS;
        self.unsaved.extend(sample.events.iter().take(MAX_UNSAVED - self.unsaved.len()).cloned());
        let events = sample.events.into_iter().map(Record::Event);
        let records: Vec<_> = is_news.then_some(Record::Change(change)).into_iter().chain(events).collect();
        for record in records.iter().cloned() {
            self.host_state.apply(record);
        }
        self.sockets = sample.sockets;
        self.owners = sample.owners;
        self.state_text = None;
        records
    }

    pub fn target(&self, id: ProcessId) -> Result<Target> {
        let missing = || Problem::not_found(format!("There is no process {id}. It may have exited: list them again."));
        let process = self.host_state.processes.get(&id).ok_or_else(missing)?.clone();
        Ok(Target { process, socket: self.sockets.get(&id).cloned(), devices: self.host_state.devices.clone() })
    }
}

pub struct Hub {
    live: Mutex<Live>,
    feed: broadcast::Sender<Utf8Bytes>,
    /// Set when a recording is served, and nothing is live.
    pub replay: Option<Vec<Utf8Bytes>>,
}

impl Hub {
    /// Starts sampling this host, on a thread that lives as long as the process.
    pub fn watch(read_only: bool) -> Arc<Self> {
        let mut monitor = Monitor::default();
        let mut live = Live::default();
        live.host_state.hello = monitor.hello();
        live.host_state.hello.read_only = read_only;
        live.advance(monitor.sample(5 * SAMPLE_TIMEOUT));
        let hub = Arc::new(Self { live: Mutex::new(live), feed: broadcast::Sender::new(BACKLOG), replay: None });
        let fed = hub.clone();
        thread::spawn(move || {
            loop {
                let next = Instant::now() + PERIOD;
                if let Some(names) = fed.live().new_kernel_names.take() {
                    monitor.kernel_names = names;
                }
                let sample = monitor.sample(SAMPLE_TIMEOUT);
                // Sent under the lock, so that no record falls between a new viewer's state and its feed.
                let mut live = fed.live();
                for record in &live.advance(sample) {
                    let _ = fed.feed.send(record.to_json().into());
                }
                drop(live);
                thread::sleep(next.saturating_duration_since(Instant::now()));
            }
        });
        hub
    }

    pub fn keep_history(self: &Arc<Self>, history: History, limit_bytes: u64) {
        let (source, told) = (self.clone(), self.clone());
        let take = move |write: &mut dyn FnMut(&HostState, Vec<Event>)| {
            let Live { host_state, unsaved, .. } = &mut *source.live();
            write(host_state, std::mem::take(unsaved));
        };
        let tell = move |fault: Option<String>| {
            if std::mem::replace(&mut told.live().history_fault, fault.clone()) != fault {
                tracing::warn!("{}", fault.as_deref().unwrap_or("History is being written again."));
            }
        };
        Recorder::start(history, limit_bytes, take, tell);
    }

    /// Serves a recording. The routes show its last moment.
    pub fn replay(records: Vec<Record>) -> Arc<Self> {
        let replay = Some(records.iter().chain([&Record::End]).map(|record| record.to_json().into()).collect());
        let mut live = Live::default();
        for record in records {
            live.host_state.apply(record);
        }
        live.host_state.hello.read_only = true;
        Arc::new(Self { live: Mutex::new(live), feed: broadcast::Sender::new(1), replay })
    }

    pub fn live(&self) -> MutexGuard<'_, Live> {
        self.live.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The full state now, and every record after it.
    pub fn subscribe(&self) -> (Utf8Bytes, broadcast::Receiver<Utf8Bytes>) {
        let Live { host_state, state_text, .. } = &mut *self.live();
        let text = state_text.get_or_insert_with(|| Record::State(host_state.state()).to_json().into());
        (text.clone(), self.feed.subscribe())
    }
}
