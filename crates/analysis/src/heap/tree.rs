//! Describes some of a holder's memory: the shortest paths to it, merged into a small tree.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use vramscope_protocol::holder::Shape;

use super::{
    Namer,
    allocations::Allocation,
    graph::{NONE, Node},
    linked::Linked,
    path::Hop,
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

/// A node of the breadth-first tree.
struct Visit {
    node: Node,
    parent: u32,
    bytes: u64,
    first_child: u32,
    next_sibling: u32,
}

/// Like places in the tree, and the hops that lead there.
#[derive(Clone, Default)]
struct Branch {
    visits: Vec<u32>,
    hops: Vec<Hop>,
    count: usize,
    model_at: Option<usize>,
    /// The last hop is to an attribute of a model that is no layer, parameter or buffer.
    is_model_attribute: bool,
    /// Some `[*]` on the way has siblings that it does not stand for.
    is_partial: bool,
    /// The last hop stands for string keys.
    is_keyed: bool,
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

    /// Finds the paths from `root`. With `alone`, they stay among the objects that no other holder reaches.
    ///
    /// Each is the shortest of those that go through the fewest functions, and that come to a weight from its module.
    pub fn search(&mut self, root: usize, alone: bool) {
        let (heap, start) = (self.linked.heap, self.linked.root_node(root));
        let visit = |node, parent| Visit { node, parent, bytes: 0, first_child: NONE, next_sibling: NONE };
        self.root = root;
        self.round += 1;
        self.visits.clear();
        let (mut direct, mut detours) = (VecDeque::from([(start, NONE)]), VecDeque::new());
        while let Some((node, parent)) = direct.pop_front() {
            if std::mem::replace(&mut self.seen[node as usize], self.round) != self.round {
                let successors = self.linked.graph.successors(node).iter().copied();
                for next in successors.filter(|next| !alone || self.linked.region[*next as usize] == start) {
                    let is_detour = match node == start {
                        true => heap.library_locals.contains(&(root, next)),
                        false => {
                            heap.indirect.contains(&next)
                                || (self.linked.weights.contains(&next) && !heap.weights.contains(&(node, next)))
                        }
                    };
                    let queue = if is_detour { &mut detours } else { &mut direct };
                    queue.push_back((next, self.visits.len() as u32));
                }
                self.visits.push(visit(node, parent));
            }
            if direct.is_empty() {
                std::mem::swap(&mut direct, &mut detours);
            }
        }
    }

    /// Whether the last search came by the object.
    pub fn has_passed(&self, node: Node) -> bool {
        self.seen[node as usize] == self.round
    }

    /// Keeps the paths to the allocations that `is_wanted`, for `headline` and `top_row`.
    pub fn weigh(&mut self, allocations: &[Allocation], is_wanted: impl Fn(&Allocation) -> bool) -> Summary {
        let mut summary = Summary::default();
        let mut shapes: FxHashMap<(&str, &[u64]), (u64, usize)> = FxHashMap::default();
        for visit in &mut self.visits {
            (visit.bytes, visit.first_child, visit.next_sibling) = (0, NONE, NONE);
        }
        for at in (1..self.visits.len()).rev() {
            let (node, parent) = (self.visits[at].node, self.visits[at].parent as usize);
            if let Some(allocation) = self.linked.allocation(node).map(|at| &allocations[at]) {
                let bytes = if is_wanted(allocation) { allocation.size_bytes } else { 0 };
                self.visits[parent].bytes += bytes;
                let owner = self.visits[self.visits[parent].parent as usize].node;
                summary.graph_bytes += if self.linked.in_graph(owner) { bytes } else { 0 };
                summary.bytes_by_purpose[allocation.purpose as usize] += bytes;
                continue;
            }
            if let Some((array, allocation)) = self.linked.array(node)
                && is_wanted(&allocations[allocation])
                && !self.is_behind_view(parent, allocation)
            {
                let count = self.linked.count(node);
                let own_bytes = array.form.own_bytes.saturating_mul(count as u64);
                if summary.tensor_count == 0 {
                    summary.library = array.form.library.clone();
                }
                summary.tensor_count += count;
                summary.shown_bytes = summary.shown_bytes.saturating_add(own_bytes);
                let tally = shapes.entry((&array.form.dtype, &array.form.shape)).or_default();
                *tally = (tally.0.saturating_add(own_bytes), tally.1 + count);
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
        summary.shapes = shapes.into_iter().take(MAX_SHAPES).map(shape).collect();
        summary
    }

    /// A base behind its view, or behind its view's dictionary, is not a second tensor.
    fn is_behind_view(&self, parent: usize, allocation: usize) -> bool {
        let near = [parent, self.visits[parent].parent as usize];
        near.iter().filter_map(|at| self.linked.array(self.visits.get(*at)?.node)).any(|(_, other)| other == allocation)
    }

    fn start(&self) -> Branch {
        Branch { visits: vec![0], count: 1, ..Branch::default() }
    }

    fn is_model(&self, branch: &Branch) -> bool {
        self.linked.heap.models.contains(&self.visits[branch.visits[0] as usize].node)
    }

    /// Follows the memory for as long as at least half of it goes one way. One item of a container must have two thirds,
    /// or one of two like layers would stand for both. Past like siblings it ends at the last thing that each of them
    /// keeps, and their own layers, weights and bases are no such things.
    pub fn headline(&self) -> Row {
        let mut branch = self.start();
        let half = self.bytes(&branch).div_ceil(2);
        let mut end = None;
        while !branch.is_model_attribute {
            let Some(next) = self.split(&mut branch).into_iter().next() else { break };
            let least = match next.hops.last() {
                Some(Hop::Keys) => break,
                Some(Hop::Index(_) | Hop::Key(_)) => half.max(self.bytes(&branch) / 3 * 2),
                _ if end.is_some() && !next.is_model_attribute => half.max(self.bytes(&branch) / 3 * 2),
                _ => half,
            };
            if self.bytes(&next) < least {
                break;
            }
            let is_array = self.linked.array(self.visits[branch.visits[0] as usize].node).is_some();
            match (next.hops.last(), &end) {
                (Some(Hop::Every), None) => end = Some(branch),
                (Some(Hop::Every), _) if branch.model_at.is_some() && (next.is_keyed || !self.is_model(&branch)) => {
                    return self.bare_row(branch);
                }
                (_, None) | (Some(Hop::Every | Hop::Index(_)), _) => {}
                (Some(Hop::Graph), _) => end = Some(next.clone()),
                _ if next.is_model_attribute => end = Some(next.clone()),
                (Some(hop), _) if !hop.is_silent() && !is_array && branch.model_at.is_none() => {
                    end = Some(next.clone())
                }
                _ => {}
            }
            branch = next;
        }
        self.bare_row(end.unwrap_or(branch))
    }

    /// The row at the end of these hops, with all that is weighed there now.
    pub fn row_at(&self, hops: &[Hop]) -> Row {
        let mut branch = self.start();
        while branch.hops.len() < hops.len() {
            let Some(next) = self.split(&mut branch).into_iter().find(|next| hops.starts_with(&next.hops)) else {
                break;
            };
            branch = next;
        }
        self.bare_row(branch)
    }

    fn bare_row(&self, branch: Branch) -> Row {
        let size_bytes = self.bytes(&branch);
        let Branch { hops, model_at, count, is_partial, visits, .. } = branch;
        let only = is_partial.then(|| visits.iter().map(|at| self.visits[*at as usize].node).collect());
        Row { hops, model_at, size_bytes, count, only, rows: Vec::new(), rest: None }
    }

    pub fn top_row(&self) -> Row {
        self.row(self.start(), 0)
    }

    fn row(&self, mut branch: Branch, depth: usize) -> Row {
        let size_bytes = self.bytes(&branch);
        let mut branches = self.split(&mut branch);
        while !branch.is_model_attribute && branches.len() == 1 && self.bytes(&branches[0]) == size_bytes {
            branch = branches.remove(0);
            branches = self.split(&mut branch);
        }
        let mut row = self.bare_row(branch);
        if depth < MAX_DEPTH {
            let rest = branches.split_off(branches.len().min(MAX_WIDTH));
            let deeper = |next: Branch| {
                let is_minor = self.bytes(&next) < self.visits[0].bytes / (MAX_WIDTH * MAX_WIDTH) as u64;
                self.row(next, if is_minor { MAX_DEPTH } else { depth + 1 })
            };
            row.rows = branches.into_iter().map(deeper).collect();
            row.rest = (!rest.is_empty()).then(|| (rest.len(), rest.iter().map(|next| self.bytes(next)).sum()));
        }
        row
    }

    fn children(&self, visit: u32) -> impl Iterator<Item = u32> {
        let present = |at: u32| (at != NONE).then_some(at);
        let first = present(self.visits[visit as usize].first_child);
        std::iter::successors(first, move |at| present(self.visits[*at as usize].next_sibling))
    }

    fn count(&self, visit: u32) -> usize {
        self.linked.count(self.visits[visit as usize].node)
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

    /// Even two layers fold, if each has as much as the other.
    fn are_like_layers(&self, visits: &[u32]) -> bool {
        let bytes = self.visits[visits[0] as usize].bytes;
        let mut all = visits.iter().map(|at| &self.visits[*at as usize]);
        all.all(|visit| visit.bytes == bytes && self.linked.heap.models.contains(&visit.node))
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
        let mut has_names = false;
        for visit in &branch.visits {
            let children: Vec<u32> = self.children(*visit).collect();
            if children.is_empty() {
                continue;
            }
            let kind = |child: &u32| self.namer.kind(self.visits[*child as usize].node);
            let mut alike: FxHashMap<usize, usize> = FxHashMap::default();
            for child in &children {
                *alike.entry(kind(child)).or_default() += self.count(*child) / self.count(*visit);
            }
            for (child, hop) in children.iter().zip(self.hops(*visit, &children)) {
                let hop = match (hop.after(branch.hops.last()), alike[&kind(child)]) {
                    (Hop::Index(_) | Hop::Key(_), FOLD_INDEXES..) => Hop::Every,
                    (Hop::Index(_), 2..) if self.are_like_layers(&children) => Hop::Every,
                    (Hop::Name(_), FOLD_NAMES..) => {
                        has_names = true;
                        Hop::Every
                    }
                    (hop, _) => hop,
                };
                groups.entry(hop).or_default().push(*child);
            }
        }
        let has_other_items = groups.keys().any(|hop| matches!(hop, Hop::Index(_) | Hop::Key(_) | Hop::Name(_)));
        let mut branches = Vec::new();
        for (hop, visits) in groups {
            let parent = self.visits[self.visits[visits[0] as usize].parent as usize].node;
            let is_table = matches!(hop, Hop::Attributes | Hop::Table { .. });
            let count: usize = visits.iter().map(|at| self.count(*at)).sum();
            let mut next = Branch {
                count: if hop == Hop::Every { count } else { branch.count.min(count) },
                is_model_attribute: matches!(hop, Hop::Attribute(_)) && self.namer.is_model_attribute(parent),
                is_partial: branch.is_partial || (hop == Hop::Every && has_other_items),
                is_keyed: hop == Hop::Every && has_names,
                hops: [&branch.hops[..], &[hop]].concat(),
                model_at: branch.model_at,
                visits,
            };
            next.model_at = next.model_at.or(self.is_model(&next).then_some(next.hops.len()));
            // The entries of an object's own dictionaries are all that object's branches.
            let entries = if is_table { self.split(&mut next) } else { Vec::new() };
            if entries.is_empty() { branches.push(next) } else { branches.extend(entries) }
        }
        branches.sort_by_cached_key(|branch| std::cmp::Reverse((self.bytes(branch), branch.visits[0])));
        branches
    }
}

/// What the tensors are that make up some of a holder's memory.
#[derive(Default)]
pub struct Summary {
    pub tensor_count: usize,
    pub shapes: Vec<Shape>,
    /// How much of the memory its nearest tensors show. Far less than all of it means views.
    pub shown_bytes: u64,
    /// The library of one of them.
    pub library: String,
    /// How much is reached through an autograd graph.
    pub graph_bytes: u64,
    /// By `Purpose`.
    pub bytes_by_purpose: [u64; 3],
}

pub struct Row {
    pub hops: Vec<Hop>,
    /// After how many of them the path is in a model.
    pub model_at: Option<usize>,
    pub size_bytes: u64,
    /// How many like siblings it stands for.
    pub count: usize,
    /// Its objects, where its path might also name others.
    pub only: Option<Vec<Node>>,
    pub rows: Vec<Row>,
    /// How many more rows there would be, and their bytes.
    pub rest: Option<(usize, u64)>,
}
