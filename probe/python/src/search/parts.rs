//! Makes a root of each part that a request names, and remembers how to let go of it.

use rustc_hash::{FxHashMap, FxHashSet};
use vramscope_analysis::heap::{
    Binding, Heap, Reference, Removal, Root,
    graph::{Graph, NONE, Node},
    parts::{Found, Resolver, separate},
    path::{Hop, MAX_PATH},
};
use vramscope_probe::Named;
use vramscope_protocol::{
    action_kind::ActionKind,
    holder::HolderKind,
    problem::{Problem, Result},
    text::clip,
};

use super::{
    changes::{Changes, Way},
    inspector::Inspector,
};

pub const NEW_ENTRIES: &str = "Entries that are new since the question were left alone.";

#[derive(Default)]
pub struct Parts<'py> {
    /// For each text that is not just a holder's name, the root that stands for it.
    pub roots: FxHashMap<String, Result<usize>>,
    /// By the id of that root.
    pub changes: FxHashMap<String, Changes<'py>>,
    pub notes: Vec<String>,
}

impl<'py> Parts<'py> {
    /// `new` has the arrays that the question did not show.
    pub fn separate(inspector: &Inspector<'_, '_, 'py>, heap: &mut Heap, named: &Named, new: &[Node]) -> Self {
        let mut parts = Self::default();
        let graph = Graph::new(heap.node_count, heap.edges.iter().copied());
        let resolver = Resolver::new(heap, &graph, inspector);
        let typed = named.texts.iter().map(|typed| typed.trim()).collect::<FxHashSet<_>>().into_iter();
        let is_resource = |typed: &str| heap.resources.iter().any(|one| one.id == typed || one.name == typed);
        let wanted = typed.filter(|typed| !is_resource(typed) && is_part(inspector, heap, named.action, typed));
        let found: Vec<_> = wanted.map(|typed| (typed, resolver.find(typed))).collect();
        for (typed, found) in found {
            let root = found.and_then(|found| {
                let action =
                    if is_whole(&found) && named.action == ActionKind::Drop { ActionKind::Clear } else { named.action };
                match named.action == ActionKind::Clear
                    || !is_whole(&found)
                    || (named.action == ActionKind::Drop && is_filled_meanwhile(inspector, heap, found.root))
                {
                    true => parts.add(inspector, heap, &graph, (action, typed, &found), new),
                    // It is a whole holder under another spelling.
                    false => Ok(found.root),
                }
            });
            parts.roots.insert(typed.into(), root);
        }
        parts
    }

    fn add(
        &mut self,
        inspector: &Inspector<'_, '_, 'py>,
        heap: &mut Heap,
        graph: &Graph,
        (action, typed, found): (ActionKind, &str, &Found),
        new: &[Node],
    ) -> Result<usize> {
        let owner = &heap.roots[found.root];
        let name = typed.strip_prefix(&owner.id).map_or(typed.into(), |path| format!("{}{path}", owner.name));
        let (id, name) = (format!("part:{typed}"), clip(&name, 2 * MAX_PATH));
        let mut binding = Binding { is_users: true, removal: Removal::Part(name.clone()), ..Binding::default() };
        let (mut cut, mut values) = (Vec::new(), found.references.iter().map(|one| one.child).collect::<Vec<_>>());
        if action != ActionKind::Offload {
            let refusal = |why| refuse(inspector, action, &name, found, why);
            let mut changes = inspector.editor.plan(action, found.root, &found.references).map_err(refusal)?;
            binding.removal = Removal::Part(changes.describe(&name));
            if changes.0.iter().any(|change| change.spares_entries) {
                self.notes.push(format!("The entries of {name} that running code may be about to read stay."));
            }
            let before = changes.cut();
            // An entry that refers back to its owner has not changed because the owner has.
            let owners = found.ancestors.iter().copied().chain(before.iter().map(|(from, _)| *from)).collect();
            let is_new = inspector.editor.rooted.leading_to(new, &owners);
            for change in changes.0.iter_mut().filter(|change| change.way != Way::ClearCache) {
                change.entries.retain(|entry| !entry.cut.targets().any(|to| is_new[to as usize]));
            }
            cut = changes.cut();
            if before.is_empty() {
                return Err(refusal(vramscope_analysis::plans::IN_USE));
            } else if cut.is_empty() {
                (binding.is_changed, cut) = (true, before);
            } else if cut.len() < before.len() {
                self.notes.push(NEW_ENTRIES.into());
            }
            values = cut.iter().map(|(_, to)| *to).collect();
            self.changes.insert(id.clone(), changes);
        }
        let entries = values.into_iter().map(|node: Node| (Hop::Every, node)).collect();
        let root = Root { id, kind: HolderKind::Variable, name, binding, entries, weak: false };
        Ok(separate(heap, graph, found, &cut, root))
    }
}

fn is_whole(found: &Found) -> bool {
    found.references.iter().all(|one| one.parent == NONE && one.hop == Hop::Hidden)
}

fn is_part(inspector: &Inspector, heap: &Heap, action: ActionKind, typed: &str) -> bool {
    const NOT_IN_GRAPH: [&str; 4] = ["garbage", "workspaces", "orphans", "no-object"];
    match heap.roots.iter().position(|root| root.id == typed || root.name == typed) {
        Some(root) => {
            action == ActionKind::Clear || (action == ActionKind::Drop && is_filled_meanwhile(inspector, heap, root))
        }
        None => !typed.starts_with("joint:") && !NOT_IN_GRAPH.contains(&typed),
    }
}

fn refuse(inspector: &Inspector, action: ActionKind, name: &str, found: &Found, why: &str) -> Problem {
    let (verb, other) =
        if action == ActionKind::Clear { ("cleared", ActionKind::Drop) } else { ("dropped", ActionKind::Clear) };
    let works =
        inspector.editor.plan(other, found.root, &found.references).is_ok_and(|changes| changes.action() == other);
    let fix = match (works, other) {
        (true, ActionKind::Clear) => "`clear` empties it in place.",
        (true, _) => "`drop` lets go of it.",
        _ => "`vramscope holders` says what would work.",
    };
    Problem::refused(format!("`{name}` cannot be {verb}, so nothing was touched. {why} {fix}"))
}

/// Whether it is a container that running code uses. A `drop` then empties it with the care that `clear` takes.
fn is_filled_meanwhile(inspector: &Inspector, heap: &Heap, at: usize) -> bool {
    let root = &heap.roots[at];
    let value = |(hop, child): &(Hop, Node)| Reference { owner: NONE, parent: NONE, hop: hop.clone(), child: *child };
    let values: Vec<_> = root.entries.iter().map(value).collect();
    root.binding.is_in_use
        && inspector.editor.plan(ActionKind::Clear, at, &values).is_ok_and(|changes| !changes.cut().is_empty())
}
