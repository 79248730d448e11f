//! One recording, from the wait for a step to its log. The interpreter calls `on_event` at each call and return.

use std::{
    ffi::c_int,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{
            AtomicBool, AtomicU64,
            Ordering::{Relaxed, SeqCst},
        },
    },
};

use pyo3::{ffi, prelude::*};
use vramscope_analysis::peaks::log::Log;
use vramscope_protocol::problem::{Problem, Result};

use super::{
    allocations,
    operators::{self, take_entries},
    profile,
    recorder::{Recorder, THREAD},
};
use crate::{
    search::raw::Object,
    thread_hooks::{CALL, NATIVE_RETURN, PROFILE, RETURN, this_thread},
};

const HAS_PROFILE: &str =
    "The program has its own profile function, which vramscope does not replace. Remove that function and try again.";
const FAULT: &str = "Recording the step stopped because of an internal error. Please report it.";

/// It is never waited for, since whoever has it may be waiting for the GIL.
static SESSION: Mutex<Option<Recorder>> = Mutex::new(None);
static OUTCOME: Mutex<Option<Result<Log>>> = Mutex::new(None);
/// That thread is to clean up at its next event, which no other can do for it.
static IS_OVER: AtomicBool = AtomicBool::new(false);
/// The id of the newest thread that has been given the profile function.
static NEWEST_WATCHED: AtomicU64 = AtomicU64::new(0);

fn session() -> Option<MutexGuard<'static, Option<Recorder>>> {
    match SESSION.try_lock() {
        Ok(guard) => Some(guard),
        Err(std::sync::TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
        Err(std::sync::TryLockError::WouldBlock) => None,
    }
}

fn outcome() -> MutexGuard<'static, Option<Result<Log>>> {
    OUTCOME.lock().unwrap_or_else(PoisonError::into_inner)
}

fn refused(error: PyErr) -> Problem {
    Problem::refused(format!("No step can be recorded: {error}."))
}

fn open(setup: &Object, is_bounded: bool) -> Result<()> {
    let py = setup.py();
    py.detach(|| profile::prepare().and(allocations::prepare()))?;
    let recorder = setup.extract().and_then(|setup| Recorder::new(py, setup, is_bounded, on_event)).map_err(refused)?;
    let busy = || Problem::refused("The last recording is still ending. Try again.");
    let mut current = session().filter(|_| THREAD.load(SeqCst) == 0 || IS_OVER.load(SeqCst)).ok_or_else(busy)?;
    // The last recording's thread may have ended, or may wait for ever.
    allocations::stop();
    operators::leave_thread();
    THREAD.store(0, SeqCst);
    *current = Some(recorder);
    *outcome() = None;
    IS_OVER.store(false, SeqCst);
    Ok(())
}

/// Waits on every thread for a step to begin. The worker calls it.
pub fn watch(setup: &Object) -> Result<()> {
    open(setup, false)?;
    if PROFILE.is_taken(setup.py(), on_event) {
        session().map(|mut current| current.take());
        return Err(Problem::refused(HAS_PROFILE));
    }
    NEWEST_WATCHED.store(profile::newest_thread(setup.py()), Relaxed);
    PROFILE.set_everywhere(setup.py(), Some(on_event));
    Ok(())
}

/// A new thread inherits no profile function, and many servers start one for each request. The call that starts a
/// thread returns here before that thread has run.
fn watch_new_threads(py: Python) {
    if THREAD.load(Relaxed) != 0 || IS_OVER.load(Relaxed) {
        return;
    }
    let newest = profile::newest_thread(py);
    if NEWEST_WATCHED.fetch_max(newest, Relaxed) >= newest {
        return;
    }
    if PROFILE.is_taken(py, on_event) {
        PROFILE.set_here(py, Some(on_event));
    } else {
        PROFILE.set_everywhere(py, Some(on_event));
    }
}

/// Records this thread from now until `end_here`.
pub fn begin_here(setup: &Object, frame: &Object) -> Result<()> {
    open(setup, true)?;
    let begun = session().and_then(|mut current| Some(current.as_mut()?.take_thread(frame)));
    begun
        .unwrap_or_else(|| Err(Problem::refused(FAULT)))
        .inspect_err(|_| _ = session().map(|mut current| current.take()))
}

pub fn end_here(py: Python) -> Result<Log> {
    if THREAD.load(SeqCst) == this_thread()
        && let Some(mut current) = session()
    {
        let log = current.as_mut().map(|session| session.finish(py));
        close(py, &mut current, log);
    }
    outcome().take().unwrap_or_else(|| Err(Problem::refused("A step must end on the thread on which it began.")))
}

/// The log, once the step has ended. It needs no GIL.
pub fn poll() -> Option<Result<Log>> {
    if let Some(session) = session().as_mut().and_then(|current| current.as_mut()).filter(|_| !IS_OVER.load(SeqCst))
        && session.has_ended_idle()
    {
        allocations::pause();
        IS_OVER.store(true, SeqCst);
        return Some(session.log());
    }
    outcome().take()
}

/// The worker calls it when a watcher's recording ends, for whatever reason.
pub fn cancel(py: Python) {
    allocations::pause();
    IS_OVER.store(true, SeqCst);
    if THREAD.load(SeqCst) != 0 {
        // From Python 3.12 on, all code stays instrumented after the recorded thread has ended, until this call.
        PROFILE.set_here(py, None);
    } else if session().is_none_or(|mut current| current.take().is_some()) {
        profile::remove_everywhere(py);
    }
}

/// A child has the state of the thread that forked, and no worker to end the recording.
pub fn after_fork() {
    allocations::pause();
    IS_OVER.store(true, SeqCst);
}

/// On the recorded thread.
fn close(py: Python, current: &mut Option<Recorder>, result: Option<Result<Log>>) {
    allocations::stop();
    operators::leave_thread();
    profile::spare_here(py, false);
    PROFILE.set_here(py, None);
    *current = None;
    if result.is_some() {
        take_entries();
        *outcome() = result;
    }
    THREAD.store(0, SeqCst);
}

unsafe extern "C" fn on_event(
    _: *mut ffi::PyObject,
    frame: *mut ffi::PyFrameObject,
    what: c_int,
    value: *mut ffi::PyObject,
) -> c_int {
    // SAFETY: the interpreter calls it with the GIL.
    let py = unsafe { Python::assume_attached() };
    // An earlier recording ended while this thread was waiting.
    if THREAD.load(Relaxed) != this_thread() && allocations::leave_thread() {
        operators::leave_thread();
        profile::spare_here(py, false);
    }
    if what == NATIVE_RETURN {
        watch_new_threads(py);
    }
    if what != CALL && what != RETURN {
        return 0;
    }
    // SAFETY: the interpreter gives a running frame and, at a return, the result or null.
    let (frame, value) = unsafe { (Borrowed::from_ptr(py, frame.cast()), Borrowed::from_ptr_or_opt(py, value)) };
    let thread = THREAD.load(Relaxed);
    if thread != 0 && thread != this_thread() {
        PROFILE.set_here(py, None);
    } else if let Some(mut current) = session() {
        let mut observe = || match current.as_mut().filter(|_| !IS_OVER.load(Relaxed)) {
            Some(session) => session.observe(&frame, what, value.as_deref()).map(Some),
            None => Some(None),
        };
        let ending =
            catch_unwind(AssertUnwindSafe(&mut observe)).unwrap_or_else(|_| Some(Some(Err(Problem::refused(FAULT)))));
        if let Some(result) = ending {
            // Dropping what the session has needs PyO3 to know that the GIL is held.
            Python::attach(|py| close(py, &mut current, result));
        }
    }
    0
}
