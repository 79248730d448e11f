//! A stand-in for `libcuda.so.1` and `libnvidia-ml.so.1`, with two devices or STANDIN_DEVICES.
//! Tests put it on LD_LIBRARY_PATH.
//!
//! Allocations are inaccessible mappings, as the real driver's are. Each process writes its totals to a file named
//! after its PID in STANDIN_DIR, where NVML reads them. The conformance tests hold it to a real driver's behaviour.
#![allow(non_snake_case)]

mod checkpoint;
mod cuda;
mod kernel;
mod nvml;

use std::path::PathBuf;

const MAX_DEVICES: usize = 8;
/// The places that the MIG instances of GPU 0 take among the devices.
const INSTANCES: [usize; 2] = [6, 7];
const MIB: u64 = 1 << 20;

fn devices() -> usize {
    std::env::var("STANDIN_DEVICES").map_or(2, |count| count.parse().unwrap())
}

fn shared_folder() -> PathBuf {
    std::env::var_os("STANDIN_DIR").unwrap_or_default().into()
}

fn has_shape(name: &str) -> bool {
    shared_folder().join(name).exists()
}

/// A process keeps it open and locked from its first context on.
fn device_file(pid: u32) -> PathBuf {
    shared_folder().join(format!("{pid}.d/dev/nvidia0"))
}

/// Stores a call's result, and returns success.
fn put<T>(place: &mut T, value: T) -> u32 {
    *place = value;
    0
}
