//! The button that records a step, and that step: its picture, the what-ifs that redraw it, and its anatomy.

use std::sync::Arc;

use gloo_net::http::Method;
use leptos::{ev::SubmitEvent, prelude::*, task::spawn_local_scoped_with_cancellation as spawn};
use vramscope_protocol::{
    peak::{BatchSource, Change, Peak, PeakRequest, WhatIf},
    problem::Problem,
};
use vramscope_render::{
    compiled_peak,
    headline::as_of,
    peak::{difference, fits, headline, input, modules_title, room, tensor_markup},
    peak_chart::{chart, highest, icicle, legend, predicted},
};
use web_sys::AbortController;

use super::{
    actions::Actions,
    common::{once, prose, warning},
    lines::LineList,
};
use crate::{
    api,
    store::{Connection, store},
};

const OFFER: &str = "Record the next PyTorch step, to see what uses memory at the peak and how to lower the peak. \
                     The program's results stay the same.";
const WAITING: &str = "Waiting for a whole step. In a notebook, run a cell that runs two steps.";

/// Nothing is no batch size, and no fault.
fn batch_size(typed: &str) -> Result<Option<u64>, Problem> {
    let wrong = || Problem::invalid(format!("The batch size cannot be {typed:?}. Give a whole number, such as 32."));
    match typed.trim() {
        "" => Ok(None),
        digits => digits.parse().ok().filter(|size| *size > 0).map(Some).ok_or_else(wrong),
    }
}

#[component]
pub fn PeakCard(actions: Actions, is_probed: Memo<bool>) -> impl IntoView {
    let (store, subject) = (store(), actions.subject);
    let path = StoredValue::new(format!("processes/{}/peak", subject.process.read_untracked().id));
    let (peak, trouble) = (RwSignal::new(None::<Arc<Peak>>), RwSignal::new(None::<Problem>));
    let (is_waiting, batch) = (RwSignal::new(false), RwSignal::new(String::new()));
    // A size that was given for an earlier step may be wrong by now, and is used only if the user submits it again.
    let is_batch_meant = StoredValue::new(false);
    let id = subject.process.read_untracked().id;
    let recorded = Memo::new(move |_| store.host_state.read().peaks.get(&id).map(|peak| peak.time));
    Effect::new(move || {
        if recorded.get().is_some() || store.connection.get() == Connection::Replay {
            peak.set(store.host_state.read_untracked().peaks.get(&id).cloned().map(Arc::from));
        }
    });
    // The program or a command may have recorded one.
    let news = Memo::new(move |_| subject.process.with(|process| (process.peak_time, process.parked.is_some())));
    Effect::new(move || {
        let may_have_step = subject.is_gone.get() || news.get() != (None, false);
        if may_have_step && store.connection.get() == Connection::Live {
            spawn(async move {
                let last = api::get::<Peak>(store, &path.get_value()).await.ok();
                last.filter(|last| peak.read_untracked().as_deref() != Some(last))
                    .inspect(|last| peak.set(Some(Arc::new(last.clone()))));
            });
        }
    });
    // The box shows the size that was given for the step below it.
    Effect::new(move || {
        let is_given =
            |peak: &Arc<Peak>| peak.input.as_ref().is_some_and(|it| it.batch_source == Some(BatchSource::Given));
        let given = peak.get().filter(is_given).and_then(|peak| peak.batch);
        batch.set(given.map(|size| size.to_string()).unwrap_or_default());
        is_batch_meant.set_value(false);
    });
    // Closing the connection is what stops the probe.
    Effect::new(move || {
        let Some(abort) = is_waiting.get().then(AbortController::new).and_then(Result::ok) else { return };
        let request = PeakRequest {
            batch: batch_size(&batch.read_untracked()).unwrap_or(None).filter(|_| is_batch_meant.get_value()),
            device: subject.scope.device(),
            wait_seconds: None,
        };
        let (signal, abort) = (abort.signal(), StoredValue::new_local(abort));
        on_cleanup(move || _ = abort.try_with_value(AbortController::abort));
        trouble.set(None);
        spawn(async move {
            let found = api::call_until::<Peak>(
                store,
                Method::POST,
                &path.get_value(),
                serde_json::to_string(&request).ok(),
                Some(&signal),
            )
            .await;
            let is_unused = found.as_ref().is_ok_and(|found| found.batch.is_none() && found.compiled.is_empty());
            let unused = request
                .batch
                .filter(|_| is_unused)
                .map(|size| Problem::invalid(format!("A batch of {size} could not be followed through this step.")));
            trouble.set(found.map(|found| peak.set(Some(Arc::new(found)))).err().or(unused));
            is_waiting.set(false);
        });
    });
    let toggle = move || match batch_size(&batch.read_untracked()) {
        Err(problem) if !is_waiting.get_untracked() => trouble.set(Some(problem)),
        _ => is_waiting.update(|it| *it = !*it),
    };
    let submit = move |event: SubmitEvent| {
        event.prevent_default();
        if !is_waiting.get_untracked() {
            is_batch_meant.set_value(true);
            toggle();
        }
    };
    let lacks_batch = move || peak.read().as_ref().is_some_and(|peak| peak.batch.is_none());
    let has_step = move || peak.read().as_ref().is_some_and(|peak| peak.compiled.is_empty());
    let remark = move || if is_waiting.get() { Some(WAITING) } else { peak.read().is_none().then_some(OFFER) };
    let may_have_steps = move || {
        !subject.is_on_gpu()
            || subject
                .ledgers
                .read()
                .iter()
                .flat_map(|it| &it.libraries)
                .any(|it| ["pytorch", "jax"].contains(&&*it.library))
    };
    let is_offered = move || {
        is_probed.get()
            && may_have_steps()
            && subject.process.read().permitted
            && store.connection.get() == Connection::Live
    };
    view! {
        <Show when=move || is_offered() || peak.read().is_some()>
            <section class="card peak-card">
                <header>
                    <h2>"Peak"</h2>
                    <small>{move || as_of(peak.read().as_ref()?.time, store.now.get())}</small>
                    <Show when=is_offered>
                        <button class="small" disabled=move || actions.is_blocked() && !is_waiting.get() on:click=once(toggle)>
                            {move || if is_waiting.get() { "Stop waiting" } else { "Record a step" }}
                        </button>
                    </Show>
                </header>
                {move || remark().map(|text| view! { <p class="aside" role="status">{text}</p> })}
                <Show when=move || is_offered() && has_step()>
                    <details class="batch" open=lacks_batch>
                        <summary>{move || if lacks_batch() { "Give the batch size" } else { "Correct the batch size" }}</summary>
                        <form on:submit=submit>
                            <label>"The program runs batches of "<input type="text" inputmode="numeric" bind:value=batch on:input=move |_| is_batch_meant.set_value(true) /></label>
                            <button class="small" disabled=move || actions.is_blocked() || is_waiting.get()>"Record again"</button>
                            <small>"This tells vramscope which axis is the batch. The program is not changed."</small>
                        </form>
                    </details>
                </Show>
                {move || trouble.get().map(|problem| warning(&problem.detail))}
                {move || peak.get().filter(|peak| peak.compiled.is_empty()).map(|peak| view! { <StepView peak /> })}
                {move || peak.get().filter(|peak| !peak.compiled.is_empty()).map(|peak| view! { <CompiledView peak /> })}
            </section>
        </Show>
    }
}

