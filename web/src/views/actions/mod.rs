//! Acting on a process: the buttons, the question before any loss, the wait, and the result.

mod buttons;
mod control;
mod log;
mod progress;
mod question;
mod report;
mod tray;

pub use buttons::Buttons;
pub use control::Actions;
pub use log::{LogCard, WRITE_DELAYS};
pub use progress::Progress;
pub use question::Question;
pub use tray::Tray;
