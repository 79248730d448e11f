//! The interface as JupyterLab's sidebar. The other side of these types is notebook-ext/src/page.ts.

use leptos::prelude::*;
use serde::Deserialize;
use vramscope_analysis::{actions::ActionInfo, stream::host_state::HostState};
use vramscope_protocol::{
    action_kind::ActionKind, event::EventKind, process::Process, process_id::ProcessId, text::size,
};
use wasm_bindgen::prelude::*;

use crate::{
    feed,
    route::{Route, Source},
    store::{Connection, Store, change},
    views,
};

#[wasm_bindgen]
extern "C" {
    pub type Lab;

    #[wasm_bindgen(method, js_name = showStatus)]
    fn show_status(this: &Lab, text: &str, level: &str, title: &str);
    #[wasm_bindgen(method, js_name = showNotebook)]
    fn show_notebook(this: &Lab, kernel: &str);
    #[wasm_bindgen(method, js_name = showCell)]
    fn show_cell(this: &Lab, id: Option<String>, count: Option<f64>);
    #[wasm_bindgen(method, js_name = firstLine)]
    fn first_line(this: &Lab, id: Option<String>, count: Option<f64>) -> Option<String>;
}

#[derive(Clone, PartialEq, Deserialize)]
pub struct Notebook {
    pub kernel: Option<String>,
    pub name: String,
}

impl Notebook {
    pub fn process<'a>(&self, host_state: &'a HostState) -> Option<&'a Process> {
        let its = |process: &&Process| self.kernel.is_some() && process.kernel_id == self.kernel;
        // A launcher such as `conda run` has the kernel's id too, and started before it.
        host_state.processes.values().filter(its).max_by_key(|process| process.id.start)
    }
}

#[derive(Clone, Default, PartialEq, Deserialize)]
pub struct LabState {
    pub notebooks: Vec<Notebook>,
    pub active: Option<Notebook>,
    pub is_visible: bool,
    pub is_dark: bool,
    warning_percent: f64,
    danger_percent: f64,
}

/// Views find it in their context, and only in the sidebar.
#[wasm_bindgen]
#[derive(Clone, Copy)]
pub struct Sidebar {
    lab: StoredValue<Lab, LocalStorage>,
    pub(crate) lab_state: RwSignal<LabState>,
    /// The active notebook's kernel.
    pub(crate) process: Memo<Option<ProcessId>>,
    /// A command of the palette, until the process's view takes it.
    pub(crate) pressed: RwSignal<Option<ActionKind>>,
}

#[wasm_bindgen]
impl Sidebar {
    pub fn show(&self, lab_state: &str) -> Result<(), JsError> {
        change(self.lab_state, serde_json::from_str(lab_state)?);
        Ok(())
    }

    pub fn actions(&self) -> Result<String, JsError> {
        let buttons = ActionKind::ALL.into_iter().filter(|action| !action.takes_holders());
        Ok(serde_json::to_string(&buttons.map(|action| (action.command(), action.label())).collect::<Vec<_>>())?)
    }

    pub fn press(&self, command: &str) {
        let action = ActionKind::ALL.into_iter().find(|action| action.command() == command);
        self.pressed.set(action.filter(|_| self.process.get_untracked().is_some()));
    }
}

impl Sidebar {
    pub fn show_notebook(self, kernel: &str) {
        self.lab.read_value().show_notebook(kernel);
    }

    pub fn show_cell(self, cell: &EventKind) {
        if let EventKind::Cell { id, count, .. } = cell {
            self.lab.read_value().show_cell(id.clone(), count.map(|count| count as f64));
        }
    }

    pub fn first_line(self, cell: &EventKind) -> Option<String> {
        let EventKind::Cell { id, count, .. } = cell else { return None };
        self.lab.read_value().first_line(id.clone(), count.map(|count| count as f64))
    }
}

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
        let route = move |process| Route { source: Some(Source::Live), process, ..Route::default() };
        store.route.set(route(None));
        let app = move || {
            feed::follow(store);
            Effect::new(move || store.route.set(route(process.get())));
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
