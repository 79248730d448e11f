//! Closes the probe's sockets in a forked child. Otherwise the child would keep a dead parent's socket accepting.

use std::{
    ops::Deref,
    os::fd::AsRawFd,
    sync::{
        Once,
        atomic::{AtomicI32, Ordering::SeqCst},
    },
};

pub const MAX_SOCKETS: usize = 72;
const UNUSED: i32 = -1;

/// Atomics, since a child of a threaded process may take no lock.
static OPEN: [AtomicI32; MAX_SOCKETS] = [const { AtomicI32::new(UNUSED) }; MAX_SOCKETS];

extern "C" fn close_all() {
    for descriptor in OPEN.iter().map(|slot| slot.swap(UNUSED, SeqCst)).filter(|fd| *fd != UNUSED) {
        // SAFETY: its owner is a thread that does not exist in the child.
        unsafe { libc::close(descriptor) };
    }
}

/// A socket that a forked child does not inherit.
pub struct Unshared<T> {
    socket: T,
    slot: &'static AtomicI32,
}

impl<T: AsRawFd> Unshared<T> {
    /// `None` when `MAX_SOCKETS` are open.
    pub fn new(socket: T) -> Option<Self> {
        static HOOK: Once = Once::new();
        // SAFETY: the handler only swaps atomics and closes descriptors.
        HOOK.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(close_all)) });
        let slot =
            OPEN.iter().find(|slot| slot.compare_exchange(UNUSED, socket.as_raw_fd(), SeqCst, SeqCst).is_ok())?;
        Some(Self { socket, slot })
    }

    /// Lets go of the descriptor without closing it.
    pub fn abandon(self) {
        self.slot.store(UNUSED, SeqCst);
        std::mem::forget(self);
    }
}

impl<T> Deref for Unshared<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.socket
    }
}

impl<T> Drop for Unshared<T> {
    fn drop(&mut self) {
        self.slot.store(UNUSED, SeqCst);
    }
}
