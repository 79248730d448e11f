//! From a graph of objects to holders: who retains each allocation, and by which path.
//!
//! The graph comes from the probe. An allocation is retained by the root that dominates it. One that no root dominates
//! goes to a joint entry of all the roots that reach it.

mod advice;
mod allocations;
mod describe;
mod dominators;
mod errors;
mod fold;
pub mod graph;
pub mod growth;
mod input;
mod joint;
mod linked;
pub mod parts;
pub mod path;
pub mod resources;
mod result;
mod rows;
mod tree;

use std::hash::BuildHasher;

pub use advice::is_hook_table;
use allocations::Purpose;
pub use allocations::{Allocation, Array, Exposure, Form, LiveBlock};
use graph::Node;
pub use input::{Edit, Heap, Namer, NoObjects, Reference, ReleasedBy, Resource, Root};
use linked::Linked;
use path::Hop;
pub use result::{Aftermath, Binding, Removal, Roots, SearchResult, missing, not_found, still_looked_up};
use rustc_hash::{FxBuildHasher, FxHashMap};
use vramscope_protocol::{
    holder::{Holder, HolderKind},
    holder_id::HolderId,
    text::clip,
};

/// Attributes every allocation to a holder. `in_use_bytes` is the allocators' own total, which may be more than `live`
/// lists. The holders add up to it.
pub fn attribute(mut heap: Heap, live: &[LiveBlock], in_use_bytes: u64, namer: &dyn Namer) -> SearchResult {
    resources::add_roots(&mut heap.roots, &heap.resources);
    let first_fixed = heap.roots.len();
    let folded = fold::fold(&mut heap, live, namer);
    let every_array = heap.arrays.iter().map(|array| (Hop::Hidden, array.node)).collect();
    for (id, name, entries) in [
        (HolderId::NoObject, "no Python object", Vec::new()),
        (HolderId::Garbage, "uncollected garbage", every_array),
        (HolderId::Workspaces, "cuBLAS workspaces", Vec::new()),
        (HolderId::Orphans, "orphaned PyCUDA buffers", Vec::new()),
        (HolderId::Shared, "sent to another process", Vec::new()),
    ] {
        heap.roots.push(Root { id, name: name.into(), entries, weak: true, ..Root::default() });
    }
    let (mut allocations, allocation_of) = allocations::merge(&heap.arrays, live);
    let without_errors = errors::reachers_without_errors(&mut heap, allocations.len(), &allocation_of);
    let counts = folded.iter().map(|(node, group)| (*node, 1 + group.count)).collect();
    let linked = Linked::new(&heap, allocations.len(), &allocation_of, counts);
    for (node, group) in folded.into_iter().filter(|(_, group)| !group.addresses.is_empty()) {
        if let Some((_, at)) = linked.array(node) {
            allocations[at].size_bytes *= 1 + group.addresses.len() as u64;
            allocations[at].others = group.addresses;
        }
    }
    for (edges, purpose) in [(&heap.gradients, Purpose::Gradient), (&heap.weights, Purpose::Weight)] {
        // A quantized tensor has no memory of its own, and keeps its parts as attributes.
        let inside = |node: &Node| linked.graph.successors(*node);
        let wrappers = edges.iter().map(|(_, tensor)| tensor).filter(|tensor| linked.array(**tensor).is_none());
        let parts = wrappers.flat_map(inside).flat_map(|node| inside(node).iter().chain([node]));
        for (_, at) in edges.iter().map(|(_, tensor)| tensor).chain(parts).filter_map(|tensor| linked.array(*tensor)) {
            allocations[at].purpose = purpose;
        }
    }
    for (_, at) in heap.optimizer_state.iter().filter_map(|tensor| linked.array(*tensor)) {
        allocations[at].is_optimizer_state = true;
    }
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
        // A tensor that the search missed may have a workspace's size.
        let is_sure = !heap.is_partial || allocation.otherwise != HolderKind::Workspace;
        let at = heap.roots[first_fixed..]
            .iter()
            .position(|root| is_sure && root.kind() == allocation.otherwise)
            .unwrap_or(0);
        allocation.set = intern(&[first_fixed + at]);
        allocation.movable = false;
    }

    for (at, allocation) in allocations.iter_mut().enumerate() {
        allocation.set_without_errors = without_errors.get(&at).map_or(allocation.set, |roots| intern(roots));
    }
    // Native code that has only an object further up, as an event loop has a server's application, knows no address.
    let natives = heap.roots.iter().enumerate().filter(|(_, root)| root.kind() == HolderKind::Native);
    for (root, node) in natives.flat_map(|(at, root)| root.entries.iter().map(move |(_, node)| (at, *node))) {
        if let Some((_, at)) = linked.array(node).filter(|_| sets[set_of(node)].contains(&root)) {
            allocations[at].exposure = allocations[at].exposure.max(Exposure::Native);
        }
    }

    let bindings = heap.roots.iter().map(|root| root.binding.clone()).collect();
    let stored_errors = errors::root_of(&heap).filter(|_| !without_errors.is_empty());
    let mut search = SearchResult { bindings, allocations, sets, stored_errors, ..SearchResult::default() };
    search.with_weights = linked.roots_with_weights();
    let entry_sets = tally(&mut search, &heap.roots);
    resources::add_bytes(&mut search, &heap.resources, live);
    let unlisted = in_use_bytes.saturating_sub(search.in_use_bytes());
    search.holders[first_fixed].retained_bytes += unlisted;
    search.holders[first_fixed].reachable_bytes += unlisted;

    describe::describe_all(&mut search, &linked, namer, entry_sets);
    resources::describe(&mut search, &heap.resources);
    search
}

