//! An action's report, as the question, the result and the log show it.

use leptos::prelude::*;
use vramscope_analysis::actions::ActionInfo;
use vramscope_protocol::{
    action::{Action, ActionState, Step},
    advice::Tip,
    holder::{Holder, Loss},
    past::Logged,
    problem::Result,
    text::{maybe_size, size},
};
use vramscope_render::{
    action::{ActionText, StepLabel, StepText, included, losses_title},
    event::LoggedText,
    holders::PartText,
};

use crate::{
    api,
    store::Store,
    views::common::{prose, tips},
};

/// How an action ended, as fully as is known.
#[derive(Clone, PartialEq)]
pub enum Account {
    Report(Box<Action>),
    Failure(String),
    /// The log's own line, and why there is no more.
    Summary(String, String),
}

impl From<Result<Action>> for Account {
    fn from(answer: Result<Action>) -> Self {
        match answer.and_then(|mut report| report.error.take().map_or(Ok(report), Err)) {
            Ok(report) => Self::Report(report.into()),
            Err(problem) => Self::Failure(problem.detail),
        }
    }
}

impl Account {
    pub async fn of_entry(store: Store, entry: &Logged) -> Self {
        let summary = |why: &str| Self::Summary(format!("{}: {}", entry.action.label(), entry.outcome()), why.into());
        let not_kept = "The full report is no longer kept.";
        match (&entry.error, &entry.id) {
            (Some(error), _) => Self::Failure(error.clone()),
            (None, None) => summary(not_kept),
            (None, Some(id)) => match api::get(store, &format!("actions/{id}")).await {
                Err(problem) => summary(if problem.is_not_found() { not_kept } else { &problem.detail }),
                report => report.into(),
            },
        }
    }

    pub fn is_of(&self, entry: &Logged) -> bool {
        match self {
            Self::Report(report) => entry.id.as_ref() == Some(&report.id),
            Self::Failure(error) => entry.error.as_ref() == Some(error),
            Self::Summary(..) => false,
        }
    }

    pub fn class(&self) -> &'static str {
        match self {
            Self::Report(report) if report.skipped.is_some() => "failed",
            Self::Report(report) if report.state == ActionState::Done => "done",
            Self::Failure(_) => "failed",
            _ => "",
        }
    }

    /// If it `is_folded`, a report of success shows only its verdict until the user asks for more.
    pub fn show(&self, is_folded: bool) -> AnyView {
        let report = match self {
            Self::Failure(error) => return view! { <p class="verdict">{prose(error)}</p> }.into_any(),
            Self::Summary(line, why) => {
                return view! { <p class="verdict">{prose(line)}</p><p class="aside">{prose(why)}</p> }.into_any();
            }
            Self::Report(report) => report,
        };
        let verdict = view! { <span class="verdict">{report.headline()}</span> };
        if report.state != ActionState::Done {
            return verdict.into_any();
        }
        let row = |holder: &Holder| {
            let main = holder.main_part.as_ref().map(|part| view! { <small>{part.line()}</small> });
            (size(holder.retained_bytes), view! { <code>{holder.name.clone()}</code>{main} }.into_any())
        };
        let held = report.remaining.iter().map(row);
        let remaining =
            (!report.remaining.is_empty()).then(|| view! { <div><h3>"Still held by"</h3>{figures(held)}</div> });
        let lost =
            (!report.losses.is_empty()).then(|| view! { <div><h3>{losses_title(report)}</h3>{losses(report)}</div> });
        let details = view! {
            <div class="sections"><div><h3>{report.action.label()}</h3>{steps(report)}</div>{lost}{remaining}</div>
            {notes(report)}
        };
        match is_folded && report.skipped.is_none() {
            true => view! { <details><summary>{verdict}<span class="more">"Details"</span></summary><div>{details}</div></details> }.into_any(),
            false => view! { {verdict}{details} }.into_any(),
        }
    }
}

fn figures(rows: impl Iterator<Item = (String, AnyView)>) -> AnyView {
    view! { <dl class="figures">{rows.map(|(figure, what)| view! { <dt>{figure}</dt><dd>{what}</dd> }).collect_view()}</dl> }.into_any()
}

pub fn steps(report: &Action) -> AnyView {
    let row = |step: &Step| {
        let remark = step.remark().map(|text| view! { <small>{prose(&text)}</small> });
        (step.figure(), view! { {step.step.label()}{remark} }.into_any())
    };
    figures(report.steps.iter().filter(|step| step.is_worth_showing()).map(row))
}

pub fn notes(report: &Action) -> impl IntoView + use<> {
    let all = report.notes.iter().map(Tip::say).chain(report.tips.clone());
    all.map(|tip| view! { <p class="aside">{tips(&[tip])}</p> }).collect_view()
}

pub fn losses(report: &Action) -> AnyView {
    let row = |loss: &Loss| {
        let more = included(loss).map(|text| view! { <small>{text}</small> });
        (maybe_size(loss.size_bytes), view! { {loss.what.clone()}{more} }.into_any())
    };
    figures(report.losses.iter().map(row))
}
