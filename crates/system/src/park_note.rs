//! The note that says that a process is parked, and what it needs to wake. NVML forgets such a process.
//!
//! It is `PID-START.parked` in the owner's run directory. It is written before the driver is called and removed after
//! the last call, and whoever parks or wakes holds a lock on it. Root writes it into a directory that is another's, so
//! nothing here follows a link.

use std::{
    fs::{self, File},
    io::{self, ErrorKind, Read},
    os::unix::fs::{FileExt, MetadataExt, fchown, lchown},
    path::{Path, PathBuf},
};

use rustix::{
    fs::{Mode, OFlags, open, openat},
    process::geteuid,
};
use vramscope_protocol::{
    park_note::{FORMAT_VERSION, Note},
    process::Parked,
    process_id::ProcessId,
};

use crate::rundir;

pub const ENDING: &str = "parked";

const MAX_BYTES: u64 = 64 << 10;

/// Where a probe looks for it.
pub fn beside(socket: &Path) -> PathBuf {
    socket.with_extension(ENDING)
}

/// Where watchers look for it. For a process that is in no container, that is the same place.
pub fn on_host(id: ProcessId, owner: u32) -> PathBuf {
    rundir::path_of(owner).join(format!("{id}.{ENDING}"))
}

fn is_trusted(file: &File, owner: u32) -> bool {
    file.metadata().is_ok_and(|found| [owner, 0].contains(&found.uid()))
}

/// A note that the process's owner, or root, wrote. Only the owner's is written to, as root's could be a hard link.
pub fn open_existing(path: &Path, owner: u32, to_write: bool) -> Option<File> {
    let flags =
        if to_write { OFlags::RDWR } else { OFlags::RDONLY } | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = File::from(open(path, flags, Mode::empty()).ok()?);
    let is_owners = || file.metadata().is_ok_and(|found| found.uid() == owner);
    (if to_write { is_owners() } else { is_trusted(&file, owner) }).then_some(file)
}

/// One that its writer did not finish has no devices in it.
pub fn read(file: &File) -> Parked {
    serde_json::from_reader(io::BufReader::new(file.take(MAX_BYTES))).map(|note: Note| note.parked).unwrap_or_default()
}

/// The file is locked for as long as it is open.
pub fn write(path: &Path, owner: u32, parked: &Parked) -> io::Result<File> {
    let (directory, name) = path.parent().zip(path.file_name()).ok_or(ErrorKind::InvalidInput)?;
    let new_owner = geteuid().is_root().then_some(owner);
    if !directory.exists() {
        crate::datadir::make(directory)?;
        lchown(directory, new_owner.filter(|_| rundir::chosen().is_none()), None)?;
    }
    let directory = File::from(open(directory, OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?);
    if !is_trusted(&directory, owner) || directory.metadata()?.mode() & 0o022 != 0 {
        return Err(io::Error::other("its directory belongs to another user, or can be written by another user"));
    }
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let file = File::from(openat(&directory, name, flags, Mode::RUSR | Mode::WUSR)?);
    let written = file.lock().and_then(|()| fchown(&file, new_owner, None)).and_then(|()| rewrite(&file, parked));
    written.map(|()| file).inspect_err(|_| _ = fs::remove_file(path))
}

/// In one write, over the old text, so that a writer which is killed leaves one or the other.
pub fn rewrite(file: &File, parked: &Parked) -> io::Result<()> {
    let mut text = serde_json::to_vec(&Note { format_version: FORMAT_VERSION, parked: parked.clone() })?;
    text.resize(text.len().max(file.metadata()?.len() as usize), b' ');
    file.write_all_at(&text, 0)
}
