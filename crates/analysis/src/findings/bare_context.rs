//! A rank that holds a context, and nothing else, on another rank's GPU.

use vramscope_protocol::{
    MIB,
    finding::{Finding, FindingKind},
    ledger::Ledger,
    process::Process,
    text::size,
};

use super::Definition;

pub const DEFINITION: Definition =
    Definition { title: |_| "An unused context", line_intro: "The context was created", detect: Some(bare_contexts) };

/// A context with its loaded code stays below this. Without a probe, nothing else tells that it is bare.
const LARGEST_CONTEXT: u64 = 900 * MIB;

fn is_bare(ledger: &Ledger) -> bool {
    match ledger.cached_bytes {
        Some(_) => ledger.libraries.is_empty() && ledger.unclaimed_bytes.unwrap_or(0) < 16 * MIB,
        None => ledger.total_bytes.is_some_and(|total| total < LARGEST_CONTEXT),
    }
}

/// The contexts that a rank holds, beside its own GPU, on those where its fellows work.
fn bare_contexts(process: &Process, all: &[Process]) -> Vec<Finding> {
    let works_on = |process: &Process, uuid: &str| process.memory.iter().any(|l| l.uuid == uuid && !is_bare(l));
    let Some((rank, parent)) = process.rank.zip(process.parent.as_ref()) else { return Vec::new() };
    let flag = |ledger: &Ledger| {
        let is_fellow = |other: &&Process| other.parent.as_ref().is_some_and(|its| its.pid == parent.pid);
        let owner = all.iter().filter(is_fellow).find(|other| works_on(other, &ledger.uuid))?.rank?;
        let doubt = if process.attached { "" } else { "probably " };
        Some(Finding {
            kind: FindingKind::BareContext,
            device: Some(ledger.device),
            uuid: Some(ledger.uuid.clone()),
            summary: format!(
                "Rank {rank} holds {} on GPU {}, which rank {owner} uses, {doubt}for an empty CUDA context.",
                size(ledger.known_bytes()),
                ledger.device
            ),
            advice: "Call `torch.cuda.set_device(local_rank)` before any other CUDA call, and give `torch.load` a \
                     `map_location`. The context is freed only when the process ends."
                .into(),
            ..Finding::default()
        })
    };
    let has_own = process.memory.iter().any(|ledger| !is_bare(ledger));
    process.memory.iter().filter(|ledger| has_own && is_bare(ledger)).filter_map(flag).collect()
}
