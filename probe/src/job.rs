//! What passes between the socket thread and the worker.

use vramscope_gpu::{CachingLibrary, Refusal};
use vramscope_protocol::{
    problem::Result,
    wire::{Reply, Request},
};

pub enum Job {
    /// With the watcher's number.
    Answer(u64, Request),
    Act(String),
    Count,
    /// With the library that was refused.
    EmptyOtherPools(CachingLibrary, Refusal),
    /// Only enters the program, which lets go of what expired plans remembered of it.
    Tidy,
    /// Only wakes the worker, which then sees to the actions that wait.
    Attend,
    Stop,
}

/// A watcher's number, and a line for it.
pub type Answer = (u64, Vec<u8>);

pub fn encode(reply: Result<Reply>) -> Vec<u8> {
    let mut line = serde_json::to_vec(&reply.unwrap_or_else(Reply::Error)).unwrap_or_default();
    line.push(b'\n');
    line
}
