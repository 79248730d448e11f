//! `offload`: moves the named holders' tensors to host RAM.

use vramscope_protocol::{
    action::StepKind,
    problem::{Problem, Result},
    text,
};

use super::{Definition, Offered, ProbeAction, Runs, Timing};
use crate::{
    heap::Roots,
    plans::{CHANGED, MemoryState, planner::Planner, why_missing},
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
        timing: Timing::SafePoint,
        always_collects: true,
        offered: Offered::ForEachHolder,
        concerned: |named, _| named,
        plan,
        is_essential: |step, _| step.step == StepKind::Offload,
    }),
};

const SWAPPED: &str = "This memory is swapped, so it is already in host RAM.";

fn plan(planner: &mut Planner, named: &Roots) -> Result<()> {
    let MemoryState { search, conditions, unknown, .. } = planner.now;
    if let Some((hazard, thread)) = conditions.lock_hazard.as_ref().zip(search.other_thread.as_ref()) {
        return Err(Problem::refused(format!(
            "{hazard} The {thread} could be allocating. Wait for the thread to finish."
        )));
    }
    if let Some((at, why)) =
        named.iter().filter_map(|at| Some((*at, search.bindings[*at].offload_refusal.as_ref()?))).min()
    {
        let name = &search.holders[at].name;
        return Err(Problem::refused(format!("`{name}` cannot be offloaded, so nothing was touched. {why}")));
    }
    if let Some(why) = conditions.why_addresses_must_stay() {
        return Err(Problem::refused(format!("{why} Nothing was moved.")));
    }
    // What cannot move was on no question's list, and has not changed for being missing from it.
    let can_move = search.reached_by(named).iter().any(|(_, whole)| *whole);
    let candidates = if can_move { named.clone() } else { Roots::default() };
    let listed = planner.list(&candidates, |loss| {
        let name = search.root(&loss.id).map_or("", |at| &search.holders[at].name);
        (loss.what, loss.includes, loss.is_beyond_request) =
            (format!("{name}: its tensors move to the CPU"), Vec::new(), false);
    });
    let reached = search.reached_by(&if can_move { listed.iter().copied().collect() } else { named.clone() });
    let (moving, staying): (Vec<_>, Vec<_>) = reached.into_iter().partition(|(_, whole)| *whole);
    let predicted = planner.free(moving.iter().map(|(allocation, _)| *allocation));
    let skipped = match (named.is_empty(), listed.is_empty()) {
        _ if !moving.is_empty() => None,
        (true, _) => Some(why_missing(search)),
        (_, true) if can_move => Some(CHANGED),
        _ if named.iter().any(|at| search.holders[*at].swapped_bytes > 0) => Some(SWAPPED),
        _ => Some(
            "None of this memory can be moved: it does not belong to PyTorch alone, the program has saved its \
             address, or another holder has a view of it.",
        ),
    };
    let task = planner.add_unless(StepKind::Offload, unknown.is_none().then_some(predicted), skipped.map(Into::into));
    task.collects = true;
    task.holders = listed.iter().map(|at| search.holders[*at].id.clone()).collect();
    task.addresses = moving.iter().flat_map(|(allocation, _)| allocation.addresses()).collect();
    task.step.note = (!staying.is_empty()).then(|| {
        let bytes = text::size(staying.iter().map(|(allocation, _)| allocation.size_bytes).sum());
        format!(
            "{bytes} cannot be moved: this memory does not belong to PyTorch alone, the program has saved its \
             address, or another holder has a view of it. Offload that holder too."
        )
    });
    if let Some(thread) = &search.other_thread {
        planner.plan.notes.push(format!(
            "The {thread} is running. Anything that the thread writes to these tensors during the move is lost."
        ));
    }
    Ok(())
}
