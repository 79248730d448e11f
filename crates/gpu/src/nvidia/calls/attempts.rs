//! Tells a library's first attempt at an allocation from the one that follows after it has emptied its cache.
//!
//! The driver repeats a refused call by itself, so attempts cannot be counted. They differ in where the library calls from.

use std::{
    ffi::{CStr, c_int, c_void},
    ops::Range,
    sync::{Mutex, MutexGuard, PoisonError},
};

use super::table::this_thread;
use crate::refusal::{Attempt, CachingLibrary};

/// By a part of the file's path.
const FILES: [(&str, CachingLibrary); 2] =
    [("/libc10_cuda.so", CachingLibrary::PyTorch), ("/cupy/cuda/memory.", CachingLibrary::CuPy)];
const MAX_THREADS: usize = 64;

struct ThreadState {
    thread: usize,
    /// The library's frames in the last first attempt, innermost first.
    first_frames: Vec<usize>,
    last: Attempt,
}

fn threads() -> MutexGuard<'static, Vec<ThreadState>> {
    static THREADS: Mutex<Vec<ThreadState>> = Mutex::new(Vec::new());
    THREADS.lock().unwrap_or_else(PoisonError::into_inner)
}

type Loaded = Vec<(CachingLibrary, Range<usize>)>;

unsafe extern "C" fn visit(object: *mut libc::dl_phdr_info, _: usize, found: *mut c_void) -> c_int {
    // SAFETY: the loader gives an object with its name and its segments, and the list that `loaded` gave it.
    let (object, found) = unsafe { (&*object, &mut *found.cast::<Loaded>()) };
    // SAFETY: the same.
    let name = (!object.dlpi_name.is_null()).then(|| unsafe { CStr::from_ptr(object.dlpi_name) }.to_string_lossy());
    if let Some((_, library)) = FILES.iter().find(|(part, _)| name.as_ref().is_some_and(|name| name.contains(part))) {
        // SAFETY: the same.
        let segments = unsafe { std::slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into()) };
        found.extend(segments.iter().filter(|segment| segment.p_flags & libc::PF_X != 0).map(|segment| {
            let start = object.dlpi_addr.wrapping_add(segment.p_vaddr) as usize;
            (*library, start..start + segment.p_memsz as usize)
        }));
    }
    0
}

/// It takes only the lock that the unwinder takes too.
fn loaded() -> Loaded {
    let mut found = Loaded::new();
    // SAFETY: `visit` gets this list.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut found).cast()) };
    found
}

/// An address in the library's code, if it is loaded.
pub fn address_in(library: CachingLibrary) -> Option<usize> {
    loaded().into_iter().find(|(found, _)| *found == library).map(|(_, code)| code.start)
}

pub fn has_other_than(library: CachingLibrary) -> bool {
    loaded().iter().any(|(found, _)| *found != library)
}

/// The library that is innermost in `frames`, with those of the frames that are its own.
pub fn caching_library(frames: &[usize]) -> Option<(CachingLibrary, Vec<usize>)> {
    let loaded = loaded();
    let owner = |frame: &usize| loaded.iter().find(|(_, code)| code.contains(frame)).map(|(library, _)| *library);
    let library = frames.iter().find_map(owner)?;
    Some((library, frames.iter().copied().filter(|frame| owner(frame) == Some(library)).collect()))
}

/// `caller` is `None` for a call that no library will repeat.
pub fn classify(caller: Option<(CachingLibrary, Vec<usize>)>) -> Attempt {
    let mut threads = threads();
    let known = threads.iter().position(|it| it.thread == this_thread()).map(|at| threads.remove(at));
    let mut first_frames = known.map(|it| it.first_frames).unwrap_or_default();
    let last = match caller {
        // It came into the library at the same place, and has reached the driver by another way.
        Some((library, frames)) if frames != first_frames && frames.last() == first_frames.last() => {
            Attempt::Second(library)
        }
        Some((library, frames)) => {
            first_frames = frames;
            Attempt::First(library)
        }
        None => Attempt::Only,
    };
    if threads.len() == MAX_THREADS {
        threads.remove(0);
    }
    threads.push(ThreadState { thread: this_thread(), first_frames, last });
    last
}

/// What this thread's last refusal was.
pub fn last_attempt() -> Option<Attempt> {
    threads().iter().find(|it| it.thread == this_thread()).map(|it| it.last)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_drivers_own_repeats_and_later_requests_are_not_second_attempts() {
        let library = CachingLibrary::PyTorch;
        let (first, second, other_entry) = ([1, 10, 99], [1, 20, 99], [1, 10, 77]);
        let is_second = |frames: [usize; 3]| classify(Some((library, frames.into()))) == Attempt::Second(library);
        let calls = [first, first, second, second, first, first, second, other_entry];
        assert_eq!(calls.map(is_second), [false, false, true, true, false, false, true, false]);
    }
}
