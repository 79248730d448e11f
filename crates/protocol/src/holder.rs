//! Holders: the roots that keep memory alive, named as their user would know them.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Time, action_kind::ActionKind, holder_id::HolderId, lines::Line};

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
    /// A function's cache of results.
    Cache,
    /// The running frames of a thread.
    Thread,
    /// The frames of an asyncio task that waits.
    Task,
    SignalHandler,
    /// A function that `atexit` has, with its arguments.
    ExitFunction,
    /// An attribute of the IPython shell.
    Shell,
    /// A Python object that only native code refers to.
    Native,
    /// Unreachable, but not collected yet.
    Garbage,
    Workspace,
    /// Its owner was seen to die without freeing it.
    Orphan,
    /// What a library or the driver keeps, and releases through its own call: compiled code, a process group.
    Resource,
    /// It was sent to another process through CUDA IPC.
    Shared,
    /// Freed only when all of `shared_by` are dropped.
    Joint,
    #[default]
    NoObject,
    /// From a newer version.
    #[serde(other)]
    Unknown,
}

impl HolderKind {
    pub fn of(id: &HolderId) -> Self {
        match id {
            HolderId::Variable(_) | HolderId::Part(_) => Self::Variable,
            HolderId::Output(_) => Self::Output,
            HolderId::Traceback => Self::Traceback,
            HolderId::Global(_) => Self::Global,
            HolderId::Libraries => Self::Libraries,
            HolderId::Cache(_) => Self::Cache,
            HolderId::Thread(_) => Self::Thread,
            HolderId::Task(_) => Self::Task,
            HolderId::Signal(_) => Self::SignalHandler,
            HolderId::ExitFunction(_) => Self::ExitFunction,
            HolderId::Shell(_) => Self::Shell,
            HolderId::Native(_) => Self::Native,
            HolderId::Garbage | HolderId::GarbageWithFinalizers | HolderId::AutogradCycles => Self::Garbage,
            HolderId::Workspaces => Self::Workspace,
            HolderId::Orphans => Self::Orphan,
            HolderId::Resource(_) => Self::Resource,
            HolderId::Shared => Self::Shared,
            HolderId::Joint(_) => Self::Joint,
            HolderId::NoObject => Self::NoObject,
            HolderId::StoredErrors | HolderId::Pointers | HolderId::Process(_) | HolderId::Unknown(_) => Self::Unknown,
        }
    }

