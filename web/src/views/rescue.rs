//! A process's rescue settings, and the form that changes them.

use std::collections::BTreeMap;

use gloo_net::http::Method;
use leptos::{ev::SubmitEvent, prelude::*, task::spawn_local};
use vramscope_protocol::{
    problem::Result,
    rescue::{RescueLevel, RescueStatus},
    text::count,
};
use vramscope_render::{
    rescue::setting_rows,
    typed::{RESCUE_FLAGS, rescue_change},
};

use super::{
    actions::Actions,
    common::{prose, warning},
};
use crate::{
    api,
    store::{Connection, store},
};

/// In the order of `RESCUE_FLAGS`.
const LABELS: [&str; 5] = ["Up to", "Idle time", "Wait", "Spill", "Park after"];

fn label_of(flag: &str) -> String {
    RESCUE_FLAGS.into_iter().zip(LABELS).filter(|(own, _)| *own == flag).map(|(_, label)| label).collect()
}

#[component]
pub fn RescueCard(actions: Actions) -> impl IntoView {
    let (store, subject) = (store(), actions.subject);
    let status = Memo::new(move |_| subject.process.read().rescue.clone().filter(|_| !subject.is_gone.get()));
    let rows = Memo::new(move |_| setting_rows(&status.get().unwrap_or_default().settings));
    // Only what the user has edited is sent, since the values that are shown are rounded.
    let edits = RwSignal::new(BTreeMap::<&str, String>::new());
    let answer = RwSignal::new(None::<Result<()>>);
    let is_disabled = move || actions.is_blocked() || store.connection.get() != Connection::Live;
    let save = move |event: SubmitEvent| {
        event.prevent_default();
        let or_off = |typed: &String| if typed.trim().is_empty() { "off".into() } else { typed.clone() };
        let change = rescue_change(|flag| edits.read().get(flag).map(or_off), label_of);
        let path = format!("processes/{}/rescue", subject.process.read().id);
        spawn_local(async move {
            let send = async {
                let body = serde_json::to_string(&change?).ok();
                api::call::<RescueStatus>(store, Method::POST, &path, body)
                    .await
                    .map(|_| _ = edits.try_set(BTreeMap::new()))
            };
            answer.try_set(Some(send.await));
        });
    };
    let field = move |(at, flag): (usize, &'static str)| {
        let value = move || edits.read().get(flag).cloned().unwrap_or_else(|| rows.read()[at][1].clone());
        let edit = move |event| {
            answer.set(None);
            edits.write().insert(flag, event_target_value(&event));
        };
        let level = move |level: RescueLevel| view! { <option prop:selected=move || value() == level.word()>{level.word()}</option> };
        let control = match flag {
            "rescue" => {
                view! { <select disabled=is_disabled on:input=edit>{RescueLevel::ALL.map(level)}</select> }.into_any()
            }
            _ => view! { <input type="text" spellcheck="false" disabled=is_disabled prop:value=value on:input=edit /> }
                .into_any(),
        };
        view! { <label><span>{LABELS[at]}</span>{control}<small>{move || rows.read()[at][2].clone()}</small></label> }
    };
    let brief = move || {
        let (status, rows) = (status.get()?, rows.get());
        let more = (2..rows.len())
            .filter(|at| rows[*at][1] != "off")
            .map(|at| format!("{} {}", LABELS[at].to_lowercase(), rows[at][1]));
        let rescues = (status.count > 0).then(|| format!("{} so far", count(status.count as usize, "rescue")));
        Some([rows[0][2].clone()].into_iter().chain(more).chain(rescues).collect::<Vec<_>>().join(" · "))
    };
    view! {
        <Show when=move || status.read().is_some()>
            <details class="card rescue">
                <summary><h2>"Rescue"</h2><small>{brief}</small></summary>
                <p class="aside">"When the GPU refuses this process memory, vramscope makes room and repeats the request. A restart of the process resets these settings."</p>
                {move || status.get()?.limitation.map(|text| view! { <p class="aside">{prose(&text)}</p> })}
                <form on:submit=save>
                    {RESCUE_FLAGS.into_iter().enumerate().map(field).collect_view()}
                    <p>
                        <button class="small" disabled=move || is_disabled() || edits.read().is_empty()>"Save"</button>
                        <span class="gain" role="status">{move || answer.get()?.ok().map(|()| "Saved")}</span>
                    </p>
                </form>
                {move || answer.get()?.err().map(|problem| warning(&problem.detail))}
            </details>
        </Show>
    }
}
