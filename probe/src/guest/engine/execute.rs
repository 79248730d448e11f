//! Carries a plan out, measuring what each step frees.

use vramscope_model::{
    MIB,
    action::{Action, ActionKind, ActionRequest, Meter, StepKind},
    host::DeviceRef,
    ledger::Share,
    plan::Task,
    problem::Result,
    text::size,
};

use super::{Engine, Planned, Scope, Setting};
use crate::guest::{
    driver::Driver,
    program::{Gpu, Program},
    scan::POOL_LIBRARY,
};

/// How many of the remaining holders a report names, and the least that is worth naming.
const MAX_REMAINING: usize = 5;
const WORTH_NAMING: u64 = MIB;

impl Engine {
    pub fn execute(
        &mut self,
        program: &dyn Program,
        request: &ActionRequest,
        planned: Planned,
        setting: Setting,
        report: &mut Action,
    ) -> Result<()> {
        let device = request.device.as_ref();
        let by_nvml = if setting.beside_cell { None } else { self.nvml_bytes(&planned.scope) };
        report.measured_by = Some(if by_nvml.is_some() { Meter::Nvml } else { Meter::Allocator });
        let mut held = match (by_nvml, &planned.scope) {
            (Some(bytes), _) => bytes,
            (None, None) => planned.in_use_bytes,
            (None, Some(_)) => self.allocator_bytes(program, device)?,
        };
        let start = held;
        report.freed_bytes = Some(0);
        for (task, step) in planned.tasks.iter().zip(&mut report.steps).filter(|(task, _)| task.step.skipped.is_none())
        {
            let outcome = self.perform(program, planned.scope.as_deref(), task);
            let after = match by_nvml {
                Some(_) => self.nvml_bytes(&planned.scope).unwrap_or(held),
                None => self.allocator_bytes(program, device)?,
            };
            step.freed_bytes = Some(held.saturating_sub(after));
            (held, report.freed_bytes) = (after, Some(start.saturating_sub(after)));
            outcome?;
        }
        self.explain_rest(program, request, report)
    }

    fn perform(&mut self, program: &dyn Program, gpus: Option<&[Gpu]>, task: &Task) -> Result<()> {
        let step = task.step.step;
        let on_each = |step: StepKind| {
            let Some(driver) = Driver::get() else { return Ok(()) };
            gpus.into_iter().flatten().try_for_each(|gpu| {
                driver.bound(gpu, |gpu| program.perform_on(gpu, step).map(|()| self.reader.trim(driver, gpu)))
            })
        };
        let outcome = match step {
            StepKind::EmptyCache => Ok(()),
            StepKind::ClearWorkspaces | StepKind::ClearCaches => on_each(step),
            _ => program.perform(gpus, step, &task.holders, &task.addresses),
        };
        on_each(StepKind::EmptyCache).and(outcome)
    }

    fn nvml_bytes(&mut self, scope: &Scope) -> Option<u64> {
        let gpus = scope.as_ref().filter(|gpus| !gpus.is_empty())?;
        let nvml = self.nvml()?;
        let bytes = |gpu: &Gpu| nvml.usage_of(std::process::id()).find(|(device, _)| device.uuid == gpu.uuid)?.1;
        gpus.iter().map(bytes).sum()
    }

    fn allocator_bytes(&mut self, program: &dyn Program, device: Option<&DeviceRef>) -> Result<u64> {
        match self.read(program, device)? {
            (Some(_), shares) => Ok(shares.iter().map(Share::reserved_bytes).sum()),
            (None, _) => Ok(self.situation(program, device, true)?.1.findings.in_use_bytes()),
        }
    }

    /// Says what holds the memory that did not come back.
    fn explain_rest(&mut self, program: &dyn Program, request: &ActionRequest, report: &mut Action) -> Result<()> {
        let (_, shares) = self.read(program, request.device.as_ref())?;
        let in_use: u64 = shares.iter().map(|share| share.in_use_bytes).sum();
        if request.action != ActionKind::EmptyCache {
            let (_, now) = self.situation(program, request.device.as_ref(), true)?;
            let large = now.findings.ranked().into_iter().filter(|holder| holder.retained_bytes >= WORTH_NAMING);
            report.remaining = large.take(MAX_REMAINING).collect();
            report.remaining.iter_mut().for_each(|holder| (holder.blocks, holder.parts) = Default::default());
        } else if in_use >= WORTH_NAMING {
            report.notes.push(format!("{} is still in use. `holders` names what keeps it.", size(in_use)));
        }
        for share in shares {
            let Share { library, stranded_bytes, cached_bytes, .. } = &share;
            if *stranded_bytes >= 32 * WORTH_NAMING {
                let fix = match (&share.note, library.as_str(), request.action) {
                    (Some(note), ..) => note,
                    (None, "pytorch", action) if action != ActionKind::Compact => "`compact` may return it.",
                    _ => "It shares its segments with live blocks, or is in a private pool.",
                };
                report.notes.push(format!("{} is stranded in {library}. {fix}", size(*stranded_bytes)));
            }
            if library == POOL_LIBRARY && *cached_bytes > 0 {
                let bytes = size(*cached_bytes);
                report
                    .notes
                    .push(format!("The driver keeps {bytes} in its pools until the program next synchronizes."));
            }
        }
        Ok(())
    }
}
