//! All that touches a GPU or a watched process.
//!
//! `guest` runs inside the watched process, and `host` in whoever watches it. They meet in `rundir`.

pub mod datadir;
pub mod guest;
pub mod host;
pub mod host_ram;
pub mod nvml;
pub mod park;
pub mod resident;
pub mod rundir;
mod timeout_runner;

use std::time::{SystemTime, UNIX_EPOCH};

use procfs::process::Stat;
use vramscope_protocol::{Time, process_id::ProcessId};

pub fn now() -> Time {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0.0, |since| since.as_millis() as f64 / 1000.0)
}

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}

/// The kernel's record of a process, unless it has ended.
pub(crate) fn stat(pid: u32) -> Option<Stat> {
    let stat = procfs::process::Process::new(pid.try_into().ok()?).and_then(|process| process.stat()).ok()?;
    // A zombie leader may have living threads, which still hold the GPU.
    (!matches!(stat.state, 'Z' | 'X') || stat.num_threads > 1).then_some(stat)
}

/// The id of the living process that has this PID.
pub fn identify(pid: u32) -> Option<ProcessId> {
    stat(pid).map(|stat| ProcessId { pid, start: stat.starttime })
}

pub fn user_name(uid: u32) -> String {
    uzers::get_user_by_uid(uid).map_or(uid.to_string(), |user| user.name().to_string_lossy().into())
}

/// The user whom the process runs as.
pub(crate) fn owner(pid: u32) -> Option<u32> {
    // Not the owner of its folder in /proc, which is root once it has changed its user.
    Some(procfs::process::Process::new(pid.try_into().ok()?).and_then(|process| process.status()).ok()?.euid)
}

pub fn is_alive(id: ProcessId) -> bool {
    identify(id.pid) == Some(id)
}
