//! Remarks on a process whose figures are not all there.

use vramscope_protocol::{
    Time,
    ledger::Ledger,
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

/// When a front end last asked a probe for details, and the process's ledgers at that moment.
#[derive(Clone, Default)]
pub struct LastRequest {
    pub time: Time,
    pub memory: Vec<Ledger>,
}

impl LastRequest {
    /// Whether the memory has changed since then and the program now rests, so that asking again disturbs no work.
    /// It compares ledgers, because `idle_since` can miss work as brief as freeing a tensor.
    pub fn may_be_repeated(&self, process: &Process, now: Time) -> bool {
        let is_resting = process.idle_since.is_some_and(|since| now - since.max(self.time) >= LEAST_IDLE_SECONDS);
        is_resting && process.memory != self.memory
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

    fn how_to_attach(&self) -> String {
        let restart =
            if self.kind == ProcessKind::Notebook { "" } else { ", or start it with `vramscope run -- COMMAND`" };
        format!("Run `vramscope attach {}`{restart}.", self.pid)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_is_repeated_only_for_changed_memory_at_rest_and_not_at_once() {
        let memory = |bytes| vec![Ledger { in_use_bytes: Some(bytes), ..Ledger::default() }];
        let last = LastRequest { time: 100.0, memory: memory(9) };
        let is_due = |bytes, idle_since, now| {
            last.may_be_repeated(&Process { memory: memory(bytes), idle_since, ..Process::default() }, now)
        };
        assert!(is_due(5, Some(50.0), 105.0) && is_due(5, Some(110.0), 115.0));
        assert!(!is_due(9, Some(110.0), 900.0) && !is_due(5, None, 900.0));
        assert!(!is_due(5, Some(50.0), 104.0) && !is_due(5, Some(110.0), 114.0));
    }
}
