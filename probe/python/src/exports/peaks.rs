//! Steps and phases that the program marks itself.

use pyo3::prelude::*;
use vramscope_probe::Probe;
use vramscope_protocol::problem::Problem;

use super::call::{ask, call, parse, raise, running, tell};
use crate::{
    magic::{Output, plain},
    steps,
};

/// Records this thread until `end_peak`. `setup` is called with whether the request is for the CPU.
#[pyfunction]
pub fn begin_peak(py: Python, request: &str, setup: Bound<PyAny>, frame: Bound<PyAny>) -> PyResult<()> {
    let request = parse(request)?;
    let is_on_cpu = call(py, |probe| probe.begin_peak(request))?;
    let begun = setup.call1((is_on_cpu,)).and_then(|setup| steps::begin_here(&setup, &frame).map_err(raise));
    begun.inspect_err(|error| _ = running().map(|probe| probe.end_peak(Err(Problem::refused(error.to_string())))))
}

/// With `is_whole` false the step has raised, and is not described.
#[pyfunction]
pub fn end_peak(py: Python, is_whole: bool) -> PyResult<String> {
    let log = steps::end_here(py)
        .and_then(|log| is_whole.then_some(log).ok_or_else(|| Problem::refused("The step raised an error.")));
    ask(py, |probe| probe.end_peak(log))
}

#[pyfunction]
pub fn show_peak(peak: &str) -> PyResult<Output> {
    let peak = parse(peak)?;
    Ok((
        plain(&vramscope_render::peak::lines(&peak)),
        vramscope_render::html::frame(vramscope_render::peak::markup(&peak)),
    ))
}

#[pyfunction]
pub fn phase_started(py: Python) -> PyResult<u64> {
    tell(py, Probe::phase_started)
}

#[pyfunction]
pub fn phase_ended(py: Python, number: u64, name: &str, start: f64) -> PyResult<()> {
    tell(py, |probe| probe.phase_ended(number, name, start))
}
