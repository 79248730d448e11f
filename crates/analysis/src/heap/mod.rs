//! From a graph of objects to holders: who retains each allocation, and by which path.
//!
//! The graph comes from the probe. An allocation is retained by the root that dominates it. One that no root dominates
//! goes to a joint entry of all the roots that reach it.

mod advice;
mod allocations;
mod dominators;
pub mod graph;
pub mod growth;
mod linked;
pub mod path;
mod result;
mod tree;

use std::hash::BuildHasher;

pub use allocations::{Allocation, LiveBlock};
use graph::Node;
use linked::Linked;
use path::Hop;
pub use result::{Binding, Removal, Roots, SearchResult};
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use tree::{Describer, Description};
use vramscope_protocol::holder::{Holder, HolderKind, Loss, Part};

/// The id of garbage that the collector cannot free, since its cycle runs through an autograd graph.
pub const AUTOGRAD_CYCLES: &str = "autograd-cycles";

/// Only the largest holders get paths and shapes. The rest are listed by name.
const MAX_DESCRIBED: usize = 300;
/// The members that a joint entry's path names.
const MAX_MEMBERS_NAMED: usize = 3;

#[derive(Default)]
pub struct Root {
    pub id: String,
    pub kind: HolderKind,
    pub name: String,
    pub binding: Binding,
    pub entries: Vec<(Hop, Node)>,
    /// It counts only for what no other root reaches. So it is with a bare tensor that native code refers to, since
    /// that code usually belongs to an object which a visible root holds.
    pub weak: bool,
}

impl Root {
    /// What dropping it takes, if it can be dropped.
    fn loss(&self, size_bytes: u64) -> Option<Loss> {
        let what = match &self.binding.removal {
            _ if !self.kind.droppable() => return None,
            Removal::Unsafe => return None,
            Removal::InPlace(what) => what.clone(),
            Removal::Whole if self.kind == HolderKind::Traceback => "%debug on the last error".into(),
            Removal::Whole => self.name.clone(),
        };
        Some(Loss { id: self.id.clone(), what, size_bytes: Some(size_bytes) })
    }
}

/// An object that has memory on the device.
#[derive(Clone, Debug, Default)]
pub struct Array {
    pub node: Node,
    pub library: String,
    /// Of the whole storage.
    pub address: u64,
    pub size_bytes: u64,
    /// What its shape and type amount to.
    pub own_bytes: u64,
    pub shape: Vec<u64>,
    pub dtype: String,
    pub movable: bool,
}

#[derive(Default)]
pub struct Heap {
    pub node_count: usize,
    pub edges: Vec<(Node, Node)>,
    pub roots: Vec<Root>,
    pub arrays: Vec<Array>,
    /// The nodes of autograd graphs.
    pub in_graph: FxHashSet<Node>,
}

/// Looks at the objects, which only the probe can.
pub trait Namer {
    /// How `parent` refers to each of `children`.
    fn hops(&self, parent: Node, children: &[Node]) -> Vec<Hop>;
    /// Equal for objects of one type.
    fn kind(&self, node: Node) -> usize;
    fn out_of_time(&self) -> bool;
}

/// Attributes every allocation to a holder. `in_use_bytes` is the allocators' own total, which may be more than `live`
/// lists. The holders add up to it.
pub fn attribute(mut heap: Heap, live: &[LiveBlock], in_use_bytes: u64, namer: &dyn Namer) -> SearchResult {
    let first_fixed = heap.roots.len();
    let every_array = heap.arrays.iter().map(|array| (Hop::Hidden, array.node)).collect();
    for (kind, id, name, entries) in [
        (HolderKind::NoObject, "no-object", "no Python object", Vec::new()),
        (HolderKind::Garbage, "garbage", "uncollected garbage", every_array),
        (HolderKind::Workspace, "workspaces", "cuBLAS workspaces", Vec::new()),
        (HolderKind::Orphan, "orphans", "orphaned PyCUDA buffers", Vec::new()),
    ] {
        heap.roots.push(Root { id: id.into(), kind, name: name.into(), entries, weak: true, ..Root::default() });
    }
    let (mut allocations, allocation_of) = allocations::merge(&heap.arrays, live);
    let linked = Linked::new(&heap, allocations.len(), &allocation_of);
    let reachers = linked.reachers();

    let mut sets: Vec<Vec<usize>> = Vec::new();
    let mut set_numbers = FxHashMap::default();
    let mut intern = |roots: &[usize]| {
        *set_numbers.entry(roots.to_vec()).or_insert_with(|| {
            sets.push(roots.to_vec());
            sets.len() - 1
        })
    };
    let set_of_region: FxHashMap<_, _> = reachers.iter().map(|(region, roots)| (*region, intern(roots))).collect();
    let set_of = |node: Node| set_of_region[&linked.region[node as usize]];
    for (array, at) in heap.arrays.iter().zip(&allocation_of) {
        allocations[*at].set = set_of(linked.first_allocation + *at as Node);
        allocations[*at].array_sets.push(set_of(array.node));
    }
    for allocation in allocations.iter_mut().filter(|allocation| allocation.array_sets.is_empty()) {
        let at = heap.roots[first_fixed..].iter().position(|root| root.kind == allocation.otherwise).unwrap_or(0);
        allocation.set = intern(&[first_fixed + at]);
        allocation.movable = false;
    }

    let bindings = heap.roots.iter().map(|root| root.binding.clone()).collect();
    let mut search = SearchResult { bindings, allocations, sets, ..SearchResult::default() };
    let mut entry_sets = tally(&mut search, &heap.roots);
    let unlisted = in_use_bytes.saturating_sub(search.in_use_bytes());
    search.holders[first_fixed].retained_bytes += unlisted;
    search.holders[first_fixed].reachable_bytes += unlisted;

    entry_sets.sort_by_key(|(at, _)| std::cmp::Reverse(search.holders[*at].reachable_bytes));
    let mut describer = Describer::new(&linked, namer);
    for (at, set) in entry_sets.into_iter().take(MAX_DESCRIBED) {
        if namer.out_of_time() {
            search.incomplete = Some("It ran out of time, so the smaller holders have names but no paths.".into());
            break;
        }
        describe(&mut search, &mut describer, at, set);
    }
    search
}

