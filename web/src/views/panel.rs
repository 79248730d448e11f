//! The sidebar's frame: the active notebook or console, then the others.

use leptos::prelude::*;
use vramscope_analysis::actions::ActionInfo;
use vramscope_protocol::text::size;

use super::{
    actions::{Progress, Tray},
    common::{Empty, prose},
    process::ProcessView,
};
use crate::{
    lab::Sidebar,
    store::{Connection, store},
};

/// An action that ended within this time before its process did may not have been seen to.
const LAST_SECONDS: f64 = 5.0;

#[component]
pub fn Panel(sidebar: Sidebar) -> impl IntoView {
    let (store, lab_state) = (store(), sidebar.lab_state);
    let page = Memo::new(move |_| match (store.connection.get(), &lab_state.read().active, sidebar.process.get()) {
        (_, _, Some(id)) => Ok(id),
        (Connection::Loading, ..) => Err(("Connecting", "")),
        (Connection::Disconnected | Connection::Locked, ..) => {
            Err(("vramscope does not answer", "The sidebar reconnects by itself. If not, see Jupyter's log."))
        }
        (_, None, _) => Err(("No notebook is open", "Open a notebook or console to see its GPU memory here.")),
        (_, Some(notebook), _) if notebook.kernel.is_none() => {
            Err(("No kernel is running", "Start a kernel to see its memory."))
        }
        _ => Err((
            "This kernel holds no GPU memory",
            "The kernel is starting, or has no probe. Its total appears once it uses a GPU.",
        )),
    });
    // Nothing is drawn while it is closed, so that no search pauses a kernel for nobody.
    let is_visible = Memo::new(move |_| lab_state.read().is_visible);
    let content = move || match page.get() {
        Ok(id) => view! { <ProcessView id /> }.into_any(),
        Err((title, text)) => view! { <Empty title text /> }.into_any(),
    };
    let name = move || lab_state.read().active.as_ref().map_or("GPU memory".into(), |notebook| notebook.name.clone());
    let is_stale = move || store.connection.get() == Connection::Disconnected && page.get().is_ok();
    view! {
        <div class="vramscope sidebar" style:color-scheme=move || if lab_state.read().is_dark { "dark" } else { "light" }>
            <header class="top">
                <h1 title=name>{name}</h1>
                <a href=store.base.get_value() target="_blank" rel="noopener" title="Every GPU and process, in a new tab">"Dashboard ↗"</a>
            </header>
            <Show when=move || is_visible.get()>
                <main class:stale=is_stale>
                    <Show when=is_stale><p class="notice warning">"The connection is lost, so these figures are old."</p></Show>
                    <UnusedCommand sidebar />
                    <EndedKernel sidebar />
                    {content}
                    <Others sidebar />
                </main>
            </Show>
        </div>
    }
}

/// Says why a command of the palette did nothing in a kernel that is not listed.
#[component]
fn UnusedCommand(sidebar: Sidebar) -> impl IntoView {
    let store = store();
    let active = Memo::new(move |_| sidebar.lab_state.read().active.clone());
    let forget = move || _ = sidebar.pressed.write().take_if(|(process, _)| process.is_none());
    Effect::watch(move || (active.get(), sidebar.process.get()), move |_, _, _| forget(), false);
    move || {
        let (_, action) = sidebar.pressed.get().filter(|(process, _)| process.is_none())?;
        let why = match store.connection.get() {
            Connection::Live => {
                "The kernel has no probe and no GPU memory. To load a probe, run `%load_ext vramscope`."
            }
            _ => "vramscope does not answer.",
        };
        Some(
            view! { <p class="notice warning" role="alert">{prose(&format!("{} was not run. {why}", action.label()))}</p> },
        )
    }
}

/// Jupyter starts a killed kernel again as a new process, so the report of that Kill belongs to the one before.
#[component]
fn EndedKernel(sidebar: Sidebar) -> impl IntoView {
    let store = store();
    let ended = Memo::new(move |_| {
        let (host_state, kernel) = (store.host_state.read(), sidebar.lab_state.read().active.as_ref()?.kernel.clone()?);
        let process = host_state.exited.iter().rev().find(|process| process.kernel_id.as_ref() == Some(&kernel))?;
        Some((process.clone(), host_state.exit_time(process.id)?))
    });
    move || {
        let (process, time) = ended.get()?;
        let progress = Progress::new(store, process.id, Memo::new(move |_| process.clone()));
        Some(view! { <Tray progress since=time - LAST_SECONDS /> })
    }
}

#[component]
fn Others(sidebar: Sidebar) -> impl IntoView {
    let store = store();
    let listed = Memo::new(move |_| {
        let (host_state, lab_state) = (store.host_state.read(), sidebar.lab_state.read());
        let active = lab_state.active.as_ref().and_then(|notebook| notebook.kernel.as_ref());
        let others = lab_state.notebooks.iter().filter(|notebook| notebook.kernel.as_ref() != active);
        let mut listed: Vec<_> = others
            .map(|notebook| (notebook.process(&host_state).map_or(0, |its| its.known_bytes()), notebook.clone()))
            .collect();
        listed.sort_by(|a, b| (b.0, &a.1.name).cmp(&(a.0, &b.1.name)));
        listed
    });
    let line = move |(kernel, name): (String, String)| {
        let id = kernel.clone();
        let bytes =
            move || listed.read().iter().find(|(_, one)| one.kernel.as_ref() == Some(&id)).map(|found| size(found.0));
        view! { <li><button on:click=move |_| sidebar.show_notebook(&kernel)><span title=name.clone()>{name.clone()}</span><b>{bytes}</b></button></li> }
    };
    let keys = move || listed.get().into_iter().filter_map(|(_, notebook)| Some((notebook.kernel?, notebook.name)));
    view! {
        <Show when=move || !listed.read().is_empty()>
            <section class="card others">
                <header><h2>"Other kernels"</h2></header>
                <ul class="rows"><For each=keys key=Clone::clone children=line /></ul>
            </section>
        </Show>
    }
}
