//! Holders: the roots that keep memory alive, named as their user would know them.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Time, action_kind::ActionKind, lines::Line};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum HolderKind {
    /// A name in the notebook or in `__main__`.
    Variable,
    /// `Out[n]`, with `_`, `_n` and the rest.
    Output,
    /// The last error, with every reference that IPython and `sys` keep to it.
    Traceback,
    /// An attribute of a module or a class.
    Global,
    /// Many globals that reach memory only through another, as every module's logger does through the root.
    Libraries,
    /// A function's `functools` cache.
    Cache,
    /// The running frames of a thread.
    Thread,
    SignalHandler,
    /// An attribute of the IPython shell.
    Shell,
    /// A Python object that only native code refers to.
    Native,
    /// Unreachable, but not collected yet.
    Garbage,
    Workspace,
    /// Its owner was seen to die without freeing it.
    Orphan,
    /// Freed only when all of `shared_by` are dropped.
    Joint,
    #[default]
    #[serde(other)]
    NoObject,
}

impl HolderKind {
    /// Whether a holder of this kind can be dropped at all. One global can be, and another not.
    pub fn droppable(self) -> bool {
        matches!(self, Self::Variable | Self::Output | Self::Traceback | Self::Global | Self::Cache)
    }

    /// Whether `reclaim` forgets it.
    pub fn is_history(self) -> bool {
        matches!(self, Self::Output | Self::Traceback)
    }
}

/// Tensors of one shape and type.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Shape {
    pub dtype: String,
    pub shape: Vec<u64>,
    pub count: usize,
}

impl std::fmt::Display for Shape {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{} × {}{:?}", self.count, self.dtype, self.shape)
    }
}

/// A branch of a holder.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Part {
    /// `[*]` stands for many like siblings.
    pub path: String,
    pub size_bytes: u64,
    /// How many like siblings were folded into this line.
    pub count: usize,
    #[schema(no_recursion)]
    pub parts: Vec<Part>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Holder {
    /// What `drop` and `offload` take. It stays the same from search to search.
    pub id: String,
    pub kind: HolderKind,
    /// The root alone.
    pub name: String,
    /// From the root to most of its memory.
    pub path: String,
    /// What dropping it alone frees.
    pub retained_bytes: u64,
    /// That, and what it shares with other holders.
    pub reachable_bytes: u64,
    /// The change in `retained_bytes` since the last search. Null in the first one.
    pub growth_bytes: Option<i64>,
    pub droppable: bool,
    /// All that `drop` of this holder takes, which may be more than its path shows.
    pub drop_losses: Vec<Loss>,
    pub offloadable: bool,
    /// The members of a joint entry.
    pub shared_by: Vec<String>,
    pub tensor_count: usize,
    /// The shapes that take the most memory.
    pub shapes: Vec<Shape>,
    /// Why it holds more than it seems to.
    pub why: Option<String>,
    /// The line of code that would prevent it.
    pub prevention: Option<String>,
    pub parts: Vec<Part>,
    /// The addresses of the blocks that it retains.
    pub blocks: Vec<u64>,
}

/// What an action would free, by the same search.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Offer {
    pub action: ActionKind,
    pub predicted_bytes: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Holders {
    pub time: Time,
    /// The sum of every `retained_bytes`.
    pub in_use_bytes: u64,
    /// Largest first.
    pub holders: Vec<Holder>,
    pub offers: Vec<Offer>,
    /// The same memory by the line that allocated it, where stacks are recorded.
    pub lines: Vec<Line>,
    /// Why the search stopped short, if it did.
    pub incomplete: Option<String>,
    /// For how long the search held the GIL.
    pub seconds: f64,
}

impl Holders {
    pub fn offer(&self, action: ActionKind) -> Option<u64> {
        self.offers.iter().find(|offer| offer.action == action).map(|offer| offer.predicted_bytes)
    }
}

/// One thing that the user loses.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Loss {
    /// A holder's id, or a process's.
    pub id: String,
    pub what: String,
    pub size_bytes: Option<u64>,
}
