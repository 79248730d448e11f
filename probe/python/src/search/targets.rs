//! Finds the objects that a step applies to. The program may have run since the plan, so each is checked again.

use pyo3::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};
use vramscope_analysis::{
    heap::{AUTOGRAD_CYCLES, Array, Removal, graph::Node},
    plans::{CHANGED, GONE, IN_USE, NOT_FOUND, Task},
};
use vramscope_probe::{Named, Spared};
use vramscope_protocol::action::StepKind;

use super::{
    edits::{Editor, ITERATED},
    inspector::Inspector,
    kinds::Role,
    parts::{NEW_ENTRIES, Parts},
    raw::Object,
    removal::{Cut, Method},
    roots::Rooted,
    shown::Shown,
    walk::Walk,
};
use crate::enum_names::wire_name;

const PART_CHANGED: &str = "Some tensors stayed, as the program changed them meanwhile. Ask again.";
const THREAD_STARTED: &str = "Another thread has started, and may use a tensor while it moves.";

/// The arguments of one call in `vramscope._release`: its name, the holder's id, an object, and what to take from that.
pub type Release = (String, String, Py<PyAny>, Vec<Py<PyAny>>);

fn spare(holders: &[String], reason: &'static str) -> Spared {
    Spared { holders: holders.into(), reason }
}

/// The calls that make the task's holders let go.
pub fn releases(walk: &Walk, task: &Task, named: Option<Named>, shown: Option<&Shown>) -> (Vec<Release>, Vec<Spared>) {
    let mut rooted = Rooted::new(walk);
    let new = shown.map(|shown| shown.mark_changes(walk, &mut rooted)).unwrap_or_default();
    let is_new = rooted.leading_to(&new, &FxHashSet::default());
    let mut heap = std::mem::take(&mut rooted.heap);
    let inspector = Inspector::new(Editor::new(walk, &rooted, &heap.roots));
    let parts = named.map(|named| Parts::separate(&inspector, &mut heap, &named, &new)).unwrap_or_default();
    let freed: FxHashSet<u64> = task.addresses.iter().copied().collect();
    let freed = walk.arrays.iter().filter(|array| freed.contains(&array.address));
    let frees = rooted.leading_to(&freed.map(|array| array.node).collect::<Vec<_>>(), &FxHashSet::default());
    let object = |node: Node| walk.objects[node as usize].clone().unbind();

    let (mut releases, mut spared) = (Vec::new(), Vec::new());
    for id in &task.holders {
        let mut leave = |reason| spared.push(spare(std::slice::from_ref(id), reason));
        let Some((at, root)) = heap.roots.iter().enumerate().find(|(_, root)| root.id == *id) else {
            leave(match id.strip_prefix("part:").and_then(|typed| parts.roots.get(typed)) {
                _ if !walk.is_whole => NOT_FOUND,
                Some(Err(problem)) if !problem.is_not_found() => IN_USE,
                _ => GONE,
            });
            continue;
        };
        let release = |method, target, parts| (method, id.clone(), target, parts);
        match &root.binding.removal {
            _ if id == AUTOGRAD_CYCLES => {
                releases
                    .extend(root.entries.iter().map(|(_, node)| release("detach".into(), object(*node), Vec::new())));
            }
            _ if root.binding.is_changed => leave(CHANGED),
            Removal::Unsafe | Removal::Resource(_) => leave(CHANGED),
            Removal::Part(_) => {
                releases.extend(parts.changes[id].0.iter().filter(|change| !change.entries.is_empty()).map(|change| {
                    let keys = change.entries.iter().map(|entry| entry.key.clone().unbind());
                    release(wire_name(change.way), change.target.clone().unbind(), keys.collect())
                }))
            }
            Removal::Whole => releases.extend(rooted.slots[at].iter().map(|slot| {
                let parts = slot.key.iter().map(|key| key.clone().unbind()).chain([object(slot.value)]);
                release(wire_name(root.kind), slot.container.clone().unbind(), parts.collect())
            })),
            Removal::InPlace(_) if rooted.cuts[&at].iter().any(|cut| rooted.is_iterated(walk, cut.container)) => {
                leave(ITERATED);
            }
            Removal::InPlace(_) => {
                let any = |flags: &[bool], nodes: &[Node]| nodes.iter().any(|node| flags[*node as usize]);
                let (before, mut has_new) = (releases.len(), false);
                for Cut { method, container, entries } in &rooted.cuts[&at] {
                    has_new |= entries.iter().any(|(_, through)| any(&is_new, through));
                    let going = entries.iter().filter(|(_, through)| any(&frees, through) && !any(&is_new, through));
                    let going: Vec<_> = going.map(|(key, _)| key.clone().unbind()).collect();
                    let is_whole = matches!(method, Method::ClearCache | Method::CutTraceback);
                    if !going.is_empty() || (is_whole && frees[*container as usize]) {
                        releases.push(release(wire_name(method), object(*container), going));
                    }
                }
                match releases.len() == before {
                    true => leave(CHANGED),
                    false => spared.extend(has_new.then(|| spare(&[], NEW_ENTRIES))),
                }
            }
        }
    }
    (releases, spared)
}

/// For each storage that is to move, all the tensors on it. One that this walk missed would keep the old memory, and
/// silently stop sharing its values.
pub fn tensors<'py>(walk: &Walk<'_, 'py>, task: &Task, shown: Option<&Shown>) -> (Vec<Vec<Object<'py>>>, Vec<Spared>) {
    let is_compact = task.step.step == StepKind::Compact;
    if !walk.is_whole || (is_compact && walk.other_thread.is_some()) {
        return (Vec::new(), vec![spare(&task.holders, if walk.is_whole { THREAD_STARTED } else { NOT_FOUND })]);
    }
    let rooted = Rooted::new(walk);
    let new = shown.filter(|_| !is_compact).map(|shown| shown.new_arrays(walk));
    let new: FxHashSet<Node> = new.into_iter().flatten().collect();
    let mut by_address: FxHashMap<u64, Vec<&Array>> = FxHashMap::default();
    for array in &rooted.heap.arrays {
        by_address.entry(array.address).or_default().push(array);
    }
    let can_move = |a: &&Array| {
        a.movable && (is_compact || !a.is_in_use) && walk.role(a.node) == Role::Tensor && !new.contains(&a.node)
    };
    let group = |address: &u64| {
        let arrays = by_address.get(address).filter(|arrays| arrays.iter().all(can_move))?;
        Some(arrays.iter().map(|array| walk.objects[array.node as usize].clone()).collect())
    };
    let groups: Vec<_> = task.addresses.iter().filter_map(group).collect();
    let spared = match groups.len() {
        0 => Some(spare(&task.holders, CHANGED)),
        count => (count < task.addresses.len()).then(|| spare(&[], PART_CHANGED)),
    };
    (groups, spared.into_iter().collect())
}
