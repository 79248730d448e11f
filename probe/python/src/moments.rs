//! Tells whether the main thread, where it was interrupted, can run the probe's Python code. It runs none itself.

use pyo3::{ffi, prelude::*, types::PyDict};

/// Under these, the probe's code would be compiled, traced or counted as the program's, or a tensor is half made.
const UNSAFE_FILES: [&str; 9] = [
    "/torch/_dynamo/",
    "/torch/_inductor/",
    "/torch/_functorch/",
    "/torch/autograd/",
    "/torch/fx/",
    "/torch/jit/",
    "/torch/cuda/",
    "/vramscope/_",
    "<frozen importlib",
];

fn is_capturing_graph(modules: &Bound<PyDict>) -> Option<bool> {
    let attribute =
        |module: &str, name: &str| modules.get_item(module).ok()??.getattr("__dict__").ok()?.get_item(name).ok();
    if !attribute("torch.cuda", "_initialized")?.is_truthy().ok()? {
        return None;
    }
    attribute("torch._C", "_cuda_isCurrentStreamCapturing")?.call0().ok()?.is_truthy().ok()
}

pub fn is_safe(py: Python) -> PyResult<bool> {
    // SAFETY: each returns a borrowed reference, or null.
    let (frame, modules) = unsafe {
        let frame = Bound::from_borrowed_ptr_or_opt(py, ffi::PyEval_GetFrame().cast());
        (frame, Bound::from_borrowed_ptr(py, ffi::PyImport_GetModuleDict()).cast_into::<PyDict>()?)
    };
    // A debugger would step into it.
    if !modules.as_any().get_item("sys")?.call_method0("gettrace")?.is_none() {
        return Ok(false);
    }
    for frame in std::iter::successors(frame, |frame| frame.getattr("f_back").ok().filter(|back| !back.is_none())) {
        let file = crate::search::frames::code_text(&frame, "co_filename");
        if UNSAFE_FILES.iter().any(|part| file.contains(part)) {
            return Ok(false);
        }
    }
    Ok(is_capturing_graph(&modules) != Some(true))
}
