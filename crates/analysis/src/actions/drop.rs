//! `drop`: lets go of the named holders.

use rustc_hash::FxHashSet;
use vramscope_protocol::{
    action::StepKind,
    problem::{Problem, Result},
};

use super::{Definition, Offered, ProbeAction, Runs};
use crate::{
    heap::Roots,
    plans::{advice::remedy, planner::Planner},
};

pub const DEFINITION: Definition = Definition {
    command: "drop",
    label: "Drop",
    summary: "Let go of the named holders",
    example: "4121 optimizer losses",
    asks: true,
    takes_holders: true,
    needs_gpu: false,
    is_drastic: true,
    loss_notice: Some("Variables that held GPU memory are gone."),
    runs: Runs::InProbe(ProbeAction {
        needs_main_thread: true,
        offered: Offered::ForEachHolder,
        concerned: |named, _| named,
        plan,
        is_essential: |step, _| step.step == StepKind::Drop,
    }),
};

fn plan(planner: &mut Planner, named: &Roots) -> Result<()> {
    let holders = &planner.now.search.holders;
    if let Some(holder) = named.iter().map(|at| &holders[*at]).find(|holder| !holder.droppable) {
        return Err(Problem::refused(format!("`{}` cannot be dropped. {}", holder.name, remedy(holder, ""))));
    }
    planner.lose(StepKind::Drop, named);
    name_sharers(planner, named);
    planner.warn_about_graphs();
    Ok(())
}

fn name_sharers(planner: &mut Planner, named: &Roots) {
    let search = &planner.now.search;
    let ids: Vec<&String> = named.iter().map(|at| &search.holders[*at].id).collect();
    let joint = search.holders.iter().filter(|holder| holder.shared_by.iter().any(|id| ids.contains(&id)));
    let others: FxHashSet<&String> =
        joint.flat_map(|holder| &holder.shared_by).filter(|id| !ids.contains(id)).collect();
    if !others.is_empty() {
        let names = planner.names(search.roots(|holder, _| others.contains(&holder.id)).into_iter());
        planner.plan.notes.push(format!("Some of it stays, because it is shared with: {names}."));
    }
}
