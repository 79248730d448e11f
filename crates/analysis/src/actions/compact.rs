//! `compact`: moves live tensors together, so that the segments which they pinned can be returned.

use rustc_hash::FxHashSet;
use vramscope_protocol::{
    action::{Action, Step, StepKind},
    holder::{HolderKind, Loss},
    holder_id::HolderId,
    map::Block,
    problem::{Problem, Result},
    pytorch::DEFAULT_LARGE_SEGMENT,
};

use super::{Definition, Offered, ProbeAction, Runs, Timing};
use crate::{
    heap::Roots,
    plans::{MemoryState, planner::Planner, repack::repack},
};

pub const DEFINITION: Definition = Definition {
    command: "compact",
    label: "Compact",
    summary: "Move live tensors together to free stranded memory",
    example: "4121 --device 1",
    asks: true,
    takes_holders: false,
    needs_gpu: true,
    is_deleting: false,
    destroys: true,
    loss_notice: Some("Your variables are kept."),
    runs: Runs::InProbe(ProbeAction {
        timing: Timing::StepEnd,
        always_collects: true,
        offered: Offered::OnGpus,
        concerned: |named, _| named,
        plan,
        is_essential,
    }),
};

fn plan(planner: &mut Planner, _: &Roots) -> Result<()> {
    let MemoryState { search, conditions, segments, .. } = planner.now;
    if let Some(hazard) = conditions.lock_hazard.as_ref().or(conditions.no_segments.as_ref()) {
        return Err(Problem::refused(hazard));
    }
    if conditions.graphs || conditions.process_group {
        let (what, fix) = match conditions.graphs {
            true => ("A CUDA graph", "Delete the graph first"),
            false => ("A process group", "Call torch.distributed.destroy_process_group() first"),
        };
        return Err(Problem::refused(format!(
            "{what} exists, and may point at the tensors that would move. {fix}, or start the program with \
                 PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
        )));
    }
    if let Some(why) = conditions.why_addresses_must_stay() {
        return Err(Problem::refused(format!("{why} Nothing was moved.")));
    }
    if let Some(thread) = &search.other_thread {
        return Err(Problem::refused(format!(
            "The {thread} is running, and may use a tensor that is being moved. Wait for the thread to finish."
        )));
    }
    planner.clear_workspaces();
    // Another thread may use its tensors at any moment.
    let busy = search.roots(|holder, _| holder.kind == HolderKind::Thread && holder.id != HolderId::main_thread());
    let movable = search.allocations.iter().filter(|a| a.movable && !search.is_held_by(a, &busy));
    let movable: FxHashSet<u64> = movable.map(|allocation| allocation.address).collect();
    let is_gone = |block: &Block| planner.gone.contains(&block.address);
    let large = conditions.large_segment_bytes.unwrap_or(DEFAULT_LARGE_SEGMENT);
    let plans: Vec<_> = segments.iter().map(|s| repack(s, large, is_gone, |b| movable.contains(&b.address))).collect();

    let moved: u64 = plans.iter().map(|plan| plan.moved_bytes).sum();
    let what = "Raw pointers, such as a saved data_ptr(), into the tensors that move".into();
    planner.add_loss(Loss { id: HolderId::Pointers, what, size_bytes: Some(moved), ..Loss::default() });
    let useless = (moved == 0).then(|| "Moving the movable tensors would free nothing.".into());
    let task = planner.add_unless(StepKind::Compact, Some(plans.iter().map(|plan| plan.freed_bytes).sum()), useless);
    task.holders = vec![HolderId::Pointers];
    task.addresses = plans.into_iter().flat_map(|plan| plan.addresses).collect();
    Ok(())
}

/// Where moving would free nothing, skipping the move is what was asked for.
fn is_essential(step: &Step, report: &Action) -> bool {
    step.step == StepKind::Compact && (step.predicted_bytes != Some(0) || report.lacks_main_thread())
}
