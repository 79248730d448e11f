//! An allocation that the driver has just refused, and that has not yet failed for the program.

/// A library that empties its own cache after a refusal, and then asks again.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CachingLibrary {
    PyTorch,
    CuPy,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Attempt {
    /// That library will ask again.
    First(CachingLibrary),
    /// That library has emptied its cache.
    Second(CachingLibrary),
    /// The caller is not known to ask again.
    Only,
}

#[derive(Clone, Debug)]
pub struct Refusal {
    pub size_bytes: u64,
    /// With no prefix. `None` before the process has memory on that GPU.
    pub uuid: Option<String>,
    pub attempt: Attempt,
    /// The process has loaded another library that has a cache.
    pub has_other_library: bool,
    /// The thread's context, for `Driver::with_context`.
    pub context: Option<usize>,
    /// The memory is a page that will be mapped, as for an expandable segment.
    pub is_page: bool,
    /// The driver is making a context.
    pub is_new_context: bool,
    /// The driver asked on a thread of its own, as it does to restore a parked process.
    pub is_drivers_own: bool,
}

/// It runs inside the driver, which holds its locks, so it must not call the driver. Its second argument repeats the
/// call, and says whether that has succeeded.
pub type RefusalHandler = fn(&Refusal, &mut dyn FnMut() -> bool);
