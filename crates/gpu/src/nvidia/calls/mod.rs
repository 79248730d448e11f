//! Learns of every allocation and every refusal by passing libcuda's `ioctl` calls through a function of ours.
//!
//! That function runs inside the driver, which holds its locks, on threads that may hold the GIL or the dynamic loader's
//! lock. So it waits only for its own table, uses no thread-local storage, and leaves naming for later.

mod attempts;
mod caller;
mod decode;
mod import_table;
mod injection;
mod pytorch;
mod table;
mod unwind;

use std::{
    env,
    ffi::{c_int, c_ulong, c_void},
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        MutexGuard, OnceLock,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

pub use caller::{describe_call, locate};
use decode::{Call, Memory};
use import_table::ImportEntry;
pub use injection::{INJECTION_VARIABLE, ask_to_be_injected, withdraw_injection};
pub use pytorch::redirect_pytorch;
use table::Table;
use unwind::{Function, Landmarks};
use vramscope_system::PerProcess;

use super::cuda::{CudaDriver, loaded_library, own_function};
use crate::{
    allocations::{Allocations, ScriptReader},
    driver::Driver,
    refusal::{Refusal, RefusalHandler},
};

const SWITCHED_OFF: &str = "VRAMSCOPE_OWNERS is 0 in this process.";
const FAULT: &str = "An internal error occurred while reading the driver's calls. Please report it.";

type Ioctl = unsafe extern "C" fn(c_int, c_ulong, *mut c_void) -> c_int;

struct Redirection {
    entry: ImportEntry,
    original: Ioctl,
    landmarks: Landmarks,
    is_complete: bool,
}

static REDIRECTION: OnceLock<Redirection> = OnceLock::new();
static SCRIPT_READER: OnceLock<ScriptReader> = OnceLock::new();
static REFUSAL_HANDLER: OnceLock<RefusalHandler> = OnceLock::new();
static FAILURE: OnceLock<String> = OnceLock::new();

fn table() -> MutexGuard<'static, Table> {
    static TABLE: PerProcess<Table> = PerProcess::new();
    TABLE.lock()
}

unsafe extern "C" fn pass_through(descriptor: c_int, request: c_ulong, argument: *mut c_void) -> c_int {
    // SAFETY: the arguments are the driver's own, and the entry is changed only once `REDIRECTION` is set.
    unsafe {
        let redirection = REDIRECTION.get().unwrap_unchecked();
        let mut result = (redirection.original)(descriptor, request, argument);
        if result != 0 || FAILURE.get().is_some() {
            return result;
        }
        let mut errno = *libc::__errno_location();
        let observe = || {
            if let Some(Call::Refuse(memory)) = decode::decode(request, argument) {
                offer(memory, &redirection.landmarks, &mut || {
                    result = (redirection.original)(descriptor, request, argument);
                    errno = *libc::__errno_location();
                    // Any other answer is the driver's last.
                    result != 0 || !matches!(decode::decode(request, argument), Some(Call::Refuse(_)))
                });
            }
            decode::decode(request, argument)
                .filter(|_| result == 0)
                .into_iter()
                .for_each(|call| note(call, &redirection.landmarks));
        };
        if catch_unwind(AssertUnwindSafe(observe)).is_err() {
            let _ = FAILURE.set(FAULT.into());
        }
        *libc::__errno_location() = errno;
        result
    }
}

fn offer(memory: Memory, landmarks: &Landmarks, repeat: &mut dyn FnMut() -> bool) {
    let Some(handle) = REFUSAL_HANDLER.get() else { return };
    let (stack, function) = landmarks.capture(Vec::new());
    let is_plain = matches!(function, Function::Allocate | Function::CreatePage);
    // PyTorch does not ask again while it captures a graph.
    let caller =
        is_plain.then(|| attempts::caching_library(&stack.native)).flatten().filter(|_| !landmarks.is_capturing());
    let uuid = table().uuid_of(memory.parent);
    let refusal = Refusal {
        has_other_library: caller.as_ref().is_some_and(|(library, _)| attempts::has_other_than(*library)),
        context: caller.as_ref().and_then(|_| landmarks.current_context()),
        size_bytes: memory.size_bytes,
        uuid,
        attempt: attempts::classify(caller),
        is_page: function == Function::CreatePage,
        is_new_context: function == Function::NewContext,
        is_drivers_own: function == Function::DriversOwn,
    };
    handle(&refusal, repeat);
}

