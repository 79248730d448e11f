//! What both the probe and the host need from Linux: /proc, the run directory, the data directory and the clock.
//!
//! It runs inside watched processes too, so nothing here signals, traces or changes another process.

pub mod datadir;
pub mod host_ram;
pub mod jobs;
pub mod names;
pub mod park_note;
mod process;
pub mod rundir;
mod secrets;

use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

pub use process::{cpu_seconds, cpu_seconds_in, identify, is_alive, maps_file, memory_maps, owner, stat, user_name};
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
