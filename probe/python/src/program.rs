//! The probe's way into a Python program: each method calls its namesake in `vramscope._bridge`.

use std::{
    cell::Cell,
    mem::ManuallyDrop,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    time::Duration,
};

use pyo3::{prelude::*, types::PyBytes};
use vramscope_analysis::{
    findings::oom::situation::Situation,
    owners::origin::SourceFiles,
    peaks::log::Log,
    plans::{CHANGED, Conditions, Task},
};
use vramscope_gpu::Gpu;
use vramscope_probe::{
    DataPointer, LibraryUsage, Program, Releases, SearchQuery, Searched, Spared, Storages, holding_gil,
    with_signals_blocked,
};
use vramscope_protocol::{
    action::StepKind,
    holder_id::HolderId,
    map::Segment,
    peak::{CompiledFunction, Peak},
    problem::{Problem, Result},
};

use crate::{
    adapter_records::{PySegment, PyUsage, conditions, segment, usage},
    enum_names::wire_name,
    gc_pause, gil_request, search, standstill, steps,
};

/// A signal handler may raise again and again, as a fast timer's does.
const MAX_TRIES: usize = 5;

thread_local! {
    /// What a signal handler raised while the main thread worked for the probe. It has no destructor, since registering
    /// one takes the dynamic loader's lock.
    static INTERRUPT: Cell<Option<ManuallyDrop<PyErr>>> = const { Cell::new(None) };
    static IS_WORKER: Cell<bool> = const { Cell::new(false) };
}

/// Raises it again, now that the probe is back in the program's own code.
pub fn resume_interrupt() -> PyResult<()> {
    INTERRUPT.take().map_or(Ok(()), |error| Err(ManuallyDrop::into_inner(error)))
}

/// Keeps the error for `resume_interrupt` if it is the program's own, and returns it otherwise.
fn defer_interrupt(bridge: &Bound<PyModule>, error: PyErr) -> Option<PyErr> {
    let py = bridge.py();
    let verdict = bridge.call_method1("is_interrupt", (error.value(py), error.traceback(py)));
    if !verdict.and_then(|verdict| verdict.is_truthy()).unwrap_or(true) {
        return Some(error);
    }
    // Its frames are the probe's, and would keep alive what the step is letting go of.
    error.set_traceback(py, None);
    INTERRUPT.set(Some(ManuallyDrop::new(resume_interrupt().err().unwrap_or(error))));
    None
}

pub struct PythonProgram {
    bridge: Py<PyModule>,
    on_interrupt: PendingCall,
}

type PendingCall = extern "C" fn(*mut std::ffi::c_void) -> std::ffi::c_int;

/// The interpreter's queue is short, and a blocked main thread does not empty it.
pub static IS_INTERRUPT_PENDING: AtomicBool = AtomicBool::new(false);

impl PythonProgram {
    pub fn new(bridge: Bound<PyModule>, on_interrupt: PendingCall) -> PyResult<Self> {
        // The import happens now, on the program's own thread.
        gc_pause::gc(bridge.py())?;
        bridge.py().detach(search::prepare);
        Ok(Self { bridge: bridge.unbind(), on_interrupt })
    }

    /// `work` is done again if a signal handler raises inside it, so that a step is never left half done.
    fn call<T>(&self, work: impl Fn(&Bound<PyModule>) -> PyResult<T>) -> Result<T> {
        let attach = || {
            Python::try_attach(|py| {
                let bridge = self.bridge.bind(py);
                let attempt = |_| {
                    work(bridge).map_or_else(|error| defer_interrupt(bridge, error).map(Err), |done| Some(Ok(done)))
                };
                let guarded = || {
                    Ok(match (0..MAX_TRIES).find_map(attempt) {
                        Some(Ok(done)) => Ok(done),
                        Some(Err(error)) if error.is_instance_of::<crate::error::VramscopeError>(py) => {
                            Err(Problem::refused(error.value(py).to_string()))
                        }
                        Some(Err(error)) => Err(Problem::refused(format!("The step stopped at {error}"))),
                        None => Err(Problem::refused(
                            "The program's signal handlers kept interrupting the step. Try again.",
                        )),
                    })
                };
                holding_gil(|| gc_pause::without_collection(py, guarded)).ok()
            })
        };
        let was_exempt = standstill::IS_EXEMPT.replace(true);
        let outcome = gil_request::during_call(attach);
        standstill::IS_EXEMPT.set(was_exempt);
        outcome.flatten().unwrap_or_else(|| Err(Problem::refused("The program is exiting.")))
    }

