//! Reads one device through NVML: a whole GPU, or a MIG instance of one.

use std::{collections::HashSet, time::Duration};

use nvml_wrapper::{
    Nvml, enum_wrappers::device::TemperatureSensor, enums::device::UsedGpuMemory, error::NvmlError,
    struct_wrappers::device::ProcessInfo,
};
use procfs::{Current, Meminfo};
use vramscope_protocol::{MIB, device::Device};

use crate::sampler::{BytesByPid, Card};

/// Utilisation takes a millisecond, and nobody reads it faster.
pub const GAUGE_PERIOD: Duration = Duration::from_secs(1);
/// NVML gives instances no index. Theirs is this, times one more than their GPU's, plus their slot.
const INDEXES_PER_GPU: u32 = 100;
/// The host's figures move all the time, and each move would be a record.
const HOST_RAM_STEP: u64 = 16 * MIB;

type Listed = Result<Vec<ProcessInfo>, NvmlError>;

impl Card {
    pub(super) fn open(nvml: &Nvml, index: u32) -> Option<Self> {
        let device = identify(&nvml.device_by_index(index).ok()?, index, None)?;
        let mut card = Self { device, ..Self::default() };
        card.find_instances(nvml);
        Some(card)
    }

    fn handle<'a>(&self, nvml: &'a Nvml) -> Option<nvml_wrapper::Device<'a>> {
        let Some(parent) = self.device.parent else { return nvml.device_by_index(self.device.device).ok() };
        let instance =
            nvml.device_by_index(parent).ok()?.mig_device_by_index(self.device.device % INDEXES_PER_GPU).ok();
        // The GPU may have been split anew.
        instance.filter(|instance| instance.uuid().is_ok_and(|uuid| uuid == self.device.uuid))
    }

    fn find_instances(&mut self, nvml: &Nvml) {
        let Some(gpu) = self.handle(nvml).filter(|_| self.device.parent.is_none()) else { return };
        let index = self.device.device;
        self.device.is_split = gpu.mig_mode().is_ok_and(|mode| mode.current != 0);
        let slots = if self.device.is_split { gpu.mig_device_count().unwrap_or(0).min(INDEXES_PER_GPU) } else { 0 };
        let instance =
            |slot| identify(&gpu.mig_device_by_index(slot).ok()?, (index + 1) * INDEXES_PER_GPU + slot, Some(index));
        self.instances = (0..slots).filter_map(instance).collect();
    }

    /// Unless `insist`, the processes are listed again only if the device's figure has moved.
    pub(super) fn read_memory(&mut self, nvml: &Nvml, insist: bool) {
        let handle = self.handle(nvml);
        let memory = handle.as_ref().map(|handle| handle.memory_info());
        let is_whole = !self.device.is_split && self.device.parent.is_none();
        self.device.shares_host_ram = is_whole && matches!(memory, Some(Err(NvmlError::NotSupported)));
        let figures = match memory {
            Some(Ok(memory)) if !insist && Some(memory.used) == self.device.used_bytes => return,
            Some(Ok(memory)) => Some([memory.total, memory.used, memory.free]),
            _ => self.device.shares_host_ram.then(host_ram).flatten(),
        };
        [self.device.total_bytes, self.device.used_bytes, self.device.free_bytes] =
            [0, 1, 2].map(|at| Some(figures?[at]));
        if !self.instances.is_empty() {
            return self.usage.clear();
        }
        let listed = handle.map(|gpu| stable(gpu.running_compute_processes_v2(), || gpu.running_compute_processes()));
        self.has_no_list = matches!(listed, Some(Err(NvmlError::NotSupported)));
        match listed {
            Some(Ok(listed)) => self.usage = self.graphics.clone().into_iter().chain(by_pid(listed)).collect(),
            _ => self.usage.values_mut().for_each(|bytes| *bytes = None),
        }
    }

    pub(super) fn read_gauges(&mut self, nvml: &Nvml, with_rare: bool) {
        let Some(handle) = self.handle(nvml) else { return };
        if with_rare {
            self.find_instances(nvml);
            self.device.temperature_celsius = handle.temperature(TemperatureSensor::Gpu).ok();
            self.device.power_watts = handle.power_usage().ok().map(|milliwatts| milliwatts / 1000);
            let listed = stable(handle.running_graphics_processes_v2(), || handle.running_graphics_processes());
            self.graphics = by_pid(listed.unwrap_or_default());
        }
        self.device.utilization_percent = handle.utilization_rates().ok().map(|rates| rates.gpu);
        self.working = (self.device.utilization_percent == Some(0)).then(HashSet::new).or_else(|| {
            // The driver keeps many seconds of samples, and a first look must not take the old ones for present work.
            let recent = ((vramscope_system::now() - GAUGE_PERIOD.as_secs_f64()) * 1e6) as u64;
            let since = if self.last_work_stamp == 0 { recent } else { self.last_work_stamp };
            let samples = handle.process_utilization_stats(since).ok()?;
            self.last_work_stamp = samples.iter().map(|sample| sample.timestamp).max()?;
            Some(samples.iter().filter(|sample| sample.sm_util > 0).map(|sample| sample.pid).collect())
        });
    }

    /// Its processes stay listed, with no figures.
    pub(super) fn forget(&mut self) {
        let Device { device, uuid, name, is_split, parent, shares_host_ram, .. } = self.device.clone();
        self.device = Device { device, uuid, name, is_split, parent, shares_host_ram, ..Device::default() };
        self.working = None;
        for bytes in self.usage.values_mut() {
            *bytes = None;
        }
    }
}

fn identify(handle: &nvml_wrapper::Device, device: u32, parent: Option<u32>) -> Option<Device> {
    let name = handle.name().unwrap_or_else(|_| "NVIDIA GPU".into());
    Some(Device { device, uuid: handle.uuid().ok()?, name, parent, ..Device::default() })
}

/// Total, used and free.
fn host_ram() -> Option<[u64; 3]> {
    let info = Meminfo::current().ok()?;
    let free = info.mem_available? / HOST_RAM_STEP * HOST_RAM_STEP;
    Some([info.mem_total, info.mem_total.saturating_sub(free), free])
}

/// Drivers 535.43 to 535.98 write longer entries in the `_v3` lists, so those are only for a driver that has no `_v2`.
fn stable(second: Listed, third: impl FnOnce() -> Listed) -> Listed {
    if matches!(second, Err(NvmlError::FailedToLoadSymbol(_))) { third() } else { second }
}

fn by_pid(listed: Vec<ProcessInfo>) -> BytesByPid {
    let bytes = |used| if let UsedGpuMemory::Used(bytes) = used { Some(bytes) } else { None };
    listed.into_iter().map(|process| (process.pid, bytes(process.used_gpu_memory))).collect()
}
