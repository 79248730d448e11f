//! Turns a request into a plan, with one search, and holds that plan to what its user has agreed to.

use vramscope_analysis::{
    actions::{self, ActionInfo, flow::MAY_HANG_RANKS, plan_action},
    heap::{Allocation, Roots, SearchResult},
    plans::{Agreed, Moment, Task},
};
use vramscope_protocol::{
    action::{Action, ActionRequest, StepKind},
    advice::Tip,
    holder_id::HolderId,
    problem::{Problem, Result},
};

use super::{Engine, RunContext, Scope, Survey, blocked};
use crate::{
    program::{Keep, Named, Program, Releases, SearchQuery, Shown, Storages},
    state::Agreement,
};

pub struct Planned {
    pub(super) scope: Scope,
    pub(super) tasks: Vec<Task>,
    pub(super) allocations: Vec<Allocation>,
    /// Unknown after a search that ended early.
    pub(super) in_use_bytes: Option<u64>,
    pub(super) shown: Option<Shown>,
    pub(super) releases: Option<Releases>,
    pub(super) storages: Storages,
    /// Whether it does less off the main thread.
    pub wants_main_thread: bool,
}

impl Engine {
    /// Plans the request into `report`, and returns what the plan lists. With `is_to_run`, the plan is executed at once.
    pub fn plan(
        &mut self,
        program: &dyn Program,
        request: &ActionRequest,
        agreement: Option<&Agreement>,
        (context, is_to_run): (RunContext, bool),
        report: &mut Action,
    ) -> Result<(Planned, Agreement)> {
        let concerned = |search: &SearchResult| {
            let named = request.holders.iter().flat_map(|typed| search.named(typed)).flatten();
            actions::concerned(request.action, named.collect(), search)
        };
        let query = request.action.searches().then(|| SearchQuery {
            shown: agreement.and_then(|agreement| agreement.shown.clone()),
            concerned: Some(&concerned),
            keep: match (is_to_run, agreement) {
                (true, _) if context.moment == Moment::Standstill => Keep::Storages,
                _ if context.moment == Moment::Standstill => Keep::Nothing,
                (true, _) => Keep::Releases,
                (false, None) => Keep::Shown,
                (false, Some(_)) => Keep::Nothing,
            },
            named: Some(Named { action: request.action, texts: &request.holders }),
            ..context.query()
        });
        let Survey { scope, mut now, shown, releases, storages } =
            self.survey(program, request.device.as_ref(), context, query)?;
        now.has_names = !request.holders.is_empty();
        // The dry run of an action that is recommended must promise no more than the recommendation did.
        let is_advised = request.dry_run && request.action.needs_main_thread() && !request.action.is_deleting();
        if let Some(context) = is_advised.then(|| blocked(program, &now, context)).flatten() {
            return self.plan(program, request, agreement, (context, is_to_run), report);
        }
        let may_hang_ranks = context.may_hang_ranks(request.action, &scope);
        if may_hang_ranks && !request.dry_run && !request.may_hang_ranks {
            let how = "Nothing was touched. To accept that, confirm the action, or send `may_hang_ranks` to the API.";
            return Err(Problem::refused(format!("{MAY_HANG_RANKS} {how}")));
        }
        let search = &now.search;
        let elsewhere = scope.as_ref().is_some_and(Vec::is_empty).then(|| {
            let place = if request.device.is_some() { "that GPU" } else { "any GPU" };
            format!("The process holds nothing on {place}. For CPU tensors and arrays, choose the device `cpu`.")
        });
        let (mut named, mut in_joints) = (Roots::default(), Vec::new());
        for typed in &request.holders {
            match search.named(typed) {
                Ok(roots) => {
                    in_joints.extend(roots.iter().filter(|_| roots.len() > 1).map(|at| &search.holders[*at].id));
                    named.extend(roots);
                }
                // It was there when the question was asked, and has gone by itself.
                Err(problem) if agreement.is_some() && problem.is_not_found() => {}
                Err(problem) => return Err(elsewhere.map_or(problem, Problem::not_found)),
            }
        }
        let binding = agreement.filter(|_| context.moment != Moment::Aside);
        let agreed = |root: usize| binding.is_none_or(|it| it.covers(&search.holders[root].id, &search.bindings[root]));
        let stale_pointers = binding.is_none_or(|it| it.listed.contains_key(&HolderId::Pointers));
        let mut plan =
            plan_action(request.action, &named, Agreed { root: &agreed, stale_pointers }, &now, context.moment)?;
        self.check_room(scope.as_deref().unwrap_or_default(), &now, &plan.tasks, plan.restored_bytes.unwrap_or(0))?;
        for loss in &mut plan.losses {
            loss.is_beyond_request |= in_joints.contains(&&loss.id) && request.action.is_deleting();
        }
        if !stale_pointers {
            let moves =
                plan.tasks.iter_mut().filter(|task| task.step.step == StepKind::Compact && task.step.skipped.is_none());
            for task in moves {
                task.step.skipped = Some("There was nothing to move at the time of the confirmation. Try again.".into())
            }
            plan.losses.retain(|loss| loss.id != HolderId::Pointers);
        }
        // A swap loses nothing, so it takes what its holders have by now.
        let promised = agreement.filter(|_| context.moment != Moment::Standstill);
        if let Some(agreement) = promised {
            plan.keep_predictions(&agreement.steps, search);
        }
        let finalizers =
            |id| search.root(id).map(|at| search.bindings[at].aftermath.finalizers.keys().cloned().collect());
        let agreement = Agreement {
            listed: plan
                .losses
                .iter()
                .map(|loss| (loss.id.clone(), finalizers(&loss.id).unwrap_or_default()))
                .collect(),
            shown: shown.or_else(|| agreement?.shown.clone()),
            steps: plan.tasks.iter().map(|task| task.step.clone()).collect(),
            predicted_bytes: promised.map_or(plan.predicted_bytes(), |agreement| agreement.predicted_bytes),
        };
        report.predicted_bytes = Some(agreement.predicted_bytes);
        report.restored_bytes = plan.restored_bytes;
        report.steps = agreement.steps.clone();
        report.losses = plan.losses;
        report.notes = plan.notes;
        report.notes.extend(elsewhere);
        report.tips = if request.dry_run { plan.warnings } else { Vec::new() };
        report.may_hang_ranks = may_hang_ranks;
        report.tips.extend((may_hang_ranks && request.dry_run).then(|| Tip::say(MAY_HANG_RANKS)));
        let planned = Planned {
            scope,
            tasks: plan.tasks,
            in_use_bytes: search.incomplete.is_none().then(|| search.in_use_bytes()),
            allocations: now.search.allocations,
            shown: agreement.shown.clone(),
            releases,
            storages,
            wants_main_thread: plan.wants_main_thread,
        };
        Ok((planned, agreement))
    }
}
