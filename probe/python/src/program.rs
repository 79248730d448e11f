//! The probe's way into a Python program: each method calls its namesake in `vramscope._bridge`.

use std::cell::{Cell, RefCell};

use pyo3::{
    prelude::*,
    types::{PyBytes, PyDict, PyList},
};
use vramscope_model::{
    action::StepKind,
    heap::Findings,
    lines::{Frame, Stacks, own_line},
    map::{BlockState, Segment},
    plan::Conditions,
    problem::{Problem, Result},
};
use vramscope_probe::guest::{Gpu, Program, Quarry, Usage, holding_interpreter};

use crate::{quiet, search};

thread_local! {
    /// What a signal handler raised while the main thread worked for the probe.
    static INTERRUPT: RefCell<Option<PyErr>> = const { RefCell::new(None) };
    static IS_WORKER: Cell<bool> = const { Cell::new(false) };
}

/// Raises it again, now that the probe is back in the program's own code.
pub fn resume_interrupt() -> PyResult<()> {
    INTERRUPT.take().map_or(Ok(()), Err)
}

/// These follow their namesakes in `vramscope._adapters.base`.
#[derive(FromPyObject)]
struct PyUsage {
    library: String,
    reserved: u64,
    in_use: u64,
    stranded: u64,
    activity: u64,
    pooled: bool,
    arena: Option<String>,
    peak: Option<u64>,
    taken: Option<u64>,
    limit: Option<u64>,
    stacks: Option<usize>,
    counters_address: Option<u64>,
}

type PyBlock<'py> = (u64, usize, Option<Bound<'py, PyList>>);
type PySegment<'py> = (String, u64, u64, u64, Option<u64>, bool, Vec<PyBlock<'py>>);

#[derive(FromPyObject)]
struct PyConditions {
    graphs: bool,
    process_group: bool,
    hidden_caches: bool,
    workspace_sizes: Vec<u64>,
    orphans: Vec<u64>,
    cache_doubts: Vec<String>,
}

pub struct PythonProgram {
    bridge: Py<PyModule>,
}

impl PythonProgram {
    pub fn new(bridge: Bound<PyModule>) -> PyResult<Self> {
        // The import happens now, on the program's own thread.
        quiet::gc(bridge.py())?;
        Ok(Self { bridge: bridge.unbind() })
    }

    fn call<T>(&self, work: impl FnOnce(&Bound<PyModule>) -> PyResult<T>) -> Result<T> {
        let attached = Python::try_attach(|py| {
            let guarded = || {
                Ok(work(self.bridge.bind(py)).map_err(|error| {
                    let problem = match error.is_instance_of::<crate::VramscopeError>(py) {
                        true => Problem::refused(error.value(py).to_string()),
                        false => Problem::refused(format!("The step stopped at {error}")),
                    };
                    let verdict = self.bridge.call_method1(py, "is_interrupt", (error.value(py), error.traceback(py)));
                    if verdict.and_then(|verdict| verdict.is_truthy(py)).unwrap_or(true) {
                        INTERRUPT.set(Some(error));
                    }
                    problem
                }))
            };
            holding_interpreter(|| quiet::quietly(py, guarded)).ok()
        });
        attached.flatten().unwrap_or_else(|| Err(Problem::refused("The program is exiting.")))
    }

