//! What is shown for an action that a newer version did.

use vramscope_protocol::problem::Problem;

use super::{Definition, Offered, ProbeAction, Runs, Timing};

pub const DEFINITION: Definition = Definition {
    command: "unknown",
    label: "An unknown action",
    summary: "An action from a newer version",
    example: "",
    asks: true,
    takes_holders: false,
    needs_gpu: false,
    is_deleting: true,
    destroys: true,
    loss_notice: Some("This version does not know what was lost."),
    runs: Runs::InProbe(ProbeAction {
        timing: Timing::AtOnce,
        always_collects: false,
        offered: Offered::ForEachHolder,
        concerned: |named, _| named,
        plan: |_, _| Err(Problem::invalid("That action is from a newer version. Upgrade vramscope.")),
        is_essential: |_, _| false,
    }),
};
