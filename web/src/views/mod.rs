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
mod lines;
mod owners;
mod panel;
mod past;
mod peak;
mod process;
mod save;
mod snapshot;
mod snapshot_device;
mod subject;
mod table;

use common::{Empty, loading};
use leptos::{html, prelude::*, task::spawn_local_scoped_with_cancellation as spawn};
pub use panel::Panel;
use vramscope_protocol::{record::RecordingFile, text::duration};

use crate::{
    api,
    files::Files,
    route::{Route, Source},
    store::{Connection, remember, remembered, store},
};

const THEME_KEY: &str = "vramscope-theme";

#[component]
pub fn Shell() -> impl IntoView {
    let store = store();
    provide_context(Files::new(store));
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
    let job = Memo::new(move |_| {
        store.host_state.read().hello.job.as_deref().map(|job| vramscope_render::ranks::markup(job).0)
    });
    let content = move || {
        match page.get() {
        Ok(_) if snapshot.read().is_some() => snapshot.get().map(|link| view! { <snapshot::SnapshotView link /> }).into_any(),
        Ok(_) if job.read().is_some() => view! {
            <section class="card ranks" inner_html=job.get() />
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
                <Show when=move || store.connection.get() == Connection::Replay && snapshot.get().is_none() && job.read().is_none()><ReplayBar /></Show>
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

#[component]
fn ReplayBar() -> impl IntoView {
    let store = store();
    let player = store.player;
    let toggle =
        move |_| if player.is_playing.get() { player.pause_at(store, store.now.get()) } else { player.play(store) };
    let elapsed = move || store.now.get() - player.range.get().0;
    let length = move || player.range.with(|(start, end)| end - start);
    let seek =
        move |event| player.pause_at(store, player.range.get().0 + event_target_value(&event).parse().unwrap_or(0.0));
    let live = Route { source: Some(Source::Live), ..Route::default() }.href();
    let why = move || {
        let lead =
            if player.notice.read().is_some() { "This machine has no GPU, so this is a recording. " } else { "" };
        (store.route.read().source == Some(Source::Demo))
            .then(|| view! { <small>{lead}<a href=live.clone()>"Show this machine"</a></small> })
    };
    let file = RwSignal::new(RecordingFile::default());
    if store.route.read_untracked().source != Some(Source::Demo) {
        spawn(async move { file.set(api::get(store, "recording").await.unwrap_or_default()) });
    }
    let cut_short = move || {
        let text = "The file ends in the middle of a record, as when its recorder was killed. Everything before that is \
             shown.";
        file.get().is_cut_short.then(|| view! { <span class="tag alarm">"Incomplete"</span><small>{text}</small> })
    };
    view! {
        <section class="replay" aria-label="Recording">
            <p><b>{move || store.host_state.read().hello.recording.clone()}</b>{why}{cut_short}</p>
            <button on:click=toggle>{move || if player.is_playing.get() { "Pause" } else { "Play" }}</button>
            <input type="range" aria-label="Moment" step="any" max=length prop:value=elapsed on:input=seek />
            <span>{move || format!("{} of {}", duration(elapsed()), duration(length()))}</span>
        </section>
    }
}
