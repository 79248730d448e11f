//! Describes some of a holder's memory: the shortest paths to it, merged into a small tree.

use rustc_hash::FxHashMap;
use vramscope_protocol::holder::{Part, Shape};

use super::{
    Namer,
    graph::{NONE, Node},
    linked::Linked,
    path::{Hop, expression, render},
};

/// Hops that are named at each end of an unbranched chain. Naming one costs a look at its object.
const CHAIN_ENDS: usize = 12;
/// A tree goes no deeper and no wider than a person will read.
const MAX_HOPS: usize = 80;
const MAX_DEPTH: usize = 5;
const MAX_WIDTH: usize = 8;
const MAX_SHAPES: usize = 4;
/// Siblings fold from this many on. Names say more than numbers, so it takes more of them.
const FOLD_INDEXES: usize = 4;
const FOLD_NAMES: usize = 9;

#[derive(Default)]
pub struct Description {
    pub path: String,
    /// The last part of the path that is Python's syntax, without the frames before it or an autograd graph after it.
    pub expression: String,
    pub ends_in_graph: bool,
    /// Whether the path goes through a function's variable.
    pub passes_function: bool,
    pub parts: Vec<Part>,
    pub tensor_count: usize,
    pub shapes: Vec<Shape>,
    /// How much of the memory its nearest tensors show. Far less than all of it means views.
    pub shown_bytes: u64,
    /// How much is reached through an autograd graph.
    pub graph_bytes: u64,
}

/// A node of the breadth-first tree.
struct Visit {
    node: Node,
    parent: u32,
    bytes: u64,
    first_child: u32,
    next_sibling: u32,
}

/// Like places in the tree, and the hops that lead there.
struct Branch {
    visits: Vec<u32>,
    hops: Vec<Hop>,
    count: usize,
}

pub struct Describer<'a> {
    linked: &'a Linked<'a>,
    namer: &'a dyn Namer,
    seen: Vec<u32>,
    round: u32,
    root: usize,
    visits: Vec<Visit>,
}

impl<'a> Describer<'a> {
    pub fn new(linked: &'a Linked<'a>, namer: &'a dyn Namer) -> Self {
        Self { linked, namer, seen: vec![0; linked.graph.node_count()], round: 0, root: 0, visits: Vec::new() }
    }

    /// Describes the paths from `root` to the allocations that `weight` gives bytes for. With `alone`, they stay among
    /// the objects that no other holder reaches.
    pub fn describe(&mut self, root: usize, alone: bool, weight: impl Fn(usize) -> u64) -> Description {
        self.search(root, alone);
        let mut description = Description::default();
        let mut shapes: FxHashMap<(&str, &[u64]), (u64, usize)> = FxHashMap::default();
        for at in (1..self.visits.len()).rev() {
            let (node, parent) = (self.visits[at].node, self.visits[at].parent as usize);
            if let Some(allocation) = self.linked.allocation(node) {
                let bytes = weight(allocation);
                self.visits[parent].bytes += bytes;
                let owner = self.visits[self.visits[parent].parent as usize].node;
                description.graph_bytes += if self.linked.in_graph(owner) { bytes } else { 0 };
                continue;
            }
            if let Some((array, allocation)) = self.linked.array(node)
                && weight(allocation) > 0
                // A base behind its view, or behind its view's dictionary, is not a second tensor.
                && [parent, self.visits[parent].parent as usize].iter().filter_map(|near| self.linked.array(self.visits.get(*near)?.node)).all(|(_, other)| other != allocation)
            {
                description.tensor_count += 1;
                description.shown_bytes = description.shown_bytes.saturating_add(array.own_bytes);
                let tally = shapes.entry((&array.dtype, &array.shape)).or_default();
                *tally = (tally.0.saturating_add(array.own_bytes), tally.1 + 1);
            }
            if self.visits[at].bytes > 0 {
                self.visits[parent].bytes += self.visits[at].bytes;
                self.visits[at].next_sibling = std::mem::replace(&mut self.visits[parent].first_child, at as u32);
            }
        }
        let mut shapes: Vec<_> = shapes.into_iter().collect();
        shapes.sort_by(|a, b| (b.1, a.0).cmp(&(a.1, b.0)));
        let shape = |((dtype, shape), (_, count)): ((&str, &[u64]), _)| Shape {
            dtype: dtype.into(),
            shape: shape.to_vec(),
            count,
        };
        description.shapes = shapes.into_iter().take(MAX_SHAPES).map(shape).collect();
        let start = || Branch { visits: vec![0], hops: Vec::new(), count: 1 };
        let main = self.headline(start());
        let root_name = &self.linked.roots[root].name;
        description.path = render(root_name, &main.hops);
        description.expression = expression(root_name, &main.hops);
        description.ends_in_graph = main.hops.last() == Some(&Hop::Graph);
        description.passes_function = main.hops.iter().any(|hop| matches!(hop, Hop::Local { .. }));
        let top = self.part(start(), 0);
        description.parts = if top.parts.is_empty() && top.count > 1 { vec![top] } else { top.parts };
        description
    }

    fn search(&mut self, root: usize, alone: bool) {
        let start = self.linked.root_node(root);
        let visit = |node, parent| Visit { node, parent, bytes: 0, first_child: NONE, next_sibling: NONE };
        self.root = root;
        self.round += 1;
        self.visits = vec![visit(start, NONE)];
        let mut at = 0;
        while at < self.visits.len() {
            for next in self.linked.graph.successors(self.visits[at].node) {
                let allowed = !alone || self.linked.region[*next as usize] == start;
                if allowed && std::mem::replace(&mut self.seen[*next as usize], self.round) != self.round {
                    self.visits.push(visit(*next, at as u32));
                }
            }
            at += 1;
        }
    }

