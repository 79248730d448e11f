//! `reclaim`: frees all that no variable needs.

use std::collections::BTreeSet;

use vramscope_protocol::{
    action::{Action, Step, StepKind},
    holder::HolderKind,
    problem::Result,
};

use super::{Definition, Offered, ProbeAction, Runs, Timing};
use crate::{
    heap::{ReleasedBy, Roots, SearchResult},
    plans::{MemoryState, planner::Planner},
};

pub const DEFINITION: Definition = Definition {
    command: "reclaim",
    label: "Reclaim",
    summary: "Free what only errors, outputs, garbage or caches hold. Variables are kept",
    example: "4121 --dry-run",
    asks: true,
    takes_holders: false,
    needs_gpu: false,
    is_deleting: false,
    destroys: true,
    loss_notice: Some(
        "Your variables are kept. Outputs that held GPU memory are gone, and so are the variables inside stored errors.",
    ),
    runs: Runs::InProbe(ProbeAction {
        timing: Timing::SafePoint,
        always_collects: true,
        offered: Offered::OnEveryDevice,
        concerned: |_, search| concerned(search),
        plan: |planner, _| plan(planner, ReleasedBy::Reclaim),
        is_essential,
    }),
};

fn history(search: &SearchResult) -> Roots {
    search.roots(|holder, _| holder.kind.is_history())
}

pub(super) fn concerned(search: &SearchResult) -> Roots {
    history(search).into_iter().chain(search.stored_errors).collect()
}

pub(super) fn plan(planner: &mut Planner, action: ReleasedBy) -> Result<()> {
    let MemoryState { search, conditions, segments, .. } = planner.now;
    let mut forgotten = history(search);
    forgotten.extend(planner.stored_errors(&forgotten));
    planner.lose(StepKind::Forget, &forgotten, |_| true);
    planner.name_spared_frames();
    planner.release_resources(&planner.resources_for(action), action == ReleasedBy::Reclaim);
    if !segments.is_empty() {
        planner.clear_workspaces();
        let unknown = conditions.hidden_caches || planner.now.unexplained_bytes() > 0;
        let step = &mut planner.add(StepKind::ClearCaches, (!unknown).then_some(0)).step;
        step.note = match conditions.graphs {
            true => Some("PyTorch's FFT plans and autocast cache are kept, because a CUDA graph may use them.".into()),
            false if conditions.lock_hazard.is_some() => Some("PyTorch's caches are kept for the same reason.".into()),
            false => unknown.then(|| "The libraries do not report the size of these caches.".into()),
        };
        let costs: BTreeSet<_> = conditions.cache_notes.iter().cloned().collect();
        step.note = step.note.take().into_iter().chain(costs).reduce(|before, cost| format!("{before} {cost}"));
        planner.release_pools();
        planner.shrink_driver();
    }
    let listed = planner.list(&search.of_kind(HolderKind::Orphan), |_| {});
    if let Some(at) = listed.first() {
        let task = planner.release(StepKind::FreeOrphans, Roots::from_iter([*at]));
        let orphans = &search.holders[*at];
        task.collects = true;
        task.holders = vec![orphans.id.clone()];
        task.addresses = orphans.blocks.clone();
    }
    Ok(())
}

/// Any one step may be skipped, as long as something was freed or taken.
pub(super) fn is_essential(step: &Step, report: &Action) -> bool {
    let freed = if report.dry_run { report.predicted_bytes } else { report.freed_bytes };
    let had_no_effect = report.losses.is_empty() && freed.unwrap_or(0) == 0;
    had_no_effect && matches!(step.step, StepKind::Collect | StepKind::Forget | StepKind::Reset | StepKind::FreeOrphans)
}
