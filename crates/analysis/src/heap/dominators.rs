//! Lengauer and Tarjan's dominators.
//!
//! petgraph's are quadratic on a long chain whose links share one object, which is an ordinary linked list.

use super::graph::{Graph, NONE, Node};

/// Every node that `root` reaches, with its immediate dominator. A node comes after its dominator.
pub fn dominators(graph: &Graph, root: Node) -> Vec<(Node, Node)> {
    // From here on a node goes by its depth-first number.
    let mut number = vec![NONE; graph.node_count()];
    let (mut node_of, mut parent) = (Vec::new(), Vec::new());
    let mut stack = vec![(root, 0)];
    while let Some((node, from)) = stack.pop() {
        if number[node as usize] == NONE {
            let n = node_of.len() as Node;
            number[node as usize] = n;
            node_of.push(node);
            parent.push(from);
            stack.extend(graph.successors(node).iter().map(|next| (*next, n)));
        }
    }
    let count = node_of.len();
    let backwards = graph.edges().map(|(from, to)| (number[to as usize], number[from as usize]));
    let predecessors = Graph::new(count, backwards.filter(|(_, from)| *from != NONE));

    let identity = || (0..count as Node).collect();
    let mut forest = Forest { semi: identity(), best: identity(), ancestor: vec![NONE; count], path: Vec::new() };
    let mut idom = vec![0; count];
    let (mut bucket, mut next_in_bucket) = (vec![NONE; count], vec![NONE; count]);
    for w in (1..count).rev() {
        for v in predecessors.successors(w as Node) {
            let u = forest.eval(*v);
            forest.semi[w] = forest.semi[w].min(forest.semi[u]);
        }
        next_in_bucket[w] = std::mem::replace(&mut bucket[forest.semi[w] as usize], w as Node);
        forest.ancestor[w] = parent[w];
        let mut v = std::mem::replace(&mut bucket[parent[w] as usize], NONE);
        while v != NONE {
            let u = forest.eval(v);
            idom[v as usize] = if forest.semi[u] < forest.semi[v as usize] { u as Node } else { parent[w] };
            v = next_in_bucket[v as usize];
        }
    }
    for w in 1..count {
        if idom[w] != forest.semi[w] {
            idom[w] = idom[idom[w] as usize];
        }
    }
    (1..count).map(|w| (node_of[w], node_of[idom[w] as usize])).collect()
}

struct Forest {
    semi: Vec<Node>,
    best: Vec<Node>,
    ancestor: Vec<Node>,
    path: Vec<usize>,
}

impl Forest {
    /// The node with the lowest semidominator between `v` and its tree's root. The path is compressed on the way.
    fn eval(&mut self, v: Node) -> usize {
        let mut at = v as usize;
        while self.ancestor[at] != NONE && self.ancestor[self.ancestor[at] as usize] != NONE {
            self.path.push(at);
            at = self.ancestor[at] as usize;
        }
        while let Some(node) = self.path.pop() {
            let up = self.ancestor[node] as usize;
            if self.semi[self.best[up] as usize] < self.semi[self.best[node] as usize] {
                self.best[node] = self.best[up];
            }
            self.ancestor[node] = self.ancestor[up];
        }
        self.best[v as usize] as usize
    }
}

#[cfg(test)]
mod tests {
    use petgraph::{algo::dominators::simple_fast, graph::DiGraph};

    use super::*;

    #[test]
    fn agrees_with_petgraph_on_random_graphs() {
        let mut random = fastrand::Rng::with_seed(7);
        for _ in 0..2000 {
            let nodes = random.u32(1..25);
            let mut edges = vec![(nodes - 1, nodes - 1)];
            edges.extend((0..random.u32(0..60)).map(|_| (random.u32(0..nodes), random.u32(0..nodes))));
            let peer = simple_fast(&DiGraph::<(), ()>::from_edges(&edges), 0.into());
            let expected: Vec<_> =
                (0..nodes).filter_map(|n| Some((n, peer.immediate_dominator(n.into())?.index() as Node))).collect();
            let mut found = dominators(&Graph::new(nodes as usize, edges.iter().copied()), 0);
            found.sort();
            assert_eq!(found, expected, "{edges:?}");
        }
    }

    #[test]
    fn a_node_is_cut_off_by_removing_exactly_its_dominators() {
        let mut random = fastrand::Rng::with_seed(8);
        for _ in 0..500 {
            let nodes = random.u32(1..12);
            let edges: Vec<_> = (0..random.u32(0..25)).map(|_| (random.u32(..nodes), random.u32(..nodes))).collect();
            let graph = Graph::new(nodes as usize, edges.iter().copied());
            let immediate: std::collections::BTreeMap<_, _> = dominators(&graph, 0).into_iter().collect();
            for removed in 0..nodes {
                let mut reached = vec![false; nodes as usize];
                graph.flood([0], |node| node != removed && !std::mem::replace(&mut reached[node as usize], true));
                for node in immediate.keys() {
                    let mut chain = std::iter::successors(Some(*node), |node| immediate.get(node).copied());
                    assert_eq!(chain.any(|dominator| dominator == removed), !reached[*node as usize], "{edges:?}");
                }
            }
        }
    }

    #[test]
    fn a_million_links_that_share_one_object() {
        let last = 1_000_000;
        let edges = (0..last - 1).flat_map(|n| [(n, last), (n, n + 1)]);
        let found = dominators(&Graph::new(last as usize + 1, edges), 0);
        assert!(found.iter().all(|(node, idom)| *idom == if *node == last { 0 } else { node - 1 }));
        assert_eq!(found.len(), last as usize);
    }
}
