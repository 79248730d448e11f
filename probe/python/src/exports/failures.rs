//! Out-of-memory errors.

use pyo3::{
    prelude::*,
    types::{PyDict, PyList},
};
use vramscope_analysis::{
    advice::{ANY_SHELL, FrontEnd},
    findings::oom::{Figures, live::holder_tips},
};
use vramscope_probe::Probe;

use super::call::{running, tell};
use crate::{
    magic::{Output, plain},
    program,
};

#[pyfunction]
pub fn oom_is_due() -> bool {
    running().is_some_and(Probe::oom_is_due)
}

/// Takes what PyTorch gives an observer: the device, and the bytes asked for, allowed and free.
#[pyfunction]
pub fn failed(py: Python, told: (u32, u64, u64, u64), frames: Bound<PyList>, cells: Bound<PyDict>) -> PyResult<()> {
    let device = Some(told.0);
    let requested = Some(told.1);
    let limit = Some(told.2);
    let free = Some(told.3);
    let figures = Figures { library: Some("pytorch".into()), device, requested, limit, free, ..Figures::default() };
    let line = program::line_of(&frames, &cells);
    tell(py, |probe| probe.failed(figures, line))
}

/// `None` for an error that is not about GPU memory. Only in a notebook does the program go on.
#[pyfunction]
pub fn explain(
    py: Python,
    message: &str,
    frames: Bound<PyList>,
    cells: Bound<PyDict>,
    is_in_notebook: bool,
) -> PyResult<Option<Output>> {
    let line = program::line_of(&frames, &cells);
    Ok(tell(py, |probe| probe.explain_error(message, line))?.map(|explanation| {
        let more = explanation.holders.map(|found| holder_tips(&found, is_in_notebook)).unwrap_or_default();
        let finding = &explanation.finding;
        let front_end = if is_in_notebook { FrontEnd::Magic(None) } else { ANY_SHELL };
        (
            plain(&vramscope_render::finding::lines(finding, &more, &front_end)),
            vramscope_render::html::frame(vramscope_render::finding::markup(finding, &more, &front_end)),
        )
    }))
}
