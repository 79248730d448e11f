//! Keeps the recent reports of actions that are done from outside, as a probe does for the others.

use std::{
    collections::VecDeque,
    sync::{Mutex, PoisonError},
};

use vramscope_protocol::{
    action::{Action, ActionRequest},
    problem::{Problem, Result},
    process_id::ProcessId,
};

/// A cleanup makes a dry run for each idle process before it acts on any.
const MAX_KEPT: usize = 1024;

/// How many there have been, and the latest.
#[derive(Default)]
pub struct Reports(Mutex<(u64, VecDeque<Action>)>);

impl Reports {
    pub fn find(&self, id: &str) -> Option<Action> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).1.iter().find(|action| action.id == id).cloned()
    }

    /// The dry run that the request names.
    pub fn plan(&self, process: ProcessId, request: &ActionRequest) -> Result<Option<Action>> {
        let is_its = |plan: &Action| plan.dry_run && (plan.process, plan.action) == (process, request.action);
        let stale = || Problem::refused("That plan is unknown or has expired. Make another dry run.");
        request.plan.as_ref().map(|id| self.find(id).filter(is_its).ok_or_else(stale)).transpose()
    }

    /// Gives it its id.
    pub fn keep(&self, mut action: Action) -> Action {
        let (count, recent) = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        *count += 1;
        action.id = format!("{}-k{}.{count}", action.process, std::process::id());
        recent.push_front(action.clone());
        recent.truncate(MAX_KEPT);
        action
    }
}
