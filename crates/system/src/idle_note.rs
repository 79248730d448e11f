//! The note by which a probe says that its process is idle, and how much cache it has.
//!
//! A refused allocation reads these notes to learn, with no socket and in microseconds, whether a rescue is worth trying.
//! A note may be a second old, so it never decides that a process is touched.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use vramscope_protocol::{Time, process_id::ProcessId, rescue::RescueSettings};

pub const ENDING: &str = "idle";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct IdleNote {
    pub since: Time,
    /// By the UUID of each GPU that the process uses.
    pub cached_bytes: BTreeMap<String, u64>,
}

pub fn beside(socket: &Path) -> PathBuf {
    socket.with_extension(ENDING)
}

/// `None` removes it. A reader that meets half a note passes over it.
pub fn write(path: &Path, note: Option<&IdleNote>) {
    let _ = match note {
        Some(note) => fs::write(path, serde_json::to_vec(note).unwrap_or_default()),
        None => fs::remove_file(path),
    };
}

/// Whether two UUIDs are one GPU's. The driver's own calls give a UUID with no prefix.
pub fn is_same_gpu(uuid: &str, wanted: Option<&str>) -> bool {
    wanted.is_none_or(|wanted| uuid.ends_with(wanted))
}

/// The running processes, other than `own`, that these settings may act on for that GPU. Each has its note.
pub fn candidates(
    directory: &Path,
    own: ProcessId,
    settings: &RescueSettings,
    uuid: Option<&str>,
) -> Vec<(ProcessId, IdleNote)> {
    let read = |entry: fs::DirEntry| {
        let id: ProcessId = entry.file_name().to_str()?.strip_suffix(ENDING)?.strip_suffix('.')?.parse().ok()?;
        let note: IdleNote = serde_json::from_slice(&fs::read(entry.path()).ok()?).ok()?;
        let cached = note.cached_bytes.iter().filter(|(gpu, _)| is_same_gpu(gpu, uuid)).map(|it| *it.1).max()?;
        if id == own || !settings.may_use(crate::now() - note.since, cached) {
            return None;
        }
        let stat = crate::stat(id.pid).filter(|stat| stat.starttime == id.start)?;
        (!matches!(stat.state, 'T' | 't')).then_some((id, note))
    };
    let mut found: Vec<_> = fs::read_dir(directory).into_iter().flatten().flatten().filter_map(read).collect();
    found.sort_by_key(|(id, _)| *id);
    found
}
