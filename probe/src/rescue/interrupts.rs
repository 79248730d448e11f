//! Notices a termination signal during a hold.
//!
//! A program's own handler often only sets a flag, which a held thread never gets to read. So while a call is held, each
//! such handler is called through one that also ends the hold. A signal with no handler ends the process by itself.

use std::{
    ffi::{c_int, c_void},
    mem::MaybeUninit,
    ptr::{null, null_mut},
    sync::{
        Mutex,
        atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst},
    },
};

use crate::lock;

const SIGNALS: [c_int; 4] = [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT];

type Handler = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);

/// The program's handlers. They are kept for good, since the program may have saved ours and may put it back.
static HANDLERS: [AtomicUsize; SIGNALS.len()] = [const { AtomicUsize::new(0) }; SIGNALS.len()];
static ARRIVALS: AtomicU64 = AtomicU64::new(0);
static WATCHERS: Mutex<usize> = Mutex::new(0);

extern "C" fn pass_on(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    ARRIVALS.fetch_add(1, SeqCst);
    if let Some(at) = SIGNALS.iter().position(|known| *known == signal) {
        // SAFETY: it was this signal's handler, with the same flags. One that takes only the number ignores the rest.
        unsafe { std::mem::transmute::<usize, Handler>(HANDLERS[at].load(SeqCst))(signal, info, context) };
    }
}

/// Sets the handler that `replace` gives for the present one, and keeps the flags and the mask.
fn change_handler(signal: c_int, replace: impl FnOnce(usize) -> Option<usize>) {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: the first call fills the action in, and the second only reads it.
    unsafe {
        if libc::sigaction(signal, null(), action.as_mut_ptr()) == 0
            && let Some(handler) = replace(action.assume_init_ref().sa_sigaction)
        {
            action.assume_init_mut().sa_sigaction = handler;
            libc::sigaction(signal, action.as_ptr(), null_mut());
        }
    }
}

pub struct Interrupts {
    arrivals_before: u64,
}

impl Interrupts {
    pub fn watch() -> Self {
        let (mut watchers, ours) = (lock(&WATCHERS), pass_on as *const () as usize);
        *watchers += 1;
        let arrivals_before = ARRIVALS.load(SeqCst);
        for (signal, saved) in SIGNALS.into_iter().zip(&HANDLERS) {
            change_handler(signal, |theirs| {
                if [libc::SIG_DFL, libc::SIG_IGN, ours].contains(&theirs) {
                    return None;
                }
                saved.store(theirs, SeqCst);
                Some(ours)
            });
        }
        Self { arrivals_before }
    }

    pub fn has_arrived(&self) -> bool {
        ARRIVALS.load(SeqCst) != self.arrivals_before
    }
}

impl Drop for Interrupts {
    fn drop(&mut self) {
        let (mut watchers, ours) = (lock(&WATCHERS), pass_on as *const () as usize);
        *watchers -= 1;
        for (signal, saved) in SIGNALS.into_iter().zip(&HANDLERS).filter(|_| *watchers == 0) {
            change_handler(signal, |present| (present == ours).then(|| saved.load(SeqCst)));
        }
    }
}
