//! `clear`: empties containers in place, so that the code which uses them goes on working.

use vramscope_protocol::{
    action::StepKind,
    problem::{Problem, Result},
};

use super::{Definition, Offered, ProbeAction, Runs, Timing};
use crate::{
    heap::{Removal, Roots, SearchResult},
    plans::planner::Planner,
};

pub const DEFINITION: Definition = Definition {
    command: "clear",
    label: "Clear",
    summary: "Delete the contents of the named lists, dictionaries or caches",
    example: "4121 app.state.results",
    asks: true,
    takes_holders: true,
    needs_gpu: false,
    is_deleting: true,
    destroys: true,
    loss_notice: Some("Some containers that held GPU memory are now empty."),
    runs: Runs::InProbe(ProbeAction {
        timing: Timing::SafePoint,
        always_collects: false,
        offered: Offered::ForEachHolder,
        concerned: |named, _| named,
        plan,
        is_essential: |step, _| step.step == StepKind::Clear,
    }),
};

fn plan(planner: &mut Planner, named: &Roots) -> Result<()> {
    let SearchResult { holders, bindings, .. } = &planner.now.search;
    if let Some(at) = named.iter().find(|at| !matches!(bindings[**at].removal, Removal::Part(_))) {
        let name = &holders[*at].name;
        return Err(Problem::refused(format!("`{name}` is not a container. Give a container inside it.")));
    }
    planner.lose(StepKind::Clear, named, |_| true);
    planner.name_sharers(named);
    planner.warn_about_graphs();
    Ok(())
}
