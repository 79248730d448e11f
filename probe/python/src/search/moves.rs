//! Finds the tensors that `offload` or `compact` moves. A view or a pointer that has come since the plan would be left
//! with the old memory, so these two walk the heap again, just before the move.

use rustc_hash::{FxHashMap, FxHashSet};
use vramscope_analysis::{
    heap::{Array, graph::Node},
    plans::{CHANGED, NOT_FOUND, Task},
};
use vramscope_probe::Spared;
use vramscope_protocol::{action::StepKind, holder_id::HolderId};

use super::{kinds::Role, raw::Object, roots::Rooted, shown::Shown, walk::Walk};

const PART_CHANGED: &str = "Some tensors were not moved, because the program changed them during the move. Try again.";
const THREAD_STARTED: &str = "Another thread has started, and may use a tensor that is being moved.";

fn spare(holders: &[HolderId], reason: &'static str) -> Spared {
    Spared { holders: holders.into(), reason }
}

/// For each storage that is to move, all the tensors on it. One that this walk missed would keep the old memory, and
/// silently stop sharing its values.
pub fn tensors<'py>(walk: &Walk<'_, 'py>, task: &Task, shown: Option<&Shown>) -> (Vec<Vec<Object<'py>>>, Vec<Spared>) {
    let is_compact = task.step.step == StepKind::Compact;
    if !walk.is_whole() || (is_compact && walk.other_thread.is_some()) {
        return (Vec::new(), vec![spare(&task.holders, if walk.is_whole() { THREAD_STARTED } else { NOT_FOUND })]);
    }
    let rooted = Rooted::new(walk);
    let new = shown.filter(|_| !is_compact).map(|shown| shown.new_arrays(walk));
    let new: FxHashSet<Node> = new.into_iter().flatten().collect();
    let mut by_address: FxHashMap<u64, Vec<&Array>> = FxHashMap::default();
    for array in &rooted.heap.arrays {
        by_address.entry(array.address).or_default().push(array);
    }
    let can_move = |a: &&Array| a.movable && walk.role(a.node) == Role::Tensor && !new.contains(&a.node);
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
