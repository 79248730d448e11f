//! What history has: the processes that have gone, the log of actions, and what others did to a process.

use std::time::Duration;

use gloo_timers::future::sleep;
use leptos::{prelude::*, task::spawn_local_scoped_with_cancellation as spawn};
use vramscope_analysis::actions::ActionInfo;
use vramscope_protocol::{
    event::EventKind,
    past::{Log, Logged, PastProcess, PastProcesses},
    process_id::ProcessId,
    text::{duration, size},
};
use vramscope_render::event::{EventText, LoggedText};

use super::common::{prose, show_more};
use crate::{
    api,
    charts::axis::moment,
    route::Route,
    store::{Connection, change, store},
};

/// A little longer than the server takes to write history.
const WRITTEN: Duration = Duration::from_millis(2500);
/// Rows at first, and added by each "Show more".
const PAGE: usize = 6;

#[component]
pub fn Past() -> impl IntoView {
    let store = store();
    let gone = RwSignal::new(Vec::new());
    let log = RwSignal::new(Vec::new());
    let news = Memo::new(move |_| {
        let host_state = store.host_state.read();
        let last = host_state.events.iter().rev().find(|event| matches!(event.what, EventKind::Action { .. }));
        (store.connection.get() == Connection::Live)
            .then(|| (host_state.exited.back().map(|process| process.id), last.map(|event| event.time)))
    });
    let fetch = async move || {
        let processes = api::get::<PastProcesses>(store, "history/processes").await.unwrap_or_default().processes;
        change(gone, processes.into_iter().filter(|past| past.peak_bytes > 0).collect());
        change(log, api::get::<Log>(store, "actions").await.unwrap_or_default().actions);
    };
    Effect::new(move |before: Option<bool>| {
        let is_live = news.get().is_some();
        if is_live {
            spawn(async move {
                if before != Some(true) {
                    fetch().await;
                }
                sleep(WRITTEN).await;
                fetch().await;
            });
        }
        is_live
    });
    let process = move |past: PastProcess| {
        let PastProcess { process, first_seen, last_seen, peak_bytes } = past;
        let span = (1.1 * (last_seen - first_seen)).max(30.0);
        let view = Route {
            span: Some(span),
            end: Some(last_seen + span / 22.0),
            ..store.route.read_untracked().to(Some(process.id))
        };
        let about = format!(
            "{} · PID {} · ran {} · peak {}",
            process.user,
            process.pid,
            duration(last_seen - first_seen),
            size(peak_bytes)
        );
        view! { <li><time>{moment(last_seen)}</time><span><a href=view.href()>{process.name}</a><small>{about}</small></span></li> }.into_any()
    };
    let action = |one: Logged| {
        let about = format!("{} · {}", one.outcome(), one.by);
        let what = format!("{}: {}", one.action.label(), one.name);
        view! { <li><time>{moment(one.time)}</time><span><b>{what}</b><small>{about}</small></span></li> }.into_any()
    };
    view! {
        <div class="columns">
            <Latest title="Gone" items=gone row=process />
            <Latest title="Actions" items=log row=action />
        </div>
    }
}

#[component]
fn Latest<T: Clone + Send + Sync + 'static>(
    title: &'static str,
    items: RwSignal<Vec<T>>,
    row: impl Fn(T) -> AnyView + Copy + Send + Sync + 'static,
) -> impl IntoView {
    let limit = RwSignal::new(PAGE);
    view! {
        <Show when=move || !items.read().is_empty()>
            <section class="card past">
                <header><h2>{title}</h2></header>
                <ul>{move || items.read().iter().take(limit.get()).cloned().map(row).collect_view()}</ul>
                {show_more(limit, 5 * PAGE, Signal::derive(move || items.read().len().saturating_sub(limit.get())))}
            </section>
        </Show>
    }
}

/// The last thing that someone else did to the process, until its next cell has told of it.
#[component]
pub fn Announcement(id: ProcessId) -> impl IntoView {
    let store = store();
    let last = Memo::new(move |_| {
        let host_state = store.host_state.read();
        let own = host_state.events.iter().rev().filter(|event| event.process == id);
        let event =
            own.into_iter().find(|event| matches!(event.what, EventKind::Cell { .. } | EventKind::Action { .. }))?;
        Some(format!("{}: {}", moment(event.time), event.what.announcement()?))
    });
    move || last.get().map(|text| view! { <p class="notice announcement">{prose(&text)}</p> })
}
