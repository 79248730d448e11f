//! Where probes listen: a directory that only its user can enter, with one socket, `PID-START.sock`, for each.

use std::{
    fs::{self, DirBuilder, File},
    io,
    os::{
        fd::AsRawFd,
        unix::fs::{DirBuilderExt, MetadataExt},
    },
    path::{Path, PathBuf},
};

use rustix::process::geteuid;
use vramscope_protocol::problem::{Problem, Result};

pub const VARIABLE: &str = "VRAMSCOPE_RUN_DIR";
pub const PREFIX: &str = "vramscope-";
/// The longest path that a socket address holds.
const MAX_SOCKET_PATH: usize = 107;

pub fn chosen() -> Option<PathBuf> {
    std::env::var_os(VARIABLE).filter(|path| !path.is_empty()).and_then(|path| std::path::absolute(path).ok())
}

/// This user's directory. It ignores TMPDIR and XDG_RUNTIME_DIR, on which cron, SSH and Jupyter disagree.
pub fn path() -> PathBuf {
    path_of(geteuid().as_raw())
}

/// Where the probe of that socket leaves its high-water marks for a recorder, as its program ends.
pub fn last_peaks(socket: &Path) -> PathBuf {
    socket.with_extension("peaks")
}

pub fn path_of(uid: u32) -> PathBuf {
    chosen().unwrap_or_else(|| format!("/tmp/{PREFIX}{uid}").into())
}

/// Creates `directory` if need be, and refuses one in which another user could plant or reach a socket.
pub fn prepare(directory: &Path) -> Result<()> {
    let shown = directory.display();
    let refuse = |why: String| Problem::forbidden(format!("{shown} {why}, or set {VARIABLE} to another directory."));
    let found = (DirBuilder::new().recursive(true).mode(0o700).create(directory))
        .and_then(|()| fs::symlink_metadata(directory))
        .map_err(|error| refuse(format!("cannot be created: {error}. Fix that error")))?;
    if !found.is_dir() {
        Err(refuse("is a link, which could be pointed elsewhere. Remove it".into()))
    } else if found.uid() != geteuid().as_raw() {
        Err(refuse(format!("belongs to user {}. Ask that user to remove it", found.uid())))
    } else if found.mode() & 0o022 != 0 {
        Err(refuse(format!("can be written by other users. Run `chmod 700 {shown}`")))
    } else if found.mode() & 0o077 != 0 {
        // A plain `mkdir` leaves it readable. Nobody else can have put anything in it, so it is safe to close.
        fs::set_permissions(directory, std::os::unix::fs::PermissionsExt::from_mode(0o700))
            .map_err(|error| refuse(format!("cannot be made private: {error}. Run `chmod 700 {shown}`")))
    } else {
        Ok(())
    }
}

/// Calls `with` on a name for `socket` that fits in a socket address, however deep its directory is.
pub fn addressed<T>(socket: &Path, with: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    match (socket.parent(), socket.file_name()) {
        (Some(directory), Some(name)) if socket.as_os_str().len() > MAX_SOCKET_PATH => {
            let open = File::open(directory)?;
            with(&Path::new("/proc/thread-self/fd").join(open.as_raw_fd().to_string()).join(name))
        }
        _ => with(socket),
    }
}

/// Who is at the other end. Its PID is 0 if it is outside this PID namespace, which rustix's type for this cannot hold.
pub fn peer(socket: &impl AsRawFd) -> io::Result<libc::ucred> {
    let mut peer = libc::ucred { pid: 0, uid: u32::MAX, gid: u32::MAX };
    let mut length = size_of::<libc::ucred>() as u32;
    // SAFETY: it writes at most `length` bytes.
    let status = unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut length)
    };
    if status == 0 { Ok(peer) } else { Err(io::Error::last_os_error()) }
}
