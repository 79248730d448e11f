//! `vramscope._native`: the probe as a CPython extension.
//!
//! Every function that may wait for the engine, the driver or the dynamic loader releases the GIL first, since whoever
//! has their lock may be waiting for it.

mod allocator;
mod enum_names;
mod gc_pause;
mod gil_request;
mod magic;
mod moments;
mod own_stack;
mod program;
mod search;
mod steps;

use std::sync::{
    Mutex, PoisonError,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use magic::{Output, plain};
use program::PythonProgram;
use pyo3::{
    create_exception,
    exceptions::PyRuntimeError,
    prelude::*,
    types::{PyDict, PyList, PyTuple},
};
use vramscope_analysis::{
    actions::{ActionInfo, flow::Consent},
    advice::{ANY_SHELL, FrontEnd},
    findings::oom::Figures,
};
use vramscope_gpu::{ask_to_be_injected, loaded_driver, set_script_reader, watch_allocations, withdraw_injection};
use vramscope_probe::{Counters, Moment, Probe, SafePoints};
use vramscope_protocol::{
    action::ActionRequest,
    action_kind::ActionKind,
    device::DeviceRef,
    owner::Purpose,
    problem::{Problem, Result},
    text,
    wire::AdapterStatus,
};
use vramscope_render::event::EventText;

create_exception!(vramscope, VramscopeError, PyRuntimeError, "What went wrong, and the fix.");

/// Locked only while the GIL is held, so never across a fork.
static PROBE: Mutex<Option<&'static Probe>> = Mutex::new(None);

static WANTS_OWNERS: AtomicBool = AtomicBool::new(false);

fn running() -> Option<&'static Probe> {
    PROBE.lock().unwrap_or_else(PoisonError::into_inner).filter(|probe| probe.is_ours())
}

fn raise(problem: Problem) -> PyErr {
    VramscopeError::new_err(FrontEnd::Python(None).problem(&problem))
}

/// The problem, with its tips written into its detail.
fn spelled(problem: Problem, front_end: &FrontEnd) -> Problem {
    Problem { detail: front_end.problem(&problem), tips: Vec::new(), ..problem }
}

/// Runs `work` without the GIL.
fn call<T: Send>(py: Python, work: impl FnOnce(&Probe) -> Result<T> + Send) -> PyResult<T> {
    let probe = running().ok_or_else(|| VramscopeError::new_err("The probe has stopped."))?;
    let outcome = py.detach(|| work(probe));
    program::resume_interrupt()?;
    outcome.map_err(raise)
}

/// Like `call`, with the result as JSON.
fn ask<T: serde::Serialize + Send>(py: Python, work: impl FnOnce(&Probe) -> Result<T> + Send) -> PyResult<String> {
    serde_json::to_string(&call(py, work)?).map_err(|error| VramscopeError::new_err(error.to_string()))
}

/// For hooks in the program's own path, which a probe that has stopped must not break.
fn tell<T: Default + Send>(py: Python, work: impl FnOnce(&Probe) -> T + Send) -> PyResult<T> {
    running().map_or(Ok(T::default()), |_| call(py, |probe| Ok(work(probe))))
}

/// Runs the actions that wait, if the main thread is where it can.
fn at_moment(py: Python, moment: Moment) -> PyResult<()> {
    match running() {
        Some(probe) if moments::is_safe(py).unwrap_or(false) => py.detach(|| probe.safe_point(moment)),
        _ => {}
    }
    program::resume_interrupt()
}

/// The interpreter calls it on the main thread, between two instructions.
extern "C" fn on_interrupt(_: *mut std::ffi::c_void) -> std::ffi::c_int {
    program::IS_INTERRUPT_PENDING.store(false, SeqCst);
    // What a signal handler raised meanwhile goes to the program, as if the handler had run here.
    let raised =
        Python::try_attach(|py| at_moment(py, Moment::Interrupted).map_err(|error| error.restore(py)).is_err());
    if raised == Some(true) { -1 } else { 0 }
}

