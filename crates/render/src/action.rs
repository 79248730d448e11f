//! An action's question and its report.

use maud::{Markup, html};
use vramscope_analysis::{actions::ActionInfo, advice::FrontEnd};
use vramscope_protocol::{
    action::{Action, ActionState, Meter, Step, StepKind},
    action_kind::ActionKind,
    holder::Loss,
    text::{self, maybe_size},
};

use crate::{
    columns, holders,
    html::{FAINT, figures, prose, section},
};

pub fn losses_title(report: &Action) -> &'static str {
    match (report.action.definition().destroys, report.dry_run) {
        (true, true) => "You would lose",
        (true, false) => "Lost",
        (false, true) => "What would change",
        (false, false) => "Changed",
    }
}

/// What goes with a loss, as a remark after it.
pub fn included(loss: &Loss) -> Option<String> {
    loss.includes.first().map(|_| format!("with {}", loss.includes.join(", ")))
}

fn losses(report: &Action) -> Vec<String> {
    let rows = report.losses.iter().flat_map(|loss| {
        let more = included(loss).map(|text| vec![String::new(), format!("  {text}")]);
        [vec![format!("  {}", maybe_size(loss.size_bytes)), loss.what.clone()]].into_iter().chain(more)
    });
    let head = report.losses.first().map(|_| format!("{}:", losses_title(report)));
    head.into_iter().chain(columns(rows, &[0])).collect()
}

fn remarks(report: &Action, front_end: &FrontEnd) -> Vec<String> {
    report.notes.iter().cloned().chain(report.tips.iter().filter_map(|tip| front_end.sentence(tip))).collect()
}

/// A dry run, as it is put to the user who must confirm it.
pub fn confirmation(plan: &Action, front_end: &FrontEnd) -> Vec<String> {
    [plan.headline()].into_iter().chain(losses(plan)).chain(remarks(plan, front_end)).collect()
}

pub fn lines(report: &Action, front_end: &FrontEnd) -> Vec<String> {
    let row =
        |step: &Step| vec![format!("  {}", step.figure()), step.step.label().into(), step.remark().unwrap_or_default()];
    let mut lines = vec![report.headline()];
    lines.extend(columns(report.steps.iter().map(row), &[0]).into_iter().chain(losses(report)));
    lines.extend(report.remaining.first().map(|_| "Still held:".into()));
    lines.extend(holders::brief_rows(&report.remaining).into_iter().chain(remarks(report, front_end)));
    lines
}

pub fn markup(report: &Action, front_end: &FrontEnd) -> Markup {
    let step = |step: &Step| {
        (step.figure(), html! { (step.step.label()) " " span style=(FAINT) { (step.remark().unwrap_or_default()) } })
    };
    let loss = |loss: &Loss| {
        (maybe_size(loss.size_bytes), html! { (loss.what) div style=(FAINT) { (included(loss).unwrap_or_default()) } })
    };
    html! {
        div style="font-size:1.15em;font-weight:600" { (report.headline()) }
        (figures(report.steps.iter().filter(|step| step.is_worth_showing()).map(step)))
        @if !report.losses.is_empty() { (section(losses_title(report))) (figures(report.losses.iter().map(loss))) }
        @if !report.remaining.is_empty() { (section("Still held by")) (holders::markup(&report.remaining, false)) }
        @for remark in remarks(report, front_end) { div style=(FAINT) { (prose(&remark)) } }
    }
}

/// A report's words.
pub trait ActionText {
    /// The outcome in brief.
    fn headline(&self) -> String;
}

