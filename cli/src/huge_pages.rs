//! Asks for huge pages behind large allocations. A fifth of the time for reading a snapshot otherwise goes on page
//! faults. The allocators that do this by themselves do it for small allocations too, and the server would grow by it.

use std::alloc::{GlobalAlloc, Layout, System};

/// Two huge pages. A server that has opened no file allocates nothing so large.
const LARGE_BYTES: usize = 4 << 20;
/// Where pages are larger, the advice is refused, and nothing else changes.
const PAGE_BYTES: usize = 4096;

struct HugePages;

#[global_allocator]
static ALLOCATOR: HugePages = HugePages;

#[inline(always)]
fn advised(start: *mut u8, size: usize) -> *mut u8 {
    if size >= LARGE_BYTES && !start.is_null() {
        let offset = start as usize % PAGE_BYTES;
        // SAFETY: this advice changes no contents, and the range is the allocation's own pages.
        unsafe { libc::madvise(start.wrapping_sub(offset).cast(), offset + size, libc::MADV_HUGEPAGE) };
    }
    start
}

// SAFETY: each call goes to the system's allocator as it came.
unsafe impl GlobalAlloc for HugePages {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        advised(unsafe { System.alloc(layout) }, layout.size())
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, start: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: as above.
        advised(unsafe { System.realloc(start, layout, size) }, size)
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(start, layout) }
    }
}
