//! The server's live state, and the stream of records that it sends to viewers.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError},
    thread,
    time::Instant,
};

use axum::extract::ws::Utf8Bytes;
use tokio::sync::broadcast;
use vramscope_analysis::{idle::Activity, stream::host_state::HostState};
use vramscope_host::{
    live::{Live, PERIOD, SAMPLE_TIMEOUT},
    monitor::{KernelNames, Monitor, Sample},
    target::Target,
};
use vramscope_protocol::{
    event::Event,
    peak::Peak,
    problem::Result,
    process_id::ProcessId,
    record::{Record, RecordingFile},
};
use vramscope_store::history::{History, Recorder};

/// A viewer this many records behind is skipped ahead to a full state. The records are shared between viewers.
const BACKLOG: usize = 512;
/// Events that wait to go into history. While that cannot be written, more are dropped.
const MAX_UNSAVED: usize = 10_000;

/// What the sampling thread, the history thread and the routes share.
#[derive(Default)]
pub struct Shared {
    pub live: Live,
    unsaved: Vec<Event>,
    /// The full state as viewers get it. After a restart or a network fault, they all come at once.
    state_text: Option<Utf8Bytes>,
    /// Why history is not being written.
    pub history_fault: Option<String>,
    /// Set where the server was started on a recording.
    pub recording_file: Option<RecordingFile>,
    /// What Jupyter has said since the last sample.
    pub new_kernel_names: Option<KernelNames>,
    /// Whether `serve --rescue` has any process that it could act on.
    pub offers_room: bool,
}

impl Shared {
    fn advance(&mut self, sample: Sample) -> Vec<Record> {
        self.unsaved.extend(sample.events.iter().take(MAX_UNSAVED - self.unsaved.len()).cloned());
        self.state_text = None;
        self.live.advance(sample)
    }
}

pub struct Hub {
    shared: Mutex<Shared>,
    feed: broadcast::Sender<Utf8Bytes>,
    /// Set if history is kept.
    history: OnceLock<History>,
    /// Set when a recording is served, and nothing is live.
    pub replay: Option<Vec<Utf8Bytes>>,
}

impl Hub {
    /// Starts sampling this host, on a thread that lives as long as the process.
    pub fn watch(read_only: bool) -> Arc<Self> {
        let mut monitor = Monitor::default();
        let mut shared = Shared::default();
        shared.live.host_state.hello = monitor.hello();
        shared.live.host_state.hello.read_only = read_only;
        shared.advance(monitor.sample(5 * SAMPLE_TIMEOUT));
        let hub = Arc::new(Self {
            shared: Mutex::new(shared),
            feed: broadcast::Sender::new(BACKLOG),
            history: OnceLock::new(),
            replay: None,
        });
        let fed = hub.clone();
        thread::spawn(move || {
            loop {
                let next = Instant::now() + PERIOD;
                if let Some(names) = fed.shared().new_kernel_names.take() {
                    monitor.kernel_names = names;
                }
                monitor.offers_room = fed.shared().offers_room;
                let sample = monitor.sample(SAMPLE_TIMEOUT);
                // Sent under the lock, so that no record falls between a new viewer's state and its feed.
                let mut shared = fed.shared();
                for record in &shared.advance(sample) {
                    let _ = fed.feed.send(record.to_json().into());
                }
                drop(shared);
                thread::sleep(next.saturating_duration_since(Instant::now()));
            }
        });
        hub
    }

    pub fn keep_history(self: &Arc<Self>, history: History, limit_bytes: u64) {
        let hub = self.clone();
        self.history.get_or_init(|| history.clone());
        thread::spawn(move || hub.follow_peaks());
        let (source, told) = (self.clone(), self.clone());
        let take = move |write: &mut dyn FnMut(&HostState, Vec<Event>)| {
            let Shared { live: Live { host_state, .. }, unsaved, .. } = &mut *source.shared();
            write(host_state, std::mem::take(unsaved));
        };
        let tell = move |fault: Option<String>| {
            if std::mem::replace(&mut told.shared().history_fault, fault.clone()) != fault {
                tracing::warn!("{}", fault.as_deref().unwrap_or("History is being written again."));
            }
        };
        Recorder::start(history, limit_bytes, take, tell);
    }

    /// Stores each step that a probe records, whoever asked for the step, while the process is still there to give it.
    fn follow_peaks(&self) {
        let mut seen = BTreeMap::new();
        loop {
            let times: BTreeMap<_, _> = self
                .shared()
                .live
                .host_state
                .processes
                .values()
                .filter_map(|process| Some((process.id, process.peak_time?)))
                .collect();
            for (id, _) in times.iter().filter(|(id, time)| seen.get(*id) != Some(*time)) {
                if let Ok(peak) = self.target(*id).and_then(|target| target.last_peak()) {
                    self.keep_peak(*id, &peak);
                }
            }
            seen = times;
            thread::sleep(PERIOD);
        }
    }

    pub fn keep_peak(&self, id: ProcessId, peak: &Peak) {
        if let Some(Err(error)) = self.history.get().map(|history| history.keep_peak(id, peak)) {
            tracing::warn!("The step of PID {} was not stored in history: {error:#}.", id.pid);
        }
    }

    /// Serves a recording. The routes show its last moment.
    pub fn replay(records: Vec<Record>) -> Arc<Self> {
        let replay = Some(records.iter().chain([&Record::End]).map(|record| record.to_json().into()).collect());
        let mut shared = Shared::default();
        for record in records {
            shared.live.host_state.apply(record);
        }
        shared.live.host_state.hello.read_only = true;
        Arc::new(Self { shared: Mutex::new(shared), feed: broadcast::Sender::new(1), history: OnceLock::new(), replay })
    }

    pub fn target(&self, id: ProcessId) -> Result<Target> {
        self.shared().live.target(id)
    }

    pub fn activity(&self, id: ProcessId) -> Activity {
        self.shared().live.host_state.processes.get(&id).map_or(Activity::Unknown, |one| Activity::seen(one.idle_since))
    }

    pub fn shared(&self) -> MutexGuard<'_, Shared> {
        self.shared.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The full state now, and every record after it.
    pub fn subscribe(&self) -> (Utf8Bytes, broadcast::Receiver<Utf8Bytes>) {
        let Shared { live: Live { host_state, .. }, state_text, .. } = &mut *self.shared();
        let text = state_text.get_or_insert_with(|| Record::State(host_state.state()).to_json().into());
        (text.clone(), self.feed.subscribe())
    }
}
