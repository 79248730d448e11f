//! Carries a plan out, measuring what each step frees.

use std::time::Instant;

use vramscope_analysis::{actions::ActionInfo, ledger::POOL_LIBRARY, plans::Task};
use vramscope_gpu::{Driver, Gpu, loaded_driver, set_stack_limit};
use vramscope_protocol::{
    MIB,
    action::{Action, ActionRequest, Meter, Step, StepKind},
    advice::{Tip, View},
    device::DeviceRef,
    ledger::Share,
    problem::{Problem, Result},
    text::{clip, size},
};

use super::{Engine, Planned, RunContext, Scope, ordinals};
use crate::{
    owners::stacks,
    program::{Named, Program, SearchQuery, Spared},
};

/// How many of the remaining holders a report names, and the least that is worth naming.
const MAX_REMAINING: usize = 5;
const WORTH_NAMING: u64 = MIB;

/// An action that waits for the tasks which it has cancelled.
pub struct Settling {
    scope: Scope,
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
        planned: Planned,
        context: RunContext,
        report: &mut Action,
    ) -> Result<Option<Settling>> {
        let Planned { scope, tasks, in_use_bytes, shown } = planned;
        let device = request.device.as_ref();
        let by_nvml = if context.beside_cell { None } else { self.nvml_bytes(&scope) };
        report.measured_by = Some(if by_nvml.is_some() { Meter::Nvml } else { Meter::Allocator });
        let start = match (by_nvml, &scope) {
            (Some(bytes), _) => Some(bytes),
            (None, None) => in_use_bytes,
            (None, Some(_)) => self.allocator_bytes(program, device),
        };
        let named = Some(Named { action: request.action, texts: &request.holders });
        let query = SearchQuery { ordinals: ordinals(&scope), shown, named, ..context.query() };
        let mut held = start;
        for (at, task) in tasks.iter().enumerate().filter(|(_, task)| task.step.skipped.is_none()) {
            let outcome = self.perform(program, scope.as_deref(), task, &query);
            // On `cpu` each measurement is a search, so a first step that has nothing to free gets none.
            let is_idle_step = scope.is_none()
                && task.step.predicted_bytes == Some(0)
                && matches!(task.step.step, StepKind::EmptyCache | StepKind::Collect);
            let after = match by_nvml {
                Some(_) => self.nvml_bytes(&scope),
                None if is_idle_step => held,
                None => self.allocator_bytes(program, device),
            };
            let freed_since = |before: Option<u64>| Some(before?.saturating_sub(after?));
            report.steps[at].freed_bytes = freed_since(held);
            report.freed_bytes = freed_since(start);
            held = after;
            match outcome {
                Ok(spared) => note_spared(report, at, task, spared),
                Err(problem) => return Err(stop_short(report, &tasks[at..], problem)),
            }
        }
        if report.losses.iter().any(|loss| loss.id.starts_with("task:")) {
            return Ok(Some(Settling { scope, held, by_nvml: by_nvml.is_some(), context, since: Instant::now() }));
        }
        self.explain(program, request, context, report);
        Ok(None)
    }

    /// Credits the last step with what cancelled tasks have let go of since.
    pub fn settle(&mut self, program: &dyn Program, request: &ActionRequest, settling: Settling, report: &mut Action) {
        let Settling { scope, held, by_nvml, context, .. } = settling;
        let empty = Task { step: Step::new(StepKind::EmptyCache, None), holders: Vec::new(), addresses: Vec::new() };
        let _ = self.perform(program, scope.as_deref(), &empty, &context.query());
        let after =
            if by_nvml { self.nvml_bytes(&scope) } else { self.allocator_bytes(program, request.device.as_ref()) };
        let more = held.zip(after).map(|(before, after)| before.saturating_sub(after));
        for freed in
            report.steps.last_mut().map(|step| &mut step.freed_bytes).into_iter().chain([&mut report.freed_bytes])
        {
            *freed = freed.zip(more).map(|(before, more)| before + more);
        }
        self.explain(program, request, context, report);
    }

    fn explain(&mut self, program: &dyn Program, request: &ActionRequest, context: RunContext, report: &mut Action) {
        if let Err(problem) = self.explain_rest(program, request, context, report) {
            report.notes.push(format!("What holds the rest could not be read. {problem}"));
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
                let (stacks, holders): (Vec<_>, _) = task.holders.iter().cloned().partition(|id| id == stacks::ID);
                if !stacks.is_empty() {
                    shrink_stacks(gpus, true)?;
                }
                let outcome = program.perform(&Task { step: task.step.clone(), holders, addresses: Vec::new() }, query);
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
                let outcome = program.perform(task, query);
                let _ = on_each(StepKind::EmptyCache);
                outcome
            }
            StepKind::Park | StepKind::Wake | StepKind::Kill | StepKind::Unknown => {
                Err(Problem::invalid("That step is done from outside."))
            }
        }
    }

    fn nvml_bytes(&mut self, scope: &Scope) -> Option<u64> {
        let gpus = scope.as_ref().filter(|gpus| !gpus.is_empty())?;
        let nvml = self.nvml()?;
        let bytes = |gpu: &Gpu| nvml.usage_of(std::process::id()).find(|(device, _)| device.uuid == gpu.uuid)?.1;
        gpus.iter().map(bytes).sum()
    }

    fn allocator_bytes(&mut self, program: &dyn Program, device: Option<&DeviceRef>) -> Option<u64> {
        match self.read(program, device).ok()? {
            (Some(_), shares) => Some(shares.iter().map(Share::reserved_bytes).sum()),
            (None, _) => {
                let search = self.memory_state(program, device, Some(SearchQuery::default())).ok()?.1.search;
                search.incomplete.is_none().then(|| search.in_use_bytes())
            }
        }
    }

    /// Says what holds the memory that did not come back.
    fn explain_rest(
        &mut self,
        program: &dyn Program,
        request: &ActionRequest,
        context: RunContext,
        report: &mut Action,
    ) -> Result<()> {
        let (_, shares) = self.read(program, request.device.as_ref())?;
        let in_use: u64 = shares.iter().map(|share| share.in_use_bytes).sum();
        if request.action.needs_main_thread() {
            let query = SearchQuery { wants_remedies: true, ..context.query() };
            let (_, now, _) = self.memory_state(program, request.device.as_ref(), Some(query))?;
            let large = self.ranked(&now).into_iter().filter(|holder| holder.retained_bytes >= WORTH_NAMING);
            report.remaining = large.take(MAX_REMAINING).collect();
            for holder in &mut report.remaining {
                (holder.blocks, holder.block_sizes, holder.parts) = Default::default();
            }
        } else if in_use >= WORTH_NAMING {
            report
                .tips
                .push(Tip::show(View::Holders, format!("names what keeps the {} that is still in use.", size(in_use))));
        }
        if request.action.needs_main_thread() {
            report.tips.extend(self.name_unclaimed(program, request.device.as_ref()));
        }
        for share in shares {
            let Share { library, stranded_bytes, cached_bytes, .. } = &share;
            if *stranded_bytes >= 32 * WORTH_NAMING {
                let usual = "It shares its segments with live blocks, or is in a private pool.";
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
    has_worked.then_some(()).ok_or_else(|| Problem::refused("The driver refused to lower the stack limit."))
}

/// Takes what a step spared off the list of losses, and says why.
fn note_spared(report: &mut Action, at: usize, task: &Task, spared: Vec<Spared>) {
    let is_spared = |id: &String| spared.iter().any(|one| one.holders.contains(id));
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
        problem.detail += &format!(" Earlier steps had already taken: {}.", clip(&lost.join(", "), 200));
    }
    problem
}
