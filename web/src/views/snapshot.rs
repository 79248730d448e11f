//! A snapshot that a link names: its devices, and its comparison with another.

use leptos::prelude::*;
use vramscope_analysis::report::line_changes;
use vramscope_protocol::{
    device::DeviceRef,
    finding::{Finding, FindingKind},
    lines::NO_LINE,
    report::{DeviceReport, LineChange, OpenSnapshot, Report},
    text::change,
};
use vramscope_render::{
    finding::FindingText,
    report::{DeviceReportText, NO_CHANGE},
};

use super::{
    common::{Empty, loading, prose},
    files::{Choose, OpenFiles},
    snapshot_device::SnapshotDevice,
};
use crate::{
    files::Files,
    route::{FileLink, Route},
    store::store,
};

/// "Show all" has the rest.
const FIRST_CHANGES: usize = 8;

#[component]
pub fn SnapshotView(link: FileLink) -> impl IntoView {
    let (files, link) = (expect_context::<Files>(), StoredValue::new(link));
    let found = Memo::new(move |_| files.find(&link.read_value()));
    let why_not = Memo::new(move |_| {
        let closed = "The server has restarted, or has closed this snapshot to open others. Open the file again, and \
                      this link shows the same view.";
        Some(files.open.get()?.err().map_or(closed.into(), |problem| problem.detail))
    });
    let missing = move || match why_not.get().filter(|_| files.reading.read().is_none()) {
        Some(text) => {
            let title = format!("{} is not open", link.get_value().name.unwrap_or("That snapshot".into()));
            view! { <Empty title text><p><Choose label="Choose the file…" /></p><HostLink /></Empty> }.into_any()
        }
        None => loading(),
    };
    let content =
        move || found.get().map_or_else(|| missing.into_any(), |snapshot| view! { <Opened snapshot /> }.into_any());
    view! { {content}<OpenFiles /> }
}

/// A server that was started on snapshots has no processes to show.
#[component]
pub fn HostLink() -> impl IntoView {
    let store = store();
    store
        .host_state
        .read_untracked()
        .hello
        .snapshots
        .is_empty()
        .then(|| view! { <a href=move || store.href(None)>"All processes"</a> })
}

/// The device of the first error or else of a leak, and with neither the one whose peak is highest.
fn first_device(report: &Report) -> Option<&DeviceReport> {
    let by_urgency =
        |finding: &&Finding| (finding.kind != FindingKind::Oom, finding.time.map(|time| (time * 1e6) as u64));
    let troubled = report.findings.iter().min_by_key(by_urgency).and_then(|finding| finding.device);
    let devices = report.devices.iter().rev();
    devices.max_by_key(|device| (Some(device.device) == troubled, device.peak_bytes))
}

