//! `offload`: moves the named holders' tensors to host RAM.

use vramscope_protocol::{
    action::StepKind,
    problem::{Problem, Result},
    text,
};

use super::{Definition, Offered, ProbeAction, Runs};
use crate::{
    heap::Roots,
    plans::{CHANGED, IN_USE, MemoryState, planner::Planner, why_missing},
};

pub const DEFINITION: Definition = Definition {
    command: "offload",
    label: "Offload",
    summary: "Turn the tensors of the named holders or parts into CPU tensors",
    example: "4121 model",
    asks: true,
    takes_holders: true,
    needs_gpu: true,
    is_deleting: true,
    destroys: false,
    loss_notice: Some("Some tensors are now on the CPU."),
    runs: Runs::InProbe(ProbeAction {
        needs_main_thread: true,
        needs_step_end: false,
        offered: Offered::ForEachHolder,
        concerned: |named, _| named,
        plan,
        is_essential: |step, _| step.step == StepKind::Offload,
    }),
};

fn plan(planner: &mut Planner, named: &Roots) -> Result<()> {
    let MemoryState { search, conditions, unknown, .. } = planner.now;
    if let Some((hazard, thread)) = conditions.lock_hazard.as_ref().zip(search.other_thread.as_ref()) {
        return Err(Problem::refused(format!("{hazard} The {thread} could be allocating. Let it finish first.")));
    }
    // What cannot move was on no question's list, and has not changed for being missing from it.
    let can_move = search.reached_by(named).iter().any(|(allocation, whole)| *whole && !allocation.is_in_use);
    let candidates = if can_move { named.clone() } else { Roots::default() };
    let listed = planner.list(&candidates, |holder| format!("{}: its tensors move to the CPU", holder.name));
    let reached = search.reached_by(&if can_move { listed.iter().copied().collect() } else { named.clone() });
    let (in_use, unused): (Vec<_>, Vec<_>) = reached.into_iter().partition(|(allocation, _)| allocation.is_in_use);
    let (moving, staying): (Vec<_>, Vec<_>) = unused.into_iter().partition(|(_, whole)| *whole);
    if !in_use.is_empty() {
        let bytes = text::size(in_use.iter().map(|(allocation, _)| allocation.size_bytes).sum());
        planner.plan.notes.push(format!("{bytes} stay on the GPU, as running code still uses them."));
    }
    let predicted = planner.free(moving.iter().map(|(allocation, _)| *allocation));
    let skipped = match (named.is_empty(), listed.is_empty()) {
        _ if !moving.is_empty() => None,
        (true, _) => Some(why_missing(search)),
        (_, true) if can_move => Some(CHANGED),
        _ if !in_use.is_empty() => Some(IN_USE),
        _ => Some("None of its memory can move: it is not PyTorch's alone, or another holder has a view of it."),
    };
    if skipped.is_some() {
        planner.plan.losses.clear();
    }
    let task = planner.add(StepKind::Offload, unknown.is_none().then_some(predicted));
    task.holders = listed.iter().map(|at| search.holders[*at].id.clone()).collect();
    task.addresses = moving.iter().flat_map(|(allocation, _)| allocation.addresses()).collect();
    task.step.skipped = skipped.map(Into::into);
    task.step.note = (!staying.is_empty()).then(|| {
        let bytes = text::size(staying.iter().map(|(allocation, _)| allocation.size_bytes).sum());
        format!("{bytes} stay: they are not PyTorch's alone, or another holder has a view of them. Name that one too.")
    });
    planner.warn_about_graphs();
    if let Some(thread) = &search.other_thread {
        planner
            .plan
            .notes
            .push(format!("The {thread} is running. What it writes to these tensors during the move is lost."));
    }
    Ok(())
}
