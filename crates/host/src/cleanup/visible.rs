//! The GPUs that `CUDA_VISIBLE_DEVICES` leaves to the program which is started after a cleanup.

use std::env;

use vramscope_protocol::{
    device::Device,
    problem::{Problem, Result},
};

#[derive(Clone)]
pub struct VisibleDevices {
    list: String,
    /// CUDA counts the fastest GPU first, unless it is told to count as NVML does.
    is_in_bus_order: bool,
}

impl VisibleDevices {
    pub fn from_environment() -> Option<Self> {
        let list = env::var_os("CUDA_VISIBLE_DEVICES")?.to_string_lossy().into_owned();
        Some(Self { list, is_in_bus_order: env::var("CUDA_DEVICE_ORDER").is_ok_and(|order| order == "PCI_BUS_ID") })
    }

    /// In CUDA's order. Like CUDA, it ignores everything from the first entry that names no GPU.
    pub fn select(&self, devices: &[Device]) -> Result<Vec<Device>> {
        let refuse = |why: &str| Err(Problem::refused(format!("CUDA_VISIBLE_DEVICES is {:?}, {why}", self.list)));
        let entries = || self.list.split(',').map(str::trim);
        let are_alike = devices.iter().all(|one| one.parent.is_some() || one.name == devices[0].name);
        if !are_alike && !self.is_in_bus_order && entries().any(|entry| entry.parse::<u32>().is_ok()) {
            return refuse(
                "and the GPUs here differ, so CUDA may number them differently from NVML. Set \
                 CUDA_DEVICE_ORDER=PCI_BUS_ID, use UUIDs, or give --device.",
            );
        }
        let find = |entry: &str| {
            let is_named =
                |one: &&Device| entry.parse() == Ok(one.device) || (entry.contains('-') && one.uuid.starts_with(entry));
            let mut named = devices.iter().filter(is_named);
            let found = named.next().filter(|_| named.next().is_none())?;
            // Of a GPU that is split, CUDA takes the first instance.
            Some(devices.iter().find(|one| one.parent == Some(found.device)).unwrap_or(found).clone())
        };
        let visible: Vec<_> = entries().map_while(find).collect();
        if visible.is_empty() {
            refuse("which names no GPU here. Correct the variable, or give --device.")
        } else {
            Ok(visible)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn select(list: &str, names: [&str; 3], is_in_bus_order: bool) -> Option<Vec<u32>> {
        let device = |(device, name): (u32, &str)| Device {
            device,
            name: name.into(),
            uuid: format!("GPU-a{device}ff"),
            ..Device::default()
        };
        let devices: Vec<_> = (0..).zip(names).map(device).collect();
        let visible = VisibleDevices { list: list.into(), is_in_bus_order }.select(&devices).ok()?;
        Some(visible.iter().map(|one| one.device).collect())
    }

    #[test]
    fn the_list_is_read_as_cuda_reads_it() {
        let alike = |list| select(list, ["H100"; 3], false);
        assert_eq!(alike("2, 0"), Some(vec![2, 0]));
        assert_eq!(alike("1,-1,0"), Some(vec![1]));
        assert_eq!(alike("GPU-a2,GPU-a0ff"), Some(vec![2, 0]));
        assert_eq!(["", "-1", "7,0", "GPU-a", "MIG-a1ff"].map(alike), [const { None }; 5]);
    }

    #[test]
    fn numbers_are_refused_where_cuda_may_count_differently() {
        let names = ["T4", "H100", "T4"];
        assert_eq!(select("0", names, false), None);
        assert_eq!(select("0", names, true), Some(vec![0]));
        assert_eq!(select("GPU-a1", names, false), Some(vec![1]));
    }
}
