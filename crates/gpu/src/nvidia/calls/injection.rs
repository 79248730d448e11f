//! Has the driver call the probe when it starts, where the probe was there first.
//!
//! Loading the driver ourselves could pick another copy than the program will, and polling for it could come too late.
//! `setenv` is not used, since it frees an array that another thread may be reading.

use std::{
    env,
    ffi::{CString, c_char},
    sync::atomic::{AtomicPtr, Ordering::SeqCst},
};

/// The driver loads the library that this names, and calls its `InitializeInjection`. Profilers use it too.
pub const INJECTION_VARIABLE: &str = "CUDA_INJECTION64_PATH";

type Entry = *mut c_char;

unsafe extern "C" {
    static mut environ: *mut Entry;
}

static OUR_ENTRY: AtomicPtr<c_char> = AtomicPtr::new(std::ptr::null_mut());

/// Replaces the environment with a changed copy. The old array stays as it is, for whoever is reading it.
fn change_environment(change: impl FnOnce(&mut Vec<Entry>)) {
    // SAFETY: `environ` is null, or points at an array that ends with null. The new one is never freed.
    unsafe {
        let place = AtomicPtr::from_ptr(&raw mut environ);
        let old = place.load(SeqCst);
        let each = (0..).map_while(|at| Some(*old.as_ref().map(|_| &*old.add(at))?).filter(|entry| !entry.is_null()));
        let mut entries: Vec<Entry> = each.collect();
        change(&mut entries);
        entries.push(std::ptr::null_mut());
        let _ = place.compare_exchange(old, entries.leak().as_mut_ptr(), SeqCst, SeqCst);
    }
}

/// It does nothing if another library is named already.
pub fn ask_to_be_injected(library: &str) {
    if env::var_os(INJECTION_VARIABLE).is_none()
        && let Ok(entry) = CString::new(format!("{INJECTION_VARIABLE}={library}"))
    {
        OUR_ENTRY.store(entry.into_raw(), SeqCst);
        change_environment(|entries| entries.push(OUR_ENTRY.load(SeqCst)));
    }
}

pub fn withdraw_injection() {
    let ours = OUR_ENTRY.swap(std::ptr::null_mut(), SeqCst);
    if !ours.is_null() {
        change_environment(|entries| entries.retain(|entry| *entry != ours));
    }
}
