//! The page's frame, and one file for each view in it.

mod actions;
mod attach;
mod cells;
mod common;
mod devices;
mod files;
mod findings;
mod holders;
mod host;
mod job;
mod lines;
mod owners;
mod panel;
mod past;
mod peak;
mod process;
mod replay_bar;
mod rescue;
mod save;
mod snapshot;
mod snapshot_device;
mod subject;
mod table;

use common::{Empty, loading};
use leptos::{html, prelude::*};
pub use panel::Panel;

use crate::{
    files::Files,
    jobs::Jobs,
    store::{Connection, remember, remembered, store},
};

const THEME_KEY: &str = "vramscope-theme";

#[component]
pub fn Shell() -> impl IntoView {
    let store = store();
    let files = Files::new(store);
    provide_context(files);
    provide_context(Jobs::new(store, files));
    let is_dark_system =
        window().match_media("(prefers-color-scheme: dark)").ok().flatten().is_some_and(|query| query.matches());
    let theme = RwSignal::new(remembered(THEME_KEY));
    let switch_theme = move |_| {
        let next = if theme.get().map_or(is_dark_system, |theme| theme == "dark") { "light" } else { "dark" };
        remember(THEME_KEY, next);
        theme.set(Some(next.into()));
    };
    let status = move || match store.connection.get() {
        Connection::Live if store.host_state.read().hello.read_only => ("live", "Live, read-only"),
        Connection::Live => ("live", "Live"),
        Connection::Replay if !store.host_state.read().hello.snapshots.is_empty() => ("recorded", "Snapshot"),
        Connection::Replay if store.host_state.read().hello.job.is_some() => ("recorded", "Ranks"),
        Connection::Replay => ("recorded", "Recording"),
        Connection::Loading => ("", "Connecting"),
        Connection::Disconnected => ("lost", "Reconnecting"),
        Connection::Locked => ("lost", "Locked"),
    };
    // The process, or none for the host. It is a memo so that a lost connection leaves the view as it was.
    let page = Memo::new(move |_| match (store.connection.get(), store.host_state.read().time > 0.0) {
        (connection @ (Connection::Locked | Connection::Loading), _) | (connection, false) => Err(connection),
        _ => Ok(store.route.read().process),
    });
    let snapshot = Memo::new(move |_| store.route.read().snapshot.clone());
    // A link changes only the address's fragment, so the browser would leave the new view where the old one was.
    let shown = Memo::new(move |_| store.route.read().content());
    Effect::watch(move || shown.with(|_| ()), |_, _, _| window().scroll_to_with_x_and_y(0.0, 0.0), false);
    let dropped_job = Memo::new(move |_| store.route.read().job.clone());
    let job = Memo::new(move |_| store.host_state.read().hello.job.clone());
    let shows_file = move || snapshot.read().is_some() || dropped_job.read().is_some() || job.read().is_some();
    let content = move || {
        match page.get() {
        Ok(_) if snapshot.read().is_some() => snapshot.get().map(|link| view! { <snapshot::SnapshotView link /> }).into_any(),
        Ok(_) if dropped_job.read().is_some() => dropped_job.get().map(|link| view! { <job::JobView link /> }).into_any(),
        Ok(_) if job.read().is_some() => view! {
            {job.read().as_deref().map(job::ranks)}
            <p class="aside">"To see a file that has no link, run "<code>"vramscope open FILE"</code>"."</p>
        }.into_any(),
        Ok(Some(id)) => view! { <process::ProcessView id /> }.into_any(),
        Ok(None) => view! { <host::HostView /> }.into_any(),
        Err(Connection::Locked) => view! { <SignIn /> }.into_any(),
        Err(Connection::Disconnected) => view! { <Empty title="The server does not answer" text="Start the server with `vramscope serve`. This page will connect by itself." /> }.into_any(),
        Err(_) => loading(),
    }
    };
    let host = Memo::new(move |_| store.host_state.read().hello.host.clone());
    view! {
        <div class="vramscope" style:color-scheme=move || theme.get().unwrap_or("light dark".into())>
            <header class="top">
                <a class="brand" href=move || store.href(None)><i />"vramscope"</a>
                <span class="host">{host}</span>
                <span class=move || format!("status {}", status().0) role="status">{move || status().1}</span>
                <button class="theme" aria-label="Switch between light and dark" title="Light or dark" on:click=switch_theme />
            </header>
            <main class:stale=move || store.connection.get() == Connection::Disconnected>
                <files::DropZone />
                <Show when=move || store.connection.get() == Connection::Replay && !shows_file()><replay_bar::ReplayBar /></Show>
                <Show when=move || store.connection.get() == Connection::Disconnected && page.get().is_ok()>
                    <p class="notice warning">"The connection is lost, so these figures are old. The page reconnects by itself."</p>
                </Show>
                {content}
            </main>
        </div>
    }
}

#[component]
fn SignIn() -> impl IntoView {
    let (store, input) = (store(), NodeRef::<html::Input>::new());
    let submit = move |event: leptos::ev::SubmitEvent| {
        event.prevent_default();
        if let Some(input) = input.get() {
            store.sign_in(&input.value());
        }
    };
    view! {
        <Empty title="This page needs a token" text="Paste the link that `vramscope serve` printed, or its token.">
            <form on:submit=submit>
                <input node_ref=input type="password" aria-label="Token" placeholder="Link or token" autocomplete="off" />
                <button class="primary">"Open"</button>
            </form>
            <p>{move || (!store.token.read().is_empty()).then_some("The last token was refused. The server may have restarted.")}</p>
        </Empty>
    }
}
