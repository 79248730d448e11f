//! Carries a plan out, measuring what each step frees.

use std::time::Instant;

use vramscope_analysis::{
    actions::ActionInfo,
    heap::{Allocation, SearchResult},
    ledger::POOL_LIBRARY,
    plans::{Moment, Task},
};
use vramscope_gpu::{Driver, Gpu, loaded_driver, set_stack_limit};
use vramscope_protocol::{
    MIB,
    action::{Action, ActionRequest, Meter, Step, StepKind},
    action_kind::ActionKind,
    advice::{Tip, View},
    holder_id::HolderId,
    ledger::Share,
    problem::{Problem, Result},
    text::{clip, size},
};

use super::{Engine, RunContext, ordinals, planning::Planned, swapping::Standstill};
use crate::{
    owners::stacks,
    program::{Program, Releases, SearchQuery, Spared, Storages},
};

/// How many of the remaining holders a report names, and the least that is worth naming.
const MAX_REMAINING: usize = 5;
const WORTH_NAMING: u64 = MIB;

const NEIGHBOURS_STAYED: &str = "\
    The neighbouring tensors could not be moved together, for lack of host RAM or of room on the GPU. Every tensor is \
    intact, and the holders show any that were left in host RAM.";

/// An action whose steps are done, and whose report is not.
pub struct Settling {
    planned: Planned,
    held: Option<u64>,
    by_nvml: bool,
    context: RunContext,
    pub since: Instant,
}

impl Engine {
    /// Returns what is left to do if it has cancelled a task, whose loop must run before the memory is free.
    ///
    /// Only a step can fail it. A figure that cannot be read afterwards is unknown, since the step was done all the same.
    pub fn execute(
        &mut self,
        program: &dyn Program,
        request: &ActionRequest,
        mut planned: Planned,
        (context, standstill): (RunContext, Option<Standstill>),
        report: &mut Action,
    ) -> Result<Option<Settling>> {
        let mut storages = std::mem::take(&mut planned.storages);
        let (releases, Planned { scope, tasks, shown, .. }) = (planned.releases.take(), &planned);
        if let Some(releases) = &releases {
            let going = tasks.iter().filter(|task| task.step.skipped.is_none()).flat_map(|task| &task.holders);
            program.narrow(releases, &going.collect::<Vec<_>>())?;
        }
        let by_nvml = (!context.beside_cell || standstill.is_some()) && self.nvml_bytes(scope.as_deref()).is_some();
        report.measured_by = Some(if by_nvml { Meter::Nvml } else { Meter::Allocator });
        let start = self.gpu_bytes(program, request, scope.as_deref(), by_nvml);
        let query = SearchQuery { ordinals: ordinals(scope), shown: shown.clone(), ..context.query() };
        let (mut held, mut failure) = (start, None);
        for (at, task) in tasks.iter().enumerate().filter(|(_, task)| task.step.skipped.is_none()) {
            let outcome = self.perform(program, scope.as_deref(), task, &query, (releases.as_ref(), &mut storages));
            let after = self.gpu_bytes(program, request, scope.as_deref(), by_nvml);
            let freed_since = |before: Option<u64>| Some(before?.saturating_sub(after?));
            report.steps[at].freed_bytes = freed_since(held);
            report.freed_bytes = freed_since(start);
            held = after;
            match outcome {
                Ok(spared) => note_spared(report, at, task, spared),
                Err(problem) => {
                    failure = Some(stop_short(report, &tasks[at..], problem));
                    break;
                }
            }
        }
        // They would pass for holders in the search for the report.
        drop(releases);
        if standstill.is_some() {
            program.let_go(storages);
        }
        drop(standstill);
        if failure.is_none() && report.losses.iter().any(|loss| matches!(loss.id, HolderId::Task(_))) {
            return Ok(Some(Settling { planned, held, by_nvml, context, since: Instant::now() }));
        }
        self.complete(program, request, &planned, context, report);
        failure.map_or(Ok(None), Err)
    }

