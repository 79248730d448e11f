//! Brings a program to a standstill, in which no thread and no kernel uses a tensor.
//!
//! Threads that run stop at the `gate`. Any other must be asleep in one and the same instruction while the GIL is free and
//! the GPU is idle, and is then waiting for something other than PyTorch. If it wakes, it stops at its next line.

mod gate;

use std::{
    sync::{Mutex, PoisonError, mpsc},
    time::{Duration, Instant},
};

pub use gate::IS_EXEMPT;
use gate::{gate, on_event};
use pyo3::prelude::*;
use vramscope_gpu::{Gpu, loaded_driver, loaded_mapper};
use vramscope_probe::with_signals_blocked;
use vramscope_protocol::problem::{Problem, Result};
use vramscope_system::wait_until;

use crate::{
    moments,
    search::frames::{self, Running, code_text},
    thread_hooks::{Function, TRACE, this_thread},
};

const POLL_PERIOD: Duration = Duration::from_millis(1);
/// A thread counts as asleep if it is seen so this many times in a row.
const SLEEP_SAMPLES: usize = 3;
/// How long a thread that has woken during a standstill gets to stop again.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(4);
/// The program runs on meanwhile.
const STEP_TIMEOUT: Duration = Duration::from_secs(5);
const RESUME_TIMEOUT: Duration = Duration::from_secs(1);

const TRACED: &str = "A debugger or a coverage tool is tracing the program, so its threads cannot be stopped.";
const NO_TRACING: &str = "This Python does not export its tracing calls, so its threads cannot be stopped.";
const IN_BACKWARD: &str = "Memory cannot move during a backward pass. Call `swap` before or after `backward()`.";
const GPU_BUSY: &str =
    "The GPU did not finish the program's work in time. It may be waiting for another rank. Try again.";
const CAPTURING: &str = "A CUDA graph is being captured. Try again later.";

/// Runs its argument with the GIL.
pub trait Interpreter: Sync {
    fn with_gil<T>(&self, work: impl Fn(&Bound<PyModule>) -> PyResult<T>) -> Result<T>;
}

/// Where a thread is that has not stopped at the gate.
#[derive(Clone, PartialEq)]
struct Position {
    thread: u64,
    /// The kernel's id.
    task: i32,
    frame: usize,
    instruction: i64,
    function: String,
    /// It waits for other threads, which may be using tensors.
    is_waiting_for_pytorch: bool,
}

struct State {
    gpus: Vec<Gpu>,
    /// The thread that asked for the standstill.
    caller: u64,
    /// As they were when the program was last seen to stand still.
    positions: Vec<Position>,
}

/// Only whoever has the engine uses it.
static STATE: Mutex<Option<State>> = Mutex::new(None);

fn task_of(thread: u64) -> i32 {
    let mut clock = 0;
    // SAFETY: the thread has a running frame and the GIL is held, so it is alive.
    unsafe { libc::pthread_getcpuclockid(thread as _, &mut clock) };
    // Linux makes a thread's clock from its id in this way.
    !(clock >> 3)
}

fn is_asleep(task: i32) -> bool {
    let stat = procfs::process::Process::myself().and_then(|own| own.task_from_tid(task)?.stat());
    stat.is_ok_and(|stat| stat.state == 'S')
}

fn positions(py: Python) -> PyResult<Vec<Position>> {
    let (running, stopped) = (frames::running(py)?, gate().stopped.clone());
    let position = |stack: &[Running]| {
        let Running { thread, frame } = &stack[0];
        let is_collective = code_text(frame, "co_filename").ends_with("torch/distributed/distributed_c10d.py");
        Ok(Position {
            thread: *thread,
            task: task_of(*thread),
            frame: frame.as_ptr() as usize,
            instruction: frame.getattr("f_lasti")?.extract()?,
            function: code_text(frame, "co_name"),
            is_waiting_for_pytorch: is_collective || stack.iter().any(|one| frames::is_backward(&one.frame)),
        })
    };
    running
        .chunk_by(|a, b| a.thread == b.thread)
        .filter(|stack| !stopped.contains(&stack[0].thread))
        .map(position)
        .collect()
}

/// The wait goes on by itself after the timeout. It holds no lock that the program needs.
fn wait_for_gpus(gpus: &[Gpu], timeout: Duration) -> bool {
    let Some((driver, mapper)) = loaded_driver().zip(loaded_mapper()) else { return true };
    let ((done, outcome), gpus) = (mpsc::channel(), gpus.to_vec());
    let wait = move || done.send(gpus.iter().all(|gpu| driver.bound(gpu, |_| mapper.synchronize().is_some())));
    let _ = with_signals_blocked(|| std::thread::Builder::new().name("vramscope-sync".into()).spawn(wait));
    outcome.recv_timeout(timeout) == Ok(true)
}

