//! The probe inside a watched process: one thread for its socket, one worker for all else.
//!
//! It is a guest. It creates no context, takes no signal, bounds its queues, and turns itself off if it fails.
//! No lock here may be waited for while the interpreter is held, except the board's.

mod board;
mod budget;
mod cells;
mod counters;
mod course;
mod driver;
mod engine;
mod evidence;
mod failure;
mod fork;
mod program;
mod reader;
mod rest;
mod scan;
mod socket;
mod worker;

use std::{
    cell::Cell,
    fs::File,
    mem::MaybeUninit,
    os::fd::OwnedFd,
    panic::{AssertUnwindSafe, catch_unwind},
    path::PathBuf,
    sync::{
        Mutex, MutexGuard, PoisonError, TryLockError,
        atomic::{AtomicBool, Ordering::SeqCst},
        mpsc::{self, SyncSender, TrySendError},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

pub use board::{Board, SafePoints};
pub use budget::holding_interpreter;
pub use counters::{Counters, find_counters};
pub use driver::Driver;
use engine::Engine;
pub use failure::Explanation;
pub use program::{Gpu, Program, Quarry, Usage};
use rustix::event::{EventfdFlags, eventfd};
use vramscope_model::{
    action::{Action, ActionRequest},
    holder::Holders,
    host::DeviceRef,
    ledger::Ledger,
    print::overview::Overview,
    problem::{Problem, Result},
    wire::Status,
};
use worker::Job;

/// One for each watcher, and then some for actions.
const MAX_JOBS: usize = fork::MAX_SOCKETS + 16;
/// How long exit waits for the worker. Past that it is stuck in the driver, where it can do no harm.
const EXIT_PATIENCE: Duration = Duration::from_secs(2);

pub struct Probe {
    program: Box<dyn Program>,
    path: PathBuf,
    /// While this file exists, the process is parked.
    note: PathBuf,
    pid: u32,
    board: Mutex<Board>,
    engine: Mutex<Engine>,
    jobs: SyncSender<Job>,
    /// Wakes the socket thread.
    bell: OwnedFd,
    has_queued: AtomicBool,
    stopping: AtomicBool,
    abandoned: AtomicBool,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

thread_local! {
    /// A finalizer that an action runs may call back into the probe.
    static IN_ENGINE: Cell<bool> = const { Cell::new(false) };
}

impl Probe {
    /// A probe is never freed: a forked child could not tell which of its locks are held.
    pub fn start(program: Box<dyn Program>) -> Result<&'static Self> {
        let failed = |error: std::io::Error| Problem::refused(format!("The probe could not start: {error}."));
        let pid = std::process::id();
        let process = crate::identify(pid).ok_or_else(|| Problem::refused("The probe needs /proc. Mount it."))?;
        let path = crate::rundir::path().join(format!("{process}.sock"));
        let listener = socket::listen(&path)?;
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).map_err(|error| failed(error.into()))?;
        let ((jobs, inbox), (outbox, answers)) = (mpsc::sync_channel(MAX_JOBS), mpsc::channel());
        let probe: &'static Self = Box::leak(Box::new(Self {
            program,
            note: crate::park::note::beside(&path),
            path,
            pid,
            board: Mutex::default(),
            engine: Mutex::default(),
            jobs,
            bell,
            has_queued: AtomicBool::new(false),
            stopping: AtomicBool::new(false),
            abandoned: AtomicBool::new(false),
            threads: Mutex::default(),
        }));
        probe.board().process = process;
        let mut channels = Some((inbox, outbox));
        let mut life = move || channels.take().into_iter().for_each(|(inbox, outbox)| probe.work(&inbox, &outbox));
        (probe.spawn("vramscope-sock", move || socket::serve(probe, listener, &answers)))
            .and_then(|()| probe.spawn("vramscope-work", move || probe.program.host_worker(&mut life)))
            .map_err(failed)
            .inspect_err(|_| probe.stop())?;
        Ok(probe)
    }

    /// Starts a thread with every signal blocked, so that each still interrupts the thread that it did before.
    fn spawn(&self, name: &str, body: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
        let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
        // SAFETY: the first call fills `all`, the second fills `before`, and the last restores this thread's mask.
        let spawned = unsafe {
            libc::sigfillset(all.as_mut_ptr());
            libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
            let spawned = thread::Builder::new().name(name.into()).spawn(body);
            libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut());
            spawned
        };
        lock(&self.threads).push(spawned?);
        Ok(())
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
        File::open(&self.note).is_ok_and(|file| crate::park::note::read(&file).is_lost)
    }

    fn judge_idleness(&self) {
        let mut board = self.board();
        let is_working = board.cell_running;
        board.rest.observe(is_working);
        if board.rest.wants_counters() {
            let _ = self.submit(Job::Count);
        }
    }

    pub fn board(&self) -> MutexGuard<'_, Board> {
        lock(&self.board)
    }

    /// Stops the threads and waits for them. A thread that entered Python during its shutdown would abort the program.
    pub fn stop(&self) {
        self.stopping.store(true, SeqCst);
        let _ = self.jobs.try_send(Job::Stop);
        self.ring();
        let deadline = Instant::now() + EXIT_PATIENCE;
        for handle in std::mem::take(&mut *lock(&self.threads)) {
            while !handle.is_finished() && Instant::now() < deadline {
                thread::sleep(Duration::from_micros(200));
            }
            if handle.is_finished() {
                let _ = handle.join();
            }
        }
        let _ = std::fs::remove_file(&self.path);
    }

    fn is_stopping(&self) -> bool {
        self.stopping.load(SeqCst)
    }

    fn abandon(&self) {
        self.abandoned.store(true, SeqCst);
        let _ = std::fs::remove_file(&self.path);
    }

    fn ring(&self) {
        if !self.abandoned.load(SeqCst) {
            let _ = rustix::io::write(&self.bell, &1_u64.to_ne_bytes());
        }
    }

    fn submit(&self, job: Job) -> Result<()> {
        self.jobs.try_send(job).map_err(|error| match error {
            TrySendError::Full(_) => Problem::busy("The probe's queue is full, so it dropped this. Try again."),
            TrySendError::Disconnected(_) => Problem::refused("The probe has stopped."),
        })
    }

    fn with_engine<T>(&self, work: impl FnOnce(&mut Engine, &dyn Program) -> Result<T>) -> Result<T> {
        self.try_engine(None, work)
    }

    /// Runs `work` alone on the engine, if that is free within `patience`. A panic turns the probe off, and the
    /// program goes on.
    fn try_engine<T>(
        &self,
        patience: Option<Duration>,
        work: impl FnOnce(&mut Engine, &dyn Program) -> Result<T>,
    ) -> Result<T> {
        if let Some(why) = &self.board().failure {
            return Err(Problem::refused(why));
        }
        if IN_ENGINE.replace(true) {
            return Err(Problem::refused("vramscope was called from a finalizer that it is running. Call it later."));
        }
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            let mut engine =
                patience.map_or_else(|| Some(lock(&self.engine)), |patience| lock_within(&self.engine, patience));
            let engine = engine.as_mut().ok_or_else(|| Problem::busy("The probe is busy. Try again."))?;
            // A call into the driver would block until it is woken, and might hold the interpreter meanwhile.
            match self.is_parked() {
                true => Err(Problem::refused("It is parked. Run `vramscope wake` on it first.")),
                false => work(engine, &*self.program),
            }
        }));
        IN_ENGINE.set(false);
        outcome.unwrap_or_else(|panic| {
            let said = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            let why =
                format!("The probe turned itself off after a fault ({}). Please report it.", said.unwrap_or("a panic"));
            self.board().fail(why.clone());
            Err(Problem::refused(why))
        })
    }

    /// Whether `safe_point` has work to do. It is cheap enough for an inner loop.
    pub fn wants_safe_point(&self) -> bool {
        self.has_queued.load(SeqCst) || self.board().failures.wants_holders()
    }

    /// Runs the actions that wait. Only the main thread may call it.
    pub fn safe_point(&self) {
        if !IN_ENGINE.get() {
            self.close_case();
        }
        if !IN_ENGINE.get() && self.has_queued.swap(false, SeqCst) {
            let next = || self.board().next_queued();
            while let Some(id) = next() {
                self.run(&id, true);
            }
        }
    }

    /// Does an action that the program asks of itself.
    pub fn act(&self, request: ActionRequest, on_main_thread: bool) -> Result<Action> {
        let id = self.board().open(request, None)?;
        self.run(&id, on_main_thread);
        self.board().action(&id)
    }

    pub fn holders(&self, device: Option<DeviceRef>, on_main_thread: bool) -> Result<Holders> {
        let setting = self.setting(on_main_thread || self.has_safe_points());
        self.with_engine(|engine, program| engine.holders(program, device, setting))
    }

    /// All that `%vram` shows. With no device given, that is every GPU in use or, if there is none, `cpu`.
    pub fn overview(&self, device: Option<DeviceRef>, all: bool) -> Result<Overview> {
        let mut ledgers = self.ledgers()?;
        let holders = self.holders(device.clone().or(ledgers.is_empty().then_some(DeviceRef::Cpu)), true)?;
        ledgers.retain(|ledger| device.as_ref().is_none_or(|device| device.names(ledger.device, &ledger.uuid)));
        if let Some(device) = device.filter(|device| ledgers.is_empty() && *device != DeviceRef::Cpu) {
            return Err(Problem::not_found(format!("This process holds nothing on GPU {device}. Leave --device out.")));
        }
        let map = self.with_engine(|engine, _| Ok(engine.reader.map()))?;
        let Status { events, leaks, .. } = self.board().status(0);
        Ok(Overview { ledgers, holders, map, events: events.into_iter().map(|(_, what)| what).collect(), leaks, all })
    }

    pub fn ledgers(&self) -> Result<Vec<Ledger>> {
        self.with_engine(|engine, program| Ok(engine.ledgers(program)))
    }
}

/// A poisoned lock is no reason to take the program down.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn lock_within<T>(mutex: &Mutex<T>, patience: Duration) -> Option<MutexGuard<'_, T>> {
    let deadline = Instant::now() + patience;
    loop {
        match mutex.try_lock() {
            Ok(guard) => return Some(guard),
            Err(TryLockError::Poisoned(poisoned)) => return Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) if Instant::now() >= deadline => return None,
            Err(TryLockError::WouldBlock) => thread::sleep(Duration::from_micros(200)),
        }
    }
}
