//! Reads the owners together with the figure that they must add up to.

use vramscope_gpu::{allocations_version, loaded_driver};
use vramscope_protocol::{
    MIB,
    advice::Tip,
    device::DeviceRef,
    ledger::{Reading, Row},
    owner::{Owner, Owners},
    text::size,
    wire::Total,
};

use super::Engine;
use crate::{program::Program, reader::Effort};

/// Memory may move between NVML's figure and the list. Both take well under a millisecond, so another try is cheap.
const TRIES: usize = 20;
/// The handles of cuBLAS and its like take less, in nearly every program.
const WORTH_NAMING: u64 = 256 * MIB;

impl Engine {
    /// `given` are a watcher's totals, for when NVML has none here.
    pub fn owners(&mut self, program: &dyn Program, given: &[Total]) -> Owners {
        let own_totals = |engine: &mut Self| {
            let usage =
                loaded_driver().and_then(|_| engine.nvml()).into_iter().flat_map(|it| it.usage_of(std::process::id()));
            let totals: Vec<_> = usage.map(|(device, bytes)| (device.uuid.clone(), bytes)).collect();
            if totals.is_empty() { given.into() } else { totals }
        };
        self.reader.totals = own_totals(self);
        let readings = self.reader.read(program, Effort::Routine);
        let mut found = Owners::default();
        for _ in 0..TRIES {
            let (version, totals) = (allocations_version(), own_totals(self));
            let is_checked;
            (found, is_checked) = self.owner_reader.read(program, &self.reader.gpus, &readings, &totals, true);
            if is_checked && version == allocations_version() {
                break;
            }
        }
        for part in &mut found.devices {
            let card =
                self.loaded_nvml().and_then(|nvml| nvml.cards().iter().find(|card| card.device.uuid == part.uuid));
            part.device = card.map_or(part.device, |card| card.device.device);
        }
        found
    }

    /// Advice on the large allocations that no holder stands for, for the end of a report.
    pub(super) fn name_unclaimed(&mut self, program: &dyn Program, device: Option<&DeviceRef>) -> Vec<Tip> {
        if device == Some(&DeviceRef::Cpu) {
            return Vec::new();
        }
        let parts = self.owners(program, &self.reader.totals.clone()).devices.into_iter();
        let owners =
            parts.filter(|part| device.is_none_or(|it| it.names(part.device, &part.uuid))).flat_map(|it| it.owners);
        let large = owners.filter(|owner| owner.row == Some(Row::Unclaimed) && owner.size_bytes >= WORTH_NAMING);
        let tips = |owner: Owner| {
            // The action that has just run is no news.
            let lasting = owner.advice.to_tips().into_iter().filter(|tip| tip.suggestion.is_none());
            let text: String = lasting.map(|tip| format!(" {}", tip.text)).collect();
            Tip::say(format!("{} is still held by {}.{text}", size(owner.size_bytes), owner.name))
        };
        large.map(tips).collect()
    }

    /// By the totals that came with these readings. `None` if memory may have moved since.
    pub fn routine_owners(&mut self, program: &dyn Program, readings: &[Reading]) -> Option<Owners> {
        let (found, is_checked) =
            self.owner_reader.read(program, &self.reader.gpus, readings, &self.reader.totals, false);
        is_checked.then_some(found)
    }
}
