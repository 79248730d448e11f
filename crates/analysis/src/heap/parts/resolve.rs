//! Finds the references that a path names, by comparing it with the names of the graph's own references.

use std::{cell::RefCell, rc::Rc};

use rustc_hash::{FxHashMap, FxHashSet};
use vramscope_protocol::{
    holder::HolderKind,
    holder_id::HolderId,
    problem::{Problem, Result},
    text::clip,
};

use super::syntax::{Accessor, parse, split_word, tidy};
use crate::heap::{
    graph::{Graph, NONE, Node},
    input::{Heap, Namer, Reference},
    path::Hop,
    result::not_found,
};

pub struct Found {
    pub root: usize,
    pub references: Rc<Vec<Reference>>,
    /// The objects on the way there. They stay, so nothing that is reached through them is the part's.
    pub ancestors: FxHashSet<Node>,
}

/// A root, and the steps from it.
type Path = (usize, Vec<Accessor>);

pub struct Resolver<'a> {
    heap: &'a Heap,
    graph: &'a Graph,
    namer: &'a dyn Namer,
    /// The rows of a tree share the starts of their paths.
    known: RefCell<FxHashMap<Path, Rc<Vec<Reference>>>>,
}

impl<'a> Resolver<'a> {
    pub fn new(heap: &'a Heap, graph: &'a Graph, namer: &'a dyn Namer) -> Self {
        Self { heap, graph, namer, known: RefCell::default() }
    }

    /// The part that `typed` names. It is refused if that could be several.
    pub fn find(&self, typed: &str) -> Result<Found> {
        let text = tidy(typed)?;
        let mut problem = not_found(typed);
        let ways = [self.by_id(&text), self.by_name(&text), self.by_short_name(&text)].map(|starts| (starts, false));
        // A library's variable is meant only where the user has none of that name, as with aiohttp's `app`.
        for (starts, is_in_library) in ways.into_iter().chain([(self.by_short_name(&text), true)]) {
            let mut found: Vec<Found> = Vec::new();
            for (root, first, rest) in starts {
                match parse(rest) {
                    Ok(steps) => {
                        let steps: Vec<_> = first.into_iter().chain(steps).collect();
                        let is_meant = |one: &Found| is_in_library || !self.starts_in_library(one.root, &steps);
                        found.extend(self.follow(root, &steps).filter(is_meant))
                    }
                    Err(unreadable) => problem = unreadable,
                }
            }
            let objects = |one: &Found| one.references.iter().map(|it| it.child).collect::<FxHashSet<_>>();
            let is_spread =
                |one: &Found| !names_many(&text) && objects(one).len() > 1 && one.references[0].hop != Hop::Hidden;
            match &found[..] {
                [] => {}
                [first, rest @ ..]
                    if !is_spread(first) && rest.iter().all(|other| objects(other) == objects(first)) =>
                {
                    return Ok(found.swap_remove(0));
                }
                several => return Err(self.ambiguous(typed, several)),
            }
        }
        Err(problem)
    }

    fn ambiguous(&self, typed: &str, several: &[Found]) -> Problem {
        let ids: Vec<_> = several.iter().take(3).map(|one| format!("`{}`", self.heap.roots[one.root].id)).collect();
        Problem::invalid(format!(
            "{:?} could mean several objects, in {}. Give the row's id, which `vramscope holders --json` shows.",
            clip(typed, 80),
            ids.join(" and ")
        ))
    }