impl ActionText for Action {
    fn headline(&self) -> String {
        let rest = if self.lacks_main_thread() { " The other steps need the program's main thread." } else { "" };
        let open = self.steps.iter().any(|step| step.predicted_bytes.is_none() && step.skipped.is_none());
        let predicted = match self.predicted_bytes {
            Some(bytes) if open => format!("at least {}", text::size(bytes)),
            Some(bytes) => text::size(bytes),
            None => "an unknown amount".into(),
        };
        let meter = if self.measured_by == Some(Meter::Nvml) { "NVML's" } else { "the allocator's" };
        match (self.state, self.freed_bytes) {
            (ActionState::Waiting, _) => format!("Waits for {}.", self.waiting_for.as_deref().unwrap_or("its turn")),
            (ActionState::Running, _) => self
                .waiting_for
                .as_ref()
                .map_or("Running.".into(), |what| format!("The action has started, and is waiting for {what}.")),
            (ActionState::Unknown, _) => {
                "This version does not know the action's state. Upgrade vramscope to follow the action.".into()
            }
            (ActionState::Cancelled, _) => "Cancelled. Nothing was touched.".into(),
            (ActionState::Failed, _) => self.error.as_ref().map_or("Failed.".into(), ToString::to_string),
            (ActionState::Done, _) if self.action == ActionKind::Wake => {
                let verb = if self.dry_run { "There is enough free memory for" } else { "The process is awake, with" };
                self.restored_bytes.map_or("The process is awake.".into(), |bytes| {
                    format!("{verb} {} of GPU state.", text::size(bytes))
                })
            }
            (ActionState::Done, _)
                if self.action == ActionKind::SwapBack && (self.dry_run || self.skipped.is_none()) =>
            {
                let verb = if self.dry_run { "Would return" } else { "Returned" };
                format!("{verb} {} to the GPU.", maybe_size(self.restored_bytes))
            }
            (ActionState::Done, _) if self.dry_run => format!("Would free {predicted}.{rest}"),
            (ActionState::Done, freed) if self.skipped.is_some() => {
                let cached = freed.filter(|bytes| *bytes > 0).map(text::size);
                let cached = cached.map(|size| format!(" Only {size} of cache and garbage was returned."));
                format!("The requested action was not done.{}{rest}", cached.unwrap_or_default())
            }
            (ActionState::Done, Some(freed)) => {
                format!("Freed {} by {meter} count (predicted: {predicted}).{rest}", text::size(freed))
            }
            (ActionState::Done, None) => "Done. The freed memory could not be measured.".into(),
        }
    }
}

/// A step's line in a report.
pub trait StepText {
    /// Those bytes as a report shows them.
    fn figure(&self) -> String;
    /// Whether it did or would do something, or has a reason to give.
    fn is_worth_showing(&self) -> bool;
    /// Why it was skipped, or else its note.
    fn remark(&self) -> Option<String>;
}

impl StepText for Step {
    fn figure(&self) -> String {
        match self.step {
            _ if self.skipped.is_some() => "skipped".into(),
            // It frees nothing, and the headline has what it takes.
            StepKind::SwapBack => String::new(),
            _ => text::maybe_size(self.bytes()),
        }
    }

    fn is_worth_showing(&self) -> bool {
        self.bytes() != Some(0) || self.remark().is_some()
    }

    fn remark(&self) -> Option<String> {
        self.skipped.as_ref().or(self.note.as_ref()).cloned()
    }
}

/// A step's name in a report.
pub trait StepLabel {
    fn label(self) -> &'static str;
}

impl StepLabel for StepKind {
    fn label(self) -> &'static str {
        match self {
            Self::EmptyCache => "Return cached blocks",
            Self::Collect => "Collect garbage",
            Self::Forget => "Forget errors and outputs",
            Self::Drop => "Drop holders",
            Self::Clear => "Empty containers",
            Self::Reset => "Drop variables",
            Self::ClearWorkspaces => "Clear cuBLAS workspaces",
            Self::ClearCaches => "Clear the libraries' caches",
            Self::Release => "Release library resources",
            Self::ReleasePools => "Release empty pools",
            Self::TrimGraphs => "Return the memory of CUDA graphs",
            Self::ShrinkStacks => "Shrink kernel stacks",
            Self::FreeOrphans => "Free orphaned buffers",
            Self::Offload => "Move tensors to host RAM",
            Self::Compact => "Move tensors together",
            Self::Swap => "Move memory to host RAM",
            Self::CompactNeighbours => "Move neighbouring tensors together",
            Self::SwapBack => "Move memory back to the GPU",
            Self::Park => "Move the GPU state to host RAM",
            Self::Wake => "Move the GPU state back",
            Self::Kill => "End the process",
            Self::Unknown => "An unknown step",
        }
    }
}
