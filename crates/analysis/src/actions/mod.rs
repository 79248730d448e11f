//! Actions: one module for each. `ActionKind`, in the protocol crate, lists them.
//!
//! An action's route, command, button, `%vram` word, question and report all follow from its `Definition`.

mod clear;
mod compact;
mod definition;
mod drop;
mod empty_cache;
pub mod flow;
mod kill;
mod offload;
mod park;
mod reclaim;
mod rescue;
mod reset;
mod swap;
mod swap_back;
mod unknown;
mod wake;

pub use definition::{Definition, HostAction, Offered, ProbeAction, Runs, Timing};
use vramscope_protocol::{
    action::{Action, ActionRequest, ActionState},
    action_kind::ActionKind,
    advice::{Tip, View},
    device::DeviceRef,
    problem::{Problem, Result},
};

use crate::{
    heap::{Roots, SearchResult},
    plans::{Agreed, MemoryState, Moment, Plan, planner::Planner},
};

fn definition_of(action: ActionKind) -> &'static Definition {
    match action {
        ActionKind::EmptyCache => &empty_cache::DEFINITION,
        ActionKind::Reclaim => &reclaim::DEFINITION,
        ActionKind::Compact => &compact::DEFINITION,
        ActionKind::Swap => &swap::DEFINITION,
        ActionKind::SwapBack => &swap_back::DEFINITION,
        ActionKind::Drop => &drop::DEFINITION,
        ActionKind::Clear => &clear::DEFINITION,
        ActionKind::Offload => &offload::DEFINITION,
        ActionKind::Reset => &reset::DEFINITION,
        ActionKind::Park => &park::DEFINITION,
        ActionKind::Wake => &wake::DEFINITION,
        ActionKind::Kill => &kill::DEFINITION,
        ActionKind::Rescue => &rescue::DEFINITION,
        ActionKind::Unknown => &unknown::DEFINITION,
    }
}

/// Looks an action's definition up.
pub trait ActionInfo: Copy {
    fn definition(self) -> &'static Definition;

    fn command(self) -> &'static str {
        self.definition().command
    }

    /// Otherwise it is an option of another action's command.
    fn has_own_command(self) -> bool {
        !self.command().contains(' ')
    }

    fn label(self) -> &'static str {
        self.definition().label
    }

    fn summary(self) -> &'static str {
        self.definition().summary
    }

    fn asks(self) -> bool {
        self.definition().asks
    }

    fn is_deleting(self) -> bool {
        self.definition().is_deleting
    }

    fn takes_holders(self) -> bool {
        self.definition().takes_holders
    }

    /// `None` for one that is done from outside, and needs no probe.
    fn in_probe(self) -> Option<&'static ProbeAction> {
        match &self.definition().runs {
            Runs::InProbe(action) => Some(action),
            Runs::OnHost(_) => None,
        }
    }

    fn is_done_by_probe(self) -> bool {
        self.in_probe().is_some()
    }

    fn timing(self) -> Timing {
        self.in_probe().map_or(Timing::AtOnce, |action| action.timing)
    }

    fn needs_main_thread(self) -> bool {
        matches!(self.timing(), Timing::SafePoint | Timing::StepEnd)
    }

    /// Such an action allocates GPU memory itself.
    fn moves_tensors(self) -> bool {
        matches!(self.timing(), Timing::StepEnd | Timing::Standstill)
    }

    fn searches(self) -> bool {
        self.timing() != Timing::AtOnce
    }
}

impl ActionInfo for ActionKind {
    fn definition(self) -> &'static Definition {
        definition_of(self)
    }
}

/// Returns the request with `back` turned into its action.
pub fn check_request(mut request: ActionRequest) -> Result<ActionRequest> {
    if request.action == ActionKind::Swap && std::mem::take(&mut request.back) {
        request.action = ActionKind::SwapBack;
    }
    let name = request.action.command();
    let fault = match (request.action.takes_holders(), request.holders.is_empty()) {
        _ if request.back => format!("`back` is an option of `swap`, and not of `{name}`. Leave it out."),
        (true, true) if request.plan.is_none() && request.action != ActionKind::SwapBack => {
            let fault = Problem::invalid(format!("`{name}` needs a holder."));
            return Err(fault.with_tip(Tip::show(View::Holders, "lists the holders.")));
        }
        (false, false) => format!("`{name}` takes no holders. Leave them out."),
        _ if request.device == Some(DeviceRef::Cpu) && request.action.definition().needs_gpu => {
            format!("`{name}` moves memory off a GPU, so it does not apply to `cpu`. Choose a GPU.")
        }
        _ => return Ok(request),
    };
    Err(Problem::invalid(fault))
}

/// The holders of which `action` may take something. `named` are those that the request names.
pub fn concerned(action: ActionKind, named: Roots, search: &SearchResult) -> Roots {
    action.in_probe().map(|action| (action.concerned)(named, search)).unwrap_or_default()
}

/// Plans `action` for that moment. It does only what is `agreed`.
pub fn plan_action(
    action: ActionKind,
    named: &Roots,
    agreed: Agreed,
    now: &MemoryState,
    moment: Moment,
) -> Result<Plan> {
    let Some(in_probe) = action.in_probe() else {
        return Err(Problem::invalid(format!(
            "This action must be run from outside the process. Run `vramscope {}`.",
            action.command()
        )));
    };
    let mut planner = Planner::new(now, moment, agreed);
    if action.needs_main_thread() {
        planner.collect_garbage(in_probe.always_collects);
    }
    (in_probe.plan)(&mut planner, named)?;
    Ok(planner.finish(action.is_deleting()))
}

/// The value for a report's `skipped`. An action that found nothing to do has done what was asked.
pub fn why_nothing_was_done(report: &Action) -> Option<String> {
    let action = report.action.in_probe().filter(|_| report.state == ActionState::Done)?;
    report.steps.iter().filter(|step| (action.is_essential)(step, report)).find_map(|step| step.skipped.clone())
}
