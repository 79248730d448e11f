//! Memory by the line of the user's code that allocated it.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// Whether stacks are recorded in a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Stacks {
    Off,
    On,
    /// The program records its own history, which vramscope reads on request and never changes.
    Program,
}

pub const STACKS_COST: &str = "Recording stacks adds about 2 µs to each of PyTorch's allocations, and more in a deep \
                               stack. Reading the stacks takes up to 3% of the program's time. Lines are known only \
                               for memory that is allocated after recording starts.";

/// The live memory that one line allocated.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Line {
    /// Null for what was allocated before stacks were recorded, or in a backward pass.
    pub line: Option<String>,
    pub size_bytes: u64,
    pub block_count: usize,
    /// Why there is no line, if the trace shows the reason.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<NoLine>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum NoLine {
    BeforeTrace,
    BackwardPass,
}

pub const NO_LINE: &str = "No line: from a backward pass, or from before stacks were recorded";

impl Line {
    pub fn label(&self) -> &str {
        self.line.as_deref().unwrap_or(match self.source {
            Some(NoLine::BeforeTrace) => "Allocated before the trace began",
            Some(NoLine::BackwardPass) => "Allocated by a backward pass",
            None => NO_LINE,
        })
    }
}
