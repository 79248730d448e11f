//! A global value that a forked child makes anew, as its parent's may have been locked at the fork.

use std::sync::{
    Mutex, MutexGuard, PoisonError,
    atomic::{AtomicPtr, Ordering::SeqCst},
};

/// The value has the PID of the process that it is for.
pub struct PerProcess<T>(AtomicPtr<(u32, Mutex<T>)>);

impl<T: Default + Send> PerProcess<T> {
    #[allow(clippy::new_without_default)]
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()))
    }

    pub fn lock(&'static self) -> MutexGuard<'static, T> {
        loop {
            let current = self.0.load(SeqCst);
            // SAFETY: it is null, or one of the boxes below, which are never freed.
            match unsafe { current.as_ref() } {
                Some((pid, value)) if *pid == std::process::id() => {
                    return value.lock().unwrap_or_else(PoisonError::into_inner);
                }
                _ => {
                    let fresh = Box::into_raw(Box::new((std::process::id(), Mutex::default())));
                    let _ = self.0.compare_exchange(current, fresh, SeqCst, SeqCst);
                }
            }
        }
    }
}