    /// Credits the last step with what cancelled tasks have let go of since.
    pub fn settle(&mut self, program: &dyn Program, request: &ActionRequest, settling: Settling, report: &mut Action) {
        let Settling { planned, held, by_nvml, context, .. } = settling;
        let (gpus, empty) = (planned.scope.as_deref(), Task::new(Step::new(StepKind::EmptyCache, None)));
        let _ = self.perform(program, gpus, &empty, &context.query(), (None, &mut Storages::default()));
        let after = self.gpu_bytes(program, request, gpus, by_nvml);
        let more = held.zip(after).map(|(before, after)| before.saturating_sub(after));
        for freed in
            report.steps.last_mut().map(|step| &mut step.freed_bytes).into_iter().chain([&mut report.freed_bytes])
        {
            *freed = freed.zip(more).map(|(before, more)| before + more);
        }
        self.complete(program, request, &planned, context, report);
    }

    /// Ends the report with one search. It names what is left and, on `cpu`, also measures what has gone.
    fn complete(
        &mut self,
        program: &dyn Program,
        request: &ActionRequest,
        planned: &Planned,
        context: RunContext,
        report: &mut Action,
    ) {
        // It frees nothing, so there is no rest to explain.
        if request.action == ActionKind::SwapBack {
            return;
        }
        let rest = match request.action.searches() {
            true => self.name_rest(program, request, context, report),
            false => Ok(SearchResult::default()),
        };
        if let (None, Ok(rest)) = (&planned.scope, &rest) {
            measure_by_search(planned, rest, report);
        }
        if let Err(problem) = rest.and_then(|_| self.explain_pools(program, request, report)) {
            report.notes.push(format!("The holders of the remaining memory could not be read. {problem}"));
        }
    }

    // A new kind of step must be given a place here, and not fall into another's.
    #[deny(clippy::wildcard_enum_match_arm)]
    fn perform(
        &mut self,
        program: &dyn Program,
        gpus: Option<&[Gpu]>,
        task: &Task,
        query: &SearchQuery,
        (releases, storages): (Option<&Releases>, &mut Storages),
    ) -> Result<Vec<Spared>> {
        let step = task.step.step;
        let on_each = |step: StepKind| {
            let Some(driver) = loaded_driver() else { return Ok(()) };
            gpus.into_iter().flatten().try_for_each(|gpu| {
                driver.bound(gpu, |gpu| program.perform_on(gpu, step).map(|()| self.reader.trim(driver, gpu)))
            })
        };
        match step {
            StepKind::EmptyCache => on_each(step).map(|()| Vec::new()),
            StepKind::TrimGraphs => {
                on_each_with_driver(gpus, |driver, gpu| driver.trim_graphs(gpu));
                Ok(Vec::new())
            }
            StepKind::ShrinkStacks => shrink_stacks(gpus, false).map(|()| Vec::new()),
            StepKind::Release => {
                let (stacks, holders): (Vec<_>, _) = task.holders.iter().cloned().partition(|id| *id == stacks::id());
                if !stacks.is_empty() {
                    shrink_stacks(gpus, true)?;
                }
                let outcome =
                    program.perform(&Task { holders, collects: true, ..Task::new(task.step.clone()) }, query, releases);
                let _ = on_each(StepKind::EmptyCache);
                outcome
            }
            StepKind::ClearWorkspaces | StepKind::ClearCaches | StepKind::ReleasePools => {
                on_each(step).and(on_each(StepKind::EmptyCache)).map(|()| Vec::new())
            }
            // The holders are gone even if their blocks then stay cached, which the step's figure shows.
            StepKind::Collect
            | StepKind::Forget
            | StepKind::Drop
            | StepKind::Clear
            | StepKind::Reset
            | StepKind::FreeOrphans
            | StepKind::Offload
            | StepKind::Compact => {
                let outcome = program.perform(task, query, releases);
                let _ = on_each(StepKind::EmptyCache);
                outcome
            }
            StepKind::Swap | StepKind::SwapBack => {
                self.move_memory(program, gpus.unwrap_or_default(), task, storages).map(|()| Vec::new())
            }
            // The swap itself is done by now.
            StepKind::CompactNeighbours => {
                let outcome = self.move_memory(program, gpus.unwrap_or_default(), task, storages);
                Ok(Vec::from_iter(outcome.err().map(|_| Spared { holders: Vec::new(), reason: NEIGHBOURS_STAYED })))
            }
            StepKind::Park | StepKind::Wake | StepKind::Kill | StepKind::Unknown => {
                Err(Problem::invalid("This step must be run from outside the process."))
            }
        }
    }

