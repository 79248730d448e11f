//! PyTorch's references that CPython cannot report: storages, gradients, view bases and autograd graphs.
//!
//! This part of the adapter is in Rust because it must not yield the GIL: a backward pass that started in the
//! middle would free the graph while it is being read.

use std::{collections::hash_map::Entry, sync::Arc};

use pyo3::{
    exceptions::PyWarning,
    prelude::*,
    types::{PyList, PyTuple},
};
use rustc_hash::FxHashMap;
use vramscope_analysis::heap::Form;

use super::{
    found::{Found, HiddenParts, Link},
    raw::{self, Classes, Getter, Object},
    torch_saved::SavedTensors,
    torch_storages::{Storage, Storages, read_resizable, use_count},
};

pub const LIBRARY: &str = "pytorch";

pub struct Torch<'py> {
    pub tensor_type: Object<'py>,
    pub storage_type: Object<'py>,
    function_type: Object<'py>,
    /// The address of `torch.Tensor`.
    plain_type: usize,
    /// The addresses of the C++ objects.
    object: Getter<'py>,
    storage_object: Getter<'py>,
    /// Whether a tensor is quantized, and whether it is nested.
    oddities: [Getter<'py>; 2],
    /// Versions before 2.2 have no copy-on-write tensors.
    is_copy_on_write: Option<Object<'py>>,
    storages: Storages,
    block_bytes: u64,
    /// By the address of a type of element, its name and its size.
    dtypes: FxHashMap<usize, (String, u64)>,
    last_form: Option<(Object<'py>, Arc<Form>)>,
    /// Set for a version whose saved tensors do not give their contents.
    old_saved: Option<SavedTensors<'py>>,
    /// Whether one of those could not be read.
    pub has_missed_saved: bool,
    /// While it is entered, no subclass's `__torch_function__` runs.
    no_overrides: Object<'py>,
    shape: Getter<'py>,
    dtype: Getter<'py>,
    pub base: Getter<'py>,
    grad: Getter<'py>,
    grad_fn: Getter<'py>,
    retains_grad: Getter<'py>,
    requires_grad: Getter<'py>,
    device: Getter<'py>,
    warning_filters: Option<Bound<'py, PyList>>,
    /// Whether a tensor's class has a `__torch_dispatch__`, which even its shape may go through.
    dispatches: Option<Getter<'py>>,
    /// For each type of autograd node, its attributes that give saved tensors without unpacking them.
    saved_names: FxHashMap<usize, Vec<String>>,
    /// False while a backward pass runs, which changes gradients and graphs without the GIL.
    pub reads_autograd: bool,
}

/// Unlike `repr()`, the method runs no signal handler.
pub fn dtype_name(dtype: &Object) -> Option<String> {
    Some(raw::text(&dtype.call_method0("__repr__").ok()?)?.trim_start_matches("torch.").into())
}

fn warning_filters(py: Python<'_>) -> Option<Bound<'_, PyList>> {
    // SAFETY: it returns a borrowed reference to `sys.modules`.
    let modules = unsafe { Bound::from_borrowed_ptr(py, pyo3::ffi::PyImport_GetModuleDict()) };
    raw::attributes(&modules.get_item("warnings").ok()?)?.get_item("filters").ok()??.cast_into().ok()
}

impl<'py> Torch<'py> {
    pub fn new(torch: &Object<'py>, block_bytes: u64, reads_autograd: bool) -> PyResult<Self> {
        let native = raw::attributes(&torch.getattr("_C")?)
            .ok_or_else(|| crate::error::VramscopeError::new_err("No torch._C"))?;
        let tensor_type = torch.getattr("Tensor")?.getattr("__base__")?;
        let storage_type = native.as_any().get_item("StorageBase")?;
        let getter = |name| Getter::new(&tensor_type, name);
        let torch = Self {
            function_type: native.as_any().get_item("_FunctionBase")?,
            plain_type: raw::address(&torch.getattr("Tensor")?),
            object: getter("_cdata")?,
            storage_object: Getter::new(&storage_type, "_cdata")?,
            oddities: [getter("is_quantized")?, getter("is_nested")?],
            is_copy_on_write: native.get_item("_is_cow_tensor")?,
            storages: Storages::default(),
            block_bytes,
            dtypes: FxHashMap::default(),
            last_form: None,
            old_saved: match native.as_any().get_item("_autograd")?.getattr("SavedTensor")?.hasattr("data")? {
                true => None,
                false => Some(SavedTensors::new(native.as_any().get_item("_wrap_tensor_impl")?)),
            },
            has_missed_saved: false,
            no_overrides: native.as_any().get_item("DisableTorchFunction")?.call0()?,
            shape: getter("shape")?,
            dtype: getter("dtype")?,
            base: getter("_base")?,
            grad: getter("grad")?,
            grad_fn: getter("grad_fn")?,
            retains_grad: getter("retains_grad")?,
            requires_grad: getter("requires_grad")?,
            device: Getter::new(&storage_type, "device")?,
            warning_filters: warning_filters(torch.py()),
            dispatches: getter("_python_dispatch").ok(),
            saved_names: FxHashMap::default(),
            reads_autograd,
            tensor_type,
            storage_type,
        };
        torch.no_overrides.call_method0("__enter__")?;
        Ok(torch)
    }

    pub fn is_node_type(&self, kind: &Bound<'py, pyo3::types::PyType>, classes: &Classes<'py>) -> bool {
        let has_edges = || classes.dict(kind).is_some_and(|dict| dict.contains("next_functions").unwrap_or(false));
        raw::is_subtype(kind, &self.function_type) || (!raw::is_heap_type(kind) && has_edges())
    }

    pub fn storage_of(&self, tensor: &Object<'py>) -> PyResult<Object<'py>> {
        self.tensor_type.call_method1("untyped_storage", (tensor,))
    }

    /// What PyTorch says of a storage. Meta tensors and wrapper subclasses have no memory.
    pub fn ask_storage(&self, storage: &Object<'py>) -> Option<Storage> {
        let ask = |name| self.storage_type.call_method1(name, (storage,)).ok();
        let device = self.device.get(storage)?;
        let ordinal = match &*raw::text(&device.getattr("type").ok()?)? {
            "cuda" => Some(device.getattr("index").ok()?.extract().ok()?),
            "cpu" => None,
            _ => return None,
        };
        let said = Storage {
            size_bytes: ask("nbytes")?.extract().ok().filter(|bytes| *bytes > 0)?,
            address: ask("data_ptr")?.extract().ok().filter(|address| *address != 0)?,
            object: self.storage_object.get(storage)?.extract().ok()?,
            is_resizable: false,
            ordinal,
        };
        let is_resizable =
            ask("resizable").map_or_else(|| read_resizable(said), |flag| flag.is_truthy().unwrap_or(false));
        Some(Storage { is_resizable, ..said })
    }

    /// A copy-on-write tensor is not asked, because PyTorch would copy its memory to give the address.
    fn ask_tensor(&self, tensor: &Object<'py>) -> PyResult<Option<Storage>> {
        let would_copy = self.is_copy_on_write.as_ref().and_then(|ask| ask.call1((tensor,)).ok()?.extract().ok());
        Ok(if would_copy == Some(true) { None } else { self.ask_storage(&self.storage_of(tensor)?) })
    }

    fn block_size(&self, storage: Storage) -> u64 {
        let is_block = storage.ordinal.is_some() && storage.is_resizable;
        storage.size_bytes.next_multiple_of(if is_block { self.block_bytes } else { 1 })
    }

    fn as_bytes(&self, storage: Storage) -> Arc<Form> {
        let (library, dtype, own_bytes) = (LIBRARY.into(), "uint8".into(), storage.size_bytes);
        Form { library, size_bytes: self.block_size(storage), own_bytes, shape: vec![own_bytes], dtype }.into()
    }

    pub fn storage(&self, storage: &Object<'py>) -> Option<Found> {
        let storage = self.ask_storage(storage)?;
        Some(Found { ordinal: storage.ordinal, address: storage.address, form: self.as_bytes(storage) })
    }

    /// The address of the tensor's C++ object.
    fn object_of(&self, tensor: &Object<'py>) -> Option<u64> {
        self.object.get(tensor)?.extract().ok().filter(|address| *address != 0)
    }

    fn storage_behind(&mut self, tensor: &Object<'py>) -> PyResult<Option<Storage>> {
        let object = self.object_of(tensor);
        // SAFETY: `tensor` keeps the object alive.
        if let Some(storage) = object.and_then(|object| unsafe { self.storages.read(object) }) {
            return Ok(Some(storage));
        }
        let said = self.ask_tensor(tensor)?;
        if let Some((object, said)) = object.zip(said) {
            // SAFETY: the same.
            unsafe { self.storages.learn(object, said, || self.oddities.iter().all(|is_odd| !is_odd.is_true(tensor))) };
        }
        Ok(said)
    }

    pub fn tensor(&mut self, tensor: &Object<'py>) -> HiddenParts<'py> {
        let mut hidden = HiddenParts::default();
        match self.storage_behind(tensor) {
            Ok(Some(storage)) => {
                let form = self.form(tensor, storage).unwrap_or_else(|| self.as_bytes(storage));
                hidden.found = Some(Found { ordinal: storage.ordinal, address: storage.address, form });
            }
            Ok(None) => {}
            // A sparse tensor. Getting its parts is an operation, which yields the GIL.
            Err(_) => hidden.needs_adapter = true,
        }
        let base = self.base.get(tensor);
        let (grad, node) = match &base {
            _ if !self.reads_autograd => (None, None),
            // A view's `grad_fn` takes a lock that the program may hold while it waits for the GIL. Its graph
            // is reached through its base.
            Some(base) => (self.grad_of_view(tensor, base), None),
            None => {
                let node = self.grad_fn.get(tensor);
                // Asking any other tensor for its gradient gives a warning.
                let may_ask = node.is_none() || self.retains_grad.is_true(tensor);
                (may_ask.then(|| self.grad.get(tensor)).flatten(), node)
            }
        };
        hidden.links.extend(base.map(|base| (Link::TensorBase, base)));
        hidden.links.extend(grad.map(|grad| (Link::Gradient, grad)));
        hidden.links.extend(node.map(|node| (Link::Graph, node)));
        hidden
    }

    /// Only that lock would tell whether a view is a leaf, so one that may be is asked with warnings ignored. The
    /// GIL is held until the filters are as they were.
    fn grad_of_view(&self, view: &Object<'py>, base: &Object<'py>) -> Option<Object<'py>> {
        let may_be_leaf = self.requires_grad.is_true(view) && !self.requires_grad.is_true(base);
        let filters = self.warning_filters.as_ref().filter(|_| may_be_leaf || self.retains_grad.is_true(view))?;
        let py = view.py();
        filters.insert(0, ("ignore", py.None(), py.get_type::<PyWarning>(), py.None(), 0)).ok()?;
        let grad = self.grad.get(view);
        filters.del_item(0).ok().and(grad)
    }

    /// `None` for a nested tensor, which has no shape, and for one that would run the program's code to tell it.
    fn form(&mut self, tensor: &Object<'py>, storage: Storage) -> Option<Arc<Form>> {
        let is_plain = tensor.get_type_ptr() as usize == self.plain_type;
        if !is_plain && self.dispatches.as_ref().is_some_and(|dispatches| dispatches.is_true(tensor)) {
            return None;
        }
        let (sizes, dtype) = (self.shape.get(tensor)?.cast_into::<PyTuple>().ok()?, self.dtype.get(tensor)?);
        let shape = || sizes.iter_borrowed().map(|size| size.extract::<u64>().ok());
        let size_bytes = self.block_size(storage);
        if let Some((last_dtype, last)) = &self.last_form
            && last_dtype.is(&dtype)
            && last.size_bytes == size_bytes
            && shape().eq(last.shape.iter().copied().map(Some))
        {
            return Some(last.clone());
        }
        let (name, item_bytes) = match self.dtypes.entry(raw::address(&dtype)) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(new) => {
                let item_bytes = self.tensor_type.call_method1("element_size", (tensor,)).ok()?.extract().ok()?;
                new.insert((dtype_name(&dtype)?, item_bytes)).clone()
            }
        };
        let shape: Vec<u64> = shape().collect::<Option<_>>()?;
        let own_bytes = shape.iter().fold(item_bytes, |bytes: u64, size| bytes.saturating_mul(*size));
        let form = Arc::new(Form { library: LIBRARY.into(), size_bytes, own_bytes, shape, dtype: name });
        self.last_form = Some((dtype, form.clone()));
        Some(form)
    }

    /// An autograd node's inputs and saved tensors. `_saved_*` would run unpack hooks, and with them a checkpointed
    /// forward pass, so only `_raw_saved_*` is read.
    pub fn node(&mut self, node: &Object<'py>, classes: &Classes<'py>) -> HiddenParts<'py> {
        let kind = node.get_type().into_any();
        if !self.reads_autograd {
            return HiddenParts::default();
        }
        let is_custom = raw::is_subtype(&kind, &self.function_type);
        let names = self.saved_names.entry(raw::address(&kind)).or_insert_with(|| {
            let keys = classes.dict(if is_custom { &self.function_type } else { &kind }).into_iter().flatten();
            keys.filter_map(|(key, _)| raw::text(&key)).filter(|key| key.starts_with("_raw_saved_")).collect()
        });
        let items = |value: Object<'py>| {
            value.cast::<PyTuple>().map_or_else(|_| vec![value.clone()], |all| all.iter().collect())
        };
        let get = |object: &Object<'py>, name: &str| object.getattr(name).ok().filter(|v| !v.is_none());
        let mut links = Vec::new();
        for saved in names.iter().filter_map(|name| get(node, name)).flat_map(items).filter(|saved| !saved.is_none()) {
            match self.old_saved.as_mut().map(|old| old.contents(&saved)) {
                None => links.extend(["data", "unpack_hook"].into_iter().filter_map(|name| get(&saved, name))),
                Some(Some(contents)) => links.extend(contents),
                Some(None) => self.has_missed_saved = true,
            }
        }
        links.extend(get(node, "variable").filter(|_| !is_custom));
        let inputs = get(node, "next_functions").into_iter().flat_map(items);
        links.extend(inputs.filter_map(|pair| pair.get_item(0).ok()).filter(|next| !next.is_none()));
        HiddenParts { links: links.into_iter().map(|link| (Link::Graph, link)).collect(), ..HiddenParts::default() }
    }

    /// A storage that cannot be resized is someone else's memory too: a buffer's or NumPy's.
    pub fn can_be_copied(&self, tensor: &Object<'py>) -> bool {
        let is_private = |storage: Object<'py>| {
            let is_shared = || self.storage_type.call_method1("is_shared", (&storage,))?.is_truthy();
            // PyTorch calls every GPU storage shared.
            self.ask_storage(&storage)
                .is_some_and(|it| it.is_resizable && (it.ordinal.is_some() || is_shared().is_ok_and(|it| !it)))
        };
        tensor.get_type_ptr() as usize == self.plain_type
            && !self.requires_grad.is_true(tensor)
            && raw::attributes(tensor).is_none_or(|own| own.is_empty())
            && self.storage_of(tensor).is_ok_and(is_private)
    }

    pub fn storage_of_tensor(&self, tensor: &Object<'py>) -> Option<Storage> {
        // SAFETY: `tensor` keeps its object alive.
        let direct = self.object_of(tensor).and_then(|object| unsafe { self.storages.read(object) });
        direct.or_else(|| self.ask_tensor(tensor).ok()?)
    }

    /// Where the storage, which must be alive, has the address of its data. One that cannot be resized is someone else's.
    pub fn data_place(&self, storage: Storage) -> Option<u64> {
        self.storages.data_place(storage).filter(|_| storage.is_resizable)
    }

    /// How many references C++ has to the storage. Its Python object has one of them.
    pub fn storage_users(&self, storage: &Object<'py>) -> Option<usize> {
        // SAFETY: `storage` keeps the object alive.
        self.ask_storage(storage).map(|said| unsafe { use_count(said.object) })
    }

    /// How many references C++ has to the tensor. Its Python object has one of them.
    pub fn users(&self, tensor: &Object<'py>) -> Option<usize> {
        // SAFETY: `tensor` keeps the object alive.
        self.object_of(tensor).map(|object| unsafe { use_count(object) })
    }

    /// Whether nothing refers to the tensor or its storage but what the search saw: `links` references from C++, and
    /// `siblings` tensors in all. A DLPack consumer is such a stranger, and moving the memory would pull it from under it.
    pub fn is_accounted_for(&self, tensor: &Object<'py>, links: usize, siblings: usize) -> bool {
        // SAFETY: `tensor` keeps its object and its storage alive.
        let storage_users = |storage: Storage| storage.is_resizable.then(|| unsafe { use_count(storage.object) });
        let check = || {
            // The Python objects of the tensor and of the storage count as one user each.
            if self.users(tensor)? > links + 1 {
                return None;
            }
            // SAFETY: the same.
            let direct = unsafe { self.storages.read(self.object_of(tensor)?) };
            if direct.and_then(storage_users).is_some_and(|users| users <= siblings) {
                return Some(true);
            }
            let storage = self.storage_of(tensor).ok()?;
            // A quantized tensor's scales would not follow it to the host.
            Some(storage_users(self.ask_storage(&storage)?)? <= siblings + 1 && !self.oddities[0].is_true(tensor))
        };
        check().unwrap_or(false)
    }
}

impl Drop for Torch<'_> {
    fn drop(&mut self) {
        let none = self.no_overrides.py().None();
        let _ = self.no_overrides.call_method1("__exit__", (&none, &none, &none));
    }
}
