//! NVML fills a static table of 13 MiB with zeros when it starts, and then uses a few pages of it. The rest can go back
//! to the kernel, since a page that was given back reads as zeros again.

use std::ops::Range;

use procfs::process::{MMPermissions, MMapPath, Process};
use vramscope_system::{maps_file, memory_maps};

/// How the name begins of the thread that libcuda starts when NVML loads it.
const DRIVERS_THREAD: &str = "cuda";

/// Does nothing once the program has a second thread of its own, which could call NVML and write to a page meanwhile.
pub fn release_unused_pages() {
    if let Some(table) = find_table().filter(|_| own_threads() == Some(1)) {
        // SAFETY: the mapping is private and anonymous. Only NVML writes to it, and no other thread can be in NVML.
        unsafe { release_zero_pages(table) };
    }
}

fn own_threads() -> Option<usize> {
    let is_drivers = |name: &str| name.starts_with(DRIVERS_THREAD);
    let threads = Process::myself().ok()?.tasks().ok()?;
    Some(threads.flatten().filter(|thread| !thread.stat().is_ok_and(|stat| is_drivers(&stat.comm))).count())
}

/// A library's zeroed statics are the anonymous mapping that follows its file's last one.
fn find_table() -> Option<Range<usize>> {
    let plain = MMPermissions::READ | MMPermissions::WRITE | MMPermissions::PRIVATE;
    memory_maps("self")?.windows(2).find_map(|pair| {
        let [file, next] = pair else { return None };
        let is_table = maps_file(&pair[..1], "/libnvidia-ml.so")
            && [file.perms, next.perms] == [plain; 2]
            && file.address.1 == next.address.0
            && next.pathname == MMapPath::Anonymous;
        is_table.then_some(next.address.0 as usize..next.address.1 as usize)
    })
}

/// # Safety
/// The range must be whole pages of private, anonymous memory, which no other thread writes to or unmaps.
unsafe fn release_zero_pages(range: Range<usize>) {
    let page_bytes = procfs::page_size() as usize;
    let zeros = vec![0_u8; page_bytes];
    // SAFETY: the caller vouches that the page can be read.
    let is_zero = |page: &usize| unsafe { libc::memcmp(*page as *const _, zeros.as_ptr().cast(), page_bytes) == 0 };
    let pages: Vec<_> = range.step_by(page_bytes).filter(is_zero).collect();
    for run in pages.chunk_by(|a, b| a + page_bytes == *b) {
        // SAFETY: these pages are all zeros, so each reads the same afterwards.
        unsafe { libc::madvise(run[0] as *mut _, run.len() * page_bytes, libc::MADV_DONTNEED) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_pages_of_zeros_are_given_back() {
        let page_bytes = procfs::page_size() as usize;
        let (length, mut is_resident) = (5 * page_bytes, [0_u8; 5]);
        // SAFETY: the mapping is this test's own.
        let table = unsafe {
            let (access, kind) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
            let start = libc::mmap(std::ptr::null_mut(), length, access, kind | libc::MAP_POPULATE, -1, 0);
            let table = std::slice::from_raw_parts_mut(start.cast::<u8>(), length);
            (table[2 * page_bytes - 1], table[4 * page_bytes]) = (7, 9);
            release_zero_pages(start as usize..start as usize + length);
            libc::mincore(start, length, is_resident.as_mut_ptr());
            table
        };
        assert_eq!(is_resident.map(|flags| flags & 1), [0, 1, 0, 0, 1]);
        let written: Vec<_> = table.iter().copied().enumerate().filter(|(_, byte)| *byte != 0).collect();
        assert_eq!(written, [(2 * page_bytes - 1, 7), (4 * page_bytes, 9)]);
    }
}
