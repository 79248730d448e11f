//! Puts the Python package where another process can read it, if it is in a container or belongs to another user.
//!
//! Root may be writing into a folder that someone else controls, so no link is followed there.

use std::{
    fs::{self, File},
    io,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::fs::MetadataExt,
    },
    path::{Path, PathBuf},
};

use rustix::{
    fs::{Mode, OFlags, StatVfsMountFlags, fchmod, fstatvfs, mkdirat, open, openat},
    process::geteuid,
};
use vramscope_protocol::problem::{Problem, Result};

const LIBRARY: &str = "libvramscope.so";
/// In the process's own view.
const TEMPORARY_FOLDERS: [&str; 3] = ["tmp", "var/tmp", "dev/shm"];
const FOLDER: OFlags = OFlags::DIRECTORY.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);
const READABLE: Mode = Mode::from_raw_mode(0o755);

/// A copy is removed when this is dropped. The probe has read all that it needs by then.
pub struct Package {
    /// As the process sees it.
    folder: String,
    /// The temporary folder that has the copy, and the copy's name.
    copy: Option<(OwnedFd, String)>,
}

fn is_within_reach(pid: u32, folder: &str) -> bool {
    let identity = |path: String| fs::metadata(path).ok().map(|found| (found.dev(), found.ino()));
    let is_open_to_all = |path: &Path| {
        fs::metadata(path)
            .is_ok_and(|found| found.mode() & 0o004 != 0 && (found.is_file() || found.mode() & 0o001 != 0))
    };
    let owner = vramscope_system::owner(pid);
    identity(format!("/proc/{pid}/root{folder}/{LIBRARY}")) == identity(format!("{folder}/{LIBRARY}"))
        && (owner == Some(geteuid().as_raw())
            || Path::new(folder)
                .join("_boot.py")
                .canonicalize()
                .is_ok_and(|file| file.ancestors().chain(Path::new(folder).ancestors()).all(is_open_to_all)))
}

fn copy_folder(from: &Path, parent: &OwnedFd, name: &Path) -> io::Result<()> {
    mkdirat(parent, name, READABLE)?;
    let folder = openat(parent, name, FOLDER, Mode::empty())?;
    fchmod(&folder, READABLE)?;
    for entry in fs::read_dir(from)? {
        let (source, name) = entry.map(|entry| (entry.path(), PathBuf::from(entry.file_name())))?;
        if source.is_file() {
            let file =
                openat(&folder, &name, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC, READABLE)?;
            fchmod(&file, READABLE)?;
            io::copy(&mut File::open(source)?, &mut File::from(file))?;
        } else if name != Path::new("__pycache__") {
            copy_folder(&source, &folder, &name)?;
        }
    }
    Ok(())
}

impl Package {
    pub fn for_process(pid: u32, folder: &str) -> Result<Self> {
        if is_within_reach(pid, folder) {
            return Ok(Self { folder: folder.into(), copy: None });
        }
        let copy_into = |place: &str| {
            let root = open(format!("/proc/{pid}/root"), OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty()).ok()?;
            let parent =
                place.split('/').try_fold(root, |above, name| openat(above, name, FOLDER, Mode::empty())).ok()?;
            if fstatvfs(&parent).ok()?.f_flag.contains(StatVfsMountFlags::NOEXEC) {
                return None;
            }
            let name = format!("vramscope.{}", uuid::Uuid::new_v4().simple());
            let copied = copy_folder(Path::new(folder), &parent, Path::new(&name));
            let package = Self { folder: format!("/{place}/{name}"), copy: Some((parent, name)) };
            copied.is_ok().then_some(package)
        };
        TEMPORARY_FOLDERS.into_iter().find_map(copy_into).ok_or_else(|| {
            Problem::refused(format!(
                "cannot read {folder}, and has no /tmp, /var/tmp or /dev/shm that a library can be loaded from. \
                 Install vramscope in a folder that the process can read."
            ))
        })
    }

    pub fn library(&self) -> String {
        format!("{}/{LIBRARY}", self.folder)
    }
}

impl Drop for Package {
    fn drop(&mut self) {
        if let Some((parent, name)) = &self.copy {
            let _ = fs::remove_dir_all(format!("/proc/self/fd/{}/{name}", parent.as_raw_fd()));
        }
    }
}
