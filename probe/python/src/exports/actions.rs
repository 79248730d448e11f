//! Actions that a process does to itself.

use pyo3::prelude::*;
use vramscope_analysis::{
    actions::{ActionInfo, flow::Consent},
    advice::FrontEnd,
};
use vramscope_probe::Probe;
use vramscope_protocol::{action::ActionRequest, action_kind::ActionKind, device::DeviceRef, problem::Problem};

use super::call::{ask, call, parse};
use crate::magic::{self, Output};

/// The problem, with its tips written into its detail.
fn spelled(problem: Problem, front_end: &FrontEnd) -> Problem {
    Problem { detail: front_end.problem(&problem), tips: Vec::new(), ..problem }
}

#[pyfunction]
pub fn act(py: Python, request: &str, on_main_thread: bool) -> PyResult<String> {
    let request: ActionRequest = parse(request)?;
    let front_end = FrontEnd::Python(request.device.clone());
    ask(py, |probe| probe.act(request, on_main_thread).map_err(|problem| spelled(problem, &front_end)))
}

/// Each action that a process can do to itself: its command, its summary, and whether it takes holders.
#[pyfunction]
pub fn actions() -> Vec<(&'static str, &'static str, bool)> {
    let own = ActionKind::ALL.into_iter().filter(|action| action.is_done_by_probe() && action.has_own_command());
    own.map(|action| (action.command(), action.summary(), action.takes_holders())).collect()
}

/// Does an action for `%vram`. `confirm` is given the plan's output, and raises unless the user agrees.
#[pyfunction]
pub fn run_action(request: &str, is_agreed: bool, on_main_thread: bool, confirm: Bound<PyAny>) -> PyResult<Output> {
    let (py, request): (_, ActionRequest) = (confirm.py(), parse(request)?);
    let front_end = FrontEnd::Magic(request.device.clone());
    let request = match request.device.is_none() && !request.action.definition().needs_gpu {
        true => ActionRequest { device: call(py, Probe::ledgers)?.is_empty().then_some(DeviceRef::Cpu), ..request },
        false => request,
    };
    let perform = |request| call(py, |probe| probe.act(request, on_main_thread).map_err(|it| spelled(it, &front_end)));
    let ask = |plan: &_| confirm.call1((magic::report(plan, &front_end),)).map(drop);
    let consent = if is_agreed { Consent::Given } else { Consent::Typed };
    Ok(magic::report(&consent.carry_out(request, false, perform, ask)?, &front_end))
}
