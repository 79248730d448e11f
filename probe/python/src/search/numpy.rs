//! NumPy's arrays, which the collector does not track, and whose bases and object elements it cannot see.

use std::ffi::c_int;

use pyo3::{
    ffi,
    prelude::*,
    types::{PyByteArray, PyBytes},
};
use vramscope_analysis::heap::Form;

use super::{
    found::{Found, HiddenParts, Link},
    raw::{self, Classes, Object},
};

const OWNS_DATA: c_int = 4;

/// The head of `PyArrayObject`, which is part of NumPy's ABI in versions 1 and 2.
#[repr(C)]
struct Fields {
    head: ffi::PyObject,
    data: *mut *mut ffi::PyObject,
    rank: c_int,
    dimensions: *const isize,
    strides: *const isize,
    base: *mut ffi::PyObject,
    descriptor: *mut ffi::PyObject,
    flags: c_int,
}

struct View<'py> {
    data: *mut *mut ffi::PyObject,
    shape: Vec<u64>,
    strides: Vec<isize>,
    base: Option<Object<'py>>,
    descriptor: Object<'py>,
    owns_data: bool,
}

impl<'py> View<'py> {
    /// `array` must be an ndarray.
    fn of(array: &Object<'py>) -> Option<Self> {
        // SAFETY: an ndarray starts with these fields, and has `rank` dimensions.
        unsafe {
            let fields = &*array.as_ptr().cast::<Fields>();
            Some(Self {
                data: fields.data,
                shape: (0..fields.rank as usize).map(|axis| *fields.dimensions.add(axis) as u64).collect(),
                strides: (0..fields.rank as usize).map(|axis| *fields.strides.add(axis)).collect(),
                base: Bound::from_borrowed_ptr_or_opt(array.py(), fields.base),
                descriptor: Bound::from_borrowed_ptr_or_opt(array.py(), fields.descriptor)?,
                owns_data: fields.flags & OWNS_DATA != 0,
            })
        }
    }

    fn length(&self) -> u64 {
        self.shape.iter().fold(1, |length, size| length.saturating_mul(*size))
    }

    fn bytes(&self) -> Option<u64> {
        let item: u64 = self.descriptor.getattr("itemsize").ok()?.extract().ok()?;
        Some(self.length().saturating_mul(item))
    }
}

/// `array` must be an instance of `ndarray`. Its memory is looked at only if `on_cpu`.
pub fn array<'py>(
    array: &Object<'py>,
    ndarray: &Object<'py>,
    on_cpu: bool,
    classes: &Classes<'py>,
) -> Option<HiddenParts<'py>> {
    let py = array.py();
    let view = View::of(array)?;
    let mut hidden = HiddenParts::default();
    hidden.links.extend(view.base.clone().map(|base| (Link::ArrayBase, base)));
    if view.owns_data && !view.data.is_null() && view.descriptor.getattr("hasobject").ok()?.is_truthy().ok()? {
        let item_bytes: usize = view.descriptor.getattr("itemsize").ok()?.extract().ok()?;
        for offset in object_offsets(&view.descriptor).ok()? {
            // SAFETY: an array that owns its data is dense, and an object field is null or a living object.
            let element = |at: u64| unsafe {
                Bound::from_borrowed_ptr_or_opt(
                    py,
                    view.data.byte_add(at as usize * item_bytes + offset).read_unaligned(),
                )
            };
            hidden.links.extend((0..view.length()).filter_map(|at| Some((Link::Element(at as u32), element(at)?))));
        }
    }
    if on_cpu {
        let mut owner = View::of(array)?;
        while let Some(base) = owner.base.clone().filter(|base| raw::is_a(base, ndarray)) {
            owner = View::of(&base)?;
        }
        // Any other memory is a mapped file's, or belongs to a base that the search looks at by itself.
        let is_bytes = |base: &Object| base.is_instance_of::<PyBytes>() || base.is_instance_of::<PyByteArray>();
        let size_bytes =
            owner.bytes().filter(|bytes| *bytes > 0 && (owner.owns_data || owner.base.iter().any(is_bytes)));
        hidden.found = size_bytes.and_then(|size_bytes| {
            let dtype = classes.name(&view.descriptor.getattr("type").ok()?);
            let library = "numpy".into();
            let address = owner.data as u64;
            let own_bytes = view.bytes()?;
            let shape = view.shape;
            Some(Found { ordinal: None, address, form: Form { library, size_bytes, own_bytes, shape, dtype }.into() })
        });
    }
    Some(hidden)
}

/// Whether it is a plain view of an array that owns its memory, in the order that `copy()` gives.
pub fn can_be_copied(array: &Object, ndarray: &Object) -> bool {
    let is_plain = |one: &&Object| one.get_type().is(ndarray);
    let Some(view) = Some(array).filter(is_plain).and_then(View::of) else { return false };
    let base = view.base.as_ref().filter(is_plain).and_then(View::of);
    view.strides.is_sorted_by(|a, b| a >= b && *b > 0) && base.is_some_and(|base| base.owns_data)
}

/// Where an element of this type has objects: at its start, or in the fields of a record.
fn object_offsets(descriptor: &Object) -> PyResult<Vec<usize>> {
    let (names, mut offsets) = (descriptor.getattr("names")?, Vec::new());
    if names.is_none() {
        return Ok(Vec::from_iter((raw::text(&descriptor.getattr("kind")?).as_deref() == Some("O")).then_some(0)));
    }
    for name in raw::items(&names) {
        let field = descriptor.getattr("fields")?.get_item(name)?;
        let start: usize = field.get_item(1)?.extract()?;
        offsets.extend(object_offsets(&field.get_item(0)?)?.into_iter().map(|offset| start + offset));
    }
    Ok(offsets)
}
