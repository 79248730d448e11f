//! `drop`: lets go of the named holders.

use vramscope_protocol::{
    action::StepKind,
    holder::HolderKind,
    problem::{Problem, Result},
};

use super::{Definition, Offered, ProbeAction, Runs, Timing};
use crate::{
    heap::{Roots, SearchResult},
    plans::planner::Planner,
};

pub const DEFINITION: Definition = Definition {
    command: "drop",
    label: "Drop",
    summary: "Delete the named holders or parts",
    example: "4121 optimizer model._cache",
    asks: true,
    takes_holders: true,
    needs_gpu: false,
    is_deleting: true,
    destroys: true,
    loss_notice: Some("Variables that held GPU memory are gone."),
    runs: Runs::InProbe(ProbeAction {
        timing: Timing::SafePoint,
        always_collects: false,
        offered: Offered::ForEachHolder,
        concerned: |named, _| named,
        plan,
        is_essential: |step, _| matches!(step.step, StepKind::Drop | StepKind::Release),
    }),
};

fn plan(planner: &mut Planner, named: &Roots) -> Result<()> {
    let SearchResult { holders, bindings, .. } = &planner.now.search;
    if let Some((at, why)) = named.iter().filter_map(|at| Some((*at, bindings[*at].refusal(holders[*at].kind)?))).min()
    {
        return Err(Problem::refused(format!(
            "`{}` cannot be dropped, so nothing was touched. {why}",
            holders[at].name
        )));
    }
    let (resources, objects): (Roots, Roots) = named.iter().partition(|at| holders[**at].kind == HolderKind::Resource);
    if resources.is_empty() || !objects.is_empty() {
        planner.lose(StepKind::Drop, &objects, |_| true);
    }
    planner.release_resources(&resources, false);
    planner.name_sharers(named);
    if !objects.is_empty() {
        planner.warn_about_graphs();
    }
    Ok(())
}
