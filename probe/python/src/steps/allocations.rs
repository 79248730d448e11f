//! Has PyTorch's allocators report to the probe, in the place that a thread has for a profiler's state.
//!
//! Autograd passes that state on to its own threads. PyTorch's profiler is not used, since reading its results takes
//! longer than the step, and its memory history is not, as that exists only for GPUs and may be the program's.
//!
//! The object has the layout of a `c10::MemoryReportingInfoBase`. Beyond that it is all zeros, which a profiler's state
//! has when it is off. Each start checks that PyTorch calls the functions which it is expected to.

use std::{
    cell::Cell,
    ffi::c_int,
    sync::{
        Mutex, MutexGuard, OnceLock, PoisonError,
        atomic::{
            AtomicBool, AtomicI32, AtomicPtr, AtomicU32, AtomicU64,
            Ordering::{Relaxed, SeqCst},
        },
    },
};

use crate::thread_hooks::this_thread;
use libloading::os::unix::Library;
use pyo3::ffi;
use vramscope_analysis::peaks::log::Entry;
use vramscope_protocol::problem::{Problem, Result};

/// About 100 MiB of the program's RAM. Generating a thousand tokens with a large model makes as many. The entries about
/// operators have the same limit again.
pub const MAX_ENTRIES: usize = 2_500_000;

const CPU: u8 = 0;
const CUDA: u8 = 1;
/// No device has this type.
const SELF_TEST: u8 = 0x7f;
/// The profiler's number among the kinds of state, in versions where that is no symbol.
const PROFILER_STATE: usize = 2;
/// At this level, the CPU's allocator does not warn of each block that is older than the recording.
const ONLY_ERRORS: c_int = 2;

const UNKNOWN_LAYOUT: &str = "This PyTorch reports its allocations in an unknown format. Upgrade vramscope.";
pub const PROFILER_RUNS: &str = "\
    The program is running PyTorch's profiler, which vramscope does not interrupt. Try again when the profiler has \
    stopped.";

#[derive(Default)]
pub struct Entries {
    pub all: Vec<Entry>,
    /// How many are not about operators.
    count: usize,
}

impl Entries {
    pub fn is_full(&self) -> bool {
        self.count >= MAX_ENTRIES
    }
}

static ENTRIES: Mutex<Entries> = Mutex::new(Entries { all: Vec::new(), count: 0 });
static IS_ON: AtomicBool = AtomicBool::new(false);
static IS_FOR_CPU: AtomicBool = AtomicBool::new(false);
static IS_COUNTED: AtomicBool = AtomicBool::new(false);
static HAS_PASSED_TEST: AtomicBool = AtomicBool::new(false);
static USUAL_LOG_LEVEL: AtomicI32 = AtomicI32::new(ONLY_ERRORS);

thread_local! {
    /// It has no destructor, since registering one takes the dynamic loader's lock.
    static IS_REPORTING: Cell<bool> = const { Cell::new(false) };
}

/// Where the recorded thread is. Only that thread changes it.
pub struct Whereabouts {
    pub thread: AtomicU64,
    /// The innermost frame that is the user's, or null, and its function's place in the log.
    pub frame: AtomicPtr<ffi::PyFrameObject>,
    pub function: AtomicU32,
    /// For autograd's threads: that place and the line, when the backward pass began. Zero is none.
    pub line_at_backward: AtomicU64,
    pub is_distributed: AtomicBool,
}

pub static WHEREABOUTS: Whereabouts = Whereabouts {
    thread: AtomicU64::new(0),
    frame: AtomicPtr::new(std::ptr::null_mut()),
    function: AtomicU32::new(0),
    line_at_backward: AtomicU64::new(0),
    is_distributed: AtomicBool::new(false),
};

impl Whereabouts {
    /// The function's place in the upper half, and the line in the lower.
    pub fn line(&self) -> u64 {
        match self.frame.load(Relaxed) {
            _ if self.thread.load(Relaxed) != this_thread() => self.line_at_backward.load(Relaxed),
            frame if frame.is_null() => 0,
            frame => {
                // SAFETY: it is a running frame of this thread, which cannot change meanwhile, and the call takes no reference.
                let line = unsafe { ffi::PyFrame_GetLineNumber(frame) };
                u64::from(self.function.load(Relaxed)) << 32 | line.max(0) as u64
            }
        }
    }
}

