//! Findings: something that is wrong, the figures behind it, and its cure.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    MIB, Time,
    host::Process,
    ledger::{Ledger, Row},
    text::{size, span},
};

/// A context with its loaded code stays below this. Without a probe, nothing else tells that it is bare.
const LARGEST_CONTEXT: u64 = 900 * MIB;

pub const LEAK_ADVICE: &str =
    "Something keeps what each step allocates, such as a list of outputs or a loss that is not detached.";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum FindingKind {
    Leak,
    Oom,
    /// A rank holds a context, and nothing else, on another rank's GPU.
    BareContext,
    /// A forked worker keeps the memory of a process that has ended.
    Leftover,
    #[default]
    #[serde(other)]
    Other,
}

/// Why a request for memory failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// There was enough free memory, in pieces or pools that the request could not use.
    Fragmentation,
    /// Other processes held the room.
    Neighbour,
    Leak,
    /// The program's own data filled the GPU, or its limit.
    LiveData,
    /// The request alone would not have fitted.
    TooLarge,
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Finding {
    pub kind: FindingKind,
    pub time: Option<Time>,
    /// In a snapshot, its place in the trace.
    pub event: Option<u32>,
    pub device: Option<u32>,
    pub uuid: Option<String>,
    /// What is wrong, with its figures.
    pub summary: String,
    /// The action or the setting that cures it.
    pub advice: String,
    /// The user's line of code that allocated it, where stacks were recorded.
    pub line: Option<String>,
    /// For an out-of-memory error, as are the next two.
    pub cause: Option<Cause>,
    pub requested_bytes: Option<u64>,
    /// The file that `vramscope open` shows.
    pub evidence: Option<String>,
    /// For a leak, as are the next two.
    pub growth_per_minute_bytes: Option<u64>,
    pub full_in_seconds: Option<u64>,
    /// The ledger row that grows. Without a probe it is unknown.
    pub row: Option<Row>,
}

impl Finding {
    pub fn title(&self) -> &'static str {
        match (self.kind, self.cause) {
            (FindingKind::Leak, _) => "Leak",
            (FindingKind::BareContext, _) => "A bare context",
            (FindingKind::Leftover, _) => "A leftover worker",
            (FindingKind::Other, _) => "A finding from a newer version",
            (_, Some(Cause::Fragmentation)) => "Out of memory: fragmentation",
            (_, Some(Cause::Neighbour)) => "Out of memory: a neighbour holds the room",
            (_, Some(Cause::Leak)) => "Out of memory: a leak",
            (_, Some(Cause::LiveData)) => "Out of memory: full of live data",
            (_, Some(Cause::TooLarge)) => "Out of memory: the request is too large",
            (_, Some(Cause::Unknown) | None) => "Out of memory: cause unknown",
        }
    }

    /// The summary, and the line where it is known.
    pub fn account(&self) -> String {
        let verb = if self.kind == FindingKind::Leak { "It is allocated" } else { "It was asked for" };
        self.line.as_ref().map_or(self.summary.clone(), |line| format!("{} {verb} at `{line}`.", self.summary))
    }

    pub fn leftover(pid: u32) -> Self {
        Self {
            kind: FindingKind::Leftover,
            summary: "It was forked from a process that has ended, and keeps that one's GPU memory, which shows as \
                      unattributed."
                .into(),
            advice: format!("`vramscope kill {pid}` ends it. The memory returns when the last such worker has gone."),
            ..Self::default()
        }
    }

    /// A leak in `row` of that ledger, on a device that has `free_bytes` left.
    pub fn leak(ledger: &Ledger, row: Option<Row>, bytes_per_second: f64, free_bytes: Option<u64>) -> Self {
        let subject = match row {
            Some(Row::InUse) => "Memory in use",
            Some(Row::Context) => "The context",
            Some(_) => "Unclaimed memory",
            None => "Its memory",
        };
        let advice = match row {
            Some(Row::InUse) => &format!(
                "{LEAK_ADVICE} `vramscope holders PID --growth 5s` names the holder, and recording stacks names the line."
            ),
            Some(Row::Context) => "Look for kernels, graphs, streams or library handles that each step makes anew.",
            Some(_) => "No known library owns it. Look for a cudaMalloc, a handle or a plan that is never freed.",
            None => {
                "Without a probe, a cache that grows steadily looks the same. Start it with `vramscope run` to tell."
            }
        };
        let available = free_bytes.map(|free| free + ledger.cached_bytes.unwrap_or(0));
        let full_in_seconds = available.map(|available| (available as f64 / bytes_per_second) as u64);
        let outlook =
            full_in_seconds.map_or(String::new(), |left| format!("; the GPU is full in {}", span(left as f64)));
        let growth = (60.0 * bytes_per_second) as u64;
        Self {
            kind: FindingKind::Leak,
            device: Some(ledger.device),
            uuid: Some(ledger.uuid.clone()),
            summary: format!("{subject} grows {} a minute{outlook}.", size(growth)),
            advice: advice.into(),
            growth_per_minute_bytes: Some(growth),
            full_in_seconds,
            row,
            ..Self::default()
        }
    }
}

fn is_bare(ledger: &Ledger) -> bool {
    match ledger.cached_bytes {
        Some(_) => ledger.libraries.is_empty() && ledger.unclaimed_bytes.unwrap_or(0) < 16 * MIB,
        None => ledger.total_bytes.is_some_and(|total| total < LARGEST_CONTEXT),
    }
}

/// The contexts that a rank holds, beside its own GPU, on those where its fellows work.
pub fn bare_contexts(process: &Process, all: &[Process]) -> Vec<Finding> {
    let works_on = |process: &Process, uuid: &str| process.memory.iter().any(|l| l.uuid == uuid && !is_bare(l));
    let Some((rank, parent)) = process.rank.zip(process.parent.as_ref()) else { return Vec::new() };
    let flag = |ledger: &Ledger| {
        let is_fellow = |other: &&Process| other.parent.as_ref().is_some_and(|its| its.pid == parent.pid);
        let owner = all.iter().filter(is_fellow).find(|other| works_on(other, &ledger.uuid))?.rank?;
        Some(Finding {
            kind: FindingKind::BareContext,
            device: Some(ledger.device),
            uuid: Some(ledger.uuid.clone()),
            summary: format!(
                "Rank {rank} holds {} on GPU {}, where rank {owner} works, for a context with nothing in it.",
                size(ledger.known_bytes()),
                ledger.device
            ),
            advice: "Call `torch.cuda.set_device(local_rank)` before any other CUDA call, and give `torch.load` a \
                     `map_location`. It goes only when the process ends."
                .into(),
            ..Finding::default()
        })
    };
    let has_own = process.memory.iter().any(|ledger| !is_bare(ledger));
    process.memory.iter().filter(|ledger| has_own && is_bare(ledger)).filter_map(flag).collect()
}
