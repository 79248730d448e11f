//! Single facts about a process, from /proc.

use procfs::{
    FromBufRead,
    process::{MMapPath, MemoryMap, MemoryMaps, Stat},
};
use vramscope_protocol::process_id::ProcessId;

/// The kernel's record of a process, unless it has ended.
pub fn stat(pid: u32) -> Option<Stat> {
    let stat = procfs::process::Process::new(pid.try_into().ok()?).and_then(|process| process.stat()).ok()?;
    // A zombie leader may have living threads, which still hold the GPU.
    (!matches!(stat.state, 'Z' | 'X') || stat.num_threads > 1).then_some(stat)
}

pub fn is_exiting(stat: &Stat) -> bool {
    stat.flags & procfs::process::StatFlags::PF_EXITING.bits() != 0
}

/// The id of the living process that has this PID.
pub fn identify(pid: u32) -> Option<ProcessId> {
    stat(pid).map(|stat| ProcessId { pid, start: stat.starttime })
}

pub fn user_name(uid: u32) -> String {
    uzers::get_user_by_uid(uid).map_or(uid.to_string(), |user| user.name().to_string_lossy().into())
}

/// The user whom the process runs as.
pub fn owner(pid: u32) -> Option<u32> {
    // Not the owner of its folder in /proc, which is root once it has changed its user.
    Some(procfs::process::Process::new(pid.try_into().ok()?).and_then(|process| process.status()).ok()?.euid)
}

pub fn is_alive(id: ProcessId) -> bool {
    identify(id.pid) == Some(id)
}

pub fn cpu_seconds_in(stat: &Stat) -> f64 {
    (stat.utime + stat.stime) as f64 / procfs::ticks_per_second() as f64
}

pub fn cpu_seconds(id: ProcessId) -> Option<f64> {
    stat(id.pid).filter(|stat| stat.starttime == id.start).map(|stat| cpu_seconds_in(&stat))
}

/// The process's mappings, unless they are hidden from this user.
pub fn memory_maps(process: impl std::fmt::Display) -> Option<Vec<MemoryMap>> {
    // A mapped file's name need not be UTF-8, and procfs would refuse the whole list for it.
    let text = std::fs::read(format!("/proc/{process}/maps")).ok()?;
    MemoryMaps::from_buf_read(String::from_utf8_lossy(&text).as_bytes()).ok().map(|maps| maps.0)
}

/// Whether the path of a mapped file has this text in it.
pub fn maps_file(maps: &[MemoryMap], part: &str) -> bool {
    maps.iter().any(|map| matches!(&map.pathname, MMapPath::Path(path) if path.to_string_lossy().contains(part)))
}
