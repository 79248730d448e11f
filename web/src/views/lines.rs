//! Memory by the line that allocated it, and the switch that records those lines.

use gloo_net::http::Method;
use leptos::{prelude::*, task::spawn_local};
use vramscope_analysis::ledger::lines::by_line;
use vramscope_protocol::{
    lines::{Line, STACKS_COST, Stacks},
    problem::Result,
    text::{count, size},
};

use super::{
    actions::Actions,
    common::{show_more, warning},
};
use crate::{
    api,
    store::{Connection, store},
};

/// Lines that are listed at first, and added by each "Show more".
const PAGE: usize = 8;

#[component]
pub fn LineList(#[prop(into)] lines: Signal<Vec<Line>>) -> impl IntoView {
    let limit = RwSignal::new(PAGE);
    let rows = move || {
        let lines = lines.read();
        let total = lines.iter().map(|line| line.size_bytes).sum::<u64>().max(1) as f64;
        let row = |line: &Line| {
            let name = match line.line.clone() {
                Some(name) => view! { <code>{name}</code> }.into_any(),
                None => view! { <span class="aside">{line.label().to_owned()}</span> }.into_any(),
            };
            view! {
                <li>
                    <b>{size(line.size_bytes)}</b>
                    <span class="what">
                        <span>{name}<span class="tag">{count(line.block_count, "block")}</span></span>
                        <i style:width=format!("{:.1}%", 100.0 * line.size_bytes as f64 / total) />
                    </span>
                </li>
            }
        };
        lines.iter().take(limit.get()).map(row).collect_view()
    };
    let hidden = move || lines.read().len().saturating_sub(limit.get());
    view! {
        <ul class="by-line">{rows}</ul>
        {show_more(limit, 4 * PAGE, Signal::derive(hidden))}
    }
}

#[component]
pub fn Lines(actions: Actions) -> impl IntoView {
    let (store, subject, trouble) = (store(), actions.subject, RwSignal::new(None));
    let stacks =
        Memo::new(move |_| subject.process.read().stacks.filter(|_| store.connection.get() == Connection::Live));
    let lines = Memo::new(move |_| match by_line(subject.segments.read().values().flat_map(|on_gpu| on_gpu.iter())) {
        none if none.is_empty() => subject.holders.read().as_ref().map_or(none, |found| found.lines.clone()),
        lines => lines,
    });
    let switch = move |_| {
        let path = format!("processes/{}/stacks", subject.process.read().id);
        let body = serde_json::json!({ "enabled": stacks.get() == Some(Stacks::Off) }).to_string();
        spawn_local(async move {
            let answer: Result<serde::de::IgnoredAny> = api::call(store, Method::POST, &path, Some(body)).await;
            trouble.try_set(answer.err());
        });
    };
    let remark = move || match stacks.get()? {
        Stacks::Program => Some("The program records its own history. The lines are read at each search for holders."),
        _ => Some(STACKS_COST),
    };
    view! {
        <Show when=move || subject.is_on_gpu() && (stacks.get().is_some() || !lines.read().is_empty())>
            <section class="card lines">
                <header>
                    <h2>"Lines"</h2>
                    <Show when=move || matches!(stacks.get(), Some(Stacks::Off | Stacks::On))>
                        <button disabled=move || actions.is_blocked() on:click=switch>
                            {move || if stacks.get() == Some(Stacks::On) { "Stop recording" } else { "Record stacks" }}
                        </button>
                    </Show>
                </header>
                {move || trouble.get().map(|problem| warning(&problem.detail))}
                <LineList lines />
                <p class="aside">{remark}</p>
            </section>
        </Show>
    }
}
