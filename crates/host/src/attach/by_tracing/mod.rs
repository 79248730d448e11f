//! Attaches as a debugger would. One thread is stopped where it holds none of the C library's locks, and starts another.
//!
//! The new thread loads the probe, so the program's own never calls `dlopen`. Whenever this process dies, the borrowed
//! thread goes back to where it was by itself. `machine_code` has what the two threads run.

mod inject;
mod machine_code;
mod memory;
mod moment;
mod package_copy;
mod program;
mod rights;
mod symbols;
mod thread;

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use inject::Injection;
use memory::Memory;
use package_copy::Package;
use program::Program;
use vramscope_protocol::{
    loading::{FAILED, MESSAGE_BYTES, STARTED},
    problem::{Problem, Result},
    process::Process,
};

/// For how long a thread at a safe moment is looked for.
const MOMENT_TIMEOUT: Duration = Duration::from_secs(3);
/// The probe needs the GIL and the dynamic loader's lock, which the program may keep for a while.
const START_TIMEOUT: Duration = Duration::from_secs(30);
const REMARK_DELAY: Duration = Duration::from_secs(1);
const POLL_PERIOD: Duration = Duration::from_millis(2);

pub fn load_probe(process: &Process, package: &str, on_wait: &dyn Fn(&str)) -> Result<()> {
    let attempt = || {
        let memory = Memory::open(process.pid).map_err(|error| rights::explain(process.pid, &error))?;
        if !vramscope_system::wait_until(START_TIMEOUT + MOMENT_TIMEOUT, POLL_PERIOD, || memory.try_lock()) {
            return Err(Problem::busy("is being attached to by another `vramscope attach`. Wait for that command."));
        }
        rights::check_state(process.pid)?;
        rights::check_descriptors(process.pid)?;
        // It is tied to the process that had this PID when it was opened.
        if !vramscope_system::is_alive(process.id) {
            return Err(Problem::refused(""));
        }
        let program = Program::read(process.pid, &memory)?;
        let package = Package::for_process(process.pid, package)?;
        let report = start_loader(process.pid, &memory, &program, &package.library())?;
        wait_for_start(&memory, report, on_wait)
    };
    attempt().map_err(|problem| match vramscope_system::is_alive(process.id) {
        true => Problem { detail: format!("PID {} {problem}", process.pid), ..problem },
        false => Problem::not_found(format!("PID {} has exited.", process.pid)),
    })
}

/// Returns the address of the loader's report.
fn start_loader(pid: u32, memory: &Memory, program: &Program, library: &str) -> Result<u64> {
    let injection = Injection::new(pid, memory, program, library)?;
    let deadline = Instant::now() + MOMENT_TIMEOUT;
    while Instant::now() < deadline {
        for tid in moment::candidates(pid) {
            if let Some(report) = injection.attempt(tid)? {
                return Ok(report);
            }
        }
        memory
            .read::<u8>(program.stub_address)
            .map_err(|_| Problem::refused("has started another program. Attach again."))?;
        sleep(POLL_PERIOD / 4);
    }
    Err(Problem::refused(format!(
        "had no thread that could be paused safely within {} s, so nothing was loaded. Try again, or start the \
         program with `vramscope run`.",
        MOMENT_TIMEOUT.as_secs()
    )))
}

fn wait_for_start(memory: &Memory, report: u64, on_wait: &dyn Fn(&str)) -> Result<()> {
    let (started, mut has_remarked) = (Instant::now(), false);
    while started.elapsed() < START_TIMEOUT {
        match memory.read::<u32>(report) {
            Ok(STARTED) => return Ok(()),
            Ok(FAILED) => {
                let why = memory.text(report + size_of::<u32>() as u64, MESSAGE_BYTES).unwrap_or_default();
                return Err(Problem::refused(format!("could not load the probe, and continues as before. {why}")));
            }
            Ok(_) => sleep(POLL_PERIOD),
            Err(_) => return Err(Problem::refused("is ending, or has started another program. Attach again.")),
        }
        if started.elapsed() >= REMARK_DELAY && !std::mem::replace(&mut has_remarked, true) {
            on_wait("Waiting for the program to release the GIL or the dynamic loader.");
        }
    }
    Err(Problem::no_answer(
        "is still busy in native code. The probe will start when that code returns. Check with `vramscope ps`.",
    ))
}
