//! The parts of a process's view that are drawn for each of its devices: the tabs, the timelines and the maps.

use leptos::prelude::*;
use vramscope_protocol::{
    ledger::{Ledger, Row},
    past::Logged,
    text::{maybe_size, size},
    timeline,
};
use vramscope_render::{
    headline::as_of,
    ledger::{RowStyle, SWAPPED},
};

use super::{
    common::{Empty, prose},
    save::Save,
    subject::{Scope, Subject},
};
use crate::{
    charts::{FragmentationMap, TimeControls, TimelineChart, WHOLE, css, named_swatch},
    store::{Connection, store},
};

#[component]
pub fn DeviceTabs(subject: Subject) -> impl IntoView {
    let store = store();
    let tabs = Memo::new(move |_| {
        let process = subject.process.read();
        let named = |ledger: &Ledger| format!("GPU {}", ledger.device);
        let mut tabs: Vec<_> = match &process.memory[..] {
            [] => Vec::new(),
            // A second GPU may follow, and nobody has chosen against it.
            [only] if subject.scope != Scope::Gpu(only.device) => vec![(named(only), Scope::AllGpus)],
            [only] => vec![(named(only), subject.scope)],
            several => {
                let each = several.iter().map(|ledger| (named(ledger), Scope::Gpu(ledger.device)));
                [("All GPUs".into(), Scope::AllGpus)].into_iter().chain(each).collect()
            }
        };
        tabs.extend(process.attached.then(|| ("CPU".into(), Scope::Cpu)));
        tabs
    });
    let tab = move |(name, scope): (String, Scope)| {
        let choose = move |_| store.route.write().device = scope.device();
        view! { <button aria-pressed=(scope == subject.scope).to_string() on:click=choose>{name}</button> }
    };
    view! { <div class="choices" role="group" aria-label="Device">{move || tabs.get().into_iter().map(tab).collect_view()}</div> }
}

/// Among several GPUs, which one follows, and what the process holds there.
fn gpu_heading(subject: Subject, index: u32) -> impl IntoView {
    let total = move || subject.ledger(index).and_then(|one| one.total_bytes);
    view! {
        <Show when=move || subject.devices.read().len() != 1>
            <h3 class="gpu">{format!("GPU {index}")}<small>{move || maybe_size(total())}</small></h3>
        </Show>
    }
}

#[component]
pub fn Timelines(subject: Subject, log: RwSignal<Vec<Logged>>) -> impl IntoView {
    let process = Some(subject.process.read_untracked().id);
    let devices = move || match subject.is_on_gpu() {
        true => subject.devices.get().into_iter().map(Some).collect(),
        false => vec![None],
    };
    let card = move |device: Option<u32>| {
        let is_first = move || subject.devices.read().first().copied() == device;
        view! {
            <section class="card">
                {device.map(|index| gpu_heading(subject, index))}
                <header><Legend subject device /><Show when=is_first><TimeControls /></Show></header>
                <TimelineChart subject=timeline::Subject { process, device } label="The process's memory over time" log />
            </section>
        }
    };
    view! { <For each=devices key=|device| *device children=card /> }
}

