//! The one user interface. It keeps a `HostState` from the record stream, live or replayed, and draws it.

#![forbid(unsafe_code)]

mod api;
mod charts;
mod feed;
mod files;
mod folder;
mod jobs;
mod lab;
mod local_time;
mod replay;
mod route;
mod sidebar;
mod store;
mod views;

pub use charts::Key;
use leptos::prelude::*;
use wasm_bindgen::prelude::*;

/// Mounts the dashboard in `element`. The API is looked for beside the page, so any proxy's prefix will do.
#[wasm_bindgen]
pub fn mount(element: web_sys::HtmlElement) {
    let measured = element.clone();
    let app = move || {
        let store = store::Store::new(measured, window().location().href().unwrap_or_default(), false);
        store.follow_address();
        feed::follow(store);
        view! { <views::Shell /> }
    };
    mount_to(element, app).forget();
}
