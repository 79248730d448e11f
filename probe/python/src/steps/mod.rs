//! Records one step of PyTorch: every allocation, with the module, the phase and the line that it happened in.
//!
//! Nothing of PyTorch's is patched, and no module gets a hook, so compiled code sees no change. `allocations` has the
//! allocator report to the probe, `profile` has the interpreter report calls, and `session` makes a log of both.

mod allocations;
mod census;
mod code;
mod profile;
mod session;
mod tensors;

pub use census::weights_and_state;
pub use session::{after_fork, begin_here, cancel, end_here, poll, watch};
