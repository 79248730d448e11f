//! Gets the GIL from a main thread that would otherwise keep it for good.
//!
//! A waiting thread asks for the GIL only after 5 ms in which it was never free. A loop that lets go of it for a
//! microsecond in every millisecond has it back before the waiter has woken, and so is never asked.

use std::{
    ffi::{c_int, c_void},
    sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    time::Duration,
};

use pyo3::ffi;

/// Long enough for a thread on another core to wake.
const PAUSE: Duration = Duration::from_micros(200);
const LATE_MILLISECONDS: u64 = 10;

/// When the probe's present call into Python began, or 0.
static CALL_START: AtomicU64 = AtomicU64::new(0);
static IS_PENDING: AtomicBool = AtomicBool::new(false);

fn milliseconds() -> u64 {
    (vramscope_system::now() * 1000.0) as u64
}

pub fn during_call<T>(call: impl FnOnce() -> T) -> T {
    CALL_START.store(milliseconds(), SeqCst);
    let result = call();
    CALL_START.store(0, SeqCst);
    result
}

extern "C" fn pause(_: *mut c_void) -> c_int {
    IS_PENDING.store(false, SeqCst);
    if CALL_START.load(SeqCst) != 0 {
        // SAFETY: a pending call has the GIL, and has it again when it returns.
        unsafe {
            let thread = ffi::PyEval_SaveThread();
            std::thread::sleep(PAUSE);
            ffi::PyEval_RestoreThread(thread);
        }
    }
    0
}

pub fn ask_if_late() {
    let start = CALL_START.load(SeqCst);
    let is_late = start != 0 && milliseconds().abs_diff(start) >= LATE_MILLISECONDS;
    if is_late && !IS_PENDING.swap(true, SeqCst) {
        // SAFETY: it needs no GIL, and the function takes no argument.
        if unsafe { ffi::Py_AddPendingCall(Some(pause), std::ptr::null_mut()) } != 0 {
            IS_PENDING.store(false, SeqCst);
        }
    }
}
