//! The offer to give a process a probe.

use gloo_net::http::Method;
use leptos::{prelude::*, task::spawn_local};
use vramscope_protocol::process::Process;
use vramscope_render::process::ProcessText;

use super::{
    actions::Actions,
    common::{prose, warning},
};
use crate::{
    api,
    store::{Connection, store},
};

#[component]
pub fn AttachOffer(actions: Actions) -> impl IntoView {
    let (store, process) = (store(), actions.subject.process);
    let (is_attaching, refusal) = (RwSignal::new(false), RwSignal::new(None::<String>));
    let can_ask = move || store.connection.get() == Connection::Live && !actions.is_blocked();
    let attach = move |_| {
        is_attaching.set(true);
        let path = format!("processes/{}/attach", process.read_untracked().id);
        spawn_local(async move {
            let outcome = api::call::<Process>(store, Method::POST, &path, None).await;
            is_attaching.try_set(outcome.is_ok());
            refusal.try_set(outcome.err().map(|problem| problem.detail));
        });
    };
    let text = move || {
        let how = match can_ask() {
            true => "Attach now, or start the program with `vramscope run -- COMMAND`.".into(),
            false => process.read().how_to_attach(),
        };
        prose(&format!("The process has no probe, so only its total is known. {how}"))
    };
    view! {
        <div class="notice offer">
            <p>{text}</p>
            <Show when=can_ask>
                <button class="primary" disabled=is_attaching on:click=attach>{move || if is_attaching.get() { "Attaching…" } else { "Attach" }}</button>
            </Show>
        </div>
        {move || refusal.get().map(|text| warning(&text))}
    }
}
