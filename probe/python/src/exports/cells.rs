//! What a notebook's shell tells the probe, and asks it, around each cell.

use pyo3::prelude::*;
use vramscope_probe::{Probe, SafePoints};
use vramscope_protocol::text;
use vramscope_render::event::EventText;

use super::call::{running, tell};

#[pyfunction]
pub fn shell_state(cell_running: bool, name: Option<String>) {
    if let Some(mut state) = running().map(Probe::state) {
        state.safe_points = SafePoints::BetweenCells;
        state.cell_running = cell_running;
        state.name = name;
    }
}

#[pyfunction]
pub fn cell_started(py: Python) -> PyResult<()> {
    tell(py, Probe::cell_started)
}

#[pyfunction]
pub fn cell_ended(py: Python, count: Option<u64>, start: f64, id: Option<&str>, error: Option<&str>) -> PyResult<()> {
    tell(py, |probe| probe.cell_ended(count, start, id, error))
}

#[pyfunction]
pub fn is_parked() -> bool {
    running().is_some_and(Probe::is_parked)
}

#[pyfunction]
pub fn is_lost() -> bool {
    running().is_some_and(Probe::is_lost)
}

/// What others have done to this process since the last call, and when.
#[pyfunction]
pub fn announcements() -> Vec<(f64, String)> {
    let told = running().map(|probe| std::mem::take(&mut probe.state().announcements));
    told.into_iter().flatten().filter_map(|(time, what)| Some((time, text::printable(&what.announcement()?)))).collect()
}
