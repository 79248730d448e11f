//! Plans: an action as steps, each with the bytes that it will free. Nothing here touches the process.

pub mod cleanup;
mod moment;
pub mod planner;
mod release;
pub mod repack;
pub mod swap;

pub use moment::Moment;
use vramscope_protocol::{
    action::Step,
    advice::Tip,
    holder::{HolderKind, Loss},
    holder_id::HolderId,
    ledger::Unknown,
    map::Segment,
};

use crate::heap::{Resource, SearchResult};

/// Why a step is skipped. None names a variable, since events quote them to those who may only look.
pub const CHANGED: &str = "This object is new or has changed since the confirmation. Try again.";
pub const GONE: &str = "This object no longer holds memory.";
pub const IN_USE: &str = "The program is running, and its code may still use what is listed.";
const HAS_FINALIZER: &str = "\
    Freeing this object could run a finalizer, which needs the main thread. The main thread is blocked. Try again \
    when it is running.";
pub const NOT_FOUND: &str = "The search ended early before it found this object.";

/// What the libraries say about themselves, beside their memory.
#[derive(Clone, Debug, Default)]
pub struct Conditions {
    /// A CUDA graph exists. It may point at any storage or workspace.
    pub graphs: bool,
    pub process_group: bool,
    /// Some library has a cache whose size it does not tell.
    pub hidden_caches: bool,
    /// The sizes that cuBLAS workspaces have.
    pub workspace_sizes: Vec<u64>,
    /// The addresses of proven orphans, in order.
    pub orphans: Vec<u64>,
    /// Why `cached` may promise too much.
    pub cache_doubts: Vec<String>,
    /// What clearing the libraries' caches costs.
    pub cache_notes: Vec<String>,
    /// Why no call may be made that waits for PyTorch's allocator while it holds the GIL.
    pub lock_hazard: Option<String>,
    /// An imported library whose objects must be freed on the thread that made them.
    pub thread_bound: Option<String>,
    /// Why a library that has segments does not list them.
    pub no_segments: Option<String>,
    /// The size of the segments that PyTorch's large blocks share.
    pub large_segment_bytes: Option<u64>,
    pub resources: Vec<Resource>,
    /// The libraries whose arena can be released once nothing lives in it.
    pub releasable_pools: Vec<String>,
    /// What the driver keeps for CUDA graphs.
    pub graph_bytes: u64,
    /// By how much launches have grown the kernel stacks, where it is certain that they can shrink.
    pub stack_bytes: u64,
    /// The start and the end of each allocation that other processes were allowed to open.
    pub shared_ranges: Vec<(u64, u64)>,
    /// An imported library that binds tensors by their addresses.
    pub binds_addresses: Option<String>,
    /// Why this PyTorch, driver or GPU cannot swap.
    pub no_swap: Option<String>,
    /// The addresses of the segments whose pages can move to host RAM and keep their addresses.
    pub remappable: Vec<u64>,
    /// For each swapped block that has kept its address, the address and the size of its host pages.
    pub swapped_in_place: rustc_hash::FxHashMap<u64, Vec<(u64, u64)>>,
    /// PyTorch has a memory fraction. Pages that keep their addresses would still count towards it.
    pub has_memory_fraction: bool,
}

impl Conditions {
    /// Why no tensor may get another address.
    pub fn why_addresses_must_stay(&self) -> Option<String> {
        let library =
            self.binds_addresses.as_ref().map(|name| format!("{name} is loaded, and may know a tensor's address."));
        self.graphs.then(|| "A CUDA graph exists, and may know a tensor's address.".into()).or(library)
    }
}

/// What the user has agreed to.
#[derive(Clone, Copy)]
pub struct Agreed<'a> {
    pub root: &'a dyn Fn(usize) -> bool,
    /// That addresses which native code may have kept go stale.
    pub stale_pointers: bool,
}

impl Agreed<'_> {
    pub const EVERYTHING: Self = Self { root: &|_| true, stale_pointers: true };
}

