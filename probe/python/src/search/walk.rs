//! Walks the whole heap into a graph, following what CPython reports and what the array libraries hide.
//!
//! From the first reference taken to the last let go, it runs no bytecode, so the graph is one moment's. Only PyTorch can
//! yield the GIL meanwhile, as it does over some of `torch.compile`'s tensors.

use std::{sync::Arc, time::Instant};

use pyo3::{
    prelude::*,
    types::{PyDict, PyFrozenSet, PyList, PyModule, PyTuple, PyType},
};
use rustc_hash::{FxHashMap, FxHashSet};
use vramscope_analysis::heap::{Array, Form, graph::Node, path::Hop};
use vramscope_probe::SearchQuery;
use vramscope_protocol::holder::HolderKind;

use super::{
    context::{AdapterArrays, Identity, SearchContext},
    found::{Found, HiddenParts, Link},
    frames,
    index::Index,
    kinds::{Kind, Kinds, Role},
    modules, numpy,
    raw::{self, Classes, Object, Traversal},
    torch::Torch,
};

/// The clock is read once for so many objects.
const CLOCK_STRIDE: usize = 4096;
/// How many times as long as the walk the rest of a search may take, where no object leads to an array and where all do.
const REST_PER_WALK: (f64, f64) = (0.5, 4.0);
const NODES_PER_ARRAY: f64 = 3.0;
/// About what importing PyTorch leaves on the heap.
const USUAL_OBJECTS: usize = 200_000;

/// A dictionary whose keys are roots. Paths stop here, or every function would hold everything.
pub struct Namespace<'py> {
    pub dict: Bound<'py, PyDict>,
    /// The class, where it is one's.
    pub class: Option<Object<'py>>,
    /// The globals of its module, where it is a module's or a class's.
    pub module: Option<Bound<'py, PyDict>>,
    /// What goes before a key, in an id and in a name.
    pub prefix: Identity,
}

/// A variable of a running frame.
pub struct Local {
    pub thread: u64,
    pub hop: Hop,
    pub node: Node,
    pub is_users: bool,
}

pub struct Walk<'a, 'py> {
    pub context: &'a SearchContext<'py>,
    pub described: &'a AdapterArrays<'py>,
    /// The devices searched. `None` is the CPU.
    ordinals: Option<&'a [u32]>,
    pub classes: Classes<'py>,
    pub torch: Option<Torch<'py>>,
    pub objects: Vec<Object<'py>>,
    index: Index,
    /// Each form once, for its arrays to share.
    forms: FxHashSet<Arc<Form>>,
    kinds: Kinds,
    expanded: usize,
    pub edges: Vec<(Node, Node)>,
    /// How many references to each object were seen. The rest of its count is native code's.
    pub seen_references: Vec<u32>,
    /// The edges that CPython does not report, and how many of them lead to each object. Those from views to their
    /// bases are only counted, as there may be millions.
    pub hidden: FxHashMap<(Node, Node), Link>,
    pub hidden_references: FxHashMap<Node, u32>,
    pub namespaces: FxHashMap<Node, Namespace<'py>>,
    /// Modules, their classes and running frames. They live on regardless, and what they hold is found as roots.
    opaque: FxHashSet<Node>,
    /// The running frames' variables, by thread.
    pub locals: Vec<Local>,
    pub interrupts_main_thread: bool,
    /// Running frames whose code goes on after an action, and did not ask for it.
    pub unfinished_frames: Vec<Object<'py>>,
    /// A thread, other than the main one, that is in code which may use a tensor.
    pub other_thread: Option<String>,
    pub arrays: Vec<Array>,
    storages: Vec<Node>,
    pub autograd_nodes: FxHashSet<Node>,
    /// Arrays that only an adapter can describe, and that none has.
    pub undescribed: Vec<Node>,
    started: Instant,
    /// Of the whole search.
    pub deadline: Instant,
    pub is_whole: bool,
}

