//! Looks at objects through CPython's own slots and descriptors, so that none of the user's code can run.

use std::ffi::{c_int, c_void};

use pyo3::{
    ffi,
    prelude::*,
    types::{PyDict, PyList, PyString, PyType, PyWeakref},
};

pub type Object<'py> = Bound<'py, PyAny>;

pub fn address(object: &Object) -> usize {
    object.as_ptr() as usize
}

pub fn reference_count(object: &Object) -> usize {
    // SAFETY: the object is alive.
    unsafe { ffi::Py_REFCNT(object.as_ptr()) as usize }
}

/// By the real type. `isinstance` would ask the object for its `__class__`.
pub fn is_a(object: &Object, class: &Object) -> bool {
    is_subtype(object.get_type().as_any(), class)
}

pub fn is_subtype(kind: &Object, class: &Object) -> bool {
    let both_types = kind.is_instance_of::<PyType>() && class.is_instance_of::<PyType>();
    // SAFETY: both are types.
    both_types && unsafe { ffi::PyType_IsSubtype(kind.as_ptr().cast(), class.as_ptr().cast()) != 0 }
}

pub fn is_heap_type(kind: &Bound<PyType>) -> bool {
    // SAFETY: it is a type.
    unsafe { ffi::PyType_GetFlags(kind.as_type_ptr()) & ffi::Py_TPFLAGS_HEAPTYPE != 0 }
}

/// Whether CPython runs some code of the type's when one of its objects dies.
pub fn has_finalizer(kind: &Bound<PyType>) -> bool {
    // SAFETY: since 3.10 the slots of any type can be read.
    [ffi::Py_tp_finalize, ffi::Py_tp_del]
        .into_iter()
        .any(|slot| unsafe { !ffi::PyType_GetSlot(kind.as_type_ptr(), slot).is_null() })
}

/// Use it in place of `to_string()`. Python's `str()` first runs the handlers of pending signals, and `Display` drops what
/// they raise.
pub fn text(object: &Object) -> Option<String> {
    object.cast::<PyString>().ok().map(|text| text.to_string_lossy().into_owned())
}

/// How the collector finds the references of one type's objects.
#[derive(Clone, Copy)]
pub struct Traversal {
    traverse: ffi::traverseproc,
    is_collected: Option<ffi::inquiry>,
}

impl Traversal {
    pub fn of(kind: &Bound<PyType>) -> Option<Self> {
        let kind = kind.as_type_ptr();
        // SAFETY: since 3.10 the slots of any type can be read, and each has this signature or is null.
        unsafe {
            if ffi::PyType_GetFlags(kind) & ffi::Py_TPFLAGS_HAVE_GC == 0 {
                return None;
            }
            let slot = |slot| ffi::PyType_GetSlot(kind, slot);
            Some(Self {
                traverse: std::mem::transmute::<*mut c_void, Option<ffi::traverseproc>>(slot(ffi::Py_tp_traverse))?,
                is_collected: std::mem::transmute::<*mut c_void, Option<ffi::inquiry>>(slot(ffi::Py_tp_is_gc)),
            })
        }
    }

    /// Runs the type's own traversal on `object`, which must be alive and of this type.
    pub unsafe fn run(self, object: *mut ffi::PyObject, visit: ffi::visitproc, state: *mut c_void) -> c_int {
        // SAFETY: this is what `gc.get_referents` does.
        unsafe {
            let is_collected = self.is_collected.is_none_or(|is_collected| is_collected(object) != 0);
            if is_collected { (self.traverse)(object, visit, state) } else { 0 }
        }
    }
}

pub fn referents<'py>(object: &Object<'py>) -> Vec<Object<'py>> {
    unsafe extern "C" fn push(referent: *mut ffi::PyObject, found: *mut c_void) -> c_int {
        // SAFETY: `found` is the vector that was passed below.
        unsafe { (*found.cast::<Vec<*mut ffi::PyObject>>()).push(referent) };
        0
    }
    let mut found: Vec<*mut ffi::PyObject> = Vec::new();
    // SAFETY: `object` keeps each referent alive, and no Python code runs.
    unsafe {
        if let Some(traversal) = Traversal::of(&object.get_type()) {
            traversal.run(object.as_ptr(), push, std::ptr::from_mut(&mut found).cast());
        }
        found.into_iter().filter_map(|referent| Bound::from_borrowed_ptr_or_opt(object.py(), referent)).collect()
    }
}

/// An attribute as `class` itself defines it, whatever a subclass or a metaclass would make of it.
pub struct Getter<'py>(Object<'py>, ffi::descrgetfunc);

impl<'py> Getter<'py> {
    pub fn new(class: &Object<'py>, name: &str) -> PyResult<Self> {
        Self::of(class.getattr("__dict__")?.get_item(name)?)
            .ok_or_else(|| pyo3::exceptions::PyTypeError::new_err(format!("{name} is no descriptor")))
    }

