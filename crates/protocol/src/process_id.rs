//! A process's identity, which outlasts the reuse of its PID.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use utoipa::{
    PartialSchema, ToSchema,
    openapi::{RefOr, Schema},
};

use crate::{problem::Problem, text};

/// A PID with its start time, written `PID-START`, so that a reused PID is never hit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct ProcessId {
    pub pid: u32,
    /// In clock ticks since boot.
    pub start: u64,
}

impl ToSchema for ProcessId {}

impl PartialSchema for ProcessId {
    fn schema() -> RefOr<Schema> {
        String::schema()
    }
}

impl fmt::Display for ProcessId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}-{}", self.pid, self.start)
    }
}

impl FromStr for ProcessId {
    type Err = Problem;

    fn from_str(id: &str) -> Result<Self, Problem> {
        let parse =
            || id.split_once('-').and_then(|(a, b)| Some(Self { pid: a.parse().ok()?, start: b.parse().ok()? }));
        parse().ok_or_else(|| {
            Problem::not_found(format!(
                "{:?} is not a process id. Use the `id` field, not the PID, from /api/v1/processes.",
                text::clip(id, 60)
            ))
        })
    }
}

impl TryFrom<String> for ProcessId {
    type Error = Problem;

    fn try_from(id: String) -> Result<Self, Problem> {
        id.parse()
    }
}

impl From<ProcessId> for String {
    fn from(id: ProcessId) -> Self {
        id.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bare_pid_is_no_id() {
        assert_eq!("12-34".parse(), Ok(ProcessId { pid: 12, start: 34 }));
        assert_eq!("12".parse::<ProcessId>().unwrap_err().status, 404);
    }
}
