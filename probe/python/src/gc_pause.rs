//! Keeps the probe's own allocations from starting a collection, which would run the user's finalizers on its thread.
//!
//! It raises the collector's threshold and leaves `gc.disable()` alone: the program may read or set that flag while
//! the probe's Python code has yielded the GIL.

use std::sync::atomic::{AtomicI32, AtomicUsize, Ordering::Relaxed};

use pyo3::{ffi, prelude::*, sync::PyOnceLock};

/// Never reached, and no program's own choice.
const RAISED: i32 = i32::MAX - 7;

static GC: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
static DEPTH: AtomicUsize = AtomicUsize::new(0);
static USUAL: AtomicI32 = AtomicI32::new(0);

/// After `attach`, the probe's `gc` may be in no `sys.modules`, and importing it here would put it there.
pub fn use_module(gc: Bound<PyModule>) {
    let _ = GC.set(gc.py(), gc.unbind());
}

pub fn gc(py: Python<'_>) -> PyResult<&Bound<'_, PyModule>> {
    Ok(GC.get_or_try_init(py, || py.import("gc").map(Bound::unbind))?.bind(py))
}

/// Sets the threshold to what `choose` makes of the present one.
fn adjust(py: Python, choose: impl FnOnce(i32) -> i32) -> PyResult<()> {
    // SAFETY: the GIL is held until the flag is as it was, so nobody sees it change.
    let was_enabled = unsafe { ffi::PyGC_Disable() } != 0;
    let outcome = gc(py).and_then(|gc| {
        let present = gc.call_method0("get_threshold")?.get_item(0)?.extract()?;
        gc.call_method1("set_threshold", (choose(present),)).map(drop)
    });
    if was_enabled {
        // SAFETY: as above.
        unsafe { ffi::PyGC_Enable() };
    }
    outcome
}

/// A threshold that the program has set meanwhile stays.
fn lower(py: Python) -> PyResult<()> {
    adjust(py, |present| if present == RAISED { USUAL.load(Relaxed) } else { present })
}

pub fn without_collection<T>(py: Python, work: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
    struct Leave<'py>(Python<'py>);
    impl Drop for Leave<'_> {
        fn drop(&mut self) {
            if DEPTH.fetch_update(Relaxed, Relaxed, |depth| depth.checked_sub(1)) == Ok(1) {
                let _ = lower(self.0);
            }
        }
    }
    DEPTH.fetch_add(1, Relaxed);
    let _leave = Leave(py);
    adjust(py, |present| {
        if present != RAISED {
            USUAL.store(present, Relaxed);
        }
        RAISED
    })?;
    work()
}

/// The thread that would have lowered the threshold does not exist in a forked child.
pub fn after_fork(py: Python) -> PyResult<()> {
    DEPTH.store(0, Relaxed);
    lower(py)
}