/// Makes the holders and adds up their bytes. Returns each holder's index with the set that it retains, if any.
fn tally(search: &mut SearchResult, roots: &[Root]) -> Vec<(usize, Option<usize>)> {
    let SearchResult { holders, allocations, sets, .. } = search;
    let holder = |id: &str, kind: HolderKind, name: &str| Holder {
        id: id.into(),
        kind,
        name: name.into(),
        path: name.into(),
        ..Holder::default()
    };
    holders.extend(roots.iter().map(|root| holder(&root.id, root.kind, &root.name)));
    let mut entry_sets: Vec<_> = (0..roots.len()).map(|at| (at, None)).collect();
    let mut by_set: Vec<Vec<&Allocation>> = vec![Vec::new(); sets.len()];
    for allocation in allocations.iter() {
        by_set[allocation.set].push(allocation);
    }

    for (set, held) in by_set.iter().enumerate().filter(|(_, held)| !held.is_empty()) {
        let members = &sets[set];
        let mut counted = members.clone();
        if members.len() > 1 {
            let mut ids: Vec<_> = members.iter().map(|root| roots[*root].id.clone()).collect();
            ids.sort();
            let name = together(members.iter().map(|root| roots[*root].name.clone()), members.len());
            let id = format!("joint:{:08x}", FxBuildHasher.hash_one(&ids) as u32);
            counted.push(holders.len());
            entry_sets.push((holders.len(), None));
            holders.push(Holder { shared_by: ids, ..holder(&id, HolderKind::Joint, &name) });
        }
        let bytes: u64 = held.iter().map(|allocation| allocation.size_bytes).sum();
        let movable = held.iter().any(|allocation| allocation.movable);
        for at in &counted {
            holders[*at].reachable_bytes += bytes;
            holders[*at].offloadable |= movable && holders[*at].kind != HolderKind::Garbage;
        }
        let entry = counted[counted.len() - 1];
        holders[entry].retained_bytes = bytes;
        holders[entry].blocks = held.iter().map(|allocation| allocation.address).collect();
        entry_sets[entry].1 = Some(set);
    }
    for (at, set) in &entry_sets {
        let members = set.map_or(std::slice::from_ref(at), |set| &sets[set]);
        let losses = members.iter().map(|root| roots[*root].loss(holders[*root].reachable_bytes));
        let mut losses: Vec<_> = losses.collect::<Option<_>>().unwrap_or_default();
        losses.sort_by_key(|loss| std::cmp::Reverse(loss.size_bytes));
        holders[*at].droppable = !losses.is_empty();
        holders[*at].drop_losses = losses;
    }
    entry_sets.retain(|(at, _)| holders[*at].reachable_bytes > 0 || holders[*at].kind == HolderKind::NoObject);
    entry_sets
}

/// `a + b + c + 2 more`.
fn together(names: impl Iterator<Item = String>, count: usize) -> String {
    let more = (count > MAX_MEMBERS_NAMED).then(|| format!("{} more", count - MAX_MEMBERS_NAMED));
    names.take(MAX_MEMBERS_NAMED).chain(more).collect::<Vec<_>>().join(" + ")
}

/// Gives a holder its path, parts and advice: for what it retains or, if that is nothing, for what it shares.
fn describe(search: &mut SearchResult, describer: &mut Describer, at: usize, set: Option<usize>) {
    let SearchResult { holders, bindings, allocations, sets, .. } = search;
    let weight = |n: usize| if set.is_none_or(|set| allocations[n].set == set) { allocations[n].size_bytes } else { 0 };
    let members = set.filter(|_| holders[at].kind == HolderKind::Joint).map(|set| &sets[set]);
    let joint_cure = members
        .and_then(|roots| advice::joint_prevention(roots.iter().map(|root| (&holders[*root], &bindings[*root]))));
    let holder = &mut holders[at];
    let found = match set {
        Some(set) if holder.kind == HolderKind::Joint => {
            let members = sets[set].iter().take(MAX_MEMBERS_NAMED);
            let mut each: Vec<_> = members.map(|root| describer.describe(*root, false, weight)).collect();
            let path = together(each.iter().map(|one| one.path.clone()), sets[set].len());
            let size_bytes = holder.retained_bytes;
            let part = |one: &mut Description| Part {
                path: one.path.clone(),
                size_bytes,
                count: 1,
                parts: std::mem::take(&mut one.parts),
            };
            let parts = each.iter_mut().map(part).collect();
            Description { path, parts, ..each.swap_remove(0) }
        }
        _ => describer.describe(at, set.is_some(), weight),
    };
    let bytes = if set.is_some() { holder.retained_bytes } else { holder.reachable_bytes };
    (holder.why, holder.prevention) = advice::advise(holder, bindings.get(at), bytes, &found);
    holder.prevention = holder.prevention.take().or(joint_cure);
    holder.path = found.path;
    holder.parts = found.parts;
    holder.tensor_count = found.tensor_count;
    holder.shapes = found.shapes;
}
