//! Finds the roots of a walk, and cuts its graph down to what leads to an array.

use std::collections::HashMap;

use pyo3::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};
use vramscope_analysis::heap::{
    AUTOGRAD_CYCLES, Heap, Removal, Root,
    graph::{Graph, NONE, Node},
    path::Hop,
};
use vramscope_protocol::{holder::HolderKind, text::clip};

use super::{
    context::Identity,
    cycles,
    kinds::Role,
    models::Models,
    names,
    raw::{self, Object},
    removal::{Cut, Slot, choose_removals},
    resources::{objects_of_resources, resource_of},
    running::RunningCode,
    tasks::{self, WaitingTask},
    walk::{Local, Walk},
};

const MAX_NAME: usize = 200;
/// From this many on, such globals are one holder, which cannot be dropped.
const MIN_FOLDED_GLOBALS: usize = 8;

pub struct Rooted<'py> {
    pub heap: Heap,
    /// For each root.
    pub slots: Vec<Vec<Slot<'py>>>,
    /// For each root that lets go in place.
    pub cuts: FxHashMap<usize, Vec<Cut<'py>>>,
    pub has_weak_keys: bool,
    /// Whether each object leads to an array.
    pub holds: Vec<bool>,
    /// Whether code that goes on running can reach it.
    pub is_used: Vec<bool>,
    pub running: RunningCode<'py>,
    pub models: Models,
    pub backwards: Graph,
    by_id: FxHashMap<String, usize>,
}

impl<'py> Rooted<'py> {
    pub fn new(walk: &Walk<'_, 'py>) -> Self {
        let count = walk.objects.len();
        let tasks = tasks::waiting(walk);
        let links = tasks
            .iter()
            .flat_map(|task| task.chain.iter().copied().zip([NONE].into_iter().chain(task.chain.iter().copied())));
        let kept = objects_of_resources(walk);
        // Each of these is reached from one object alone or, with `NONE`, only from its root.
        let awaiters: FxHashMap<Node, Node> = links.chain(kept.iter().map(|(node, _)| (*node, NONE))).collect();
        let all_edges =
            || walk.edges.iter().filter(|(from, to)| awaiters.get(to).is_none_or(|awaiter| awaiter == from));
        let backwards = Graph::new(count, all_edges().map(|(from, to)| (*to, *from)));
        let is_cache = |node: Node| {
            is_definitions_cache(walk, &walk.objects[node as usize])
                && backwards.successors(node).iter().any(|owner| walk.namespaces.contains_key(owner))
        };
        let (mut holds, mut ends) = (vec![false; count], FxHashSet::default());
        backwards.flood(walk.arrays.iter().map(|array| array.node), |node| {
            if holds[node as usize] {
                false
            } else if walk.namespaces.contains_key(&node) || is_cache(node) {
                ends.insert(node);
                false
            } else {
                holds[node as usize] = true;
                true
            }
        });
        let edges = all_edges().filter(|(from, to)| holds[*to as usize] && !walk.namespaces.contains_key(from));
        let (arrays, in_graph) = (walk.arrays.clone(), walk.autograd_nodes.clone());
        let mut heap = Heap { node_count: count, edges: edges.copied().collect(), arrays, in_graph, ..Heap::default() };
        let models = Models::find(walk, &mut heap, &holds);
        let holding = walk.objects.iter().zip(&holds).filter(|(_, holds)| **holds).map(|(object, _)| object);
        let kinds: FxHashMap<_, _> = holding.map(|object| (object.get_type_ptr(), object)).collect();
        let has_weak_keys = kinds
            .values()
            .map(|one| walk.classes.name_of(one))
            .any(|name| name.starts_with("Weak") && name.ends_with("KeyDictionary"));
        let mut rooted = Self {
            heap,
            slots: Vec::default(),
            cuts: HashMap::default(),
            has_weak_keys,
            models,
            running: RunningCode::new(walk),
            is_used: Vec::new(),
            holds: holds.clone(),
            backwards,
            by_id: HashMap::default(),
        };

        let mut ends: Vec<Node> = ends.into_iter().collect();
        ends.sort_unstable();
        for node in ends {
            rooted.add_named(walk, node, &holds);
        }
        for (node, identity) in kept.into_iter().filter(|(node, _)| holds[*node as usize]) {
            rooted.add(identity.clone(), Hop::Hidden, node);
        }
        rooted.add_threads(walk, &holds);
        for waiting in tasks.iter().filter(|one| holds[one.coroutine as usize]) {
            rooted.add_task(walk, waiting);
        }
        for (identity, handler) in &walk.context.handlers {
            if let Some(node) = walk.node(handler).filter(|node| holds[*node as usize]) {
                rooted.add(identity.clone(), names::entry(walk, handler), node);
            }
        }
        rooted.spare_indirect_holders(walk, &holds);
        rooted.mark_names_in_use(walk);
        rooted.cuts = choose_removals(walk, &mut rooted.heap.roots, &rooted.slots, &holds);
        rooted.add_native(walk, &holds);
        rooted.mark_movable(walk);
        rooted.mark_used(walk);
        rooted.shorten_names(walk);
        rooted
    }

