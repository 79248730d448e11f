//! Sets the interpreter's profile or trace function from C. One that is set from Python would copy each frame's
//! variables, and `torch.compile` would try to compile it.

use std::{
    ffi::{CStr, c_int, c_void},
    sync::OnceLock,
};

use pyo3::{ffi, prelude::*};
use vramscope_probe::read_words;

/// The events that such a function gets.
pub const CALL: c_int = 0;
pub const LINE: c_int = 2;
pub const RETURN: c_int = 3;
pub const NATIVE_RETURN: c_int = 6;
/// How many words of a thread's state are searched for its function.
const STATE_WORDS: usize = 24;

pub type Thread = *mut ffi::PyThreadState;
pub type Function =
    unsafe extern "C" fn(*mut ffi::PyObject, *mut ffi::PyFrameObject, c_int, *mut ffi::PyObject) -> c_int;
type Set = unsafe extern "C" fn(Option<Function>, *mut ffi::PyObject);

pub static PROFILE: Hook = Hook::new([c"PyEval_SetProfile", c"PyEval_SetProfileAllThreads", c"_PyEval_SetProfile"]);
pub static TRACE: Hook = Hook::new([c"PyEval_SetTrace", c"PyEval_SetTraceAllThreads", c"_PyEval_SetTrace"]);

/// These are outside the stable ABI.
struct Calls {
    set: Set,
    /// From 3.12 on, and before that.
    set_for_all: Option<Set>,
    set_for: Option<unsafe extern "C" fn(Thread, Option<Function>, *mut ffi::PyObject) -> c_int>,
    first_thread: unsafe extern "C" fn(*mut ffi::PyInterpreterState) -> Thread,
    next_thread: unsafe extern "C" fn(Thread) -> Thread,
}

pub struct Hook {
    /// Of the first three calls.
    names: [&'static CStr; 3],
    calls: OnceLock<Option<Calls>>,
}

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

impl Hook {
    const fn new(names: [&'static CStr; 3]) -> Self {
        Self { names, calls: OnceLock::new() }
    }

    /// False if this Python does not export the calls. It takes the dynamic loader's lock, so call it without the GIL.
    pub fn prepare(&self) -> bool {
        // SAFETY: each field has its symbol's signature.
        let find_all = || unsafe {
            let calls = Calls {
                set: find(self.names[0])?,
                set_for_all: find(self.names[1]),
                set_for: find(self.names[2]),
                first_thread: find(c"PyInterpreterState_ThreadHead")?,
                next_thread: find(c"PyThreadState_Next")?,
            };
            (calls.set_for_all.is_some() || calls.set_for.is_some()).then_some(calls)
        };
        self.calls.get_or_init(find_all).is_some()
    }

    fn calls(&self) -> Option<&Calls> {
        self.calls.get()?.as_ref()
    }

    /// The newest first.
    pub fn threads(&self, _: Python) -> Vec<Thread> {
        let Some(calls) = self.calls() else { return Vec::new() };
        // SAFETY: the GIL is held, and a thread's state is taken off that list only with it.
        unsafe {
            let first = Some((calls.first_thread)(ffi::PyInterpreterState_Get())).filter(|thread| !thread.is_null());
            std::iter::successors(first, |thread| Some((calls.next_thread)(*thread)).filter(|next| !next.is_null()))
                .collect()
        }
    }

    pub fn set_here(&self, _: Python, function: Option<Function>) {
        // SAFETY: the GIL is held.
        self.calls().inspect(|calls| unsafe { (calls.set)(function, std::ptr::null_mut()) });
    }

    /// It does nothing in a Python that lacks the call. `thread` must be one of `threads`.
    pub fn set_for(&self, _: Python, thread: Thread, function: Option<Function>) {
        // SAFETY: the GIL is held.
        self.calls().and_then(|calls| calls.set_for).map(|set| unsafe { set(thread, function, std::ptr::null_mut()) });
    }

    pub fn set_everywhere(&self, py: Python, function: Option<Function>) {
        match self.calls().and_then(|calls| calls.set_for_all) {
            // SAFETY: the GIL is held.
            Some(set) => unsafe { set(function, std::ptr::null_mut()) },
            None => self.threads(py).into_iter().for_each(|thread| self.set_for(py, thread, function)),
        }
    }

    /// Whether any thread has a function other than `ours`. It leaves the calling thread with none.
    pub fn is_taken(&self, py: Python, ours: Function) -> bool {
        let state = |thread: Thread| read_words::<STATE_WORDS>(thread as u64);
        self.set_here(py, Some(ours));
        // SAFETY: the GIL is held.
        let own = state(unsafe { ffi::PyThreadState_Get() });
        self.set_here(py, None);
        let place = own.and_then(|words| words.iter().position(|word| *word == ours as usize as u64));
        let has_other = |thread| {
            state(thread).zip(place).is_some_and(|(words, at)| ![0, ours as usize as u64].contains(&words[at]))
        };
        self.threads(py).into_iter().any(has_other)
    }
}

/// As Python's `threading.get_ident` gives it.
pub fn this_thread() -> u64 {
    // SAFETY: it cannot fail.
    unsafe { libc::pthread_self() as u64 }
}
