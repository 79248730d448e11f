//! The profile function that a recording sets, and the threads that must keep it for one more event.

use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::{ffi, prelude::*};
use vramscope_protocol::problem::{Problem, Result};

use crate::thread_hooks::{PROFILE, Thread};

/// The ids of the threads that have something to undo at their next event.
static SPARED: Mutex<Vec<i64>> = Mutex::new(Vec::new());

/// It takes the dynamic loader's lock, so call it without the GIL.
pub fn prepare() -> Result<()> {
    match PROFILE.prepare() {
        true => Ok(()),
        false => Err(Problem::refused("This Python does not export its profiling calls, so no step can be recorded.")),
    }
}

fn id(_: Python, thread: Thread) -> i64 {
    // SAFETY: the GIL is held, so no thread's state is freed meanwhile.
    unsafe { ffi::PyThreadState_GetID(thread) }
}

/// The id of the thread that was started last. Ids only grow.
pub fn newest_thread(py: Python) -> u64 {
    PROFILE.threads(py).first().map_or(0, |thread| id(py, *thread) as u64)
}

/// It is taken only with the GIL.
fn spared(_: Python) -> MutexGuard<'static, Vec<i64>> {
    SPARED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Says whether `remove_everywhere` leaves the calling thread its profile function.
pub fn spare_here(py: Python, is_spared: bool) {
    // SAFETY: the GIL is held.
    let own = id(py, unsafe { ffi::PyThreadState_Get() });
    let mut ids = spared(py);
    ids.retain(|id| *id != own);
    ids.extend(is_spared.then_some(own));
}

pub fn remove_everywhere(py: Python) {
    let (kept, others): (Vec<_>, Vec<_>) =
        PROFILE.threads(py).into_iter().partition(|thread| spared(py).contains(&id(py, *thread)));
    *spared(py) = kept.iter().map(|thread| id(py, *thread)).collect();
    if kept.is_empty() {
        PROFILE.set_everywhere(py, None);
    } else {
        // In a Python that lacks this call, each thread removes its own function at its next event.
        others.into_iter().for_each(|thread| PROFILE.set_for(py, thread, None));
    }
}
