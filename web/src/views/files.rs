//! Files in and out: a snapshot that is dropped or chosen, and a live process that is saved as one.

use futures::channel::oneshot;
use gloo_net::http::Method;
use leptos::{ev, html, prelude::*, task::spawn_local};
use vramscope_protocol::{problem::Result, process_id::ProcessId, report::OpenSnapshot};
use wasm_bindgen::prelude::*;
use web_sys::{Blob, File, FileList, HtmlAnchorElement, ProgressEvent, Url, XmlHttpRequest};

use super::common::{prose, warning};
use crate::{
    api::{self, lost},
    route::Route,
    store::{Store, store},
};

/// The file that is being read, and how much of it has been, or why it was refused.
#[derive(Clone, Copy, Default)]
pub struct Upload(RwSignal<Option<(String, Result<f64>)>>);

/// `fetch` tells no progress. The server reads the file as it comes, so the upload's is the reading's.
async fn post(store: Store, file: &File, progress: impl Fn(f64) + 'static) -> Result<OpenSnapshot> {
    let request = XmlHttpRequest::new().map_err(lost)?;
    let (sender, ended) = oneshot::channel();
    request
        .open("POST", &store.url(&format!("snapshots?name={}", js_sys::encode_uri_component(&file.name()))))
        .map_err(lost)?;
    api::credentials(store).try_for_each(|(name, value)| request.set_request_header(name, &value)).map_err(lost)?;
    let moved =
        Closure::<dyn Fn(_)>::new(move |event: ProgressEvent| progress(event.loaded() / event.total().max(1.0)));
    request.upload().map_err(lost)?.set_onprogress(Some(moved.into_js_value().unchecked_ref()));
    request.set_onloadend(Some(Closure::once_into_js(move || _ = sender.send(())).unchecked_ref()));
    request.send_with_opt_blob(Some(file)).map_err(lost)?;
    ended.await.map_err(lost)?;
    let status = request.status().ok().filter(|status| *status != 0).ok_or_else(|| lost(()))?;
    api::interpret(status, &request.response_text().map_err(lost)?.unwrap_or_default())
}

impl Upload {
    /// Of two files, the later is shown against the earlier. With `as_earlier`, what is shown is set against this one.
    fn open(self, store: Store, files: Option<FileList>, as_earlier: bool) {
        let mut files: Vec<File> = files.iter().flat_map(|files| (0..2).filter_map(|at| files.get(at))).collect();
        files.sort_by(|a, b| b.last_modified().total_cmp(&a.last_modified()));
        spawn_local(async move {
            for (at, file) in files.iter().enumerate() {
                let name = file.name();
                let show = move |state| self.0.set(Some((name.clone(), state)));
                let report = show.clone();
                show(Ok(0.0));
                match post(store, file, move |share| report(Ok(share))).await {
                    Ok(opened) if as_earlier || at > 0 => store.route.write().against = Some(opened.id),
                    Ok(opened) => {
                        let route = Route { snapshot: Some(opened.id), ..store.route.read_untracked().to(None) };
                        let _ = window().location().set_hash(&route.href());
                        store.route.set(route);
                    }
                    Err(problem) => return show(Err(problem)),
                }
                self.0.set(None);
            }
        });
    }
}

/// Takes a drop anywhere on the page, and shows how the reading goes.
#[component]
pub fn DropZone() -> impl IntoView {
    let store = store();
    let upload = expect_context::<Upload>();
    let is_over = RwSignal::new(false);
    let has_files =
        |event: &ev::DragEvent| event.data_transfer().is_some_and(|data| data.types().includes(&"Files".into(), 0));
    window_event_listener(ev::dragover, move |event| {
        if has_files(&event) {
            event.prevent_default();
            is_over.set(true);
        }
    });
    window_event_listener(ev::dragleave, move |_| is_over.set(false));
    window_event_listener(ev::drop, move |event| {
        if has_files(&event) {
            event.prevent_default();
            is_over.set(false);
            upload.open(store, event.data_transfer().and_then(|data| data.files()), false);
        }
    });
    let state = move || {
        Some(match upload.0.get()? {
            (name, Ok(share)) => {
                view! { <p class="notice reading" role="status">{format!("Reading {name}")}<progress value=(share < 1.0).then_some(share) /></p> }.into_any()
            }
            (_, Err(problem)) => view! {
                <p class="notice warning waiting" role="alert"><span>{prose(&problem.detail)}</span><button on:click=move |_| upload.0.set(None)>"Dismiss"</button></p>
            }
            .into_any(),
        })
    };
    view! { <Show when=move || is_over.get()><div class="dropping">"Drop a PyTorch snapshot to open it"</div></Show>{state} }
}

#[component]
pub fn Choose(label: &'static str, #[prop(optional)] as_earlier: bool) -> impl IntoView {
    let store = store();
    let upload = expect_context::<Upload>();
    let input = NodeRef::<html::Input>::new();
    let chosen = move |_| {
        if let Some(input) = input.get() {
            upload.open(store, input.files(), as_earlier);
            input.set_value("");
        }
    };
    view! {
        <input node_ref=input type="file" hidden on:change=chosen />
        <button class="small" on:click=move |_| input.get().into_iter().for_each(|input| input.click())>{label}</button>
    }
}

async fn download(store: Store, id: ProcessId) -> Result<()> {
    let response = api::send(store, Method::GET, &format!("processes/{id}/snapshot"), None).await?;
    if !response.ok() {
        return api::interpret(response.status(), &response.text().await.map_err(lost)?);
    }
    let bytes = js_sys::Uint8Array::from(&*response.binary().await.map_err(lost)?);
    let url = Blob::new_with_u8_array_sequence(&js_sys::Array::of1(&bytes))
        .and_then(|blob| Url::create_object_url_with_blob(&blob))
        .map_err(lost)?;
    let link: HtmlAnchorElement = document().create_element("a").map_err(lost)?.unchecked_into();
    link.set_href(&url);
    link.set_download(&format!("snapshot-{}.pickle", id.pid));
    link.click();
    Url::revoke_object_url(&url).map_err(lost)
}

#[component]
pub fn Save(id: ProcessId) -> impl IntoView {
    let (store, is_busy, trouble) = (store(), RwSignal::new(false), RwSignal::new(None));
    let save = move |_| {
        is_busy.set(true);
        spawn_local(async move {
            trouble.try_set(download(store, id).await.err());
            is_busy.try_set(false);
        });
    };
    view! {
        <button class="link" disabled=is_busy title="PyTorch's own tools read it too" on:click=save>"Save as a snapshot"</button>
        {move || trouble.get().map(|problem| warning(&problem.detail))}
    }
}
