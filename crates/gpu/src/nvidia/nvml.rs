//! The NVML sampler: every device and every process on it, with or without a probe. It makes no CUDA context.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use nvml_wrapper::{Nvml, error::NvmlError};
use vramscope_system::{maps_file, memory_maps};

use super::card::GAUGE_PERIOD;
use crate::{
    sampler::{Card, Sampler},
    timeout_runner::TimeoutRunner,
};

/// For temperature, power, MIG's instances and the graphics process list, which holds a driver lock for milliseconds.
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

impl NvmlSampler {
    /// The error says what is missing, and the fix.
    pub fn open() -> Result<Self, String> {
        let nvml = Nvml::init().map_err(explain)?;
        let cards: Vec<_> = (0..nvml.device_count().map_err(explain)?).filter_map(|at| Card::open(&nvml, at)).collect();
        if cards.is_empty() {
            return Err("The NVIDIA driver shows no GPU. If this is a container, start it with `--gpus all`.".into());
        }
        let is_in_namespace = fs::metadata("/proc/self/ns/pid").is_ok_and(|found| found.ino() != HOSTS_NAMESPACE);
        Ok(Self { nvml: nvml.into(), timeout_runner: None, cards, gauged: None, drawn: None, is_in_namespace })
    }

    /// From now on a device whose calls hang is left unknown until they return, and the others are read.
    pub fn with_call_timeouts(mut self) -> Self {
        self.timeout_runner = Some(TimeoutRunner::default());
        self
    }

    /// Gives each MIG instance a card, after those of the GPUs.
    fn list_instances(&mut self) {
        let instances: Vec<_> = self.cards.iter().flat_map(|card| &card.instances).cloned().collect();
        let mut known: Vec<_> = self.cards.extract_if(.., |card| card.device.parent.is_some()).collect();
        for device in instances {
            let at =
                known.iter().position(|card| (&card.device.uuid, card.device.device) == (&device.uuid, device.device));
            self.cards.push(at.map_or_else(|| Card { device, ..Card::default() }, |at| known.swap_remove(at)));
        }
    }

    fn on_each_card(&mut self, read: impl Fn(&Nvml, &mut Card) + Clone + Send + 'static) {
        self.list_instances();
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

fn explain(error: NvmlError) -> String {
    match error {
        NvmlError::LibloadingError(_) | NvmlError::LibraryNotFound => {
            "No GPU: the NVIDIA driver's libnvidia-ml.so.1 was not found. Install the driver or, if this is a \
             container, start it with `--gpus all`."
                .into()
        }
        NvmlError::DriverNotLoaded => "No GPU: the NVIDIA driver is not loaded. Run `sudo modprobe nvidia`.".into(),
        NvmlError::LibRmVersionMismatch => {
            "No GPU: the NVIDIA driver was upgraded, and the old driver is still loaded. Reboot.".into()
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
}
