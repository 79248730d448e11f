//! A directed graph in two flat arrays. Nothing recurses, so a chain may be a million deep.

pub type Node = u32;

/// No node.
pub const NONE: Node = Node::MAX;

pub struct Graph {
    /// Node n's successors are `targets[offsets[n]..offsets[n + 1]]`.
    offsets: Vec<u32>,
    targets: Vec<Node>,
}

impl Graph {
    pub fn new(nodes: usize, edges: impl Iterator<Item = (Node, Node)> + Clone) -> Self {
        let mut offsets = vec![0_u32; nodes + 2];
        for (from, _) in edges.clone() {
            offsets[from as usize + 2] += 1;
        }
        for n in 2..offsets.len() {
            offsets[n] += offsets[n - 1];
        }
        let mut targets = vec![NONE; offsets[nodes + 1] as usize];
        for (from, to) in edges {
            let next = &mut offsets[from as usize + 1];
            targets[*next as usize] = to;
            *next += 1;
        }
        offsets.pop();
        Self { offsets, targets }
    }

    pub fn node_count(&self) -> usize {
        self.offsets.len() - 1
    }

    pub fn successors(&self, node: Node) -> &[Node] {
        &self.targets[self.offsets[node as usize] as usize..self.offsets[node as usize + 1] as usize]
    }

    pub fn edges(&self) -> impl Iterator<Item = (Node, Node)> + Clone {
        (0..self.node_count() as Node).flat_map(|from| self.successors(from).iter().map(move |to| (from, *to)))
    }

    /// Offers `enter` each start, and each successor of a node that it accepts. It must accept a node only once.
    pub fn flood(&self, starts: impl IntoIterator<Item = Node>, mut enter: impl FnMut(Node) -> bool) {
        let mut stack: Vec<Node> = starts.into_iter().filter(|node| enter(*node)).collect();
        while let Some(node) = stack.pop() {
            stack.extend(self.successors(node).iter().copied().filter(|next| enter(*next)));
        }
    }
}
