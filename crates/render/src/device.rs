//! A device's name, with what sets its figures apart from an ordinary GPU's.

use vramscope_protocol::device::Device;

pub trait DeviceText {
    fn title(&self) -> String;
}

impl DeviceText for Device {
    fn title(&self) -> String {
        match self.parent {
            Some(parent) => format!("{} (part of GPU {parent})", self.name),
            None if self.is_split => format!("{} (split by MIG)", self.name),
            None if self.shares_host_ram => format!("{} (uses the host's RAM)", self.name),
            None => self.name.clone(),
        }
    }
}
