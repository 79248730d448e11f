//! The circumstances in which a search or an action runs.

use std::time::Duration;

use vramscope_analysis::{
    actions::{ActionInfo, Timing},
    plans::Moment,
};
use vramscope_protocol::action_kind::ActionKind;

use super::Scope;
use crate::program::{Activity, SearchQuery};

/// A main thread that has not answered an interrupt after this long counts as blocked.
pub const INTERRUPT_TIMEOUT: Duration = Duration::from_millis(150);

#[derive(Clone, Copy)]
pub struct RunContext {
    pub moment: Moment,
    /// A cell allocates meanwhile, which NVML would count against the action.
    pub beside_cell: bool,
    pub is_idle_kernel: bool,
    pub activity: Activity,
    /// Whether code other than the request's own is still to finish.
    pub is_running: bool,
    /// Whether a watcher asks, and the process is a rank whose own code is running.
    pub is_running_rank: bool,
}

impl RunContext {
    pub(super) fn query<'a>(self) -> SearchQuery<'a> {
        let spares_finalizers = self.moment == Moment::Blocked;
        SearchQuery { activity: self.activity, spares_finalizers, ..SearchQuery::default() }
    }

    /// At a moment that the program chose, freeing is as safe as the program's own `empty_cache()` would be. At a
    /// standstill, it has no work to wait for.
    pub(super) fn may_hang_ranks(self, action: ActionKind, scope: &Scope) -> bool {
        let is_chosen = self.moment == Moment::Chosen && action.needs_main_thread();
        let is_chosen = is_chosen || action.timing() == Timing::Standstill;
        self.is_running_rank && !is_chosen && scope.as_ref().is_some_and(|gpus| !gpus.is_empty())
    }

    /// A prediction for an action that waits for the end of a step is made for that moment.
    pub fn for_action(self, action: ActionKind) -> Self {
        let waits = self.moment == Moment::Interrupted && action.timing() == Timing::StepEnd;
        match action.timing() {
            Timing::Standstill => Self { moment: Moment::Standstill, beside_cell: false, ..self },
            _ => Self { moment: if waits { Moment::StepEnd } else { self.moment }, ..self },
        }
    }
}
