//! Walks the whole heap into a graph, following what CPython reports and what the array libraries hide.
//!
//! From the first reference taken to the last let go, it runs no bytecode, so the graph is one moment's. Only PyTorch can
//! yield the GIL meanwhile, as it does over some of `torch.compile`'s tensors.

mod starts;

use std::{sync::Arc, time::Instant};

use pyo3::{
    prelude::*,
    types::{PyDict, PyList, PyType},
};
use rustc_hash::{FxHashMap, FxHashSet};
use vramscope_analysis::heap::{Array, Exposure, Form, graph::Node, path::Hop};
use vramscope_probe::{Activity, SearchQuery};
use vramscope_protocol::holder_id::HolderId;

use super::{
    addresses::{AddressKind, Addresses},
    context::{AdapterArrays, Identity, SearchContext},
    found::{Found, HiddenParts, Link},
    frames,
    index::Index,
    kinds::{Branches, Kind, Kinds, Notable, Role},
    modules, numpy,
    raw::{self, Classes, Object, Traversal},
    room::{Room, Size},
    torch::Torch,
};

/// The clock is read once for so many objects.
const CLOCK_STRIDE: usize = 4096;
/// How many times as long as the walk the rest of a search may take, where no object leads to an array and where all do.
const REST_PER_WALK: (f64, f64) = (0.5, 4.0);
const NODES_PER_ARRAY: f64 = 3.0;
/// A tensor reports no more references than this.
const MAX_REPORTED: usize = 16;
/// About what importing PyTorch leaves on the heap.
const USUAL_OBJECTS: usize = 200_000;

/// Why a walk ended early.
#[derive(Clone, Copy, PartialEq)]
pub enum Shortage {
    Time,
    Memory,
}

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

impl Namespace<'_> {
    /// Whether the user wrote its code. IPython's copies of the user's variables count.
    pub fn is_users(&self, context: &SearchContext) -> bool {
        match &self.module {
            Some(globals) => modules::is_users_module(context, globals),
            None => matches!(self.prefix.id, HolderId::Variable(_) | HolderId::Global(_) | HolderId::Output(_)),
        }
    }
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
    pub query: &'a SearchQuery<'a>,
    pub classes: Classes<'py>,
    pub torch: Option<Torch<'py>>,
    pub objects: Vec<Object<'py>>,
    index: Index,
    /// Each form once, for its arrays to share.
    forms: FxHashSet<Arc<Form>>,
    kinds: Kinds,
    expanded: usize,
    /// In the order of the objects that they start from.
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
    /// Each registered exit function, and that function or one of its arguments.
    pub exit_functions: Vec<(Node, Hop, Node)>,
    /// What a confirmation would name. An object may be there twice, if it also has a finalizer.
    pub notable: Vec<(Node, Notable)>,
    /// By the address of each weak reference that is a weak dictionary's key, the object that it refers to.
    pub weak_keys: FxHashMap<usize, Node>,
    /// The objects of the kinds that are examined, so that no later stage has to touch every object again.
    examined: Vec<Node>,
    pub is_being_debugged: bool,
    /// Running frames whose code goes on after an action. A notebook's main thread has none that count.
    pub unfinished_frames: Vec<Object<'py>>,
    /// A thread, other than the main one, that is in code which may use a tensor.
    pub other_thread: Option<String>,
    has_users_thread: bool,
    pub arrays: Vec<Array>,
    storages: Vec<Node>,
    pub autograd_nodes: FxHashSet<Node>,
    /// Arrays that only an adapter can describe, and that none has.
    pub undescribed: Vec<Node>,
    started: Instant,
    /// Of the whole search.
    pub deadline: Instant,
    room: Room,
    additions: usize,
    largest_container: usize,
    pub shortage: Option<Shortage>,
}

