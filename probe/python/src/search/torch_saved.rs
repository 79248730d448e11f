//! What an autograd node has saved, in PyTorch 2.9 and older.
//!
//! Python can get at it there only by unpacking it, which runs the program's hooks and, under checkpointing, its forward
//! pass. So the C++ objects are read. The kernel does the reading, and each object's class is checked by its name.

use std::{ffi::CStr, ptr::null};

use pyo3::{ffi, prelude::*};
use rustc_hash::FxHashMap;
use vramscope_probe::read_words;

use super::raw::{self, Object};

/// Where pybind11 has the address of the C++ object, in words: right after the Python object's head.
const VALUE_AT: usize = size_of::<ffi::PyObject>() / size_of::<u64>();
/// A `SavedVariable` starts with its tensor, and has its hooks in one of these words, by the version.
const HOOKS_AT: std::ops::Range<usize> = 5..10;
const HOOKS_CLASS: &str = "N5torch8autograd20PySavedVariableHooksE";

pub struct SavedTensors<'py> {
    wrap: Object<'py>,
    /// By the address of the class's table of functions.
    class_names: FxHashMap<u64, Option<String>>,
}

impl<'py> SavedTensors<'py> {
    /// `wrap` is `torch._C._wrap_tensor_impl`.
    pub fn new(wrap: Object<'py>) -> Self {
        Self { wrap, class_names: FxHashMap::default() }
    }

    /// By the Itanium ABI, the table has the type's description just before it, whose second word is its name.
    fn class_of(&mut self, object: u64) -> Option<&str> {
        let [table] = read_words(object)?;
        let name = || {
            let [description] = read_words(table.checked_sub(8)?)?;
            let [_, name] = read_words(description)?;
            let bytes = read_words::<8>(name)?.map(u64::to_ne_bytes);
            Some(CStr::from_bytes_until_nul(bytes.as_flattened()).ok()?.to_str().ok()?.to_owned())
        };
        self.class_names.entry(table).or_insert_with(name).as_deref()
    }

    /// The tensor or, where hooks have packed it, the unpacking hook and what it was packed into. `None` if that cannot
    /// be told. No backward pass may be running.
    pub fn contents(&mut self, saved: &Object<'py>) -> Option<Vec<Object<'py>>> {
        let py = saved.py();
        let variable = read_words::<{ VALUE_AT + 1 }>(raw::address(saved) as u64)?[VALUE_AT];
        let fields = read_words::<{ HOOKS_AT.end }>(variable)?;
        let class = self.class_of(fields[0]).filter(|class| class.contains("TensorImpl"))?;
        if !class.contains("Undefined") {
            // SAFETY: it returns a new reference, or raises. The node keeps the tensor alive.
            let capsule = unsafe { Bound::from_owned_ptr_or_err(py, ffi::PyCapsule_New(fields[0] as _, null(), None)) };
            return Some(vec![self.wrap.call1((capsule.ok()?,)).ok()?]);
        }
        let Some(hooks) = fields[HOOKS_AT].iter().find(|field| self.class_of(**field) == Some(HOOKS_CLASS)) else {
            return Some(Vec::new());
        };
        let [_, _, unpack, packed] = read_words(*hooks)?;
        // SAFETY: these are references that the hooks own, or null.
        Some(
            [unpack, packed]
                .into_iter()
                .filter_map(|at| unsafe { Bound::from_borrowed_ptr_or_opt(py, at as _) })
                .collect(),
        )
    }
}