impl<'a, 'py> Walk<'a, 'py> {
    pub fn new(
        context: &'a SearchContext<'py>,
        described: &'a AdapterArrays<'py>,
        query: &'a SearchQuery,
        deadline: Instant,
    ) -> PyResult<Self> {
        let (py, started) = (context.modules.py(), Instant::now());
        let everything = crate::gc_pause::gc(py)?.call_method0("get_objects")?.cast_into::<PyList>()?;
        // One of these that is still being built must have no second owner, and PyTorch may yield the GIL below.
        // Those that are finished are reached through whatever holds them.
        for (at, object) in everything.iter().enumerate() {
            if object.is_instance_of::<PyTuple>() || object.is_exact_instance_of::<PyFrozenSet>() {
                everything.set_item(at, py.None())?;
            }
        }
        let running = frames::running(py)?;
        let reads_autograd = !running.iter().any(|one| frames::disturbs_autograd(&one.frame, &context.stores));
        let mut walk = Self {
            context,
            described,
            ordinals: query.ordinals.as_deref(),
            classes: Classes::new(py)?,
            torch: context
                .torch
                .as_ref()
                .map(|torch| Torch::new(torch, context.torch_block_bytes, reads_autograd))
                .transpose()?,
            objects: Vec::new(),
            index: Index::with_capacity(everything.len().min(USUAL_OBJECTS)),
            forms: FxHashSet::default(),
            kinds: Kinds::default(),
            expanded: 0,
            edges: Vec::new(),
            seen_references: Vec::new(),
            hidden: FxHashMap::default(),
            hidden_references: FxHashMap::default(),
            namespaces: FxHashMap::default(),
            opaque: FxHashSet::default(),
            locals: Vec::new(),
            interrupts_main_thread: query.interrupts_main_thread,
            unfinished_frames: Vec::new(),
            other_thread: None,
            arrays: Vec::new(),
            storages: Vec::new(),
            autograd_nodes: FxHashSet::default(),
            undescribed: Vec::new(),
            started,
            deadline,
            is_whole: true,
        };
        walk.add_namespaces();
        for frames::Running { thread, frame } in running {
            walk.add_frame(thread, frame)?;
        }
        for (_, handler) in &context.handlers {
            let _ = walk.add(handler);
        }
        // What has a name goes first, in case time runs out. It includes frozen objects, which the collector hides.
        walk.expand_all();
        if walk.is_whole {
            for object in everything.iter() {
                let _ = walk.add_unless_leaf(&object);
            }
            walk.expand_all();
        }
        walk.add_storages();
        Ok(walk)
    }

    pub fn node(&self, object: &Object) -> Option<Node> {
        self.index.find(&self.objects, raw::address(object))
    }

    /// The reference, if it is one that CPython does not report.
    pub fn link(&self, from: Node, to: Node) -> Option<Link> {
        let base =
            || self.torch.as_ref().filter(|_| self.role(from) == Role::Tensor)?.base.get(&self.objects[from as usize]);
        let to_base = || base().filter(|base| base.is(&self.objects[to as usize])).map(|_| Link::TensorBase);
        self.hidden.get(&(from, to)).copied().or_else(to_base)
    }

    pub fn on_gpu(&self) -> bool {
        self.ordinals.is_some()
    }

    pub fn role(&self, node: Node) -> Role {
        let kind = self.kinds.known.get(&(self.objects[node as usize].get_type_ptr() as usize));
        kind.copied().flatten().map_or(Role::Plain, |(role, _)| role)
    }

    fn kind(&mut self, object: &Object<'py>) -> Kind {
        let key = object.get_type_ptr() as usize;
        if let Some(kind) = self.kinds.known.get(&key) {
            return *kind;
        }
        let class = object.get_type();
        let is = |other: &Object| raw::is_subtype(&class, other);
        let role = match &self.torch {
            _ if object.is_instance_of::<PyType>() => Role::Class,
            Some(torch) if is(&torch.tensor_type) => Role::Tensor,
            Some(torch) if is(&torch.storage_type) => Role::Storage,
            Some(torch) if torch.is_node_type(&class, &self.classes) => Role::AutogradNode,
            _ if self.context.ndarray.iter().any(is) => Role::Ndarray,
            _ if self.context.array_types.iter().any(is) => Role::Foreign,
            _ => Role::Plain,
        };
        let traversal = Traversal::of(&class);
        let kind = (role != Role::Plain || traversal.is_some()).then_some((role, traversal));
        self.kinds.known.insert(key, kind);
        kind
    }

    fn add(&mut self, object: &Object<'py>) -> Option<Node> {
        self.kind(object)?;
        let node = self.index.add(&mut self.objects, object);
        self.seen_references.resize(self.objects.len(), 0);
        Some(node)
    }

