//! What Python tells the search before it starts. See `vramscope._search_context`.
//!
//! It is copied into Rust values, and the Python containers die first. They would pass for holders otherwise.

use std::time::Duration;

use pyo3::{prelude::*, types::PyDict};
use rustc_hash::FxHashMap;
use vramscope_analysis::{
    heap::Form,
    lookups::bytecode::{Direction, Interpreter, Opcode},
};
use vramscope_gpu::loaded_driver;
use vramscope_protocol::holder_id::HolderId;

use super::{
    found::Found,
    raw::{self, Object},
};

/// A holder's id and name.
#[derive(Clone)]
pub struct Identity {
    pub id: HolderId,
    pub name: String,
}

impl<'py> FromPyObject<'_, 'py> for Identity {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let (id, name): (Object, Object) = object.extract()?;
        let text = |object| raw::text(object).unwrap_or_default();
        Ok(Self { id: text(&id).into(), name: text(&name) })
    }
}

#[derive(FromPyObject)]
pub struct SearchContext<'py> {
    pub modules: Bound<'py, PyDict>,
    pub variables: Bound<'py, PyDict>,
    /// Other dictionaries whose keys are roots: the dictionary, its owner, and the start of their ids and names.
    pub namespaces: Vec<(Bound<'py, PyDict>, Object<'py>, Identity)>,
    /// Keys that belong to another holder than their name says, by the addresses of the dictionary and the key.
    pub claims: std::collections::HashMap<(usize, usize), Identity>,
    pub handlers: Vec<(Identity, Object<'py>)>,
    /// For each resource: the classes whose objects are its own whoever refers to them, and pieces of the ids of the
    /// roots that are part of it.
    pub resources: Vec<(Identity, Vec<Object<'py>>, Vec<String>)>,
    pub threads: std::collections::HashMap<u64, Identity>,
    pub torch: Option<Object<'py>>,
    /// What the size of a tensor on a GPU is rounded up to.
    pub torch_block_bytes: u64,
    /// Before PyTorch 2.2, a storage's Python object dies with its last Python reference, and leaves any weak reference to
    /// it dangling.
    pub torch_keeps_storages: bool,
    pub ndarray: Option<Object<'py>>,
    /// The types of arrays that an adapter describes.
    pub array_types: Vec<Object<'py>>,
    /// `types`, `functools` and the like, by the names in `vramscope._search_context.TYPES`.
    pub types: Types<'py>,
    /// The opcodes that set or delete an attribute.
    pub stores: Vec<u8>,
    #[pyo3(attribute("opcodes"), from_py_with = interpreter)]
    pub interpreter: Interpreter,
    /// The bytecode of a method that only returns an attribute.
    pub plain_getter: Vec<u8>,
    /// The probe's own exit function, and `atexit._ncallbacks`.
    pub exit_functions: (Object<'py>, Object<'py>),
    /// The caches of libraries' cached functions. Each object's `clear` is its library's own way to empty it.
    pub caches: Vec<(Identity, Object<'py>)>,
    /// Objects that only a library's native code refers to, by their resource.
    pub native_objects: Vec<(Identity, Object<'py>)>,
    pub model_types: Option<ModelTypes<'py>>,
    pub task_types: Vec<Object<'py>>,
    /// Whether the user's program is a module that a launcher has imported.
    pub is_launched: bool,
    pub standard_modules: std::collections::HashSet<String>,
    /// Folders of installed packages, besides those that `is_installed` knows by their names.
    pub install_folders: Vec<String>,
    /// Other modules and packages whose threads leave the program's GPU tensors alone.
    unrelated_modules: Vec<String>,
    seconds: f64,
}

#[derive(FromPyObject)]
pub struct Types<'py> {
    pub function: Object<'py>,
    pub code: Object<'py>,
    pub method: Object<'py>,
    pub cell: Object<'py>,
    pub frame: Object<'py>,
    pub traceback: Object<'py>,
    pub member: Object<'py>,
    pub cache: Object<'py>,
    pub local: Object<'py>,
    pub deque: Object<'py>,
    pub mappings: Vec<Object<'py>>,
    pub weak_reference: Object<'py>,
    pub property: Object<'py>,
    pub queues: Vec<Object<'py>>,
    /// Types that only wrap a function or a value.
    pub wrappers: Vec<Object<'py>>,
    /// Each kind of generator, with the name of its frame's attribute.
    pub generators: Vec<(Object<'py>, String)>,
}

impl Types<'_> {
    /// The name of the attribute that has the object's frame, if the object is a coroutine or a generator.
    pub fn frame_attribute(&self, object: &Object) -> Option<&str> {
        self.generators.iter().find(|(kind, _)| kind.as_ptr() == object.get_type_ptr().cast()).map(|(_, name)| &**name)
    }
}

/// See `vramscope._opcodes`.
fn interpreter(opcodes: &Object) -> PyResult<Interpreter> {
    let opcode = |(kind, detail): (String, u32)| match &*kind {
        "global" => Opcode::Global(detail),
        "attribute" => Opcode::Attribute(detail),
        "store_attribute" => Opcode::StoreAttribute,
        "constant" => Opcode::Constant,
        "return_constant" => Opcode::ReturnConstant,
        "jump" => Opcode::Jump { direction: Direction::Forward, is_always: detail == 1 },
        "jump_back" => Opcode::Jump { direction: Direction::Backward, is_always: detail == 1 },
        "jump_to" => Opcode::Jump { direction: Direction::Absolute, is_always: detail == 1 },
        "end" => Opcode::End,
        "extended" => Opcode::ExtendedArgument,
        "cache" => Opcode::Cache,
        _ => Opcode::Other,
    };
    Ok(Interpreter {
        opcodes: opcodes.extract::<Vec<_>>()?.into_iter().map(opcode).collect(),
        has_exception_table: opcodes.py().version_info().minor > 10,
    })
}

impl SearchContext<'_> {
    /// Whether the code of the installed module with these globals may.
    pub fn may_use_tensors(&self, globals: &Bound<PyDict>) -> bool {
        let name = globals.get_item("__name__").ok().flatten().and_then(|name| raw::text(&name)).unwrap_or_default();
        let is_in =
            |package: &String| name.strip_prefix(package).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'));
        !self.standard_modules.iter().chain(&self.unrelated_modules).any(is_in)
    }

    pub fn budget(&self) -> Duration {
        Duration::try_from_secs_f64(self.seconds).unwrap_or_default()
    }
}

/// The named tuple `vramscope._adapters.base.Buffer`.
type PyBuffer = (String, Option<i64>, u64, u64, u64, Vec<u64>, String);

/// An adapter's account of one array.
pub struct AdapterArray<'py> {
    object: Object<'py>,
    pub found: Option<Found>,
    /// The driver has yet to say which device has its memory, if any.
    is_unplaced: bool,
    pub parts: Vec<Object<'py>>,
}

