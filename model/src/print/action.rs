//! An action's question and its report.

use maud::{Markup, html};

use super::{
    columns,
    html::{FAINT, figures, prose, section},
};
use crate::{
    action::{Action, Step},
    plan::remedy,
    text::{maybe_size, size},
};

fn losses_title(report: &Action) -> &'static str {
    if report.dry_run { "You would lose" } else { "Lost" }
}

pub fn losses(report: &Action) -> Vec<String> {
    let rows = report.losses.iter().map(|loss| vec![format!("  {}", maybe_size(loss.size_bytes)), loss.what.clone()]);
    let head = report.losses.first().map(|_| format!("{}:", losses_title(report)));
    head.into_iter().chain(columns(rows, &[0])).collect()
}

pub fn lines(report: &Action) -> Vec<String> {
    let row =
        |step: &Step| vec![format!("  {}", step.figure()), step.step.label().into(), step.remark().unwrap_or_default()];
    let mut lines = vec![report.headline()];
    lines.extend(columns(report.steps.iter().map(row), &[0]).into_iter().chain(losses(report)));
    lines.extend(report.remaining.first().map(|_| "Still held:".into()));
    // That advice would be to do what has just been skipped.
    let advice = |holder| if report.lacks_main_thread() { String::new() } else { remedy(holder, "") };
    let rows =
        report.remaining.iter().map(|h| vec![format!("  {}", size(h.retained_bytes)), h.path.clone(), advice(h)]);
    lines.extend(columns(rows, &[0]).into_iter().chain(report.notes.clone()));
    lines
}

pub fn markup(report: &Action) -> Markup {
    let step = |step: &Step| {
        (step.figure(), html! { (step.step.label()) " " span style=(FAINT) { (step.remark().unwrap_or_default()) } })
    };
    let losses = report.losses.iter().map(|loss| (maybe_size(loss.size_bytes), html! { (loss.what) }));
    html! {
        div style="font-size:1.15em;font-weight:600" { (report.headline()) }
        (figures(report.steps.iter().filter(|step| step.is_worth_showing()).map(step)))
        @if !report.losses.is_empty() { (section(losses_title(report))) (figures(losses)) }
        @if !report.remaining.is_empty() { (section("Still held by")) (super::holders::markup(&report.remaining)) }
        @for note in &report.notes { div style=(FAINT) { (prose(note)) } }
    }
}
