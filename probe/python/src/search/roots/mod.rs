//! Finds the roots of a walk, and cuts its graph down to what leads to an array.

mod unnamed;

use std::cell::OnceCell;

use pyo3::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};
use vramscope_analysis::{
    heap::{
        Heap, Removal, Root,
        graph::{Graph, NONE, Node},
        path::Hop,
    },
    lookups::Lookups,
};
use vramscope_protocol::{holder::HolderKind, holder_id::HolderId, text::clip};

use super::{
    aftermath::Lifetimes,
    caches::{self, Author},
    code,
    context::Identity,
    errors::{self, FinishedFrame},
    kinds::Role,
    models::Models,
    names,
    raw::{self, Object},
    resources::{objects_of_resources, resource_of},
    tasks::{self, WaitingTask},
    walk::{Local, Walk},
};

const MAX_NAME: usize = 200;
/// From this many on, such globals are one holder, which cannot be dropped.
const MIN_FOLDED_GLOBALS: usize = 8;

/// A name in a dictionary or a class that makes up a holder. A function's cache and a task have no key.
pub struct Slot<'py> {
    pub container: Object<'py>,
    pub key: Option<Object<'py>>,
    /// The dictionary that has the key, and its value.
    pub parent: Node,
    pub value: Node,
}

pub struct Rooted<'py> {
    pub heap: Heap,
    /// For each root.
    pub slots: Vec<Vec<Slot<'py>>>,
    pub has_weak_keys: bool,
    /// Whether each object leads to an array.
    pub holds: Vec<bool>,
    pub has_garbage: bool,
    /// The tensors that only their own graphs keep alive.
    pub autograd_cycles: Vec<Node>,
    /// The garbage that leads to a finalizer.
    pub finalized_garbage: Vec<Node>,
    pub error_frames: Vec<FinishedFrame>,
    /// By each task's coroutine, all that cancelling it ends.
    pub task_chains: FxHashMap<Node, Vec<Node>>,
    pub lifetimes: Lifetimes,
    pub models: Models,
    pub backwards: Graph,
    lookups: OnceCell<Lookups>,
    by_id: FxHashMap<HolderId, usize>,
}

