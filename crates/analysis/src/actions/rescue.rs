//! What the log shows for a rescue. It cannot be requested.

use super::{Definition, unknown};

pub const DEFINITION: Definition = Definition {
    command: "rescue",
    label: "Rescue",
    summary: "The driver refused memory, and the program got it after all",
    asks: false,
    is_deleting: false,
    destroys: false,
    loss_notice: None,
    ..unknown::DEFINITION
};
