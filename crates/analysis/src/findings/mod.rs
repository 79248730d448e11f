//! Findings: one module for each kind. `FindingKind`, in the protocol crate, lists them.

pub mod bare_context;
pub mod leak;
pub mod leftover;
pub mod oom;
pub mod outlook;
pub mod trend;

use vramscope_protocol::{
    finding::{Finding, FindingKind},
    process::Process,
};

/// All that the rest of the product needs to know about a kind of finding.
pub struct Definition {
    pub title: fn(&Finding) -> &'static str,
    /// The words that go before the user's line of code, as in "The memory is allocated".
    pub line_intro: &'static str,
    pub detect: Option<Detector>,
}

/// Judges one process among all of the host's. Kinds that take more than one sample to tell have none.
pub type Detector = fn(&Process, &[Process]) -> Vec<Finding>;

const UNKNOWN: Definition =
    Definition { title: |_| "A finding from a newer version", line_intro: "The memory was requested", detect: None };

pub fn definition_of(kind: FindingKind) -> &'static Definition {
    match kind {
        FindingKind::Leak => &leak::DEFINITION,
        FindingKind::Oom => &oom::DEFINITION,
        FindingKind::BareContext => &bare_context::DEFINITION,
        FindingKind::Leftover => &leftover::DEFINITION,
        FindingKind::Other => &UNKNOWN,
    }
}

/// What one sample of the host shows about `process`.
pub fn detect(process: &Process, all: &[Process]) -> Vec<Finding> {
    let detectors = FindingKind::ALL.iter().filter_map(|kind| definition_of(*kind).detect);
    detectors.flat_map(|detect| detect(process, all)).collect()
}