impl<'py> Rooted<'py> {
    pub fn new(walk: &Walk<'_, 'py>) -> Self {
        let count = walk.objects.len();
        let tasks = tasks::waiting(walk);
        let links = tasks
            .iter()
            .flat_map(|task| task.chain.iter().copied().zip([NONE].into_iter().chain(task.chain.iter().copied())));
        let kept = objects_of_resources(walk);
        let of_libraries: Vec<_> =
            walk.context.caches.iter().filter_map(|(own, cache)| Some((walk.node(cache)?, own))).collect();
        // Each of these is reached from one object alone or, with `NONE`, only from its root.
        let awaiters: FxHashMap<Node, Node> =
            links.chain(kept.iter().chain(&of_libraries).map(|(node, _)| (*node, NONE))).collect();
        let all_edges =
            || walk.edges.iter().filter(|(from, to)| awaiters.get(to).is_none_or(|awaiter| awaiter == from));
        let backwards = Graph::new(count, all_edges().map(|(from, to)| (*to, *from)));
        let lifetimes = Lifetimes::new(walk, &backwards, |node| awaiters.contains_key(&node));
        let (mut holds, mut ends) = (vec![false; count], FxHashSet::default());
        backwards.flood(walk.arrays.iter().map(|array| array.node), |node| {
            if holds[node as usize] {
                false
            } else if walk.namespaces.contains_key(&node) || caches::is_of_definition(walk, &backwards, node) {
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
            slots: Vec::new(),
            has_weak_keys,
            holds: holds.clone(),
            has_garbage: false,
            autograd_cycles: Vec::new(),
            finalized_garbage: Vec::new(),
            error_frames: Vec::new(),
            task_chains: FxHashMap::default(),
            lifetimes,
            models,
            backwards,
            lookups: OnceCell::new(),
            by_id: FxHashMap::default(),
        };

        let mut ends: Vec<Node> = ends.into_iter().collect();
        ends.sort_unstable();
        for node in ends {
            match walk.namespaces.contains_key(&node) {
                true => rooted.add_named(walk, node, &holds),
                false => _ = rooted.add_cache(walk, node, caches::identify(walk, node)),
            }
        }
        for (node, identity) in of_libraries.into_iter().filter(|(node, _)| holds[*node as usize]) {
            let at = rooted.add_cache(walk, node, (identity.clone(), Author::Library));
            rooted.heap.roots[at].is_opaque = true;
            rooted.heap.roots[at].binding.is_users = true;
        }
        let natives = walk.context.native_objects.iter().filter_map(|(own, object)| Some((walk.node(object)?, own)));
        for (node, identity) in kept.into_iter().chain(natives).filter(|(node, _)| holds[*node as usize]) {
            rooted.add(identity.clone(), Hop::Hidden, node);
        }
        rooted.add_threads(walk, &holds);
        for waiting in tasks.iter().filter(|one| holds[one.coroutine as usize]) {
            rooted.add_task(walk, waiting);
        }
        rooted.add_handlers(walk, &holds);
        rooted.spare_indirect_holders(walk, &holds);
        let is_garbage = rooted.add_native(walk, &holds);
        rooted.add_finalized_garbage(walk);
        rooted.error_frames =
            errors::finished_frames(walk, &rooted.backwards, |node| holds[node as usize] && !is_garbage[node as usize]);
        super::exposure::mark(walk, &mut rooted.heap.arrays);
        rooted
    }

    /// It reads all of the user's code, so it waits until some name has to be checked.
    pub fn lookups(&self, walk: &Walk<'_, 'py>) -> &Lookups {
        self.lookups.get_or_init(|| code::lookups(walk))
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

    fn root(&mut self, Identity { id, name }: Identity) -> usize {
        *self.by_id.entry(id).or_insert_with_key(|id| {
            let mut root = Root { id: id.clone(), name: clip(&name, MAX_NAME), ..Root::default() };
            if root.kind() == HolderKind::Resource {
                root.binding.removal =
                    Removal::Refused("The library's adapter has no way to release this memory.".into());
            }
            self.heap.roots.push(root);
            self.slots.push(Vec::new());
            self.slots.len() - 1
        })
    }

    fn add(&mut self, identity: Identity, hop: Hop, node: Node) -> usize {
        let at = self.root(identity);
        self.heap.roots[at].entries.push((hop, node));
        at
    }

    fn add_handlers(&mut self, walk: &Walk<'_, 'py>, holds: &[bool]) {
        for (identity, handler) in &walk.context.handlers {
            if let Some(node) = walk.node(handler).filter(|node| holds[*node as usize]) {
                self.add(identity.clone(), names::entry(walk, handler), node);
            }
        }
        for (function, hop, node) in walk.exit_functions.iter().filter(|(.., node)| holds[*node as usize]) {
            let title = names::title(walk, &walk.objects[*function as usize]);
            self.add(
                Identity { name: format!("atexit entry {title}"), id: HolderId::ExitFunction(title) },
                hop.clone(),
                *node,
            );
        }
    }

    fn add_cache(&mut self, walk: &Walk<'_, 'py>, node: Node, (identity, author): (Identity, Author)) -> usize {
        let at = self.add(resource_of(walk, &identity).unwrap_or(identity), Hop::Hidden, node);
        let binding = &mut self.heap.roots[at].binding;
        (binding.resettable, binding.is_users) = (matches!(author, Author::Main), !matches!(author, Author::Library));
        self.slots[at].push(Slot {
            container: walk.objects[node as usize].clone(),
            key: None,
            parent: NONE,
            value: node,
        });
        at
    }

    fn add_threads(&mut self, walk: &Walk<'_, 'py>, holds: &[bool]) {
        let mut locals: Vec<_> = walk.locals.iter().filter(|local| holds[local.node as usize]).collect();
        locals.sort_by_key(|local| !local.is_users);
        let mut users = FxHashSet::default();
        for Local { thread, hop, node, is_users } in locals {
            let unnamed = || Identity { id: HolderId::Thread(thread.to_string()), name: format!("thread {thread}") };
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
        let WaitingTask { task, coroutine, name, is_main, chain } = waiting;
        let identity = Identity { id: HolderId::Task(name.clone()), name: format!("task {name}") };
        let at = self.add(identity, Hop::Hidden, *coroutine);
        let binding = &mut self.heap.roots[at].binding;
        binding.is_users = true;
        if *is_main {
            binding.removal =
                Removal::Refused("The program runs in this task, and would end if the task were cancelled.".into());
        }
        self.task_chains.insert(*coroutine, chain.clone());
        self.slots[at].push(Slot {
            container: walk.objects[*task as usize].clone(),
            key: None,
            parent: NONE,
            value: *coroutine,
        });
    }

    /// Under a launcher, the user knows `app` and not `server.app`.
    pub fn shorten_names(&mut self, walk: &Walk<'_, 'py>) {
        let short = |root: &Root| root.id.key()?.rsplit('.').next().map(String::from);
        let mut counts: FxHashMap<_, usize> = FxHashMap::default();
        for root in self.heap.roots.iter().filter(|root| root.binding.is_users) {
            *counts.entry(short(root)).or_default() += 1;
        }
        for (at, root) in self.heap.roots.iter().enumerate().filter(|_| walk.context.is_launched) {
            let namespace = self.slots[at].first().and_then(|slot| walk.namespaces.get(&slot.parent));
            let is_modules = namespace.is_some_and(|own| own.module.is_some() && own.class.is_none());
            if is_modules && root.kind() == HolderKind::Global && root.binding.is_users && counts[&short(root)] == 1 {
                self.heap.short_names.extend(root.name.rfind('.').map(|dot| (at, dot + 1)));
            }
        }
    }

    /// Adds the roots of a namespace.
    fn add_named(&mut self, walk: &Walk<'_, 'py>, node: Node, holds: &[bool]) {
        let namespace = &walk.namespaces[&node];
        for (key, value) in &namespace.dict {
            let Some(target) = walk.node(&value).filter(|target| holds[*target as usize]) else { continue };
            let name = raw::text(&key).unwrap_or_else(|| "?".into());
            let claimed = walk.context.claims.get(&(raw::address(&namespace.dict), raw::address(&key))).cloned();
            let Identity { id, name: prefix } = &namespace.prefix;
            let identity =
                claimed.unwrap_or_else(|| Identity { id: id.extended(&name), name: format!("{prefix}{name}") });
            let identity = resource_of(walk, &identity).unwrap_or(identity);
            let kind = HolderKind::of(&identity.id);
            let at = self.add(identity, Hop::Hidden, target);
            // A function under its own name is a definition, which `reset` keeps.
            let is_definition = caches::qualified_name(walk, &value).is_some_and(|own| own == name);
            self.heap.roots[at].binding.resettable |= kind == HolderKind::Variable && !is_definition;
            let container = namespace.class.clone().unwrap_or_else(|| namespace.dict.clone().into_any());
            self.slots[at].push(Slot { container, key: Some(key), parent: node, value: target });
        }
    }

    /// `reset` keeps an import, and a variable that reaches memory only through a library's globals, as a logger may.
    /// Where many other globals do the same, they are folded into one.
    fn spare_indirect_holders(&mut self, walk: &Walk, holds: &[bool]) {
        let mut globals: FxHashMap<Node, Vec<String>> = FxHashMap::default();
        for root in self.heap.roots.iter().filter(|root| root.kind() == HolderKind::Global) {
            let names = root.id.key().and_then(|key| key.rsplit_once('.')).map(|(_, name)| name.to_owned());
            let objects = root.entries.iter().filter(|(_, node)| walk.role(*node) == Role::Plain);
            for (_, node) in objects {
                globals.entry(*node).or_default().extend(names.clone());
            }
        }
        let mut owns = vec![false; holds.len()];
        self.backwards.flood(walk.arrays.iter().map(|array| array.node), |node| {
            holds[node as usize] && !std::mem::replace(&mut owns[node as usize], true) && !globals.contains_key(&node)
        });
        for root in self.heap.roots.iter_mut().filter(|root| root.kind() == HolderKind::Variable) {
            let is_import = |node: &Node| globals.get(node).is_some_and(|names| names.contains(&root.name));
            root.binding.resettable &= root.entries.iter().any(|(_, node)| owns[*node as usize] && !is_import(node));
        }
        let is_remote = |root: &&mut Root| {
            root.kind() == HolderKind::Global && root.entries.iter().all(|(_, node)| !owns[*node as usize])
        };
        let remote: Vec<_> = self.heap.roots.iter_mut().filter(is_remote).collect();
        if remote.len() >= MIN_FOLDED_GLOBALS {
            let name = format!("{} globals of other modules", remote.len());
            let identity = Identity { id: HolderId::Libraries, name };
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
}
