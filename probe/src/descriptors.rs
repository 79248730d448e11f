//! Keeps the probe's sockets apart from the program's files.
//!
//! A daemon closes every descriptor, and its next files get the same numbers. So the socket thread takes a descriptor
//! table of its own, which the program can neither close nor pass to a forked child. Where a sandbox refuses that, each
//! socket is recognised by its inode before it is used or closed.

use std::{
    fs,
    mem::{ManuallyDrop, MaybeUninit},
    os::fd::{AsRawFd, RawFd},
    sync::{
        Once,
        atomic::{AtomicI32, AtomicU64, Ordering::SeqCst},
    },
};

pub const MAX_SOCKETS: usize = 72;
const UNUSED: RawFd = -1;

/// Gives the calling thread an empty descriptor table of its own, if the system allows it.
pub fn use_private_table() {
    // SAFETY: with this flag it copies the table first, and closes only the copies. It takes Linux 5.9.
    if unsafe { libc::syscall(libc::SYS_close_range, 0, u32::MAX, libc::CLOSE_RANGE_UNSHARE) } == 0 {
        return;
    }
    const OWN_TABLE: &str = "/proc/thread-self/fd";
    // SAFETY: it only copies the table. Docker refuses this older call.
    if fs::exists(OWN_TABLE).unwrap_or(false) && unsafe { libc::unshare(libc::CLONE_FILES) } == 0 {
        // The copies would keep the program's pipes open after it has closed them.
        let entries = fs::read_dir(OWN_TABLE).into_iter().flatten().flatten();
        let copies: Vec<RawFd> = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
        for copy in copies {
            // SAFETY: nothing on this thread owns it, and no other thread has this table.
            unsafe { libc::close(copy) };
        }
    }
}

/// The inode of the socket that has this number now. It may be called in a forked child.
fn socket_inode(descriptor: RawFd) -> Option<u64> {
    let mut status = MaybeUninit::<libc::stat>::uninit();
    // SAFETY: it fills `status` or fails, whatever the number is.
    let status = unsafe { (libc::fstat(descriptor, status.as_mut_ptr()) == 0).then(|| status.assume_init()) }?;
    (status.st_mode & libc::S_IFMT == libc::S_IFSOCK).then_some(status.st_ino)
}

/// Atomics, since a child of a threaded process may take no lock.
struct Slot {
    descriptor: AtomicI32,
    inode: AtomicU64,
}

impl Slot {
    fn is_still_ours(&self) -> bool {
        socket_inode(self.descriptor.load(SeqCst)) == Some(self.inode.load(SeqCst))
    }
}

static OPEN: [Slot; MAX_SOCKETS] =
    [const { Slot { descriptor: AtomicI32::new(UNUSED), inode: AtomicU64::new(0) } }; MAX_SOCKETS];

/// Otherwise a forked child would keep a dead parent's socket accepting.
extern "C" fn close_inherited() {
    for slot in OPEN.iter().filter(|slot| slot.descriptor.load(SeqCst) != UNUSED) {
        if slot.is_still_ours() {
            // SAFETY: its owner is a thread that does not exist in the child.
            unsafe { libc::close(slot.descriptor.load(SeqCst)) };
        }
        slot.descriptor.store(UNUSED, SeqCst);
    }
}

/// A socket that is used and closed only while its number is still its own, and that a forked child does not keep.
pub struct OwnSocket<T> {
    socket: ManuallyDrop<T>,
    slot: &'static Slot,
}

impl<T: AsRawFd> OwnSocket<T> {
    /// `None` when `MAX_SOCKETS` are open, or the program has closed it already.
    pub fn new(socket: T) -> Option<Self> {
        static HOOK: Once = Once::new();
        // SAFETY: the handler makes only calls that are safe in a forked child.
        HOOK.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(close_inherited)) });
        let descriptor = socket.as_raw_fd();
        let Some(inode) = socket_inode(descriptor) else {
            std::mem::forget(socket);
            return None;
        };
        let slot =
            OPEN.iter().find(|slot| slot.descriptor.compare_exchange(UNUSED, descriptor, SeqCst, SeqCst).is_ok())?;
        slot.inode.store(inode, SeqCst);
        Some(Self { socket: ManuallyDrop::new(socket), slot })
    }

    /// `None` once the program has closed it.
    pub fn get(&self) -> Option<&T> {
        self.slot.is_still_ours().then_some(&self.socket)
    }
}

impl<T> Drop for OwnSocket<T> {
    fn drop(&mut self) {
        if self.slot.is_still_ours() {
            // SAFETY: it is dropped only here.
            unsafe { ManuallyDrop::drop(&mut self.socket) };
        }
        self.slot.descriptor.store(UNUSED, SeqCst);
    }
}
