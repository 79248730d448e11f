//! Small pieces that several views use.

use leptos::prelude::*;
use vramscope_analysis::advice::{FrontEnd, label_of};
use vramscope_protocol::{
    Time,
    advice::{Suggestion, Tip, View},
    ledger::Row,
    process::Process,
    text::{duration, size},
};
use vramscope_render::{ledger::RowStyle, process::ProcessText};
use web_sys::MouseEvent;

use crate::{
    charts::{WHOLE, colour, css},
    store::store,
};

/// In the context of a view that has the buttons: whether they can be pressed, and the PID that they act on.
#[derive(Clone, Copy)]
pub struct HasButtons(pub Signal<bool>, pub u32);

/// Text in which `backticks` mark code. All of it stays text.
pub fn prose(text: &str) -> impl IntoView + use<> {
    let piece = |(at, piece): (usize, &str)| match at % 2 {
        0 => piece.to_owned().into_any(),
        _ => view! { <code>{piece.to_owned()}</code> }.into_any(),
    };
    text.split('`').enumerate().map(piece).collect_view()
}

/// The button, heading or link that does what is suggested.
fn control(suggestion: &Suggestion) -> Option<&'static str> {
    match suggestion {
        Suggestion::Show { view: View::Growth } => Some("Find the holder"),
        Suggestion::Show { view: View::Peak } => Some("Record a step"),
        Suggestion::Show { view: View::Processes } => {
            Some(if store().is_sidebar { "Dashboard" } else { "All processes" })
        }
        other => label_of(other),
    }
}

/// Advice names the buttons where they can be pressed, and commands elsewhere.
pub fn tips(all: &[Tip]) -> impl IntoView + use<> {
    let context = use_context::<HasButtons>();
    let (has_buttons, shell) =
        (context.is_some_and(|has| has.0.get_untracked()), FrontEnd::Shell(context.map(|has| has.1), None));
    let sentence = |tip: &Tip| match tip.suggestion.as_ref().filter(|_| has_buttons).and_then(control) {
        Some(label) => view! { <b>{label}</b>" "{prose(&tip.text)}" " }.into_any(),
        None => view! { {shell.sentence(tip).map(|text| prose(&text))}" " }.into_any(),
    };
    all.iter().map(sentence).collect_view()
}

/// A handler that passes over the second click of a double click, which may land on a button that has just appeared.
pub fn once(act: impl Fn() + 'static) -> impl Fn(MouseEvent) + 'static {
    move |event| {
        // A button in a row's summary would otherwise open that row too.
        event.prevent_default();
        if event.detail() <= 1 {
            act();
        }
    }
}

/// What a view says when it has nothing to show, and what to do about it.
#[component]
pub fn Empty(
    #[prop(into)] title: String,
    #[prop(into)] text: String,
    #[prop(optional)] children: Option<Children>,
) -> impl IntoView {
    view! {
        <div class="empty">
            <h3>{title}</h3>
            <p>{prose(&text)}</p>
            {children.map(|children| children())}
        </div>
    }
}

/// A process's ledger rows side by side, or its total where they are unknown.
pub fn ledger_bar(process: &Process) -> impl IntoView + use<> {
    let known =
        Row::ALL.into_iter().filter_map(|row| Some((row.label(), colour(row), process.sum(|ledger| ledger.row(row))?)));
    let mut pieces: Vec<_> = known.filter(|piece| piece.2 > 0).collect();
    if pieces.is_empty() {
        pieces.extend(
            process.sum(|ledger| ledger.total_bytes).filter(|bytes| *bytes > 0).map(|bytes| ("Total", WHOLE, bytes)),
        );
    }
    let piece = |(label, colour, bytes)| {
        view! { <i title=format!("{label}: {}", size(bytes)) style=format!("flex-grow:{bytes};background:{}", css(colour)) /> }
    };
    view! { <span class="bar">{pieces.into_iter().map(piece).collect_view()}</span> }
}

pub fn activity(process: &Process, now: Time) -> String {
    if let Some(held) = process.held_call() {
        return vramscope_render::rescue::held_briefly(held);
    }
    match (process.cell_running, process.idle_seconds(now)) {
        _ if process.parked.is_some() => "Parked".into(),
        (Some(true), _) => "Running a cell".into(),
        (_, Some(seconds)) => format!("Idle {}", duration(seconds)),
        _ if process.attached && process.probe_trouble.is_some() => "Not answering".into(),
        _ => "Active".into(),
    }
}

pub fn warning(text: &str) -> impl IntoView + use<> {
    view! { <p class="notice warning">{prose(text)}</p> }
}

pub fn loading() -> AnyView {
    view! { <div class="loading" role="status" aria-label="Loading"><i /><i /></div> }.into_any()
}

/// Raises a list's `limit` by `step`, while some of its rows are `hidden`.
pub fn show_more(limit: RwSignal<usize>, step: usize, hidden: Signal<usize>) -> impl IntoView {
    view! {
        <Show when=move || hidden.get() != 0>
            <button class="link" on:click=move |_| *limit.write() += step>{move || format!("Show more ({})", hidden.get())}</button>
        </Show>
    }
}
