//! The one way in which a probe speaks unasked: a line on the standard error that the program started with.

use std::os::fd::BorrowedFd;

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    fs::fstat,
};

/// `vramscope run` sets it to 0. Without that, a probe speaks only of rescues.
const VARIABLE: &str = "VRAMSCOPE_QUIET";

/// The device and the inode of that file.
pub struct Voice((u64, u64));

fn standard_error() -> BorrowedFd<'static> {
    // SAFETY: the number is only passed to system calls, which fail if the program has closed it.
    unsafe { BorrowedFd::borrow_raw(libc::STDERR_FILENO) }
}

fn identity() -> Option<(u64, u64)> {
    fstat(standard_error()).ok().map(|file| (file.st_dev, file.st_ino))
}

impl Voice {
    pub fn if_wanted() -> Option<Self> {
        std::env::var_os(VARIABLE).filter(|value| value == "0").and_then(|_| Self::new())
    }

    pub fn unless_quiet() -> Option<Self> {
        std::env::var_os(VARIABLE).is_none_or(|value| value == "0" || value.is_empty()).then(Self::new).flatten()
    }

    pub fn new() -> Option<Self> {
        identity().map(Self)
    }

    /// The program may have given the number to a file of its data, and a pipe may be full. Nothing is written then.
    pub fn say(&self, line: &str) {
        let file = standard_error();
        let is_ready = poll(&mut [PollFd::new(&file, PollFlags::OUT)], Some(&Timespec::default())) == Ok(1);
        if is_ready && identity() == Some(self.0) {
            let _ = rustix::io::write(file, format!("vramscope: {line}\n").as_bytes());
        }
    }
}
