//! Random heaps, and the slow and obvious answers about them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use vramscope_analysis::heap::{self, Array, Binding, Heap, Namer, Root, SearchResult, graph::Node, path::Hop};
use vramscope_protocol::{MIB, holder::HolderKind, holder_id::HolderId};

pub struct RandomHeap {
    pub node_count: u32,
    pub edges: Vec<(Node, Node)>,
    /// Each root's kind and object. Its name is `r` and its place.
    pub roots: Vec<(HolderKind, Node)>,
    /// Each array's object and allocation. Several may share one.
    pub arrays: Vec<(Node, u64)>,
}

pub fn address_of(allocation: u64) -> u64 {
    (64 + 16 * allocation) * MIB
}

pub fn size_of(allocation: u64) -> u64 {
    (1 + allocation) * MIB
}

pub fn id_of(kind: HolderKind, place: usize) -> HolderId {
    let key = format!("r{place}");
    match kind {
        HolderKind::Output => HolderId::Output(key),
        HolderKind::SignalHandler => HolderId::Signal(key),
        _ => HolderId::Variable(key),
    }
}

/// Names the reference to object 7 `.n7`.
pub struct Numbered;

impl Namer for Numbered {
    fn hops(&self, _: Node, children: &[Node]) -> Vec<Hop> {
        children.iter().map(|child| Hop::Attribute(format!("n{child}"))).collect()
    }

    fn kind(&self, node: Node) -> usize {
        node as usize
    }

    fn out_of_time(&self) -> bool {
        false
    }
}

impl RandomHeap {
    pub fn new(random: &mut fastrand::Rng) -> Self {
        let node_count = random.u32(2..=9);
        let edges = (0..random.u32(0..14)).map(|_| (random.u32(..node_count), random.u32(..node_count))).collect();
        let kinds = [HolderKind::Variable, HolderKind::Variable, HolderKind::Output, HolderKind::SignalHandler];
        let roots = (0..random.u32(1..5)).map(|_| (kinds[random.usize(..4)], random.u32(..node_count))).collect();
        let arrays = (0..node_count).map(|node| (node, random.u64(..16))).filter(|array| array.1 < 8).collect();
        Self { node_count, edges, roots, arrays }
    }

    pub fn search(&self) -> SearchResult {
        heap::attribute(self.heap(), &[], 0, &Numbered)
    }

    pub fn heap(&self) -> Heap {
        let root = |(at, &(kind, node)): (usize, &(HolderKind, Node))| Root {
            id: id_of(kind, at),
            name: format!("r{at}"),
            binding: Binding { resettable: kind == HolderKind::Variable, is_users: true, ..Binding::default() },
            entries: vec![(Hop::Hidden, node)],
            ..Root::default()
        };
        let array = |&(node, allocation): &(Node, u64)| Array {
            node,
            address: address_of(allocation),
            form: heap::Form {
                library: "pytorch".into(),
                size_bytes: size_of(allocation),
                own_bytes: size_of(allocation),
                ..Default::default()
            }
            .into(),
            movable: true,
            ..Array::default()
        };
        Heap {
            node_count: self.node_count as usize,
            edges: self.edges.clone(),
            roots: self.roots.iter().enumerate().map(root).collect(),
            arrays: self.arrays.iter().map(array).collect(),
            ..Heap::default()
        }
    }

    /// How many references lead to each object that these roots reach.
    pub fn distances(&self, is_kept: impl Fn(usize) -> bool) -> BTreeMap<Node, usize> {
        let starts = self.roots.iter().enumerate().filter(|(at, _)| is_kept(*at));
        let mut queue: VecDeque<_> = starts.map(|(_, root)| (root.1, 0)).collect();
        let mut distances = BTreeMap::new();
        while let Some((node, distance)) = queue.pop_front() {
            if *distances.entry(node).or_insert(distance) == distance {
                queue.extend(self.edges.iter().filter(|edge| edge.0 == node).map(|edge| (edge.1, distance + 1)));
            }
        }
        distances
    }

    /// The allocations that these roots keep alive.
    pub fn reached(&self, is_kept: impl Fn(usize) -> bool) -> BTreeSet<u64> {
        let objects = self.distances(is_kept);
        self.arrays.iter().filter(|array| objects.contains_key(&array.0)).map(|array| array.1).collect()
    }
}
