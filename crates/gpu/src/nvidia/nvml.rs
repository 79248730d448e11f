//! The NVML sampler: every device and every process on it, with or without a probe. It makes no CUDA context.

use std::{
    collections::HashSet,
    fs,
    os::unix::fs::MetadataExt,
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use nvml_wrapper::{
    Nvml, enum_wrappers::device::TemperatureSensor, enums::device::UsedGpuMemory, error::NvmlError,
    struct_wrappers::device::ProcessInfo,
};
use vramscope_protocol::device::Device;
use vramscope_system::{maps_file, memory_maps};

use crate::{
    sampler::{Card, Sampler, Usage},
    timeout_runner::TimeoutRunner,
};

/// Utilisation takes a millisecond, and nobody reads it faster.
const GAUGE_PERIOD: Duration = Duration::from_secs(1);
/// For temperature, power and the graphics process list, which holds a driver lock for milliseconds.
const RARE_PERIOD: Duration = Duration::from_secs(5);

/// The kernel's fixed number for the first PID namespace.
const HOSTS_NAMESPACE: u64 = 0xEFFF_FFFC;

pub struct NvmlSampler {
    nvml: Arc<Nvml>,
    timeout_runner: Option<TimeoutRunner<Card>>,
    cards: Vec<Card>,
    gauged: Option<Instant>,
    drawn: Option<Instant>,
    is_in_namespace: bool,
}

impl Card {
    /// Unless `insist`, the processes are listed again only if the device's figure has moved.
    fn read_memory(&mut self, nvml: &Nvml, insist: bool) {
        let handle = nvml.device_by_index(self.device.device).ok();
        let memory = handle.as_ref().and_then(|handle| handle.memory_info().ok());
        if !insist && memory.as_ref().is_some_and(|memory| Some(memory.used) == self.device.used_bytes) {
            return;
        }
        self.device.total_bytes = memory.as_ref().map(|memory| memory.total);
        self.device.used_bytes = memory.as_ref().map(|memory| memory.used);
        self.device.free_bytes = memory.as_ref().map(|memory| memory.free);
        match handle.and_then(|handle| handle.running_compute_processes().ok()) {
            Some(listed) => self.usage = self.graphics.clone().into_iter().chain(by_pid(listed)).collect(),
            None => self.usage.values_mut().for_each(|bytes| *bytes = None),
        }
    }

    fn read_gauges(&mut self, nvml: &Nvml, with_rare: bool) {
        let Ok(handle) = nvml.device_by_index(self.device.device) else { return };
        if with_rare {
            self.device.temperature_celsius = handle.temperature(TemperatureSensor::Gpu).ok();
            self.device.power_watts = handle.power_usage().ok().map(|milliwatts| milliwatts / 1000);
            self.graphics = by_pid(handle.running_graphics_processes().unwrap_or_default());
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
    fn forget(&mut self) {
        let Device { device, uuid, name, .. } = self.device.clone();
        self.device = Device { device, uuid, name, ..Device::default() };
        self.working = None;
        for bytes in self.usage.values_mut() {
            *bytes = None;
        }
    }
}

impl NvmlSampler {
    /// The error says what is missing, and the fix.
    pub fn open() -> Result<Self, String> {
        let nvml = Nvml::init().map_err(explain)?;
        let card = |index| {
            let handle = nvml.device_by_index(index).ok()?;
            let uuid = handle.uuid().ok()?;
            let name = handle.name().unwrap_or_else(|_| "NVIDIA GPU".into());
            Some(Card { device: Device { device: index, uuid, name, ..Device::default() }, ..Card::default() })
        };
        let cards: Vec<_> = (0..nvml.device_count().map_err(explain)?).filter_map(card).collect();
        if cards.is_empty() {
            return Err("The NVIDIA driver shows no GPU. In a container, start it with `--gpus all`.".into());
        }
        let is_in_namespace = fs::metadata("/proc/self/ns/pid").is_ok_and(|found| found.ino() != HOSTS_NAMESPACE);
        Ok(Self { nvml: nvml.into(), timeout_runner: None, cards, gauged: None, drawn: None, is_in_namespace })
    }

    /// From now on a device whose calls hang is left unknown until they return, and the others are read.
    pub fn with_call_timeouts(mut self) -> Self {
        self.timeout_runner = Some(TimeoutRunner::default());
        self
    }

    fn on_each_card(&mut self, read: impl Fn(&Nvml, &mut Card) + Clone + Send + 'static) {
        let nvml = self.nvml.clone();
        let read = move |card: &mut Card| read(&nvml, card);
        match &mut self.timeout_runner {
            Some(timeout_runner) => timeout_runner.on_each(&mut self.cards, read).for_each(Card::forget),
            None => self.cards.iter_mut().for_each(read),
        }
    }

    fn forget_foreign_pids(&mut self) {
        let highest = self.cards.iter().filter_map(|card| card.usage.keys().next_back().copied()).max();
        if self.is_in_namespace && highest.is_some_and(is_foreign) {
            // The rest may by chance be the numbers of processes here. All of it shows as unattributed.
            for card in &mut self.cards {
                card.usage.clear();
            }
        }
    }
}

/// Whether this PID namespace has never given that number out. Some drivers list the host's PIDs in a container.
fn is_foreign(pid: u32) -> bool {
    let latest = || fs::read_to_string("/proc/loadavg").ok()?.split_whitespace().nth(4)?.parse::<u32>().ok();
    // A sandbox that does not keep the latest PID gives 0.
    !Path::new(&format!("/proc/{pid}")).exists() && latest().is_some_and(|latest| (1..pid).contains(&latest))
}

fn is_due(last: &mut Option<Instant>, period: Duration) -> bool {
    let due = last.is_none_or(|last| last.elapsed() >= period);
    if due {
        *last = Some(Instant::now());
    }
    due
}

fn by_pid(listed: Vec<ProcessInfo>) -> Usage {
    let bytes = |used| if let UsedGpuMemory::Used(bytes) = used { Some(bytes) } else { None };
    listed.into_iter().map(|process| (process.pid, bytes(process.used_gpu_memory))).collect()
}

fn explain(error: NvmlError) -> String {
    match error {
        NvmlError::LibloadingError(_) | NvmlError::LibraryNotFound => {
            "No GPU: the NVIDIA driver's libnvidia-ml.so.1 was not found. Install the driver or, in a container, \
             start it with `--gpus all`."
                .into()
        }
        NvmlError::DriverNotLoaded => "No GPU: the NVIDIA driver is not loaded. Run `sudo modprobe nvidia`.".into(),
        NvmlError::LibRmVersionMismatch => {
            "No GPU: the NVIDIA driver was upgraded, and the old one is still loaded. Reboot.".into()
        }
        NvmlError::NoPermission => "No GPU: this user may not open /dev/nvidiactl. Join the group that owns it.".into(),
        other => format!("No GPU: NVML failed to start ({other}). See whether `nvidia-smi` works."),
    }
}

impl Sampler for NvmlSampler {
    fn driver_version(&self) -> Option<String> {
        self.nvml.sys_driver_version().ok()
    }

    fn cards(&self) -> &[Card] {
        &self.cards
    }

    fn read_memory(&mut self) {
        self.on_each_card(|nvml, card| card.read_memory(nvml, true));
        self.forget_foreign_pids();
    }

    fn read_what_is_due(&mut self) {
        let gauges = is_due(&mut self.gauged, GAUGE_PERIOD);
        let rare = is_due(&mut self.drawn, RARE_PERIOD);
        self.on_each_card(move |nvml, card| {
            if gauges || rare {
                card.read_gauges(nvml, rare);
            }
            card.read_memory(nvml, gauges || rare);
        });
        self.forget_foreign_pids();
    }

    fn may_use_gpu(&self, pid: u32) -> bool {
        // One whose mappings cannot be read gets the benefit of the doubt.
        memory_maps(pid)
            .is_none_or(|maps| ["/dev/nvidia", "/libcuda.so", "/libnvidia-"].iter().any(|name| maps_file(&maps, name)))
    }

    fn has_mig(&self, index: u32) -> bool {
        self.nvml.device_by_index(index).and_then(|handle| handle.mig_mode()).is_ok_and(|mode| mode.current != 0)
    }
}
