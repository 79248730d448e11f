//! What the probe needs from the program around it: its libraries, its objects and its main thread.

use std::{any::Any, collections::HashMap, sync::Arc, time::Duration};

use vramscope_analysis::{
    heap::{LiveBlock, Resource, Roots, SearchResult},
    owners::origin::SourceFiles,
    peaks::log::Log,
    plans::{Conditions, Task},
};
use vramscope_gpu::{CodePlace, Gpu};
use vramscope_protocol::{
    action::StepKind,
    action_kind::ActionKind,
    holder_id::HolderId,
    ledger::Unknown,
    lines::Stacks,
    map::Segment,
    peak::{CompiledFunction, Peak},
    problem::{Problem, Result},
};

use crate::storage::DataPointer;

/// Where PyTorch keeps the two runs of statistics that `counters` reads.
pub type CountersAddress = (u64, u64);

/// One library's counters for one device. Reading them must be cheap: it can happen ten times a second.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LibraryUsage {
    pub library: String,
    pub reserved_bytes: u64,
    pub in_use_bytes: u64,
    /// The library's own idea. Its segments correct that, where it has any.
    pub stranded_bytes: u64,
    /// Differs whenever the segments may have changed.
    pub activity: u64,
    /// Its memory comes from a driver pool, which counts it too.
    pub pooled: bool,
    /// Set for an arena that cannot shrink: the setting that prevents it.
    pub arena: Option<String>,
    /// See `cell::Gauge`.
    pub peak_bytes: Option<u64>,
    pub taken_bytes: Option<u64>,
    /// The most that the library will take, where it has such a setting.
    pub limit_bytes: Option<u64>,
    /// Set by a library that can record stacks.
    pub stacks: Option<Stacks>,
    /// Where `counters` can read these figures again, without the library's help.
    pub counters_address: Option<CountersAddress>,
    /// It changes only when NVML's figure does, so it need not be asked for otherwise.
    pub is_fixed: bool,
    /// The rows that the library cannot tell now.
    pub unknown: Option<Unknown>,
}

/// The program's own record of the objects that a question showed. It keeps none of them alive.
pub type Shown = Arc<dyn Any + Send + Sync>;

/// The program's own record of how each concerned holder lets go. It keeps those objects alive until it is dropped.
pub type Releases = Arc<dyn Any + Send + Sync>;

/// The PyTorch storages that a search found.
#[derive(Default)]
pub struct Storages {
    /// By the address of their data.
    pub by_address: HashMap<u64, DataPointer>,
    /// The program's own references, which keep those storages alive.
    pub objects: Option<Box<dyn Any + Send + Sync>>,
}

/// The holders and parts that a request names.
#[derive(Clone, Copy)]
pub struct Named<'a> {
    pub action: ActionKind,
    pub texts: &'a [String],
}

/// What the program is doing, as far as that limits what may be deleted.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Activity {
    /// A kernel, whose actions run between cells.
    #[default]
    Notebook,
    /// A script that has asked for this itself.
    OwnCall,
    /// A script that did not ask for this, and goes on afterwards with whatever it was doing.
    Interrupted,
}

/// What a search keeps of the holders that an action concerns.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Keep {
    #[default]
    Nothing,
    Shown,
    Releases,
    Storages,
}

/// What a search looks for.
#[derive(Default)]
pub struct SearchQuery<'a> {
    /// CUDA's numbers for the devices. `None` is the `cpu` device.
    pub ordinals: Option<Vec<u32>>,
    pub live: Vec<LiveBlock>,
    pub in_use_bytes: u64,
    pub resources: Vec<Resource>,
    pub activity: Activity,
    /// The action runs off the main thread, so a stored error keeps those frames whose variables have finalizers.
    pub spares_finalizers: bool,
    pub named: Option<Named<'a>>,
    /// Whether each row is to say what would free it, which takes a while.
    pub wants_remedies: bool,
    /// What an earlier question showed. Holders that have anything else are marked as changed.
    pub shown: Option<Shown>,
    /// Chooses the holders that the action may take.
    pub concerned: Option<&'a (dyn Fn(&SearchResult) -> Roots + Sync)>,
    pub keep: Keep,
}

pub struct Searched {
    pub result: SearchResult,
    pub shown: Option<Shown>,
    pub releases: Option<Releases>,
    pub storages: Storages,
}

impl From<SearchResult> for Searched {
    fn from(result: SearchResult) -> Self {
        Self { result, shown: None, releases: None, storages: Storages::default() }
    }
}

/// With CUDA's number for its device, or `None` for the CPU.
pub type JittedFunction = (CompiledFunction, Option<u32>);

/// What a step left alone, since the program changed between the plan and the step.
pub struct Spared {
    /// The ids of the holders of which nothing was taken. It is empty where only a part was spared.
    pub holders: Vec<HolderId>,
    pub reason: &'static str,
}

