//! Says which actions would work on a row of a holder's tree, and what each would free.

use std::cell::{Cell, RefCell};

use rustc_hash::{FxHashMap, FxHashSet};
use vramscope_protocol::{action_kind::ActionKind, holder::Remedy};

use super::resolve::{Found, Resolver};
use crate::heap::{
    allocations::{Allocation, Purpose},
    graph::{NONE, Node},
    input::Namer,
    linked::Linked,
};

/// How many objects all rows together may look at. The program waits meanwhile, for about a quarter of a second.
const MAX_VISITS: usize = 3_000_000;

pub struct RemedyFinder<'a> {
    linked: &'a Linked<'a>,
    namer: &'a dyn Namer,
    allocations: &'a [Allocation],
    resolver: Resolver<'a>,
    reference_counts: Vec<u32>,
    has_storages: bool,
    visits: Cell<usize>,
    /// See `SearchResult`.
    pub swappable_parts: RefCell<FxHashMap<String, Vec<usize>>>,
}

impl<'a> RemedyFinder<'a> {
    pub fn new(linked: &'a Linked<'a>, namer: &'a dyn Namer, allocations: &'a [Allocation]) -> Self {
        let mut reference_counts = vec![0; linked.graph.node_count()];
        for (_, to) in linked.graph.edges() {
            reference_counts[to as usize] += 1;
        }
        let resolver = Resolver::new(linked.heap, &linked.graph, namer);
        let has_storages = allocations.iter().any(|allocation| allocation.has_storage);
        Self {
            linked,
            namer,
            allocations,
            resolver,
            reference_counts,
            has_storages,
            visits: Cell::new(0),
            swappable_parts: RefCell::default(),
        }
    }

    /// `path` is what follows the root's name.
    fn find(&self, root: usize, path: &str) -> Option<Found> {
        let found = (self.visits.get() < MAX_VISITS && !self.namer.out_of_time())
            .then(|| self.resolver.of_row(root, path))??;
        self.visits.set(self.visits.get() + found.ancestors.len() + found.references.len());
        Some(found)
    }

    /// What is no longer in use once the part is gone, whether or not an action can take it.
    pub fn retained_bytes(&self, root: usize, path: &str) -> Option<u64> {
        let found = self.find(root, path)?;
        let cut: Vec<_> = found.references.iter().map(|one| (one.parent, one.child)).collect();
        Some(self.allocations_among(self.freed(&found, &cut)).iter().map(|allocation| allocation.size_bytes).sum())
    }

    /// `None` if the action would not work on that part, or would free nothing. `name` is the root's, as it is typed.
    pub fn remedy(&self, action: ActionKind, root: usize, name: &str, path: &str) -> Option<Remedy> {
        if action == ActionKind::Swap && !self.has_storages {
            return None;
        }
        let found = self.find(root, path)?;
        let (going, changes_model) = match action {
            ActionKind::Swap => {
                let places = self.to_swap(&found);
                let going = places.iter().map(|at| &self.allocations[*at]).collect();
                self.swappable_parts.borrow_mut().insert(format!("{name}{path}"), places);
                (going, false)
            }
            ActionKind::Offload => (self.movable(&found), false),
            _ => {
                let edit = self.namer.edit(action, &found.references)?;
                let freed = self.freed(&found, &edit.cut);
                let has_layers = freed.iter().any(|node| self.linked.heap.models.contains(node));
                (self.allocations_among(freed), edit.changes_model || has_layers)
            }
        };
        let size_bytes = going.iter().map(|allocation| allocation.size_bytes).sum();
        let keeps_weights = !changes_model && going.iter().all(|allocation| allocation.purpose != Purpose::Weight);
        (size_bytes > 0).then(|| Remedy { action, part: format!("{name}{path}"), size_bytes, keeps_weights })
    }

    /// Whether the path names these objects and no others.
    pub fn names_exactly(&self, root: usize, path: &str, objects: &[Node]) -> bool {
        let objects: FxHashSet<_> = objects.iter().collect();
        self.find(root, path).is_some_and(|found| found.references.iter().all(|one| objects.contains(&one.child)))
    }

    fn allocations_among(&self, nodes: Vec<Node>) -> Vec<&Allocation> {
        nodes.into_iter().filter_map(|node| Some(&self.allocations[self.linked.allocation(node)?])).collect()
    }

    /// Each object that is reached from `starts`, with how many of those references and its own fellows' lead to it.
    fn reached(&self, starts: impl Iterator<Item = Node>, owners: &FxHashSet<Node>) -> FxHashMap<Node, u32> {
        let mut counts: FxHashMap<Node, u32> = FxHashMap::default();
        self.linked.graph.flood(starts, |node| {
            !owners.contains(&node) && *counts.entry(node).and_modify(|count| *count += 1).or_insert(1) == 1
        });
        self.visits.set(self.visits.get() + counts.len());
        counts
    }

    /// The objects and the allocations that go with these references.
    fn freed(&self, found: &Found, cut: &[(Node, Node)]) -> Vec<Node> {
        let owners = found.ancestors.iter().copied().chain(cut.iter().map(|(from, _)| *from)).collect();
        let mut inside = self.reached(cut.iter().map(|(_, to)| *to), &owners);
        let is_held_outside = |(node, count): &(&Node, &u32)| **count < self.reference_counts[**node as usize];
        let staying: Vec<Node> = inside.iter().filter(is_held_outside).map(|(node, _)| *node).collect();
        self.linked.graph.flood(staying, |node| inside.remove(&node).is_some());
        inside.into_keys().collect()
    }

    /// As `SearchResult::to_swap` would choose for the part.
    fn to_swap(&self, found: &Found) -> Vec<usize> {
        let starts = || found.references.iter().map(|one| one.child);
        let outside_graphs = |node: Node| !found.ancestors.contains(&node) && !self.linked.in_graph(node);
        let mut direct = FxHashSet::default();
        self.linked.graph.flood(starts(), |node| outside_graphs(node) && direct.insert(node));
        let is_of_model = |at: &usize| self.allocations[*at].is_weight_or_gradient();
        let takes_weights =
            direct.into_iter().filter_map(|node| self.linked.allocation(node)).any(|at| is_of_model(&at));
        let reached =
            self.reached(starts(), &found.ancestors).into_keys().filter_map(|node| self.linked.allocation(node));
        reached.filter(|at| self.allocations[*at].has_storage && (takes_weights || !is_of_model(at))).collect()
    }

    /// The allocations that can move, and have no array outside the part.
    fn movable(&self, found: &Found) -> Vec<&Allocation> {
        if !self.namer.may_offload(&found.references) {
            return Vec::new();
        }
        let starts = found.references.iter().filter(|one| one.parent != NONE).map(|one| one.child);
        let inside = self.reached(starts, &found.ancestors);
        let whole = inside.into_iter().filter(|(node, count)| *count == self.reference_counts[*node as usize]);
        let allocations = whole.filter_map(|(node, _)| Some(&self.allocations[self.linked.allocation(node)?]));
        allocations.filter(|allocation| allocation.movable).collect()
    }
}
