//! Collects the GPU addresses that the program has in integers, ctypes objects, DLPack capsules and unfinished calls.

use std::{cell::RefCell, ffi::CStr, ops::Range};

use pyo3::{ffi, prelude::*, types::PyInt};
use vramscope_analysis::heap::LiveBlock;
use vramscope_probe::{read_scattered, read_words};

use super::{
    frames,
    raw::{Classes, Object},
};

/// In words: where a NumPy integer has its value, and a ctypes object the address of its bytes.
const FIRST_FIELD_AT: usize = size_of::<ffi::PyObject>() / size_of::<u64>();
const CTYPES_SIZE_AT: usize = FIRST_FIELD_AT + 3;
/// Only so much of a ctypes object is read. A larger one is a buffer, and not a table of pointers.
const MAX_CTYPES_WORDS: usize = 4096;
/// A freed object has a pointer, or zero, in place of its reference count.
const LIVE_COUNTS: Range<u64> = 1..1 << 31;
const INTEGER_DIGIT_BITS: u32 = 30;
/// The length field of a positive `int` of two digits, which an address is, before Python 3.12 and since.
const TWO_DIGITS: [u64; 2] = [2, 2 << 3];
/// In words: where DLPack's two structures have their data.
const DLPACK_DATA_AT: [usize; 2] = [0, 4];

#[derive(Clone, Copy)]
pub enum AddressKind {
    Integer,
    NumpyInteger,
    Ctypes,
    Capsule,
}

impl AddressKind {
    /// A subclass of `int` does not count, so that vramscope's own results can have addresses.
    pub fn of<'py>(object: &Object<'py>, classes: &Classes<'py>) -> Option<Self> {
        let inherits =
            |names: &[&str]| classes.bases_of(object).iter().any(|base| names.contains(&&*classes.name(base)));
        if object.is_exact_instance_of::<PyInt>() {
            Some(Self::Integer)
        } else if classes.name_of(object) == "PyCapsule" {
            Some(Self::Capsule)
        } else if inherits(&["int64", "uint64", "longlong", "ulonglong"]) && inherits(&["generic"]) {
            Some(Self::NumpyInteger)
        } else {
            inherits(&["_CData"]).then_some(Self::Ctypes)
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

    fn keep(&self, address: u64) {
        self.found.borrow_mut().extend(self.wanted.contains(&address).then_some(address));
    }

    /// # Safety
    /// The object must be alive, and of this kind.
    pub unsafe fn note(&self, object: *mut ffi::PyObject, kind: AddressKind) {
        let keep = |address| self.keep(address);
        match kind {
            // SAFETY: for an integer it cannot fail.
            AddressKind::Integer => keep(unsafe { ffi::PyLong_AsUnsignedLongLongMask(object) }),
            // SAFETY: it has 64 bits after its header.
            AddressKind::NumpyInteger => keep(unsafe { object.cast::<u64>().add(FIRST_FIELD_AT).read() }),
            AddressKind::Ctypes => ctypes_words(object).into_iter().flatten().for_each(keep),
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

    /// With those among the arguments of calls that have not begun or not returned, to which no object refers.
    pub fn sorted(&self, py: Python) -> Vec<u64> {
        let running = frames::running(py).unwrap_or_default();
        let operands = running.iter().flat_map(|one| frames::possible_operands(&one.frame));
        operands.filter_map(integer_at).for_each(|address| self.keep(address));
        let mut all = self.found.borrow().clone();
        all.sort_unstable();
        all
    }
}

fn ctypes_words(object: *mut ffi::PyObject) -> Option<Vec<u64>> {
    let fields = read_words::<{ CTYPES_SIZE_AT + 1 }>(object as u64)?;
    let mut words = vec![0; MAX_CTYPES_WORDS.min(fields[CTYPES_SIZE_AT] as usize / size_of::<u64>())];
    read_scattered([(fields[FIRST_FIELD_AT], size_of_val(&*words))], &mut words).map(|()| words)
}

/// The value of a living `int` of two digits, if one is at this place. The place may be any number.
fn integer_at(place: u64) -> Option<u64> {
    let [count, class, length, digits] = read_words(place)?;
    let is_integer =
        class == &raw const ffi::PyLong_Type as u64 && LIVE_COUNTS.contains(&count) && TWO_DIGITS.contains(&length);
    is_integer.then_some(u64::from(digits as u32) | (digits >> u32::BITS) << INTEGER_DIGIT_BITS)
}
