//! Every device and every process on it, seen from outside.

use std::collections::{BTreeMap, HashSet};

use vramscope_protocol::device::Device;

/// Each process's bytes on one device, where NVML has a figure.
pub type BytesByPid = BTreeMap<u32, Option<u64>>;

#[derive(Clone, Default)]
pub struct Card {
    pub device: Device,
    pub usage: BytesByPid,
    /// The PIDs that ran kernels lately. `None` where some did and NVML does not say which.
    pub working: Option<HashSet<u32>>,
    /// NVML cannot list the processes on this kind of device.
    pub has_no_list: bool,
    /// For a GPU that is split, its instances as they were last seen.
    pub(crate) instances: Vec<Device>,
    pub(crate) graphics: BytesByPid,
    pub(crate) last_work_stamp: u64,
}

/// It makes no context on a GPU. `cards` gives what the last read found.
pub trait Sampler: Send {
    fn driver_version(&self) -> Option<String>;

    fn cards(&self) -> &[Card];

    /// Reads memory: the device's, and each compute process's. A call that fails leaves its own figure unknown.
    fn read_memory(&mut self);

    /// Reads the memory, and those of the slower figures that are due.
    fn read_what_is_due(&mut self);

    /// In a container the driver may list a PID of the host, which is some other process here, and has no driver loaded.
    fn may_use_gpu(&self, pid: u32) -> bool;
}

impl dyn Sampler + '_ {
    /// The devices on which `pid` is listed, with its bytes.
    pub fn usage_of(&self, pid: u32) -> impl Iterator<Item = (&Device, Option<u64>)> {
        self.cards().iter().filter_map(move |card| Some((&card.device, *card.usage.get(&pid)?)))
    }
}