impl<'a, 'py> Walk<'a, 'py> {
    pub fn new(
        context: &'a SearchContext<'py>,
        described: &'a AdapterArrays<'py>,
        query: &'a SearchQuery<'a>,
        deadline: Instant,
        room: Room,
    ) -> PyResult<Self> {
        let (py, started) = (context.modules.py(), Instant::now());
        let everything = crate::gc_pause::gc(py)?.call_method0("get_objects")?.cast_into::<PyList>()?;
        let weak_references = starts::sift(&everything, &context.types.weak_reference)?;
        if !room.allows(Size::default()) {
            return Err(pyo3::exceptions::PyMemoryError::new_err(()));
        }
        let running = frames::running(py)?;
        let reads_autograd = !running.iter().any(|one| frames::disturbs_autograd(&one.frame, &context.stores));
        let mut walk = Self {
            context,
            described,
            query,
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
            exit_functions: Vec::new(),
            notable: Vec::new(),
            weak_keys: FxHashMap::default(),
            examined: Vec::new(),
            is_being_debugged: false,
            unfinished_frames: Vec::new(),
            other_thread: None,
            has_users_thread: false,
            arrays: Vec::new(),
            storages: Vec::new(),
            autograd_nodes: FxHashSet::default(),
            undescribed: Vec::new(),
            started,
            deadline,
            room,
            additions: 0,
            largest_container: 0,
            shortage: None,
        };
        walk.kinds.addresses = Addresses::among(&query.live);
        walk.add_namespaces();
        for frames::Running { thread, frame } in running {
            walk.add_frame(thread, frame)?;
        }
        walk.add_weakly_finalized(weak_references)?;
        for (_, object) in context.handlers.iter().chain(&context.caches).chain(&context.native_objects) {
            let _ = walk.add(object);
        }
        walk.add_exit_functions(&everything);
        // What has a name goes first, in case time runs out. It includes frozen objects, which the collector hides.
        walk.expand_all();
        if walk.is_whole() {
            walk.add_the_rest(&everything);
            walk.expand_all();
        }
        walk.add_storages();
        Ok(walk)
    }

    pub fn is_whole(&self) -> bool {
        self.shortage.is_none()
    }

    /// Whether code of the user's goes on running after an action.
    pub fn is_running(&self) -> bool {
        self.query.activity != Activity::Notebook || self.has_users_thread
    }