/// Methods that take a `Gpu` are called with that device bound, if it has a context.
pub trait Program: Send + Sync {
    /// Runs the worker's whole life.
    fn run_worker(&self, body: &mut (dyn FnMut() + Send));
    fn usage(&self, gpu: &Gpu) -> Vec<LibraryUsage>;
    /// `None` if the library does not tell or, unless `insist`, if asking would stall the program.
    fn segments(&self, gpu: &Gpu, library: &str, insist: bool) -> Option<Vec<Segment>>;
    /// Whether the program stands still while `usage` or `segments` runs.
    fn waits_for_readings(&self) -> bool {
        true
    }
    /// Unless `thorough`, only what is known without a look at the heap.
    fn conditions(&self, gpus: &[Gpu], thorough: bool) -> Result<Conditions>;
    fn search(&self, query: &SearchQuery) -> Result<Searched>;
    /// Does the part of a step that concerns one device.
    fn perform_on(&self, gpu: &Gpu, step: StepKind) -> Result<()>;
    /// Empties the caches of all libraries but one. Returns the bytes that they gave back.
    fn empty_other_pools(&self, _gpu: &Gpu, _library: &str) -> u64 {
        0
    }
    /// Does a step that concerns objects. `releases` are from the search that planned it.
    fn perform(&self, task: &Task, query: &SearchQuery, releases: Option<&Releases>) -> Result<Vec<Spared>>;
    /// Lets go of the objects of all other holders, which a collection could not free while `releases` has them.
    fn narrow(&self, _releases: &Releases, _holders: &[&HolderId]) -> Result<()> {
        Ok(())
    }
    /// Stops each thread where it uses no tensor, and waits for the work of these GPUs. The error is `busy` if another try
    /// may succeed. Whatever the outcome, `resume_threads` must follow.
    fn stop_threads(&self, _gpus: Vec<Gpu>, _timeout: Duration, _awaits_step_end: bool) -> Result<()> {
        Err(Problem::refused("Only PyTorch's tensors in a Python program can be swapped."))
    }

    fn resume_threads(&self) {}

    /// Runs `work` on this thread, during a standstill, while not even a thread that wakes can use a tensor. `work` must
    /// not call PyTorch.
    fn while_still(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        work()
    }

    /// Takes blocks from PyTorch's allocator, each by its size and stream, until one does not fit.
    fn allocate(&self, _gpu: &Gpu, _blocks: &[(u64, u64)]) -> Result<Vec<u64>> {
        Ok(Vec::new())
    }

    /// Tells PyTorch's allocator that any stream may use these storages, since it has missed `record_stream` on them.
    fn record_streams(&self, _storages: &Storages, _which: &[DataPointer]) -> Result<()> {
        Ok(())
    }

    fn let_go(&self, _storages: Storages) {}

    /// PyTorch's own snapshot, pickled. `None` where PyTorch has nothing on a GPU, or keeps no snapshots.
    fn snapshot(&self) -> Result<Option<Vec<u8>>>;
    fn record_stacks(&self, enabled: bool) -> Result<()>;
    fn source_files(&self) -> SourceFiles {
        SourceFiles::default()
    }

    /// The user's line in a backtrace that has no Python, innermost first.
    fn native_line(&self, _frames: &[CodePlace]) -> Option<String> {
        None
    }

    /// Starts waiting for the next step. Unless it is told, it chooses the CPU only if no GPU is in use.
    fn await_step(&self, _is_on_cpu: Option<bool>) -> Result<()> {
        Err(Problem::refused("Only a PyTorch or JAX step in Python can be recorded, and this is not a Python program."))
    }

    /// Its log, once it has ended. It never waits.
    fn recorded_step(&self) -> Option<Result<Log>> {
        None
    }

    fn cancel_step(&self) {}

    /// Whether it has imported PyTorch, and is no DataLoader's worker.
    fn may_make_steps(&self) -> bool {
        false
    }

    /// The text for a terminal.
    fn show_peak(&self, _peak: &Peak) -> String {
        String::new()
    }

    /// For a JAX program: its largest jitted functions.
    fn compiled_functions(&self) -> Result<Option<Vec<JittedFunction>>> {
        Ok(None)
    }

    fn knows_allocator_limit(&self) -> bool {
        true
    }

    /// The most that PyTorch has been told to take.
    fn allocator_limit(&self, _gpu: &Gpu) -> Option<u64> {
        None
    }

    /// The bytes of all parameters, gradients and optimizer state.
    fn weights_and_state(&self, _gpu: &Gpu) -> Option<[u64; 3]> {
        None
    }

    /// Whether it loads weights or generates text now, which takes more and more memory and is no leak.
    fn grows_by_design(&self) -> bool {
        false
    }

    /// Whether it waits for a library to start, and so wants its counters read though nobody watches.
    fn awaits_library(&self) -> bool {
        false
    }
    /// Looks for a notebook shell that has started since the last look.
    fn notice_shell(&self);
    /// Asks an idle main thread to call `Probe::safe_point`.
    fn wake(&self);

    /// Asks the main thread to let go of the GIL, if the probe has long been waiting for it. It never waits itself.
    fn ask_for_gil(&self) {}

    /// Whether an action can run though the program names no safe point.
    fn can_be_interrupted(&self) -> bool {
        false
    }

    /// Asks a running main thread to call `Probe::safe_point` between two instructions.
    fn interrupt(&self) {}

    /// Whether the main thread answers an interrupt within `timeout`.
    fn main_thread_answers(&self, _timeout: Duration) -> bool {
        false
    }

    /// Has it do so after each step of an optimizer, or no longer. False if the program has none.
    fn watch_optimizers(&self, _is_wanted: bool) -> bool {
        false
    }

    /// Whether the tasks that a step cancelled have ended.
    fn have_tasks_ended(&self) -> bool {
        true
    }
}
