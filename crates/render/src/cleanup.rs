//! A cleanup's plan, and its report.

use vramscope_analysis::actions::ActionInfo;
use vramscope_protocol::{
    cleanup::{Cleanup, CleanupStep},
    text::{clip, maybe_size, size},
};

use crate::columns;

pub fn steps(report: &Cleanup) -> Vec<String> {
    let row = |step: &CleanupStep| {
        let bytes = size(step.freed_bytes.unwrap_or(step.predicted_bytes));
        let figure = if step.skipped.is_some() { "skipped".into() } else { bytes };
        let who = format!("{} (PID {}, {})", clip(&step.name, 40), step.pid, step.user);
        vec![format!("  {figure}"), step.action.command().into(), who, step.skipped.clone().unwrap_or_default()]
    };
    columns(report.steps.iter().map(row), &[0])
}

/// The offer to attach, if there is one.
pub fn attachable(plan: &Cleanup) -> Vec<String> {
    let heading = "These kernels have no probe. The cleanup first attaches to the idle ones, and may then free more:";
    let kernels = plan.attachable.iter().map(|one| format!("  {} (PID {})", clip(&one.name, 40), one.pid));
    plan.attachable.first().map(|_| heading.into()).into_iter().chain(kernels).collect()
}

pub fn lines(report: &Cleanup) -> Vec<String> {
    let spared = report.spared.iter().map(|one| format!("  {} (PID {}): {}", clip(&one.name, 40), one.pid, one.reason));
    let spared = report.spared.first().map(|_| "Spared:".into()).into_iter().chain(spared);
    [report.headline()]
        .into_iter()
        .chain(steps(report))
        .chain(attachable(report))
        .chain(spared)
        .chain(report.notes.clone())
        .collect()
}

/// A cleanup's outcome in brief.
pub trait CleanupText {
    fn headline(&self) -> String;
}

impl CleanupText for Cleanup {
    fn headline(&self) -> String {
        let done = match self.freed_bytes {
            Some(bytes) => format!("Freed {}.", size(bytes)),
            None => format!("Would free {}.", size(self.predicted_bytes)),
        };
        let (Some(need), Some(device)) = (self.need_bytes, self.device) else { return done };
        let (verb, more) = if self.freed_bytes.is_some() { ("has", 0) } else { ("would have", self.predicted_bytes) };
        let free = self.free_bytes.map(|free| free + more);
        let verdict = if self.met { "meets" } else { "is short of" };
        format!("{done} GPU {device} {verb} {} free, which {verdict} the {} needed.", maybe_size(free), size(need))
    }
}