    fn add_unless_leaf(&mut self, object: &Object<'py>) -> Option<Node> {
        if self.kinds.is_leaf(object) { None } else { self.add(object) }
    }

    fn add_opaque(&mut self, object: &Object<'py>) {
        let node = self.add(object);
        self.opaque.extend(node);
    }

    fn add_frame(&mut self, thread: u64, frame: Object<'py>) -> PyResult<()> {
        let (context, identity) = (self.context, self.context.threads.get(&thread));
        let is_main = identity.is_some_and(|identity| identity.id == "thread:main");
        let globals = frame.getattr("f_globals")?.cast_into::<PyDict>()?;
        let is_users = modules::is_users_module(context, &globals);
        if !is_main && (is_users || context.may_use_tensors(&globals)) {
            self.other_thread = Some(identity.map_or_else(|| format!("thread {thread}"), |known| known.name.clone()));
        }
        self.add_opaque(&frame);
        let function = frames::code_text(&frame, "co_name");
        for (name, value) in frames::variables(&frame)? {
            let node = self.add(&value);
            let hop = Hop::Local { function: function.clone(), name };
            self.locals.extend(node.map(|node| Local { thread, hop, node, is_users }));
        }
        if !is_main || self.interrupts_main_thread {
            self.unfinished_frames.push(frame);
        }
        Ok(())
    }

    fn add_namespace(
        &mut self,
        dict: &Bound<'py, PyDict>,
        class: Option<Object<'py>>,
        module: Option<Bound<'py, PyDict>>,
        prefix: Identity,
    ) {
        if let Some(node) = self.add(dict) {
            self.namespaces.entry(node).or_insert(Namespace { dict: dict.clone(), class, module, prefix });
        }
    }

    fn add_namespaces(&mut self) {
        let context = self.context;
        let variables = Identity { id: "var:".into(), kind: HolderKind::Variable, name: String::new() };
        self.add_namespace(&context.variables, None, None, variables);
        for (dict, owner, prefix) in &context.namespaces {
            self.add_opaque(owner);
            self.add_namespace(dict, None, None, prefix.clone());
        }
        for (name, module) in context.modules.iter().filter(|(_, module)| module.is_instance_of::<PyModule>()) {
            if let (Some(name), Some(dict)) = (raw::text(&name), raw::attributes(&module)) {
                self.add_opaque(&module);
                self.add_namespace(&dict, None, Some(dict.clone()), global(&name));
            }
        }
    }

    /// Makes a namespace of a class that its module has under its own name. Instances then do not hold its attributes.
    fn add_class(&mut self, class: &Object<'py>) -> Option<()> {
        let (dict, name) = (self.classes.dict(class)?, self.classes.name(class));
        let module_name = raw::text(&dict.get_item("__module__").ok()??)?;
        let module = self.context.modules.get_item(&module_name).ok()??;
        let globals = raw::attributes(&module)?;
        globals.get_item(&name).ok()?.filter(|bound| bound.is(class))?;
        let name = if module_name == "__main__" { name } else { format!("{module_name}.{name}") };
        self.kinds.dead_ends.insert(raw::address(class));
        self.add_namespace(&dict, Some(class.clone()), Some(globals), global(&name));
        Some(())
    }

    /// The rest of a search takes time too, and most where the heap is full of arrays.
    fn must_stop(&self) -> bool {
        let holding_share = (NODES_PER_ARRAY * self.arrays.len() as f64 / self.expanded.max(1) as f64).min(1.0);
        let rest = REST_PER_WALK.0 + (REST_PER_WALK.1 - REST_PER_WALK.0) * holding_share;
        Instant::now() + self.started.elapsed().mul_f64(rest) >= self.deadline
    }

    fn expand_all(&mut self) {
        let mut scratch = Vec::new();
        while self.expanded < self.objects.len() {
            if self.expanded.is_multiple_of(CLOCK_STRIDE) && self.must_stop() {
                self.is_whole = false;
                return;
            }
            self.expanded += 1;
            self.expand((self.expanded - 1) as Node, &mut scratch);
        }
    }

    fn refer(&mut self, from: Node, object: &Object<'py>) {
        if let Some(to) = self.add_unless_leaf(object) {
            self.edges.push((from, to));
            self.seen_references[to as usize] += 1;
        }
    }