/// By the array's address.
pub type AdapterArrays<'py> = FxHashMap<usize, AdapterArray<'py>>;

pub fn describe_array<'py>(bridge: &Bound<'py, PyModule>, object: Object<'py>) -> PyResult<AdapterArray<'py>> {
    let mut array_info = AdapterArray { object, found: None, is_unplaced: false, parts: Vec::new() };
    let buffer: Option<PyBuffer>;
    (buffer, array_info.parts) = bridge.call_method1("describe", (&array_info.object,))?.extract()?;
    array_info.is_unplaced = buffer.as_ref().is_some_and(|buffer| buffer.1.is_some_and(i64::is_negative));
    array_info.found = buffer.map(|(library, ordinal, address, size_bytes, own_bytes, shape, dtype)| Found {
        ordinal: ordinal.and_then(|ordinal| ordinal.try_into().ok()),
        address,
        form: Form { library, size_bytes, own_bytes, shape, dtype }.into(),
    });
    Ok(array_info)
}

/// Asks the driver, which takes a lock, about all arrays in one go. Giving the GIL up for each would take minutes.
pub fn place(py: Python, described: &mut AdapterArrays) {
    let unplaced: Vec<_> = described.values_mut().filter(|one| one.is_unplaced).map(|one| &mut one.found).collect();
    py.detach(|| {
        let driver = loaded_driver();
        for found in unplaced {
            *found = found
                .take()
                .and_then(|one| Some(Found { ordinal: Some(driver?.pointer(one.address)?.ordinal), ..one }));
        }
    });
}

impl Drop for AdapterArray<'_> {
    /// The program ran while the adapter did, and may have let go of the array. Its finalizer belongs on the main
    /// thread then: PyCUDA leaks a buffer that dies anywhere else.
    fn drop(&mut self) {
        extern "C" fn release(object: *mut std::ffi::c_void) -> std::ffi::c_int {
            // SAFETY: the GIL is held, and this is the reference that was handed over below.
            unsafe { pyo3::ffi::Py_DecRef(object.cast()) };
            0
        }
        if raw::reference_count(&self.object) == 1 {
            let handed = self.object.clone().into_ptr();
            // SAFETY: `release` runs once, here or later.
            if unsafe { pyo3::ffi::Py_AddPendingCall(Some(release), handed.cast()) } != 0 {
                release(handed.cast());
            }
        }
    }
}

/// `torch.nn.Module`, its parameters, and its kinds of container.
#[derive(FromPyObject)]
pub struct ModelTypes<'py> {
    pub module: Object<'py>,
    pub parameter: Object<'py>,
    pub optimizer: Option<Object<'py>>,
    pub sequences: Vec<Object<'py>>,
    pub mappings: Vec<Object<'py>>,
}