    /// Whether each object leads to one of these arrays, other than through `avoided`.
    /// A function's cache does if one of its results does.
    pub fn leading_to(&self, arrays: &[Node], avoided: &FxHashSet<Node>) -> Vec<bool> {
        let mut leads = vec![false; self.holds.len()];
        self.backwards.flood(arrays.iter().copied(), |node| {
            !avoided.contains(&node) && !std::mem::replace(&mut leads[node as usize], true) && self.holds[node as usize]
        });
        leads
    }

    /// Whether a loop is running over the container, which would fail or skip an item if one were removed.
    pub fn is_iterated(&self, walk: &Walk, container: Node) -> bool {
        let is_iterator = |owner: &Node| walk.classes.name_of(&walk.objects[*owner as usize]).ends_with("iterator");
        self.backwards.successors(container).iter().any(is_iterator)
    }

    fn add(&mut self, Identity { id, kind, name }: Identity, hop: Hop, node: Node) -> usize {
        let at = *self.by_id.entry(id).or_insert_with_key(|id| {
            let mut root = Root { id: id.clone(), kind, name: clip(&name, MAX_NAME), ..Root::default() };
            if kind == HolderKind::Resource {
                // Until its adapter says how it lets go.
                root.binding.removal = Removal::Unsafe;
            }
            self.heap.roots.push(root);
            self.slots.push(Vec::new());
            self.slots.len() - 1
        });
        self.heap.roots[at].entries.push((hop, node));
        at
    }

    fn add_threads(&mut self, walk: &Walk<'_, 'py>, holds: &[bool]) {
        let mut locals: Vec<_> = walk.locals.iter().filter(|local| holds[local.node as usize]).collect();
        locals.sort_by_key(|local| !local.is_users);
        let mut users = FxHashSet::default();
        for Local { thread, hop, node, is_users } in locals {
            let unnamed = || Identity {
                id: format!("thread:{thread}"),
                kind: HolderKind::Thread,
                name: format!("thread {thread}"),
            };
            let at = self.add(walk.context.threads.get(thread).cloned().unwrap_or_else(unnamed), hop.clone(), *node);
            self.heap.roots[at].binding.is_users |= is_users;
            if *is_users {
                users.insert((at, *node));
            } else if !users.contains(&(at, *node)) {
                self.heap.library_locals.insert((at, *node));
            }
        }
    }

    fn add_task(&mut self, walk: &Walk<'_, 'py>, waiting: &WaitingTask) {
        let WaitingTask { task, coroutine, name, is_main, .. } = waiting;
        let identity = Identity { id: format!("task:{name}"), kind: HolderKind::Task, name: format!("task {name}") };
        let at = self.add(identity, Hop::Hidden, *coroutine);
        let binding = &mut self.heap.roots[at].binding;
        binding.is_users = true;
        if *is_main {
            (binding.removal, binding.is_in_use) = (Removal::Unsafe, true);
        }
        self.slots[at].push(Slot {
            container: walk.objects[*task as usize].clone(),
            key: None,
            value: *coroutine,
            module: None,
        });
    }

