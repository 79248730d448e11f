//! The one error type that crosses a socket. Its detail names the cause, then the fix.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::advice::Tip;

/// An error, in the format of RFC 9457.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema, thiserror::Error)]
#[error("{detail}")]
pub struct Problem {
    /// The HTTP status.
    pub status: u16,
    pub title: String,
    /// The cause and the fix.
    pub detail: String,
    /// Set for the problems that a caller may want to wait out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub code: Option<ProblemCode>,
    /// Suggestions, which a front end writes after the detail.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tips: Vec<Tip>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ProblemCode {
    NoAnswer,
    NoRoom,
    OtherProtocol,
    #[serde(other)]
    Other,
}

pub type Result<T> = std::result::Result<T, Problem>;

impl Problem {
    pub fn new(status: u16, title: &str, detail: impl Into<String>) -> Self {
        Self { status, title: title.into(), detail: detail.into(), code: None, tips: Vec::new() }
    }

    pub fn with_tip(mut self, tip: Tip) -> Self {
        self.tips.push(tip);
        self
    }

    pub fn invalid(detail: impl Into<String>) -> Self {
        Self::new(400, "Invalid request", detail)
    }

    pub fn forbidden(detail: impl Into<String>) -> Self {
        Self::new(403, "No permission", detail)
    }

    pub fn not_found(detail: impl Into<String>) -> Self {
        Self::new(404, "Not found", detail)
    }

    /// The request is valid, but the process is in no state to serve it.
    pub fn refused(detail: impl Into<String>) -> Self {
        Self::new(409, "Not possible now", detail)
    }

    /// The probe is there, and did not answer in time. What it has accepted before still stands.
    pub fn no_answer(detail: impl Into<String>) -> Self {
        Self { code: Some(ProblemCode::NoAnswer), ..Self::new(409, "No answer", detail) }
    }

    pub fn is_no_answer(&self) -> bool {
        self.code == Some(ProblemCode::NoAnswer)
    }

    /// A parked process cannot wake until its GPU has more free memory.
    pub fn no_room(detail: impl Into<String>) -> Self {
        Self { code: Some(ProblemCode::NoRoom), ..Self::new(409, "No room", detail) }
    }

    pub fn is_no_room(&self) -> bool {
        self.code == Some(ProblemCode::NoRoom)
    }

    /// The process's probe is from a version that this one cannot use.
    pub fn other_protocol(detail: impl Into<String>) -> Self {
        Self { code: Some(ProblemCode::OtherProtocol), ..Self::refused(detail) }
    }

    pub fn is_not_found(&self) -> bool {
        self.status == 404
    }

    pub fn is_busy(&self) -> bool {
        self.title == Self::busy("").title
    }

    pub fn busy(detail: impl Into<String>) -> Self {
        Self::new(429, "Too many requests", detail)
    }
}