#[component]
fn CompiledView(peak: Arc<Peak>) -> impl IntoView {
    view! {
        <p class="verdict">{headline(&peak)}</p>
        <h3>{compiled_peak::TITLE}</h3>
        <div inner_html=compiled_peak::markup(&peak).0 />
        {peak.notes.iter().map(|note| view! { <p class="aside">{prose(note)}</p> }).collect_view()}
    }
}

#[component]
fn StepView(peak: Arc<Peak>) -> impl IntoView {
    let (route, kept) = (store().route, StoredValue::new(peak.clone()));
    let chosen = Memo::new(move |_| {
        kept.read_value().what_if.iter().position(|one| route.read().what_if.as_ref() == Some(&one.title))
    });
    let picture = move || {
        let peak = kept.get_value();
        let what_if = chosen.get().map(|at| &peak.what_if[at]);
        legend(highest(what_if.map_or(&peak.curve_bytes, |one| &one.curve_bytes)).1).0 + &chart(&peak, what_if).0
    };
    let how = move || {
        let WhatIf { how, cost, .. } = kept.read_value().what_if[chosen.get()?].clone();
        Some(view! { <p class="how"><code>{how}</code><span class="aside">{cost}</span></p> })
    };
    let control = |(at, one): (usize, &WhatIf)| {
        let is_chosen = move || chosen.get() == Some(at);
        let title = one.title.clone();
        let choose = move |_| {
            let next = (!is_chosen()).then(|| title.clone());
            route.write().what_if = next;
        };
        view! {
            <li>
                <button aria-pressed=move || is_chosen().to_string() on:click=choose>
                    <span>{one.title.clone()}{(!fits(&peak, one)).then(|| view! { <span class="tag alarm">"Does not fit"</span> })}</span>
                    <small>{difference(&peak, one)}</small>
                    <b>{predicted(one)}</b>
                </button>
            </li>
        }
    };
    let group = |title: &'static str, sized: Option<Change>| {
        let own =
            peak.what_if.iter().enumerate().filter(|(_, one)| Some(one.change).filter(|it| it.is_of_size()) == sized);
        let controls: Vec<_> = own.map(control).collect();
        (!controls.is_empty()).then(|| view! { <h3>{title}</h3><ul class="rows">{controls}</ul> })
    };
    view! {
        <p class="verdict">{headline(&peak)}</p>
        <p>{room(&peak)}</p>
        {input(&peak).map(|text| view! { <p class="aside">{text}</p> })}
        <div class="columns">
            <div><div class="picture" inner_html=picture />{how}</div>
            <div>
                {group("What if", None)}
                {group("At another batch size", Some(Change::Batch))}
                {group("At another sequence length", Some(Change::Length))}
            </div>
        </div>
        {peak.modules.first().map(|_| view! { <h3>{modules_title(&peak)}</h3><div inner_html=icicle(&peak).0 /> })}
        <div class="columns">
            {peak.lines.first().map(|_| view! { <div><h3>"By the line that allocated it"</h3><LineList lines=peak.lines.clone() /></div> })}
            <div><h3>"The largest tensors"</h3><div inner_html=tensor_markup(&peak).0 /></div>
        </div>
        {peak.notes.iter().map(|note| view! { <p class="aside">{prose(note)}</p> }).collect_view()}
    }
}
