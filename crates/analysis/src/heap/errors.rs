//! Works out who would still reach each allocation if stored errors lost the variables of their finished frames.
//!
//! The lists of holders name whatever keeps such an error, since that is what its user knows. So this is a second look at
//! the same heap, which only a plan uses.

use rustc_hash::FxHashMap;
use vramscope_protocol::holder_id::HolderId;

use super::{graph::Node, input::Heap, linked::Linked, parts::without_edges, path::Hop};

pub fn root_of(heap: &Heap) -> Option<usize> {
    heap.roots.iter().position(|root| root.id == HolderId::StoredErrors)
}

/// By the index of each allocation that has an array. One that only those variables reach has their root alone.
pub fn reachers_without_errors(
    heap: &mut Heap,
    allocation_count: usize,
    allocation_of: &[usize],
) -> FxHashMap<usize, Vec<usize>> {
    let Some(root) = root_of(heap).filter(|_| !heap.error_variables.is_empty()) else { return FxHashMap::default() };
    let rest = without_edges(&heap.edges, &heap.error_variables).collect();
    let whole = std::mem::replace(&mut heap.edges, rest);
    heap.roots[root].entries = heap.error_variables.iter().map(|(_, value)| (Hop::Hidden, *value)).collect();
    let linked = Linked::new(heap, allocation_count, allocation_of, FxHashMap::default());
    let by_region = linked.reachers();
    let of = |at: &usize| (*at, by_region[&linked.region[(linked.first_allocation + *at as Node) as usize]].clone());
    let reachers = allocation_of.iter().map(of).collect();
    heap.roots[root].entries.clear();
    heap.edges = whole;
    reachers
}
