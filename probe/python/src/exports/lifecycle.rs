//! Starts and stops the probe, and its watch on the driver.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use pyo3::prelude::*;
use vramscope_gpu::{ask_to_be_injected, set_script_reader, watch_allocations, withdraw_injection};
use vramscope_probe::Probe;
use vramscope_protocol::{
    process::{Job, JobPlace},
    wire::AdapterStatus,
};

use super::{
    call::{raise, running, set_running},
    safe_points::on_interrupt,
};
use crate::{gc_pause, own_stack, program::PythonProgram, steps};

static WANTS_OWNERS: AtomicBool = AtomicBool::new(false);

/// The driver calls it as it starts. In a child that has only inherited the variable which names it, it does nothing.
#[unsafe(no_mangle)]
#[allow(non_snake_case)]
pub extern "C" fn InitializeInjection() -> std::ffi::c_int {
    if WANTS_OWNERS.load(SeqCst) {
        let _ = std::panic::catch_unwind(|| watch_allocations(true));
        withdraw_injection();
    }
    1
}

/// Starts this process's probe, with `bridge` as its way into Python. False if it has one already.
#[pyfunction]
pub fn start(bridge: Bound<PyModule>, gc: Bound<PyModule>) -> PyResult<bool> {
    gc_pause::use_module(gc);
    if running().is_some() {
        return Ok(false);
    }
    let (py, program) = (bridge.py(), PythonProgram::new(bridge, on_interrupt)?);
    let probe = match py.detach(|| Probe::start(Box::new(program))) {
        // Another thread has started one meanwhile.
        Err(_) if running().is_some() => return Ok(false),
        started => started.map_err(raise)?,
    };
    set_running(probe);
    Ok(true)
}

#[pyfunction]
pub fn stop(py: Python) {
    own_stack::stop();
    if let Some(probe) = running() {
        py.detach(|| probe.stop());
    }
}

/// Watches the driver's allocations, now or from its start. `frame` is the caller's, and `file` this module's.
#[pyfunction]
pub fn watch_driver(py: Python, frame: Bound<PyAny>, file: std::path::PathBuf) -> PyResult<()> {
    if own_stack::learn(&frame)? {
        set_script_reader(own_stack::read);
    } else {
        log::warn!("this interpreter's frames cannot be read, so owners have no lines");
    }
    WANTS_OWNERS.store(true, SeqCst);
    if !py.detach(|| watch_allocations(false)) {
        ask_to_be_injected(&file.to_string_lossy());
    }
    Ok(())
}

#[pyfunction]
pub fn after_fork(py: Python) -> PyResult<()> {
    steps::after_fork();
    gc_pause::after_fork(py)
}

/// The program's rank and its job's size, from its process group. `None` once that is gone.
#[pyfunction]
pub fn set_rank(rank_and_size: Option<(u32, u32)>, name: String) {
    if let Some(probe) = running() {
        let place = |(rank, size)| JobPlace { rank: Some(rank), job: Some(Job { name, size: Some(size) }) };
        probe.state().place = rank_and_size.map(place);
    }
}

/// The program is about to reset PyTorch's high-water mark on that device.
#[pyfunction]
pub fn keep_peak(ordinal: u32, peak_bytes: u64) {
    if let Some(probe) = running() {
        let mut state = probe.state();
        let kept = state.peaks_before_reset.entry(ordinal).or_default();
        *kept = peak_bytes.max(*kept);
    }
}

#[pyfunction]
pub fn adapters_changed(adapters: Vec<(String, Option<String>, Option<String>)>) {
    if let Some(probe) = running() {
        for (library, failure, limitation) in &adapters {
            log::info!("adapter {library}: {}", failure.as_ref().or(limitation.as_ref()).map_or("on", String::as_str));
        }
        let status = |(library, failure, limitation)| AdapterStatus { library, failure, limitation };
        probe.state().adapters = adapters.into_iter().map(status).collect();
    }
}