    pub fn successors(&self, node: Node) -> impl Iterator<Item = Node> + use<'_> {
        let own = &self.edges[self.edges.partition_point(|(from, _)| *from < node)..];
        own.iter().take_while(move |(from, _)| *from == node).map(|(_, to)| *to)
    }

    pub fn examined(&self) -> impl Iterator<Item = (Node, &Object<'py>)> {
        self.examined.iter().map(|node| (*node, &self.objects[*node as usize]))
    }

    pub fn is_running_frame(&self, node: Node) -> bool {
        self.opaque.contains(&node)
    }

    /// Whether something that the walk did not see refers to it. It is right only while nothing else of ours has the object.
    pub fn is_held_natively(&self, node: Node) -> bool {
        let object = &self.objects[node as usize];
        let ours = 1 + usize::from(self.described.contains_key(&raw::address(object)));
        !self.hidden_references.contains_key(&node)
            && raw::reference_count(object) > ours + self.seen_references[node as usize] as usize
    }

    pub fn node(&self, object: &Object) -> Option<Node> {
        self.node_at(raw::address(object))
    }

    pub fn node_at(&self, address: usize) -> Option<Node> {
        self.index.find(&self.objects, address)
    }

    /// The reference, if it is one that CPython does not report.
    pub fn link(&self, from: Node, to: Node) -> Option<Link> {
        let base =
            || self.torch.as_ref().filter(|_| self.role(from) == Role::Tensor)?.base.get(&self.objects[from as usize]);
        let to_base = || base().filter(|base| base.is(&self.objects[to as usize])).map(|_| Link::TensorBase);
        self.hidden.get(&(from, to)).copied().or_else(to_base)
    }

    /// In order, the GPU addresses that the program has saved.
    pub fn saved_addresses(&self, py: Python) -> Vec<u64> {
        self.kinds.addresses.as_ref().map(|all| all.sorted(py)).unwrap_or_default()
    }

    pub fn on_gpu(&self) -> bool {
        self.query.ordinals.is_some()
    }

    pub fn role(&self, node: Node) -> Role {
        self.kinds.get(self.objects[node as usize].get_type_ptr() as usize).map_or(Role::Plain, |kind| kind.role)
    }

    fn kind(&mut self, object: &Object<'py>) -> Kind {
        let key = object.get_type_ptr() as usize;
        if let Some(kind) = self.kinds.get(key) {
            return kind;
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
        let notable = match &self.context.model_types {
            Some(models) if is(&models.module) => Some(Notable::Module),
            Some(models) if is(&models.parameter) => Some(Notable::Parameter),
            _ => self.context.types.queues.iter().any(is).then_some(Notable::Queue),
        };
        let has_finalizer = raw::has_finalizer(&class) && self.is_finalizer_felt(object, role);
        let is_always_placed = role != Role::Plain || has_finalizer || notable.is_some();
        let types = &self.context.types;
        let of_resources = self.context.resources.iter().flat_map(|(_, classes, _)| classes);
        let mut exact = types.generators.iter().map(|(kind, _)| kind).chain([&types.function]).chain(of_resources);
        let is_examined = exact.any(|kind| kind.is(&class)) || self.context.task_types.iter().any(is);
        let address = self.kinds.addresses.as_ref().and_then(|_| AddressKind::of(object, &self.classes));
        let kind = Kind {
            address,
            role,
            traversal: Traversal::of(&class),
            has_finalizer,
            notable,
            is_examined,
            is_always_placed,
        };
        self.kinds.set(key, kind);
        kind
    }

    /// A future's finalizer only logs, and an array's own is part of freeing it.
    fn is_finalizer_felt(&self, object: &Object<'py>, role: Role) -> bool {
        let Some((method, class)) = self.classes.definition(object, "__del__") else { return role == Role::Plain };
        !["Future", "Task"].contains(&&*self.classes.name(&class))
            && (role == Role::Plain || method.get_type().is(&self.context.types.function))
    }

    fn add(&mut self, object: &Object<'py>) -> Option<Node> {
        let kind = self.kind(object);
        if let Some((addresses, kind)) = self.kinds.addresses.as_ref().zip(kind.address) {
            // SAFETY: the kind is that of its type.
            unsafe { addresses.note(object.as_ptr(), kind) };
        }
        if kind.refers_to_nothing() {
            return None;
        }
        let node = self.index.add(&mut self.objects, object);
        self.seen_references.resize(self.objects.len(), 0);
        Some(node)
    }

    /// The rest of a search takes time too, and most where the heap is full of arrays.
    fn must_stop(&self) -> bool {
        let holding_share = (NODES_PER_ARRAY * self.arrays.len() as f64 / self.expanded.max(1) as f64).min(1.0);
        let rest = REST_PER_WALK.0 + (REST_PER_WALK.1 - REST_PER_WALK.0) * holding_share;
        Instant::now() + self.started.elapsed().mul_f64(rest) >= self.deadline
    }

    fn check_room(&mut self) {
        let (objects, references, arrays) = (self.objects.len(), self.edges.len(), self.arrays.len());
        if !self.room.allows(Size { objects, references, arrays, largest_container: self.largest_container }) {
            self.shortage = Some(Shortage::Memory);
        }
    }

    /// One container may add millions of objects and references, so this looks at the memory that is left now and then.
    fn add_with_room(&mut self, object: &Object<'py>) -> Option<Node> {
        self.additions += 1;
        if self.additions.is_multiple_of(CLOCK_STRIDE) {
            self.check_room();
        }
        if self.shortage == Some(Shortage::Memory) { None } else { self.add(object) }
    }

    fn expand_all(&mut self) {
        let mut branches = Branches::default();
        while self.expanded < self.objects.len() && self.is_whole() {
            if self.expanded.is_multiple_of(CLOCK_STRIDE) && self.must_stop() {
                self.shortage = Some(Shortage::Time);
                return;
            }
            if let Some(later) = self.objects.get(self.expanded + raw::PREFETCH_DISTANCE) {
                raw::prefetch(later.as_ptr());
            }
            self.expanded += 1;
            self.expand((self.expanded - 1) as Node, &mut branches);
        }
    }

    fn refer(&mut self, from: Node, object: &Object<'py>) {
        if let Some(to) = self.add_with_room(object) {
            self.edges.push((from, to));
            self.seen_references[to as usize] += 1;
        }
    }

    fn refer_unless_leaf(&mut self, from: Node, object: &Object<'py>) {
        // SAFETY: the object is alive.
        if !unsafe { self.kinds.is_leaf(object.as_ptr()) } {
            self.refer(from, object);
        }
    }

    fn expand(&mut self, node: Node, branches: &mut Branches) {
        let object = self.objects[node as usize].clone();
        let Kind { role, traversal, has_finalizer, notable, is_examined, .. } = self.kind(&object);
        if self.opaque.contains(&node) || (role == Role::Class && self.add_class(&object).is_some()) {
            return;
        }
        // An instance's dictionary may leave its values for the instance to report, and this one's is opaque.
        if let Some(dict) = self.namespaces.get(&node).map(|namespace| namespace.dict.clone()) {
            return dict.iter().for_each(|(_, value)| self.refer_unless_leaf(node, &value));
        }
        self.notable
            .extend(has_finalizer.then_some(Notable::Finalizer).into_iter().chain(notable).map(|it| (node, it)));
        self.examined.extend(is_examined.then_some(node));
        branches.reference_count = 0;
        if let Some(traversal) = traversal {
            if !self.kinds.find_branches(&object, traversal, branches) {
                self.shortage = Some(Shortage::Memory);
            } else if branches.reference_count > self.largest_container.max(CLOCK_STRIDE) {
                self.largest_container = branches.reference_count;
                self.check_room();
            }
            for referent in &branches.found {
                // SAFETY: `object` keeps it alive, and no Python code has run since.
                self.refer(node, &*unsafe { Borrowed::from_ptr(object.py(), *referent) });
            }
        }
        // Up to PyTorch 2.9, a tensor that C++ also refers to reports nothing, not even its class.
        if role == Role::Tensor && branches.reference_count == 0 {
            raw::attributes(&object).filter(|own| !own.is_empty()).inspect(|own| self.refer_unless_leaf(node, own));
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
            let Some(to) = self.add_with_room(&object) else { continue };
            // PyTorch reports a graph's node too, once that node has a Python object.
            let own = self.edges.iter().rev().take_while(|(from, _)| *from == node);
            if !matches!(link, Link::Graph | Link::Gradient) || !own.take(MAX_REPORTED).any(|edge| edge.1 == to) {
                self.edges.push((node, to));
            }
            if link != Link::TensorBase {
                self.hidden.insert((node, to), link);
            }
            *self.hidden_references.entry(to).or_default() += 1;
        }
        let is_wanted = |found: &Found| match (found.ordinal, &self.query.ordinals) {
            (Some(ordinal), Some(wanted)) => wanted.contains(&ordinal),
            (ordinal, wanted) => ordinal.is_none() && wanted.is_none(),
        };
        let Some(Found { address, form, .. }) = hidden.found.filter(is_wanted) else { return };
        let last = self.arrays.last().map(|array| &array.form).filter(|last| **last == form);
        let form = last.or_else(|| self.forms.get(&form)).cloned().unwrap_or_else(|| {
            self.forms.insert(form.clone());
            form
        });
        self.arrays.push(Array { node, address, form, movable: false, exposure: Exposure::Native, owns_memory: false });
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
