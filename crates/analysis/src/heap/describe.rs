//! Gives each of the largest holders its path, its rows and its advice.

use vramscope_protocol::{
    holder::{Holder, HolderKind, Part, Remedy},
    text::clip,
};

use super::{
    advice::{self, Description},
    allocations::{Allocation, Purpose},
    input::Namer,
    joint::{MAX_MEMBERS_NAMED, choose_members, together},
    linked::Linked,
    parts::RemedyFinder,
    path::{Hop, MAX_PATH, expression, in_full, render},
    result::SearchResult,
    rows::{RowWriter, best_remedy},
    tree::Describer,
};

/// Only the largest holders get paths and shapes, and fewer get remedies. The rest are listed by name.
const MAX_DESCRIBED: usize = 300;
const MAX_WITH_REMEDIES: usize = 30;
const MAX_FULL_PATH: usize = 2000;
/// A remedy is put first if it frees at least one part in so many of its holder.
const WORTHWHILE_SHARE: u64 = 10;

/// What one root leads to.
#[derive(Default)]
struct Tree {
    description: Description,
    path: String,
    full_path: String,
    remedies: Vec<Remedy>,
    parts: Vec<Part>,
}

struct Writer<'a> {
    linked: &'a Linked<'a>,
    describer: Describer<'a>,
    allocations: &'a [Allocation],
    finder: Option<&'a RemedyFinder<'a>>,
}

/// `entries` has each holder's index with the set of roots whose memory it retains, if any.
pub fn describe_all(
    search: &mut SearchResult,
    linked: &Linked,
    namer: &dyn Namer,
    mut entries: Vec<(usize, Option<usize>)>,
) {
    let SearchResult { holders, bindings, allocations, sets, incomplete, .. } = search;
    entries.sort_by_key(|(at, _)| std::cmp::Reverse((holders[*at].retained_bytes, holders[*at].reachable_bytes)));
    let finder = linked.heap.wants_remedies.then(|| RemedyFinder::new(linked, namer, allocations));
    let mut writer = Writer { linked, describer: Describer::new(linked, namer), allocations, finder: None };
    for (rank, (at, set)) in entries.into_iter().take(MAX_DESCRIBED).enumerate() {
        if namer.out_of_time() {
            *incomplete = Some("It ran out of time, so the smaller holders have names but no paths.".into());
            break;
        }
        writer.finder = finder.as_ref().filter(|_| rank < MAX_WITH_REMEDIES && set.is_some());
        let is_wanted = |allocation: &Allocation| set.is_none_or(|set| allocation.set == set);
        let members = set.filter(|_| holders[at].kind == HolderKind::Joint).map(|set| &sets[set]);
        let joint_cure = members
            .and_then(|roots| advice::joint_prevention(roots.iter().map(|root| (&holders[*root], &bindings[*root]))));
        let holder = &mut holders[at];
        let tree = match members {
            Some(members) => writer.joint_tree(holder, members, is_wanted),
            None => writer.tree(at, set.is_some(), is_wanted),
        };
        let bytes = if set.is_some() { holder.retained_bytes } else { holder.reachable_bytes };
        let (why, prevention) = advice::advise(holder, bindings.get(at), bytes, &tree.description);
        holder.why = holder.why.take().or(why);
        holder.prevention = prevention.or(joint_cure);
        let is_in_use =
            members.map_or(std::slice::from_ref(&at), Vec::as_slice).iter().any(|root| bindings[*root].is_in_use);
        fill(holder, tree, is_in_use);
    }
}

fn fill(holder: &mut Holder, tree: Tree, is_in_use: bool) {
    let summary = tree.description.summary;
    holder.weight_bytes = summary.bytes_by_purpose[Purpose::Weight as usize];
    holder.best_remedy = best_remedy(&tree.remedies, &tree.parts)
        .filter(|remedy| remedy.size_bytes >= holder.retained_bytes / WORTHWHILE_SHARE)
        .filter(|_| !holder.kind.is_history() && (holder.weight_bytes > 0 || is_in_use || !holder.droppable))
        .cloned();
    holder.full_path = (tree.full_path != tree.path).then_some(tree.full_path);
    holder.path = tree.path;
    holder.remedies = tree.remedies;
    holder.parts = tree.parts;
    holder.tensor_count = summary.tensor_count;
    holder.shapes = summary.shapes;
}

