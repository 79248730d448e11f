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
        neighbours::{neighbour_tips, workable_advice},
        situation::Situation,
        stronger_rescue,
    },
    peaks::log::Form,
};
use vramscope_probe::{Explanation, Probe};
use vramscope_protocol::{finding::Cause, process::Processes, text::count};

use super::call::{parse, running, tell};
use crate::{
    adapter_records,
    magic::{Output, plain},
    search::raw,
    steps::running_input,
};

fn situation_of(frames: &Bound<PyList>) -> Situation {
    let field = |frame: &Bound<PyAny>, name| raw::text(&frame.get_item(name).ok()?);
    Situation::of(frames.iter().filter_map(|frame| field(&frame, "filename").zip(field(&frame, "name"))))
}

/// What `input_of` gives: the shape, the type of element and its size.
type Input = (Vec<u64>, String, u64);

fn form(input: Option<Input>) -> Option<Form> {
    input.map(|(shape, dtype, element_bytes)| Form { shape, dtype, element_bytes })
}

/// `frames` are outermost first, and `classes` is what `vramscope._steps.classes` gives.
#[pyfunction]
pub fn input_of(frames: Vec<Bound<PyAny>>, classes: Bound<PyAny>) -> PyResult<Option<Input>> {
    Ok(running_input(&frames, classes.extract()?).map(|form| (form.shape, form.dtype, form.element_bytes)))
}

/// Only in a notebook does the program go on. `list_processes` returns what `vramscope ps --json` prints.
fn show(
    Explanation { mut finding, holders, figures }: Explanation,
    is_in_notebook: bool,
    list_processes: &Bound<PyAny>,
) -> PyResult<Output> {
    let crowded = finding.uuid.clone().filter(|_| finding.cause == Some(Cause::Neighbour));
    let Processes { processes } = match crowded {
        Some(_) => parse(&list_processes.call0()?.extract::<String>()?)?,
        None => Processes { processes: Vec::new() },
    };
    let (own, now) = (std::process::id(), vramscope_system::now());
    let others: Vec<_> = processes.iter().filter(|process| process.pid != own).collect();
    let mut more = Vec::new();
    if let Some(uuid) = &crowded {
        finding.advice = workable_advice(&finding.advice, &others, uuid);
        more = neighbour_tips(&processes, own, uuid, now);
    }
    more.extend(holders.iter().flat_map(|found| holder_tips(found, is_in_notebook)));
    let host_bytes = vramscope_system::host_ram::available_bytes(own, 0.0).unwrap_or(0);
    let settings = running().map(Probe::rescue_settings);
    more.extend(settings.and_then(|it| stronger_rescue::tip(&finding, &figures, &it, &others, (now, host_bytes))));
    let (finding, front_end) =
        if is_in_notebook { (finding, FrontEnd::Magic(None)) } else { (after_its_end(finding), ANY_SHELL) };
    Ok((
        plain(&vramscope_render::finding::lines(&finding, &more, &front_end)),
        vramscope_render::html::frame(vramscope_render::finding::markup(&finding, &more, &front_end)),
    ))
}

#[pyfunction]
pub fn oom_is_due() -> bool {
    running().is_some_and(Probe::oom_is_due)
}

/// Takes what PyTorch gives an observer: the device, and the bytes asked for, allowed and free.
#[pyfunction]
pub fn failed(
    py: Python,
    told: (u32, u64, u64, u64),
    frames: Bound<PyList>,
    input: Option<Input>,
    cells: Bound<PyDict>,
) -> PyResult<()> {
    let device = Some(told.0);
    let requested = Some(told.1);
    let limit = Some(told.2);
    let free = Some(told.3);
    let situation = situation_of(&frames);
    let figures = Figures {
        library: Some("pytorch".into()),
        device,
        requested,
        limit,
        free,
        situation,
        input: form(input),
        ..Figures::default()
    };
    let line = adapter_records::line_of(&frames, &cells);
    tell(py, |probe| probe.failed(figures, line))
}

/// `None` for an error that is not about GPU memory.
#[pyfunction]
pub fn explain(
    py: Python,
    message: &str,
    frames: Bound<PyList>,
    input: Option<Input>,
    cells: Bound<PyDict>,
    is_in_notebook: bool,
    list_processes: Bound<PyAny>,
) -> PyResult<Option<Output>> {
    let line = adapter_records::line_of(&frames, &cells);
    let situation = situation_of(&frames);
    let found = tell(py, |probe| probe.explain_error(message, line, situation, form(input)))?;
    found.map(|found| show(found, is_in_notebook, &list_processes)).transpose()
}

/// `None` unless the program went on after an error, and is to hear of it.
#[pyfunction]
pub fn explain_caught(py: Python, list_processes: Bound<PyAny>) -> PyResult<Option<String>> {
    let Some((number, found)) = tell(py, Probe::explain_caught)? else { return Ok(None) };
    let (errors, (text, _)) = (count(number as usize, "out-of-memory error"), show(found, false, &list_processes)?);
    Ok(Some(format!("The program caught {errors}. This is the last that was examined.\n{text}")))
}
