//! What a snapshot or a recording comes to: each device's figures, and the findings.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    Time,
    finding::Finding,
    lines::Line,
    map::Segment,
    peak::{Parts, Phase},
    timeline::Point,
};

/// At the end, but for the peak. In a recording it is the sum over the processes, and null where none had a probe.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct DeviceReport {
    pub device: u32,
    pub reserved_bytes: Option<u64>,
    pub in_use_bytes: Option<u64>,
    pub cached_bytes: Option<u64>,
    pub stranded_bytes: Option<u64>,
    /// The most that was in use or outside allocators. A process whose rows are unknown counts with its total.
    pub peak_bytes: u64,
    /// The most that the peak can have been. Null where nothing bounds it, and `peak_bytes` is then a lower bound.
    #[serde(default)]
    pub peak_ceiling_bytes: Option<u64>,
    /// False where it is too short for a leak to have shown.
    #[serde(default)]
    pub can_tell_leaks: bool,
    /// Null in a snapshot from a version that kept no times. Each event then counts as a second.
    pub start_time: Option<Time>,
    pub seconds: f64,
    /// The rest is for snapshots, but for `lines`.
    pub peak_event: u32,
    pub peak_seconds: f64,
    pub event_count: u32,
    pub allocation_count: usize,
    pub peak_lines: Vec<Line>,
    pub lines: Vec<Line>,
    /// What the memory at the peak was for. Null where the trace has no stacks of a model.
    #[serde(default)]
    pub peak_parts: Option<Parts>,
    #[serde(default)]
    pub peak_phase: Option<Phase>,
    /// What `record_function` has named. The highest peak comes first.
    #[serde(default)]
    pub phases: Vec<NamedPhase>,
    /// False where no memory was seen over time.
    #[serde(skip)]
    pub can_tell_peak: bool,
    /// For the HTML form.
    #[serde(skip)]
    pub timeline: Vec<Point>,
    #[serde(skip)]
    pub segments: Vec<Segment>,
}

/// All the stretches of a trace that have one name.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct NamedPhase {
    pub name: String,
    pub count: usize,
    /// The most that was in use in any of them.
    pub peak_bytes: u64,
    /// The start and the end of each of the last hundred, in seconds since the first event.
    #[schema(value_type = Vec<Vec<f64>>)]
    pub spans: Vec<(f64, f64)>,
}

/// How much more one line holds than it does in another file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct LineChange {
    pub line: Option<String>,
    pub change_bytes: i64,
    pub peak_change_bytes: i64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Report {
    /// The file's.
    pub name: String,
    pub devices: Vec<DeviceReport>,
    pub findings: Vec<Finding>,
    pub notes: Vec<String>,
    /// The file ends in the middle, as when its recorder was killed.
    #[serde(skip)]
    pub is_cut_short: bool,
    /// Against another file, largest first.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub changes: Option<Vec<LineChange>>,
    /// That file's name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub against: Option<String>,
}

/// A snapshot that a server has open.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct OpenSnapshot {
    /// It counts from 1 in each run of the server.
    pub id: u32,
    /// It follows from the file's unpacked bytes, so it names the same file in any run. Routes take it in place of `id`.
    #[serde(default)]
    pub checksum: String,
    #[serde(flatten)]
    pub report: Report,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct OpenSnapshots {
    pub snapshots: Vec<OpenSnapshot>,
}

/// What a file turned out to be.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum OpenedFile {
    Snapshot(OpenSnapshot),
    /// The verdict on the error in it.
    Log(Box<Finding>),
}

impl DeviceReport {
    /// False for a snapshot with no trace, which shows neither its peak nor its leaks.
    pub fn has_timeline(&self) -> bool {
        self.event_count > 0 || self.start_time.is_some()
    }
}

/// A device just after one event of its trace.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Moment {
    /// 0 is before the first.
    pub event: u32,
    pub what: String,
    /// Its time is in seconds since the first event.
    pub figures: Point,
    #[serde(default)]
    pub parts: Option<Parts>,
    pub lines: Vec<Line>,
    pub segments: Vec<Segment>,
}
