//! How a probe that `attach` has loaded says how its start went. It writes into a page that `attach` reads.

use std::sync::atomic::AtomicU32;

/// The function that the native probe exports. It takes a pointer to a `LoadReport`.
pub const ENTRY: &str = "vramscope_attach";

/// A `fork` in the program waits until this state is over, as a child would inherit a half-loaded library.
pub const LOADING: u32 = 0;
pub const STARTING: u32 = 1;
pub const STARTED: u32 = 2;
pub const FAILED: u32 = 3;

pub const MESSAGE_BYTES: usize = 1024;

#[repr(C)]
pub struct LoadReport {
    pub state: AtomicU32,
    /// Why it failed, up to a zero byte.
    pub message: [u8; MESSAGE_BYTES],
}
