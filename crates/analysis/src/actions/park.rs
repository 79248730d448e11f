//! `park`: moves a process's whole GPU state to host RAM.

use super::{Definition, HostAction, Runs};

pub const DEFINITION: Definition = Definition {
    command: "park",
    label: "Park",
    summary: "Move the whole GPU state to host RAM until `wake`. Nothing is lost",
    example: "4121",
    asks: true,
    takes_holders: false,
    needs_gpu: true,
    is_deleting: false,
    destroys: false,
    loss_notice: None,
    runs: Runs::OnHost(HostAction::Park),
};