#[component]
pub fn Maps(subject: Subject) -> impl IntoView {
    let (store, id) = (store(), subject.process.read_untracked().id);
    let mapped = Memo::new(move |_| subject.segments.read().keys().copied().collect::<Vec<_>>());
    let recorded_before_a_change = move || {
        let host_state = store.host_state.read();
        let time = host_state.maps.get(&id)?.time;
        let own = host_state.timelines.iter().filter(|(line, _)| line.process == Some(id) && line.device.is_some());
        own.filter_map(|(_, line)| line.0.last()).any(|point| point.time > time).then_some(time)
    };
    let age = move || as_of(subject.stale_map.get().or_else(recorded_before_a_change)?, store.now.get());
    let remark = move || match age() {
        Some(age) => format!("{age}. A busy process's map is read less often."),
        None => "One row for each segment. Scroll to zoom.".into(),
    };
    let can_save = move || {
        let of_pytorch =
            subject.segments.read().values().flat_map(|all| all.iter()).any(|one| one.library == "pytorch");
        store.connection.get() == Connection::Live && of_pytorch
    };
    let no_map = move || {
        let ledgers = subject.ledgers.read();
        let is_pooled = |it: &Ledger| [it.in_use_bytes, it.cached_bytes, it.stranded_bytes] != [Some(0); 3];
        let (title, text) = match subject.map_answer.get() {
            _ if ledgers.iter().any(|ledger| ledger.unknown_reason.is_some()) => {
                ("No map", "Reading the segments is not safe in this process.".into())
            }
            _ if !ledgers.iter().any(is_pooled) => {
                ("No segments", "Blocks appear here once a library allocates GPU memory.".into())
            }
            _ if store.connection.get() == Connection::Replay => {
                ("No map", "The recording has no map at this moment.".into())
            }
            Some(Err(problem)) => ("No map", problem.detail),
            _ => ("No map yet", "The process has not sent its segments.".into()),
        };
        view! { <Empty title text /> }
    };
    let map = move |index: u32| {
        let segments = Memo::new(move |_| subject.segments.read().get(&index).cloned().unwrap_or_default());
        view! { {gpu_heading(subject, index)}<FragmentationMap segments holders=subject.holders /> }
    };
    view! {
        <section class="card map">
            <header><h2>"Fragmentation"</h2><small class:behind=move || age().is_some()>{remark}</small></header>
            <Show when=move || !mapped.read().is_empty() fallback=no_map>
                <For each=move || mapped.get() key=|index| *index children=map />
            </Show>
            <Show when=can_save><Save id /></Show>
        </section>
    }
}

#[component]
fn Legend(subject: Subject, device: Option<u32>) -> impl IntoView {
    let ledger = Memo::new(move |_| subject.ledger(device?));
    let entry = move |row: Row| {
        let meaning = move || {
            let libraries = ledger.get().map(|ledger| ledger.libraries).unwrap_or_default();
            let shares = libraries.iter().filter_map(|share| {
                let bytes = *[share.in_use_bytes, share.cached_bytes, share.stranded_bytes].get(row as usize)?;
                (bytes > 0).then(|| format!("\n{}: {}", share.library, size(bytes)))
            });
            format!("{}{}", row.meaning(), shares.collect::<String>())
        };
        view! {
            <div title=meaning>
                <dt>{named_swatch(row)}</dt>
                <dd>{move || maybe_size(ledger.read().as_ref().and_then(|ledger| ledger.row(row)))}</dd>
            </div>
        }
    };
    let notes = move || {
        let libraries = ledger.get().map(|ledger| ledger.libraries).unwrap_or_default();
        libraries.into_iter().filter_map(|share| share.note).map(|note| view! { <p>{prose(&note)}</p> }).collect_view()
    };
    let host = move || view! { <div><dt>"Host RAM"</dt><dd>{move || maybe_size(subject.process.read().host_bytes)}</dd></div> };
    let swapped = move || {
        let bytes = ledger.read().as_ref()?.swapped_bytes?;
        Some(view! { <div title=SWAPPED.1><dt><i class="swatch hollow" />{SWAPPED.0}</dt><dd>{size(bytes)}</dd></div> })
    };
    let store = store();
    let line = timeline::Subject { process: Some(subject.process.read_untracked().id), device };
    let has_bare_totals = Memo::new(move |_| {
        let is_bare = |point: &timeline::Point| point.in_use_bytes.is_none() && point.height() > 0;
        line.device.is_some()
            && store.host_state.read().timelines.get(&line).is_some_and(|one| one.0.iter().any(is_bare))
    });
    view! {
        <div class="legend">
            <dl>
                {if device.is_some() { Row::ALL.map(entry).into_any() } else { host().into_any() }}
                {swapped}
                <Show when=move || has_bare_totals.get()>
                    <div title="NVML's total. Without a probe, the timeline shows only this total.">
                        <dt><i class="swatch" style:background=css(WHOLE) />"Total"</dt>
                        <dd>{move || maybe_size(ledger.read().as_ref().and_then(|ledger| ledger.total_bytes))}</dd>
                    </div>
                </Show>
            </dl>
            {notes}
        </div>
    }
}
