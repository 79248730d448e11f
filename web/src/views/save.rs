//! Saves a live process as a snapshot.

use gloo_net::http::Method;
use leptos::{prelude::*, task::spawn_local};
use vramscope_protocol::{problem::Result, process_id::ProcessId};
use wasm_bindgen::prelude::*;
use web_sys::{Blob, HtmlAnchorElement, Url};

use super::common::warning;
use crate::{
    api::{self, lost},
    store::{Store, store},
};

async fn download(store: Store, id: ProcessId) -> Result<()> {
    let response = api::send(store, Method::GET, &format!("processes/{id}/snapshot"), None, None).await?;
    if !response.ok() {
        return api::interpret(store, response.status(), &response.text().await.map_err(lost)?);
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
        <button class="link" disabled=is_busy title="PyTorch's own tools can also read the snapshot" on:click=save>"Save as a snapshot"</button>
        {move || trouble.get().map(|problem| warning(&problem.detail))}
    }
}
