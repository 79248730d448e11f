//! One step of a cleanup: its dry run, the last checks, and the action itself.

use std::time::{Duration, Instant};

use vramscope_analysis::actions::ActionInfo;
use vramscope_protocol::{
    action::{Action, ActionRequest, ActionState},
    action_kind::ActionKind,
    cleanup::{CleanupStep, LADDER},
    device::{Device, DeviceRef},
    process::{Process, ProcessKind},
};

use super::{
    Allowed, Cleaner,
    attaching::attach,
    bytes_on,
    candidates::{busy_ones, is_rank, protection},
};
use crate::{monitor::Sample, runner::Unfinished};

/// How long a step waits for an idle program's main thread.
const STEP_TIMEOUT: Duration = Duration::from_secs(10);

impl Cleaner<'_> {
    fn perform(&self, sample: &Sample, process: &Process, request: ActionRequest) -> Allowed<Action> {
        let deadline = Instant::now() + STEP_TIMEOUT;
        // It must not wait behind a cell that has started, and then be done to a process that is in use.
        let target = sample.target(process);
        let runs_cell = || target.status().is_ok_and(|status| status.cell_running == Some(true));
        let go_on = |action: &Action| match action.waiting_for {
            None => action.state == ActionState::Running || Instant::now() < deadline,
            Some(_) => Instant::now() < deadline && (action.dry_run || !runs_cell()),
        };
        match self.runner.perform(&target, request, &self.requester, go_on, Unfinished::IsCancelled) {
            Ok(action) if action.state == ActionState::Done => Ok(action),
            Ok(_) => Err("The process's main thread was busy.".into()),
            Err(problem) => Err(problem.detail),
        }
    }

    /// What the action would free by itself.
    pub(super) fn predict(
        &mut self,
        sample: &Sample,
        process: &Process,
        action: ActionKind,
        on: Option<&Device>,
    ) -> Allowed<u64> {
        if action.is_done_by_probe() && !process.attached {
            return Ok(0);
        }
        let uuid = on.map(|device| device.uuid.clone());
        let device = uuid.clone().map(DeviceRef::Uuid);
        let plan =
            self.perform(sample, process, ActionRequest { action, dry_run: true, device, ..ActionRequest::default() })?;
        self.check_family(sample, process, &plan, false)?;
        self.plans.insert(((process.id, action), uuid), plan.id);
        Ok(if action.is_done_by_probe() {
            plan.predicted_bytes.unwrap_or(0)
        } else {
            bytes_on(process, on, |l| l.total_bytes)
        })
    }

    /// A kill also ends the process's workers, so each of them must be fair to end.
    fn check_family(&self, sample: &Sample, process: &Process, plan: &Action, must_be_fresh: bool) -> Allowed<()> {
        let is_hit = |other: &&Process| {
            other.id != process.id && plan.losses.iter().any(|loss| loss.id.process() == Some(other.id))
        };
        sample.state.processes.iter().filter(is_hit).try_for_each(|worker| {
            let is_parked = worker.parked.is_some().then(|| "The process is parked.".into());
            let busy = || {
                worker.memory.first().and_then(|_| self.idleness(sample, worker, ActionKind::Kill, must_be_fresh).err())
            };
            let reason = protection(&self.request, worker).or(is_parked).or_else(busy);
            reason.map_or(Ok(()), |reason| Err(format!("A kill would also end PID {}. {reason}", worker.pid)))
        })
    }

    fn recheck(&self, sample: &Sample, process: &Process, action: ActionKind, plan: Option<&String>) -> Allowed<()> {
        if let Some(listed) = plan.and_then(|id| self.runner.reports.find(id)) {
            self.check_family(sample, process, &listed, true)?;
            let workers = listed.losses.iter().filter_map(|loss| loss.id.process()).filter(|id| *id != process.id);
            if let Some(busy) = busy_ones(&workers.collect::<Vec<_>>()).first() {
                return Err(format!("A kill would also end PID {}, which is not idle.", busy.pid));
            }
        }
        self.idleness(sample, process, action, true).map(drop)
    }

    pub(super) fn take(&mut self, step: CleanupStep, uuid: Option<String>) -> CleanupStep {
        let (id, action) = (step.process, step.action);
        self.tried.insert((id, action));
        let plan = self.plans.remove(&((id, action), uuid.clone()));
        let attempt = || {
            let find = |sample: &Sample| {
                sample
                    .state
                    .processes
                    .iter()
                    .find(|one| one.id == id)
                    .cloned()
                    .ok_or("The process has exited or left the GPU.")
            };
            let mut sample = self.sample();
            let process = find(&sample)?;
            let may_hang_ranks = is_rank(&process);
            if action != ActionKind::EmptyCache || self.is_cache_guarded(&process) {
                let needs_probe =
                    action == ActionKind::Park && process.kind == ProcessKind::Notebook && !process.attached;
                let checked = self.recheck(&sample, &process, action, plan.as_ref()).and_then(|()| {
                    if needs_probe {
                        attach(id.pid).map_err(|why| format!("The process could not wake by itself. {why}"))
                    } else {
                        Ok(())
                    }
                });
                // That it was in use for a moment is no reason to do worse to it later.
                checked.inspect_err(|_| self.tried.extend(LADDER.map(|rung| (id, rung))))?;
                sample = if needs_probe { self.sample() } else { sample };
            }
            // A rank that has just been found idle is waiting for no other.
            let request = ActionRequest {
                action,
                device: uuid.map(DeviceRef::Uuid),
                plan,
                may_hang_ranks,
                ..ActionRequest::default()
            };
            self.perform(&sample, &find(&sample)?, request)
        };
        match attempt() {
            Ok(action) => CleanupStep { freed_bytes: action.freed_bytes, skipped: action.skipped, ..step },
            Err(reason) => CleanupStep { skipped: Some(reason), ..step },
        }
    }
}
