//! What history has: the processes that have gone, the log of actions, and what others did to a process.

use gloo_timers::future::sleep;
use leptos::{prelude::*, task::spawn_local_scoped_with_cancellation as spawn};
use vramscope_protocol::{
    event::EventKind,
    past::{Log, PastProcess, PastProcesses},
    process_id::ProcessId,
    text::{duration, size},
};
use vramscope_render::event::EventText;

use super::{
    actions::{LogCard, WRITE_DELAYS},
    common::{prose, show_more},
};
use crate::{
    api,
    local_time::moment,
    route::Route,
    store::{Connection, change, store},
};

/// Rows at first, and added by each "Show more".
const PAGE: usize = 6;

#[component]
pub fn Past() -> impl IntoView {
    let store = store();
    let gone = RwSignal::new(Vec::<PastProcess>::new());
    let log = RwSignal::new(Vec::new());
    let news = Memo::new(move |_| {
        let host_state = store.host_state.read();
        let last = host_state.events.iter().rev().find(|event| matches!(event.what, EventKind::Action { .. }));
        let waiting: Vec<_> = host_state.processes.values().flat_map(|process| &process.waiting).cloned().collect();
        (store.connection.get() == Connection::Live)
            .then(|| (host_state.exited.back().map(|process| process.id), last.map(|event| event.time), waiting))
    });
    let fetch = async move || {
        let processes = api::get::<PastProcesses>(store, "history/processes").await.unwrap_or_default().processes;
        let actions = api::get::<Log>(store, "actions").await.unwrap_or_default().actions;
        // A data loader's workers come and go by the hundred.
        let matters = |past: &PastProcess| {
            past.peak_bytes > 0
                || past.process.parent.is_none()
                || actions.iter().any(|one| one.process == past.process.id)
        };
        change(gone, processes.into_iter().filter(matters).collect());
        change(log, actions);
    };
    Effect::new(move |before: Option<bool>| {
        let is_live = news.get().is_some();
        if is_live {
            spawn(async move {
                if before != Some(true) {
                    fetch().await;
                }
                for delay in WRITE_DELAYS {
                    sleep(delay).await;
                    fetch().await;
                }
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
        let peak = if peak_bytes > 0 { format!("peak {}", size(peak_bytes)) } else { "no GPU memory was seen".into() };
        let about =
            format!("{} · PID {} · ran {} · {peak}", process.user, process.pid, duration(last_seen - first_seen));
        view! { <li><time>{moment(last_seen)}</time><span><a href=view.href()>{process.name}</a><small>{about}</small></span></li> }
    };
    let limit = RwSignal::new(PAGE);
    view! {
        <div class="columns">
            <Show when=move || !gone.read().is_empty()>
                <section class="card past">
                    <header><h2>"Gone"</h2></header>
                    <ul>{move || gone.read().iter().take(limit.get()).cloned().map(process).collect_view()}</ul>
                    {show_more(limit, 5 * PAGE, Signal::derive(move || gone.read().len().saturating_sub(limit.get())))}
                </section>
            </Show>
            <LogCard log />
        </div>
    }
}

/// The last thing that someone else did to the process, or its last rescue, until its next cell has told of it.
#[component]
pub fn Announcement(id: ProcessId) -> impl IntoView {
    let store = store();
    let last = Memo::new(move |_| {
        let host_state = store.host_state.read();
        let own = host_state.events.iter().rev().filter(|event| event.process == id);
        let event = own.into_iter().find(|event| {
            matches!(event.what, EventKind::Cell { .. } | EventKind::Action { .. } | EventKind::Rescue { .. })
        })?;
        let text = match &event.what {
            EventKind::Rescue { rescue } => vramscope_render::rescue::summary(std::slice::from_ref(rescue)),
            other => other.announcement()?,
        };
        Some(format!("{}: {text}", moment(event.time)))
    });
    move || last.get().map(|text| view! { <p class="notice announcement">{prose(&text)}</p> })
}
