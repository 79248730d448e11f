//! Where this user's lasting files are: history, and the evidence of out-of-memory errors.

use std::{
    env,
    fs::{self, DirBuilder},
    io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use rustix::process::geteuid;

/// Where the systemd service keeps its files. Root's commands share its history and its log.
const SERVICES: &str = "/var/lib/vramscope";
/// A few days of failures in a sweep. The oldest go.
const MAX_EVIDENCE: usize = 100;

pub fn path() -> PathBuf {
    let variable =
        |name| env::var_os(name).filter(|path| !path.is_empty()).and_then(|path| std::path::absolute(path).ok());
    let state = || variable("XDG_STATE_HOME").or_else(|| Some(env::home_dir()?.join(".local/state")));
    let is_roots = geteuid().is_root() && variable("XDG_STATE_HOME").is_none();
    let services = || Some(PathBuf::from(SERVICES)).filter(|folder| is_roots && folder.is_dir());
    variable("VRAMSCOPE_DATA_DIR")
        .or_else(services)
        .or_else(|| Some(state()?.join("vramscope")))
        .unwrap_or_else(crate::rundir::path)
}

pub fn make(directory: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(directory)
}

/// In order of preference. A job's home may be missing or read-only, and its run directory is not.
pub fn evidence_directories() -> [PathBuf; 2] {
    [path().join("oom"), crate::rundir::path().join("oom")]
}

/// Oldest first, as a file's name starts with its time.
pub fn evidence() -> Vec<PathBuf> {
    let entries = evidence_directories().into_iter().flat_map(fs::read_dir).flatten().flatten();
    let is_evidence = |name: &str| name.starts_with("oom-") && name.ends_with(".jsonl");
    let mut files: Vec<_> = entries.filter(|entry| entry.file_name().to_str().is_some_and(is_evidence)).collect();
    files.sort_by_key(fs::DirEntry::file_name);
    files.iter().map(fs::DirEntry::path).collect()
}

pub fn prune_evidence() {
    for file in evidence().iter().rev().skip(MAX_EVIDENCE) {
        let _ = fs::remove_file(file);
    }
}