    fn starting<'t, N: AsRef<str>>(&self, text: &'t str, name: impl Fn(usize) -> Option<N>) -> Vec<Start<'t>> {
        let rest = |root: usize| {
            text.strip_prefix(name(root)?.as_ref()).filter(|rest| rest.is_empty() || rest.starts_with(['.', '[', ' ']))
        };
        (0..self.heap.roots.len()).filter_map(|root| Some((root, None, rest(root)?))).collect()
    }

    fn by_id<'t>(&self, text: &'t str) -> Vec<Start<'t>> {
        let mut starts = self.starting(text, |root| {
            Some(&self.heap.roots[root].id).filter(|id| id.key().is_some()).map(ToString::to_string)
        });
        starts.sort_by_key(|(.., rest)| rest.len());
        starts.into_iter().take(1).collect()
    }

    fn by_name<'t>(&self, text: &'t str) -> Vec<Start<'t>> {
        let mut starts = self.starting(text, |root| Some(&self.heap.roots[root].name));
        starts.extend(self.starting(text, |root| match &self.heap.roots[root].id {
            HolderId::Cache(function) => Some(function.clone()),
            id => id.key().is_none().then(|| id.to_string()),
        }));
        starts
    }

    /// A global of the user's without its module, or a variable of a running function, with or without that function.
    fn by_short_name<'t>(&self, text: &'t str) -> Vec<Start<'t>> {
        let roots = &self.heap.roots;
        let is_users_global = |root: &usize| roots[*root].kind() == HolderKind::Global && roots[*root].binding.is_users;
        let mut starts =
            self.starting(text, |root| Some(roots[Some(root).filter(is_users_global)?].id.key()?.rsplit_once('.')?.1));
        let (word, rest) = split_word(text);
        let (local, rest) = match rest.strip_prefix("() → ").or_else(|| rest.strip_prefix("().")).map(split_word) {
            Some((name, rest)) => (Accessor::Local(Some(word.into()), name.into()), rest),
            None => (Accessor::Local(None, word.into()), rest),
        };
        // As in the id of a task that has ended.
        let is_id = rest.starts_with(':');
        let running = (0..roots.len())
            .filter(|_| !is_id)
            .filter(|root| matches!(roots[*root].kind(), HolderKind::Thread | HolderKind::Task));
        starts.extend(running.map(|root| (root, Some(local.clone()), rest)));
        starts
    }

    /// Whether the path starts with a bare name that only a library's running function has.
    fn starts_in_library(&self, root: usize, steps: &[Accessor]) -> bool {
        let Some(first @ Accessor::Local(None, _)) = steps.first() else { return false };
        let mut named = self.heap.roots[root].entries.iter().filter(|(hop, _)| first.matches(hop)).peekable();
        named.peek().is_some() && named.all(|(_, node)| self.heap.library_locals.contains(&(root, *node)))
    }

    /// Goes on from an object that was reached in a way which the graph does not have, as by a weak reference.
    pub fn follow_from(&self, root: usize, object: Node, steps: &[Accessor]) -> Option<Found> {
        let mut references = vec![Reference { owner: NONE, parent: NONE, hop: Hop::Every, child: object }];
        let mut ancestors = FxHashSet::default();
        for step in steps {
            references = self.advance(&references, step, false, &ancestors);
            ancestors.extend(references.iter().flat_map(|one| [one.owner, one.parent]));
        }
        (!references.is_empty()).then(|| Found { root, references: references.into(), ancestors })
    }

    /// `None` if nothing that holds memory is there.
    pub fn follow(&self, root: usize, steps: &[Accessor]) -> Option<Found> {
        let entry =
            |(hop, child): &(Hop, Node)| Reference { owner: NONE, parent: NONE, hop: hop.clone(), child: *child };
        let mut references = Rc::new(self.heap.roots[root].entries.iter().map(entry).collect::<Vec<_>>());
        let mut ancestors = FxHashSet::default();
        for (at, step) in steps.iter().enumerate() {
            let key = (root, steps[..=at].to_vec());
            let known = self.known.borrow().get(&key).cloned();
            references = known.unwrap_or_else(|| Rc::new(self.advance(&references, step, at == 0, &ancestors)));
            self.known.borrow_mut().insert(key, references.clone());
            ancestors.extend(references.iter().flat_map(|one| [one.owner, one.parent]));
        }
        (!references.is_empty()).then_some(Found { root, references, ancestors })
    }

    fn advance(
        &self,
        from: &[Reference],
        step: &Accessor,
        is_first: bool,
        ancestors: &FxHashSet<Node>,
    ) -> Vec<Reference> {
        let (mut next, mut seen) = (Vec::new(), FxHashSet::default());
        for start in from {
            if !is_first || start.hop.is_silent() {
                self.step_from(start, step, &mut seen, &mut next);
            }
            if is_first && step.matches(&start.hop) {
                next.push(start.clone());
            }
        }
        // The user's own variable comes before a library's of the same name.
        let is_users = |one: &Reference| !self.heap.library_locals.iter().any(|(_, node)| *node == one.child);
        if is_first && matches!(step, Accessor::Local(None, _)) && next.iter().any(is_users) {
            next.retain(is_users);
        }
        match step {
            Accessor::Weights => self.below(from, ancestors, &self.heap.weights, Hop::Every),
            Accessor::Attribute(name) if next.is_empty() && ["grad", "gradients"].contains(&&**name) => {
                self.below(from, ancestors, &self.heap.gradients, Hop::Attribute("grad".into()))
            }
            _ => next,
        }
    }

    /// Adds the references that match `step`, of the start's object and of what lies behind hops that nobody writes.
    fn step_from(&self, start: &Reference, step: &Accessor, seen: &mut FxHashSet<Node>, next: &mut Vec<Reference>) {
        let is_table = matches!(start.hop, Hop::Attributes | Hop::Table { .. });
        let mut open = vec![(if is_table { start.owner } else { start.child }, start.child, start.hop.clone())];
        while let Some((owner, parent, before)) = open.pop() {
            if !seen.insert(parent) {
                continue;
            }
            let from_end = match step {
                Accessor::Index(index @ ..0) => {
                    self.namer.length(parent).map(|length| Accessor::Index(length as i64 + index))
                }
                _ => None,
            };
            let is_members = matches!(&before, Hop::Table { name, .. } if name == "_modules");
            for (child, hop) in self.namer.all_hops(parent, &self.children(parent)) {
                let hop = hop.after(Some(&before));
                if hop.is_silent() {
                    let is_table = matches!(hop, Hop::Attributes | Hop::Table { .. });
                    open.push((if is_table { owner } else { child }, child, hop.clone()));
                }
                let is_hidden =
                    || matches!(step, Accessor::Attribute(name) if self.namer.is_hidden_by_property(owner, name));
                let is_named = from_end.as_ref().unwrap_or(step).matches(&hop) && !is_hidden();
                if is_named || (is_members && *step == Accessor::Every) {
                    next.push(Reference { owner, parent, hop, child });
                }
            }
        }
    }

    fn children(&self, parent: Node) -> Vec<Node> {
        let objects = self.graph.successors(parent).iter().filter(|node| (**node as usize) < self.heap.node_count);
        let mut children: Vec<Node> = objects.copied().collect();
        children.sort_unstable();
        children.dedup();
        children
    }

    /// Those of `edges` that are reached from the references' objects.
    fn below(
        &self,
        from: &[Reference],
        ancestors: &FxHashSet<Node>,
        edges: &FxHashSet<(Node, Node)>,
        hop: Hop,
    ) -> Vec<Reference> {
        let mut reached = FxHashSet::default();
        let enter = |node| !ancestors.contains(&node) && !self.heap.in_graph.contains(&node) && reached.insert(node);
        self.graph.flood(from.iter().map(|one| one.child), enter);
        let reference = |&(parent, child): &(Node, Node)| Reference { owner: parent, parent, hop: hop.clone(), child };
        edges.iter().filter(|(parent, _)| reached.contains(parent)).map(reference).collect()
    }

    /// The part that a row's id would name.
    pub fn of_row(&self, root: usize, path: &str) -> Option<Found> {
        self.follow(root, &parse(path).ok()?)
    }
}

/// A root, a step that its name stands for too, and the rest of the text.
type Start<'t> = (usize, Option<Accessor>, &'t str);

/// Whether the path is meant to name many objects.
fn names_many(text: &str) -> bool {
    text.contains(['*', ':'])
        || ["()", ".grad", ".gradients"].iter().any(|ending| text.ends_with(ending))
        || text.contains(".keys()")
}
