//! A finding, in a few lines.

use maud::{Markup, html};
use vramscope_analysis::{advice::FrontEnd, findings};
use vramscope_protocol::{advice::Tip, finding::Finding};

use crate::{
    html::{FAINT, prose},
    shell::quote_path,
};

fn evidence(finding: &Finding) -> Option<String> {
    finding.evidence.as_ref().map(|file| format!("`vramscope open {}` shows the evidence.", quote_path(file.as_ref())))
}

/// `more` goes before the finding's own advice.
fn advice(finding: &Finding, more: &[Tip], front_end: &FrontEnd) -> Vec<String> {
    more.iter().filter_map(|tip| front_end.sentence(tip)).chain([front_end.advice(&finding.advice)]).collect()
}

pub fn lines(finding: &Finding, more: &[Tip], front_end: &FrontEnd) -> Vec<String> {
    let head = format!("{}. {}", finding.title(), finding.account());
    [head].into_iter().chain(advice(finding, more, front_end)).chain(evidence(finding)).collect()
}

pub fn markup(finding: &Finding, more: &[Tip], front_end: &FrontEnd) -> Markup {
    html! {
        div style="margin:6px 0;padding:2px 0 2px 12px;border-left:3px solid #e69f00" {
            div { b { (finding.title()) "." } " " (prose(&finding.account())) }
            @for line in advice(finding, more, front_end) { div { (prose(&line)) } }
            @if let Some(evidence) = evidence(finding) { div style=(FAINT) { (prose(&evidence)) } }
        }
    }
}

/// A finding's words.
pub trait FindingText {
    fn title(&self) -> &'static str;
    /// The summary, and the line where it is known.
    fn account(&self) -> String;
}

impl FindingText for Finding {
    fn title(&self) -> &'static str {
        (findings::definition_of(self.kind).title)(self)
    }

    fn account(&self) -> String {
        match &self.line {
            Some(line) => format!("{} {} at `{line}`.", self.summary, findings::definition_of(self.kind).line_intro),
            None => self.summary.clone(),
        }
    }
}