    fn expand(&mut self, node: Node, scratch: &mut Vec<usize>) {
        let object = self.objects[node as usize].clone();
        let Some((role, traversal)) = self.kind(&object) else { return };
        if self.opaque.contains(&node) || (role == Role::Class && self.add_class(&object).is_some()) {
            return;
        }
        // An instance's dictionary may leave its values for the instance to report, and this one's is opaque.
        if let Some(dict) = self.namespaces.get(&node).map(|namespace| namespace.dict.clone()) {
            return dict.iter().for_each(|(_, value)| self.refer(node, &value));
        }
        if let Some(traversal) = traversal {
            traversal.visit(&object, scratch, |referent| self.refer(node, referent));
        }
        // Up to PyTorch 2.9, a tensor that C++ also refers to reports nothing, not even its class.
        if role == Role::Tensor && scratch.is_empty() {
            raw::attributes(&object).filter(|own| !own.is_empty()).inspect(|own| self.refer(node, own));
        }
        let on_cpu = !self.on_gpu();
        let hidden = match (role, &mut self.torch, &self.context.ndarray) {
            (Role::Tensor, Some(torch), _) => torch.tensor(&object),
            (Role::AutogradNode, Some(torch), _) => {
                self.autograd_nodes.insert(node);
                torch.node(&object, &self.classes)
            }
            (Role::Ndarray, _, Some(ndarray)) => {
                numpy::array(&object, ndarray, on_cpu, &self.classes).unwrap_or_default()
            }
            (Role::Storage, ..) => return self.storages.push(node),
            (Role::Foreign, ..) => HiddenParts { needs_adapter: true, ..HiddenParts::default() },
            _ => return,
        };
        self.enter(node, hidden);
    }

    fn enter(&mut self, node: Node, mut hidden: HiddenParts<'py>) {
        if hidden.needs_adapter {
            match self.described.get(&raw::address(&self.objects[node as usize])) {
                Some(array_info) => {
                    hidden.found = array_info.found.clone();
                    hidden.links.extend(array_info.parts.iter().map(|part| (Link::Part, part.clone())));
                }
                None => self.undescribed.push(node),
            }
        }
        for (link, object) in hidden.links {
            let Some(to) = self.add(&object) else { continue };
            self.edges.push((node, to));
            if link != Link::TensorBase {
                self.hidden.insert((node, to), link);
            }
            *self.hidden_references.entry(to).or_default() += 1;
        }
        let is_wanted = |found: &Found| match (found.ordinal, self.ordinals) {
            (Some(ordinal), Some(wanted)) => wanted.contains(&ordinal),
            (ordinal, wanted) => ordinal.is_none() && wanted.is_none(),
        };
        let Some(Found { address, form, .. }) = hidden.found.filter(is_wanted) else { return };
        let last = self.arrays.last().map(|array| &array.form).filter(|last| **last == form);
        let form = last.or_else(|| self.forms.get(&form)).cloned().unwrap_or_else(|| {
            self.forms.insert(form.clone());
            form
        });
        self.arrays.push(Array { node, address, form, movable: false, is_in_use: false });
    }

    /// PyTorch keeps a storage's Python object for as long as the storage. It counts only where the program has it.
    fn add_storages(&mut self) {
        let in_frames: FxHashSet<Node> = self.locals.iter().map(|local| local.node).collect();
        let storages = std::mem::take(&mut self.storages);
        for node in storages {
            let is_held = self.seen_references[node as usize] > 0 || in_frames.contains(&node);
            if let Some(torch) = self.torch.as_ref().filter(|_| is_held) {
                let found = torch.storage(&self.objects[node as usize]);
                self.enter(node, HiddenParts { found, ..HiddenParts::default() });
            }
        }
    }
}

impl Drop for Walk<'_, '_> {
    /// The program's objects go first. Freeing a tensor's wrapper that the walk made yields the GIL.
    fn drop(&mut self) {
        self.torch = None;
        self.namespaces.clear();
        self.unfinished_frames.clear();
        self.objects.retain(|object| raw::reference_count(object) == 1);
    }
}

fn global(name: &str) -> Identity {
    Identity { id: format!("global:{name}."), kind: HolderKind::Global, name: format!("{name}.") }
}
