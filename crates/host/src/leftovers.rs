//! Finds forked workers that have outlived their parent. They keep its device files open, and with them its memory,
//! while NVML names no living process.

use procfs::process::{Stat, StatFlags, all_processes};
use vramscope_gpu::{has_device_open, uses_cuda};
use vramscope_protocol::process_id::ProcessId;

/// Only those whose files this user may see.
pub fn leftovers() -> Vec<ProcessId> {
    let is_fork = |stat: &Stat| stat.flags & StatFlags::PF_FORKNOEXEC.bits() != 0;
    let is_leftover = |stat: &Stat| {
        is_fork(stat) && has_device_open(stat.pid) && uses_cuda(stat.pid as u32) && !has_device_open(stat.ppid)
    };
    let all = all_processes().into_iter().flatten().flatten().filter_map(|process| process.stat().ok());
    all.filter(is_leftover).map(|stat| ProcessId { pid: stat.pid as u32, start: stat.starttime }).collect()
}
