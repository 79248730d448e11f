//! What the files of a job's ranks come to.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Time, finding::Finding};

/// By what a rank's peak differs from the median rank's.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Difference {
    pub change_bytes: i64,
    /// The line or the holder that differs most, if the files show it.
    pub what: Option<String>,
    pub what_change_bytes: Option<i64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct RankReport {
    /// From its launcher's variables or from its file's name.
    pub rank: Option<u32>,
    pub host: Option<String>,
    pub pid: Option<u32>,
    /// The snapshot that matters most comes first.
    pub files: Vec<String>,
    pub peak_bytes: Option<u64>,
    /// The most that the peak can have been. Null where nothing bounds it, and `peak_bytes` is then a lower bound.
    pub peak_ceiling_bytes: Option<u64>,
    /// Its recording ends before the rank did.
    pub is_cut_short: bool,
    /// At the end.
    pub in_use_bytes: Option<u64>,
    /// Its last error, and when that was.
    pub failure: Option<Finding>,
    pub failure_time: Option<Time>,
    pub leak: Option<Finding>,
    pub can_tell_leaks: bool,
    pub difference: Option<Difference>,
    /// Why one of the rank's files could not be used.
    pub problem: Option<String>,
    /// The snapshot of its error, or else its latest.
    #[serde(skip)]
    pub snapshot_file: Option<String>,
    /// Its snapshot's checksum, where the page can open that. The snapshot is then the first of `files`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snapshot: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct PassedOver {
    pub file: String,
    /// It goes on from the file's name.
    pub reason: String,
    /// It could not be read, and may have had a rank's memory or error in it.
    pub may_matter: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct JobReport {
    pub ranks: Vec<RankReport>,
    /// Its place in `ranks`. Null where none ran out of memory, or where the files do not show which was first.
    pub first_failure: Option<usize>,
    /// How many ranks the job has at least, where the files show that the job has more than `ranks`.
    pub whole_size: Option<u32>,
    /// The files that were not used.
    pub passed_over: Vec<PassedOver>,
}

/// A job whose folder was sent to a server.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct OpenJob {
    /// The folder's.
    pub name: String,
    /// It follows from the report, so it names the same job in any run.
    pub checksum: String,
    pub report: JobReport,
}
