//! `reset`: drops every variable that holds memory on the device, and then reclaims.

use vramscope_protocol::{action::StepKind, problem::Result};

use super::{Definition, Offered, ProbeAction, Runs, Timing, reclaim};
use crate::{
    heap::{ReleasedBy, Roots},
    plans::planner::Planner,
};

pub const DEFINITION: Definition = Definition {
    command: "reset",
    label: "Reset",
    summary: "Delete every variable that holds memory on the device. Everything else is kept",
    example: "4121 --yes",
    asks: true,
    takes_holders: false,
    needs_gpu: false,
    is_deleting: true,
    destroys: true,
    loss_notice: Some("Variables that held GPU memory are gone."),
    runs: Runs::InProbe(ProbeAction {
        timing: Timing::SafePoint,
        always_collects: true,
        offered: Offered::OnEveryDevice,
        concerned: |_, search| {
            let may_go = search.roots(|_, binding| binding.resettable && binding.looked_up_by.is_none());
            reclaim::concerned(search).union(&may_go).copied().collect()
        },
        plan,
        is_essential: reclaim::is_essential,
    }),
};

fn plan(planner: &mut Planner, _: &Roots) -> Result<()> {
    planner.forgets_history = true;
    planner.lose(StepKind::Reset, &planner.now.search.roots(|_, binding| binding.resettable), |_| false);
    reclaim::plan(planner, ReleasedBy::Reset)?;
    planner.warn_about_graphs();
    Ok(())
}
