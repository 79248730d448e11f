//! One device of a snapshot: its findings, its timeline, and the lines and the map at any event.

use std::sync::Arc;

use leptos::{prelude::*, task::spawn_local_scoped_with_cancellation as spawn};
use vramscope_protocol::{
    finding::Finding,
    ledger::Row,
    report::DeviceReport,
    text::{count, maybe_size, size},
};
use vramscope_render::{
    ledger::RowStyle,
    peak_chart,
    report::{PHASES, phase_markup},
};

use super::{
    common::{Empty, prose},
    findings::FindingCard,
    lines::LineList,
};
use crate::{
    api,
    charts::{Cursor, FragmentationMap, TraceChart, named_swatch},
    files::Files,
    store::store,
};

/// "Show all" has the rest.
const FIRST_FINDINGS: usize = 3;

/// `is_all_clear` says that no device of the file has a finding.
#[component]
pub fn SnapshotDevice(
    checksum: StoredValue<String>,
    device: DeviceReport,
    findings: Vec<Finding>,
    is_all_clear: bool,
) -> impl IntoView {
    let (store, files) = (store(), expect_context::<Files>());
    let DeviceReport { device: index, event_count: last, peak_event, can_tell_leaks, .. } = device;
    // It opens at the first error or, with none, at the peak.
    let first = findings.iter().find(|one| one.cause.is_some()).and_then(|one| one.event).unwrap_or(peak_event);
    let event = Memo::new(move |_| store.route.read().event.unwrap_or(first).min(last));
    let (cursor, retry) = (Cursor::default(), Trigger::new());
    Effect::new(move || {
        retry.track();
        store.connection.track();
        store.token.track();
        let path = format!("snapshots/{}/moment?device={index}&event={}", checksum.read_value(), event.get());
        spawn(async move { cursor.fetched.set(Some(api::get(store, &path).await)) });
    });
    let moment = Memo::new(move |_| cursor.fetched.get()?.ok());
    let trouble = Memo::new(move |_| cursor.fetched.read().as_ref()?.as_ref().err().cloned());
    Effect::new(move || {
        if trouble.get().is_some_and(|problem| problem.is_not_found()) {
            spawn(files.refresh());
        }
    });
    let failure = move || {
        let text = format!("That moment could not be fetched. {}", trouble.get()?.detail);
        let again = view! { <button on:click=move |_| retry.notify()>"Try again"</button> };
        Some(view! { <p class="notice warning refusal" role="alert"><span>{prose(&text)}</span>{again}</p> })
    };
    let segments =
        Memo::new(move |_| Arc::new(moment.read().as_ref().map(|moment| moment.segments.clone()).unwrap_or_default()));
    let lines = Memo::new(move |_| moment.read().as_ref().map(|moment| moment.lines.clone()).unwrap_or_default());
    let go = move |to: u32| {
        store.route.write().event = Some(to);
        cursor.to_reveal.set(Some(to));
    };

    let limit = RwSignal::new(FIRST_FINDINGS);
    let total = findings.len();
    let listed = findings.clone();
    let card = move |finding: &Finding| {
        let (finding, at) = (finding.clone(), finding.event.unwrap_or(last));
        view! { <FindingCard finding><p class="follow-up"><button class="small" on:click=move |_| go(at)>"Show that moment"</button></p></FindingCard> }
    };
    let entry = move |row: Row| {
        let bytes = move || maybe_size(moment.read().as_ref().and_then(|moment| moment.figures.rows()[row as usize]));
        view! { <div title=row.meaning()><dt>{named_swatch(row)}</dt><dd>{bytes}</dd></div> }
    };
    let jump = move |(name, to): (&'static str, u32)| view! { <button aria-pressed=move || (event.get() == to).to_string() on:click=move |_| go(to)>{name}</button> };
    let what = move || {
        moment.read().as_ref().map(|moment| prose(&format!("Event {} of {last}: {}", moment.event, moment.what)))
    };
    // The figures are those of the last answer, which may not be about the event that was asked for last.
    let place = move || match moment.read().as_ref().map_or(event.get(), |moment| moment.event) {
        at if at == last => "at the end".into(),
        at if at == peak_event => "at the peak".into(),
        at => format!("at event {at}"),
    };
    let no_lines = || view! { <Empty title="No lines" text="No block that is in use at this moment has a stack that includes your code." /> };
    let by_purpose = move || {
        let bar = peak_chart::bar(moment.read().as_ref()?.parts?.amounts()).0;
        Some(
            view! { <section class="card"><header><h2>{format!("In use {}, by purpose", place())}</h2></header><div inner_html=bar /></section> },
        )
    };
    let phases = device.phases.first().map(|_| {
        view! { <section class="card"><header><h2>{PHASES}</h2></header><div inner_html=phase_markup(&device.phases).0 /></section> }
    });
    let phase = device.peak_phase.map(|phase| format!(", in the {}", peak_chart::phase_name(phase)));
    let figure = |bytes: Option<u64>| view! { <b>{maybe_size(bytes)}</b> };
    view! {
        <section class="card hero">
            <p class="sentence">
                {(last > 0).then(|| view! { "Peaked at "<b>{size(device.peak_bytes)}</b>" in use"{phase}". " })}
                "Ends with "{figure(device.in_use_bytes)}" in use, of "{figure(device.reserved_bytes)}" reserved."
                {(is_all_clear && can_tell_leaks).then_some(" No leak and no error was found.")}
            </p>
        </section>
        {move || listed.iter().take(limit.get()).map(card).collect_view()}
        <Show when=move || total.gt(&limit.get())>
            <button class="link" on:click=move |_| limit.set(total)>{format!("Show all {}", count(total, "finding"))}</button>
        </Show>
        <section class="card">
            <header>
                <div class="legend"><dl>{[Row::InUse, Row::Cached, Row::Stranded].map(entry)}</dl></div>
                {(last > 0).then(|| view! { <div class="choices" role="group" aria-label="Moment">{[("Start", 0), ("Peak", peak_event), ("End", last)].map(jump)}</div> })}
            </header>
            {(last > 0).then(|| view! {
                <TraceChart checksum device findings cursor />
                <div class="scrubber">
                    <input type="range" aria-label="Event" max=last prop:value=event on:input=move |input| go(event_target_value(&input).parse().unwrap_or(0)) />
                    <p class="aside" role="status">{what}</p>
                </div>
            })}
        </section>
        {failure}
        <div class="columns" class:absent=move || trouble.read().is_some()>
            <div class="stack">
                {by_purpose}
                <section class="card lines">
                    <header><h2>{move || format!("In use {}, by line", place())}</h2></header>
                    <Show when=move || !lines.read().is_empty() || moment.read().is_none() fallback=no_lines><LineList lines /></Show>
                </section>
                {phases}
            </div>
            <section class="card map">
                <header><h2>{move || format!("Fragmentation {}", place())}</h2><small>"One row for each segment. Scroll to zoom."</small></header>
                <FragmentationMap segments holders=Memo::new(|_| None) />
            </section>
        </div>
    }
}