    fn nvml_bytes(&mut self, gpus: Option<&[Gpu]>) -> Option<u64> {
        let gpus = gpus.filter(|gpus| !gpus.is_empty())?;
        let nvml = self.nvml()?;
        let bytes = |gpu: &Gpu| nvml.usage_of(std::process::id()).find(|(device, _)| device.uuid == gpu.uuid)?.1;
        gpus.iter().map(bytes).sum()
    }

    /// What the process has on the chosen GPUs. On `cpu`, only a search can tell.
    fn gpu_bytes(
        &mut self,
        program: &dyn Program,
        request: &ActionRequest,
        gpus: Option<&[Gpu]>,
        by_nvml: bool,
    ) -> Option<u64> {
        if by_nvml || gpus.is_none() {
            return self.nvml_bytes(gpus);
        }
        Some(self.read(program, request.device.as_ref()).ok()?.1.iter().map(Share::reserved_bytes).sum())
    }

    /// Says what holds the memory that did not come back.
    fn name_rest(
        &mut self,
        program: &dyn Program,
        request: &ActionRequest,
        context: RunContext,
        report: &mut Action,
    ) -> Result<SearchResult> {
        // This is the main thread if the moment is an interruption, so nothing needs to ask whether that is blocked.
        let moment = if context.moment == Moment::StepEnd { Moment::Interrupted } else { context.moment };
        let context = RunContext { moment, ..context };
        let now = self.survey_for_reclaim(program, request.device.as_ref(), context, false)?.now;
        if report.steps.iter().any(|step| step.step == StepKind::ClearCaches && step.skipped.is_none()) {
            self.uncleared_bytes = now.unexplained_bytes();
        }
        let holders = self.ranked(&now, moment, report.may_hang_ranks);
        let reclaims = holders.iter().flat_map(|it| &it.best_remedy).filter(|it| it.action == ActionKind::Reclaim);
        let safe_bytes: u64 = reclaims.map(|remedy| remedy.size_bytes).sum();
        if safe_bytes >= WORTH_NAMING && request.action != ActionKind::Reclaim {
            let gain = format!("frees {} of the remaining memory without losing a variable.", size(safe_bytes));
            report.tips.push(Tip::act(ActionKind::Reclaim, gain));
        }
        let large = holders.into_iter().filter(|holder| holder.retained_bytes >= WORTH_NAMING);
        report.remaining = large.take(MAX_REMAINING).collect();
        for holder in &mut report.remaining {
            (holder.blocks, holder.block_sizes, holder.parts) = Default::default();
        }
        report.tips.extend(self.name_unclaimed(program, request.device.as_ref()));
        Ok(now.search)
    }