    fn children(&self, visit: u32) -> impl Iterator<Item = u32> {
        let present = |at: u32| (at != NONE).then_some(at);
        let first = present(self.visits[visit as usize].first_child);
        std::iter::successors(first, move |at| present(self.visits[*at as usize].next_sibling))
    }

    fn bytes(&self, branch: &Branch) -> u64 {
        branch.visits.iter().map(|at| self.visits[*at as usize].bytes).sum()
    }

    fn hops(&self, visit: u32, children: &[u32]) -> Vec<Hop> {
        let nodes: Vec<Node> = children.iter().map(|at| self.visits[*at as usize].node).collect();
        if visit > 0 {
            return self.namer.hops(self.visits[visit as usize].node, &nodes);
        }
        let entries: FxHashMap<_, _> =
            self.linked.roots[self.root].entries.iter().rev().map(|(h, n)| (*n, h)).collect();
        nodes.iter().map(|node| entries.get(node).map_or(Hop::Hidden, |hop| (*hop).clone())).collect()
    }

    /// Runs along a chain of single references, naming only its ends.
    fn skip_chain(&self, branch: &mut Branch) {
        let [start] = branch.visits[..] else { return };
        let only_child = |at: &u32| {
            let child = self.children(*at).next()?;
            (self.visits[child as usize].bytes == self.visits[*at as usize].bytes).then_some(child)
        };
        let chain: Vec<u32> = std::iter::successors(Some(start), only_child).collect();
        if chain.len() <= 2 * CHAIN_ENDS + 1 {
            return;
        }
        for link in chain.windows(2).take(CHAIN_ENDS) {
            let hop = self.hops(link[0], &link[1..]).remove(0).after(branch.hops.last());
            branch.hops.push(hop);
            if branch.hops.last() == Some(&Hop::Graph) {
                return;
            }
        }
        branch.hops.push(Hop::Skip);
        branch.visits = vec![chain[chain.len() - 1 - CHAIN_ENDS]];
    }

    /// The branches one hop further on, largest first.
    fn split(&self, branch: &mut Branch) -> Vec<Branch> {
        if branch.hops.last() != Some(&Hop::Graph) {
            self.skip_chain(branch);
        }
        if branch.hops.last() == Some(&Hop::Graph) || branch.hops.len() >= MAX_HOPS {
            return Vec::new();
        }
        let mut groups: FxHashMap<Hop, Vec<u32>> = FxHashMap::default();
        for visit in &branch.visits {
            let children: Vec<u32> = self.children(*visit).collect();
            if children.is_empty() {
                continue;
            }
            let kind = |child: &u32| self.namer.kind(self.visits[*child as usize].node);
            let mut alike: FxHashMap<usize, usize> = FxHashMap::default();
            for child in &children {
                *alike.entry(kind(child)).or_default() += 1;
            }
            for (child, hop) in children.iter().zip(self.hops(*visit, &children)) {
                let hop = match (hop.after(branch.hops.last()), alike[&kind(child)]) {
                    (Hop::Index(_) | Hop::Key(_), FOLD_INDEXES..) | (Hop::Name(_), FOLD_NAMES..) => Hop::Every,
                    (hop, _) => hop,
                };
                groups.entry(hop).or_default().push(*child);
            }
        }
        let extend = |(hop, visits): (Hop, Vec<u32>)| Branch {
            count: if hop == Hop::Every { visits.len() } else { branch.count.min(visits.len()) },
            hops: [&branch.hops[..], &[hop]].concat(),
            visits,
        };
        let mut branches: Vec<Branch> = groups.into_iter().map(extend).collect();
        branches.sort_by_cached_key(|branch| std::cmp::Reverse((self.bytes(branch), branch.visits[0])));
        branches
    }

    fn render(&self, branch: &Branch) -> String {
        render(&self.linked.roots[self.root].name, &branch.hops)
    }

    /// Follows the memory for as long as at least half of it goes one way. One item of a container must have two thirds,
    /// or one of two like layers would stand for both.
    fn headline(&self, mut branch: Branch) -> Branch {
        let half = self.bytes(&branch).div_ceil(2);
        while let Some(next) = self.split(&mut branch).into_iter().next() {
            let least = match next.hops.last() {
                Some(Hop::Every | Hop::Keys) => break,
                Some(Hop::Index(_) | Hop::Key(_)) => half.max(self.bytes(&branch) / 3 * 2),
                _ => half,
            };
            if self.bytes(&next) < least {
                break;
            }
            branch = next;
        }
        branch
    }

    fn part(&self, mut branch: Branch, depth: usize) -> Part {
        let size_bytes = self.bytes(&branch);
        let mut branches = self.split(&mut branch);
        while branches.len() == 1 && self.bytes(&branches[0]) == size_bytes {
            branch = branches.remove(0);
            branches = self.split(&mut branch);
        }
        let mut part = Part { path: self.render(&branch), size_bytes, count: branch.count, parts: Vec::new() };
        if depth < MAX_DEPTH {
            let rest = branches.split_off(branches.len().min(MAX_WIDTH));
            let deeper = |next: Branch| {
                let minor = self.bytes(&next) < self.visits[0].bytes / (MAX_WIDTH * MAX_WIDTH) as u64;
                self.part(next, if minor { MAX_DEPTH } else { depth + 1 })
            };
            part.parts = branches.into_iter().map(deeper).collect();
            if !rest.is_empty() {
                let size_bytes = rest.iter().map(|next| self.bytes(next)).sum();
                part.parts.push(Part { path: format!("{} more", rest.len()), size_bytes, count: 1, parts: Vec::new() });
            }
        }
        part
    }
}
