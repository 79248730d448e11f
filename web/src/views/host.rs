//! The host: a card for each GPU, then the processes.

use leptos::prelude::*;
use vramscope_protocol::{
    device::Device,
    text::{maybe_size, size},
    timeline::Subject,
};
use vramscope_render::device::DeviceText;

use super::{
    common::{Empty, prose},
    files::{Choose, ChooseFolder, OpenFiles},
    findings::Explain,
    past::Past,
    table::ProcessTable,
};
use crate::{
    charts::{TimeControls, TimelineChart},
    route::{Route, Source},
    store::store,
};

/// Processes get shades of one hue in turn, so that none is taken for a ledger row.
const SHADES: usize = 4;

#[component]
pub fn HostView() -> impl IntoView {
    let store = store();
    document().set_title("vramscope");
    // The instances of a GPU that is split take its place.
    let indexes = Memo::new(move |_| {
        let devices = &store.host_state.read().devices;
        let mut shown: Vec<_> =
            devices.iter().filter(|gpu| devices.iter().all(|one| one.parent != Some(gpu.device))).collect();
        shown.sort_by_key(|device| device.parent.unwrap_or(device.device));
        shown.into_iter().map(|device| device.device).collect::<Vec<_>>()
    });
    let notice = Memo::new(move |_| store.host_state.read().hello.notice.clone());
    let is_empty = Memo::new(move |_| store.host_state.read().processes.is_empty());
    let demo = || Route { source: Some(Source::Demo), ..Route::default() }.href();
    let nothing = || {
        let text = "A process appears here when it takes GPU memory, or has a probe: `%load_ext vramscope` in a notebook, \
                    or `vramscope run -- python train.py`.";
        view! { <Empty title="Nothing holds GPU memory" text /> }
    };
    view! {
        {move || notice.get().map(|notice| view! { <p class="notice">{prose(&notice)}" "<a href=demo()>"Watch a recording from a real GPU"</a></p> })}
        <Show when=move || !indexes.read().is_empty()>
            <div class="heading"><h2>"GPUs"</h2><TimeControls /></div>
        </Show>
        <div class="devices">
            <For each=move || indexes.get() key=|index| *index children=|index| view! { <DeviceCard index /> } />
        </div>
        <div class="heading"><h2>"Processes"</h2><Choose label="Open a PyTorch snapshot…" /><ChooseFolder label="Open a job's folder…" /></div>
        <section class="card flush">
            <Show when=move || !is_empty.get() fallback=nothing><ProcessTable /></Show>
        </section>
        <OpenFiles />
        <Past />
        <Explain />
    }
}

#[component]
fn DeviceCard(index: u32) -> impl IntoView {
    let store = store();
    let device = Memo::new(move |_| {
        store.host_state.read().devices.iter().find(|one| one.device == index).cloned().unwrap_or_default()
    });
    let users = Memo::new(move |_| {
        let host_state = store.host_state.read();
        let on_it = host_state.processes.values().filter_map(|process| {
            Some((
                process.id,
                process.name.clone(),
                process.memory.iter().find(|ledger| ledger.device == index)?.known_bytes(),
            ))
        });
        on_it.filter(|(.., bytes)| *bytes > 0).collect::<Vec<_>>()
    });
    let slices = move || {
        let slice = |(at, (id, name, bytes)): (usize, (_, String, u64))| {
            let title = format!("{name}: {}", size(bytes));
            view! { <a class=format!("shade{}", at % SHADES) href=store.href(Some(id)) title=title style:flex-grow=bytes.to_string()><span>{name}</span></a> }
        };
        users.get().into_iter().enumerate().map(slice).collect_view()
    };
    let rest = move |class, label: &'static str, figure: fn(&Device) -> Option<u64>| {
        let bytes = move || figure(&device.read());
        view! { <i class=class title=move || format!("{label}: {}", maybe_size(bytes())) style:flex-grow=move || bytes().unwrap_or(0).to_string() /> }
    };
    let of_host = move || {
        let used = device.with(|device| device.used_bytes.filter(|_| device.shares_host_ram))?;
        let bytes = used.saturating_sub(users.read().iter().map(|(.., bytes)| bytes).sum());
        Some(
            view! { <i class="unattributed" title=format!("The host's programs: {}", size(bytes)) style:flex-grow=bytes.to_string() /> },
        )
    };
    let gauges = move || {
        let Device { utilization_percent, temperature_celsius, power_watts, free_bytes, unattributed_bytes, .. } =
            device.get();
        let gauges = [
            free_bytes.map(|bytes| format!("{} free", size(bytes))),
            unattributed_bytes.map(|bytes| format!("{} with no visible process", size(bytes))),
            utilization_percent.map(|percent| format!("{percent}% busy")),
            temperature_celsius.map(|degrees| format!("{degrees} °C")),
            power_watts.map(|watts| format!("{watts} W")),
        ];
        gauges.into_iter().flatten().map(|text| view! { <span>{text}</span> }).collect_view()
    };
    view! {
        <section class="card device">
            <header>
                <h3><span class="tag">{format!("GPU {index}")}</span>{move || device.read().title()}</h3>
                <p class="amount">
                    <b>{move || maybe_size(device.read().used_bytes)}</b>
                    {move || format!(" of {}", maybe_size(device.read().total_bytes))}
                </p>
            </header>
            <div class="slices">
                {slices}
                {of_host}
                {rest("unattributed", "No visible process", |device| device.unattributed_bytes)}
                {rest("free", "Free", |device| device.free_bytes)}
            </div>
            <p class="gauges">{gauges}</p>
            <TimelineChart subject=Subject { process: None, device: Some(index) } label="The GPU's memory over time" />
        </section>
    }
}
