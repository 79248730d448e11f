//! Remarks on a process whose figures are not all there.

use vramscope_protocol::process::{Process, ProcessKind};

/// What to tell the user about a process's probe.
pub trait ProcessText {
    /// Why its figures are late, missing or more than its total, although it has a probe.
    fn limitation(&self) -> Option<String>;
    /// What to tell someone who needs this process's probe and finds none.
    fn how_to_attach(&self) -> String;
}

impl ProcessText for Process {
    fn limitation(&self) -> Option<String> {
        let unknown = self.memory.iter().find_map(|ledger| ledger.unknown_reason.as_ref());
        let excess = self.memory.iter().filter_map(|ledger| Some(ledger.excess.as_ref()?.reason.clone()));
        let remarks: Vec<_> =
            unknown.map(|why| format!("Some rows are unknown. {why}")).into_iter().chain(excess).collect();
        // A held call blocks the probe too, and has a sentence of its own.
        self.probe_trouble
            .clone()
            .filter(|_| self.held_call().is_none())
            .or((!remarks.is_empty()).then(|| remarks.join(" ")))
    }

    fn how_to_attach(&self) -> String {
        let restart =
            if self.kind == ProcessKind::Notebook { "" } else { ", or start it with `vramscope run -- COMMAND`" };
        format!("Run `vramscope attach {}`{restart}.", self.pid)
    }
}
