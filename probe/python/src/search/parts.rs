//! Makes a root of each part that a request names, and remembers how to let go of it.

use rustc_hash::{FxHashMap, FxHashSet};
use vramscope_analysis::actions::ActionInfo;
use vramscope_analysis::heap::{
    Binding, Heap, Removal, Root,
    graph::{Graph, NONE, Node},
    missing,
    parts::{Found, Resolver, separate},
    path::{Hop, MAX_PATH},
};
use vramscope_probe::Named;
use vramscope_protocol::{
    action_kind::ActionKind,
    holder_id::HolderId,
    problem::{Problem, Result},
    text::clip,
};

use super::{
    changes::{Changes, Way},
    inspector::Inspector,
    typed::Follower,
};

const NEW_ENTRIES: &str = "Entries that are new since the confirmation were left alone.";

#[derive(Default)]
pub struct Parts<'py> {
    /// For each text that is not just a holder's name, the root that stands for it.
    pub roots: FxHashMap<String, Result<usize>>,
    /// By that root.
    pub changes: FxHashMap<usize, Changes<'py>>,
    pub notes: Vec<String>,
}

impl<'py> Parts<'py> {
    /// `new` has the arrays that the question did not show.
    pub fn separate(inspector: &Inspector<'_, '_, 'py>, heap: &mut Heap, named: &Named, new: &[Node]) -> Self {
        let mut parts = Self::default();
        let typed = named.texts.iter().map(|typed| typed.trim()).collect::<FxHashSet<_>>().into_iter();
        let wanted: Vec<_> = typed.filter(|typed| is_part(heap, named.action, typed)).collect();
        if wanted.is_empty() {
            return parts;
        }
        let graph = Graph::new(heap.node_count, heap.edges.iter().copied());
        let resolver = &Resolver::new(heap, &graph, inspector);
        let follower = Follower { walk: inspector.editor.walk, rooted: inspector.editor.rooted, heap, resolver };
        let find = |typed| match resolver.find(typed) {
            Err(problem) if problem.is_not_found() => follower.find(typed),
            found => found,
        };
        let found: Vec<_> = wanted.into_iter().map(|typed| (typed, find(typed))).collect();
        for (typed, found) in found {
            let root = found.and_then(|found| match is_whole(&found) && named.action != ActionKind::Clear {
                // It is a whole holder under another spelling.
                true => Ok(found.root),
                false => parts.add(inspector, heap, &graph, (named.action, typed, &found), new),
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
        let (editor, owner) = (&inspector.editor, &heap.roots[found.root]);
        let name =
            typed.strip_prefix(&owner.id.to_string()).map_or(typed.into(), |path| format!("{}{path}", owner.name));
        let name = clip(&name, 2 * MAX_PATH);
        let part_of = Some(owner.id.clone());
        let mut binding =
            Binding { is_users: true, removal: Removal::Part(name.clone()), part_of, ..Binding::default() };
        let (mut cut, mut values) = (Vec::new(), found.references.iter().map(|one| one.child).collect::<Vec<_>>());
        if action == ActionKind::Offload {
            binding.offload_refusal = editor.check_offload(&found.references).err();
        } else if action.is_deleting() {
            let mut changes = editor.plan(action, &found.references).map_err(|why| refuse(action, &name, &why))?;
            binding.removal = Removal::Part(changes.describe(&name));
            let before = inspector.holding(changes.cut());
            // An entry that refers back to its owner has not changed because the owner has.
            let owners = found.ancestors.iter().copied().chain(before.iter().map(|(from, _)| *from)).collect();
            let is_new = editor.rooted.leading_to(new, &owners);
            for change in changes.0.iter_mut().filter(|change| !matches!(change.way, Way::ClearCache | Way::CallClear))
            {
                change.entries.retain(|entry| !entry.cut.targets().any(|to| is_new[to as usize]));
            }
            changes.0.retain(|change| !change.entries.is_empty());
            cut = inspector.holding(changes.cut());
            if before.is_empty() {
                return Err(missing(&format!("No entry of {name:?} holds memory on this device.")));
            } else if cut.is_empty() {
                (binding.is_changed, cut) = (true, before);
            } else if cut.len() < before.len() {
                self.notes.push(NEW_ENTRIES.into());
            }
            values = cut.iter().map(|(_, to)| *to).collect();
            self.changes.insert(heap.roots.len(), changes);
        }
        let entries = values.into_iter().map(|node: Node| (Hop::Every, node)).collect();
        let root = Root { id: HolderId::Part(typed.into()), name, binding, entries, ..Root::default() };
        Ok(separate(heap, graph, found, &cut, root))
    }
}

fn is_whole(found: &Found) -> bool {
    found.references.iter().all(|one| one.parent == NONE && one.hop == Hop::Hidden)
}

fn is_part(heap: &Heap, action: ActionKind, typed: &str) -> bool {
    use HolderId::*;
    let id = HolderId::from(typed);
    match heap.roots.iter().find(|root| root.id == id || root.name == typed) {
        _ if heap.resources.iter().any(|one| one.id == id || one.name == typed) => false,
        Some(root) => action == ActionKind::Clear && root.has_one_value(),
        None => !matches!(id, Joint(_) | Garbage | Workspaces | Orphans | NoObject | Shared),
    }
}

fn refuse(action: ActionKind, name: &str, why: &str) -> Problem {
    let verb = if action == ActionKind::Clear { "cleared" } else { "dropped" };
    Problem::refused(format!("`{name}` cannot be {verb}, so nothing was touched. {why}"))
}