    pub fn of(descriptor: Object<'py>) -> Option<Self> {
        // SAFETY: the slot has this signature, or is null.
        let get = unsafe {
            let slot = ffi::PyType_GetSlot(descriptor.get_type_ptr(), ffi::Py_tp_descr_get);
            std::mem::transmute::<*mut c_void, Option<ffi::descrgetfunc>>(slot)
        };
        Some(Self(descriptor, get?))
    }

    pub fn get(&self, object: &Object<'py>) -> Option<Object<'py>> {
        // SAFETY: a descriptor checks the object's type, and returns a new reference or raises.
        let value = unsafe {
            Bound::from_owned_ptr_or_err(object.py(), self.1(self.0.as_ptr(), object.as_ptr(), std::ptr::null_mut()))
        };
        value.ok().filter(|value| !value.is_none())
    }

    pub fn is_true(&self, object: &Object<'py>) -> bool {
        self.get(object).is_some_and(|flag| flag.is_truthy().unwrap_or(false))
    }
}

/// The attributes of classes.
pub struct Classes<'py> {
    name: Getter<'py>,
    dict: Getter<'py>,
    pub mro: Getter<'py>,
}

impl<'py> Classes<'py> {
    pub fn new(py: Python<'py>) -> PyResult<Self> {
        let getter = |name| Getter::new(py.get_type::<PyType>().as_any(), name);
        Ok(Self { name: getter("__name__")?, dict: getter("__dict__")?, mro: getter("__mro__")? })
    }

    pub fn name(&self, class: &Object<'py>) -> String {
        self.name.get(class).and_then(|name| text(&name)).unwrap_or_default()
    }

    pub fn name_of(&self, object: &Object<'py>) -> String {
        self.name(object.get_type().as_any())
    }

    /// The classes in which the object's attributes are looked up, in that order.
    pub fn bases_of(&self, object: &Object<'py>) -> Vec<Object<'py>> {
        self.mro.get(object.get_type().as_any()).iter().flat_map(items).collect()
    }

    /// What the first of the object's classes that has this name has under it, with that class.
    pub fn definition(&self, object: &Object<'py>, name: &str) -> Option<(Object<'py>, Object<'py>)> {
        self.bases_of(object).into_iter().find_map(|base| Some((self.dict(&base)?.get_item(name).ok()??, base)))
    }

    /// The dictionary behind the class's read-only view.
    pub fn dict(&self, class: &Object<'py>) -> Option<Bound<'py, PyDict>> {
        referents(&self.dict.get(class)?).pop()?.cast_into().ok()
    }
}

/// An instance's or a module's `__dict__`.
pub fn attributes<'py>(object: &Object<'py>) -> Option<Bound<'py, PyDict>> {
    // SAFETY: it returns a new reference, or raises for an object that has no dictionary.
    let found = unsafe {
        Bound::from_owned_ptr_or_err(object.py(), ffi::PyObject_GenericGetDict(object.as_ptr(), std::ptr::null_mut()))
    };
    found.ok()?.cast_into().ok()
}

/// The items of a list or a tuple, as far as it has been built.
pub fn items<'py>(sequence: &Object<'py>) -> impl Iterator<Item = Object<'py>> {
    let (size, item): (unsafe extern "C" fn(_) -> _, unsafe extern "C" fn(_, _) -> _) =
        match sequence.is_instance_of::<PyList>() {
            true => (ffi::PyList_Size, ffi::PyList_GetItem),
            false => (ffi::PyTuple_Size, ffi::PyTuple_GetItem),
        };
    // SAFETY: it is of the type that these take. They return a borrowed reference, or null for an unfilled place.
    unsafe {
        (0..size(sequence.as_ptr()))
            .map_while(move |at| Bound::from_borrowed_ptr_or_opt(sequence.py(), item(sequence.as_ptr(), at)))
    }
}

/// PyO3 yields the GIL when it first looks up each of these, which must not happen during a walk. For the
/// same reason, the search does not use `intern!`.
pub fn warm_up(py: Python) {
    let _ = (py.version_info(), py.get_type::<pyo3::panic::PanicException>());
}

/// What a weak reference or proxy points at. A cast that failed would import `weakref` for its error: that yields the
/// GIL, and may find the program's own module of that name.
pub fn weak_target<'py>(object: &Object<'py>) -> Option<Object<'py>> {
    if !object.is_instance_of::<PyWeakref>() {
        return None;
    }
    object.cast::<PyWeakref>().ok()?.upgrade()
}

/// `function` must be a plain or a built-in function.
pub fn function_name(function: &Object) -> String {
    function.getattr("__name__").ok().and_then(|name| text(&name)).unwrap_or_default()
}

/// How many objects ahead a loop asks for memory.
pub const PREFETCH_DISTANCE: usize = 12;

/// Starts to load an object. A walk spends most of its time waiting for objects that are scattered over the heap.
pub fn prefetch(object: *mut ffi::PyObject) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch reads nothing, and never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(object.cast())
    };
    #[cfg(not(target_arch = "x86_64"))]
    let _ = object;
}
