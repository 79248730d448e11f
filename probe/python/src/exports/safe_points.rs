//! The moments at which the main thread runs the actions that wait.

use std::sync::atomic::Ordering::SeqCst;

use pyo3::{prelude::*, types::PyTuple};
use vramscope_probe::{Moment, Probe, SafePoints};

use super::call::running;
use crate::{moments, program};

/// Runs the actions that wait, if the main thread is where it can.
fn at_moment(py: Python, moment: Moment) -> PyResult<()> {
    match running() {
        Some(probe) if moments::is_safe(py).unwrap_or(false) => py.detach(|| probe.safe_point(moment)),
        _ => {}
    }
    program::resume_interrupt()
}

/// The interpreter calls it on the main thread, between two instructions.
pub extern "C" fn on_interrupt(_: *mut std::ffi::c_void) -> std::ffi::c_int {
    program::IS_INTERRUPT_PENDING.store(false, SeqCst);
    // What a signal handler raised meanwhile goes to the program, as if the handler had run here.
    let raised =
        Python::try_attach(|py| at_moment(py, Moment::Interrupted).map_err(|error| error.restore(py)).is_err());
    if raised == Some(true) { -1 } else { 0 }
}

/// Runs the actions that wait. `by_script` says that more calls will come, so actions may wait for them.
#[pyfunction]
pub fn safe_point(py: Python, by_script: bool) -> PyResult<()> {
    let Some(probe) = running() else { return Ok(()) };
    if by_script && probe.state().safe_points == SafePoints::Never {
        probe.state().safe_points = SafePoints::WhenCalled;
    }
    if probe.wants_safe_point() {
        py.detach(|| probe.safe_point(Moment::Chosen));
    }
    program::resume_interrupt()
}

/// PyTorch calls it on whichever thread made the step.
#[pyfunction]
#[pyo3(signature = (*_arguments))]
pub fn after_optimizer_step(py: Python, _arguments: Bound<PyTuple>) -> PyResult<()> {
    // SAFETY: neither call can fail.
    let is_main = unsafe { libc::syscall(libc::SYS_gettid) == libc::c_long::from(libc::getpid()) };
    if is_main { at_moment(py, Moment::StepEnd) } else { Ok(()) }
}

#[pyfunction]
pub fn wants_safe_point() -> bool {
    running().is_some_and(Probe::wants_safe_point)
}
