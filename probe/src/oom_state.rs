//! What is remembered of out-of-memory errors between one and the next.

use std::{collections::VecDeque, path::PathBuf};

use vramscope_analysis::{
    findings::oom::{Figures, backoff::Backoff, live::with_step},
    peaks::failure::FailedStep,
};
use vramscope_protocol::finding::{Cause, Finding};

/// A process keeps its first file and its latest, so many in all.
const MAX_FILES: usize = 5;

/// The last error that was looked into.
#[derive(Clone)]
pub struct OomReport {
    pub finding: Finding,
    pub figures: Figures,
    pub step: Option<FailedStep>,
    pub file: Option<PathBuf>,
    pub cells_started: u64,
}

impl OomReport {
    /// Judges the figures as they are now. The time and the place stay.
    pub fn judge(&mut self) {
        let Finding { time, uuid, line, evidence, .. } = std::mem::take(&mut self.finding);
        let finding = Finding { time, uuid, line, evidence, ..self.figures.judge() };
        let is_one_steps = finding.cause == Some(Cause::LiveData) && !self.figures.has_gathered();
        self.finding = match self.step.as_ref().filter(|_| is_one_steps) {
            Some(step) => with_step(finding, step, &self.figures),
            None => finding,
        };
    }
}

#[derive(Default)]
pub struct OomState {
    pub backoff: Backoff,
    pub report: Option<OomReport>,
    /// No error has come since that report's.
    pub is_latest: bool,
    /// How many errors PyTorch has raised.
    pub count: u64,
    /// The verdict on the last error whose holders were added.
    pub last: Option<(Finding, Figures)>,
    files: VecDeque<PathBuf>,
}

impl OomState {
    /// Returns the file that is now to be deleted, if there are too many.
    pub(crate) fn add_file(&mut self, file: PathBuf) -> Option<PathBuf> {
        self.files.push_back(file);
        if self.files.len() > MAX_FILES { self.files.remove(1) } else { None }
    }

    pub(crate) fn wants_holders(&self) -> bool {
        self.report.is_some()
    }
}
