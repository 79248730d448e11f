//! What both the probe and the host need from Linux: /proc, the run directory, the data directory and the clock.
//!
//! It runs inside watched processes too, so nothing here signals, traces or changes another process.

pub mod datadir;
pub mod host_ram;
pub mod idle_note;
pub mod jobs;
pub mod names;
pub mod park_note;
mod per_process;
mod process;
pub mod rundir;
mod secrets;

use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

pub use per_process::PerProcess;
pub use process::{
    cpu_seconds, cpu_seconds_in, identify, is_alive, is_exiting, maps_file, memory_maps, owner, stat, user_name,
};
use vramscope_protocol::Time;

pub fn now() -> Time {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0.0, |since| since.as_millis() as f64 / 1000.0)
}

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}

/// Checks `is_met` once in every `period`. False if the time ran out first.
pub fn wait_until(timeout: Duration, period: Duration, mut is_met: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + timeout;
    while !is_met() {
        if Instant::now() >= deadline {
            return false;
        }
        std::thread::sleep(period);
    }
    true
}

/// From now on a write past the limit on file sizes fails, and does not end this process.
pub fn survive_file_size_limit() {
    // SAFETY: ignoring a signal runs no code.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
}

/// For a process that a probe has started: closes the program's files, and takes signals in the usual way.
pub fn shed_inheritance() {
    let open = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let open: Vec<i32> = open.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    // SAFETY: this process has opened nothing yet, and the set is filled in before it is read.
    unsafe {
        open.into_iter().filter(|descriptor| *descriptor > libc::STDERR_FILENO).for_each(|it| _ = libc::close(it));
        let mut none = std::mem::MaybeUninit::uninit();
        libc::sigemptyset(none.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, none.as_ptr(), std::ptr::null_mut());
        libc::signal(libc::SIGCHLD, libc::SIG_DFL);
    }
}
