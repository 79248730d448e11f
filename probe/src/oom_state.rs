//! What is remembered of out-of-memory errors between one and the next.

use std::{
    collections::VecDeque,
    path::PathBuf,
    time::{Duration, Instant},
};

use vramscope_protocol::finding::Finding;

/// The last error that was looked into.
#[derive(Clone)]
pub struct OomReport {
    pub finding: Finding,
    pub file: Option<PathBuf>,
    pub cells_started: u64,
}

#[derive(Default)]
pub struct OomState {
    /// When the next caught error may be looked into, and the pause that led there.
    pub pause: Option<(Instant, Duration)>,
    pub report: Option<OomReport>,
    /// No error has come since that report's.
    pub is_latest: bool,
    pub files: VecDeque<PathBuf>,
}

impl OomState {
    pub(crate) fn wants_holders(&self) -> bool {
        self.report.is_some()
    }
}
