//! Opening files: a drop anywhere on the page, a chooser, and the list of those that are open.

use leptos::{ev, html, prelude::*};
use vramscope_protocol::{
    report::OpenSnapshot,
    text::{count, size},
};
use vramscope_render::finding::FindingText;
use web_sys::{File, HtmlInputElement};

use super::{common::prose, findings::FindingCard};
use crate::{
    files::{Files, Remark, listed},
    folder,
    jobs::Jobs,
    route::{FileLink, Route},
    store::store,
};

/// Takes a drop anywhere on the page, and shows how the reading goes.
#[component]
pub fn DropZone() -> impl IntoView {
    let (files, jobs) = (expect_context::<Files>(), expect_context::<Jobs>());
    let is_over = RwSignal::new(false);
    let has_files =
        |event: &ev::DragEvent| event.data_transfer().is_some_and(|data| data.types().includes(&"Files".into(), 0));
    // The live page redraws what is under the pointer. The browser refuses a drop unless the last `dragenter` or
    // `dragover` was accepted, and loses one whose element is gone. So both are accepted, and the overlay takes the drop.
    let accept = move |event: ev::DragEvent| {
        if has_files(&event) {
            event.prevent_default();
            is_over.set(true);
        }
    };
    window_event_listener(ev::dragenter, accept);
    window_event_listener(ev::dragover, accept);
    window_event_listener(ev::drop, move |event| {
        if let Some(data) = event.data_transfer().filter(|_| has_files(&event)) {
            event.prevent_default();
            is_over.set(false);
            match folder::dropped_with_folder(&data) {
                Some(entries) => jobs.send(folder::list(entries)),
                None => files.send(listed(data.files()), false),
            }
        }
    });
    let reading = move || {
        let (name, share) = files.reading.get()?;
        Some(
            view! { <p class="notice reading" role="status">{format!("Reading {name}")}<progress value=(share < 1.0).then_some(share) /></p> },
        )
    };
    let remark = move |remark: Remark| {
        let shown = remark.clone();
        let dismiss = move |_| files.remarks.write().retain(|other| *other != remark);
        match shown {
            Remark::Refusal(text) => view! {
                <p class="notice warning refusal" role="alert"><span>{prose(&text)}</span><button on:click=dismiss>"Dismiss"</button></p>
            }
            .into_any(),
            Remark::Verdict(name, finding) => view! {
                <FindingCard finding=*finding>
                    <p class="aside">{format!("From {name}")}</p>
                    <button class="close" aria-label="Dismiss" on:click=dismiss>"×"</button>
                </FindingCard>
            }
            .into_any(),
        }
    };
    view! {
        <Show when=move || is_over.get()>
            // The pointer moves only once a drag is over, which may be before the drag has entered the overlay.
            <div class="dropping" on:dragleave=move |_| is_over.set(false) on:pointermove=move |_| is_over.set(false)>
                "Drop a PyTorch snapshot, a log or a job's folder"
            </div>
        </Show>
        <div class="tray">{reading}{move || files.remarks.get().into_iter().map(remark).collect_view()}</div>
    }
}

/// A button that opens the browser's chooser. `prepare` says what may be chosen.
fn chooser(
    label: &'static str,
    prepare: impl FnOnce(HtmlInputElement) + 'static,
    take: impl Fn(Vec<File>) + 'static,
) -> impl IntoView {
    let input = NodeRef::<html::Input>::new();
    input.on_load(prepare);
    let chosen = move |_| {
        if let Some(input) = input.get() {
            take(listed(input.files()));
            input.set_value("");
        }
    };
    view! {
        <input node_ref=input type="file" hidden on:change=chosen />
        <button class="small" on:click=move |_| input.get().into_iter().for_each(|input| input.click())>{label}</button>
    }
}

#[component]
pub fn Choose(label: &'static str, #[prop(optional)] as_earlier: bool) -> impl IntoView {
    let files = expect_context::<Files>();
    chooser(label, move |input| input.set_multiple(!as_earlier), move |chosen| files.send(chosen, as_earlier))
}

#[component]
pub fn ChooseFolder(label: &'static str) -> impl IntoView {
    let jobs = expect_context::<Jobs>();
    let send = move |chosen| jobs.send(std::future::ready(Ok(folder::of_chosen(chosen))));
    chooser(label, |input| input.set_webkitdirectory(true), send)
}

/// The open snapshots, but for the one that is shown.
#[component]
pub fn OpenFiles() -> impl IntoView {
    let (store, files) = (store(), expect_context::<Files>());
    let shown = Memo::new(move |_| Some(files.find(store.route.read().snapshot.as_ref()?)?.id));
    let others = Memo::new(move |_| {
        let open = files.open.get().and_then(Result::ok).unwrap_or_default();
        open.into_iter().filter(|one| Some(one.id) != shown.get()).collect::<Vec<_>>()
    });
    let row = move |snapshot: OpenSnapshot| {
        let name = files.label(&snapshot);
        let (link, report) = (StoredValue::new(FileLink::to(&snapshot)), snapshot.report);
        let alone = move || Route { snapshot: Some(link.get_value()), ..store.route.read().to(None) }.href();
        let compare = move |_| store.go_to(Route { against: Some(link.get_value()), ..store.route.get_untracked() });
        let can_compare = move || shown.get().is_some() && store.route.read().against != Some(link.get_value());
        let traced = report.devices.iter().filter(|device| device.has_timeline());
        let peak = traced
            .map(|device| device.peak_bytes)
            .max()
            .map_or("no trace".into(), |bytes| format!("peak {}", size(bytes)));
        let label = format!("Compare with {name}");
        view! {
            <li>
                <a href=alone>{name}</a>
                {report.findings.first().map(|finding| view! { <span class="tag alarm">{finding.title()}</span> })}
                <small>{format!("{} · {peak}", count(report.devices.len(), "GPU"))}</small>
                <Show when=can_compare><button class="small" aria-label=label.clone() on:click=compare>"Compare"</button></Show>
            </li>
        }
    };
    view! {
        <Show when=move || !others.read().is_empty()>
            <section class="card files">
                <header><h2>{move || if shown.get().is_some() { "Other open snapshots" } else { "Open snapshots" }}</h2></header>
                <ul>{move || others.get().into_iter().map(row).collect_view()}</ul>
            </section>
        </Show>
    }
}
