//! The heap as one graph with its roots and its allocations, cut into the regions that each root dominates.

use rustc_hash::{FxHashMap, FxHashSet};
use vramscope_protocol::holder::HolderKind;

use super::{
    Array, Heap, Root, Roots,
    dominators::dominators,
    graph::{Graph, NONE, Node},
};

/// The heap's objects, then a node for each root, then one for each allocation, then one above all roots.
pub struct Linked<'a> {
    pub graph: Graph,
    pub heap: &'a Heap,
    /// The tensors that are a module's parameters or buffers.
    pub weights: FxHashSet<Node>,
    pub roots: &'a [Root],
    pub first_allocation: Node,
    /// For the node of each array: its index, and its allocation's.
    arrays: FxHashMap<Node, (usize, usize)>,
    /// How many like siblings an object stands for, where that is more than itself.
    counts: FxHashMap<Node, usize>,
    /// For each node, its highest dominator below the top.
    pub region: Vec<Node>,
}

impl<'a> Linked<'a> {
    pub fn new(
        heap: &'a Heap,
        allocation_count: usize,
        allocation_of: &[usize],
        counts: FxHashMap<Node, usize>,
    ) -> Self {
        let first_allocation = (heap.node_count + heap.roots.len()) as Node;
        let top = first_allocation + allocation_count as Node;
        let roots = || heap.roots.iter().zip(heap.node_count as Node..);
        let stored =
            heap.arrays.iter().zip(allocation_of).map(|(array, at)| (array.node, first_allocation + *at as Node));
        let entries = roots().flat_map(|(root, node)| root.entries.iter().map(move |(_, to)| (node, *to)));
        let whole = Graph::new(top as usize + 1, stored.chain(heap.edges.iter().copied()).chain(entries));

        // Resources, then weak roots, and last garbage keep only the edges to what nobody before them reached.
        let rank = |root: &Root| match root.kind() {
            HolderKind::Resource => 2,
            HolderKind::Garbage if root.weak => 4,
            HolderKind::Garbage => 3,
            _ => 1 + 2 * u8::from(root.weak),
        };
        let mut tier = vec![0; whole.node_count()];
        for level in 1..=4 {
            whole.flood(roots().filter(|(root, _)| rank(root) == level).map(|(_, node)| node), |node| {
                let fresh = tier[node as usize] == 0;
                tier[node as usize] = if fresh { level } else { tier[node as usize] };
                fresh
            });
        }
        let level = whole.edges().filter(|(from, to)| tier[*from as usize] == tier[*to as usize]);
        let graph = Graph::new(top as usize + 1, level.chain(roots().map(|(_, node)| (top, node))));

        let mut region = vec![NONE; graph.node_count()];
        for (node, idom) in dominators(&graph, top) {
            region[node as usize] = if idom == top { node } else { region[idom as usize] };
        }
        let arrays = heap.arrays.iter().enumerate().map(|(at, array)| (array.node, (at, allocation_of[at]))).collect();
        let weights = heap.weights.iter().map(|(_, tensor)| *tensor).collect();
        Self { graph, heap, weights, roots: &heap.roots, first_allocation, arrays, counts, region }
    }

    pub fn root_node(&self, root: usize) -> Node {
        (self.heap.node_count + root) as Node
    }

    pub fn allocation(&self, node: Node) -> Option<usize> {
        node.checked_sub(self.first_allocation).map(|at| at as usize)
    }

    pub fn array(&self, node: Node) -> Option<(&'a Array, usize)> {
        self.arrays.get(&node).map(|(at, allocation)| (&self.heap.arrays[*at], *allocation))
    }

    pub fn count(&self, node: Node) -> usize {
        self.counts.get(&node).copied().unwrap_or(1)
    }

    pub fn in_graph(&self, node: Node) -> bool {
        self.heap.in_graph.contains(&node)
    }

    /// The roots that reach a weight or its gradient other than through an autograd graph, as a kept loss does.
    pub fn roots_with_weights(&self) -> Roots {
        let Heap { weights, gradients, .. } = self.heap;
        if weights.is_empty() && gradients.is_empty() {
            return Roots::default();
        }
        let backwards = Graph::new(self.graph.node_count(), self.graph.edges().map(|(from, to)| (to, from)));
        let mut leads_there = vec![false; self.graph.node_count()];
        backwards.flood(weights.iter().chain(gradients).map(|(_, tensor)| *tensor), |node| {
            !self.in_graph(node) && !std::mem::replace(&mut leads_there[node as usize], true)
        });
        (0..self.roots.len()).filter(|root| leads_there[self.root_node(*root) as usize]).collect()
    }

    /// The roots that reach each region which has an array or an allocation in it.
    pub fn reachers(&self) -> FxHashMap<Node, Vec<usize>> {
        let region = |node: Node| self.region[node as usize];
        let between = self.graph.edges().map(|(from, to)| (region(from), region(to)));
        let regions = Graph::new(self.region.len(), between.filter(|(from, to)| from != to && *from != NONE));
        let wanted = self.arrays.iter().flat_map(|(node, (_, at))| [*node, self.first_allocation + *at as Node]);
        let mut reachers: FxHashMap<_, _> = wanted.map(|node| (region(node), Vec::new())).collect();
        let mut seen = vec![usize::MAX; self.region.len()];
        for root in 0..self.roots.len() {
            regions.flood([self.root_node(root)], |head| {
                let fresh = std::mem::replace(&mut seen[head as usize], root) != root;
                if let Some(roots) = reachers.get_mut(&head).filter(|_| fresh) {
                    roots.push(root);
                }
                fresh
            });
        }
        // Native roots that lead to each other are one holder to the user.
        for roots in reachers.values_mut() {
            let mut native = false;
            roots
                .retain(|root| self.roots[*root].kind() != HolderKind::Native || !std::mem::replace(&mut native, true));
        }
        reachers
    }
}
