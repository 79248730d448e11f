//! Starts the Python probe from a thread that the interpreter has never seen.
//!
//! An interpreter that is ending stops such a thread by unwinding it. So no value here has a destructor.

use std::{
    ffi::{CStr, c_char, c_int, c_void},
    sync::{
        OnceLock,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

type Object = *mut c_void;

/// `Py_file_input`.
const STATEMENTS: c_int = 257;
/// Each file that is read gives the GIL up, and a busy program would keep it for 5 ms or far longer every time. So the
/// switch interval is short meanwhile. The interpreter rounds it down to whole microseconds.
const BOOT: &CStr = c"
import sys
usual = sys.getswitchinterval()
sys.setswitchinterval(0.0001)
short = sys.getswitchinterval()
try:
    with open(folder + '/_boot.py', 'rb') as source:
        exec(compile(source.read(), source.name, 'exec'))
    failure = boot_late(folder).encode(errors='replace')
finally:
    if sys.getswitchinterval() == short:
        sys.setswitchinterval(usual + 1e-7)
";

macro_rules! functions {
    ($($name:ident: fn($($argument:ty),*) $(-> $result:ty)?,)*) => {
        /// The parts of CPython's interface that every version from 3.10 on exports.
        #[allow(non_snake_case)]
        #[derive(Clone, Copy)]
        pub struct Python {
            $($name: unsafe extern "C-unwind" fn($($argument),*) $(-> $result)?,)*
        }

        impl Python {
            /// `None` in a program that has no Python.
            pub fn find() -> Option<Self> {
                // SAFETY: each symbol has the signature that its field has.
                unsafe {
                    Some(Self {
                        $($name: std::mem::transmute::<*mut c_void, Option<unsafe extern "C-unwind" fn($($argument),*) $(-> $result)?>>(
                            libc::dlsym(libc::RTLD_DEFAULT, concat!(stringify!($name), "\0").as_ptr().cast())
                        )?,)*
                    })
                }
            }
        }
    };
}

functions! {
    Py_IsInitialized: fn() -> c_int,
    Py_AddPendingCall: fn(extern "C" fn(Object) -> c_int, Object) -> c_int,
    PyEval_SaveThread: fn() -> Object,
    Py_DecRef: fn(Object),
    PyInterpreterState_Main: fn() -> Object,
    PyThreadState_New: fn(Object) -> Object,
    PyThreadState_Clear: fn(Object),
    PyThreadState_DeleteCurrent: fn(),
    PyEval_RestoreThread: fn(Object),
    PyErr_Clear: fn(),
    PyDict_New: fn() -> Object,
    PyDict_SetItemString: fn(Object, *const c_char, Object) -> c_int,
    PyDict_GetItemString: fn(Object, *const c_char) -> Object,
    PyUnicode_DecodeFSDefault: fn(*const c_char) -> Object,
    PyBytes_AsString: fn(Object) -> *const c_char,
    PyRun_StringFlags: fn(*const c_char, c_int, Object, Object, Object) -> Object,
}

impl Python {
    pub fn is_running(self) -> bool {
        // SAFETY: it reads one flag, and may be called at any time.
        unsafe { (self.Py_IsInitialized)() != 0 }
    }

    /// Loads the package in `folder`. `allow_forks` is called once a fork would inherit no lock of this thread.
    /// `finish` gets the reason for a failure, which is empty if there was none.
    ///
    /// # Safety
    /// The interpreter must be running, and this thread must be new to it.
    pub unsafe fn boot(self, folder: &CStr, allow_forks: impl Fn() + Copy, finish: impl Fn(&[u8]) + Copy) {
        // SAFETY: the GIL is held from `PyEval_RestoreThread` on, and no null is passed where an object must be.
        unsafe {
            // From 3.13 on, which has this symbol, a fork itself holds the lock that a new thread's state takes.
            if !libc::dlsym(libc::RTLD_DEFAULT, c"Py_GetConstant".as_ptr()).is_null() {
                allow_forks();
            }
            let thread = (self.PyThreadState_New)((self.PyInterpreterState_Main)());
            allow_forks();
            if thread.is_null() {
                return finish(b"The interpreter has no memory for another thread.");
            }
            IS_WAITING.store(true, SeqCst);
            (self.Py_AddPendingCall)(let_go_of_gil, std::ptr::from_ref(FOUND.get_or_init(|| self)).cast_mut().cast());
            (self.PyEval_RestoreThread)(thread);
            IS_WAITING.store(false, SeqCst);
            let (scope, path) = ((self.PyDict_New)(), (self.PyUnicode_DecodeFSDefault)(folder.as_ptr()));
            let mut failure = std::ptr::null_mut();
            if !scope.is_null() && !path.is_null() && (self.PyDict_SetItemString)(scope, c"folder".as_ptr(), path) == 0
            {
                (self.Py_DecRef)((self.PyRun_StringFlags)(
                    BOOT.as_ptr(),
                    STATEMENTS,
                    scope,
                    scope,
                    std::ptr::null_mut(),
                ));
                (self.PyErr_Clear)();
                failure = (self.PyDict_GetItemString)(scope, c"failure".as_ptr());
            }
            match failure.is_null() {
                true => finish(b"The process's Python could not run the package's _boot.py."),
                false => finish(CStr::from_ptr((self.PyBytes_AsString)(failure)).to_bytes()),
            }
            (self.Py_DecRef)(path);
            (self.Py_DecRef)(scope);
            (self.PyThreadState_Clear)(thread);
            (self.PyThreadState_DeleteCurrent)();
        }
    }
}

/// The longest that the main thread waits for the new one to get a core, and take the GIL.
const HANDOVER_TIMEOUT: Duration = Duration::from_millis(20);

static IS_WAITING: AtomicBool = AtomicBool::new(false);
static FOUND: OnceLock<Python> = OnceLock::new();

/// A main thread that gives the GIL up very often and very briefly would otherwise never hand it over.
extern "C" fn let_go_of_gil(python: Object) -> c_int {
    // SAFETY: the argument is in `FOUND`. A pending call has the GIL, and has it again when it returns.
    unsafe {
        let python = &*python.cast::<Python>();
        let thread = (python.PyEval_SaveThread)();
        let started = Instant::now();
        while IS_WAITING.load(SeqCst) && started.elapsed() < HANDOVER_TIMEOUT {
            std::thread::sleep(Duration::from_micros(200));
        }
        (python.PyEval_RestoreThread)(thread);
    }
    0
}
