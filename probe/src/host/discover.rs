//! Finds probes' sockets. A socket's name is only a hint: the kernel says whose it is once it is connected.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use rustix::process::geteuid;

use crate::rundir;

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

/// The sockets in `directory`, unless it is a link or someone other than its owner could have planted them.
pub fn sockets(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    use std::os::unix::fs::FileTypeExt;
    let is_private = fs::symlink_metadata(directory).is_ok_and(|found| {
        found.is_dir() && found.mode() & 0o022 == 0 && (geteuid().is_root() || found.uid() == geteuid().as_raw())
    });
    let entries = is_private.then(|| fs::read_dir(directory).ok()).flatten().into_iter().flatten().flatten();
    let sockets =
        entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_socket())).map(|entry| entry.path());
    sockets.filter(|path| path.extension().is_some_and(|ending| ending == "sock"))
}

/// Removes a socket that refused a connection, if its process has died without doing so.
pub fn sweep(socket: &Path) {
    let owner = socket.file_stem().and_then(|name| name.to_str()?.parse().ok());
    if owner.is_some_and(|id| !crate::is_alive(id)) && socket.parent() == Some(&rundir::path()) {
        let _ = fs::remove_file(socket);
    }
}
