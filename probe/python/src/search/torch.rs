//! PyTorch's references that CPython cannot report: storages, gradients, view bases and autograd graphs.
//!
//! This part of the adapter is in Rust because it must not yield the GIL: a backward pass that started in the
//! middle would free the graph while it is being read.

use pyo3::{
    exceptions::PyWarning,
    prelude::*,
    types::{PyList, PyTuple},
};
use rustc_hash::FxHashMap;
use vramscope_analysis::heap::{Array, path::Hop};

use super::{
    found::{Found, HiddenParts},
    raw::{self, Classes, Getter, Object},
};

pub const LIBRARY: &str = "pytorch";

pub struct Torch<'py> {
    pub tensor_type: Object<'py>,
    pub storage_type: Object<'py>,
    function_type: Object<'py>,
    storage_users: Option<Object<'py>>,
    /// While it is entered, no subclass's `__torch_function__` runs.
    no_overrides: Object<'py>,
    shape: Getter<'py>,
    dtype: Getter<'py>,
    base: Getter<'py>,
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

fn warning_filters(py: Python<'_>) -> Option<Bound<'_, PyList>> {
    // SAFETY: it returns a borrowed reference to `sys.modules`.
    let modules = unsafe { Bound::from_borrowed_ptr(py, pyo3::ffi::PyImport_GetModuleDict()) };
    raw::attributes(&modules.get_item("warnings").ok()?)?.get_item("filters").ok()??.cast_into().ok()
}

impl<'py> Torch<'py> {
    pub fn new(torch: &Object<'py>, reads_autograd: bool) -> PyResult<Self> {
        let native =
            raw::attributes(&torch.getattr("_C")?).ok_or_else(|| crate::VramscopeError::new_err("No torch._C"))?;
        let tensor_type = torch.getattr("Tensor")?.getattr("__base__")?;
        let storage_type = native.as_any().get_item("StorageBase")?;
        let getter = |name| Getter::new(&tensor_type, name);
        let torch = Self {
            function_type: native.as_any().get_item("_FunctionBase")?,
            storage_users: native.get_item("_storage_Use_Count")?,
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

    /// A storage's memory. Meta tensors and wrapper subclasses have none.
    pub fn storage(&self, storage: &Object<'py>) -> Option<Found> {
        let ask = |name| self.storage_type.call_method1(name, (storage,)).ok();
        let device = self.device.get(storage)?;
        let ordinal = match &*raw::text(&device.getattr("type").ok()?)? {
            "cuda" => Some(device.getattr("index").ok()?.extract().ok()?),
            "cpu" => None,
            _ => return None,
        };
        let size_bytes: u64 = ask("nbytes")?.extract().ok().filter(|bytes| *bytes > 0)?;
        let address = ask("data_ptr")?.extract().ok().filter(|address| *address != 0)?;
        let (library, dtype, shape) = (LIBRARY.into(), "uint8".into(), vec![size_bytes]);
        let array = Array { library, address, size_bytes, own_bytes: size_bytes, shape, dtype, ..Array::default() };
        Some(Found { ordinal, array })
    }

    pub fn tensor(&self, tensor: &Object<'py>) -> HiddenParts<'py> {
        let mut hidden = HiddenParts::default();
        match self.storage_of(tensor) {
            Ok(storage) => hidden.found = self.storage(&storage).and_then(|found| self.shaped(tensor, found)),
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
        hidden.links.extend(base.map(|base| (Hop::Attribute("_base".into()), base)));
        hidden.links.extend(grad.map(|grad| (Hop::Attribute("grad".into()), grad)));
        hidden.links.extend(node.map(|node| (Hop::Graph, node)));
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

    fn shaped(&self, tensor: &Object<'py>, mut found: Found) -> Option<Found> {
        let Array { shape, dtype, own_bytes, .. } = &mut found.array;
        let flag = self.dispatches.as_ref().and_then(|dispatches| dispatches.get(tensor));
        let may_ask = flag.is_none_or(|flag| flag.is_truthy().is_ok_and(|is_set| !is_set));
        // A nested tensor has no shape. It keeps its storage's.
        if let Some(sizes) =
            may_ask.then(|| self.shape.get(tensor)).flatten().and_then(|sizes| sizes.cast_into::<PyTuple>().ok())
        {
            *shape = sizes.iter().map(|size| size.extract().ok()).collect::<Option<_>>()?;
            *dtype = self.dtype.get(tensor)?.to_string().trim_start_matches("torch.").into();
            let item = self.tensor_type.call_method1("element_size", (tensor,)).ok()?;
            *own_bytes = shape.iter().fold(item.extract().ok()?, |bytes: u64, size| bytes.saturating_mul(*size));
        }
        Some(found)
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
        for saved in names.iter().filter_map(|name| get(node, name)).flat_map(items) {
            links.extend(["data", "unpack_hook"].into_iter().filter_map(|name| get(&saved, name)));
        }
        links.extend(get(node, "variable").filter(|_| !is_custom));
        let inputs = get(node, "next_functions").into_iter().flat_map(items);
        links.extend(inputs.filter_map(|pair| pair.get_item(0).ok()).filter(|next| !next.is_none()));
        HiddenParts { links: links.into_iter().map(|link| (Hop::Graph, link)).collect(), ..HiddenParts::default() }
    }

    /// How many references C++ has to the tensor. Its Python object has one of them.
    pub fn users(&self, tensor: &Object<'py>) -> PyResult<usize> {
        self.tensor_type.call_method1("_use_count", (tensor,))?.extract()
    }

    /// Whether nothing refers to the tensor or its storage but what the search saw: `links` references from C++, and
    /// `siblings` tensors in all. A DLPack consumer is such a stranger, and moving the memory would pull it from under it.
    pub fn is_accounted_for(&self, tensor: &Object<'py>, links: usize, siblings: usize) -> bool {
        let check = || -> PyResult<bool> {
            let storage = self.storage_of(tensor)?;
            let users = self.users(tensor)?;
            let Some(count) = &self.storage_users else { return Ok(false) };
            let storage_users: usize = count.call1((storage.getattr("_cdata")?,))?.extract()?;
            let is_own = self.storage_type.call_method1("resizable", (&storage,))?.is_truthy()?;
            // The Python objects of the tensor and of the storage count as one user each.
            // A quantized tensor's scales would not follow it to the host.
            let is_plain = !Getter::new(&self.tensor_type, "is_quantized")?
                .get(tensor)
                .is_some_and(|flag| flag.is_truthy().unwrap_or(true));
            Ok(is_own && is_plain && users <= links + 1 && storage_users <= siblings + 1)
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