/// The driver calls it as it starts. In a child that has only inherited the variable which names it, it does nothing.
#[unsafe(no_mangle)]
#[allow(non_snake_case)]
pub extern "C" fn InitializeInjection() -> std::ffi::c_int {
    if WANTS_OWNERS.load(SeqCst) {
        let _ = std::panic::catch_unwind(|| watch_allocations(true));
        withdraw_injection();
    }
    1
}

fn parse<T: serde::de::DeserializeOwned>(json: &str) -> PyResult<T> {
    serde_json::from_str(json).map_err(|error| VramscopeError::new_err(error.to_string()))
}

#[pymodule]
mod _native {
    use super::*;

    #[pymodule_init]
    fn init(module: &Bound<PyModule>) -> PyResult<()> {
        vramscope_probe::init_diagnostics();
        module.add("VramscopeError", module.py().get_type::<VramscopeError>())
    }

    /// Starts this process's probe, with `bridge` as its way into Python. False if it has one already.
    #[pyfunction]
    fn start(bridge: Bound<PyModule>) -> PyResult<bool> {
        if running().is_some() {
            return Ok(false);
        }
        let (py, program) = (bridge.py(), PythonProgram::new(bridge, on_interrupt)?);
        let probe = match py.detach(|| Probe::start(Box::new(program))) {
            // Another thread has started one meanwhile.
            Err(_) if running().is_some() => return Ok(false),
            started => started.map_err(raise)?,
        };
        *PROBE.lock().unwrap_or_else(PoisonError::into_inner) = Some(probe);
        Ok(true)
    }

    #[pyfunction]
    fn stop(py: Python) {
        own_stack::stop();
        if let Some(probe) = running() {
            py.detach(|| probe.stop());
        }
    }

    /// Watches the driver's allocations, now or from its start. `frame` is the caller's, and `file` this module's.
    #[pyfunction]
    fn watch_driver(py: Python, frame: Bound<PyAny>, file: std::path::PathBuf) -> PyResult<()> {
        if own_stack::learn(&frame)? {
            set_script_reader(own_stack::read);
        } else {
            log::warn!("this interpreter's frames cannot be read, so owners have no lines");
        }
        WANTS_OWNERS.store(true, SeqCst);
        if !py.detach(|| watch_allocations(false)) {
            ask_to_be_injected(&file.to_string_lossy());
        }
        Ok(())
    }

    /// What `library` has taken on a GPU for buffers of its own, when it was called through a file with `through` in its path.
    #[pyfunction]
    fn buffer_bytes(py: Python, ordinal: u32, library: &str, through: &str) -> Option<u64> {
        py.detach(|| vramscope_probe::seen_bytes(ordinal, Some(library), Purpose::Buffers, through))
    }

    #[pyfunction]
    fn allocations_version() -> u64 {
        vramscope_gpu::allocations_version()
    }

