//! How an exported function reaches this process's probe, and turns its problems into Python's errors.

use std::sync::{Mutex, PoisonError};

use pyo3::prelude::*;
use vramscope_analysis::advice::FrontEnd;
use vramscope_probe::Probe;
use vramscope_protocol::problem::{Problem, Result};

use crate::{error::VramscopeError, program};

/// Locked only while the GIL is held, so never across a fork.
static PROBE: Mutex<Option<&'static Probe>> = Mutex::new(None);

pub fn running() -> Option<&'static Probe> {
    PROBE.lock().unwrap_or_else(PoisonError::into_inner).filter(|probe| probe.is_ours())
}

pub fn set_running(probe: &'static Probe) {
    *PROBE.lock().unwrap_or_else(PoisonError::into_inner) = Some(probe);
}

pub fn raise(problem: Problem) -> PyErr {
    VramscopeError::new_err(FrontEnd::Python(None).problem(&problem))
}

/// Runs `work` without the GIL.
pub fn call<T: Send>(py: Python, work: impl FnOnce(&Probe) -> Result<T> + Send) -> PyResult<T> {
    let probe = running().ok_or_else(|| VramscopeError::new_err("The probe has stopped."))?;
    let outcome = py.detach(|| work(probe));
    program::resume_interrupt()?;
    outcome.map_err(raise)
}

/// Like `call`, with the result as JSON.
pub fn ask<T: serde::Serialize + Send>(py: Python, work: impl FnOnce(&Probe) -> Result<T> + Send) -> PyResult<String> {
    serde_json::to_string(&call(py, work)?).map_err(|error| VramscopeError::new_err(error.to_string()))
}

/// For hooks in the program's own path, which a probe that has stopped must not break.
pub fn tell<T: Default + Send>(py: Python, work: impl FnOnce(&Probe) -> T + Send) -> PyResult<T> {
    running().map_or(Ok(T::default()), |_| call(py, |probe| Ok(work(probe))))
}

pub fn parse<T: serde::de::DeserializeOwned>(json: &str) -> PyResult<T> {
    serde_json::from_str(json).map_err(|error| VramscopeError::new_err(error.to_string()))
}