fn note(call: Call, landmarks: &Landmarks) {
    match call {
        Call::Allocate(memory) => {
            let script = SCRIPT_READER.get().map(|read| read()).unwrap_or_default();
            let (stack, function) = landmarks.capture(script);
            table().allocate(memory, stack, function);
        }
        Call::Refuse(_) => {}
        Call::Map { address, size_bytes, uuid } => table().map(address, size_bytes, uuid),
        Call::Share(key) => table().share(key),
        Call::Free(key) => table().free(key),
    }
}

pub fn set_refusal_handler(handle: RefusalHandler) {
    let _ = REFUSAL_HANDLER.set(handle);
}

pub fn set_script_reader(read: ScriptReader) {
    let _ = SCRIPT_READER.set(read);
}

/// Starts watching, if the driver is loaded. False while it is not. It takes the dynamic loader's lock.
///
/// `is_starting` says that the driver is calling from its own start, when it must not be called back.
pub fn watch_allocations(is_starting: bool) -> bool {
    static IS_TAKEN: AtomicBool = AtomicBool::new(false);
    if env::var_os("VRAMSCOPE_OWNERS").is_some_and(|value| value == "0") {
        let _ = FAILURE.set(SWITCHED_OFF.into());
    }
    if FAILURE.get().is_some() || IS_TAKEN.load(SeqCst) {
        return true;
    }
    if loaded_library().is_none() {
        return false;
    }
    let found = own_function(c"cuInit").ok_or("the library is not a driver");
    let found = found.and_then(|inside| import_table::find(inside, c"ioctl"));
    let found = found.map(|entry| (Landmarks::new(entry.library.clone()), entry));
    let has_context = !is_starting && CudaDriver::get().is_some_and(|it| it.gpus().iter().any(|gpu| gpu.has_context));
    // From here on nothing waits for the loader, so a thread that finds it taken misses only microseconds.
    if IS_TAKEN.swap(true, SeqCst) {
        return true;
    }
    let redirect = || {
        let (landmarks, entry) = found?;
        // SAFETY: an entry for `ioctl` leads to a function that takes these arguments.
        let original = unsafe { std::mem::transmute::<usize, Ioctl>(entry.target(libc::ioctl as *const () as usize)) };
        let redirection =
            REDIRECTION.get_or_init(|| Redirection { entry, original, landmarks, is_complete: !has_context });
        redirection.entry.set(pass_through as *const () as usize)
    };
    if let Err(why) = redirect() {
        let _ = FAILURE.set(format!("The driver's calls cannot be watched, because {why}."));
    }
    true
}

/// Gives the driver its entry back, for good.
pub fn stop_watching(reason: String) {
    if FAILURE.set(reason).is_ok()
        && let Some(redirection) = REDIRECTION.get()
    {
        // Another tool may have put its own function there since, which goes on calling ours.
        if redirection.entry.get() == pass_through as *const () as usize {
            let _ = redirection.entry.set(redirection.original as usize);
        }
        *table() = Table::default();
    }
}

/// Why allocations are not watched, where that is for good.
pub fn watch_failure() -> Option<&'static str> {
    FAILURE.get().map(String::as_str)
}

/// `None` while they are not watched.
pub fn watched_allocations() -> Option<Allocations> {
    let is_complete = REDIRECTION.get().filter(|_| FAILURE.get().is_none())?.is_complete;
    Some(Allocations { is_complete, ..table().list() })
}

/// Whether another process may have opened some of this one's memory.
pub fn has_shared_memory() -> bool {
    table().has_shared()
}

pub fn allocations_version() -> u64 {
    table().version
}

/// Runs `work`, whose change of the stack limit is not to be taken for the program's.
pub fn as_probe<T>(work: impl FnOnce() -> T) -> T {
    table().probe_thread = Some(table::this_thread());
    let result = work();
    table().probe_thread = None;
    result
}
