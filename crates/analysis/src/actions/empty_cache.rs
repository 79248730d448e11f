//! `empty-cache`: returns every pool's free blocks. Every plan starts with that step, so it adds none.

use super::{Definition, Offered, ProbeAction, Runs};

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
        needs_main_thread: false,
        always_collects: false,
        needs_step_end: false,
        offered: Offered::OnGpus,
        concerned: |named, _| named,
        plan: |_, _| Ok(()),
        is_essential: |_, _| false,
    }),
};