    /// Whether a holder of this kind can be dropped at all. One global can be, and another not.
    pub fn droppable(self) -> bool {
        use HolderKind::*;
        matches!(self, Variable | Output | Traceback | Global | Cache | Task | Resource)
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

/// An action that would work on a row of a holder's tree.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Remedy {
    pub action: ActionKind,
    /// What to name to the action. It is the row's own object, and empty for an action that takes no name.
    pub part: String,
    /// What would no longer be in use, less what an arena would keep. A safe action's is at most its dry run's figure.
    pub size_bytes: u64,
    /// Whether every parameter and buffer stays.
    pub keeps_weights: bool,
}

/// A branch of a holder.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Part {
    /// What `swap`, `drop`, `clear` and `offload` take. Null where no name means exactly this row.
    pub id: Option<String>,
    /// `[*]` stands for every item, and `[…]` for those that have no row of their own.
    pub path: String,
    pub size_bytes: u64,
    /// What freeing it alone returns. Null where that was not worked out.
    pub retained_bytes: Option<u64>,
    pub remedies: Vec<Remedy>,
    /// How many similar siblings were folded into this line.
    pub count: usize,
    #[schema(no_recursion)]
    pub parts: Vec<Part>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Holder {
    /// What `swap`, `drop` and `offload` take. It stays the same from search to search.
    pub id: HolderId,
    pub kind: HolderKind,
    /// The root alone.
    pub name: String,
    /// From the root to most of its memory, in at most 100 characters.
    pub path: String,
    /// The row for the end of `path`, where that is not the root itself. Its figure and remedies are its own.
    pub main_part: Option<Part>,
    /// The whole chain, and that of each member of a joint entry, where `path` is shorter.
    pub full_path: Option<String>,
    /// Whether it is a library's own, and not in the user's code.
    pub in_library: bool,
    /// What dropping it alone frees.
    pub retained_bytes: u64,
    /// The retained memory that is not in the ledger's `in_use` row, like the free part of a CUDA graph's pool.
    pub outside_bytes: u64,
    /// What it retains, and what it shares with other holders.
    pub reachable_bytes: u64,
    /// What it retains in host RAM after `swap`. The other figures leave that out.
    pub swapped_bytes: u64,
    /// How much its memory has grown since the last search, whoever shared it then. Null in the first search.
    pub growth_bytes: Option<i64>,
    pub droppable: bool,
    /// All that `drop` of this holder takes, which may be more than its path shows.
    pub drop_losses: Vec<Loss>,
    pub offloadable: bool,
    /// The actions that work on the root itself, besides `drop` and `offload` of its id.
    pub remedies: Vec<Remedy>,
    /// The safe action that would free some of it now. It is never an action that deletes.
    pub best_remedy: Option<Remedy>,
    /// The members of a joint entry.
    pub shared_by: Vec<HolderId>,
    /// For memory that was sent through CUDA IPC: the processes that have opened some of this one's.
    pub receivers: Vec<Receiver>,
    /// How much of its memory belongs to another process, which sent it through CUDA IPC.
    pub received_bytes: u64,
    /// How much of its memory is the parameters and buffers of PyTorch's modules.
    pub weight_bytes: u64,
    pub tensor_count: usize,
    /// The shapes that take the most memory.
    pub shapes: Vec<Shape>,
    /// Why the holder keeps more than it seems to.
    pub why: Option<String>,
    /// A line of code that would prevent it, and that can be run as it stands.
    pub prevention: Option<String>,
    pub parts: Vec<Part>,
    /// The addresses of the blocks that it retains. Thousands of similar arrays in one container are left out, unless
    /// the map has them.
    pub blocks: Vec<u64>,
    /// The size of each of those.
    pub block_sizes: Vec<u64>,
}

/// A process that keeps another's memory alive.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Receiver {
    pub pid: u32,
    pub name: String,
    /// The paths of its own holders of such memory. Null unless it has a probe.
    pub holders: Option<Vec<String>>,
}

/// What an action would free, by the same search.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Offer {
    pub action: ActionKind,
    pub predicted_bytes: u64,
    /// It also clears caches whose size is unknown, and some memory has no Python object.
    #[serde(default)]
    pub may_free_more: bool,
    /// What to name to an action that takes a holder.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub part: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Holders {
    pub time: Time,
    /// The sum of every `retained_bytes`, less every `outside_bytes`.
    pub in_use_bytes: u64,
    /// Largest first.
    pub holders: Vec<Holder>,
    pub offers: Vec<Offer>,
    /// The safe action that frees the most, if one frees anything.
    pub recommended: Option<Offer>,
    /// The process is a running rank, and freeing its memory now could hang its job. Nothing is recommended then.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub may_hang_ranks: bool,
    /// The same memory by the line that allocated it, where stacks are recorded.
    pub lines: Vec<Line>,
    /// Why the search ended early, if it did.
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
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Loss {
    /// A holder's id, or a process's.
    pub id: HolderId,
    /// The holder that it is a part of, if it is a part.
    #[serde(default)]
    pub part_of: Option<HolderId>,
    pub what: String,
    pub size_bytes: Option<u64>,
    /// The layers, parameters and queued items that go with it, and the finalizers that would run.
    #[serde(default)]
    pub includes: Vec<String>,
    /// Whether it is more than the request's own words say.
    #[serde(default)]
    pub is_beyond_request: bool,
}
