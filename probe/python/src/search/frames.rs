//! Reads frames' variables. `f_locals` will not do: before 3.13 it leaves a copy that outlives the user's `del`.

use std::sync::OnceLock;

use pyo3::{ffi, prelude::*, types::PyDict};
use vramscope_probe::read_words;

use super::raw::{self, Object};

/// The flag of code whose variables are in the frame, as a function's are and a module's are not.
const OPTIMIZED: u32 = 1;
/// Byte offsets in the two versions that lack `PyFrame_GetVar`. Neither takes changes of layout any more. Later versions
/// have the interpreter's frame in the same place.
const V310_LOCALS: usize = 352;
const V311_INTERPRETER_FRAME: usize = 24;
const V311_LOCALS: usize = 72;
/// The interpreter's frame has at most so many words before its variables.
const MAX_HEADER_WORDS: usize = 12;
/// From 3.14 on, a reference in a frame has flags in these bits.
const REFERENCE_FLAGS: u64 = 3;

type GetVar = unsafe extern "C" fn(*mut ffi::PyObject, *mut ffi::PyObject) -> *mut ffi::PyObject;

pub struct Running<'py> {
    pub thread: u64,
    pub frame: Object<'py>,
}

/// Every frame of every thread.
pub fn running(py: Python<'_>) -> PyResult<Vec<Running<'_>>> {
    // SAFETY: it returns a borrowed reference, or null.
    let lister = unsafe { Borrowed::from_ptr_or_opt(py, ffi::PySys_GetObject(c"_current_frames".as_ptr())) };
    let mut frames = Vec::new();
    for (thread, mut frame) in lister.map_or_else(|| Ok(PyDict::new(py).into_any()), |l| l.call0())?.cast::<PyDict>()? {
        while !frame.is_none() {
            let back = frame.getattr("f_back")?;
            frames.push(Running { thread: thread.extract()?, frame: std::mem::replace(&mut frame, back) });
        }
    }
    Ok(frames)
}

pub fn code_text(frame: &Object, attribute: &str) -> String {
    let found = frame.getattr("f_code").and_then(|code| code.getattr(attribute));
    found.ok().and_then(|found| raw::text(&found)).unwrap_or_default()
}

/// Whether the frame's code uses that global or attribute.
pub fn code_names(frame: &Object, name: &str) -> bool {
    let names = frame.getattr("f_code").and_then(|code| code.getattr("co_names"));
    names.is_ok_and(|all| raw::items(&all).any(|one| raw::text(&one).as_deref() == Some(name)))
}

pub fn is_backward(frame: &Object) -> bool {
    matches!(&*code_text(frame, "co_name"), "_engine_run_backward" | "backward" | "grad")
        && code_text(frame, "co_filename").contains("torch/autograd/")
}

/// Whether PyTorch may be changing gradients or graphs under this frame, without the GIL.
///
/// A backward pass does. So does `tensor.grad = None`: it yields the GIL while `grad` still points at the
/// tensor that it is destroying, and reading that is a segmentation fault. `stores` are the opcodes that set attributes.
pub fn disturbs_autograd(frame: &Object, stores: &[u8]) -> bool {
    let is_storing = || -> PyResult<bool> {
        let code = frame.getattr("f_code")?;
        let at = frame.getattr("f_lasti")?.extract::<isize>()?;
        let opcode: u8 = code.getattr("co_code")?.get_item(at.max(0))?.extract()?;
        let says = |table, word| {
            code.getattr(table).map(|all| raw::items(&all).any(|one| raw::text(&one).as_deref() == Some(word)))
        };
        Ok(stores.contains(&opcode) || (says("co_names", "setattr")? && says("co_consts", "grad")?))
    };
    is_backward(frame) || is_storing().unwrap_or(true)
}

/// Whether it is a function's frame, and not a module's or a class's.
pub fn has_own_variables(frame: &Object) -> bool {
    let flags = frame.getattr("f_code").and_then(|code| code.getattr("co_flags")?.extract::<u32>());
    flags.is_ok_and(|flags| flags & OPTIMIZED != 0)
}

/// The frame's bound variables. One that a closure shares may come as its cell.
pub fn variables<'py>(frame: &Object<'py>) -> PyResult<Vec<(String, Object<'py>)>> {
    let py = frame.py();
    let code = frame.getattr("f_code")?;
    if !has_own_variables(frame) {
        return Ok(Vec::new());
    }
    let minor = py.version_info().minor;
    let mut names: Vec<String> = code.getattr("co_varnames")?.extract()?;
    let cells: Vec<String> = code.getattr("co_cellvars")?.extract()?;
    // From 3.11 on, an argument that is a cell has one slot and not two.
    let cells: Vec<String> = cells.into_iter().filter(|name| minor == 10 || !names.contains(name)).collect();
    names.extend(cells.into_iter().chain(code.getattr("co_freevars")?.extract::<Vec<String>>()?));

    Ok(names
        .into_iter()
        .enumerate()
        .filter_map(|(slot, name)| variable(frame, slot, &name).map(|value| (name, value)))
        .collect())
}

/// The variable that has this slot and this name.
pub fn variable<'py>(frame: &Object<'py>, slot: usize, name: &str) -> Option<Object<'py>> {
    let (py, minor) = (frame.py(), frame.py().version_info().minor);
    let base = frame.as_ptr().cast::<u8>();
    // SAFETY: `frame` is a frame of this version, with a slot for each name that holds null or a living object.
    unsafe {
        let slots = match minor {
            10 => base.add(V310_LOCALS),
            11 => base.add(V311_INTERPRETER_FRAME).cast::<*mut u8>().read().add(V311_LOCALS),
            _ => {
                let name = pyo3::types::PyString::new(py, name);
                return Bound::from_owned_ptr_or_err(py, get_var()?(frame.as_ptr(), name.as_ptr())).ok();
            }
        };
        Bound::from_borrowed_ptr_or_opt(py, slots.cast::<*mut ffi::PyObject>().add(slot).read())
    }
}

/// The words in and around the frame's stack of operands. CPython does not say which are in use, so each may be the
/// address of an object, of a freed one, or of nothing.
pub fn possible_operands(frame: &Object) -> Vec<u64> {
    let find = || {
        let (code, base) = (frame.getattr("f_code").ok()?, raw::address(frame));
        let start = match frame.py().version_info().minor {
            10 => (base + V310_LOCALS) as u64,
            _ => read_words::<1>((base + V311_INTERPRETER_FRAME) as u64)?[0],
        };
        let names = ["co_varnames", "co_cellvars", "co_freevars"].map(|table| code.getattr(table).ok()?.len().ok());
        let depth: usize = code.getattr("co_stacksize").ok()?.extract().ok()?;
        let count = MAX_HEADER_WORDS + names.into_iter().sum::<Option<usize>>()? + depth;
        let words = (start..).step_by(size_of::<u64>()).take(count).map_while(read_words::<1>);
        Some(words.map(|[word]| word & !REFERENCE_FLAGS).filter(|word| *word != 0).collect())
    };
    find().unwrap_or_default()
}

/// It is outside the stable ABI, so it is looked up. The first call takes the dynamic loader's lock.
pub fn get_var() -> Option<GetVar> {
    static FOUND: OnceLock<Option<GetVar>> = OnceLock::new();
    // SAFETY: the symbol has this signature in every version that has it.
    *FOUND.get_or_init(|| unsafe {
        std::mem::transmute::<*mut libc::c_void, Option<GetVar>>(libc::dlsym(
            libc::RTLD_DEFAULT,
            c"PyFrame_GetVar".as_ptr(),
        ))
    })
}