impl<'a> Writer<'a> {
    fn name(&self, root: usize) -> &'a str {
        &self.linked.roots[root].name[self.linked.heap.short_names.get(&root).copied().unwrap_or(0)..]
    }

    fn tree(&mut self, root: usize, alone: bool, is_wanted: impl Fn(&Allocation) -> bool + Copy) -> Tree {
        let own = &self.linked.roots[root];
        self.describer.search(root, alone);
        let summary = self.describer.weigh(self.allocations, is_wanted);
        let mut hops = self.describer.headline();
        // A bare global says more with its module.
        let name = if hops.iter().any(|hop| matches!(hop, Hop::Attribute(_))) { self.name(root) } else { &own.name };
        let is_plain = matches!(own.kind, HolderKind::Variable | HolderKind::Global) && !name.contains(' ');
        let rows =
            RowWriter { root, id: &own.id, name, typed: if is_plain { name } else { &own.id }, finder: self.finder };
        let top = self.describer.top_row();
        let [other, gradients, weights] = summary.bytes_by_purpose;
        let (remedies, parts) = if (weights > 0 && other > 0) || (gradients > 0 && weights + other > 0) {
            let mut row_of = |purpose: Purpose, bytes: u64| {
                self.describer.weigh(self.allocations, |one| is_wanted(one) && one.purpose == purpose);
                (bytes > 0).then(|| (self.describer.top_row(), self.describer.headline()))
            };
            let mut parts = Vec::new();
            for (what, ending, purpose, bytes) in [
                ("weights", ".parameters()", Purpose::Weight, weights),
                ("gradients", ".grad", Purpose::Gradient, gradients),
            ] {
                if let Some((row, _)) = row_of(purpose, bytes) {
                    let owner = row.hops.iter().position(|hop| matches!(hop, Hop::Attribute(name) if name == "grad"));
                    let model = &row.hops[..row.model_at.or(owner).unwrap_or(row.hops.len())];
                    if purpose == Purpose::Weight && gradients > 0 {
                        hops = model.to_vec();
                    }
                    parts.push(rows.group(what, ending, model, &row));
                }
            }
            if let Some((row, headline)) = row_of(Purpose::Other, other) {
                let mut gathered = rows.part(&row, Some(top.hops.len().min(row.hops.len())));
                let is_same_place = gathered.path == render(name, &top.hops) && !gathered.parts.is_empty();
                parts.extend(if is_same_place { std::mem::take(&mut gathered.parts) } else { vec![gathered] });
                hops = if other > weights + gradients { headline } else { hops };
            }
            parts.sort_by_key(|part| std::cmp::Reverse(part.size_bytes));
            (Vec::new(), parts)
        } else {
            let top = rows.part(&top, None);
            (top.remedies.clone(), if top.parts.is_empty() && top.count > 1 { vec![top] } else { top.parts })
        };
        let description = Description {
            expression: expression(name, &hops),
            ends_in_graph: hops.last() == Some(&Hop::Graph),
            has_piled_up: weights > 0 && (other > weights + gradients || hops.contains(&Hop::Every)),
            passes_function: hops.iter().any(|hop| matches!(hop, Hop::Local { .. })),
            summary,
        };
        Tree { description, path: render(name, &hops), full_path: in_full(&own.name, &hops), remedies, parts }
    }

    fn joint_tree(
        &mut self,
        holder: &mut Holder,
        members: &[usize],
        is_wanted: impl Fn(&Allocation) -> bool + Copy,
    ) -> Tree {
        let roots = self.linked.roots;
        let (named, others) = choose_members(roots, members);
        let mut has_another = Vec::new();
        let mut trees = Vec::new();
        for root in named.iter().take(MAX_MEMBERS_NAMED) {
            trees.push(self.tree(*root, false, is_wanted));
            // `trainer` has `model`, so its path would only repeat the other.
            let is_inside = |other: &usize| {
                let is_object = |node| self.linked.array(node).is_none() && self.describer.has_passed(node);
                other != root && matches!(roots[*other].entries[..], [(Hop::Hidden, node)] if is_object(node))
            };
            has_another.push(named.iter().any(is_inside));
        }
        let is_nested = has_another.contains(&true);
        let names: Vec<_> = named.iter().map(|root| self.name(*root)).collect();
        let paths: Vec<_> = trees.iter().map(|tree| &*tree.path).collect();
        let fits = paths.iter().map(|path| path.chars().count() + 3).sum::<usize>() <= MAX_PATH;
        let are_variables = named.iter().all(|root| roots[*root].binding.is_users);
        let path = match are_variables && named.len() > 1 && (is_nested || !fits) {
            true => together(&names, named.len()),
            false => together(&paths, named.len()),
        };
        let other_names: Vec<_> = others.iter().map(|root| &*roots[*root].name).collect();
        holder.name = together(&names, named.len());
        holder.why =
            others.first().map(|_| format!("It is also reached from {}.", together(&other_names, others.len())));
        let unnamed = named.iter().skip(MAX_MEMBERS_NAMED).chain(&others).map(|root| &*roots[*root].name);
        let chains: Vec<_> = trees.iter().map(|tree| &*tree.full_path).chain(unnamed).collect();
        let full_path = clip(&chains.join(" + "), MAX_FULL_PATH);
        if trees.len() == 1 || is_nested {
            let innermost = has_another.iter().position(|has| !has).unwrap_or(0);
            return Tree { path, full_path, ..trees.swap_remove(innermost) };
        }
        let part = |(tree, root): (&mut Tree, &usize)| Part {
            id: Some(roots[*root].id.clone()),
            path: tree.path.clone(),
            size_bytes: holder.retained_bytes,
            retained_bytes: None,
            remedies: std::mem::take(&mut tree.remedies),
            count: 1,
            parts: std::mem::take(&mut tree.parts),
        };
        let parts = trees.iter_mut().zip(&named).map(part).collect();
        Tree { path, full_path, parts, ..trees.swap_remove(0) }
    }
}