/// Makes the holders and adds up their bytes. Returns each holder's index with the set that it retains, if any.
fn tally(search: &mut SearchResult, roots: &[Root]) -> Vec<(usize, Option<usize>)> {
    let SearchResult { holders, allocations, sets, retainers, .. } = search;
    let holder = |id: &HolderId, name: &str| Holder {
        id: id.clone(),
        kind: HolderKind::of(id),
        name: name.into(),
        path: clip(name, path::MAX_PATH - 1),
        ..Holder::default()
    };
    holders
        .extend(roots.iter().map(|root| Holder { in_library: root.is_in_library(), ..holder(&root.id, &root.name) }));
    let mut entry_sets: Vec<_> = (0..roots.len()).map(|at| (at, None)).collect();
    *retainers = vec![None; sets.len()];
    let mut by_set: Vec<Vec<&Allocation>> = vec![Vec::new(); sets.len()];
    for allocation in allocations.iter() {
        by_set[allocation.set].push(allocation);
    }

    for (set, held) in by_set.iter().enumerate().filter(|(_, held)| !held.is_empty()) {
        let members = &sets[set];
        let mut counted = members.clone();
        if members.len() > 1 {
            let mut ids: Vec<_> = members.iter().map(|root| roots[*root].id.clone()).collect();
            ids.sort_by_cached_key(ToString::to_string);
            let texts: Vec<_> = ids.iter().map(ToString::to_string).collect();
            let names: Vec<_> = members.iter().map(|root| &roots[*root].name).collect();
            let name = joint::together(&names, members.len());
            let id = HolderId::Joint(format!("{:08x}", FxBuildHasher.hash_one(&texts) as u32));
            counted.push(holders.len());
            entry_sets.push((holders.len(), None));
            let in_library = members.iter().all(|root| holders[*root].in_library);
            holders.push(Holder { shared_by: ids, in_library, ..holder(&id, &name) });
        }
        let bytes: u64 = held.iter().map(|allocation| allocation.size_bytes).sum();
        let movable = held.iter().any(|allocation| allocation.movable);
        for at in &counted {
            holders[*at].reachable_bytes += bytes;
            holders[*at].offloadable |= movable && holders[*at].kind != HolderKind::Garbage;
        }
        let entry = counted[counted.len() - 1];
        holders[entry].retained_bytes = bytes;
        holders[entry].swapped_bytes = held.iter().map(|allocation| allocation.swapped_bytes).sum();
        let single = held.iter().filter(|allocation| allocation.others.is_empty() && allocation.size_bytes > 0);
        (holders[entry].blocks, holders[entry].block_sizes) = single.map(|one| (one.address, one.size_bytes)).unzip();
        entry_sets[entry].1 = Some(set);
        retainers[set] = Some(entry);
    }
    for (at, set) in &entry_sets {
        let members = set.map_or(std::slice::from_ref(at), |set| &sets[set]);
        let is_offered = |root: &&Root| {
            root.binding.refusal(root.kind()).is_none() && !matches!(root.binding.removal, Removal::LibraryEntry(_))
        };
        let losses =
            members.iter().map(|at| Some(&roots[*at]).filter(is_offered).map(|it| it.binding.loss(&holders[*at])));
        let mut losses: Vec<_> = losses.collect::<Option<_>>().unwrap_or_default();
        losses.sort_by_key(|loss| std::cmp::Reverse(loss.size_bytes));
        holders[*at].droppable = !losses.is_empty();
        holders[*at].drop_losses = losses;
        holders[*at].offloadable &= members.iter().all(|root| roots[*root].binding.offload_refusal.is_none());
    }
    entry_sets.retain(|(at, _)| holders[*at].reachable_bytes > 0 || holders[*at].kind == HolderKind::NoObject);
    entry_sets
}
