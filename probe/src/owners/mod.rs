//! Owners: names the allocations that the driver was seen to make, and checks their sum against NVML's figure.

mod naming;
pub mod stacks;

use std::{collections::BTreeMap, time::Instant};

pub use naming::seen_bytes;
use naming::{Names, on_gpu};
use vramscope_analysis::owners::{
    Abilities, Claim, add_unseen_shares,
    check::{Check, Figures, Verdict},
    tally,
};
use vramscope_gpu::{Allocation, Allocations, Gpu, KernelStacks, stop_watching, watch_failure, watched_allocations};
use vramscope_protocol::{
    ledger::Reading,
    owner::{DeviceOwners, Owners, Purpose},
    wire::Total,
};

use crate::program::Program;

const BEFORE_PROBE: &str = "This memory was allocated before the probe was loaded. To see every owner, start the \
                            program with `vramscope run`, or attach before the program uses the GPU.";
const ELSEWHERE: &str =
    "This memory was not allocated through CUDA. Vulkan and OpenGL, for example, call the driver in another way.";
const ALL_ON_HOST: &str = "The driver took only host RAM for this process, as it does on a GPU that has no memory of its \
                           own, such as GB10. There, only the libraries' allocators can be named.";
const NO_TOTAL: &str = "NVML has no figure for this process, so the owners could not be checked.";
const UNCHECKED: &str =
    "The owners could not be checked against NVML. This can happen when memory use changes constantly. Try again.";

pub struct OwnerReader {
    names: Names,
    /// By UUID.
    checks: BTreeMap<String, Check>,
    started: Instant,
    pub has_safe_points: bool,
}

impl Default for OwnerReader {
    fn default() -> Self {
        Self { names: Names::default(), checks: BTreeMap::new(), started: Instant::now(), has_safe_points: false }
    }
}

impl OwnerReader {
    /// The owners of the devices in `readings`, and whether each list could be checked against its total.
    ///
    /// `may_ask` says that the program may be asked about its files, which takes the GIL.
    pub fn read(
        &mut self,
        program: &dyn Program,
        gpus: &[Gpu],
        readings: &[Reading],
        totals: &[Total],
        may_ask: bool,
    ) -> (Owners, bool) {
        let seen = watched_allocations();
        let mut found = Owners { time: vramscope_system::now(), ..Owners::default() };
        if let Some(seen) = &seen {
            self.names.learn(program, seen, may_ask);
        }
        let mut is_checked = true;
        for (gpu, reading) in gpus.iter().zip(readings) {
            let total_bytes = totals.iter().find(|(uuid, _)| *uuid == gpu.uuid).and_then(|(_, bytes)| *bytes);
            let mut part =
                DeviceOwners { device: gpu.ordinal, uuid: gpu.uuid.clone(), total_bytes, ..DeviceOwners::default() };
            let mut reason = if total_bytes.is_some() { UNCHECKED } else { NO_TOTAL };
            if let Some((seen, total_bytes)) = seen.as_ref().zip(total_bytes) {
                let own: Vec<_> = on_gpu(seen, gpu, gpus).collect();
                match self.check(gpu, seen, &own, total_bytes) {
                    Verdict::AddsUp => {
                        let can = self.abilities(program, gpu);
                        part.owners = tally(self.claims(&own, stacks::read(gpu)).into_iter(), &reading.shares, can);
                        reason = if seen.is_complete { ELSEWHERE } else { BEFORE_PROBE };
                    }
                    Verdict::NotNow => is_checked = false,
                    Verdict::NotUnderstood(why) => {
                        let is_all_on_host = own.is_empty() && seen.live.iter().any(|one| one.is_on_host);
                        let why = if is_all_on_host { ALL_ON_HOST.into() } else { why };
                        log::warn!("{why}");
                        stop_watching(why);
                        return self.read(program, gpus, readings, totals, may_ask);
                    }
                }
            }
            if let Some(total_bytes) = total_bytes.filter(|_| seen.as_ref().is_none_or(|seen| !seen.is_complete)) {
                let can = self.abilities(program, gpu);
                add_unseen_shares(&mut part.owners, reading, total_bytes, can);
            }
            part.unnamed_bytes =
                total_bytes.map(|total| total - part.owners.iter().map(|owner| owner.size_bytes).sum::<u64>());
            part.unnamed_reason = (part.unnamed_bytes != Some(0)).then(|| watch_failure().unwrap_or(reason).into());
            found.devices.push(part);
        }
        if let Some(seen) = seen.filter(|_| is_checked) {
            let pinned = seen.live.iter().filter(|one| one.is_on_host).map(|one| self.names.pinned_claim(one));
            found.pinned_host = tally(pinned, &[], Abilities::default());
            found.pinned_host_bytes = Some(found.pinned_host.iter().map(|owner| owner.size_bytes).sum());
            found.is_partial = !seen.is_complete;
        }
        (found, is_checked)
    }

    fn abilities(&self, program: &dyn Program, gpu: &Gpu) -> Abilities {
        let has_safe_points = self.has_safe_points;
        let can_shrink_stacks = has_safe_points && stacks::growth(gpu, false).is_some_and(|it| it.doubt.is_none());
        Abilities { has_python: program.can_be_interrupted(), has_safe_points, can_shrink_stacks }
    }

    fn check(&mut self, gpu: &Gpu, seen: &Allocations, own: &[&Allocation], total_bytes: u64) -> Verdict {
        let &Allocations { version, is_complete, is_confirmed, .. } = seen;
        let seen_bytes = own.iter().map(|one| one.size_bytes).fold(0, u64::saturating_add);
        let figures = Figures { total_bytes, seen_bytes, version, is_complete, is_confirmed };
        self.checks.entry(gpu.uuid.clone()).or_default().observe(self.started.elapsed().as_secs_f64(), figures)
    }

    /// Stacks are allocated by whichever call first needs them, so they are told by their size.
    fn claims(&self, own: &[&Allocation], stacks: Option<KernelStacks>) -> Vec<Claim<'_>> {
        let claims = own.iter().filter_map(|one| Some((one.number, self.names.claim(one)?)));
        let mut claims: Vec<_> = claims.collect();
        claims.sort_by_key(|(number, _)| *number);
        let mut claims: Vec<_> = claims.into_iter().map(|(_, claim)| claim).collect();
        if let Some(stacks) = stacks {
            let is_drivers = |claim: &&mut Claim| {
                matches!(claim.purpose, Purpose::Context | Purpose::Code | Purpose::Graphs | Purpose::Other)
            };
            if let Some(latest) = claims.iter_mut().filter(is_drivers).rfind(|claim| stacks.could_be(claim.size_bytes))
            {
                latest.purpose = Purpose::Stacks;
            }
        }
        // Those of any other context, if they have not grown.
        for claim in claims.iter_mut().filter(|claim| claim.purpose == Purpose::Context) {
            if stacks.is_some_and(|stacks| stacks.could_be_initial(claim.size_bytes)) {
                claim.purpose = Purpose::Stacks;
            }
        }
        claims
    }

    /// The start and the end of each allocation that other processes were allowed to open.
    pub fn shared_ranges() -> Vec<(u64, u64)> {
        let shared = watched_allocations().into_iter().flat_map(|seen| seen.live).filter(|one| one.is_shared);
        shared.filter_map(|one| Some((one.address?, one.address? + one.size_bytes))).collect()
    }
}
