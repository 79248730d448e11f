//! One process: the sentence, the buttons, the timeline, the holders and the map.

use leptos::prelude::*;
use vramscope_protocol::{
    action_kind::ActionKind,
    device::DeviceRef,
    ledger::Row,
    process::Process,
    process_id::ProcessId,
    text::{maybe_size, size},
    timeline,
};
use vramscope_render::{holders::least_loss, ledger::RowStyle, process::ProcessText};

use super::{
    actions::{Actions, Buttons, Outcome, Question},
    attach::AttachOffer,
    cells::Cells,
    common::{Empty, activity, as_of, prose},
    files::Save,
    findings::Findings,
    holders::{HolderTree, remedy_button},
    lines::Lines,
    past::Announcement,
    subject::Subject,
};
use crate::{
    charts::{FragmentationMap, TimeControls, TimelineChart, WHOLE, css, named_swatch},
    lab::Sidebar,
    store::{Connection, store},
};

#[component]
pub fn ProcessView(id: ProcessId) -> impl IntoView {
    let store = store();
    let found = Memo::new(move |last: Option<&Option<Process>>| {
        let host_state = store.host_state.read();
        let known = host_state.processes.get(&id).or_else(|| host_state.exited.iter().find(|process| process.id == id));
        known.cloned().or_else(|| last.cloned().flatten())
    });
    let process = Memo::new(move |_| found.get().unwrap_or_default());
    // `None` for an unknown process, and `Some(None)` for the `cpu` device.
    let device = Memo::new(move |_| {
        let (found, route) = (found.read(), store.route.read());
        let memory = &found.as_ref()?.memory;
        let chosen =
            memory.iter().find(|l| route.device.as_ref().is_some_and(|device| device.names(l.device, &l.uuid)));
        Some(chosen.or(memory.first()).filter(|_| route.device != Some(DeviceRef::Cpu)).map(|ledger| ledger.device))
    });
    if !store.is_sidebar {
        Effect::new(move || document().set_title(&format!("{} · vramscope", process.read().name)));
    }
    move || {
        match device.get() {
        Some(device) => view! { <OnDevice process device /> }.into_any(),
        None => view! {
            <Empty title=format!("PID {} is not here", id.pid) text="It has exited, or holds no GPU memory and has no probe.">
                <a href=move || store.href(None)>"Show all processes"</a>
            </Empty>
        }
        .into_any(),
    }
    }
}

