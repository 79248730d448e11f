//! Finds cycles that run through an autograd graph. The collector cannot see their links, so it never frees them.

use petgraph::{algo::kosaraju_scc, graph::DiGraph};
use rustc_hash::FxHashMap;
use vramscope_analysis::heap::graph::Node;

use super::{found::Link, kinds::Role, raw, walk::Walk};

/// The `unreached` tensors that are on a cycle with their own graph, each with whether `detach_()` can break it, since
/// nothing but that cycle has the tensor.
pub fn tensors(walk: &Walk, edges: &[(Node, Node)], unreached: &[bool]) -> Vec<(Node, bool)> {
    let is_inside = |(from, to): &(Node, Node)| unreached[*from as usize] && unreached[*to as usize];
    let to_graphs = walk.hidden.iter().filter(|(edge, link)| **link == Link::Graph && is_inside(edge));
    let mut to_graphs: Vec<_> =
        to_graphs.map(|(edge, _)| *edge).filter(|edge| walk.role(edge.0) == Role::Tensor).collect();
    let Some(torch) = walk.torch.as_ref().filter(|_| !to_graphs.is_empty()) else { return Vec::new() };
    to_graphs.sort_unstable();

    let components = kosaraju_scc(&DiGraph::<(), ()>::from_edges(edges.iter().copied().filter(is_inside)));
    let cyclic = components.iter().enumerate().filter(|(_, members)| members.len() > 1);
    let component: FxHashMap<Node, usize> =
        cyclic.flat_map(|(at, members)| members.iter().map(move |member| (member.index() as Node, at))).collect();
    let on_cycle =
        |(tensor, graph): &(Node, Node)| component.get(tensor).is_some_and(|at| component.get(graph) == Some(at));
    let judged = |(node, _): (Node, Node)| {
        let tensor = &walk.objects[node as usize];
        let links = walk.hidden_references.get(&node).copied().unwrap_or(0) as usize;
        let explained = 1 + walk.seen_references[node as usize] as usize + links;
        (node, raw::reference_count(tensor) <= explained && torch.users(tensor).is_some_and(|users| users <= links + 1))
    };
    to_graphs.into_iter().filter(on_cycle).map(judged).collect()
}
