//! The probe as a plain library, for programs with no Python.
//!
//! The driver loads it at `cuInit`, as CUDA_INJECTION64_PATH tells it to. `vramscope attach` loads it into any running
//! program, and in one that has Python it starts the Python probe instead.

mod catch;
mod libtorch;
mod lines;
mod program;
mod python;

use std::{
    ffi::{CStr, CString, OsStr, c_int},
    mem::MaybeUninit,
    os::unix::ffi::OsStrExt,
    path::Path,
    sync::{Mutex, OnceLock, atomic::Ordering::SeqCst},
    time::Duration,
};

use libloading::os::unix::Library;
use python::Python;
use vramscope_probe::Probe;
use vramscope_protocol::{
    loading::{FAILED, LoadReport, MESSAGE_BYTES, STARTED, STARTING},
    problem::{Problem, Result},
};
use vramscope_system::wait_until;

/// A Python that has not started after this long is taken to be only linked in.
const PYTHON_START_TIMEOUT: Duration = Duration::from_millis(500);

/// A forked child has its parent's, which is not its own.
static PROBE: Mutex<Option<&'static Probe>> = Mutex::new(None);

/// Registered after the program's libraries were loaded, so it runs before they are torn down.
extern "C" fn stop() {
    if let Some(probe) = PROBE.try_lock().ok().and_then(|probe| *probe).filter(|probe| probe.is_ours()) {
        probe.stop();
    }
}

/// `is_injected` says that the driver is calling, from its own start.
fn start(is_injected: bool) -> Result<()> {
    let start = || {
        let mut known = PROBE.try_lock().map_err(|_| Problem::busy("The probe is already starting."))?;
        if known.is_none_or(|probe| !probe.is_ours()) {
            vramscope_probe::init_diagnostics();
            vramscope_gpu::watch_allocations(is_injected);
            *known = Some(Probe::start(Box::new(program::Native::new()))?);
            // SAFETY: nothing unloads this library.
            unsafe { libc::atexit(stop) };
        }
        Ok(())
    };
    std::panic::catch_unwind(start).unwrap_or_else(|_| Err(Problem::refused("The probe had an internal error.")))
}

fn tell_python_probe() {
    let path = Path::new(OsStr::from_bytes(package_folder().to_bytes())).join("_native.abi3.so");
    // SAFETY: with RTLD_NOLOAD nothing is loaded, and the function has the signature that the driver asks for.
    unsafe {
        if let Ok(library) = Library::open(Some(path), libc::RTLD_NOLOAD | libc::RTLD_LAZY)
            && let Ok(tell) = library.get::<extern "C" fn() -> c_int>("InitializeInjection")
        {
            tell();
        }
    }
}

/// The driver is still starting, so this calls nothing of it. It reports success whatever happens.
#[unsafe(no_mangle)]
#[allow(non_snake_case)]
pub extern "C" fn InitializeInjection() -> c_int {
    // Python has its own probe, which knows more.
    if Python::find().is_some_and(Python::is_running) {
        tell_python_probe();
    } else if let Err(problem) = start(true) {
        eprintln!("vramscope: this process gets no probe. {problem}");
    }
    1
}

/// Where this library is, which is in the Python package.
#[inline(never)]
fn package_folder() -> &'static CStr {
    static FOLDER: OnceLock<CString> = OnceLock::new();
    FOLDER.get_or_init(|| {
        let mut about = MaybeUninit::<libc::Dl_info>::zeroed();
        // SAFETY: the address is in this library, so the call fills in its file's name.
        let file = unsafe {
            libc::dladdr(stop as *const _, about.as_mut_ptr());
            CStr::from_ptr(about.assume_init().dli_fname).to_bytes()
        };
        CString::new(&file[..file.iter().rposition(|byte| *byte == b'/').unwrap_or(0)]).unwrap_or_default()
    })
}

/// # Safety
/// `report` must stay valid, and nothing else may write its message.
unsafe fn finish(report: *mut LoadReport, failure: &[u8]) {
    // SAFETY: the last byte of the message stays zero.
    unsafe {
        std::ptr::copy_nonoverlapping(
            failure.as_ptr(),
            (&raw mut (*report).message).cast(),
            failure.len().min(MESSAGE_BYTES - 1),
        );
        (*report).state.store(if failure.is_empty() { STARTED } else { FAILED }, SeqCst);
    }
}

/// It is apart so that its destructors are not in a frame which Python may unwind.
#[inline(never)]
unsafe fn start_and_report(report: *mut LoadReport) {
    // SAFETY: as for `finish`.
    unsafe { finish(report, start(false).err().map(|problem| problem.detail).unwrap_or_default().as_bytes()) };
}

/// The whole life of the thread that `vramscope attach` starts.
///
/// # Safety
/// `report` must stay valid, and the thread must be new.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn vramscope_attach(report: *mut LoadReport) {
    let has_started =
        |python: &Python| wait_until(PYTHON_START_TIMEOUT, Duration::from_millis(1), || python.is_running());
    let folder = package_folder();
    // SAFETY: the caller vouches for both.
    unsafe {
        libc::pthread_detach(libc::pthread_self());
        match Python::find().filter(has_started) {
            Some(python) => {
                python.boot(folder, || (*report).state.store(STARTING, SeqCst), |failure| finish(report, failure))
            }
            None => start_and_report(report),
        }
    }
}
