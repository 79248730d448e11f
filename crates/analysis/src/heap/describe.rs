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
    path::{Hop, MAX_PATH, in_full, render},
    result::SearchResult,
    rows::RowWriter,
    tree::{Describer, Summary},
};

/// Only the largest holders get paths and shapes, and fewer get remedies. The rest are listed by name.
const MAX_DESCRIBED: usize = 300;
const MAX_WITH_REMEDIES: usize = 30;
const MAX_FULL_PATH: usize = 2000;

/// What one root leads to.
#[derive(Default)]
struct Tree {
    description: Description,
    path: String,
    full_path: String,
    main_part: Option<Part>,
    remedies: Vec<Remedy>,
    parts: Vec<Part>,
}

struct Writer<'a> {
    linked: &'a Linked<'a>,
    namer: &'a dyn Namer,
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
    let SearchResult { holders, allocations, sets, incomplete, swappable_parts, .. } = search;
    entries.sort_by_key(|(at, _)| std::cmp::Reverse((holders[*at].retained_bytes, holders[*at].reachable_bytes)));
    let finder = linked.heap.wants_remedies.then(|| RemedyFinder::new(linked, namer, allocations));
    let mut writer = Writer { linked, namer, describer: Describer::new(linked, namer), allocations, finder: None };
    for (rank, (at, set)) in entries.into_iter().take(MAX_DESCRIBED).enumerate() {
        if namer.out_of_time() {
            *incomplete = Some("The time limit was reached, so the smaller holders have names but no paths.".into());
            break;
        }
        writer.finder = finder.as_ref().filter(|_| rank < MAX_WITH_REMEDIES && set.is_some());
        let is_wanted = |allocation: &Allocation| set.is_none_or(|set| allocation.set == set);
        let members = set.filter(|_| holders[at].kind == HolderKind::Joint).map(|set| &sets[set]);
        let holder = &mut holders[at];
        let tree = match members {
            Some(members) => writer.joint_tree(holder, members, is_wanted),
            None => writer.tree(at, set.is_some(), is_wanted),
        };
        let bytes = if set.is_some() { holder.retained_bytes } else { holder.reachable_bytes };
        let also_reached = holder.why.clone();
        holder.why = advice::why(holder, bytes, &tree.description)
            .into_iter()
            .chain(also_reached)
            .reduce(|a, b| format!("{a} {b}"));
        holder.prevention = set.and_then(|_| advice::prevention(holder, bytes, &tree.description));
        fill(holder, tree);
    }
    *swappable_parts = finder.as_ref().map(|finder| finder.swappable_parts.take()).unwrap_or_default();
}

