//! Moves another process's GPU state to host RAM, and back.

use vramscope_protocol::problem::Result;

/// How long the process's work in flight may take to finish. With 0 the driver would wait for ever.
pub const LOCK_MILLISECONDS: u32 = 10_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CheckpointState {
    Running,
    /// Its CUDA calls block, and its memory is on the GPU.
    Locked,
    /// Its memory is in host RAM.
    Checkpointed,
    Failed,
}

/// Parking is `lock` and then `checkpoint`. Waking is `restore` and then `unlock`.
pub trait Checkpointer {
    fn state(&self) -> Result<CheckpointState>;

    fn lock(&self) -> Result<()>;

    fn checkpoint(&self) -> Result<()>;

    /// Without room on the GPU, this destroys the process's GPU state for good.
    fn restore(&self) -> Result<()>;

    fn unlock(&self) -> Result<()>;
}
