//! `empty-cache`: returns every pool's free blocks. Every plan starts with that step, so it adds none.

use super::{Definition, Offered, ProbeAction, Runs, Timing};

pub const DEFINITION: Definition = Definition {
    command: "empty-cache",
    label: "Empty cache",
    summary: "Return every pool's free blocks. Nothing is lost",
    example: "4121",
    asks: false,
    takes_holders: false,
    needs_gpu: false,
    is_deleting: false,
    destroys: false,
    loss_notice: None,
    runs: Runs::InProbe(ProbeAction {
        timing: Timing::AtOnce,
        always_collects: false,
        offered: Offered::OnGpus,
        concerned: |named, _| named,
        plan: |_, _| Ok(()),
        is_essential: |_, _| false,
    }),
};
