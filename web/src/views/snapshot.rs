//! A snapshot: its findings, its timeline, and the lines and the map at any event.

use std::sync::Arc;

use leptos::{prelude::*, task::spawn_local_scoped_with_cancellation as spawn};
use vramscope_analysis::report::line_changes;
use vramscope_protocol::{
    device::DeviceRef,
    finding::Finding,
    ledger::Row,
    lines::NO_LINE,
    report::{DeviceReport, LineChange, Moment, OpenSnapshots, Report},
    text::{change, count, maybe_size, size},
};
use vramscope_render::{ledger::RowStyle, report::DeviceReportText};

use super::{
    common::{Empty, loading, prose},
    files::Choose,
    findings::FindingCard,
    lines::LineList,
};
use crate::{
    api,
    charts::{FragmentationMap, TraceChart, axis, named_swatch},
    store::{self, store},
};

/// Findings at first, and changed lines. "Show all" has the rest.
const FIRST_FINDINGS: usize = 3;
const FIRST_CHANGES: usize = 8;

#[component]
pub fn SnapshotView(id: u32) -> impl IntoView {
    let (store, open) = (store(), RwSignal::new(None));
    let against = Memo::new(move |_| {
        store.route.read().against.or(store.host_state.read().hello.snapshots.get(1).copied().filter(|_| id == 1))
    });
    Effect::new(move || {
        against.track();
        spawn(async move { store::change(open, Some(api::get::<OpenSnapshots>(store, "snapshots").await)) });
    });
    let find = move |id: u32| Some(open.get()?.ok()?.snapshots.into_iter().find(|one| one.id == id)?.report);
    let report = Memo::new(move |_| find(id));
    let earlier = Memo::new(move |_| find(against.get()?));
    let trouble = Memo::new(move |_| {
        Some(
            open.get()?
                .err()
                .map_or("The server keeps the last few. Drop the file here again.".into(), |problem| problem.detail),
        )
    });
    move || match (report.get(), trouble.get()) {
        (Some(report), _) => view! { <Opened id report earlier /> }.into_any(),
        (None, Some(text)) => view! { <Empty title="That snapshot is not open" text /> }.into_any(),
        (None, None) => loading(),
    }
}

#[component]
fn Opened(id: u32, report: Report, earlier: Memo<Option<Report>>) -> impl IntoView {
    let (store, name, notes) = (store(), report.name.clone(), report.notes.clone());
    document().set_title(&format!("{name} · vramscope"));
    let report = StoredValue::new(report);
    let chosen = Memo::new(move |_| {
        let (route, report) = (store.route.read(), report.read_value());
        let named = report.devices.iter().find(|one| route.device == Some(DeviceRef::Index(one.device)));
        named.or(report.devices.iter().rev().max_by_key(|one| one.peak_bytes)).cloned()
    });
    let tab = move |index: u32| {
        let choose = move |_| {
            store.route.update(|route| {
                (route.device, route.event, route.span, route.end) = (Some(DeviceRef::Index(index)), None, None, None)
            })
        };
        let is_chosen = move || chosen.read().as_ref().is_some_and(|one| one.device == index).to_string();
        view! { <button aria-pressed=is_chosen on:click=choose>{format!("GPU {index}")}</button> }
    };
    let facts = move || {
        let device = chosen.get()?;
        Some(device.start_time.map(axis::moment).into_iter().chain([device.extent()]).collect::<Vec<_>>().join(" · "))
    };
    let on_device = move || {
        let device = chosen.get()?;
        let findings =
            report.read_value().findings.iter().filter(|one| one.device == Some(device.device)).cloned().collect();
        Some(view! { <OnDevice id device findings /> })
    };
    let changes = move || {
        earlier.get().map(
            |earlier| view! { <Changes changes=line_changes(&report.read_value(), &earlier) against=earlier.name /> },
        )
    };
    view! {
        <nav class="heading">
            {store.host_state.read_untracked().hello.snapshots.is_empty().then(|| view! { <a href=move || store.href(None)>"All processes"</a> })}
            <h1>{name}</h1>
            <span class="facts">{facts}</span>
            <div class="choices" role="group" aria-label="Device">{report.read_value().devices.iter().map(|one| tab(one.device)).collect_view()}</div>
            <Choose label="Compare with…" as_earlier=true />
        </nav>
        {notes.iter().map(|note| view! { <p class="notice">{prose(note)}</p> }).collect_view()}
        {changes}
        {on_device}
    }
}

