//! Lets one entry of a container stand for its many like siblings, so that a million cost little more than ten.
//!
//! An entry is an array, or a small record of them. It is folded only if nothing else refers to any part of it, and each
//! array has an allocation to itself or is a plain view of another's. Whatever frees one such entry then frees the others
//! too, unless it names that one.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::{
    allocations::{Array, LiveBlock},
    graph::{Graph, NONE, Node},
    input::{Heap, Namer},
};

/// A container with fewer entries keeps them all apart.
const MIN_SIBLINGS: usize = 4096;
/// So many stay apart at each end, so that the first and the last have rows and names of their own.
const KEPT_AT_ENDS: usize = 64;
const MAX_ENTRY_OBJECTS: usize = 32;

/// The objects that one stands for, beside itself.
#[derive(Default)]
pub struct Folded {
    pub count: usize,
    /// Only arrays have any, and views have none of their own.
    pub addresses: Vec<u64>,
}

/// Takes the like siblings out of the heap, and returns them by the node that stands for them.
pub fn fold(heap: &mut Heap, live: &[LiveBlock], namer: &dyn Namer) -> FxHashMap<Node, Folded> {
    let mut folded: FxHashMap<Node, Folded> = FxHashMap::default();
    if heap.arrays.len() < MIN_SIBLINGS {
        return folded;
    }
    let mut is_gone = vec![false; heap.node_count];
    let reader = EntryReader::new(heap, live, namer);
    let mut entry = Entry::default();
    for container in 0..reader.graph.node_count() as Node {
        let entries = reader.graph.successors(container);
        if entries.len() < MIN_SIBLINGS {
            continue;
        }
        let mut firsts: FxHashMap<Vec<u64>, Vec<Node>> = FxHashMap::default();
        for node in &entries[KEPT_AT_ENDS..entries.len() - KEPT_AT_ENDS] {
            if reader.read(*node, &mut entry).is_none() {
                continue;
            }
            let Some(first) = firsts.get(&entry.likeness) else {
                firsts.insert(entry.likeness.clone(), entry.objects.iter().map(|(node, _)| *node).collect());
                continue;
            };
            for (kept, (node, address)) in first.iter().zip(&entry.objects) {
                let group = folded.entry(*kept).or_default();
                group.count += 1;
                group.addresses.extend(*address);
                is_gone[*node as usize] = true;
            }
        }
    }
    heap.arrays.retain(|array| !is_gone[array.node as usize]);
    heap.edges.retain(|(from, to)| !is_gone[*from as usize] && !is_gone[*to as usize]);
    heap.error_variables.retain(|(from, to)| !is_gone[*from as usize] && !is_gone[*to as usize]);
    heap.arrays.shrink_to_fit();
    heap.edges.shrink_to_fit();
    for root in &mut heap.roots {
        root.entries.retain(|(_, node)| !is_gone[*node as usize]);
    }
    folded
}

#[derive(Default)]
struct Entry {
    /// Each with the address of the allocation that it has to itself, if any.
    objects: Vec<(Node, Option<u64>)>,
    /// Equal for entries that differ only in those addresses.
    likeness: Vec<u64>,
}

struct EntryReader<'a> {
    heap: &'a Heap,
    namer: &'a dyn Namer,
    /// A root counts as a node past the objects.
    graph: Graph,
    /// It stops counting at two.
    referrers: Vec<u8>,
    /// For each node, its place among the arrays.
    arrays: Vec<Node>,
    shared: Vec<(u64, u64)>,
}

fn range(array: &Array) -> (u64, u64) {
    (array.address, array.address + array.form.size_bytes)
}

impl<'a> EntryReader<'a> {
    fn new(heap: &'a Heap, live: &[LiveBlock], namer: &'a dyn Namer) -> Self {
        let shared = shared_ranges(heap.arrays.iter().map(range), live);
        let roots = heap.roots.iter().zip(heap.node_count as Node..);
        let entries = roots.flat_map(|(root, node)| root.entries.iter().map(move |(_, to)| (node, *to)));
        let edges = heap.edges.iter().copied().chain(entries);
        let mut referrers = vec![0_u8; heap.node_count];
        // What has a meaning of its own in a holder's tree counts as shared.
        let of_models = heap.weights.iter().chain(&heap.gradients).map(|(_, tensor)| tensor).chain(&heap.models);
        let of_errors = heap.error_variables.iter().map(|(frame, _)| frame);
        let special = of_models.chain(of_errors).chain(&heap.in_graph).chain(&heap.indirect);
        for node in edges.clone().map(|(_, to)| to).chain(special.copied()) {
            referrers[node as usize] = (referrers[node as usize] + 1).min(2);
        }
        let mut arrays = vec![NONE; heap.node_count];
        for (array, at) in heap.arrays.iter().zip(0..) {
            arrays[array.node as usize] = at;
        }
        Self { heap, namer, graph: Graph::new(heap.node_count + heap.roots.len(), edges), referrers, arrays, shared }
    }

    fn array(&self, node: Node) -> Option<&Array> {
        self.heap.arrays.get(self.arrays[node as usize] as usize)
    }

    /// Fills `entry` in. `None` if it cannot be folded.
    fn read(&self, node: Node, entry: &mut Entry) -> Option<()> {
        entry.objects.clear();
        entry.likeness.clear();
        self.add(node, entry)
    }

    fn add(&self, node: Node, entry: &mut Entry) -> Option<()> {
        let children = self.graph.successors(node);
        if self.referrers[node as usize] != 1 || entry.objects.len() + children.len() >= MAX_ENTRY_OBJECTS {
            return None;
        }
        entry.likeness.extend([self.namer.kind(node) as u64, children.len() as u64]);
        let Some(array) = self.array(node) else {
            entry.objects.push((node, None));
            entry.likeness.push(self.namer.pattern(node, children)?);
            return children.iter().try_for_each(|child| self.add(*child, entry));
        };
        entry.likeness.extend([Arc::as_ptr(&array.form) as u64, array.movable.into(), array.exposure as u64]);
        match children {
            [] => {
                let next_shared = self.shared.get(self.shared.partition_point(|(_, end)| *end <= array.address));
                entry.objects.push((node, Some(array.address)));
                next_shared.is_none_or(|(start, _)| array.address < *start).then_some(())
            }
            [base] => {
                entry.objects.push((node, None));
                entry.likeness.push((*base).into());
                (range(self.array(*base)?) == range(array)).then_some(())
            }
            _ => None,
        }
    }
}

/// In order, the stretches of memory that have several arrays on them, or that an allocator lists. A prediction needs
/// each of those blocks by itself.
fn shared_ranges(arrays: impl Iterator<Item = (u64, u64)> + Clone, live: &[LiveBlock]) -> Vec<(u64, u64)> {
    let all = || arrays.clone().chain(live.iter().map(|block| (block.address, block.address + block.size_bytes)));
    let (mut starts, mut ends): (Vec<u64>, Vec<u64>) = all().unzip();
    starts.sort_unstable();
    ends.sort_unstable();
    let (mut shared, mut first) = (Vec::new(), 0);
    for (at, end) in ends.iter().enumerate() {
        // As many have ended here as have started.
        if starts.get(at + 1).is_none_or(|next| next >= end) {
            shared.extend((at > first).then_some((starts[first], *end)));
            first = at + 1;
        }
    }
    shared
}
