//! Makes a part a root of its own, so that an action is planned for it as for any holder.

use rustc_hash::{FxHashMap, FxHashSet};

use super::resolve::Found;
use crate::heap::{
    graph::{Graph, Node},
    input::{Heap, Root},
};

/// An object may refer to another several times, and each of `cut` takes one of those references.
pub fn without_edges<'a>(
    edges: &'a [(Node, Node)],
    cut: &[(Node, Node)],
) -> impl Iterator<Item = (Node, Node)> + use<'a> {
    let mut going: FxHashMap<(Node, Node), usize> = FxHashMap::default();
    for edge in cut {
        *going.entry(*edge).or_default() += 1;
    }
    edges
        .iter()
        .copied()
        .filter(move |edge| going.get_mut(edge).filter(|left| **left > 0).map(|left| *left -= 1).is_none())
}

/// Adds `root`, whose entries are the part's objects, and takes the `cut` references out. Returns the root's index.
///
/// The part's references back to its owners go too, or a cache that knows its model would seem to hold the model.
pub fn separate(heap: &mut Heap, graph: &Graph, found: &Found, cut: &[(Node, Node)], root: Root) -> usize {
    let starts: FxHashSet<Node> = root.entries.iter().map(|(_, node)| *node).collect();
    let owners: FxHashSet<Node> = found.ancestors.iter().copied().chain(cut.iter().map(|(from, _)| *from)).collect();
    let mut inside = FxHashSet::default();
    graph.flood(starts, |node| !owners.contains(&node) && inside.insert(node));
    let leads_back = |edge: &(Node, Node)| inside.contains(&edge.0) && owners.contains(&edge.1);
    heap.edges = without_edges(&heap.edges, cut).filter(|edge| !leads_back(edge)).collect();
    let entries = root.entries.into_iter().filter(|(_, node)| inside.contains(node)).collect();
    heap.roots.push(Root { entries, ..root });
    heap.roots.len() - 1
}
