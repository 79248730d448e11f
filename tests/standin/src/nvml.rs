//! NVML. A device's handle is its index plus one.
//!
//! Files change its ways:
//! - `no-figures` takes the per-process bytes away, as WSL does, and `no-list` the list of processes, as Jetson does.
//! - `unified` takes the device's figures away, as on a GPU that uses the host's RAM.
//! - `hosts-pids` lists processes of other PID namespaces.
//! - `mig` turns MIG on for GPU 0, and `instances` splits it in two. It then refuses its own figures, unless `privileged`.
//! - `version` has the driver's version. From 535.43 to before 535.98, the `_v3` list has longer entries.
//! - `hang-N` and `fail-N` make device N's memory calls do so.
//! - `growth` has a number of MiB. Each reading of a device's memory finds that much more in use than the last.

use std::{
    fs,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use crate::{
    INSTANCES, MAX_DEVICES, MIB,
    checkpoint::{CHECKPOINTED, state},
    device_file, devices, has_shape, put, shared_folder,
};

const NOT_SUPPORTED: u32 = 3;
const NO_PERMISSION: u32 = 4;
const NOT_FOUND: u32 = 6;
const INSUFFICIENT_SIZE: u32 = 7;
const GPU_IS_LOST: u32 = 15;
const TOTAL_BYTES: u64 = 16384 * MIB;
/// What a device has in use that is no process's.
const OVERHEAD_BYTES: u64 = 9 * MIB;

#[repr(C)]
pub struct Memory {
    version: u32,
    total: u64,
    reserved: u64,
    free: u64,
    used: u64,
}

#[repr(C)]
pub struct ProcessInfo {
    pid: u32,
    bytes: u64,
    instances: [u32; 2],
}

pub fn bytes_of(pid: u32, handle: usize) -> Option<u64> {
    fs::read_to_string(shared_folder().join(pid.to_string())).ok()?.split(' ').nth(handle - 1)?.parse().ok()
}

/// Memory is held for as long as its device file is open, which a forked child may outlast its parent in.
fn holdings(handle: usize) -> impl Iterator<Item = (u32, u64)> {
    let read = move |file: fs::DirEntry| {
        let pid: u32 = file.file_name().to_str()?.parse().ok()?;
        let is_open = fs::File::open(device_file(pid)).is_ok_and(|file| file.try_lock_shared().is_err());
        Some((pid, bytes_of(pid, handle)?)).filter(|(_, bytes)| *bytes > 0 && is_open && state(pid) < CHECKPOINTED)
    };
    fs::read_dir(shared_folder()).into_iter().flatten().flatten().filter_map(read)
}

/// Reading hundreds of files for each call would take longer than all that a load test measures. So such a test
/// writes `table-N`, with a PID and its bytes on each line.
fn table(handle: usize) -> Option<Vec<(u32, u64)>> {
    let text = fs::read_to_string(shared_folder().join(format!("table-{}", handle - 1))).ok()?;
    text.lines()
        .map(|line| line.split_once(' ').and_then(|(pid, bytes)| Some((pid.parse().ok()?, bytes.parse().ok()?))))
        .collect()
}

fn used_bytes(handle: usize) -> u64 {
    OVERHEAD_BYTES
        + table(handle).unwrap_or_else(|| holdings(handle).collect()).iter().map(|(_, bytes)| bytes).sum::<u64>()
}

pub fn is_instance(handle: usize) -> bool {
    INSTANCES.contains(&(handle - 1)) && has_shape("instances")
}

fn is_split(handle: usize) -> bool {
    handle == 1 && has_shape("instances")
}

/// A GPU that is split answers for all its instances.
fn parts(handle: usize) -> Vec<usize> {
    if is_split(handle) { INSTANCES.map(|device| device + 1).into() } else { vec![handle] }
}

pub fn uuid(device: usize) -> String {
    let pairs = [4, 2, 2, 2, 6].map(|bytes| format!("a{device}").repeat(bytes));
    format!("{}-{}", if is_instance(device + 1) { "MIG" } else { "GPU" }, pairs.join("-"))
}

pub fn total_bytes(handle: usize) -> u64 {
    if is_instance(handle) { TOTAL_BYTES / INSTANCES.len() as u64 } else { TOTAL_BYTES }
}

pub fn free_bytes(handle: usize) -> u64 {
    total_bytes(handle).saturating_sub(parts(handle).into_iter().map(used_bytes).sum())
}

fn version() -> String {
    fs::read_to_string(shared_folder().join("version")).unwrap_or("580.stand-in".into())
}

fn usage(handle: usize) -> Vec<(u32, u64)> {
    let is_living =
        |pid: &u32| fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "));
    let is_listed = |(pid, _): &(u32, u64)| shared_folder().join("hosts-pids").exists() || is_living(pid);
    table(handle).unwrap_or_else(|| holdings(handle).filter(is_listed).collect())
}

fn is_set(fault: &str, handle: usize) -> bool {
    shared_folder().join(format!("{fault}-{}", handle - 1)).exists()
}

fn put_text(place: &mut [u8; 64], text: &str) -> u32 {
    place[..text.len()].copy_from_slice(text.as_bytes());
    put(&mut place[text.len()], 0)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlInit_v2() -> u32 {
    0
}

#[unsafe(no_mangle)]
extern "C" fn nvmlShutdown() -> u32 {
    0
}

#[unsafe(no_mangle)]
extern "C" fn nvmlSystemGetDriverVersion(text: &mut [u8; 64], _: u32) -> u32 {
    put_text(text, &version())
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetCount_v2(count: &mut u32) -> u32 {
    put(count, devices() as u32)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetHandleByIndex_v2(index: u32, handle: &mut usize) -> u32 {
    put(handle, index as usize + 1)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetName(handle: usize, text: &mut [u8; 64], _: u32) -> u32 {
    put_text(text, if is_instance(handle) { "Stand-in GPU MIG 3g.8gb" } else { "Stand-in GPU" })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetUUID(handle: usize, text: &mut [u8; 64], _: u32) -> u32 {
    put_text(text, &uuid(handle - 1))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMemoryInfo_v2(handle: usize, memory: &mut Memory) -> u32 {
    while is_set("hang", handle) {
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    if let Some(error) = refusal(handle).or(has_shape("unified").then_some(NOT_SUPPORTED)) {
        return error;
    }
    let grown = grow(handle).min(free_bytes(handle));
    let (used, free) = (parts(handle).into_iter().map(used_bytes).sum::<u64>() + grown, free_bytes(handle) - grown);
    put(memory, Memory { version: memory.version, total: total_bytes(handle), reserved: 0, free, used })
}

/// Growth is counted in this process's readings, so that a test does not depend on how fast the machine is.
fn grow(handle: usize) -> u64 {
    static GROWN_BYTES: [AtomicU64; MAX_DEVICES] = [const { AtomicU64::new(0) }; MAX_DEVICES];
    let Ok(mib) = fs::read_to_string(shared_folder().join("growth")) else { return 0 };
    GROWN_BYTES[handle - 1].fetch_add(mib.parse::<u64>().unwrap() * MIB, Relaxed)
}

fn refusal(handle: usize) -> Option<u32> {
    let is_denied = is_split(handle) && !has_shape("privileged");
    is_set("fail", handle).then_some(GPU_IS_LOST).or(is_denied.then_some(NO_PERMISSION))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMigMode(handle: usize, current: &mut u32, pending: &mut u32) -> u32 {
    put(current, (handle == 1 && has_shape("mig")).into()) + put(pending, 0)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMaxMigDeviceCount(_: usize, count: &mut u32) -> u32 {
    put(count, 7)
}

/// Slots may be empty, as the second is.
#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMigDeviceHandleByIndex(handle: usize, slot: u32, instance: &mut usize) -> u32 {
    let at = [0, 2].iter().position(|taken| *taken == slot).filter(|_| is_split(handle));
    at.map_or(NOT_FOUND, |at| put(instance, INSTANCES[at] + 1))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetUtilizationRates(handle: usize, rates: &mut [u32; 2]) -> u32 {
    if is_split(handle) || is_instance(handle) { NOT_SUPPORTED } else { put(rates, [0, 0]) }
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetComputeRunningProcesses_v2(handle: usize, count: &mut u32, list: *mut ProcessInfo) -> u32 {
    list_processes(handle, count, list, size_of::<ProcessInfo>())
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetComputeRunningProcesses_v3(handle: usize, count: &mut u32, list: *mut ProcessInfo) -> u32 {
    let has_protected_bytes = ("535.43".."535.98").contains(&&*version());
    list_processes(handle, count, list, size_of::<ProcessInfo>() + if has_protected_bytes { 8 } else { 0 })
}

fn list_processes(handle: usize, count: &mut u32, list: *mut ProcessInfo, stride: usize) -> u32 {
    if let Some(error) = refusal(handle).or(has_shape("no-list").then_some(NOT_SUPPORTED)) {
        return error;
    }
    let usage: Vec<_> = parts(handle).into_iter().flat_map(usage).collect();
    if std::mem::replace(count, usage.len() as u32) < usage.len() as u32 {
        return INSUFFICIENT_SIZE;
    }
    let has_figures = !has_shape("no-figures");
    for (at, (pid, bytes)) in usage.into_iter().enumerate() {
        let info = ProcessInfo { pid, bytes: if has_figures { bytes } else { u64::MAX }, instances: [u32::MAX; 2] };
        // SAFETY: the caller gave room for `count` entries.
        unsafe { list.byte_add(at * stride).write(info) };
    }
    0
}