    /// The objects of exactly that class. Python code must not hold the list of all objects, which has tuples that other
    /// threads are still building.
    #[pyfunction]
    fn objects_of<'py>(class: Bound<'py, PyAny>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let all = gc_pause::gc(class.py())?.call_method0("get_objects")?.cast_into::<PyList>()?;
        Ok(all.iter().filter(|object| object.get_type().is(&class)).collect())
    }

    /// `None` unless all of them can be read.
    #[pyfunction]
    fn read_words(address: u64, count: usize) -> Option<Vec<u64>> {
        let mut words = vec![0; count];
        vramscope_probe::read_scattered([(address, 8 * count)], &mut words).map(|()| words)
    }

    /// Records this thread until `end_peak`. `setup` is called with whether the request is for the CPU.
    #[pyfunction]
    fn begin_peak(py: Python, request: &str, setup: Bound<PyAny>, frame: Bound<PyAny>) -> PyResult<()> {
        let request = parse(request)?;
        let is_on_cpu = call(py, |probe| probe.begin_peak(request))?;
        let begun = setup.call1((is_on_cpu,)).and_then(|setup| steps::begin_here(&setup, &frame).map_err(raise));
        begun.inspect_err(|error| _ = running().map(|probe| probe.end_peak(Err(Problem::refused(error.to_string())))))
    }

    /// With `is_whole` false the step has raised, and is not described.
    #[pyfunction]
    fn end_peak(py: Python, is_whole: bool) -> PyResult<String> {
        let log = steps::end_here(py)
            .and_then(|log| is_whole.then_some(log).ok_or_else(|| Problem::refused("The step raised an error.")));
        ask(py, |probe| probe.end_peak(log))
    }

    #[pyfunction]
    fn show_peak(peak: &str) -> PyResult<Output> {
        let peak = parse(peak)?;
        Ok((
            plain(&vramscope_render::peak::lines(&peak)),
            vramscope_render::html::frame(vramscope_render::peak::markup(&peak)),
        ))
    }

    #[pyfunction]
    fn phase_started(py: Python) -> PyResult<u64> {
        tell(py, Probe::phase_started)
    }

    #[pyfunction]
    fn phase_ended(py: Python, number: u64, name: &str, start: f64) -> PyResult<()> {
        tell(py, |probe| probe.phase_ended(number, name, start))
    }

    #[pyfunction]
    fn owners(py: Python) -> PyResult<String> {
        ask(py, Probe::owners)
    }

    #[pyfunction]
    fn show_owners(py: Python, all: bool) -> PyResult<String> {
        Ok(plain(&vramscope_render::owners::lines(&call(py, Probe::owners)?, all, &FrontEnd::Magic(None))))
    }

    #[pyfunction]
    fn after_fork(py: Python) -> PyResult<()> {
        steps::after_fork();
        gc_pause::after_fork(py)
    }

    /// Runs the actions that wait. `by_script` says that more calls will come, so actions may wait for them.
    #[pyfunction]
    fn safe_point(py: Python, by_script: bool) -> PyResult<()> {
        let Some(probe) = running() else { return Ok(()) };
        if by_script && probe.state().safe_points == SafePoints::Never {
            probe.state().safe_points = SafePoints::WhenCalled;
        }
        if probe.wants_safe_point() {
            py.detach(|| probe.safe_point(Moment::Chosen));
        }
        program::resume_interrupt()
    }

    /// PyTorch calls it on whichever thread made the step.
    #[pyfunction]
    #[pyo3(signature = (*_arguments))]
    fn after_optimizer_step(py: Python, _arguments: Bound<PyTuple>) -> PyResult<()> {
        // SAFETY: neither call can fail.
        let is_main = unsafe { libc::syscall(libc::SYS_gettid) == libc::c_long::from(libc::getpid()) };
        if is_main { at_moment(py, Moment::StepEnd) } else { Ok(()) }
    }

    #[pyfunction]
    fn wants_safe_point() -> bool {
        running().is_some_and(Probe::wants_safe_point)
    }

    #[pyfunction]
    fn shell_state(cell_running: bool, name: Option<String>) {
        if let Some(mut state) = running().map(Probe::state) {
            state.safe_points = SafePoints::BetweenCells;
            state.cell_running = cell_running;
            state.name = name;
        }
    }

    #[pyfunction]
    fn cell_started(py: Python) -> PyResult<()> {
        tell(py, Probe::cell_started)
    }

    #[pyfunction]
    fn cell_ended(py: Python, count: Option<u64>, start: f64, id: Option<&str>, error: Option<&str>) -> PyResult<()> {
        tell(py, |probe| probe.cell_ended(count, start, id, error))
    }

    #[pyfunction]
    fn is_parked() -> bool {
        running().is_some_and(Probe::is_parked)
    }

    #[pyfunction]
    fn is_lost() -> bool {
        running().is_some_and(Probe::is_lost)
    }

    /// What others have done to this process since the last call, and when.
    #[pyfunction]
    fn announcements() -> Vec<(f64, String)> {
        let told = running().map(|probe| std::mem::take(&mut probe.state().announcements));
        told.into_iter()
            .flatten()
            .filter_map(|(time, what)| Some((time, text::printable(&what.announcement()?))))
            .collect()
    }

    #[pyfunction]
    fn adapters_changed(adapters: Vec<(String, Option<String>, Option<String>)>) {
        if let Some(probe) = running() {
            for (library, failure, limitation) in &adapters {
                log::info!(
                    "adapter {library}: {}",
                    failure.as_ref().or(limitation.as_ref()).map_or("on", String::as_str)
                );
            }
            let status = |(library, failure, limitation)| AdapterStatus { library, failure, limitation };
            probe.state().adapters = adapters.into_iter().map(status).collect();
        }
    }

    #[pyfunction]
    fn ledgers(py: Python) -> PyResult<String> {
        ask(py, Probe::ledgers)
    }

    #[pyfunction]
    fn holders(py: Python, device: Option<&str>, on_main_thread: bool) -> PyResult<String> {
        let device = device.map(str::parse).transpose().map_err(raise)?;
        ask(py, |probe| probe.holders(device, on_main_thread))
    }

    #[pyfunction]
    fn act(py: Python, request: &str, on_main_thread: bool) -> PyResult<String> {
        let request: ActionRequest = parse(request)?;
        let front_end = FrontEnd::Python(request.device.clone());
        ask(py, |probe| probe.act(request, on_main_thread).map_err(|problem| spelled(problem, &front_end)))
    }

    /// Each action that a process can do to itself: its command, its summary, and whether it takes holders.
    #[pyfunction]
    fn actions() -> Vec<(&'static str, &'static str, bool)> {
        let own = ActionKind::ALL.into_iter().filter(|action| action.is_done_by_probe());
        own.map(|action| (action.command(), action.summary(), action.takes_holders())).collect()
    }

    #[pyfunction]
    fn show_overview(py: Python, device: Option<&str>, all: bool) -> PyResult<Output> {
        let device = device.map(str::parse).transpose().map_err(raise)?;
        let overview = call(py, |probe| probe.overview(device.clone(), all))?;
        Ok(magic::overview(&overview, device))
    }

    /// Does an action for `%vram`. `confirm` is given the plan's output, and raises unless the user agrees.
    #[pyfunction]
    fn run_action(request: &str, is_agreed: bool, on_main_thread: bool, confirm: Bound<PyAny>) -> PyResult<Output> {
        let (py, request): (_, ActionRequest) = (confirm.py(), parse(request)?);
        let front_end = FrontEnd::Magic(request.device.clone());
        let request = match request.device.is_none() && !request.action.definition().needs_gpu {
            true => ActionRequest { device: call(py, Probe::ledgers)?.is_empty().then_some(DeviceRef::Cpu), ..request },
            false => request,
        };
        let perform =
            |request| call(py, |probe| probe.act(request, on_main_thread).map_err(|it| spelled(it, &front_end)));
        let ask = |plan: &_| confirm.call1((magic::report(plan, &front_end),)).map(drop);
        let consent = if is_agreed { Consent::Given } else { Consent::Typed };
        Ok(magic::report(&consent.carry_out(request, perform, ask)?, &front_end))
    }

    #[pyfunction]
    fn parse_size(typed: &str) -> PyResult<u64> {
        vramscope_render::typed::size(typed).map_err(VramscopeError::new_err)
    }

    #[pyfunction]
    fn format_size(size_bytes: u64) -> String {
        vramscope_protocol::text::size(size_bytes)
    }

    #[pyfunction]
    fn parse_device(typed: &str) -> PyResult<String> {
        Ok(typed.parse::<DeviceRef>().map_err(raise)?.to_string())
    }

    #[pyfunction]
    fn oom_is_due() -> bool {
        running().is_some_and(Probe::oom_is_due)
    }

    /// Takes what PyTorch gives an observer: the device, and the bytes asked for, allowed and free.
    #[pyfunction]
    fn failed(py: Python, told: (u32, u64, u64, u64), frames: Bound<PyList>, cells: Bound<PyDict>) -> PyResult<()> {
        let device = Some(told.0);
        let requested = Some(told.1);
        let limit = Some(told.2);
        let free = Some(told.3);
        let figures = Figures { library: Some("pytorch".into()), device, requested, limit, free, ..Figures::default() };
        let line = program::line_of(&frames, &cells);
        tell(py, |probe| probe.failed(figures, line))
    }

    /// `None` for an error that is not about GPU memory. Only in a notebook does the program go on.
    #[pyfunction]
    fn explain(
        py: Python,
        message: &str,
        frames: Bound<PyList>,
        cells: Bound<PyDict>,
        is_in_notebook: bool,
    ) -> PyResult<Option<Output>> {
        let line = program::line_of(&frames, &cells);
        Ok(tell(py, |probe| probe.explain_error(message, line))?.map(|explanation| {
            let (more, finding) = (explanation.remarks(is_in_notebook), &explanation.finding);
            let front_end = if is_in_notebook { FrontEnd::Magic(None) } else { ANY_SHELL };
            (
                plain(&vramscope_render::finding::lines(finding, &more, &front_end)),
                vramscope_render::html::frame(vramscope_render::finding::markup(finding, &more, &front_end)),
            )
        }))
    }

    /// Calls a native function while `namespace` has None under `name`, unless it has that name. No bytecode runs
    /// meanwhile, so no other thread sees it.
    #[pyfunction]
    fn call_masking<'py>(
        namespace: Bound<PyDict>,
        name: &str,
        function: Bound<'py, PyAny>,
        arguments: Bound<'py, PyTuple>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let is_masked = !namespace.contains(name)? && namespace.set_item(name, None::<bool>).is_ok();
        let result = function.call1(arguments);
        if is_masked && namespace.get_item(name)?.is_some_and(|value| value.is_none()) {
            namespace.del_item(name)?;
        }
        result
    }

    /// Calls a native function, unless `obstacles` has an item. No other thread can add one between the look and the call.
    #[pyfunction]
    #[pyo3(signature = (obstacles, function, *arguments))]
    fn call_unless<'py>(
        obstacles: Bound<PyList>,
        function: Bound<'py, PyAny>,
        arguments: Bound<'py, PyTuple>,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        obstacles.is_empty().then(|| function.call1(arguments)).transpose()
    }

    #[pyfunction]
    fn find_counters(py: Python, ordinal: u32, values: Option<Counters>) -> Option<vramscope_probe::CountersAddress> {
        py.detach(|| vramscope_probe::find_counters(ordinal, values.as_ref()))
    }

    #[pyfunction]
    fn read_counters(address: vramscope_probe::CountersAddress) -> Option<Counters> {
        vramscope_probe::read_counters(address)
    }

    #[pyfunction]
    fn large_segment_bytes(settings: &str) -> u64 {
        vramscope_analysis::ledger::segments::large_segment_bytes(settings)
    }

    #[pyfunction]
    fn driver_in_use(py: Python) -> bool {
        py.detach(|| loaded_driver().is_some())
    }

    /// (ordinal, bytes, buffer id) of the driver allocation at each address.
    #[pyfunction]
    fn allocations(py: Python, addresses: Vec<u64>) -> Vec<Option<(u32, u64, u64)>> {
        py.detach(|| {
            let driver = loaded_driver();
            let found = |address| driver?.pointer(address).map(|at| (at.ordinal, at.size_bytes, at.buffer_id));
            addresses.into_iter().map(found).collect()
        })
    }

    #[pyfunction]
    fn free_orphan(py: Python, address: u64, buffer_id: u64) -> bool {
        py.detach(|| loaded_driver().is_some_and(|driver| driver.free_orphan(address, buffer_id)))
    }

    /// The host RAM that can be taken without swapping or meeting a cgroup's limit.
    #[pyfunction]
    fn available_host_ram(py: Python) -> Option<u64> {
        py.detach(|| vramscope_system::host_ram::available_bytes(std::process::id(), 0.0))
    }
}
