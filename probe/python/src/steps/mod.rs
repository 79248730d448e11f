//! Records one step of PyTorch: every allocation, with the module, the phase and the line that it happened in.
//!
//! Nothing of PyTorch's is patched, and no module gets a hook, so compiled code sees no change. `allocations` has the
//! allocator report to the probe, `operators` the dispatcher and `profile` the interpreter. `recorder` makes one log.

mod allocations;
mod census;
mod code;
mod input;
mod operands;
mod operators;
mod profile;
mod recorder;
mod session;
mod tensors;

pub use census::{instances, weights_and_state};
pub use input::running_input;
pub use operators::calibrate;
pub use session::{after_fork, begin_here, cancel, end_here, poll, watch};
