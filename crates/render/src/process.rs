//! Remarks on a process whose figures are not all there.

use vramscope_protocol::{
    Time,
    process::{Process, ProcessKind},
};

/// A script that uses next to no CPU seems idle for a moment, until its probe has seen its allocators move.
const LEAST_IDLE_SECONDS: f64 = 5.0;

/// Why a process has left the list. `subject` is like `PID 4121`.
pub fn departure(subject: &str, has_exited: bool) -> String {
    if has_exited {
        format!("{subject} has exited.")
    } else {
        format!("{subject} no longer holds GPU memory or has a probe. It may have exited.")
    }
}

/// What to tell the user about a process's probe.
pub trait ProcessText {
    /// Why its figures are late, missing or more than its total, although it has a probe.
    fn limitation(&self) -> Option<String>;
    /// What to tell someone who needs this process's probe and finds none.
    fn how_to_attach(&self) -> String;
    /// For how long it has been idle, once that is sure enough to show on a live screen.
    fn idle_seconds(&self, now: Time) -> Option<f64>;
    /// Whether it has worked after `time`, and is surely idle now.
    fn has_come_to_rest(&self, time: Time, now: Time) -> bool;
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

    fn idle_seconds(&self, now: Time) -> Option<f64> {
        Some(now - self.idle_since?).filter(|seconds| self.cell_running.is_some() || *seconds >= LEAST_IDLE_SECONDS)
    }

    fn has_come_to_rest(&self, time: Time, now: Time) -> bool {
        self.idle_since.is_some_and(|since| since > time && now - since >= LEAST_IDLE_SECONDS)
    }

    fn how_to_attach(&self) -> String {
        let restart =
            if self.kind == ProcessKind::Notebook { "" } else { ", or start it with `vramscope run -- COMMAND`" };
        format!("Run `vramscope attach {}`{restart}.", self.pid)
    }
}
