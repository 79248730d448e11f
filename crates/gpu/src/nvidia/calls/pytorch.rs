//! Passes the calls by which PyTorch's allocator takes and frees memory through an `Overflow`.
//!
//! The default allocator imports the runtime's functions. Expandable segments call the driver through a table.

use std::{
    ffi::{CStr, c_int},
    sync::{OnceLock, atomic::Ordering::SeqCst},
};

use libloading::os::unix::Library;

use super::{attempts::last_attempt, import_table};
use crate::{
    mapper::{Handle, Properties},
    nvidia::cuda::own_function,
    overflow::Overflow,
    refusal::{Attempt, CachingLibrary},
};

const SUCCESS: c_int = 0;
const OUT_OF_MEMORY: c_int = 2;
/// In every version, the three functions are among the table's first twelve.
const TABLE_BYTES: usize = 12 * size_of::<usize>();

#[repr(C)]
struct Runtime {
    malloc: unsafe extern "C" fn(*mut u64, u64) -> c_int,
    free: unsafe extern "C" fn(u64) -> c_int,
    take_last_error: unsafe extern "C" fn() -> c_int,
}

#[repr(C)]
struct Pages {
    create: unsafe extern "C" fn(*mut u64, u64, *const Properties, u64) -> c_int,
    map: unsafe extern "C" fn(u64, u64, u64, u64, u64) -> c_int,
    release: unsafe extern "C" fn(u64) -> c_int,
}

static RUNTIME: OnceLock<(Runtime, &'static dyn Overflow)> = OnceLock::new();
static PAGES: OnceLock<(Pages, &'static dyn Overflow)> = OnceLock::new();

/// PyTorch has emptied its cache, and has nothing left to try.
fn is_final(status: c_int) -> bool {
    status == OUT_OF_MEMORY && last_attempt() == Some(Attempt::Second(CachingLibrary::PyTorch))
}

unsafe extern "C" fn malloc(address: *mut u64, size_bytes: u64) -> c_int {
    // SAFETY: the arguments are PyTorch's own, and the entry is changed only once `RUNTIME` is set.
    unsafe {
        let (runtime, overflow) = RUNTIME.get().unwrap_unchecked();
        let on_host = || overflow.allocate(size_bytes).map(|found| *address = found).is_some();
        if overflow.prefers_host(size_bytes) && on_host() {
            return SUCCESS;
        }
        let status = (runtime.malloc)(address, size_bytes);
        if is_final(status) && on_host() {
            // Otherwise PyTorch's next check would find the refusal.
            (runtime.take_last_error)();
            return SUCCESS;
        }
        status
    }
}

unsafe extern "C" fn free(address: u64) -> c_int {
    // SAFETY: as in `malloc`.
    unsafe {
        let (runtime, overflow) = RUNTIME.get().unwrap_unchecked();
        if overflow.free(address) { SUCCESS } else { (runtime.free)(address) }
    }
}

unsafe extern "C" fn create(handle: *mut u64, size_bytes: u64, properties: *const Properties, flags: u64) -> c_int {
    // SAFETY: the arguments are PyTorch's own, and the entry is changed only once `PAGES` is set.
    unsafe {
        let (pages, overflow) = PAGES.get().unwrap_unchecked();
        let on_host = || overflow.create_page(size_bytes, &*properties).map(|found| *handle = found.0).is_some();
        if overflow.prefers_host(size_bytes) && on_host() {
            return SUCCESS;
        }
        let status = (pages.create)(handle, size_bytes, properties, flags);
        if is_final(status) && on_host() { SUCCESS } else { status }
    }
}

unsafe extern "C" fn map(address: u64, size_bytes: u64, offset: u64, handle: u64, flags: u64) -> c_int {
    // SAFETY: as in `create`.
    unsafe {
        let (pages, overflow) = PAGES.get().unwrap_unchecked();
        overflow.note_mapped(Handle(handle), address);
        (pages.map)(address, size_bytes, offset, handle, flags)
    }
}

unsafe extern "C" fn release(handle: u64) -> c_int {
    // SAFETY: as in `create`.
    unsafe {
        let (pages, overflow) = PAGES.get().unwrap_unchecked();
        overflow.note_released(Handle(handle));
        (pages.release)(handle)
    }
}

/// The library that has this address. It is never closed.
fn library_at(inside: usize) -> Option<&'static Library> {
    let file = super::locate(inside)?.file;
    // SAFETY: with RTLD_NOLOAD nothing is loaded.
    Some(Box::leak(Box::new(unsafe { Library::open(Some(file), libc::RTLD_NOLOAD | libc::RTLD_LAZY) }.ok()?)))
}

fn redirect_runtime(inside: usize, overflow: &'static dyn Overflow) -> Option<()> {
    let (library, program) = (library_at(inside)?, Library::this());
    let bound = |name: &CStr| {
        let entry = import_table::find(inside, name).ok()?;
        // SAFETY: only the address is taken. The loader too would look in the program first.
        let unbound = unsafe { program.get::<usize>(name).or_else(|_| library.get(name)) }.ok()?.into_raw();
        Some((entry.target(unbound.addr()), entry))
    };
    let [malloc_at, free_at, error_at] = [c"cudaMalloc", c"cudaFree", c"cudaGetLastError"].map(bound);
    let (malloc_at, free_at, error_at) = (malloc_at?, free_at?, error_at?);
    // SAFETY: each entry leads to the function of its name, which has that signature.
    let runtime = unsafe { std::mem::transmute::<[usize; 3], Runtime>([malloc_at.0, free_at.0, error_at.0]) };
    RUNTIME.set((runtime, overflow)).ok()?;
    // No segment may be made before it could be freed.
    free_at.1.set(free as *const () as usize).and_then(|()| malloc_at.1.set(malloc as *const () as usize)).ok()
}

/// Old versions do not export the table, so it is known by its contents.
fn redirect_table(inside: usize, overflow: &'static dyn Overflow) -> Option<()> {
    library_at(inside)?;
    // SAFETY: the library has just been opened for good.
    let words = unsafe { import_table::variables(inside) }?;
    let only = |name| {
        let real = own_function(name)?;
        let mut entries = words.clone().filter(|word| word.load(SeqCst) == real);
        entries.next().filter(|_| entries.next().is_none())
    };
    let found = [only(c"cuMemCreate")?, only(c"cuMemMap")?, only(c"cuMemRelease")?];
    if found.iter().any(|entry| entry.as_ptr().addr().abs_diff(found[0].as_ptr().addr()) >= TABLE_BYTES) {
        return None;
    }
    // SAFETY: those are the driver's functions of these names.
    let pages = unsafe { std::mem::transmute::<[usize; 3], Pages>(found.map(|entry| entry.load(SeqCst))) };
    PAGES.set((pages, overflow)).ok()?;
    let ours = [create as *const () as usize, map as *const () as usize, release as *const () as usize];
    // No page may be made before its end could be seen.
    found.into_iter().zip(ours).rev().for_each(|(entry, function)| entry.store(function, SeqCst));
    Some(())
}

/// Redirects the calls for whole segments or, with `is_page`, those for pages. PyTorch must have made such a call. It
/// takes the dynamic loader's lock, and is for good.
pub fn redirect_pytorch(is_page: bool, overflow: &'static dyn Overflow) -> bool {
    let Some(inside) = super::attempts::address_in(CachingLibrary::PyTorch) else { return false };
    match is_page {
        true => PAGES.get().is_some() || redirect_table(inside, overflow).is_some(),
        false => RUNTIME.get().is_some() || redirect_runtime(inside, overflow).is_some(),
    }
}
