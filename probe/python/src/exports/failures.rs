//! Out-of-memory errors.

use pyo3::{
    prelude::*,
    types::{PyDict, PyList},
};
use vramscope_analysis::{
    advice::{ANY_SHELL, FrontEnd},
    findings::oom::{
        Figures,
        live::{after_its_end, holder_tips},
        situation::Situation,
    },
};
use vramscope_probe::{Explanation, Probe};
use vramscope_protocol::text::count;

use super::call::{running, tell};
use crate::{
    magic::{Output, plain},
    program,
    search::raw,
};

fn situation_of(frames: &Bound<PyList>) -> Situation {
    let field = |frame: &Bound<PyAny>, name| raw::text(&frame.get_item(name).ok()?);
    Situation::of(frames.iter().filter_map(|frame| field(&frame, "filename").zip(field(&frame, "name"))))
}

/// Only in a notebook does the program go on.
fn show(Explanation { finding, holders }: Explanation, is_in_notebook: bool) -> Output {
    let more = holders.map(|found| holder_tips(&found, is_in_notebook)).unwrap_or_default();
    let (finding, front_end) =
        if is_in_notebook { (finding, FrontEnd::Magic(None)) } else { (after_its_end(finding), ANY_SHELL) };
    (
        plain(&vramscope_render::finding::lines(&finding, &more, &front_end)),
        vramscope_render::html::frame(vramscope_render::finding::markup(&finding, &more, &front_end)),
    )
}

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
    let situation = situation_of(&frames);
    let figures =
        Figures { library: Some("pytorch".into()), device, requested, limit, free, situation, ..Figures::default() };
    let line = program::line_of(&frames, &cells);
    tell(py, |probe| probe.failed(figures, line))
}

/// `None` for an error that is not about GPU memory.
#[pyfunction]
pub fn explain(
    py: Python,
    message: &str,
    frames: Bound<PyList>,
    cells: Bound<PyDict>,
    is_in_notebook: bool,
) -> PyResult<Option<Output>> {
    let line = program::line_of(&frames, &cells);
    let situation = situation_of(&frames);
    Ok(tell(py, |probe| probe.explain_error(message, line, situation))?.map(|found| show(found, is_in_notebook)))
}

/// `None` unless the program went on after an error, and is to hear of it.
#[pyfunction]
pub fn explain_caught(py: Python) -> PyResult<Option<String>> {
    Ok(tell(py, Probe::explain_caught)?.map(|(number, found)| {
        let errors = count(number as usize, "out-of-memory error");
        format!("The program caught {errors}. This is the last that was examined.\n{}", show(found, false).0)
    }))
}
