//! Works out what else would go when references are cut: layers, parameters, queued items, and objects with finalizers.
//!
//! Those need not hold memory, so this looks at the walk's whole graph, as far as that leads to one of them.

use std::cell::OnceCell;

use pyo3::{prelude::*, types::PyDict};
use rustc_hash::{FxHashMap, FxHashSet};
use vramscope_analysis::heap::{
    Aftermath,
    graph::{Graph, Node},
    parts::without_edges,
};

use super::{
    implied::{ArraysByAddress, WeakEntry, weak_entries_by_value},
    kinds::{Notable, Role},
    raw::{self, Object},
    walk::Walk,
};

pub type Edge = (Node, Node);

pub struct Lifetimes {
    /// The references on the way to something notable.
    edges: Vec<Edge>,
    weak_entries: Vec<WeakEntry>,
    /// Those objects on the way that stay, whatever is cut.
    anchors: Vec<Node>,
    notable: FxHashMap<Node, Vec<Notable>>,
    /// Whether each object is on the way, and is not garbage.
    is_alive: Vec<bool>,
}

/// The objects that are alive after a cut.
pub struct Survivors(Vec<bool>, Graph);

impl Lifetimes {
    /// `anchored` are objects to which `backwards` lacks some references. Make it before anything else of ours has an object.
    pub fn new(walk: &Walk, backwards: &Graph, anchored: impl Fn(Node) -> bool) -> Self {
        let mut notable: FxHashMap<Node, Vec<Notable>> = FxHashMap::default();
        for (node, what) in walk.notable.iter().filter(|(node, _)| !has_nothing_to_finish(walk, *node)) {
            notable.entry(*node).or_default().push(*what);
        }
        let locals: FxHashSet<Node> = walk.locals.iter().map(|local| local.node).collect();
        let (mut is_seen, mut edges, mut anchors) = (vec![false; walk.objects.len()], Vec::new(), Vec::new());
        let (mut open, mut weak_entries) = (Vec::from_iter(notable.keys().copied()), Vec::new());
        let (entries_by_value, arrays) = (weak_entries_by_value(walk, backwards), OnceCell::new());
        while let Some(node) = open.pop() {
            if std::mem::replace(&mut is_seen[node as usize], true) {
                continue;
            }
            let is_native = walk.is_held_natively(node);
            let sharers = match is_native && walk.role(node) == Role::Ndarray {
                true => arrays.get_or_init(|| ArraysByAddress::new(walk)).tensors_on(node),
                false => Vec::new(),
            };
            if walk.namespaces.contains_key(&node)
                || anchored(node)
                || locals.contains(&node)
                || (is_native && sharers.is_empty())
            {
                anchors.push(node);
                continue;
            }
            let owners = backwards.successors(node).iter().copied().chain(sharers);
            edges.extend(owners.inspect(|owner| open.push(*owner)).map(|owner| (owner, node)));
            for entry in entries_by_value.get(&node).into_iter().flatten() {
                open.push(entry.key);
                weak_entries.push(*entry);
            }
        }
        let mut lifetimes = Self { edges, weak_entries, anchors, notable, is_alive: is_seen };
        lifetimes.is_alive = lifetimes.survivors(&[]).0;
        lifetimes
    }

    /// A key counts as an owner of its value wherever this asks what goes with what.
    fn with_weak_keys(&self, edges: &[Edge]) -> Vec<Edge> {
        edges.iter().copied().chain(self.weak_entries.iter().map(|entry| (entry.key, entry.value))).collect()
    }

    pub fn survivors(&self, cut: &[Edge]) -> Survivors {
        let (mut edges, count) = (Vec::from_iter(without_edges(&self.edges, cut)), self.is_alive.len());
        let mut entries = self.weak_entries.clone();
        loop {
            let (graph, mut is_alive) = (Graph::new(count, edges.iter().copied()), vec![false; count]);
            graph.flood(self.anchors.iter().copied(), |node| !std::mem::replace(&mut is_alive[node as usize], true));
            let dead = entries.extract_if(.., |entry| !is_alive[entry.key as usize]);
            match &dead.map(|entry| (entry.table, entry.value)).collect::<Vec<_>>()[..] {
                [] if self.weak_entries.is_empty() => return Survivors(is_alive, graph),
                [] => return Survivors(is_alive, Graph::new(count, self.with_weak_keys(&edges).into_iter())),
                dead => edges = without_edges(&edges, dead).collect(),
            }
        }
    }

    fn finalizers(&self) -> impl Iterator<Item = Node> {
        self.notable.iter().filter(|(_, what)| what.contains(&Notable::Finalizer)).map(|(node, _)| *node)
    }

    /// The garbage that has finalizers.
    pub fn dead_finalizers(&self) -> Vec<Node> {
        self.finalizers().filter(|node| !self.is_alive[*node as usize]).collect()
    }

    /// The garbage that leads to these objects.
    pub fn dead_owners_of(&self, nodes: Vec<Node>) -> Vec<Node> {
        let is_dead = |node: Node| !self.is_alive[node as usize];
        self.owners_of(nodes, is_dead).into_iter().filter(|node| is_dead(*node)).collect()
    }

    /// The living objects with finalizers that are not among the survivors.
    pub fn dying_finalizers(&self, survivors: &Survivors) -> Vec<Node> {
        self.finalizers().filter(|node| self.is_alive[*node as usize] && !survivors.0[*node as usize]).collect()
    }

