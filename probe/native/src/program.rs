//! A program with no interpreter to ask. Its driver pools and libtorch are all that is known of it.

use std::{
    env,
    sync::{Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use vramscope_analysis::{
    heap::{self, Heap, NoObjects},
    ledger::segments::AllocatorRules,
    plans::{Conditions, Task},
    snapshot::{self, Snapshot},
};
use vramscope_gpu::{CodePlace, Gpu};
use vramscope_probe::{LibraryUsage, Program, Releases, SearchQuery, Searched, Spared};
use vramscope_protocol::{
    action::StepKind,
    lines::Stacks,
    map::Segment,
    problem::{Problem, Result},
};

use crate::{
    libtorch::{self, Libtorch},
    lines::Lines,
};

const LIBRARY: &str = "pytorch";
const NO_TRIM: &str = "This libtorch has no symbols, so the call that empties its cache cannot be found. Call \
                       c10::cuda::CUDACachingAllocator::emptyCache() in the program.";
/// libtorch exports no counters, so every reading is a snapshot. After one, it is left alone for this many times as
/// long. The allocator is locked for only a small part of a snapshot.
const PAUSE_PER_COST: u32 = 30;

struct Reading {
    snapshot: Snapshot,
    cost: Duration,
    stale_at: Instant,
    number: u64,
}

#[derive(Default)]
struct State {
    /// `Some(None)` once it is known to lack what is needed.
    libtorch: Option<Option<Libtorch>>,
    last: Option<Reading>,
    lines: Lines,
    wants_stacks: bool,
    is_recording: bool,
}

pub struct Native(Mutex<State>);

/// By default libtorch names frames by starting addr2line, which takes seconds and is a child of the program.
fn names_frames_itself() -> bool {
    env::var("TORCH_SYMBOLIZE_MODE").is_ok_and(|mode| mode == "fast" || mode == "dladdr")
}

impl Native {
    pub fn new() -> Self {
        let wants_stacks = env::var("VRAMSCOPE_STACKS").is_ok_and(|value| value == "1") && names_frames_itself();
        Self(Mutex::new(State { wants_stacks, ..State::default() }))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn libtorch(&self) -> Option<&Libtorch> {
        self.libtorch.as_ref()?.as_ref()
    }

    fn refresh(&mut self, insist: bool) -> Option<()> {
        self.libtorch = self.libtorch.take().or_else(|| Libtorch::find().ok());
        let started = Instant::now();
        if insist || self.last.as_ref().is_none_or(|last| started >= last.stale_at) {
            let snapshot = self.libtorch()?.with_snapshot(|pickled| snapshot::read(pickled)).ok()?;
            let number = self.last.as_ref().map_or(0, |last| last.number + 1);
            // The first with stacks also loads symbol tables, so it takes two slow ones to set a slow pace.
            let cost = started.elapsed();
            let usual = self.last.as_ref().map_or(cost, |last| last.cost.min(cost));
            self.last = Some(Reading { snapshot, cost, stale_at: Instant::now() + PAUSE_PER_COST * usual, number });
        }
        match self.stacks()? {
            Stacks::Off if self.wants_stacks && !self.last.as_ref()?.snapshot.devices.is_empty() => self.switch(true),
            Stacks::Program => (self.wants_stacks, self.is_recording) = (false, false),
            _ => {}
        }
        Some(())
    }

    fn can_trim(&self) -> bool {
        self.libtorch().is_some_and(Libtorch::can_empty_cache)
    }

    fn switch(&mut self, enabled: bool) {
        if let Some(libtorch) = self.libtorch() {
            libtorch.record(enabled);
        }
        self.is_recording = enabled;
    }

    /// A recording has a trace, and ours has at most one event in it.
    fn stacks(&self) -> Option<Stacks> {
        self.libtorch().filter(|libtorch| libtorch.can_record())?;
        let events = self.last.as_ref()?.snapshot.devices.iter().map(|device| device.steps.len()).max().unwrap_or(0);
        Some(match self.is_recording {
            _ if events > usize::from(self.is_recording) => Stacks::Program,
            true => Stacks::On,
            false => Stacks::Off,
        })
    }

    fn segments(&self, gpu: &Gpu) -> &[Segment] {
        let part = self.last.iter().flat_map(|last| &last.snapshot.devices).find(|part| part.device == gpu.ordinal);
        part.map_or(&[], |part| &part.segments)
    }
}

impl Program for Native {
    fn run_worker(&self, body: &mut (dyn FnMut() + Send)) {
        body();
    }

    fn usage(&self, gpu: &Gpu) -> Vec<LibraryUsage> {
        let mut state = self.state();
        if gpu.has_context {
            state.refresh(false);
        }
        let segments = state.segments(gpu);
        let (reserved_bytes, in_use_bytes) =
            segments.iter().fold((0, 0), |sum, one| (sum.0 + one.size_bytes, sum.1 + one.live_bytes()));
        let can_trim = state.can_trim();
        let usage = LibraryUsage {
            library: LIBRARY.into(),
            reserved_bytes,
            in_use_bytes,
            stranded_bytes: if can_trim {
                segments.iter().map(Segment::stranded_bytes).sum()
            } else {
                reserved_bytes - in_use_bytes
            },
            activity: state.last.as_ref().map_or(0, |last| last.number),
            arena: (!can_trim).then(|| NO_TRIM.into()),
            stacks: state.stacks(),
            ..LibraryUsage::default()
        };
        (reserved_bytes > 0).then_some(usage).into_iter().collect()
    }

    fn segments(&self, gpu: &Gpu, _: &str, _: bool) -> Option<Vec<Segment>> {
        let state = self.state();
        let pin = |segment: &Segment| Segment { pinned: segment.pinned || !state.can_trim(), ..segment.clone() };
        Some(state.segments(gpu).iter().map(pin).collect())
    }

    fn waits_for_readings(&self) -> bool {
        false
    }

    fn conditions(&self, _: &[Gpu], _: bool) -> Result<Conditions> {
        Ok(Conditions::default())
    }

    fn search(&self, query: &SearchQuery) -> Result<Searched> {
        Ok(heap::attribute(Heap::default(), &query.live, query.in_use_bytes, &NoObjects).into())
    }

    fn perform_on(&self, gpu: &Gpu, step: StepKind) -> Result<()> {
        let mut state = self.state();
        if step != StepKind::EmptyCache || state.segments(gpu).is_empty() {
            return Ok(());
        }
        let has_worked = state.libtorch().is_none_or(Libtorch::empty_cache);
        state.refresh(true);
        let failed = "libtorch raised an error, as it does while a CUDA graph is captured. Try again later.";
        if has_worked { Ok(()) } else { Err(Problem::refused(failed)) }
    }

    fn native_line(&self, frames: &[CodePlace]) -> Option<String> {
        self.state().lines.own_line(frames)
    }

    fn perform(&self, _: &Task, _: &SearchQuery, _: Option<&Releases>) -> Result<Vec<Spared>> {
        Err(Problem::refused("This action needs a Python program. Only `empty-cache` works on this program."))
    }

    fn snapshot(&self) -> Result<Option<Vec<u8>>> {
        Ok(self.state().libtorch().map(|libtorch| libtorch.with_snapshot(<[u8]>::to_vec)))
    }

    fn record_stacks(&self, enabled: bool) -> Result<()> {
        let mut state = self.state();
        // The program may have started its own recording since the last look.
        if state.last.is_some() {
            state.refresh(true);
        }
        let refusal = match state.stacks() {
            None => {
                "This process has allocated nothing with a supported libtorch. Stacks can be recorded with libtorch \
                 2.1 to 2.16."
            }
            Some(Stacks::Program) => "The program records its own memory history, and vramscope does not change that.",
            Some(_) if !names_frames_itself() => {
                "Start this program with `vramscope run --stacks`. Resolving its stack frames now would stall the \
                 program."
            }
            Some(_) => {
                state.wants_stacks = enabled;
                state.switch(enabled);
                state.refresh(true);
                return Ok(());
            }
        };
        Err(Problem::refused(refusal))
    }

    fn awaits_library(&self) -> bool {
        let state = self.state();
        let may_record = state
            .libtorch
            .as_ref()
            .map_or_else(libtorch::is_loaded, |found| found.as_ref().is_some_and(Libtorch::can_record));
        state.wants_stacks && !state.is_recording && may_record
    }

    fn notice_shell(&self) {}

    fn wake(&self) {}
}
