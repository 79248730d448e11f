//! What the sidebar and JupyterLab tell each other. The other side of these types is notebook-ext/src/page.ts.

use leptos::prelude::*;
use serde::Deserialize;
use vramscope_analysis::{actions::ActionInfo, names::distinct_names, stream::host_state::HostState};
use vramscope_protocol::{action_kind::ActionKind, event::EventKind, process::Process, process_id::ProcessId};
use wasm_bindgen::prelude::*;

use crate::store::change;

#[wasm_bindgen]
extern "C" {
    pub type Lab;

    #[wasm_bindgen(method, js_name = showStatus)]
    pub(crate) fn show_status(this: &Lab, text: &str, level: &str, title: &str);
    #[wasm_bindgen(method, js_name = showNotebook)]
    fn show_notebook(this: &Lab, kernel: &str);
    #[wasm_bindgen(method, js_name = showCell)]
    fn show_cell(this: &Lab, id: Option<String>, count: Option<f64>);
    #[wasm_bindgen(method, js_name = firstLine)]
    fn first_line(this: &Lab, id: Option<String>, count: Option<f64>) -> Option<String>;
}

/// A notebook or a console.
#[derive(Clone, PartialEq, Deserialize)]
pub struct Notebook {
    pub kernel: Option<String>,
    /// JupyterLab gives a notebook's whole path, and `shorten_names` cuts that.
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
    pub(crate) warning_percent: f64,
    pub(crate) danger_percent: f64,
}

impl LabState {
    fn shorten_names(mut self) -> Self {
        let all: Vec<_> = self.notebooks.iter_mut().chain(&mut self.active).collect();
        let paths: Vec<_> = all.iter().map(|notebook| notebook.name.as_str()).collect();
        let names: Vec<String> = distinct_names(&paths).into_iter().map(Into::into).collect();
        for (notebook, name) in all.into_iter().zip(names) {
            notebook.name = name;
        }
        self
    }
}

/// Views find it in their context, and only in the sidebar.
#[wasm_bindgen]
#[derive(Clone, Copy)]
pub struct Sidebar {
    pub(crate) lab: StoredValue<Lab, LocalStorage>,
    pub(crate) lab_state: RwSignal<LabState>,
    /// The kernel of the active notebook or console.
    pub(crate) process: Memo<Option<ProcessId>>,
    /// A command of the palette, until the view of the process that it is for takes it. A kernel with no probe and
    /// no GPU memory is no listed process.
    pub(crate) pressed: RwSignal<Option<(Option<ProcessId>, ActionKind)>>,
}

#[wasm_bindgen]
impl Sidebar {
    pub fn show(&self, lab_state: &str) -> Result<(), JsError> {
        change(self.lab_state, serde_json::from_str::<LabState>(lab_state)?.shorten_names());
        Ok(())
    }

    pub fn actions(&self) -> Result<String, JsError> {
        let buttons = ActionKind::ALL.into_iter().filter(|action| !action.takes_holders());
        Ok(serde_json::to_string(&buttons.map(|action| (action.command(), action.label())).collect::<Vec<_>>())?)
    }

    pub fn press(&self, command: &str) {
        let action = ActionKind::ALL.into_iter().find(|action| action.command() == command);
        self.pressed.set(action.map(|action| (self.process.get_untracked(), action)));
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
