//! `kill`: ends a process and its descendants.

use super::{Definition, HostAction, Runs};

pub const DEFINITION: Definition = Definition {
    command: "kill",
    label: "Kill",
    summary: "End the process and its workers",
    example: "4121",
    asks: true,
    takes_holders: false,
    needs_gpu: false,
    is_deleting: true,
    destroys: true,
    loss_notice: Some("Variables that held GPU memory are gone."),
    runs: Runs::OnHost(HostAction::Kill),
};
