//! Ledgers, holders and owners, as JSON for the public functions and as output for `%vram`.

use pyo3::prelude::*;
use vramscope_analysis::{advice::FrontEnd, owners::on_device};
use vramscope_probe::Probe;
use vramscope_protocol::device::DeviceRef;

use super::call::{ask, call, raise};
use crate::{
    error::VramscopeError,
    magic::{self, Output, plain},
};

#[pyfunction]
pub fn ledgers(py: Python) -> PyResult<String> {
    ask(py, Probe::ledgers)
}

#[pyfunction]
pub fn holders(py: Python, device: Option<&str>, on_main_thread: bool) -> PyResult<String> {
    let device = device.map(str::parse).transpose().map_err(raise)?;
    ask(py, |probe| probe.holders(device, on_main_thread))
}

#[pyfunction]
pub fn owners(py: Python) -> PyResult<String> {
    ask(py, Probe::owners)
}

#[pyfunction]
pub fn show_owners(py: Python, device: Option<&str>, all: bool) -> PyResult<String> {
    let device = device.map(str::parse).transpose().map_err(raise)?;
    let found = call(py, |probe| on_device(probe.owners()?, device.as_ref()))?;
    if let Some(device) = device.filter(|_| found.devices.is_empty()) {
        return Err(raise(device.unused()));
    }
    Ok(plain(&vramscope_render::owners::lines(&found, all, &FrontEnd::Magic(None))))
}

#[pyfunction]
pub fn show_overview(py: Python, device: Option<&str>, all: bool) -> PyResult<Output> {
    let device = device.map(str::parse).transpose().map_err(raise)?;
    let overview = call(py, |probe| probe.overview(device.clone(), all))?;
    Ok(magic::overview(&overview, device))
}

#[pyfunction]
pub fn parse_size(typed: &str) -> PyResult<u64> {
    vramscope_render::typed::size(typed).map_err(VramscopeError::new_err)
}

#[pyfunction]
pub fn format_size(size_bytes: u64) -> String {
    vramscope_protocol::text::size(size_bytes)
}

#[pyfunction]
pub fn parse_device(typed: &str) -> PyResult<String> {
    Ok(typed.parse::<DeviceRef>().map_err(raise)?.to_string())
}
