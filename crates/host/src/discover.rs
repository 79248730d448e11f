//! Finds probes' sockets. A socket's name is only a hint: the kernel says whose it is once it is connected.

use std::{
    fs,
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::{Path, PathBuf},
};

use rustix::process::geteuid;
use vramscope_protocol::process_id::ProcessId;
use vramscope_system::{idle_note, park_note, rundir};

/// The run directories that this user may look in: their own or, for root, everyone's.
pub fn directories() -> Vec<PathBuf> {
    match rundir::chosen() {
        None if geteuid().is_root() => under(Path::new("/tmp")),
        _ => vec![rundir::path()],
    }
}

/// The run directories of a process that has another /tmp than ours, as in a container.
pub fn container_directories(pid: u32) -> Vec<PathBuf> {
    let theirs = PathBuf::from(format!("/proc/{pid}/root/tmp"));
    let identity = |path: &Path| fs::metadata(path).ok().map(|found| (found.dev(), found.ino()));
    if identity(&theirs).is_some_and(|tmp| Some(tmp) != identity(Path::new("/tmp"))) {
        under(&theirs)
    } else {
        Vec::new()
    }
}

fn under(tmp: &Path) -> Vec<PathBuf> {
    let is_ours = |name: &str| name.strip_prefix(rundir::PREFIX).is_some_and(|uid| uid.parse::<u32>().is_ok());
    let entries = fs::read_dir(tmp).into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_name().to_str().is_some_and(is_ours)).map(|entry| entry.path()).collect()
}

/// The sockets and the notes in `directory`, unless it is a link or someone other than its user could have planted them.
pub fn entries(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    // In a container the name has the user's number as it is there.
    let named =
        directory.to_str().and_then(|path| path.strip_prefix("/tmp/")?.strip_prefix(rundir::PREFIX)?.parse().ok());
    let is_private = fs::symlink_metadata(directory).is_ok_and(|found| {
        let user = if geteuid().is_root() { named.unwrap_or(found.uid()) } else { geteuid().as_raw() };
        found.is_dir() && found.mode() & 0o022 == 0 && found.uid() == user
    });
    let entries = is_private.then(|| fs::read_dir(directory).ok()).flatten().into_iter().flatten().flatten();
    let is_known = |entry: &fs::DirEntry| {
        let (path, kind) = (entry.path(), entry.file_type());
        kind.is_ok_and(
            |kind| if is_note(&path) { kind.is_file() } else { kind.is_socket() && has_ending(&path, "sock") },
        )
    };
    entries.filter(is_known).map(|entry| entry.path())
}

fn has_ending(path: &Path, ending: &str) -> bool {
    path.extension().is_some_and(|found| found == ending)
}

pub fn is_note(path: &Path) -> bool {
    has_ending(path, park_note::ENDING)
}

pub fn process_of(entry: &Path) -> Option<ProcessId> {
    entry.file_stem()?.to_str()?.parse().ok()
}

/// Removes a note, or a socket that refused a connection, if its process has died without doing so.
pub fn sweep(entry: &Path) {
    if process_of(entry).is_some_and(|id| !vramscope_system::is_alive(id)) && entry.parent() == Some(&rundir::path()) {
        let _ = fs::remove_file(entry);
        idle_note::write(&idle_note::beside(entry), None);
    }
}