/// PyTorch may hold its allocator's lock while it waits for this one, so nothing that frees a tensor is done under it.
pub fn entries() -> MutexGuard<'static, Entries> {
    ENTRIES.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn push(entry: Entry) {
    let mut entries = entries();
    if !entries.is_full() {
        entries.all.push(entry);
        entries.count += 1;
    }
}

pub fn is_on() -> bool {
    IS_ON.load(Relaxed)
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Device {
    kind: u8,
    index: i8,
}

extern "C" fn report(_: usize, address: u64, bytes: i64, total: u64, _reserved: u64, device: Device) {
    if device.kind == SELF_TEST {
        HAS_PASSED_TEST.store((address, bytes, total) == (1, 2, 3), SeqCst);
    } else if IS_ON.load(Relaxed) && device.kind == if IS_FOR_CPU.load(Relaxed) { CPU } else { CUDA } {
        let line = Some(if bytes > 0 { WHEREABOUTS.line() } else { 0 }).filter(|line| *line as u32 != 0);
        let (line, is_distributed) =
            (line.map(|line| ((line >> 32) as u32, line as u32)), WHEREABOUTS.is_distributed.load(Relaxed));
        push(Entry::Memory {
            device: if device.kind == CPU { -1 } else { device.index },
            address,
            bytes,
            total,
            line,
            is_distributed,
        });
    }
}

/// Only the CPU's allocator asks.
extern "C" fn is_enabled() -> bool {
    IS_ON.load(Relaxed) && IS_FOR_CPU.load(Relaxed)
}

extern "C" fn nothing() -> usize {
    0
}

/// A `std::shared_ptr`: the object, and its counts.
type Shared = [usize; 2];

struct C10 {
    kind: usize,
    /// It is never freed, as a copy of a thread's state may be kept for any time. Nor do its counts reach zero.
    reporter: Shared,
    get: unsafe extern "C" fn(usize) -> usize,
    push: unsafe extern "C" fn(usize, *mut Shared),
    /// Replaces all of the thread's state. Other kinds exist only inside a call to PyTorch, or on mobile devices.
    replace: unsafe extern "C" fn(*mut Shared),
    report: unsafe extern "C" fn(u64, i64, u64, u64, Device),
    is_enabled: unsafe extern "C" fn() -> bool,
    /// The base class's constructor and destructor. Newer versions count its objects, and report nothing while there is none.
    count: Option<[unsafe extern "C" fn(*mut [usize; 8]); 2]>,
    log_level: Option<usize>,
}

static LIBRARY: OnceLock<Option<C10>> = OnceLock::new();

fn new_reporter() -> Shared {
    let mut functions = [nothing as *const () as usize; 32];
    // Two destructors come first, and the report of a failure lies between these.
    (functions[2], functions[4]) = (report as *const () as usize, is_enabled as *const () as usize);
    let table = |functions| Box::leak(Box::new(functions)) as *const [usize; 32] as usize;
    let object = Box::leak(Box::new([0_usize; 512]));
    object[0] = table(functions);
    let counts = Box::leak(Box::new([table([nothing as *const () as usize; 32]), 1 << 30 | 1 << 62]));
    [object.as_ptr() as usize, counts.as_ptr() as usize]
}

/// It takes the dynamic loader's lock, so call it without the GIL, once PyTorch is imported.
pub fn prepare() -> Result<()> {
    // SAFETY: with RTLD_NOLOAD nothing is loaded, and each type is that of the declaration which the mangled name spells.
    let find = || unsafe {
        let library =
            std::mem::ManuallyDrop::new(Library::open(Some("libc10.so"), libc::RTLD_NOLOAD | libc::RTLD_LAZY).ok()?);
        let kind = library.get::<*const usize>("_ZN3c1013DebugInfoKind14PROFILER_STATEE");
        let of_base =
            |member| library.get(&*format!("_ZN3c1023MemoryReportingInfoBase{member}Ev")).ok().map(|found| *found);
        Some(C10 {
            kind: kind.map_or(PROFILER_STATE, |kind| **kind),
            reporter: new_reporter(),
            get: *library.get("_ZN3c1020ThreadLocalDebugInfo3getENS_13DebugInfoKindE").ok()?,
            push: *library
                .get("_ZN3c1020ThreadLocalDebugInfo5_pushENS_13DebugInfoKindESt10shared_ptrINS_13DebugInfoBaseEE")
                .ok()?,
            replace: *library.get("_ZN3c1020ThreadLocalDebugInfo22_forceCurrentDebugInfoESt10shared_ptrIS0_E").ok()?,
            report: *library.get("_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE").ok()?,
            is_enabled: *library.get("_ZN3c1022memoryProfilingEnabledEv").ok()?,
            count: of_base("C2").zip(of_base("D2")).map(Into::into),
            log_level: library.get::<usize>("FLAGS_caffe2_log_level").ok().map(|address| *address),
        })
    };
    LIBRARY.get_or_init(find).as_ref().map(drop).ok_or_else(|| Problem::refused(UNKNOWN_LAYOUT))
}

/// For this thread, and for those to which it hands work.
pub fn start(is_for_cpu: bool) -> Result<()> {
    let c10 = LIBRARY.get().and_then(Option::as_ref).ok_or_else(|| Problem::refused(UNKNOWN_LAYOUT))?;
    // SAFETY: see `C10`. None of these throws.
    unsafe {
        if (c10.get)(c10.kind) != 0 {
            return Err(Problem::refused(PROFILER_RUNS));
        }
        c10.count.inspect(|[construct, _]| construct(&mut [0; 8]));
        IS_COUNTED.store(true, SeqCst);
        (c10.push)(c10.kind, &mut c10.reporter.clone());
        IS_REPORTING.set(true);
        IS_FOR_CPU.store(true, SeqCst);
        IS_ON.store(true, SeqCst);
        (c10.report)(1, 2, 3, 4, Device { kind: SELF_TEST, index: 0 });
        if !HAS_PASSED_TEST.swap(false, SeqCst) || !(c10.is_enabled)() {
            stop();
            return Err(Problem::refused(UNKNOWN_LAYOUT));
        }
        IS_FOR_CPU.store(is_for_cpu, SeqCst);
        if let Some(level) =
            c10.log_level.filter(|_| is_for_cpu).map(|address| AtomicI32::from_ptr(address as *mut c_int))
        {
            USUAL_LOG_LEVEL.store(level.fetch_max(ONLY_ERRORS, SeqCst), SeqCst);
        }
    }
    WHEREABOUTS.thread.store(this_thread(), SeqCst);
    Ok(())
}

/// Any thread may call it. The recorded thread must still call `leave_thread`.
pub fn pause() {
    IS_ON.store(false, SeqCst);
    let Some(c10) = LIBRARY.get().and_then(Option::as_ref) else { return };
    // SAFETY: see `C10`.
    unsafe {
        c10.count.filter(|_| IS_COUNTED.swap(false, SeqCst)).inspect(|[_, destroy]| destroy(&mut [0; 8]));
        if let Some(level) = c10.log_level.map(|address| AtomicI32::from_ptr(address as *mut c_int)) {
            let _ = level.compare_exchange(ONLY_ERRORS, USUAL_LOG_LEVEL.swap(ONLY_ERRORS, SeqCst), SeqCst, SeqCst);
        }
    }
}

/// Takes the reporter from the calling thread, which no other thread can do. False if the thread had none.
pub fn leave_thread() -> bool {
    let Some(c10) = LIBRARY.get().and_then(Option::as_ref).filter(|_| IS_REPORTING.replace(false)) else {
        return false;
    };
    // SAFETY: see `C10`.
    unsafe {
        if (c10.get)(c10.kind) == c10.reporter[0] {
            (c10.replace)(&mut [0, 0]);
        }
    }
    true
}

pub fn stop() {
    pause();
    WHEREABOUTS.frame.store(std::ptr::null_mut(), SeqCst);
    leave_thread();
}