    /// Says what the allocators still keep.
    fn explain_pools(&mut self, program: &dyn Program, request: &ActionRequest, report: &mut Action) -> Result<()> {
        let (_, shares) = self.read(program, request.device.as_ref())?;
        let in_use: u64 = shares.iter().map(|share| share.in_use_bytes).sum();
        if !request.action.searches() && in_use >= WORTH_NAMING {
            let what = format!("shows what keeps the {} that is still in use.", size(in_use));
            report.tips.push(Tip::show(View::Holders, what));
        }
        for share in shares {
            let Share { library, stranded_bytes, cached_bytes, .. } = &share;
            if *stranded_bytes >= 32 * WORTH_NAMING {
                let usual = "This memory shares segments with live blocks, or is in a private pool.";
                let fix = share.note.as_deref().unwrap_or(usual);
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

/// Each step gets the credit for those of its allocations that have gone, and the last for whatever else has.
fn measure_by_search(planned: &Planned, rest: &SearchResult, report: &mut Action) {
    let after = rest.incomplete.is_none().then(|| rest.in_use_bytes());
    report.freed_bytes = planned.in_use_bytes.zip(after).map(|(before, after)| before.saturating_sub(after));
    let Some(mut left) = report.freed_bytes else { return };
    let is_gone = |one: &&Allocation| rest.allocations.binary_search_by_key(&one.address, |it| it.address).is_err();
    let done = report.steps.iter_mut().zip(&planned.tasks).filter(|(_, task)| task.step.skipped.is_none());
    let mut last = None;
    for (step, task) in done {
        let gone = task.frees.iter().map(|at| &planned.allocations[*at]).filter(is_gone);
        let bytes = left.min(gone.map(|allocation| allocation.size_bytes).sum());
        left -= bytes;
        last = Some(step.freed_bytes.insert(bytes));
    }
    last.into_iter().for_each(|bytes| *bytes += left);
}

fn on_each_with_driver(gpus: Option<&[Gpu]>, mut work: impl FnMut(&dyn Driver, &Gpu)) {
    for (driver, gpu) in gpus.into_iter().flatten().filter_map(|gpu| Some((loaded_driver()?, gpu))) {
        driver.bound(gpu, |gpu| gpu.has_context.then(|| work(driver, gpu)));
    }
}

/// `is_agreed` says that the user has accepted the doubt about them.
fn shrink_stacks(gpus: Option<&[Gpu]>, is_agreed: bool) -> Result<()> {
    let mut has_worked = true;
    on_each_with_driver(gpus, |_, gpu| {
        if let Some(growth) = stacks::growth(gpu, false).filter(|growth| is_agreed || growth.doubt.is_none()) {
            has_worked &= set_stack_limit(growth.needed_bytes);
        }
    });
    if has_worked { Ok(()) } else { Err(Problem::refused("The driver refused to lower the stack limit.")) }
}

/// Takes what a step spared off the list of losses, and says why.
fn note_spared(report: &mut Action, at: usize, task: &Task, spared: Vec<Spared>) {
    let is_spared = |id: &HolderId| spared.iter().any(|one| one.holders.contains(id));
    if task.holders.iter().all(is_spared) {
        report.steps[at].skipped = spared.iter().find(|one| !one.holders.is_empty()).map(|one| one.reason.into());
    }
    for Spared { holders, reason } in spared {
        let kept = report.losses.extract_if(.., |loss| holders.contains(&loss.id));
        let names = kept.map(|loss| loss.what).collect::<Vec<_>>().join(", ");
        report.notes.push(match names.is_empty() {
            true => reason.into(),
            false => format!("Left alone: {}. {reason}", clip(&names, 200)),
        });
    }
}

/// Leaves only what was really lost in the report, and names that in the error. `undone` starts with the step that failed.
fn stop_short(report: &mut Action, undone: &[Task], mut problem: Problem) -> Problem {
    report.losses.retain(|loss| !undone.iter().any(|task| task.holders.contains(&loss.id)));
    let lost: Vec<_> = report.losses.iter().map(|loss| &*loss.what).collect();
    if !lost.is_empty() {
        problem.detail += &format!(" Earlier steps had already removed: {}.", clip(&lost.join(", "), 200));
    }
    problem
}
