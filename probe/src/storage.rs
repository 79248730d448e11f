//! Changes where a PyTorch storage has its data, and learns when the storage lets go of swapped data.

use std::{
    ffi::c_void,
    sync::{
        Mutex,
        atomic::{AtomicU32, Ordering::SeqCst},
    },
};

use crate::lock;

/// The addresses that the program has freed, and that the worker has not seen yet.
static FREED: Mutex<Vec<u64>> = Mutex::new(Vec::new());
/// A forked child has the storages but not their memory, and the lock above may be held there for good.
static OWNER_PID: AtomicU32 = AtomicU32::new(0);

/// PyTorch calls this on any thread, while kernels may still use the memory. So it only takes a note.
extern "C" fn note_freed(address: *mut c_void) {
    if OWNER_PID.load(SeqCst) == std::process::id() {
        lock(&FREED).push(address as u64);
    }
}

pub fn take_freed() -> Vec<u64> {
    std::mem::take(&mut *lock(&FREED))
}

/// The function that frees a storage's data.
#[derive(Clone, Copy, PartialEq)]
pub struct Deleter(u64);

impl Deleter {
    pub fn of_swapped() -> Self {
        OWNER_PID.store(std::process::id(), SeqCst);
        Self(note_freed as *const () as u64)
    }

    /// It takes the allocator's lock, so call it without the GIL.
    ///
    /// # Safety
    /// The block must be this deleter's, and nothing may use it any more.
    pub unsafe fn free(self, address: u64) {
        // SAFETY: it was read from a storage, where it has this type.
        unsafe { std::mem::transmute::<u64, extern "C" fn(u64)>(self.0)(address) }
    }
}

/// A storage's `DataPtr`: the address of its data, its deleter, and the deleter's argument.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct DataPointer(u64);

impl DataPointer {
    /// # Safety
    /// `place` must be that of a `DataPtr`, whose storage stays alive for as long as this value is used.
    pub unsafe fn at(place: u64) -> Self {
        Self(place)
    }

    /// Its deleter, if its data is at `address` and is freed by that address. A storage that shares its data has another
    /// argument.
    pub fn deleter_of(self, address: u64) -> Option<Deleter> {
        // SAFETY: `at` vouches for the place.
        let [data, deleter, argument] = unsafe { (self.0 as *const [u64; 3]).read_volatile() };
        (data == address && argument == address).then_some(Deleter(deleter))
    }

    /// # Safety
    /// No thread may be using the storage, and its values must be at `address`.
    pub unsafe fn set(self, address: u64, deleter: Deleter) {
        // SAFETY: the caller and `at` vouch for it.
        unsafe { (self.0 as *mut [u64; 3]).write_volatile([address, deleter.0, address]) }
    }
}
