//! Tells from /proc whether a process uses the driver.

use std::fs;

use vramscope_system::{maps_file, memory_maps};

pub fn uses_cuda(pid: u32) -> bool {
    memory_maps(pid).is_some_and(|maps| maps_file(&maps, "/libcuda.so"))
}

pub fn has_device_open(pid: i32) -> bool {
    let files = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    files.filter_map(|file| fs::read_link(file.path()).ok()).any(|path| {
        path.to_string_lossy().rsplit_once("/dev/nvidia").is_some_and(|(_, number)| number.parse::<u32>().is_ok())
    })
}

/// There the GPU belongs to Windows, and is reached through DirectX.
pub fn runs_under_wsl(pid: u32) -> bool {
    memory_maps(pid).is_some_and(|maps| maps_file(&maps, "/libdxcore.so"))
}
