//! The format of the file that says that a process is parked.

use serde::{Deserialize, Serialize};

use crate::process::Parked;

pub const FORMAT_VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct Note {
    pub format_version: u32,
    #[serde(flatten)]
    pub parked: Parked,
}
