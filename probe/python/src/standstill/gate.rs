//! A trace function at which each thread stops, at the start of its next line, until the gate opens.
//!
//! Holding the GIL is not enough: a thread may wait for it in the middle of an operator, with a tensor's address at hand.

use std::{
    cell::Cell,
    ffi::c_int,
    sync::{Condvar, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use pyo3::{ffi, prelude::*};

use crate::{
    moments,
    search::frames::{code_names, code_text},
    thread_hooks::{CALL, LINE, RETURN, this_thread},
};

/// If the probe itself got stuck, the threads would go on after this long. A move holds the GIL, so it may take longer.
const MAX_CLOSED: Duration = Duration::from_secs(60);
/// For so long after the gate closes, a thread does not stop under any function that takes a tensor's address.
const CAREFUL_TIME: Duration = Duration::from_millis(150);
/// Code in these may hold a lock that the probe needs, or be the probe's own.
const LOCKING_FILES: [&str; 3] = ["<frozen importlib", "/threading.py", "/vramscope/_"];

pub struct Gate {
    /// The process that closed it, which a forked child is not, and when.
    closed: Option<(u32, Instant)>,
    /// Whether the end of an optimizer's step closes it.
    pub closes_after_step: bool,
    /// The threads that wait at it, or have not yet taken the GIL back.
    pub stopped: Vec<u64>,
}

/// It is never held while the GIL is waited for.
static GATE: Mutex<Gate> = Mutex::new(Gate { closed: None, closes_after_step: false, stopped: Vec::new() });
static OPENED: Condvar = Condvar::new();

thread_local! {
    /// Whether this thread works for the probe now.
    pub static IS_EXEMPT: Cell<bool> = const { Cell::new(false) };
    /// The last frame that takes addresses, and its instruction then.
    static LAST_PLACE: Cell<(usize, i64)> = const { Cell::new((0, 0)) };
}

pub fn gate() -> MutexGuard<'static, Gate> {
    GATE.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Gate {
    pub fn close(&mut self) {
        self.closes_after_step = false;
        self.closed.get_or_insert((std::process::id(), Instant::now()));
    }

    pub fn open(&mut self) {
        (self.closed, self.closes_after_step) = (None, false);
        OPENED.notify_all();
    }

    fn closed_for(&self) -> Option<Duration> {
        let (pid, since) = self.closed?;
        Some(since.elapsed()).filter(|time| pid == std::process::id() && *time < MAX_CLOSED)
    }
}

/// A call that spans lines may have `data_ptr()` among its arguments so far, and that tensor could then not move. So code
/// that names it stops only at the head of a loop.
fn may_hold_address(frames: &[Bound<PyAny>], closed_for: Duration) -> bool {
    let takes_addresses = |frame: &Bound<PyAny>| code_names(frame, "data_ptr");
    if takes_addresses(&frames[0]) {
        let at = frames[0].getattr("f_lasti").and_then(|at| at.extract()).unwrap_or(0);
        let (last_frame, last_at) = LAST_PLACE.replace((frames[0].as_ptr() as usize, at));
        if last_frame != frames[0].as_ptr() as usize || at > last_at {
            return true;
        }
    }
    closed_for < CAREFUL_TIME && frames[1..].iter().any(takes_addresses)
}

/// PyTorch wraps the `step` of every optimizer in this.
fn is_optimizer_step(frame: &Bound<PyAny>) -> bool {
    code_text(frame, "co_name") == "wrapper" && code_text(frame, "co_filename").ends_with("torch/optim/optimizer.py")
}

fn may_stop(frame: Bound<PyAny>, closed_for: Duration) -> bool {
    let (py, file) = (frame.py(), code_text(&frame, "co_filename"));
    if LOCKING_FILES.iter().any(|part| file.contains(part)) {
        return false;
    }
    let frames: Vec<_> = moments::outwards(Some(frame)).collect();
    !frames.iter().any(moments::is_in_pytorchs_machinery)
        && !may_hold_address(&frames, closed_for)
        && !moments::is_in_backward_or_capture(py)
}

/// # Safety
/// The interpreter calls it, with the GIL.
pub unsafe extern "C" fn on_event(
    _: *mut ffi::PyObject,
    frame: *mut ffi::PyFrameObject,
    event: c_int,
    _: *mut ffi::PyObject,
) -> c_int {
    // A forked child may find the lock held for good.
    let seen = GATE.try_lock().map(|gate| (gate.closed_for(), gate.closes_after_step));
    let Some((closed_for, closes_after_step)) = seen.ok().filter(|_| !IS_EXEMPT.get()) else { return 0 };
    Python::attach(|py| {
        // SAFETY: the frame is running.
        let frame = unsafe { Bound::from_borrowed_ptr(py, frame.cast()) };
        match (event, closed_for) {
            (RETURN, None) if closes_after_step && is_optimizer_step(&frame) => {
                // The probe may have given up meanwhile.
                Some(gate()).filter(|gate| gate.closes_after_step).into_iter().for_each(|mut gate| gate.close());
            }
            (CALL | LINE, Some(closed_for)) if may_stop(frame.clone(), closed_for) => {
                gate().stopped.push(this_thread());
                py.detach(|| {
                    let left = MAX_CLOSED.saturating_sub(closed_for);
                    drop(OPENED.wait_timeout_while(gate(), left, |gate| gate.closed_for().is_some()));
                });
                gate().stopped.retain(|thread| *thread != this_thread());
            }
            _ => {}
        }
    });
    0
}
