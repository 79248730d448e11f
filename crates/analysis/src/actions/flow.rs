//! The one order in which every front end does an action: a dry run, a confirmation, and the action itself.

use vramscope_protocol::action::{Action, ActionRequest};

use super::ActionInfo;

/// Freeing memory waits for all of the process's GPU work. If that work waits for another rank, and the other rank for
/// something that this process has yet to launch, the wait never ends.
pub const MAY_HANG_RANKS: &str = "This process is a running rank of a job. Freeing its memory while the ranks wait for each other can hang all of them.";

/// How much the user has agreed to, by the way in which they asked.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Consent {
    /// A click may have been meant for something else, so the plan is always shown.
    Clicked,
    /// A command or a key, from outside the program. Any loss is confirmed.
    Asked,
    /// `%vram`, typed into the program itself. Only a loss beyond what was typed is confirmed.
    Typed,
    /// `--yes`.
    Given,
}

impl Consent {
    /// The request to send first. It is a dry run if the user may have to confirm.
    pub fn first(self, request: ActionRequest, is_running_rank: bool) -> ActionRequest {
        let may_ask = request.action.asks() || (is_running_rank && request.action.is_done_by_probe());
        let is_given = self == Self::Given;
        ActionRequest { dry_run: request.dry_run || (may_ask && !is_given), may_hang_ranks: is_given, ..request }
    }

    pub fn must_confirm(self, plan: &Action) -> bool {
        match self {
            Self::Clicked => true,
            Self::Asked | Self::Typed if plan.may_hang_ranks => true,
            Self::Asked => !plan.losses.is_empty(),
            Self::Typed => plan.losses.iter().any(|loss| loss.is_beyond_request),
            Self::Given => false,
        }
    }

    /// The whole flow, for a front end that can wait for an answer. `confirm` fails unless the user agrees.
    pub fn carry_out<E>(
        self,
        request: ActionRequest,
        is_running_rank: bool,
        mut perform: impl FnMut(ActionRequest) -> Result<Action, E>,
        confirm: impl FnOnce(&Action) -> Result<(), E>,
    ) -> Result<Action, E> {
        let first = self.first(request.clone(), is_running_rank);
        if first.dry_run == request.dry_run {
            return perform(first);
        }
        let plan = perform(first)?;
        if self.must_confirm(&plan) {
            confirm(&plan)?;
        }
        perform(agreed(request, &plan))
    }
}

/// The request that does what this dry run listed, and no more.
pub fn agreed(request: ActionRequest, plan: &Action) -> ActionRequest {
    ActionRequest { dry_run: false, plan: Some(plan.id.clone()), may_hang_ranks: plan.may_hang_ranks, ..request }
}

#[cfg(test)]
mod tests {
    use vramscope_protocol::{action_kind::ActionKind, holder::Loss};

    use super::*;

    /// What happens when the answer would be no.
    fn steps(consent: Consent, action: ActionKind, beyond: &[bool]) -> String {
        let log = std::cell::RefCell::new(Vec::new());
        let losses: Vec<_> = beyond.iter().map(|it| Loss { is_beyond_request: *it, ..Loss::default() }).collect();
        let perform = |request: ActionRequest| {
            log.borrow_mut().push(if request.dry_run { "plan" } else { request.plan.map_or("act", |_| "act on plan") });
            Ok(Action { losses: losses.clone(), ..Action::default() })
        };
        let refuse = |_: &Action| {
            log.borrow_mut().push("ask");
            Err(())
        };
        let _ = consent.carry_out(ActionRequest { action, ..ActionRequest::default() }, false, perform, refuse);
        log.into_inner().join(", ")
    }

    #[test]
    fn the_definition_and_the_losses_say_whether_the_user_is_asked() {
        assert_eq!(steps(Consent::Clicked, ActionKind::EmptyCache, &[]), "act");
        assert_eq!(steps(Consent::Clicked, ActionKind::Reclaim, &[]), "plan, ask");
        assert_eq!(steps(Consent::Asked, ActionKind::Reclaim, &[]), "plan, act on plan");
        assert_eq!(steps(Consent::Asked, ActionKind::Drop, &[false]), "plan, ask");
        assert_eq!(steps(Consent::Typed, ActionKind::Drop, &[false]), "plan, act on plan");
        assert_eq!(steps(Consent::Typed, ActionKind::Reclaim, &[false, true]), "plan, ask");
        assert_eq!(steps(Consent::Given, ActionKind::Reset, &[true]), "act");
    }
}
