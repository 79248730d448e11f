//! Keeps a search within the memory that the program can still get. Rust aborts where an allocation fails.

use std::ptr::null_mut;

/// What the rest of a search may take, with room to spare: at the least, and for each thing that the walk has met.
const LEAST_BYTES: usize = 12 << 20;
const BYTES_PER_OBJECT: usize = 160;
const BYTES_PER_REFERENCE: usize = 64;
const BYTES_PER_ARRAY: usize = 640;
/// Naming or emptying a container lists its entries.
const BYTES_PER_ENTRY: usize = 96;

#[derive(Clone, Copy, Default)]
pub struct Size {
    pub objects: usize,
    pub references: usize,
    pub arrays: usize,
    pub largest_container: usize,
}

#[derive(Clone, Copy)]
pub struct Room {
    /// What the host and the cgroup had left when the search began.
    available_bytes: u64,
}

impl Room {
    /// It reads files, so call it without the GIL.
    pub fn now() -> Self {
        Self {
            available_bytes: vramscope_system::host_ram::available_bytes(std::process::id(), 0.0).unwrap_or(u64::MAX),
        }
    }

    /// Whether a search that has come this far could be finished.
    pub fn allows(self, size: Size) -> bool {
        let bytes = LEAST_BYTES
            + BYTES_PER_OBJECT * size.objects
            + BYTES_PER_REFERENCE * size.references
            + BYTES_PER_ARRAY * size.arrays
            + BYTES_PER_ENTRY * size.largest_container;
        bytes as u64 <= self.available_bytes && can_map(bytes)
    }
}

/// The kernel judges this by `ulimit -v`, `ulimit -d` and its rule for overcommitting. No page is touched.
fn can_map(bytes: usize) -> bool {
    let (protection, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: it makes a new mapping, and removes that one.
    unsafe {
        let mapped = libc::mmap(null_mut(), bytes, protection, flags, -1, 0);
        mapped != libc::MAP_FAILED && libc::munmap(mapped, bytes) == 0
    }
}
