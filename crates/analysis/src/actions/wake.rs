//! `wake`: undoes `park`.

use super::{Definition, HostAction, Runs};

pub const DEFINITION: Definition = Definition {
    command: "wake",
    label: "Wake",
    summary: "Restore a parked process's GPU state, if there is room",
    example: "4121 --wait 1h",
    asks: false,
    takes_holders: false,
    needs_gpu: false,
    is_deleting: false,
    destroys: false,
    loss_notice: None,
    runs: Runs::OnHost(HostAction::Wake),
};