#[component]
fn Opened(snapshot: OpenSnapshot) -> impl IntoView {
    let (store, files, notes) = (store(), expect_context::<Files>(), snapshot.report.notes.clone());
    let own = snapshot.clone();
    let name = Memo::new(move |_| files.label(&own));
    Effect::new(move || document().set_title(&format!("{} · vramscope", name.read())));
    let (checksum, report) = (StoredValue::new(snapshot.checksum), StoredValue::new(snapshot.report));
    let chosen = Memo::new(move |_| {
        let (route, report) = (store.route.read(), report.read_value());
        let named = report.devices.iter().find(|one| route.device == Some(DeviceRef::Index(one.device)));
        named.or(first_device(&report)).cloned()
    });
    let choose = move |index: u32| {
        let device = Some(DeviceRef::Index(index));
        store.route.update(|route| (route.device, route.event, route.span, route.end) = (device, None, None, None));
    };
    let is_chosen = move |index: u32| chosen.read().as_ref().is_some_and(|one| one.device == index);
    let tab = move |index: u32| {
        view! { <button aria-pressed=move || is_chosen(index).to_string() on:click=move |_| choose(index)>{format!("GPU {index}")}</button> }
    };
    let facts = move || {
        let device = chosen.get()?;
        Some(
            device
                .start_time
                .map(crate::local_time::moment)
                .into_iter()
                .chain([device.extent()])
                .collect::<Vec<_>>()
                .join(" · "),
        )
    };
    let elsewhere = move || {
        let report = report.read_value();
        let on_other = |index: u32| {
            let title = report.findings.iter().find(|one| one.device == Some(index) && !is_chosen(index))?.title();
            Some(
                view! { <button class="link" on:click=move |_| choose(index)>{format!("{title} on GPU {index}")}</button> },
            )
        };
        let links: Vec<_> = report.devices.iter().filter_map(|device| on_other(device.device)).collect();
        (!links.is_empty()).then(|| view! { <p class="notice warning elsewhere">"Also in this file:"{links}</p> })
    };
    let on_device = move || {
        let (device, all) = (chosen.get()?, &report.read_value().findings);
        let findings = all.iter().filter(|one| one.device == Some(device.device)).cloned().collect();
        let is_all_clear = all.is_empty();
        Some(view! { <SnapshotDevice checksum device findings is_all_clear /> })
    };
    view! {
        <nav class="heading">
            <HostLink />
            <h1>{name}</h1>
            <span class="facts">{facts}</span>
            <div class="choices" role="group" aria-label="Device">{report.read_value().devices.iter().map(|one| tab(one.device)).collect_view()}</div>
            <Choose label="Compare with…" as_earlier=true />
        </nav>
        {notes.iter().map(|note| view! { <p class="notice">{prose(note)}</p> }).collect_view()}
        {elsewhere}
        <Comparison report />
        {on_device}
    }
}

#[component]
fn Comparison(report: StoredValue<Report>) -> impl IntoView {
    let (store, files) = (store(), expect_context::<Files>());
    let earlier = Memo::new(move |_| {
        let link = store.route.read().against.clone()?;
        Some(files.find(&link).map(|found| (files.label(&found), found.report)).ok_or(link.name))
    });
    move || {
        Some(match earlier.get()? {
            Ok((against, earlier)) => {
                view! { <Changes changes=line_changes(&report.read_value(), &earlier) against /> }.into_any()
            }
            Err(name) => {
                let text = format!(
                    "This link compares the snapshot with {}, which is not open.",
                    name.unwrap_or("another snapshot".into())
                );
                view! { <p class="notice warning refusal"><span>{text}</span><Choose label="Choose the file…" as_earlier=true /><EndComparison /></p> }.into_any()
            }
        })
    }
}

#[component]
fn EndComparison() -> impl IntoView {
    let store = store();
    view! { <button class="small" on:click=move |_| store.go_to(Route { against: None, ..store.route.get_untracked() })>"End comparison"</button> }
}

#[component]
fn Changes(changes: Vec<LineChange>, against: String) -> impl IntoView {
    let (limit, total) = (RwSignal::new(FIRST_CHANGES), changes.len());
    let figure = |bytes: i64| if bytes == 0 { "0 B".into() } else { change(bytes) };
    let row = move |one: &LineChange| {
        let line = one.line.clone().map_or(view! { <span class="aside">{NO_LINE}</span> }.into_any(), |line| {
            view! { <code>{line}</code> }.into_any()
        });
        view! { <li><b>{figure(one.change_bytes)}</b><b>{figure(one.peak_change_bytes)}</b><span class="what">{line}</span></li> }
    };
    view! {
        <section class="card changes">
            <header><h2>{format!("Compared with {against}")}</h2><EndComparison /></header>
            <ul class="by-line">
                <li class="aside">{if total == 0 { NO_CHANGE.into_any() } else { view! { <b>"At the end"</b><b>"At the peak"</b> }.into_any() }}</li>
                {move || changes.iter().take(limit.get()).map(row).collect_view()}
            </ul>
            <Show when=move || total.gt(&limit.get())><button class="link" on:click=move |_| limit.set(total)>{format!("Show all {total}")}</button></Show>
        </section>
    }
}
