//! The probe inside a watched process: one thread for its socket, one for rescues, and one worker for all else.
//!
//! It creates no context, takes no signal, bounds its queues, and turns itself off if it fails.
//! No lock here may be waited for while the GIL is held, except that of `ProbeState`.

mod actions;
mod budget;
mod cells;
mod counters;
mod descriptors;
mod diagnostics;
mod engine;
mod evidence;
mod first_step;
mod idle;
mod job;
mod last_refusal;
mod oom;
mod oom_state;
mod own_memory;
mod owners;
mod peak_state;
mod peaks;
mod program;
mod reader;
mod recent;
mod rescue;
mod rescue_state;
mod scan;
mod signals;
mod socket;
mod spill;
mod state;
mod storage;
mod swap;
mod voice;
mod worker;

use std::{
    cell::Cell,
    fs::File,
    panic::{AssertUnwindSafe, catch_unwind},
    path::PathBuf,
    sync::{
        Mutex, MutexGuard, OnceLock, PoisonError,
        atomic::{AtomicBool, Ordering::SeqCst},
        mpsc::{self, SyncSender, TrySendError},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use actions::Caller;
pub use budget::holding_gil;
pub use counters::{Counters, find_counters, read_counters};
pub use diagnostics::init_diagnostics;
use engine::Engine;
use job::Job;
pub use oom::Explanation;
pub use own_memory::{read_scattered, read_words};
pub use owners::seen_bytes;
pub use program::{
    Activity, CountersAddress, Keep, LibraryUsage, Named, Program, Releases, SearchQuery, Searched, Shown, Spared,
    Storages,
};
pub use signals::with_signals_blocked;
pub use state::{ProbeState, SafePoints};
pub use storage::DataPointer;
pub use vramscope_analysis::plans::Moment;
use vramscope_protocol::{
    action::{Action, ActionRequest},
    device::DeviceRef,
    holder::Holders,
    ledger::Ledger,
    owner::Owners,
    problem::{Problem, Result},
    process_id::ProcessId,
    wire::Status,
};
use vramscope_render::overview::Overview;
use vramscope_system::{idle_note::IdleNote, park_note, wait_until};

/// One for each watcher, and then some for actions.
const MAX_JOBS: usize = descriptors::MAX_SOCKETS + 16;
/// How long exit waits for the worker. Past that it is stuck in the driver, where it can do no harm.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);
/// How long exit waits for a watcher to fetch the report of an action that it is following.
const REPORT_TIMEOUT: Duration = Duration::from_millis(500);
const EXIT_POLL_PERIOD: Duration = Duration::from_micros(200);

pub struct Probe {
    program: Box<dyn Program>,
    path: PathBuf,
    /// While this file exists, the process is parked.
    note: PathBuf,
    pid: u32,
    voice: Option<voice::Voice>,
    rescue_voice: Option<voice::Voice>,
    attendant: OnceLock<thread::Thread>,
    /// As it was last written.
    idle_note: Mutex<Option<IdleNote>>,
    state: Mutex<ProbeState>,
    engine: parking_lot::Mutex<Engine>,
    jobs: SyncSender<Job>,
    /// Held by the socket thread while it does what must not follow `stop`.
    listening: Mutex<()>,
    /// Actions that have cancelled tasks, and wait for them to end.
    settling: Mutex<Vec<(state::Entry, engine::Settling)>>,
    has_queued: AtomicBool,
    stopping: AtomicBool,
    worker: Mutex<Option<JoinHandle<()>>>,
}

thread_local! {
    /// A finalizer that an action runs may call back into the probe.
    static IN_ENGINE: Cell<bool> = const { Cell::new(false) };
}

impl Probe {
    /// A probe is never freed: a forked child could not tell which of its locks are held.
    pub fn start(program: Box<dyn Program>) -> Result<&'static Self> {
        let failed = |error: std::io::Error| Problem::refused(format!("The probe could not start: {error}."));
        let process = vramscope_system::identify(std::process::id())
            .ok_or_else(|| Problem::refused("The probe needs /proc. Mount it."))?;
        let path = vramscope_system::rundir::path().join(format!("{process}.sock"));
        let (jobs, inbox) = mpsc::sync_channel(MAX_JOBS);
        let (outbox, answers) = mpsc::channel();
        log::info!("probe {} starts, at {}", env!("CARGO_PKG_VERSION"), path.display());
        let probe: &'static Self = Box::leak(Box::new(Self::new(program, process, path, jobs)));
        let mut body = move || probe.work(&inbox, &outbox);
        let (started, listens) = mpsc::channel();
        spawn("vramscope-sock", move || socket::serve(probe, &started, &answers)).map_err(failed)?;
        listens.recv().map_err(|error| failed(std::io::Error::other(error)))??;
        let worker = spawn("vramscope-work", move || probe.program.run_worker(&mut body));
        *lock(&probe.worker) = Some(worker.map_err(failed).inspect_err(|_| probe.stop())?);
        probe.start_rescue().map_err(failed).inspect_err(|_| probe.stop())?;
        Ok(probe)
    }

    fn new(program: Box<dyn Program>, process: ProcessId, path: PathBuf, jobs: SyncSender<Job>) -> Self {
        let mut state = ProbeState::default();
        state.process = process;
        let launched = vramscope_system::jobs::place(|name| std::env::var(name).ok(), 0);
        state.has_other_ranks = launched.has_other_ranks();
        Self {
            program,
            note: park_note::beside(&path),
            path,
            pid: process.pid,
            voice: voice::Voice::if_wanted(),
            rescue_voice: voice::Voice::unless_quiet(),
            attendant: OnceLock::new(),
            idle_note: Mutex::default(),
            state: Mutex::new(state),
            engine: parking_lot::Mutex::default(),
            jobs,
            listening: Mutex::default(),
            settling: Mutex::default(),
            has_queued: AtomicBool::new(false),
            stopping: AtomicBool::new(false),
            worker: Mutex::default(),
        }
    }

    /// False in a forked child, which has this memory but none of the threads.
    pub fn is_ours(&self) -> bool {
        self.pid == std::process::id()
    }

    pub fn is_parked(&self) -> bool {
        self.note.exists()
    }

    /// Whether a wake has failed, and its GPU state is gone.
    pub fn is_lost(&self) -> bool {
        File::open(&self.note).is_ok_and(|file| park_note::read(&file).is_lost)
    }

    fn judge_idleness(&self) {
        let (is_parked, mut state) = (self.is_parked(), self.state());
        let was_parked = std::mem::replace(&mut state.was_parked, is_parked);
        if is_parked && !was_parked {
            self.wake_attendant();
        }
        // A process that was woken is about to work, and must not be parked again first.
        let has_woken = was_parked && !is_parked;
        let is_working = state.cell_running || has_woken || !state.rescue.held.is_empty();
        state.idle.observe(is_working);
        if !is_parked && state.idle.wants_counters() {
            let _ = self.submit(Job::Count);
        }
        drop(state);
        self.publish_idleness();
    }

    fn expire_plans(&self) {
        if self.state().expire_plans() {
            let _ = self.submit(Job::Tidy);
        }
    }

    pub fn state(&self) -> MutexGuard<'_, ProbeState> {
        lock(&self.state)
    }

    /// Stops the worker and waits for it, since it would abort the program if it entered Python during its shutdown.
    /// The socket thread enters nothing, and ends with the process.
    pub fn stop(&self) {
        log::info!("probe stops");
        self.state()
            .refuse_waiting(&Problem::refused("The program ended before the action could run. Nothing was touched."));
        wait_until(REPORT_TIMEOUT, EXIT_POLL_PERIOD, || !self.state().owes_report());
        let listening = lock(&self.listening);
        self.stopping.store(true, SeqCst);
        let _ = std::fs::remove_file(&self.path);
        drop(listening);
        self.publish_idleness();
        self.report_at_exit();
        let _ = self.jobs.try_send(Job::Stop);
        if let Some(worker) = lock(&self.worker).take()
            && wait_until(EXIT_TIMEOUT, EXIT_POLL_PERIOD, || worker.is_finished())
        {
            let _ = worker.join();
        }
    }

    /// Not once it has stopped, as the interpreter may be gone by then.
    fn ask_for_gil(&self) {
        let _alone = lock(&self.listening);
        if !self.is_stopping() {
            self.program.ask_for_gil();
        }
    }

    fn is_stopping(&self) -> bool {
        self.stopping.load(SeqCst)
    }

    fn submit(&self, job: Job) -> Result<()> {
        self.jobs.try_send(job).map_err(|error| match error {
            TrySendError::Full(_) => Problem::busy("The probe's queue is full, so the request was dropped. Try again."),
            TrySendError::Disconnected(_) => Problem::refused("The probe has stopped."),
        })
    }

    fn with_engine<T>(&self, work: impl FnOnce(&mut Engine, &dyn Program) -> Result<T>) -> Result<T> {
        self.try_engine(None, work)
    }

    /// Runs `work` alone on the engine, if that is free within `timeout`.
    fn try_engine<T>(
        &self,
        timeout: Option<Duration>,
        work: impl FnOnce(&mut Engine, &dyn Program) -> Result<T>,
    ) -> Result<T> {
        if let Some(why) = &self.state().failure {
            return Err(Problem::refused(why));
        }
        if IN_ENGINE.replace(true) {
            return Err(Problem::refused(
                "vramscope was called from a finalizer that vramscope itself is running. Call vramscope later.",
            ));
        }
        let outcome = self.catch_fault(|| {
            let mut engine = match timeout {
                Some(timeout) => {
                    self.engine.try_lock_for(timeout).ok_or_else(|| Problem::busy("The probe is busy. Try again."))?
                }
                None => self.engine.lock(),
            };
            // A call into the driver would block until it is woken, and might hold the GIL meanwhile.
            if self.is_parked() {
                return Err(Problem::refused(format!(
                    "The process is parked. `vramscope wake {}` wakes it, or says who has the memory that it needs.",
                    self.pid
                )));
            }
            engine.owner_reader.has_safe_points = self.state().safe_points != SafePoints::Never;
            work(&mut engine, &*self.program)
        });
        IN_ENGINE.set(false);
        outcome
    }

    /// A panic turns the probe off, and the program goes on.
    fn catch_fault<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
            let why = format!(
                "The probe turned itself off after an internal error ({}). Please report it.",
                diagnostics::describe_panic(&*panic)
            );
            log::error!("{why}");
            self.state().fail(why.clone());
            Err(Problem::refused(why))
        })
    }

    /// Whether `safe_point` has work to do. It is cheap enough for an inner loop.
    pub fn wants_safe_point(&self) -> bool {
        self.has_queued.load(SeqCst) || self.state().oom.wants_holders()
    }

    /// Does an action that the program asks of itself. One that failed is an error.
    pub fn act(&self, request: ActionRequest, on_main_thread: bool) -> Result<Action> {
        let id = self.state().open(request, None)?;
        self.run(&id, Caller::Program, if on_main_thread { Moment::Chosen } else { Moment::Aside });
        // The worker may now have swapped memory to look after.
        let _ = self.submit(Job::Attend);
        let mut report = self.state().action(&id)?;
        report.error.take().map_or(Ok(report), Err)
    }

    /// Searches for the program itself.
    pub fn holders(&self, device: Option<DeviceRef>, on_main_thread: bool) -> Result<Holders> {
        let context =
            self.context(Caller::Program, if on_main_thread { Moment::Chosen } else { self.expected_moment() });
        self.with_engine(|engine, program| engine.holders(program, device, context))
    }

    /// All that `%vram` shows. With no device given, that is every GPU in use or, if there is none, `cpu`.
    pub fn overview(&self, device: Option<DeviceRef>, all: bool) -> Result<Overview> {
        let mut ledgers = self.ledgers()?;
        let holders = self.holders(device.clone().or(ledgers.is_empty().then_some(DeviceRef::Cpu)), true)?;
        ledgers.retain(|ledger| device.as_ref().is_none_or(|device| device.names(ledger.device, &ledger.uuid)));
        if let Some(device) = device.filter(|device| ledgers.is_empty() && *device != DeviceRef::Cpu) {
            return Err(device.unused());
        }
        let map = self.with_engine(|engine, _| Ok(engine.reader.map()))?;
        let Status { events, leaks, .. } = self.state().status(0);
        Ok(Overview { ledgers, holders, map, events: events.into_iter().map(|(_, what)| what).collect(), leaks, all })
    }

    pub fn owners(&self) -> Result<Owners> {
        self.with_engine(|engine, program| Ok(engine.owners(program, &[])))
    }

    pub fn ledgers(&self) -> Result<Vec<Ledger>> {
        self.with_engine(|engine, program| Ok(engine.ledgers(program)))
    }
}

fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> std::io::Result<JoinHandle<()>> {
    with_signals_blocked(|| thread::Builder::new().name(name.into()).spawn(body))
}

/// A poisoned lock is no reason to take the program down.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests;
