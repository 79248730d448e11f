//! Mounts the interface as JupyterLab's sidebar, and keeps the status bar current.

use leptos::prelude::*;
use vramscope_analysis::stream::host_state::HostState;
use vramscope_protocol::{process::Process, process_id::ProcessId, text::size};
use wasm_bindgen::prelude::*;

use crate::{
    feed,
    lab::{Lab, LabState, Sidebar},
    route::{Route, Source},
    store::{Connection, Store, tab_storage},
    views,
};

/// The status bar's text, level and tooltip. The level is that of the fullest GPU that the notebook uses.
fn status(host_state: &HostState, lab_state: &LabState) -> Option<(String, &'static str, String)> {
    let notebook =
        lab_state.active.as_ref().filter(|notebook| notebook.kernel.is_some() && !host_state.devices.is_empty())?;
    let process = notebook.process(host_state);
    let bytes = size(process.map_or(0, Process::known_bytes));
    let ledgers = process.map_or(&[][..], |process| &process.memory);
    let used = host_state.devices.iter().filter(|device| ledgers.iter().any(|ledger| ledger.uuid == device.uuid));
    let fills = used.filter_map(|d| Some((100.0 * d.used_bytes? as f64 / d.total_bytes? as f64, d.device)));
    let fullest = fills.max_by(|a, b| a.0.total_cmp(&b.0));
    let level = match fullest {
        Some((percent, _)) if percent >= lab_state.danger_percent => "danger",
        Some((percent, _)) if percent >= lab_state.warning_percent => "warning",
        _ => "",
    };
    let fill = fullest.map_or(String::new(), |(percent, index)| format!(" GPU {index} is {percent:.0}% full."));
    // The colour is not the only sign.
    let alarm =
        fullest.filter(|_| !level.is_empty()).map_or(String::new(), |(percent, _)| format!(" · {percent:.0}% full"));
    Some((format!("GPU {bytes}{alarm}"), level, format!("{} holds {bytes}.{fill}", notebook.name)))
}

/// Each kernel keeps its view, also after a reload, since the chosen device limits what its buttons and commands touch.
fn follow_active_kernel(store: Store, sidebar: Sidebar) {
    let key = |process: ProcessId| format!("vramscope-view-{process}");
    Effect::new(move || {
        let process = sidebar.process.get();
        let kept = process.and_then(|id| tab_storage()?.get_item(&key(id)).ok()?).unwrap_or_default();
        store.route.set(Route { source: Some(Source::Live), process, ..Route::of_href(&kept) });
    });
    Effect::new(move || {
        let route = store.route.read();
        if let Some((storage, id)) = tab_storage().zip(route.process) {
            let _ = storage.set_item(&key(id), &route.href());
        }
    });
}

/// Mounts the sidebar in `element`. `base` is the dashboard's address, and `token` Jupyter's own, if it has one.
#[wasm_bindgen]
pub fn mount_sidebar(element: web_sys::HtmlElement, base: String, token: String, lab: Lab) -> Sidebar {
    let owner = Owner::new();
    let sidebar = owner.with(|| {
        let store = Store::new(element.clone(), base, true);
        let lab_state = RwSignal::new(LabState::default());
        let process = Memo::new(move |_| Some(lab_state.read().active.as_ref()?.process(&store.host_state.read())?.id));
        let sidebar = Sidebar { lab: StoredValue::new_local(lab), lab_state, process, pressed: RwSignal::new(None) };
        provide_context(sidebar);
        store.token.set(token);
        store.route.write().source = Some(Source::Live);
        let app = move || {
            feed::follow(store);
            follow_active_kernel(store, sidebar);
            let is_live = move || store.connection.get() == Connection::Live;
            let shown = Memo::new(move |_| status(&store.host_state.read(), &lab_state.read()).filter(|_| is_live()));
            Effect::new(move || {
                let (text, level, title) = shown.get().unwrap_or_default();
                sidebar.lab.read_value().show_status(&text, level, &title);
            });
            view! { <views::Panel sidebar /> }
        };
        mount_to(element, app).forget();
        sidebar
    });
    // It lives as long as JupyterLab's page.
    std::mem::forget(owner);
    sidebar
}
