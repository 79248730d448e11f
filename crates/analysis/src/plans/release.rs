//! The steps that have libraries and the driver let go of what they keep.

use rustc_hash::FxHashSet;
use vramscope_protocol::{action::StepKind, holder::HolderKind, map::BlockState};

use super::{CHANGED, MemoryState, planner::Planner};
use crate::heap::{Allocation, ReleasedBy, Resource, Roots};

/// An arena rounds each allocation up to this.
const ARENA_ALIGNMENT: u64 = 256;

impl<'a> Planner<'a> {
    fn resource(&self, root: usize) -> Option<&'a Resource> {
        self.now.conditions.resources.iter().find(|resource| resource.id == self.now.search.holders[root].id)
    }

    /// The resources that hold memory, and that this action releases by itself.
    pub(crate) fn resources_for(&self, action: ReleasedBy) -> Roots {
        let all = self.now.search.of_kind(HolderKind::Resource).into_iter();
        all.filter(|at| self.resource(*at).is_some_and(|one| one.released_by <= action && !one.is_in_use)).collect()
    }

    /// `is_implied` says that releasing them is just what the action is for.
    pub(crate) fn release_resources(&mut self, roots: &Roots, is_implied: bool) {
        if roots.is_empty() {
            return;
        }
        let search = &self.now.search;
        let resources = &self.now.conditions.resources;
        let listed = self.list(roots, |loss| {
            loss.is_beyond_request &= !is_implied;
            loss.size_bytes.take_if(|_| resources.iter().any(|it| it.id == loss.id && it.is_unsized()));
        });
        if listed.is_empty() {
            self.add_unless(StepKind::Release, Some(0), Some(CHANGED.into()));
            return;
        }
        let blocks = self.now.segments.iter().flatten().flat_map(|segment| &segment.blocks);
        let live: FxHashSet<_> =
            blocks.filter(|block| block.state == BlockState::InUse).map(|block| block.address).collect();
        let mut predicted = Some(0);
        for (at, resource) in listed.iter().filter_map(|at| Some((*at, self.resource(*at)?))).collect::<Vec<_>>() {
            // A CUDA graph's tensors may point into the free part of its pool, which its gain has already.
            let is_real = |array: &&Allocation| resource.outside_bytes == 0 || live.contains(&array.address);
            let arrays = self.free(search.freed_by(&Roots::from_iter([at])).filter(is_real));
            predicted = predicted.zip(resource.gain_bytes).map(|(sum, gain)| sum + arrays + gain);
        }
        let task = self.add(StepKind::Release, predicted);
        (task.holders, task.collects) = (listed.iter().map(|at| search.holders[*at].id.clone()).collect(), true);
    }

    /// Those arenas in which the steps so far leave nothing.
    pub(crate) fn release_pools(&mut self) {
        let MemoryState { segments, search, conditions, .. } = self.now;
        let listed: Vec<&str> = segments.iter().flatten().map(|segment| &*segment.library).collect();
        let mut predicted = 0;
        for library in &conditions.releasable_pools {
            let own = || segments.iter().flatten().filter(|segment| segment.library == *library);
            let gone = search.allocations.iter().filter(|one| self.gone.contains(&one.address));
            let inside = gone.filter(|one| one.library == *library || !listed.contains(&&*one.library));
            let freed =
                inside.map(|one| one.piece_bytes().next_multiple_of(ARENA_ALIGNMENT) * one.addresses().count() as u64);
            if freed.sum::<u64>() >= own().map(|segment| segment.live_bytes()).sum() {
                predicted += own().map(|segment| segment.size_bytes).sum::<u64>();
            }
        }
        if !conditions.releasable_pools.is_empty() {
            let busy = search
                .other_thread
                .as_ref()
                .map(|_| "Another thread is running, and may allocate from the pool.".into());
            self.add_unless(StepKind::ReleasePools, Some(predicted), busy).step.note =
                (predicted == 0).then(|| "A pool can be released only when it is empty.".into());
        }
    }

    pub(crate) fn shrink_driver(&mut self) {
        let conditions = &self.now.conditions;
        for (kind, bytes) in
            [(StepKind::TrimGraphs, conditions.graph_bytes), (StepKind::ShrinkStacks, conditions.stack_bytes)]
        {
            if bytes > 0 {
                self.add(kind, Some(bytes));
            }
        }
    }
}
