//! Sets the interpreter's profile function from C. One that is set from Python would copy each frame's variables, and
//! `torch.compile` would try to compile it.

use std::{
    ffi::{CStr, c_int, c_void},
    sync::{Mutex, MutexGuard, OnceLock, PoisonError},
};

use pyo3::{ffi, prelude::*};
use vramscope_probe::read_words;
use vramscope_protocol::problem::{Problem, Result};

pub const CALL: c_int = 0;
pub const RETURN: c_int = 3;
pub const NATIVE_RETURN: c_int = 6;
/// How many words of a thread's state are searched for its profile function.
const STATE_WORDS: usize = 24;

type Thread = *mut ffi::PyThreadState;
pub type Function =
    unsafe extern "C" fn(*mut ffi::PyObject, *mut ffi::PyFrameObject, c_int, *mut ffi::PyObject) -> c_int;
type Set = unsafe extern "C" fn(Option<Function>, *mut ffi::PyObject);

/// These are outside the stable ABI.
struct Calls {
    set: Set,
    /// From 3.12 on, and before that.
    set_for_all: Option<Set>,
    set_for: Option<unsafe extern "C" fn(Thread, Option<Function>, *mut ffi::PyObject) -> c_int>,
    first_thread: unsafe extern "C" fn(*mut ffi::PyInterpreterState) -> Thread,
    next_thread: unsafe extern "C" fn(Thread) -> Thread,
}

static CALLS: OnceLock<Option<Calls>> = OnceLock::new();
/// The ids of the threads that have something to undo at their next event.
static SPARED: Mutex<Vec<i64>> = Mutex::new(Vec::new());

/// # Safety
/// `T` must be a pointer to a function with that symbol's signature.
unsafe fn find<T: Copy>(name: &CStr) -> Option<T> {
    // SAFETY: the caller vouches for the type.
    unsafe {
        Some(libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()))
            .filter(|at| !at.is_null())
            .map(|at| std::mem::transmute_copy::<*mut c_void, T>(&at))
    }
}

/// It takes the dynamic loader's lock, so call it without the GIL.
pub fn prepare() -> Result<()> {
    // SAFETY: each field has its symbol's signature.
    let find_all = || unsafe {
        let calls = Calls {
            set: find(c"PyEval_SetProfile")?,
            set_for_all: find(c"PyEval_SetProfileAllThreads"),
            set_for: find(c"_PyEval_SetProfile"),
            first_thread: find(c"PyInterpreterState_ThreadHead")?,
            next_thread: find(c"PyThreadState_Next")?,
        };
        (calls.set_for_all.is_some() || calls.set_for.is_some()).then_some(calls)
    };
    let missing = || Problem::refused("This Python does not export its profiling calls, so no step can be recorded.");
    CALLS.get_or_init(find_all).as_ref().map(drop).ok_or_else(missing)
}

fn calls() -> Option<&'static Calls> {
    CALLS.get()?.as_ref()
}

fn threads(_: Python, calls: &Calls) -> Vec<Thread> {
    // SAFETY: the GIL is held, and a thread's state is taken off that list only with it.
    unsafe {
        let first = Some((calls.first_thread)(ffi::PyInterpreterState_Get())).filter(|thread| !thread.is_null());
        std::iter::successors(first, |thread| Some((calls.next_thread)(*thread)).filter(|next| !next.is_null()))
            .collect()
    }
}

/// The id of the thread that was started last. Ids only grow.
pub fn newest_thread(_: Python) -> u64 {
    // SAFETY: the GIL is held, so the list has at least this thread, and none is taken off it.
    calls().map_or(0, |calls| unsafe {
        ffi::PyThreadState_GetID((calls.first_thread)(ffi::PyInterpreterState_Get())) as u64
    })
}

pub fn set_here(_: Python, function: Option<Function>) {
    // SAFETY: the GIL is held.
    calls().inspect(|calls| unsafe { (calls.set)(function, std::ptr::null_mut()) });
}

pub fn set_everywhere(py: Python, function: Option<Function>) {
    let Some(calls) = calls() else { return };
    // SAFETY: the GIL is held.
    unsafe {
        match (calls.set_for_all, calls.set_for) {
            (Some(set), _) => set(function, std::ptr::null_mut()),
            (None, set) => {
                threads(py, calls).into_iter().for_each(|it| _ = set.map(|set| set(it, function, std::ptr::null_mut())))
            }
        }
    }
}

/// It is taken only with the GIL.
fn spared(_: Python) -> MutexGuard<'static, Vec<i64>> {
    SPARED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Says whether `remove_everywhere` leaves the calling thread its profile function.
pub fn spare_here(py: Python, is_spared: bool) {
    // SAFETY: the GIL is held.
    let own = unsafe { ffi::PyThreadState_GetID(ffi::PyThreadState_Get()) };
    let mut ids = spared(py);
    ids.retain(|id| *id != own);
    ids.extend(is_spared.then_some(own));
}

pub fn remove_everywhere(py: Python) {
    let Some(calls) = calls() else { return };
    // SAFETY: the GIL is held, so no thread's state is freed meanwhile.
    let id = |thread: &Thread| unsafe { ffi::PyThreadState_GetID(*thread) };
    let (kept, others): (Vec<_>, Vec<_>) = threads(py, calls).into_iter().partition(|it| spared(py).contains(&id(it)));
    *spared(py) = kept.iter().map(id).collect();
    if kept.is_empty() {
        set_everywhere(py, None);
    } else if let Some(set) = calls.set_for {
        // SAFETY: the same. In a Python that lacks this call, each thread removes its own function at its next event.
        others.into_iter().for_each(|thread| _ = unsafe { set(thread, None, std::ptr::null_mut()) });
    }
}

/// Whether any thread has a profile function other than `ours`. It leaves the calling thread with none.
pub fn is_taken(py: Python, ours: Function) -> bool {
    let state = |thread: Thread| read_words::<STATE_WORDS>(thread as u64);
    set_here(py, Some(ours));
    // SAFETY: the GIL is held.
    let own = state(unsafe { ffi::PyThreadState_Get() });
    set_here(py, None);
    let place = own.and_then(|words| words.iter().position(|word| *word == ours as usize as u64));
    let has_other =
        |thread| state(thread).zip(place).is_some_and(|(words, at)| ![0, ours as usize as u64].contains(&words[at]));
    calls().is_some_and(|calls| threads(py, calls).into_iter().any(has_other))
}
