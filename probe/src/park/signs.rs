//! Signs, from outside, of what the driver cannot checkpoint. Trying it anyway can hang the process or the GPU.

use std::fs;

use vramscope_protocol::{MIB, process::Process};

/// Each context maps this much of the unified memory driver for its own use. More is managed memory.
const OWN_UNIFIED_BYTES: u64 = 2 * MIB;

/// Why the process must not be parked. What cannot be read is a reason too.
pub fn obstacle(process: &Process) -> Option<&'static str> {
    let folder = format!("/proc/{}", process.pid);
    let Ok(maps) = fs::read(format!("{folder}/maps")) else { return Some("hides what it has mapped") };
    let tasks = fs::read_dir(format!("{folder}/task")).into_iter().flatten().flatten();
    let threads: String = tasks.filter_map(|task| fs::read_to_string(task.path().join("comm")).ok()).collect();
    judge(&String::from_utf8_lossy(&maps), &threads.to_lowercase(), process.memory.len(), process.rank.is_some())
}

fn judge(maps: &str, threads: &str, gpus: usize, is_rank: bool) -> Option<&'static str> {
    let length = |line: &str| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        u64::from_str_radix(end, 16).ok()?.checked_sub(u64::from_str_radix(start, 16).ok()?)
    };
    let unified: u64 = maps.lines().filter(|line| line.ends_with("/dev/nvidia-uvm")).filter_map(length).sum();
    // PyTorch loads NCCL whether it uses it or not, so the library alone is a sign only where there is a peer.
    let has_peer = (gpus > 1 || is_rank) && maps.contains("/libnccl");
    let signs = [
        (!maps.contains("/libcuda.so"), "uses the GPU for graphics, and only CUDA can be parked"),
        (threads.contains("nccl") || maps.contains("/nccl-") || has_peer, "shows signs of NCCL"),
        (maps.contains("/cuda.shm."), "shares memory with another process by CUDA IPC"),
        (unified > OWN_UNIFIED_BYTES * gpus as u64, "uses managed memory"),
    ];
    signs.into_iter().find_map(|(is_seen, why)| is_seen.then_some(why))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loaded_nccl_is_a_sign_only_beside_a_peer() {
        let maps = "200000-400000 rw-s 0 00:05 9 /dev/nvidia-uvm\n1-2 r-xp 0 0 1 /lib/libcuda.so.1\n2-3 r-xp 0 0 2 /lib/libnccl.so.2\n";
        assert_eq!(judge(maps, "python\n", 1, false), None);
        assert_eq!([judge(maps, "", 2, false), judge(maps, "", 1, true)], [Some("shows signs of NCCL"); 2]);
    }
}
