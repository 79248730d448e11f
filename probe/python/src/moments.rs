//! Tells whether a thread, where it was interrupted, can stop or run the probe's Python code. It runs none itself.

use pyo3::{ffi, prelude::*};

use crate::search::frames::code_text;

/// Under these, the probe's code would be compiled, traced or counted as the program's, or a tensor is half made.
const PYTORCH_FOLDERS: [&str; 7] = [
    "/torch/_dynamo/",
    "/torch/_inductor/",
    "/torch/_functorch/",
    "/torch/autograd/",
    "/torch/fx/",
    "/torch/jit/",
    "/torch/cuda/",
];
const OTHER_UNSAFE_FILES: [&str; 2] = ["/vramscope/_", "<frozen importlib"];

fn modules(py: Python<'_>) -> Bound<'_, PyAny> {
    // SAFETY: it returns a borrowed reference.
    unsafe { Bound::from_borrowed_ptr(py, ffi::PyImport_GetModuleDict()) }
}

fn attribute<'py>(py: Python<'py>, module: &str, name: &str) -> Option<Bound<'py, PyAny>> {
    modules(py).get_item(module).ok()?.getattr("__dict__").ok()?.get_item(name).ok()
}

fn is_capturing_graph(py: Python) -> bool {
    let is_true = |value: Option<Bound<PyAny>>| value.is_some_and(|value| value.is_truthy().unwrap_or(false));
    is_true(attribute(py, "torch.cuda", "_initialized"))
        && is_true(attribute(py, "torch._C", "_cuda_isCurrentStreamCapturing").and_then(|ask| ask.call0().ok()))
}

/// For the calling thread. One of autograd's own threads has no frame of PyTorch's while it runs a hook.
pub fn is_in_backward(py: Python) -> bool {
    let task = attribute(py, "torch._C", "_current_graph_task_id").and_then(|ask| ask.call0().ok()?.extract().ok());
    task.is_some_and(|task: i64| task != -1)
}

pub fn is_in_backward_or_capture(py: Python) -> bool {
    is_in_backward(py) || is_capturing_graph(py)
}

pub fn is_in_pytorchs_machinery(frame: &Bound<PyAny>) -> bool {
    let file = code_text(frame, "co_filename");
    PYTORCH_FOLDERS.iter().any(|folder| file.contains(folder))
}

/// The frame and its callers.
pub fn outwards(frame: Option<Bound<'_, PyAny>>) -> impl Iterator<Item = Bound<'_, PyAny>> {
    std::iter::successors(frame, |frame| frame.getattr("f_back").ok().filter(|back| !back.is_none()))
}

pub fn is_safe(py: Python) -> PyResult<bool> {
    // A debugger would step into it.
    if !modules(py).get_item("sys")?.call_method0("gettrace")?.is_none() {
        return Ok(false);
    }
    let is_unsafe = |frame: Bound<PyAny>| {
        let file = code_text(&frame, "co_filename");
        is_in_pytorchs_machinery(&frame) || OTHER_UNSAFE_FILES.iter().any(|part| file.contains(part))
    };
    // SAFETY: it returns a borrowed reference, or null.
    let frame = unsafe { Bound::from_borrowed_ptr_or_opt(py, ffi::PyEval_GetFrame().cast()) };
    Ok(!outwards(frame).any(is_unsafe) && !is_capturing_graph(py))
}
