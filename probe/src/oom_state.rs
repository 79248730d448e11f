//! What is remembered of out-of-memory errors between one and the next.

use std::{collections::VecDeque, path::PathBuf};

use vramscope_analysis::findings::oom::backoff::Backoff;
use vramscope_protocol::finding::Finding;

/// A process keeps its first file and its latest, so many in all.
const MAX_FILES: usize = 5;

/// The last error that was looked into.
#[derive(Clone)]
pub struct OomReport {
    pub finding: Finding,
    pub file: Option<PathBuf>,
    pub cells_started: u64,
}

#[derive(Default)]
pub struct OomState {
    pub backoff: Backoff,
    pub report: Option<OomReport>,
    /// No error has come since that report's.
    pub is_latest: bool,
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