    /// Like `call`, but never on the main thread, which waits meanwhile without the GIL. Signal handlers run
    /// only there, and one must not run in the middle of a walk, or while tensors are on their way.
    fn call_off_main_thread<T: Send>(&self, work: impl Fn(&Bound<PyModule>) -> PyResult<T> + Send) -> Result<T> {
        if IS_WORKER.get() {
            return self.call(work);
        }
        std::thread::scope(|scope| {
            let started = with_signals_blocked(|| std::thread::Builder::new().spawn_scoped(scope, || self.call(work)));
            let helper = started.map_err(|error| Problem::refused(format!("No thread could be started: {error}.")))?;
            helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    /// The last references go here, on the thread that acts.
    fn release(&self, task: &Task, releases: Option<&Releases>) -> Result<Vec<Spared>> {
        let Some(calls) = releases.and_then(|releases| releases.downcast_ref::<search::Calls>()) else {
            return Ok(Vec::new());
        };
        let changed: Vec<String> = self.call(|bridge| {
            if task.holders.contains(&HolderId::GarbageWithFinalizers) {
                calls.let_garbage_go(bridge.py());
            }
            bridge.call_method1("release", (&calls.by_holder, ids(task)))?.extract()
        })?;
        let holders: Vec<_> = changed.into_iter().map(Into::into).collect();
        Ok(Vec::from_iter((!holders.is_empty()).then_some(Spared { holders, reason: CHANGED })))
    }
}

impl standstill::Interpreter for PythonProgram {
    fn with_gil<T>(&self, work: impl Fn(&Bound<PyModule>) -> PyResult<T>) -> Result<T> {
        self.call(work)
    }
}

fn ids(task: &Task) -> Vec<String> {
    task.holders.iter().map(ToString::to_string).collect()
}

impl Program for PythonProgram {
    /// One thread state for life. Making one for each call takes a lock that a fork would leave held in the child.
    fn run_worker(&self, body: &mut (dyn FnMut() + Send)) {
        IS_WORKER.set(true);
        // From 3.15 on, the interpreter counts as started only once `site`, which may have loaded the probe, is done.
        // SAFETY: it reads one flag, and may be called at any time.
        while unsafe { pyo3::ffi::Py_IsInitialized() } == 0 {
            std::thread::sleep(Duration::from_millis(1));
        }
        Python::try_attach(|py| py.detach(body));
    }

    fn usage(&self, gpu: &Gpu) -> Vec<LibraryUsage> {
        let read =
            self.call(|bridge| bridge.call_method1("usage", (gpu.ordinal, gpu.has_context))?.extract::<Vec<PyUsage>>());
        read.unwrap_or_default().into_iter().map(usage).collect()
    }

    fn segments(&self, gpu: &Gpu, library: &str, insist: bool) -> Option<Vec<Segment>> {
        let read = self.call(|bridge| {
            let read: Option<Vec<PySegment>> =
                bridge.call_method1("segments", (gpu.ordinal, gpu.has_context, library, insist))?.extract()?;
            let cells = bridge.call_method0("cell_files")?.cast_into()?;
            Ok(read.map(|read| read.into_iter().map(|one| segment(library, &cells, one)).collect()))
        });
        read.ok()?
    }

    fn conditions(&self, gpus: &[Gpu], thorough: bool) -> Result<Conditions> {
        let devices: Vec<_> = gpus.iter().map(|gpu| (gpu.ordinal, gpu.has_context)).collect();
        self.call(|bridge| bridge.call_method1("conditions", (&devices, thorough))?.extract()).map(conditions)
    }

    fn search(&self, query: &SearchQuery) -> Result<Searched> {
        self.call_off_main_thread(|bridge| search::run(bridge, query))
    }

    fn perform_on(&self, gpu: &Gpu, step: StepKind) -> Result<()> {
        self.call(|bridge| bridge.call_method1("perform_on", (gpu.ordinal, gpu.has_context, wire_name(step))).map(drop))
    }

    fn empty_other_pools(&self, gpu: &Gpu, library: &str) -> u64 {
        self.call(|bridge| bridge.call_method1("empty_other_pools", (gpu.ordinal, library))?.extract()).unwrap_or(0)
    }

    // A step that had no arm of its own would do nothing, and report success.
    #[deny(clippy::wildcard_enum_match_arm)]
    fn perform(&self, task: &Task, query: &SearchQuery, releases: Option<&Releases>) -> Result<Vec<Spared>> {
        let spared = match task.step.step {
            step @ (StepKind::Offload | StepKind::Compact) => self.call_off_main_thread(|bridge| {
                let (groups, spared) = search::tensors(bridge, task, query)?;
                bridge.call_method1(wire_name(step), (groups,)).map(|_| spared)
            })?,
            StepKind::FreeOrphans => {
                self.call(|bridge| bridge.call_method1("free_orphans", (&task.addresses,)).map(|_| Vec::new()))?
            }
            StepKind::Release => {
                self.call(|bridge| bridge.call_method1("release_resources", (ids(task),)).map(|_| Vec::new()))?
            }
            StepKind::Collect | StepKind::Forget | StepKind::Drop | StepKind::Clear | StepKind::Reset => {
                self.release(task, releases)?
            }
            step @ (StepKind::EmptyCache
            | StepKind::ClearWorkspaces
            | StepKind::ClearCaches
            | StepKind::ReleasePools
            | StepKind::TrimGraphs
            | StepKind::ShrinkStacks
            | StepKind::Swap
            | StepKind::CompactNeighbours
            | StepKind::SwapBack
            | StepKind::Park
            | StepKind::Wake
            | StepKind::Kill
            | StepKind::Unknown) => {
                return Err(Problem::invalid(format!("The step {} does not apply to objects.", wire_name(step))));
            }
        };
        if task.collects {
            self.call(|bridge| bridge.call_method0("collect").map(drop))?;
        }
        Ok(spared)
    }

    fn narrow(&self, releases: &Releases, holders: &[&HolderId]) -> Result<()> {
        let Some(calls) = releases.downcast_ref::<search::Calls>() else { return Ok(()) };
        let wanted: Vec<_> = holders.iter().map(ToString::to_string).collect();
        self.call(|bridge| bridge.call_method1("narrow", (&calls.by_holder, &wanted)).map(drop))
    }

    fn stop_threads(&self, gpus: Vec<Gpu>, timeout: Duration, awaits_step_end: bool) -> Result<()> {
        let is_traced = || self.call_off_main_thread(|bridge| Ok(standstill::is_traced(bridge.py())));
        standstill::stop(self, is_traced, gpus, timeout, awaits_step_end)
    }

    fn resume_threads(&self) {
        standstill::resume(self);
    }

    fn while_still(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        standstill::while_still(self, work)
    }

    fn allocate(&self, gpu: &Gpu, blocks: &[(u64, u64)]) -> Result<Vec<u64>> {
        // A signal handler that raised in the middle would lose the blocks.
        self.call_off_main_thread(|bridge| bridge.call_method1("allocate", (gpu.ordinal, blocks))?.extract())
    }

    fn record_streams(&self, storages: &Storages, which: &[DataPointer]) -> Result<()> {
        let Some(search::StorageObjects(objects)) = storages.objects.as_ref().and_then(|it| it.downcast_ref()) else {
            return Ok(());
        };
        let arrays: Vec<_> = which.iter().filter_map(|pointer| objects.get(pointer)).collect();
        self.call(|bridge| bridge.call_method1("record_streams", (&arrays,)).map(drop))
    }

    fn let_go(&self, storages: Storages) {
        let objects = Cell::new(storages.objects);
        let _ = self.call(|_| {
            drop(objects.take());
            Ok(())
        });
    }

    fn snapshot(&self) -> Result<Option<Vec<u8>>> {
        self.call(|bridge| {
            Ok(bridge.call_method0("pickled_snapshot")?.cast::<PyBytes>().ok().map(|pickled| pickled.as_bytes().into()))
        })
    }

    fn record_stacks(&self, enabled: bool) -> Result<()> {
        self.call(|bridge| bridge.call_method1("record_stacks", (enabled,)).map(drop))
    }

    fn source_files(&self) -> SourceFiles {
        let (cells, install_folders) =
            self.call(|bridge| bridge.call_method0("source_files")?.extract()).unwrap_or_default();
        SourceFiles { cells, install_folders }
    }

    fn await_step(&self, is_on_cpu: Option<bool>) -> Result<()> {
        self.call(|bridge| Ok(steps::watch(&bridge.call_method1("step_setup", (is_on_cpu,))?)))?
    }

    fn recorded_step(&self) -> Option<Result<Log>> {
        steps::poll()
    }

    fn cancel_step(&self) {
        let _ = self.call(|bridge| {
            steps::cancel(bridge.py());
            Ok(())
        });
    }

    fn may_make_steps(&self) -> bool {
        self.call(|bridge| bridge.call_method0("may_make_steps")?.extract()) == Ok(true)
    }

    fn show_peak(&self, peak: &Peak) -> String {
        vramscope_render::peak::lines(peak).join("\n")
    }

    fn compiled_functions(&self) -> Result<Option<Vec<(CompiledFunction, Option<u32>)>>> {
        type Found = (String, Option<u32>, [u64; 4]);
        let found: Option<Vec<Found>> = self.call(|bridge| bridge.call_method0("compiled_functions")?.extract())?;
        let function = |(name, ordinal, [argument_bytes, output_bytes, temporary_bytes, donated_bytes]): Found| {
            let peak_bytes = (argument_bytes + output_bytes + temporary_bytes).saturating_sub(donated_bytes);
            (
                CompiledFunction { name, peak_bytes, argument_bytes, output_bytes, temporary_bytes, donated_bytes },
                ordinal,
            )
        };
        Ok(found.map(|all| all.into_iter().map(function).collect()))
    }

    fn knows_allocator_limit(&self) -> bool {
        self.call(|bridge| bridge.call_method0("knows_allocator_limit")?.extract()) == Ok(true)
    }

    fn allocator_limit(&self, gpu: &Gpu) -> Option<u64> {
        self.call(|bridge| bridge.call_method1("allocator_limit", (gpu.ordinal,))?.extract()).ok()?
    }

    fn grows_by_design(&self) -> bool {
        use crate::search::frames::{Running, code_text, running};
        let names = |one: &Running| (code_text(&one.frame, "co_filename"), code_text(&one.frame, "co_name"));
        self.call(|bridge| Ok(Situation::of(running(bridge.py())?.iter().map(names)).grows_by_design())) == Ok(true)
    }

    fn weights_and_state(&self, gpu: &Gpu) -> Option<[u64; 3]> {
        self.call(|bridge| {
            steps::weights_and_state(bridge.py(), bridge.call_method0("step_classes")?.extract()?, gpu.ordinal)
        })
        .ok()?
    }

    fn notice_shell(&self) {
        let _ = self.call(|bridge| bridge.call_method0("notice_shell").map(drop));
    }

    fn wake(&self) {
        let _ = self.call(|bridge| bridge.call_method0("wake").map(drop));
    }

    fn ask_for_gil(&self) {
        gil_request::ask_if_late();
    }

    fn can_be_interrupted(&self) -> bool {
        true
    }

    fn interrupt(&self) {
        if !IS_INTERRUPT_PENDING.swap(true, SeqCst) {
            // With the GIL: before 3.13, the main thread notices the call only when it takes that back.
            let add = |_: &Bound<PyModule>| {
                // SAFETY: the function takes no argument.
                Ok(unsafe { pyo3::ffi::Py_AddPendingCall(Some(self.on_interrupt), std::ptr::null_mut()) })
            };
            if self.call(add) != Ok(0) {
                IS_INTERRUPT_PENDING.store(false, SeqCst);
            }
        }
    }

    fn main_thread_answers(&self, timeout: Duration) -> bool {
        self.interrupt();
        vramscope_system::wait_until(timeout, Duration::from_millis(1), || !IS_INTERRUPT_PENDING.load(SeqCst))
    }

    fn watch_optimizers(&self, is_wanted: bool) -> bool {
        self.call(|bridge| bridge.call_method1("watch_optimizers", (is_wanted,))?.extract()).unwrap_or(false)
    }

    fn have_tasks_ended(&self) -> bool {
        self.call(|bridge| bridge.call_method0("have_tasks_ended")?.extract()).unwrap_or(true)
    }
}
