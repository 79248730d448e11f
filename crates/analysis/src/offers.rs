//! What each action would free now, and the safe action for each holder. Both come from the plans that would be run, so
//! nothing is advised that this process would skip.

use rustc_hash::FxHashMap;
use vramscope_protocol::{
    MIB,
    action::StepKind,
    action_kind::ActionKind,
    holder::{Holder, HolderKind, Offer, Remedy},
    holder_id::HolderId,
};

use crate::{
    actions::plan_action,
    heap::Roots,
    plans::{MemoryState, Moment, Plan},
};

fn plan(action: ActionKind, now: &MemoryState, moment: Moment) -> Option<Plan> {
    plan_action(action, &Roots::default(), &|_| true, now, moment).ok()
}

/// Whether `reclaim` would free less if the main thread were blocked.
pub fn depends_on_main_thread(now: &MemoryState) -> bool {
    now.conditions.thread_bound.is_some()
        || plan(ActionKind::Reclaim, now, Moment::Interrupted).is_some_and(|plan| plan.wants_main_thread)
}

/// `None` if the action would be refused, or cannot be sized.
pub fn offer(action: ActionKind, now: &MemoryState, moment: Moment) -> Option<Offer> {
    let plan = plan(action, now, moment).filter(|_| now.unknown.is_none())?;
    let clears_caches = plan.tasks.iter().any(|it| it.step.step == StepKind::ClearCaches && it.step.skipped.is_none());
    // What has no object beside a graph or a process group is usually theirs, and so is what outlasted a clearing.
    let is_explained = now.conditions.graphs || now.conditions.process_group || now.conditions.lock_hazard.is_some();
    let may_free_more = clears_caches && !is_explained && now.unexplained_bytes() >= now.uncleared_bytes + MIB;
    Some(Offer { action, predicted_bytes: plan.predicted_bytes(), may_free_more })
}

/// Gives each holder that `reclaim` would free its `best_remedy`, and withdraws what this process would skip.
pub fn advise(holders: &mut [Holder], now: &MemoryState, moment: Moment) {
    let mut freed: FxHashMap<&HolderId, u64> = FxHashMap::default();
    let tasks = plan(ActionKind::Reclaim, now, moment).map(|plan| plan.tasks).unwrap_or_default();
    for allocation in tasks.iter().flat_map(|task| &task.frees).map(|at| &now.search.allocations[*at]) {
        if let Some(holder) = now.search.retainer(allocation) {
            *freed.entry(&holder.id).or_default() += allocation.size_bytes;
        }
    }
    for holder in holders {
        holder.best_remedy = freed.get(&holder.id).map(|bytes| Remedy {
            action: ActionKind::Reclaim,
            part: String::new(),
            size_bytes: holder.retained_bytes.min(*bytes),
            keeps_weights: true,
        });
        if holder.kind == HolderKind::Resource && moment.forbids(StepKind::Release, &now.conditions).is_some() {
            (holder.droppable, holder.drop_losses, holder.prevention) = Default::default();
        }
    }
}
