//! Takes the probe's large buffers straight from the kernel, so that they go back when a search ends.
//!
//! glibc would keep them. Once it has freed one, it also serves the program's own large requests in another way.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    ptr::null_mut,
};

/// glibc's own threshold, before it adapts.
const LARGE_BYTES: usize = 128 << 10;
const PAGE_BYTES: usize = 4096;

struct LargeFromKernel;

#[global_allocator]
static ALLOCATOR: LargeFromKernel = LargeFromKernel;

fn is_large(size: usize, layout: Layout) -> bool {
    size >= LARGE_BYTES && layout.align() <= PAGE_BYTES
}

fn or_null(mapped: *mut libc::c_void) -> *mut u8 {
    if mapped == libc::MAP_FAILED { null_mut() } else { mapped.cast() }
}

fn map(size: usize) -> *mut u8 {
    let (protection, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: it makes a new mapping, which is zeroed and starts at a page.
    or_null(unsafe { libc::mmap(null_mut(), size, protection, flags, -1, 0) })
}

// SAFETY: a block's layout says which of the two allocators has it, and each call goes to that one.
unsafe impl GlobalAlloc for LargeFromKernel {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are passed on.
        if is_large(layout.size(), layout) { map(layout.size()) } else { unsafe { System.alloc(layout) } }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the same.
        if is_large(layout.size(), layout) { map(layout.size()) } else { unsafe { System.alloc_zeroed(layout) } }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the same.
        unsafe {
            match is_large(layout.size(), layout) {
                true => _ = libc::munmap(block.cast(), layout.size()),
                false => System.dealloc(block, layout),
            }
        }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the same. A block that changes its allocator is copied, as far as both have room.
        unsafe {
            match (is_large(layout.size(), layout), is_large(size, layout)) {
                (true, true) => or_null(libc::mremap(block.cast(), layout.size(), size, libc::MREMAP_MAYMOVE)),
                (false, false) => System.realloc(block, layout, size),
                _ => {
                    let moved = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
                    if !moved.is_null() {
                        moved.copy_from_nonoverlapping(block, size.min(layout.size()));
                        self.dealloc(block, layout);
                    }
                    moved
                }
            }
        }
    }
}