#[component]
fn Changes(changes: Vec<LineChange>, against: String) -> impl IntoView {
    let (limit, total) = (RwSignal::new(FIRST_CHANGES), changes.len());
    let row = |one: &LineChange| {
        let line = one.line.clone().map_or(view! { <span class="aside">{NO_LINE}</span> }.into_any(), |line| {
            view! { <code>{line}</code> }.into_any()
        });
        view! { <li><b>{change(one.change_bytes)}</b><b>{change(one.peak_change_bytes)}</b><span class="what">{line}</span></li> }
    };
    view! {
        <section class="card changes">
            <header><h2>{format!("Against {against}")}</h2></header>
            <ul class="by-line">
                <li class="aside">{if total == 0 { "No line differs.".into_any() } else { view! { <b>"At the end"</b><b>"At the peak"</b> }.into_any() }}</li>
                {move || changes.iter().take(limit.get()).map(row).collect_view()}
            </ul>
            <Show when=move || total.gt(&limit.get())><button class="link" on:click=move |_| limit.set(total)>{format!("Show all {total}")}</button></Show>
        </section>
    }
}

#[component]
fn OnDevice(id: u32, device: DeviceReport, findings: Vec<Finding>) -> impl IntoView {
    let (store, fetched) = (store(), RwSignal::new(None::<Moment>));
    let DeviceReport { device: index, event_count: last, peak_event, can_tell_leaks, .. } = device;
    // It opens at the first error or, with none, at the peak.
    let first = findings.iter().find(|one| one.cause.is_some()).and_then(|one| one.event).unwrap_or(peak_event);
    let event = Memo::new(move |_| store.route.read().event.unwrap_or(first).min(last));
    Effect::new(move || {
        let path = format!("snapshots/{id}/moment?device={index}&event={}", event.get());
        spawn(async move {
            if let Ok(moment) = api::get(store, &path).await {
                fetched.set(Some(moment));
            }
        });
    });
    let moment = Memo::new(move |_| fetched.get());
    let segments =
        Memo::new(move |_| Arc::new(moment.read().as_ref().map(|moment| moment.segments.clone()).unwrap_or_default()));
    let lines = Memo::new(move |_| moment.read().as_ref().map(|moment| moment.lines.clone()).unwrap_or_default());
    let go = move |to: u32| store.route.write().event = Some(to);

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
    let place = move || match event.get() {
        at if at == last => "at the end".into(),
        at if at == peak_event => "at the peak".into(),
        at => format!("at event {at}"),
    };
    let no_lines = || view! { <Empty title="No lines" text="No block that is in use at this moment has a stack with a line of yours in it." /> };
    let figure = |bytes: Option<u64>| view! { <b>{maybe_size(bytes)}</b> };
    view! {
        <section class="card hero">
            <p class="sentence">
                {(last > 0).then(|| view! { "Peaked at "<b>{size(device.peak_bytes)}</b>" in use. " })}
                "Ends with "{figure(device.in_use_bytes)}" in use, of "{figure(device.reserved_bytes)}" reserved."
                {(total == 0 && can_tell_leaks).then_some(" No leak and no error was found.")}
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
                <TraceChart id device findings moment />
                <div class="scrubber">
                    <input type="range" aria-label="Event" max=last prop:value=event on:input=move |input| go(event_target_value(&input).parse().unwrap_or(0)) />
                    <p class="aside" role="status">{what}</p>
                </div>
            })}
        </section>
        <div class="columns">
            <section class="card lines">
                <header><h2>{move || format!("In use {}, by line", place())}</h2></header>
                <Show when=move || !lines.read().is_empty() || moment.read().is_none() fallback=no_lines><LineList lines /></Show>
            </section>
            <section class="card map">
                <header><h2>{move || format!("Fragmentation {}", place())}</h2><small>"One row for each segment. Scroll to zoom."</small></header>
                <FragmentationMap segments holders=Memo::new(|_| None) />
            </section>
        </div>
    }
}