    /// Like `call`, but never on the main thread, which waits meanwhile without the interpreter. Signal handlers run
    /// only there, and one must not run in the middle of a walk, or while tensors are on their way.
    fn call_undisturbed<T: Send>(&self, work: impl FnOnce(&Bound<PyModule>) -> PyResult<T> + Send) -> Result<T> {
        if IS_WORKER.get() {
            return self.call(work);
        }
        std::thread::scope(|scope| {
            let started = std::thread::Builder::new().spawn_scoped(scope, || self.call(work));
            let helper = started.map_err(|error| Problem::refused(format!("No thread could be started: {error}.")))?;
            helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }
}

/// The name that a variant has in JSON.
pub fn wire_name(variant: impl serde::Serialize) -> String {
    serde_json::json!(variant).as_str().unwrap_or_default().into()
}

/// The user's line in a list of PyTorch's frames. `cells` has the number of each file that is a notebook's cell.
pub fn line_of(frames: &Bound<PyList>, cells: &Bound<PyDict>) -> Option<String> {
    let frame = |frame: Bound<PyAny>| {
        let field = |name| frame.get_item(name).ok();
        let file = field("filename")?;
        let cell = cells.get_item(&file).ok().flatten().map(|number| format!("In [{number}]"));
        let line = field("line")?.extract().unwrap_or(0);
        Some(Frame { file: cell.unwrap_or_else(|| file.to_string()), line, function: field("name")?.to_string() })
    };
    own_line(frames.iter().filter_map(frame))
}

fn usage(read: PyUsage) -> Usage {
    Usage {
        library: read.library,
        reserved_bytes: read.reserved,
        in_use_bytes: read.in_use,
        stranded_bytes: read.stranded,
        activity: read.activity,
        pooled: read.pooled,
        arena: read.arena,
        peak_bytes: read.peak,
        taken_bytes: read.taken,
        limit_bytes: read.limit,
        stacks: read.stacks.and_then(|at| [Stacks::Off, Stacks::On, Stacks::Program].get(at).copied()),
        counters_address: read.counters_address,
    }
}

fn segment(library: &str, cells: &Bound<PyDict>, parts: PySegment) -> Segment {
    let (pool, stream, address, size_bytes, page_bytes, pinned, blocks) = parts;
    let mut segment = Segment {
        library: library.into(),
        pool,
        stream,
        address,
        size_bytes,
        page_bytes,
        pinned,
        ..Segment::default()
    };
    for (bytes, state, frames) in blocks {
        let state = [BlockState::Free, BlockState::InUse, BlockState::Pending][state.min(2)];
        let line = frames.filter(|_| state == BlockState::InUse).and_then(|frames| line_of(&frames, cells));
        segment.push(bytes, state, line.as_deref());
    }
    segment
}

impl Program for PythonProgram {
    /// One thread state for life. Making one for each call takes a lock that a fork would leave held in the child.
    fn host_worker(&self, life: &mut (dyn FnMut() + Send)) {
        IS_WORKER.set(true);
        // From 3.15 on, the interpreter counts as started only once `site`, which may have loaded the probe, is done.
        // SAFETY: it reads one flag, and may be called at any time.
        while unsafe { pyo3::ffi::Py_IsInitialized() } == 0 {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        Python::try_attach(|py| py.detach(life));
    }

    fn usage(&self, gpu: &Gpu) -> Vec<Usage> {
        let read =
            self.call(|bridge| bridge.call_method1("usage", (gpu.ordinal, gpu.has_context))?.extract::<Vec<PyUsage>>());
        read.unwrap_or_default().into_iter().map(usage).collect()
    }

    fn segments(&self, gpu: &Gpu, library: &str, insist: bool) -> Option<Vec<Segment>> {
        let read = self.call(|bridge| {
            let read: Option<Vec<PySegment>> =
                bridge.call_method1("segments", (gpu.ordinal, library, insist))?.extract()?;
            let cells = bridge.call_method0("cell_files")?.cast_into()?;
            Ok(read.map(|read| read.into_iter().map(|one| segment(library, &cells, one)).collect()))
        });
        read.ok()?
    }

    fn conditions(&self, gpus: &[Gpu], thorough: bool) -> Result<Conditions> {
        let ordinals: Vec<u32> = gpus.iter().map(|gpu| gpu.ordinal).collect();
        let PyConditions { graphs, process_group, hidden_caches, workspace_sizes, orphans, cache_doubts } =
            self.call(|bridge| bridge.call_method1("conditions", (ordinals, thorough))?.extract())?;
        Ok(Conditions { graphs, process_group, hidden_caches, workspace_sizes, orphans, cache_doubts })
    }

    fn search(&self, quarry: &Quarry) -> Result<Findings> {
        self.call_undisturbed(|bridge| search::findings(bridge, quarry))
    }

    fn perform_on(&self, gpu: &Gpu, step: StepKind) -> Result<()> {
        self.call(|bridge| bridge.call_method1("perform_on", (gpu.ordinal, gpu.has_context, wire_name(step))).map(drop))
    }

    fn perform(&self, gpus: Option<&[Gpu]>, step: StepKind, holders: &[String], addresses: &[u64]) -> Result<()> {
        let ordinals: Option<Vec<u32>> = gpus.map(|gpus| gpus.iter().map(|gpu| gpu.ordinal).collect());
        let ordinals = ordinals.as_deref();
        match step {
            StepKind::Drop | StepKind::Forget | StepKind::Reset => {
                let slots = self.call_undisturbed(|bridge| search::slots(bridge, ordinals, holders))?;
                self.call(|bridge| bridge.call_method1("release", (slots, step == StepKind::Drop)).map(drop))?;
            }
            StepKind::Offload | StepKind::Compact => self.call_undisturbed(|bridge| {
                bridge.call_method1(wire_name(step), (search::tensors(bridge, ordinals, addresses)?,)).map(drop)
            })?,
            StepKind::FreeOrphans => self.call(|bridge| bridge.call_method1("free_orphans", (addresses,)).map(drop))?,
            _ => {}
        }
        self.call(|bridge| quiet::gc(bridge.py())?.call_method0("collect").map(drop))
    }

    fn snapshot(&self) -> Result<Option<Vec<u8>>> {
        self.call(|bridge| {
            Ok(bridge.call_method0("pickled_snapshot")?.cast::<PyBytes>().ok().map(|pickled| pickled.as_bytes().into()))
        })
    }

    fn record_stacks(&self, enabled: bool) -> Result<()> {
        self.call(|bridge| bridge.call_method1("record_stacks", (enabled,)).map(drop))
    }

    fn notice_shell(&self) {
        let _ = self.call(|bridge| bridge.call_method0("notice_shell").map(drop));
    }

    fn wake(&self) {
        let _ = self.call(|bridge| bridge.call_method0("wake").map(drop));
    }
}