#[component]
fn OnDevice(process: Memo<Process>, device: Option<u32>) -> impl IntoView {
    let store = store();
    let id = process.read_untracked().id;
    let subject = Subject::new(store, process, device);
    let actions = Actions::new(store, subject);
    if let Some(Sidebar { pressed, .. }) = use_context() {
        Effect::new(move || {
            if let Some(action) = pressed.get() {
                pressed.set(None);
                untrack(|| actions.press(action, Vec::new()));
            }
        });
    }
    let is_gone = Memo::new(move |_| !store.host_state.read().processes.contains_key(&id));
    let is_probed =
        Memo::new(move |_| process.with(|process| process.attached && process.parked.is_none()) && !is_gone.get());
    let facts = move || {
        let process = process.read();
        let state = if is_gone.get() { "Exited".into() } else { activity(&process, store.now.get()) };
        let rank = process.rank.map(|rank| format!("rank {rank}"));
        let facts =
            [Some(format!("PID {}", id.pid)), Some(process.user.clone()), rank, process.container.clone(), Some(state)];
        facts.into_iter().skip(if store.is_sidebar { 4 } else { 0 }).flatten().collect::<Vec<_>>().join(" · ")
    };
    let obstacle = Memo::new(move |_| {
        let process = process.read();
        match (process.permitted, process.attached) {
            _ if is_gone.get() || process.parked.is_some() => None,
            (false, _) => Some(format!(
                "It belongs to {}, so only its total can be seen. Serve as that user or as root to do more.",
                process.user
            )),
            _ => process.limitation(),
        }
    });
    let is_bare = Memo::new(move |_| {
        process.with(|own| own.permitted && !own.attached && own.parked.is_none()) && !is_gone.get()
    });
    let part_to_free = move || {
        let found = subject.holders.get().filter(|_| is_probed.get())?;
        let (sentence, remedy) = least_loss(&found)?;
        Some(view! { <div class="least-loss"><p>{prose(&sentence)}</p>{remedy_button(actions, remedy.clone())}</div> })
    };
    let has_map = Memo::new(move |_| !subject.segments.read().is_empty());
    let map_age = move || as_of(subject.stale_map.get()?, store.now.get());
    let map_remark = move || match map_age() {
        Some(age) => format!("{age}. A busy process's map is read less often."),
        None => "One row for each segment. Scroll to zoom.".into(),
    };
    let can_save = move || {
        store.connection.get() == Connection::Live && subject.segments.read().iter().any(|one| one.library == "pytorch")
    };
    let no_map = move || match process.read().memory.iter().any(|ledger| ledger.unknown_reason.is_some()) {
        true => view! { <Empty title="No map" text="Reading the segments is not safe in this process." /> },
        false => {
            view! { <Empty title="No segments" text="Blocks appear here once a library allocates on this GPU." /> }
        }
    };
    view! {
        <nav class="heading">
            <Show when=move || !store.is_sidebar>
                <a href=move || store.href(None)>"All processes"</a>
                <h1 title=move || process.read().command.clone()>{move || process.read().name.clone()}</h1>
            </Show>
            <span class="facts">{facts}</span>
            <DeviceTabs subject />
        </nav>
        <section class="card hero">
            <div>
                <p class="sentence">{move || sentence(subject, is_gone.get())}</p>
                {part_to_free}
            </div>
            <Show when=move || process.read().permitted && !is_gone.get()><Buttons actions /></Show>
        </section>
        {move || obstacle.get().map(|text| view! { <p class="notice">{prose(&text)}</p> })}
        <Show when=move || is_bare.get()><AttachOffer actions /></Show>
        <Announcement id />
        <Outcome actions />
        <Question actions />
        <Findings subject />
        <section class="card">
            <header><Legend subject /><TimeControls /></header>
            <TimelineChart subject=timeline::Subject { process: Some(id), device } label="The process's memory over time" />
        </section>
        <Show when=move || is_probed.get()>
            <div class="columns">
                <div class="stack"><HolderTree actions /><Lines actions /><Cells subject /></div>
                <Show when=move || device.is_some()>
                    <section class="card map">
                        <header><h2>"Fragmentation"</h2><small class:behind=move || map_age().is_some()>{map_remark}</small></header>
                        <Show when=move || has_map.get() fallback=no_map>
                            <FragmentationMap segments=subject.segments holders=subject.holders />
                        </Show>
                        <Show when=can_save><Save id /></Show>
                    </section>
                </Show>
            </div>
        </Show>
    }
}

fn sentence(subject: Subject, is_gone: bool) -> AnyView {
    let figure = |bytes| view! { <b>{size(bytes)}</b> };
    if let Some(parked) = subject.process.get().parked.filter(|_| !is_gone) {
        let next = match subject.process.read().cell_running {
            _ if parked.is_lost => " Waking it failed, and that state is lost.",
            Some(_) => " It wakes before its next cell.",
            None => "",
        };
        return view! { "Parked, with "{figure(parked.size_bytes)}" in host RAM."{next} }.into_any();
    }
    let in_use = subject.holders.read().as_ref().map(|found| found.in_use_bytes);
    let holds = match (subject.ledger.get(), in_use) {
        _ if is_gone => return "It has exited, and holds nothing now.".into_any(),
        (Some(ledger), _) if ledger.total_bytes.is_some() => {
            view! { "Holds "{figure(ledger.known_bytes())}". " }.into_any()
        }
        (Some(ledger), _) if ledger.known_bytes() > 0 => {
            view! { "Holds at least "{figure(ledger.known_bytes())}". " }.into_any()
        }
        (Some(_), _) => "Holds an amount that the driver does not tell. ".into_any(),
        (None, Some(bytes)) => view! { "Holds "{figure(bytes)}" in CPU tensors and arrays. " }.into_any(),
        (None, None) if subject.process.read().memory.is_empty() => "Holds no GPU memory. ".into_any(),
        (None, None) => "CPU tensors and arrays. ".into_any(),
    };
    let cached = || subject.predicted(ActionKind::EmptyCache).filter(|bytes| *bytes > 0);
    let frees = subject.predicted(ActionKind::Reclaim).or_else(cached).map(|bytes| match bytes {
        0 if in_use == Some(0) => ().into_any(),
        0 => "None of it can be freed without touching a variable.".into_any(),
        _ => view! { <b class="gain">{size(bytes)}</b>" can be freed without losing a variable." }.into_any(),
    });
    view! { {holds}<span>{frees}</span> }.into_any()
}