impl State {
    /// One look. The error is `busy` if the program does not stand still yet.
    fn look(&mut self, python: &impl Interpreter, deadline: Instant) -> Result<()> {
        let find = || {
            python.with_gil(|bridge| {
                // Threads may have started since the last time.
                TRACE.set_everywhere(bridge.py(), Some(on_event));
                positions(bridge.py())
            })
        };
        let check_asleep = |all: &[Position]| {
            (0..SLEEP_SAMPLES).try_for_each(|_| {
                std::thread::sleep(POLL_PERIOD);
                let is_busy =
                    |it: &&Position| it.is_waiting_for_pytorch || (it.thread != self.caller && !is_asleep(it.task));
                all.iter().find(is_busy).map_or(Ok(()), |busy| Err(still_running(&busy.function)))
            })
        };
        let before = find()?;
        check_asleep(&before)?;
        let streams: Vec<u64> = python.with_gil(|bridge| bridge.call_method0("capture_streams")?.extract())?;
        if loaded_mapper().is_some_and(|mapper| streams.into_iter().any(|stream| mapper.is_capturing(stream))) {
            return Err(Problem::busy(CAPTURING));
        } else if !wait_for_gpus(&self.gpus, deadline.saturating_duration_since(Instant::now()).max(100 * POLL_PERIOD))
        {
            return Err(Problem::busy(GPU_BUSY));
        }
        check_asleep(&before)?;
        self.positions = find()?;
        let moved =
            before.iter().chain(&self.positions).find(|it| !before.contains(it) || !self.positions.contains(it));
        moved.map_or(Ok(()), |moved| Err(still_running(&moved.function)))
    }

    fn settle(&mut self, python: &impl Interpreter, timeout: Duration) -> Result<()> {
        let deadline = Instant::now() + timeout;
        loop {
            match self.look(python, deadline) {
                Err(problem) if problem.is_busy() && Instant::now() < deadline => {}
                outcome => return outcome,
            }
        }
    }
}

fn still_running(function: &str) -> Problem {
    Problem::busy(format!(
        "No moment came at which no thread could be using a tensor. A thread was still at work in `{function}`. Try again."
    ))
}

fn state() -> std::sync::MutexGuard<'static, Option<State>> {
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Call it on a thread of the probe's own, as it takes that thread's trace function.
pub fn is_traced(py: Python) -> bool {
    TRACE.is_taken(py, on_event)
}

/// Call it without the GIL.
pub fn stop(
    python: &impl Interpreter,
    is_traced: impl Fn() -> Result<bool>,
    gpus: Vec<Gpu>,
    timeout: Duration,
    awaits_step_end: bool,
) -> Result<()> {
    if !TRACE.prepare() {
        return Err(Problem::refused(NO_TRACING));
    } else if python.with_gil(|bridge| Ok(moments::is_in_backward(bridge.py())))? {
        return Err(Problem::refused(IN_BACKWARD));
    } else if is_traced()? {
        return Err(Problem::refused(TRACED));
    }
    let mut state = state();
    let state = state.insert(State { gpus, caller: this_thread(), positions: Vec::new() });
    if awaits_step_end {
        gate().closes_after_step = true;
        set_trace(python, Some(on_event))?;
        wait_until(STEP_TIMEOUT, POLL_PERIOD, || !gate().closes_after_step);
    }
    gate().close();
    state.settle(python, timeout)
}

fn set_trace(python: &impl Interpreter, function: Option<Function>) -> Result<()> {
    python.with_gil(|bridge| {
        TRACE.set_everywhere(bridge.py(), function);
        Ok(())
    })
}

/// Runs `work` with the GIL, once no thread has moved since the program last stood still.
pub fn while_still(python: &impl Interpreter, work: &mut dyn FnMut() -> Result<()>) -> Result<()> {
    let (mut state, work) = (state(), std::cell::RefCell::new(work));
    let state = state.as_mut().ok_or_else(|| Problem::refused("The program is not at a standstill."))?;
    let deadline = Instant::now() + SETTLE_TIMEOUT;
    while let Some(left) = deadline.checked_duration_since(Instant::now()) {
        let attempt =
            |bridge: &Bound<PyModule>| Ok((positions(bridge.py())? == state.positions).then(|| work.borrow_mut()()));
        match python.with_gil(attempt)? {
            Some(outcome) => return outcome,
            None => state.settle(python, left)?,
        }
    }
    Err(Problem::refused("The program's threads did not stay still, so nothing was moved. Try again."))
}

pub fn resume(python: &impl Interpreter) {
    if state().take().is_some() {
        gate().open();
        let _ = set_trace(python, None);
        // A daemon thread that took the GIL back during the program's exit would be ended in the gate's own code.
        wait_until(RESUME_TIMEOUT, POLL_PERIOD, || gate().stopped.is_empty());
    }
}