fn fill(holder: &mut Holder, tree: Tree) {
    let summary = tree.description.summary;
    holder.weight_bytes = summary.bytes_by_purpose[Purpose::Weight as usize];
    holder.full_path = (tree.full_path != tree.path).then_some(tree.full_path);
    holder.path = tree.path;
    // Its figure is what it alone retains, so a holder that only shares has nothing to divide.
    holder.main_part = tree.main_part.filter(|_| holder.retained_bytes > 0);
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
        let [other, gradients, weights] = summary.bytes_by_purpose;
        let mut headline = if own.is_opaque { self.describer.row_at(&[]) } else { self.describer.headline() };
        // A bare global says more with its module.
        let has_attribute = headline.hops.iter().any(|hop| matches!(hop, Hop::Attribute(_)));
        let name = if has_attribute { self.name(root) } else { &own.name };
        let id = own.id.to_string();
        let is_plain = matches!(own.kind(), HolderKind::Variable | HolderKind::Global) && !name.contains(' ');
        let typed = if is_plain { name } else { &id };
        let rows = RowWriter { root, id: &own.id, name, typed, finder: self.finder, counts_weights: weights > 0 };
        let parts = if own.is_opaque {
            Vec::new()
        } else if (weights > 0 && other > 0) || (gradients > 0 && weights + other > 0) {
            let (parts, hops) = self.by_purpose(rows, &summary, is_wanted);
            self.describer.weigh(self.allocations, is_wanted);
            headline = hops.map_or(headline, |hops| self.describer.row_at(&hops));
            parts
        } else {
            let top = self.describer.top_row();
            match rows.under_nearest_editable(&top, 0) {
                part if part.path == name || (part.path == render(name, &headline.hops) && part.count == 1) => {
                    part.parts
                }
                part => vec![part],
            }
        };
        headline.hops = rows.widened(&headline);
        let path = render(name, &headline.hops);
        let can_be_copied = matches!(own.entries[..], [(_, node), ..] if self.namer.can_be_copied(node));
        Tree {
            main_part: (path != name).then(|| rows.part(&headline)),
            full_path: in_full(&own.name, &headline.hops),
            remedies: if own.has_one_value() { rows.of_root(other + gradients + weights) } else { Vec::new() },
            description: Description {
                hops: headline.hops,
                is_users: own.binding.is_users,
                can_be_copied,
                may_need_graphs: self.linked.heap.may_need_graphs,
                summary,
            },
            path,
            parts,
        }
    }

    /// Rows for a model's weights, its gradients and the rest, and the path that says most if that is another now.
    fn by_purpose(
        &mut self,
        rows: RowWriter,
        summary: &Summary,
        is_wanted: impl Fn(&Allocation) -> bool + Copy,
    ) -> (Vec<Part>, Option<Vec<Hop>>) {
        let [other, gradients, weights] = summary.bytes_by_purpose;
        let top = self.describer.top_row().hops;
        let (mut parts, mut hops) = (Vec::new(), None);
        for (what, ending, purpose, bytes) in [
            ("weights", ".parameters()", Purpose::Weight, weights),
            ("gradients", ".grad", Purpose::Gradient, gradients),
        ] {
            if bytes > 0 {
                self.describer.weigh(self.allocations, |one| is_wanted(one) && one.purpose == purpose);
                let row = self.describer.top_row();
                let owner = row.hops.iter().position(|hop| matches!(hop, Hop::Attribute(name) if name == "grad"));
                let model = &row.hops[..row.model_at.or(owner).unwrap_or(row.hops.len())];
                if purpose == Purpose::Weight && gradients > 0 {
                    hops = Some(model.to_vec());
                }
                let rows = RowWriter { counts_weights: purpose == Purpose::Weight, ..rows };
                parts.push(rows.group(what, ending, model, &row));
            }
        }
        if other > 0 {
            self.describer.weigh(self.allocations, |one| is_wanted(one) && one.purpose == Purpose::Other);
            let (row, rows) = (self.describer.top_row(), RowWriter { counts_weights: false, ..rows });
            let mut rest = rows.under_nearest_editable(&row, top.len().min(row.hops.len()));
            let is_same_place = rest.path == render(rows.name, &top) && !rest.parts.is_empty();
            parts.extend(if is_same_place { std::mem::take(&mut rest.parts) } else { vec![rest] });
            if other > weights + gradients {
                hops = Some(self.describer.headline().hops);
            }
        }
        parts.sort_by_key(|part| std::cmp::Reverse(part.size_bytes));
        (parts, hops)
    }

    fn joint_tree(
        &mut self,
        holder: &mut Holder,
        members: &[usize],
        is_wanted: impl Fn(&Allocation) -> bool + Copy,
    ) -> Tree {
        let roots = self.linked.roots;
        let (named, others) = choose_members(roots, members, |root| {
            self.describer.search(root, false);
            self.describer.weigh(self.allocations, is_wanted);
            self.describer.headline().hops.iter().filter(|hop| !hop.is_silent()).count()
        });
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
        // Its Drop would take the others too, so its label counts them.
        holder.name = together(&names, if holder.droppable { members.len() } else { named.len() });
        holder.why = others
            .first()
            .map(|_| format!("This memory is also reachable from {}.", together(&other_names, others.len())));
        let unnamed = named.iter().skip(MAX_MEMBERS_NAMED).chain(&others).map(|root| &*roots[*root].name);
        let chains: Vec<_> = trees.iter().map(|tree| &*tree.full_path).chain(unnamed).collect();
        let full_path = clip(&chains.join(" + "), MAX_FULL_PATH);
        // One variable may have a view, and another the whole of its base.
        let shown_bytes = trees.iter().map(|tree| tree.description.summary.shown_bytes).max().unwrap_or(0);
        // The entry's label is all of its members, so what works on one member gets a row of its own.
        let member_row = |tree: &mut Tree, root: usize| {
            let own = Part {
                id: Some(roots[root].id.to_string()),
                path: tree.path.clone(),
                size_bytes: holder.retained_bytes,
                remedies: std::mem::take(&mut tree.remedies),
                count: 1,
                ..Part::default()
            };
            let main = tree.main_part.take().filter(|main| !main.remedies.is_empty() || own.remedies.is_empty());
            main.or(Some(own).filter(|own| !own.remedies.is_empty()))
        };
        let mut tree = if trees.len() == 1 || is_nested {
            let innermost = has_another.iter().position(|has| !has).unwrap_or(0);
            let mut tree = trees.swap_remove(innermost);
            Tree { main_part: member_row(&mut tree, named[innermost]), ..tree }
        } else {
            let part = |(tree, root): (&mut Tree, &usize)| {
                let row = member_row(tree, *root)?;
                let is_below = |part: &Part| part.path != row.path && part.path.starts_with(&row.path);
                Some(Part { parts: std::mem::take(&mut tree.parts).into_iter().filter(is_below).collect(), ..row })
            };
            let parts = trees.iter_mut().zip(&named).filter_map(part).collect();
            Tree { parts, ..trees.swap_remove(0) }
        };
        tree.description.summary.shown_bytes = shown_bytes;
        Tree { path, full_path, ..tree }
    }
}