/// The state of the devices that an action is for.
#[derive(Default)]
pub struct MemoryState {
    /// One list for each device. The `cpu` device has none.
    pub segments: Vec<Vec<Segment>>,
    pub cached_bytes: u64,
    /// Rows that could not be read. There are no segments then.
    pub unknown: Option<Unknown>,
    pub search: SearchResult,
    pub conditions: Conditions,
    /// Whether code goes on running after an action: in a script, or in a kernel that is not idle.
    pub is_running: bool,
    /// Whether the request names holders. They may have gone since its confirmation.
    pub has_names: bool,
    /// How much had no Python object just after the libraries' caches were last cleared.
    pub uncleared_bytes: u64,
}

impl MemoryState {
    /// Tells whether a library's arrays are in an arena, which keeps what they free.
    pub fn arena_test(&self) -> impl Fn(&str) -> bool {
        let segments = || self.segments.iter().flatten();
        let arenas: Vec<&str> = segments().filter(|it| it.address == 0 && it.pinned).map(|it| &*it.library).collect();
        // A library that has no memory of its own takes it from another, as PyTorch and CuPy can from RMM.
        let own: rustc_hash::FxHashSet<&str> = segments().map(|segment| &*segment.library).collect();
        move |library| arenas.contains(&library) || (!arenas.is_empty() && !own.contains(library))
    }

    /// What is in use, and has no Python object.
    pub fn unexplained_bytes(&self) -> u64 {
        let all = self.search.holders.iter().filter(|it| matches!(it.kind, HolderKind::NoObject | HolderKind::Shared));
        all.map(|holder| holder.retained_bytes).sum()
    }
}

/// A step, with what it applies to.
pub struct Task {
    pub step: Step,
    /// The ids of the holders to let go of.
    pub holders: Vec<HolderId>,
    /// The allocations to move, or the orphans to free.
    pub addresses: Vec<u64>,
    /// The blocks that `swap` moves.
    pub moves: Vec<swap::Move>,
    /// The allocations that it is predicted to free, by their places in the search.
    pub frees: Vec<usize>,
    /// Whether garbage is collected after it.
    pub collects: bool,
}

impl Task {
    pub fn new(step: Step) -> Self {
        Self { step, holders: Vec::new(), addresses: Vec::new(), moves: Vec::new(), frees: Vec::new(), collects: false }
    }
}

#[derive(Default)]
pub struct Plan {
    pub tasks: Vec<Task>,
    pub losses: Vec<Loss>,
    pub notes: Vec<String>,
    /// What the user should know before agreeing.
    pub warnings: Vec<Tip>,
    /// Whether it does less off the main thread, because of finalizers.
    pub wants_main_thread: bool,
    /// What goes back to the GPU.
    pub restored_bytes: Option<u64>,
}

impl Plan {
    pub fn predicted_bytes(&self) -> u64 {
        self.tasks.iter().filter(|task| task.step.skipped.is_none()).filter_map(|task| task.step.predicted_bytes).sum()
    }

    /// Gives each step the prediction that was agreed to, and keeps in sight a step that has nothing left to take.
    pub fn keep_predictions(&mut self, agreed: &[Step], search: &SearchResult) {
        for task in &mut self.tasks {
            let same = agreed.iter().find(|step| step.step == task.step.step);
            task.step.predicted_bytes = same.map_or(Some(0), |step| step.predicted_bytes);
        }
        for (at, step) in agreed.iter().enumerate() {
            if self.tasks.iter().all(|task| task.step.step != step.step) {
                let step = Step { skipped: Some(why_missing(search).into()), ..step.clone() };
                self.tasks.insert(at.min(self.tasks.len()), Task::new(step));
            }
        }
    }
}

pub(crate) fn why_missing(search: &SearchResult) -> &'static str {
    if search.incomplete.is_some() { NOT_FOUND } else { GONE }
}
