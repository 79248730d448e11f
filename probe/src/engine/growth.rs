//! Under `vramscope run`, follows the allocators' counters with no watcher. It never searches.

use std::{collections::BTreeMap, time::Instant};

use vramscope_analysis::{advice::FrontEnd, findings::outlook::Outlook};
use vramscope_protocol::{
    advice::{Tip, View},
    finding::Finding,
    ledger::Ledger,
};

use super::Engine;
use crate::program::Program;

#[derive(Default)]
pub struct GrowthWatch {
    started: Option<Instant>,
    /// By UUID.
    outlooks: BTreeMap<String, Outlook>,
}

impl GrowthWatch {
    pub fn leaks(&self) -> impl Iterator<Item = Finding> {
        self.outlooks.values().filter_map(|outlook| outlook.leak.clone())
    }
}

impl Engine {
    /// The GPU's index, and the most that the libraries can have in use there.
    fn ceiling(&mut self, program: &dyn Program, uuid: &str) -> Option<(u32, u64)> {
        let ledger = self.ledgers(program).into_iter().find(|ledger| ledger.uuid == uuid)?;
        let free = self.loaded_nvml()?.cards().iter().find(|card| card.device.uuid == uuid)?.device.free_bytes?;
        let largest = ledger.libraries.iter().max_by_key(|share| share.in_use_bytes)?;
        let gpu = self.reader.gpus.iter().find(|gpu| gpu.uuid == uuid)?;
        let limit = match largest.library.as_str() {
            "pytorch" => program.allocator_limit(gpu),
            library => self.reader.limit(uuid, library),
        };
        let others = ledger.in_use_bytes?.saturating_sub(largest.in_use_bytes);
        Some((ledger.device, others + limit.unwrap_or(u64::MAX).min(largest.reserved_bytes() + free)))
    }

    /// Takes a sample, and returns the warnings that are due.
    pub fn watch_growth(&mut self, program: &dyn Program) -> Vec<String> {
        let seconds = self.growth.started.get_or_insert_with(Instant::now).elapsed().as_secs_f64();
        let mut warnings = Vec::new();
        for (uuid, libraries) in self.reader.glance(program) {
            let in_use_bytes = Some(libraries.values().map(|gauge| gauge.in_use_bytes).sum());
            let mut outlook = self.growth.outlooks.remove(&uuid).unwrap_or_default();
            if outlook.observe(seconds, &Ledger { uuid: uuid.clone(), in_use_bytes, ..Ledger::default() }) {
                let found = if program.grows_by_design() { None } else { self.ceiling(program, &uuid) };
                let (device, ceiling) = found.unzip();
                let how = [Tip::show(View::Growth, "shows which holder grows.")];
                let how = FrontEnd::Shell(Some(std::process::id()), None).tips(&how);
                warnings.extend(outlook.warning(seconds, device.unwrap_or(0), ceiling).map(|it| format!("{it} {how}")));
            }
            self.growth.outlooks.insert(uuid, outlook);
        }
        warnings
    }
}
