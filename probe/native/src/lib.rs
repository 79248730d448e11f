//! The probe for programs with no Python. The driver loads it at `cuInit`, as CUDA_INJECTION64_PATH tells it to.

mod libtorch;
mod program;

use std::{ffi::c_int, sync::OnceLock};

use libloading::os::unix::Library;
use vramscope_probe::Probe;

static PROBE: OnceLock<&'static Probe> = OnceLock::new();

/// Python has its own probe, which knows more.
fn runs_python() -> bool {
    // SAFETY: that is the function's signature, and it may be called at any time.
    unsafe { Library::this().get::<unsafe extern "C" fn() -> c_int>("Py_IsInitialized").is_ok_and(|is| is() != 0) }
}

/// Registered after the program's libraries were loaded, so it runs before they are torn down.
extern "C" fn stop() {
    if let Some(probe) = PROBE.get().filter(|probe| probe.is_ours()) {
        probe.stop();
    }
}

/// The driver is still starting, so this only starts threads. It reports success whatever happens.
#[unsafe(no_mangle)]
#[allow(non_snake_case)]
pub extern "C" fn InitializeInjection() -> c_int {
    let _ = std::panic::catch_unwind(|| {
        if PROBE.get().is_some() || runs_python() {
            return;
        }
        vramscope_probe::init_diagnostics();
        match Probe::start(Box::new(program::Native::new())) {
            Ok(probe) => {
                let _ = PROBE.set(probe);
                // SAFETY: the driver never unloads this library.
                unsafe { libc::atexit(stop) };
            }
            Err(problem) => eprintln!("vramscope: this process gets no probe. {problem}"),
        }
    });
    1
}
