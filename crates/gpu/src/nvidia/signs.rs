//! What a process's mappings tell of its use of the driver, and above all of what the driver cannot checkpoint. Trying
//! that anyway can hang the process or the GPU.

use std::{ffi::CStr, fs};

use procfs::process::{MMapPath, MemoryMap};
use vramscope_protocol::{MIB, process::Process};
use vramscope_system::{maps_file, memory_maps};

/// Each context maps this much of the unified memory driver for its own use. More is managed memory.
const OWN_UNIFIED_BYTES: u64 = 2 * MIB;

const HOST_MEMORY_SIGN: &CStr = c"vramscope-swapped";

/// Shows in the process's mappings that it has `Mapper`'s host memory, even when its probe does not answer. The driver
/// parks such a process, and then fails to restore it.
pub struct HostMemorySign(usize);

impl HostMemorySign {
    pub fn new() -> Option<Self> {
        // SAFETY: it makes a mapping that nothing can touch, and closes its own descriptor.
        unsafe {
            let file = libc::syscall(libc::SYS_memfd_create, HOST_MEMORY_SIGN.as_ptr(), libc::MFD_CLOEXEC) as i32;
            let address = libc::mmap(std::ptr::null_mut(), 1, libc::PROT_NONE, libc::MAP_SHARED, file, 0);
            libc::close(file);
            (address != libc::MAP_FAILED).then(|| Self(address as usize))
        }
    }
}

impl Drop for HostMemorySign {
    fn drop(&mut self) {
        // SAFETY: it is the mapping that `new` made.
        unsafe { libc::munmap(self.0 as _, 1) };
    }
}

pub fn is_driver_file(path: &str) -> bool {
    path.contains("/libcuda.so")
}

/// The driver names its own threads, as in `cuda-EvtHandlr` and `cuda00001400006`.
pub fn is_drivers_thread(name: &str) -> bool {
    name.strip_prefix("cuda").is_some_and(|rest| rest.starts_with(['-', '0']))
}

pub fn has_swapped_memory(pid: u32) -> bool {
    memory_maps(pid).is_some_and(|maps| maps_file(&maps, &HOST_MEMORY_SIGN.to_string_lossy()))
}

/// Why the process must not be parked. What cannot be read is a reason too.
pub fn parking_obstacle(process: &Process) -> Option<&'static str> {
    let Some(maps) = memory_maps(process.pid) else { return Some("has memory mappings that cannot be read") };
    judge(&maps, &thread_names(process.pid), process.memory.len(), process.rank.is_some())
}

pub fn uses_nccl(process: &Process) -> bool {
    let maps = memory_maps(process.pid).unwrap_or_default();
    shows_nccl(&maps, &thread_names(process.pid), process.memory.len() > 1 || process.rank.is_some())
}

fn thread_names(pid: u32) -> String {
    let tasks = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    tasks.filter_map(|task| fs::read_to_string(task.path().join("comm")).ok()).collect::<String>().to_lowercase()
}

/// PyTorch loads NCCL whether it uses it or not, so beside PyTorch the library is a sign only where there may be a peer.
fn shows_nccl(maps: &[MemoryMap], threads: &str, may_have_peer: bool) -> bool {
    let is_needed = may_have_peer || !maps_file(maps, "/libtorch");
    threads.contains("nccl") || maps_file(maps, "/nccl-") || (is_needed && maps_file(maps, "/libnccl"))
}

/// The managed memory of a process that has these mappings, and contexts on so many GPUs.
pub fn managed_bytes(maps: &[MemoryMap], gpus: usize) -> u64 {
    let is_unified = |map: &&MemoryMap| matches!(&map.pathname, MMapPath::Path(path) if path.to_string_lossy().ends_with("/dev/nvidia-uvm"));
    let unified: u64 = maps.iter().filter(is_unified).map(|map| map.address.1 - map.address.0).sum();
    unified.saturating_sub(OWN_UNIFIED_BYTES * gpus as u64)
}

/// The processes whose IPC events are mapped, which PyTorch sends with each tensor. A sender is among its own.
///
/// Such a file is called `cuda.shm.UID.PID.N`, with the numbers in hexadecimal.
pub fn ipc_senders(maps: &[MemoryMap]) -> Vec<u32> {
    let sender = |map: &MemoryMap| {
        let MMapPath::Path(path) = &map.pathname else { return None };
        u32::from_str_radix(path.file_name()?.to_str()?.strip_prefix("cuda.shm.")?.split('.').nth(1)?, 16).ok()
    };
    maps.iter().filter_map(sender).collect()
}

fn judge(maps: &[MemoryMap], threads: &str, gpus: usize, is_rank: bool) -> Option<&'static str> {
    let signs = [
        (!maps_file(maps, "/libcuda.so"), "uses the GPU for graphics, and only CUDA can be parked"),
        (shows_nccl(maps, threads, gpus > 1 || is_rank), "appears to use NCCL"),
        (maps_file(maps, "/cuda.shm."), "shares memory with another process by CUDA IPC"),
        (managed_bytes(maps, gpus) > 0, "uses managed memory"),
    ];
    signs.into_iter().find_map(|(is_seen, why)| is_seen.then_some(why))
}

#[cfg(test)]
mod tests {
    use procfs::{FromBufRead, process::MemoryMaps};

    use super::*;

    #[test]
    fn a_loaded_nccl_is_a_sign_only_beside_a_peer_or_outside_pytorch() {
        let maps = "200000-400000 rw-s 0 00:05 9 /dev/nvidia-uvm\n1-2 r-xp 0 00:00 1 /lib/libcuda.so.1\n2-3 r-xp 0 00:00 2 /lib/libnccl.so.2\n3-4 r-xp 0 00:00 3 /lib/libtorch.so\n";
        let maps = &MemoryMaps::from_buf_read(maps.as_bytes()).unwrap().0;
        assert_eq!(judge(maps, "python\n", 1, false), None);
        assert_eq!(judge(&maps[..3], "solver\n", 1, false), Some("appears to use NCCL"));
        assert_eq!([judge(maps, "", 2, false), judge(maps, "", 1, true)], [Some("appears to use NCCL"); 2]);
    }
}
