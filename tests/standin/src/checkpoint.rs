//! The checkpoint calls. A process's state is in the file `PID.state`, and while that is not 0 its allocations block.
//!
//! With STANDIN_DIE_AFTER set to a call's last word, the caller is killed when that call is done. A call fails where
//! there is a file `fail-WORD`. With the shape `restores-inside`, a thread of the parked process asks for the memory, as
//! in the real driver. That thread waits while there is a file `pause-restore`.

use std::{env, fs, path::PathBuf, thread, time::Duration};

use crate::{devices, has_shape, kernel::admit, nvml, put, shared_folder};

const OUT_OF_MEMORY: u32 = 2;
const NOT_INITIALIZED: u32 = 3;
const OPERATING_SYSTEM: u32 = 304;
const ILLEGAL_STATE: u32 = 401;
const RUNNING: u32 = 0;
const LOCKED: u32 = 1;
pub const CHECKPOINTED: u32 = 2;
const FAILED: u32 = 3;

fn file(pid: u32) -> PathBuf {
    shared_folder().join(format!("{pid}.state"))
}

pub fn state(pid: u32) -> u32 {
    fs::read(file(pid)).map_or(RUNNING, |text| text.len() as u32)
}

/// The state is the file's length, which changes in one step.
fn set(pid: u32, state: u32) {
    fs::OpenOptions::new().create(true).append(true).open(file(pid)).unwrap().set_len(state.into()).unwrap();
}

const POLL_PERIOD: Duration = Duration::from_millis(10);

/// It sleeps on a futex, as the real driver does.
pub fn wait_until_running() {
    while state(std::process::id()) != RUNNING {
        thread::park_timeout(POLL_PERIOD);
    }
}

fn restore_request(pid: u32) -> PathBuf {
    shared_folder().join(format!("{pid}.restore"))
}

pub fn start_restore_thread() {
    let serve = || {
        let pid = std::process::id();
        loop {
            if restore_request(pid).exists() && !has_shape("pause-restore") {
                let fits = |device| admit(device, nvml::bytes_of(pid, device + 1).unwrap_or(0));
                set(pid, if (0..devices()).all(fits) { LOCKED } else { FAILED });
                fs::remove_file(restore_request(pid)).unwrap();
            }
            thread::sleep(POLL_PERIOD);
        }
    };
    if has_shape("restores-inside") {
        thread::spawn(serve);
    }
}

fn advance(word: &str, pid: u32, from: u32, to: u32) -> u32 {
    if state(pid) != from || shared_folder().join(format!("fail-{word}")).exists() {
        return ILLEGAL_STATE;
    }
    set(pid, to);
    if env::var("STANDIN_DIE_AFTER").is_ok_and(|chosen| chosen == word) {
        // SAFETY: it ends this process.
        unsafe { libc::raise(libc::SIGKILL) };
    }
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuCheckpointProcessGetState(pid: u32, place: &mut u32) -> u32 {
    if shared_folder().join(pid.to_string()).exists() { put(place, state(pid)) } else { NOT_INITIALIZED }
}

#[unsafe(no_mangle)]
extern "C" fn cuCheckpointProcessLock(pid: u32, timeout: &u32) -> u32 {
    assert!(*timeout > 0 && pid != std::process::id(), "a real driver could hang here");
    advance("Lock", pid, RUNNING, LOCKED)
}

#[unsafe(no_mangle)]
extern "C" fn cuCheckpointProcessCheckpoint(pid: u32, _: usize) -> u32 {
    advance("Checkpoint", pid, LOCKED, CHECKPOINTED)
}

#[unsafe(no_mangle)]
extern "C" fn cuCheckpointProcessRestore(pid: u32, _: usize) -> u32 {
    match state(pid) {
        FAILED => OPERATING_SYSTEM,
        CHECKPOINTED if has_shape("restores-inside") => {
            fs::write(restore_request(pid), "").unwrap();
            while restore_request(pid).exists() && fs::read(format!("/proc/{pid}/maps")).is_ok_and(|it| !it.is_empty())
            {
                thread::sleep(POLL_PERIOD);
            }
            if state(pid) == LOCKED { 0 } else { OUT_OF_MEMORY }
        }
        CHECKPOINTED
            if (1..=devices()).any(|handle| nvml::bytes_of(pid, handle).unwrap_or(0) > nvml::free_bytes(handle)) =>
        {
            set(pid, FAILED);
            OUT_OF_MEMORY
        }
        _ => advance("Restore", pid, CHECKPOINTED, LOCKED),
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuCheckpointProcessUnlock(pid: u32, _: usize) -> u32 {
    advance("Unlock", pid, LOCKED, RUNNING)
}