    /// These objects, and those that lead to them, as far as `goes_on` says.
    pub fn owners_of(&self, nodes: Vec<Node>, goes_on: impl Fn(Node) -> bool) -> FxHashSet<Node> {
        let mut found = FxHashSet::default();
        if !nodes.is_empty() {
            let edges = self.with_weak_keys(&self.edges);
            let backwards = Graph::new(self.is_alive.len(), edges.iter().map(|(from, to)| (*to, *from)));
            backwards.flood(nodes, |node| found.insert(node) && goes_on(node));
        }
        found
    }

    /// What goes with these references. The survivors are those of a cut that has them, and perhaps others.
    pub fn aftermath(&self, walk: &Walk, cut: &[Edge], Survivors(survives, graph): &Survivors) -> Aftermath {
        let mut dying = FxHashSet::default();
        graph.flood(cut.iter().map(|(_, to)| *to), |node| {
            self.is_alive[node as usize] && !survives[node as usize] && dying.insert(node)
        });
        self.describe(walk, dying)
    }

    pub fn describe(&self, walk: &Walk, going: impl IntoIterator<Item = Node>) -> Aftermath {
        let (mut aftermath, mut model_parts) = (Aftermath::default(), Vec::new());
        for (node, all) in going.into_iter().filter_map(|node| Some((node, self.notable.get(&node)?))) {
            let object = &walk.objects[node as usize];
            if all.contains(&Notable::Finalizer) {
                *aftermath.finalizers.entry(walk.classes.name_of(object)).or_default() += 1;
            }
            if all.contains(&Notable::Queue) {
                aftermath.queued_items += queue_length(walk, object);
            }
            if all.contains(&Notable::Module) || all.contains(&Notable::Parameter) {
                model_parts.push(object.clone());
            }
        }
        (aftermath.layers, aftermath.parameters) = count_model_parts(walk, model_parts, false);
        aftermath
    }
}

impl Survivors {
    pub fn has(&self, node: Node) -> bool {
        self.0[node as usize]
    }
}

/// A generator that has ended has a finalizer, which does nothing.
fn has_nothing_to_finish(walk: &Walk, node: Node) -> bool {
    let object = &walk.objects[node as usize];
    walk.context
        .types
        .generators
        .iter()
        .find(|(kind, _)| object.get_type().is(kind))
        .is_some_and(|(_, frame)| object.getattr(frame.as_str()).is_ok_and(|frame| frame.is_none()))
}

/// The deque or the list in which a queue of the standard library has its items.
pub fn items_of_queue<'py>(queue: &Object<'py>) -> Option<Object<'py>> {
    ["queue", "_queue"].into_iter().find_map(|name| raw::attributes(queue)?.get_item(name).ok()?)
}

fn queue_length<'py>(walk: &Walk<'_, 'py>, queue: &Object<'py>) -> usize {
    let items = items_of_queue(queue).unwrap_or_else(|| queue.clone());
    let entries = raw::referents(&items).into_iter().filter(|one| !one.is(items.get_type()));
    // Up to 3.12, a `SimpleQueue` has a list, in which `None` stands for the items that were taken.
    let size =
        || walk.classes.definition(queue, "qsize").filter(|(own, _)| !own.get_type().is(&walk.context.types.function));
    size().and_then(|(qsize, _)| qsize.call1((queue,)).ok()?.extract().ok()).unwrap_or_else(|| entries.count())
}

/// The layers and the parameters among these modules and tensors, and `with_inner` those inside them.
pub fn count_model_parts<'py>(walk: &Walk<'_, 'py>, mut open: Vec<Object<'py>>, with_inner: bool) -> (usize, usize) {
    let Some(types) = &walk.context.model_types else { return (0, 0) };
    let (mut seen, mut layers, mut parameters) = (FxHashSet::default(), 0, 0);
    while let Some(object) = open.pop() {
        let table = |name| raw::attributes(&object)?.get_item(name).ok()??.cast_into::<PyDict>().ok();
        if !seen.insert(raw::address(&object)) {
            continue;
        } else if raw::is_a(&object, &types.parameter) {
            parameters += 1;
        } else if raw::is_a(&object, &types.module) {
            let inner: Vec<_> = table("_modules").into_iter().flatten().map(|(_, module)| module).collect();
            layers += usize::from(inner.is_empty());
            open.extend(table("_parameters").into_iter().flatten().map(|(_, parameter)| parameter));
            open.extend(inner.into_iter().filter(|_| with_inner));
        }
    }
    (layers, parameters)
}

/// Whether a cycle lies behind these references, so that reference counts alone might not free all that they lead to.
pub fn has_cycle(walk: &Walk, cut: &[Edge]) -> bool {
    let owners: FxHashSet<Node> = cut.iter().map(|(from, _)| *from).collect();
    let is_end = |node: &Node| walk.namespaces.contains_key(node) || owners.contains(node);
    // True while an object's own references are being followed.
    let mut is_open: FxHashMap<Node, bool> = FxHashMap::default();
    let mut stack: Vec<(Node, bool)> = cut.iter().map(|(_, to)| (*to, false)).collect();
    while let Some((node, is_finished)) = stack.pop() {
        match is_open.get(&node) {
            _ if is_finished => _ = is_open.insert(node, false),
            Some(true) => return true,
            None if !is_end(&node) && walk.successors(node).next().is_some() => {
                is_open.insert(node, true);
                stack.push((node, true));
                stack.extend(walk.successors(node).map(|next| (next, false)));
            }
            _ => {}
        }
    }
    false
}