#[component]
fn DeviceTabs(subject: Subject) -> impl IntoView {
    let store = store();
    let devices = Memo::new(move |_| {
        let process = subject.process.read();
        process
            .memory
            .iter()
            .map(|ledger| Some(ledger.device))
            .chain(process.attached.then_some(None))
            .collect::<Vec<_>>()
    });
    let tab = move |device: Option<u32>| {
        let choose = move |_| store.route.write().device = Some(device.map_or(DeviceRef::Cpu, DeviceRef::Index));
        let name = device.map_or("CPU".into(), |index| format!("GPU {index}"));
        view! { <button aria-pressed=(device == subject.device).to_string() on:click=choose>{name}</button> }
    };
    view! { <div class="choices" role="group" aria-label="Device">{move || devices.get().into_iter().map(tab).collect_view()}</div> }
}

#[component]
fn Legend(subject: Subject) -> impl IntoView {
    let entry = move |row: Row| {
        let meaning = move || {
            let libraries = subject.ledger.get().map(|ledger| ledger.libraries).unwrap_or_default();
            let shares = libraries.iter().filter_map(|share| {
                let bytes = *[share.in_use_bytes, share.cached_bytes, share.stranded_bytes].get(row as usize)?;
                (bytes > 0).then(|| format!("\n{}: {}", share.library, size(bytes)))
            });
            format!("{}{}", row.meaning(), shares.collect::<String>())
        };
        view! {
            <div title=meaning>
                <dt>{named_swatch(row)}</dt>
                <dd>{move || maybe_size(subject.ledger.read().as_ref().and_then(|ledger| ledger.row(row)))}</dd>
            </div>
        }
    };
    let notes = move || {
        let libraries = subject.ledger.get().map(|ledger| ledger.libraries).unwrap_or_default();
        libraries.into_iter().filter_map(|share| share.note).map(|note| view! { <p>{note}</p> }).collect_view()
    };
    let host = move || view! { <div><dt>"Host RAM"</dt><dd>{move || maybe_size(subject.process.read().host_bytes)}</dd></div> };
    let store = store();
    let line = timeline::Subject { process: Some(subject.process.read_untracked().id), device: subject.device };
    let has_bare_totals = Memo::new(move |_| {
        let is_bare = |point: &timeline::Point| point.in_use_bytes.is_none() && point.height() > 0;
        line.device.is_some()
            && store.host_state.read().timelines.get(&line).is_some_and(|one| one.0.iter().any(is_bare))
    });
    view! {
        <div class="legend">
            <dl>
                {if subject.device.is_some() { Row::ALL.map(entry).into_any() } else { host().into_any() }}
                <Show when=move || has_bare_totals.get()>
                    <div title="NVML's count. The timeline shows it alone where no probe gave the rows.">
                        <dt><i class="swatch" style:background=css(WHOLE) />"Total"</dt>
                        <dd>{move || maybe_size(subject.ledger.read().as_ref().and_then(|ledger| ledger.total_bytes))}</dd>
                    </div>
                </Show>
            </dl>
            {notes}
        </div>
    }
}
