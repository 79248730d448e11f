//! When and where an action runs, and the steps that are not safe then.

use vramscope_analysis::{
    actions::ActionInfo,
    plans::{MemoryState, Plan},
};
use vramscope_protocol::{action::StepKind, action_kind::ActionKind};

use crate::program::SearchQuery;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Moment {
    /// The main thread chose it: between cells, in `safe_point()`, or by calling the action.
    Chosen,
    /// The main thread has just ended an optimizer's step.
    StepEnd,
    /// The main thread is between two instructions, where it could have run a signal handler.
    Interrupted,
    /// The main thread sleeps or is in native code, so the worker acts.
    Blocked,
    /// Another thread acts beside a main thread that did not expect it.
    Aside,
}

/// The circumstances in which an action runs.
#[derive(Clone, Copy)]
pub struct RunContext {
    pub moment: Moment,
    /// A cell allocates meanwhile, which NVML would count against the action.
    pub beside_cell: bool,
    pub is_idle_kernel: bool,
    /// See `SearchQuery`.
    pub interrupts_main_thread: bool,
}

const NEEDS_MAIN_THREAD: &str = "It must run on the main thread of a Python program.";
const MAY_BE_IN_USE: &str = "The program may be using them. They are cleared if its loop calls vramscope.safe_point().";
const NO_STEP_END: &str = "Tensors can move only between two steps, and no optimizer ended one. Call vramscope.safe_point() in the program's loop.";

impl RunContext {
    pub(super) fn query<'a>(self) -> SearchQuery<'a> {
        SearchQuery { interrupts_main_thread: self.interrupts_main_thread, ..SearchQuery::default() }
    }

    /// A prediction for an action that waits for the end of a step is made for that moment.
    pub fn for_action(self, action: ActionKind) -> Self {
        let waits = self.moment == Moment::Interrupted && action.in_probe().is_some_and(|own| own.needs_step_end);
        Self { moment: if waits { Moment::StepEnd } else { self.moment }, ..self }
    }

    /// Skips the steps that are not safe now, and takes what they would have lost off the list.
    pub(super) fn restrict(self, plan: &mut Plan, now: &MemoryState) {
        let library = now.conditions.thread_bound.as_ref().filter(|_| self.moment == Moment::Blocked);
        let bound = library.map(|name| {
            format!("{name} frees its objects only on the main thread, which is blocked. Ask again when it runs.")
        });
        let has_bound_memory = |id: &String| {
            let own = now.search.roots(|holder, _| holder.id == *id);
            now.search.allocations.iter().any(|one| one.library == "pycuda" && now.search.is_held_by(one, &own))
        };
        for task in plan.tasks.iter_mut().filter(|task| task.step.step != StepKind::EmptyCache) {
            let reason = match (self.moment, task.step.step) {
                (Moment::Chosen, _) | (_, StepKind::TrimGraphs) => None,
                (Moment::Aside, _) => Some(NEEDS_MAIN_THREAD),
                (Moment::StepEnd, StepKind::ClearWorkspaces) => None,
                (
                    _,
                    StepKind::ClearWorkspaces
                    | StepKind::ClearCaches
                    | StepKind::Release
                    | StepKind::ReleasePools
                    | StepKind::ShrinkStacks,
                ) => Some(MAY_BE_IN_USE),
                (Moment::Interrupted | Moment::Blocked, StepKind::Compact) => Some(NO_STEP_END),
                (_, StepKind::Collect | StepKind::FreeOrphans) => bound.as_deref(),
                _ => bound.as_deref().filter(|_| task.holders.iter().any(has_bound_memory)),
            };
            if let Some(reason) = reason {
                task.step.skipped = Some(reason.into());
                plan.losses.retain(|loss| !task.holders.contains(&loss.id));
            }
        }
    }
}
