//! The process's own rescue settings, and what a notebook's shell needs of rescues.

use std::{collections::HashMap, ffi::OsString};

use pyo3::prelude::*;
use vramscope_protocol::rescue::WakeFor;
use vramscope_render::{rescue::lines, typed::rescue_change};

use super::call::{ask, call, parse, raise, running};
use crate::magic::plain;

/// Takes a `RescueChange`, and returns the status.
#[pyfunction]
pub fn rescue(py: Python, change: &str) -> PyResult<String> {
    let change = parse(change)?;
    ask(py, |probe| probe.change_rescue(change))
}

/// For `%vram rescue`. `typed` has each setting's text by the name of its flag.
#[pyfunction]
pub fn show_rescue(py: Python, typed: HashMap<String, Option<String>>) -> PyResult<String> {
    let change = rescue_change(|flag| typed.get(flag)?.clone(), |flag| format!("`--{flag}`")).map_err(raise)?;
    Ok(plain(&lines(&call(py, |probe| probe.change_rescue(change))?, vramscope_system::now())))
}

#[pyfunction]
pub fn rescue_line() -> Option<String> {
    running()?.take_rescue_line().map(|line| plain(&[line]))
}

/// With `needs_gpu`, the command waits for room.
#[pyfunction]
pub fn wake_command(needs_gpu: bool) -> Option<Vec<OsString>> {
    running()?.wake_command(if needs_gpu { WakeFor::GpuCell } else { WakeFor::AnyCell })
}

#[pyfunction]
pub fn set_cell_waiting(is_waiting: bool) {
    running().inspect(|probe| probe.set_cell_waiting(is_waiting));
}