    fn mark_names_in_use(&mut self, walk: &Walk<'_, 'py>) {
        for (root, slots) in self.heap.roots.iter_mut().zip(&self.slots) {
            let is_global = root.kind == HolderKind::Global;
            let is_loaded = |slot: &Slot<'py>| {
                let name = slot.key.as_ref().and_then(raw::text).unwrap_or_default();
                self.running.loads(walk.context, &name, &walk.objects[slot.value as usize], is_global)
            };
            root.binding.is_in_use |= (is_global || root.kind == HolderKind::Variable) && slots.iter().any(is_loaded);
        }
    }

    /// In a program that was interrupted, libraries go on too, and may use whatever they have.
    fn mark_used(&mut self, walk: &Walk<'_, 'py>) {
        let goes_on = |root: &&Root| match root.kind {
            _ if root.binding.is_in_use => true,
            HolderKind::Global => walk.interrupts_main_thread && !root.binding.is_users,
            HolderKind::Native => walk.interrupts_main_thread && !root.weak,
            HolderKind::Task
            | HolderKind::Resource
            | HolderKind::Libraries
            | HolderKind::SignalHandler
            | HolderKind::Cache => walk.interrupts_main_thread,
            _ => false,
        };
        let entries = self.heap.roots.iter().filter(goes_on).flat_map(|root| &root.entries).map(|(_, node)| *node);
        let mut is_used = vec![false; self.holds.len()];
        Graph::new(is_used.len(), self.heap.edges.iter().copied())
            .flood(entries.chain(self.running.used_locals.iter().copied()), |node| {
                !std::mem::replace(&mut is_used[node as usize], true)
            });
        for array in &mut self.heap.arrays {
            array.is_in_use = is_used[array.node as usize];
        }
        self.is_used = is_used;
    }

    /// Under a launcher, the user knows `app` and not `server.app`.
    fn shorten_names(&mut self, walk: &Walk<'_, 'py>) {
        let short = |root: &Root| root.name.rsplit('.').next().map(String::from);
        let mut counts: FxHashMap<_, usize> = FxHashMap::default();
        for root in self.heap.roots.iter().filter(|root| root.binding.is_users) {
            *counts.entry(short(root)).or_default() += 1;
        }
        for (at, root) in self.heap.roots.iter().enumerate().filter(|_| walk.context.is_launched) {
            let is_modules = self.slots[at]
                .first()
                .is_some_and(|slot| slot.module.as_ref().is_some_and(|own| own.is(&slot.container)));
            if is_modules && root.binding.is_users && counts[&short(root)] == 1 {
                self.heap.short_names.extend(root.name.rfind('.').map(|dot| (at, dot + 1)));
            }
        }
    }

    /// Adds the roots of a namespace, or the one that a function's cache is.
    fn add_named(&mut self, walk: &Walk<'_, 'py>, node: Node, holds: &[bool]) {
        let Some(namespace) = walk.namespaces.get(&node) else {
            let cache = &walk.objects[node as usize];
            let said =
                |name| raw::attributes(cache).and_then(|own| raw::text(&own.get_item(name).ok()??)).unwrap_or_default();
            let is_users = said("__module__") == "__main__";
            let name = if is_users {
                said("__qualname__")
            } else {
                format!("{}.{}", said("__module__"), said("__qualname__"))
            };
            let identity =
                Identity { id: format!("cache:{name}"), kind: HolderKind::Cache, name: format!("{name}() cache") };
            let at = self.add(resource_of(walk, &identity).unwrap_or(identity), Hop::Hidden, node);
            self.heap.roots[at].binding.resettable = is_users;
            return self.slots[at].push(Slot { container: cache.clone(), key: None, value: node, module: None });
        };
        for (key, value) in &namespace.dict {
            let Some(target) = walk.node(&value).filter(|target| holds[*target as usize]) else { continue };
            let name = raw::text(&key).unwrap_or_else(|| "?".into());
            let claimed = walk.context.claims.get(&(raw::address(&namespace.dict), raw::address(&key))).cloned();
            let Identity { id, kind, name: prefix } = &namespace.prefix;
            let identity = claimed.unwrap_or_else(|| Identity {
                id: format!("{id}{name}"),
                kind: *kind,
                name: format!("{prefix}{name}"),
            });
            let identity = resource_of(walk, &identity).unwrap_or(identity);
            let kind = identity.kind;
            let at = self.add(identity, Hop::Hidden, target);
            // A function under its own name is a definition, which `reset` keeps.
            let is_definition = qualified_name(walk, &value).is_some_and(|own| own == name);
            self.heap.roots[at].binding.resettable |= kind == HolderKind::Variable && !is_definition;
            let container = namespace.class.clone().unwrap_or_else(|| namespace.dict.clone().into_any());
            let module = namespace.module.clone().filter(|_| kind == HolderKind::Global);
            self.slots[at].push(Slot { container, key: Some(key), value: target, module });
        }
    }

    /// `reset` keeps an import, and a variable that reaches memory only through a library's globals, as a logger may.
    /// Where many other globals do the same, they are folded into one.
    fn spare_indirect_holders(&mut self, walk: &Walk, holds: &[bool]) {
        let mut globals: FxHashMap<Node, Vec<String>> = FxHashMap::default();
        for root in self.heap.roots.iter().filter(|root| root.kind == HolderKind::Global) {
            let names = root.name.rsplit_once('.').map(|(_, name)| name.to_owned());
            let objects = root.entries.iter().filter(|(_, node)| walk.role(*node) == Role::Plain);
            for (_, node) in objects {
                globals.entry(*node).or_default().extend(names.clone());
            }
        }
        let mut owns = vec![false; holds.len()];
        self.backwards.flood(walk.arrays.iter().map(|array| array.node), |node| {
            holds[node as usize] && !std::mem::replace(&mut owns[node as usize], true) && !globals.contains_key(&node)
        });
        for root in self.heap.roots.iter_mut().filter(|root| root.kind == HolderKind::Variable) {
            let is_import = |node: &Node| globals.get(node).is_some_and(|names| names.contains(&root.name));
            root.binding.resettable &= root.entries.iter().any(|(_, node)| owns[*node as usize] && !is_import(node));
        }
        let is_remote = |root: &&mut Root| {
            root.kind == HolderKind::Global && root.entries.iter().all(|(_, node)| !owns[*node as usize])
        };
        let remote: Vec<_> = self.heap.roots.iter_mut().filter(is_remote).collect();
        if remote.len() >= MIN_FOLDED_GLOBALS {
            let name = format!("{} globals of other modules", remote.len());
            let identity = Identity { id: "libraries".into(), kind: HolderKind::Libraries, name };
            let entries: Vec<_> = remote.into_iter().flat_map(|root| std::mem::take(&mut root.entries)).collect();
            let folded = self.slots.iter_mut().zip(&self.heap.roots).filter(|(_, root)| root.entries.is_empty());
            for (slots, _) in folded {
                slots.clear();
            }
            for (hop, node) in entries {
                let _ = self.add(identity.clone(), hop, node);
            }
        }
    }

    /// An object that no root reaches, and that has more references than the walk saw, is held from native code.
    fn add_native(&mut self, walk: &Walk<'_, 'py>, holds: &[bool]) {
        let mut unreached = holds.to_vec();
        let graph = Graph::new(holds.len(), self.heap.edges.iter().copied());
        let entries = self.heap.roots.iter().flat_map(|root| &root.entries).map(|(_, node)| *node);
        // A cache is a root that is not in `holds`, so the flood starts behind each entry as well.
        let starts: Vec<Node> = entries.flat_map(|node| graph.successors(node).iter().copied().chain([node])).collect();
        graph.flood(starts, |node| std::mem::take(&mut unreached[node as usize]));
        let mut native = Vec::new();
        for node in (0..holds.len() as Node).filter(|node| unreached[*node as usize]) {
            let object = &walk.objects[node as usize];
            let ours = 1 + usize::from(walk.described.contains_key(&raw::address(object)));
            // From 3.12 on, a running frame tells the value of a shared variable, and not its cell.
            let is_frames_cell = object.get_type().is(&walk.context.types.cell)
                && graph.successors(node).iter().any(|value| walk.locals.iter().any(|local| local.node == *value));
            let is_explained = is_frames_cell || walk.hidden_references.contains_key(&node);
            if !is_explained && raw::reference_count(object) > ours + walk.seen_references[node as usize] as usize {
                self.add_native_root(walk, node);
                native.push(node);
            }
        }
        graph.flood(native, |node| std::mem::take(&mut unreached[node as usize]));
        let (loose, held): (Vec<_>, _) =
            cycles::tensors(walk, &self.heap.edges, &unreached).into_iter().partition(|(_, is_loose)| *is_loose);
        for (node, _) in &held {
            self.add_native_root(walk, *node);
        }
        graph.flood(held.iter().map(|(node, _)| *node), |node| std::mem::take(&mut unreached[node as usize]));
        for (node, _) in loose.into_iter().filter(|(node, _)| unreached[*node as usize]) {
            let name = "cycles through autograd graphs".into();
            self.add(Identity { id: AUTOGRAD_CYCLES.into(), kind: HolderKind::Garbage, name }, Hop::Hidden, node);
        }
    }

    fn add_native_root(&mut self, walk: &Walk<'_, 'py>, node: Node) {
        let object = &walk.objects[node as usize];
        let id = format!("native:{}", names::title(walk, object));
        let identity = Identity { id, kind: HolderKind::Native, name: "held from native code".into() };
        let at = self.add(identity, names::entry(walk, object), node);
        self.heap.roots[at].weak = !matches!(walk.role(node), Role::Plain | Role::Class);
    }

    fn mark_movable(&mut self, walk: &Walk<'_, 'py>) {
        let Some(torch) = walk.torch.as_ref().filter(|torch| torch.reads_autograd && walk.on_gpu()) else { return };
        let mut addresses: Vec<u64> = self.heap.arrays.iter().map(|array| array.address).collect();
        addresses.sort_unstable();
        let shared = addresses.chunk_by(u64::eq).filter(|same| same.len() > 1).map(|same| (same[0], same.len()));
        let siblings: FxHashMap<u64, usize> = shared.collect();
        for array in self.heap.arrays.iter_mut().filter(|array| walk.role(array.node) == Role::Tensor) {
            let links = walk.hidden_references.get(&array.node).copied().unwrap_or(0) as usize;
            let siblings = siblings.get(&array.address).copied().unwrap_or(1);
            array.movable = torch.is_accounted_for(&walk.objects[array.node as usize], links, siblings);
        }
    }
}

/// The qualified name of a plain function.
fn qualified_name<'py>(walk: &Walk<'_, 'py>, object: &Object<'py>) -> Option<String> {
    raw::text(&object.get_type().is(&walk.context.types.function).then(|| object.getattr("__qualname__").ok())??)
}

/// Whether it is a cache on a function that a module or a class defines. One around a closure or a bound method is a
/// value like any other, and may hold more than its results.
fn is_definitions_cache<'py>(walk: &Walk<'_, 'py>, object: &Object<'py>) -> bool {
    let wrapped = || raw::attributes(object)?.get_item("__wrapped__").ok()?;
    object.get_type().is(&walk.context.types.cache)
        && wrapped().and_then(|function| qualified_name(walk, &function)).is_some_and(|name| !name.contains('<'))
}
