//! Takes the calling thread's backtrace from inside the driver. glibc's `backtrace` will not do, as it loads a library.

use std::{
    ffi::{c_int, c_void},
    ops::Range,
};

use crate::{
    allocations::{CallStack, ScriptFrame},
    nvidia::cuda::own_function,
};

/// Frames outside the driver. Under an interpreter they only have to tell the library, and otherwise the user's line too.
const FRAMES_UNDER_SCRIPT: usize = 16;
const FRAMES: usize = 64;
/// A thread of the driver's own has only the C library's two frames above it.
const THREAD_START_FRAMES: usize = 2;
const GO_ON: c_int = 0;
const STOP: c_int = 4;

unsafe extern "C" {
    fn _Unwind_Backtrace(visit: extern "C" fn(*mut c_void, *mut c_void) -> c_int, state: *mut c_void) -> c_int;
    fn _Unwind_GetIP(context: *mut c_void) -> usize;
    fn _Unwind_GetRegionStart(context: *mut c_void) -> usize;
}

/// The driver's function that was called, as far as it must be known at once.
#[derive(Clone, Copy, PartialEq)]
pub enum Function {
    NewContext,
    SetLimit,
    Allocate,
    CreatePage,
    /// None was, as the thread is the driver's.
    DriversOwn,
    Other,
}

/// Places in the driver, looked up beforehand.
pub struct Landmarks {
    code: Range<usize>,
    functions: Vec<(usize, Function)>,
    exchange_capture_mode: Option<usize>,
    get_context: Option<usize>,
}

struct Walk<'a> {
    landmarks: &'a Landmarks,
    stack: CallStack,
    function: Function,
}

impl Landmarks {
    pub fn new(code: Range<usize>) -> Self {
        let names = [
            (c"cuDevicePrimaryCtxRetain", Function::NewContext),
            (c"cuCtxSetLimit", Function::SetLimit),
            (c"cuMemAlloc_v2", Function::Allocate),
            (c"cuMemCreate", Function::CreatePage),
        ];
        let find = |(name, function)| Some((own_function(name)?, function));
        let exchange_capture_mode = own_function(c"cuThreadExchangeStreamCaptureMode");
        Self {
            code,
            functions: names.into_iter().filter_map(find).collect(),
            exchange_capture_mode,
            get_context: own_function(c"cuCtxGetCurrent"),
        }
    }

    pub fn current_context(&self) -> Option<usize> {
        let mut context = 0;
        // SAFETY: the function only reads this thread's context into one word, and takes no lock.
        unsafe {
            std::mem::transmute::<usize, unsafe extern "C" fn(*mut usize) -> c_int>(self.get_context?)(&mut context)
        };
        (context != 0).then_some(context)
    }

    /// Whether this thread is in the relaxed mode, which a library sets in order to allocate during a graph's capture.
    pub fn is_capturing(&self) -> bool {
        const RELAXED: c_int = 2;
        let Some(address) = self.exchange_capture_mode else { return false };
        // SAFETY: the function only swaps one int with this thread's mode, and takes no lock. Two calls change nothing.
        unsafe {
            let exchange = std::mem::transmute::<usize, unsafe extern "C" fn(*mut c_int) -> c_int>(address);
            let mut mode = RELAXED;
            let is_known = exchange(&mut mode) == 0;
            let was_relaxed = is_known && mode == RELAXED;
            if is_known {
                exchange(&mut mode);
            }
            was_relaxed
        }
    }

    pub fn capture(&self, script: Vec<ScriptFrame>) -> (CallStack, Function) {
        let stack = CallStack { script, ..CallStack::default() };
        let mut walk = Walk { landmarks: self, stack, function: Function::Other };
        // SAFETY: `visit` gets this `Walk`, and nothing else uses it meanwhile.
        unsafe { _Unwind_Backtrace(visit, (&raw mut walk).cast()) };
        let is_drivers_own = walk.stack.native.len() <= THREAD_START_FRAMES && walk.stack.script.is_empty();
        let function =
            if is_drivers_own && walk.function == Function::Other { Function::DriversOwn } else { walk.function };
        (walk.stack, function)
    }
}

extern "C" fn visit(context: *mut c_void, walk: *mut c_void) -> c_int {
    // SAFETY: the unwinder gives a frame's context, and the state that `capture` gave it.
    let (walk, address, start) =
        unsafe { (&mut *walk.cast::<Walk>(), _Unwind_GetIP(context), _Unwind_GetRegionStart(context)) };
    let (stack, is_in_driver) = (&mut walk.stack, walk.landmarks.code.contains(&address));
    if is_in_driver && stack.native.is_empty() {
        stack.entry = address - 1;
        let known = walk.landmarks.functions.iter().find(|(known, _)| *known == start);
        walk.function = known.map_or(walk.function, |(_, function)| *function);
    } else if !is_in_driver && stack.entry != 0 && address != 0 {
        stack.native.push(address - 1);
    }
    let most = if stack.script.is_empty() { FRAMES } else { FRAMES_UNDER_SCRIPT };
    if stack.native.len() < most { GO_ON } else { STOP }
}
