//! Collects the GPU addresses that the program has in integers, ctypes objects and DLPack capsules.

use std::{cell::RefCell, ffi::CStr, ops::Range};

use pyo3::{ffi, prelude::*, types::PyInt};
use vramscope_analysis::heap::LiveBlock;
use vramscope_probe::read_words;

use super::raw::{Classes, Object};

/// In words: where a ctypes object has the address of its bytes, and where DLPack's two structures have their data.
const CTYPES_BYTES_AT: usize = size_of::<ffi::PyObject>() / size_of::<u64>();
const DLPACK_DATA_AT: [usize; 2] = [0, 4];

#[derive(Clone, Copy)]
pub enum AddressKind {
    Integer,
    Ctypes,
    Capsule,
}

impl AddressKind {
    /// A subclass of `int` does not count, so that vramscope's own results can have addresses.
    pub fn of<'py>(object: &Object<'py>, classes: &Classes<'py>) -> Option<Self> {
        let is_ctypes = |base: &Object<'py>| matches!(&*classes.name(base), "_SimpleCData" | "_Pointer");
        if object.is_exact_instance_of::<PyInt>() {
            Some(Self::Integer)
        } else if classes.name_of(object) == "PyCapsule" {
            Some(Self::Capsule)
        } else {
            classes.bases_of(object).iter().any(is_ctypes).then_some(Self::Ctypes)
        }
    }
}

#[derive(Default)]
pub struct Addresses {
    /// From the first block to the last.
    wanted: Range<u64>,
    found: RefCell<Vec<u64>>,
}

impl Addresses {
    /// `None` where the allocators list no blocks.
    pub fn among(live: &[LiveBlock]) -> Option<Self> {
        let (start, end) =
            (live.iter().map(|it| it.address).min()?, live.iter().map(|it| it.address + it.size_bytes).max()?);
        Some(Self { wanted: start..end, found: RefCell::default() })
    }

    /// # Safety
    /// The object must be alive, and of this kind.
    pub unsafe fn note(&self, object: *mut ffi::PyObject, kind: AddressKind) {
        let keep = |address: u64| self.found.borrow_mut().extend(self.wanted.contains(&address).then_some(address));
        match kind {
            // SAFETY: for an integer it cannot fail.
            AddressKind::Integer => keep(unsafe { ffi::PyLong_AsUnsignedLongLongMask(object) }),
            AddressKind::Ctypes => {
                let bytes = read_words::<{ CTYPES_BYTES_AT + 1 }>(object as u64).map(|words| words[CTYPES_BYTES_AT]);
                bytes.and_then(read_words).into_iter().for_each(|[address]| keep(address));
            }
            // SAFETY: a capsule gives its pointer for its own name.
            AddressKind::Capsule => unsafe {
                let name = ffi::PyCapsule_GetName(object);
                if !name.is_null() && CStr::from_ptr(name).to_string_lossy().contains("dltensor") {
                    let words = read_words::<5>(ffi::PyCapsule_GetPointer(object, name) as u64);
                    words.into_iter().flat_map(|words| DLPACK_DATA_AT.map(|at| words[at])).for_each(keep);
                }
            },
        }
    }

    pub fn sorted(&self) -> Vec<u64> {
        let mut all = self.found.borrow().clone();
        all.sort_unstable();
        all
    }
}
