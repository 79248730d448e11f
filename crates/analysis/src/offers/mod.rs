//! What each action would free now, and the safe action for each holder. Both come from the plans that would be run, so
//! nothing is advised that this process would skip.

mod swap;

use rustc_hash::{FxHashMap, FxHashSet};
use vramscope_protocol::{
    MIB,
    action::StepKind,
    action_kind::ActionKind,
    holder::{Holder, HolderKind, Offer, Part, Remedy},
    holder_id::HolderId,
};

use crate::{
    actions::plan_action,
    heap::Roots,
    plans::{Agreed, MemoryState, Moment, Plan},
};

fn plan(action: ActionKind, now: &MemoryState, moment: Moment) -> Option<Plan> {
    plan_action(action, &Roots::default(), Agreed::EVERYTHING, now, moment).ok()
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
    Some(Offer { action, predicted_bytes: plan.predicted_bytes(), may_free_more, part: None })
}

/// Gives each holder that `reclaim` or `swap` would free its `best_remedy`, and withdraws what this process would skip.
pub fn advise(holders: &mut [Holder], now: &MemoryState, moment: Moment) {
    let reclaim = plan(ActionKind::Reclaim, now, moment).unwrap_or_default();
    let mut freed: FxHashMap<&HolderId, u64> = FxHashMap::default();
    for allocation in reclaim.tasks.iter().flat_map(|task| &task.frees).map(|at| &now.search.allocations[*at]) {
        if let Some(holder) = now.search.retainer(allocation) {
            *freed.entry(&holder.id).or_default() += allocation.size_bytes;
        }
    }
    // A freed block stays with its allocator if it is in an arena, or beside a live block.
    let returned = now.unknown.is_none().then(|| reclaim.predicted_bytes().saturating_sub(now.cached_bytes));
    let is_in_arena = now.arena_test();
    let outside_arenas = now.search.allocations.iter().filter(|allocation| !is_in_arena(&allocation.library));
    let can_return: FxHashSet<_> = outside_arenas.filter_map(|one| Some(&now.search.retainer(one)?.id)).collect();
    let can_offload = now.conditions.why_addresses_must_stay().is_none();
    for holder in &mut *holders {
        holder.best_remedy = freed.get(&holder.id).map(|bytes| Remedy {
            action: ActionKind::Reclaim,
            part: String::new(),
            size_bytes: holder.retained_bytes.min(*bytes).min(returned.unwrap_or(u64::MAX)),
            keeps_weights: true,
        });
        if !can_return.contains(&holder.id) && holder.retained_bytes > 0 {
            return_nothing(&mut holder.remedies, holder.parts.iter_mut().chain(&mut holder.main_part).collect());
        }
        if holder.kind == HolderKind::Resource && moment.forbids(StepKind::Release, &now.conditions).is_some() {
            (holder.droppable, holder.drop_losses, holder.prevention) = Default::default();
        }
        holder.offloadable &= can_offload;
        retain_remedies(holder, &|remedy| remedy.action != ActionKind::Offload || can_offload);
    }
    swap::advise(holders, now);
}

fn retain_remedies(holder: &mut Holder, is_kept: &dyn Fn(&Remedy) -> bool) {
    fn in_part(part: &mut Part, is_kept: &dyn Fn(&Remedy) -> bool) {
        part.remedies.retain(is_kept);
        part.parts.iter_mut().for_each(|below| in_part(below, is_kept));
    }
    holder.parts.iter_mut().chain(&mut holder.main_part).for_each(|part| in_part(part, is_kept));
}

fn return_nothing(remedies: &mut [Remedy], parts: Vec<&mut Part>) {
    remedies.iter_mut().for_each(|remedy| remedy.size_bytes = 0);
    parts.into_iter().for_each(|part| return_nothing(&mut part.remedies, part.parts.iter_mut().collect()));
}
