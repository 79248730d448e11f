//! What stands behind PyTorch's allocator when the GPU has no more memory for it.

use crate::mapper::{Handle, Properties};

/// Its methods run inside PyTorch's allocator, which holds its lock, but outside the driver.
pub trait Overflow: Sync {
    /// Whether a request that may fit should go to the host all the same.
    fn prefers_host(&self, size_bytes: u64) -> bool;
    /// A segment's address.
    fn allocate(&self, size_bytes: u64) -> Option<u64>;
    /// False if the segment is not one of `allocate`'s.
    fn free(&self, address: u64) -> bool;

    /// A page of an expandable segment. `wanted` are the properties that PyTorch asked for.
    fn create_page(&self, size_bytes: u64, wanted: &Properties) -> Option<Handle>;
    /// These two are told of every page.
    fn note_mapped(&self, handle: Handle, address: u64);
    fn note_released(&self, handle: Handle);
}
