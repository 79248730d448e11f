//! Lets go of memory that only the start needed: the driver's set-up, the command line's grammar, the API's document.

use procfs::process::{MMPermissions, MMapPath, MemoryMap, Process};

const LEAST_TABLE_BYTES: u64 = 4 << 20;

/// What is needed again comes back from the page cache.
pub fn unload_start_up_code() {
    let is_clean_file = |map: &MemoryMap| {
        let is_unchanged = ["Anonymous", "Swap"].iter().all(|name| map.extension.map.get(*name) == Some(&0));
        matches!(map.pathname, MMapPath::Path(_))
            && map.perms.contains(MMPermissions::PRIVATE)
            && !map.perms.contains(MMPermissions::WRITE)
            && is_unchanged
    };
    for map in Process::myself().and_then(|me| me.smaps()).into_iter().flatten().filter(is_clean_file) {
        // SAFETY: no page of it differs from its file or can be written, so each reads the same afterwards.
        unsafe {
            libc::madvise(map.address.0 as *mut _, (map.address.1 - map.address.0) as usize, libc::MADV_DONTNEED)
        };
    }
}

/// NVML fills a table of 13 MiB with zeros when it starts, and uses a few pages of it. A page that is given back reads as
/// zeros again. Another thread could write to one meanwhile, so this does nothing once there is any.
pub fn release_zeroed_pages() {
    let Some(me) = Process::myself().ok().filter(|me| me.stat().is_ok_and(|stat| stat.num_threads == 1)) else {
        return;
    };
    let is_large_and_plain = |map: &MemoryMap| {
        let perms = MMPermissions::READ | MMPermissions::WRITE | MMPermissions::PRIVATE;
        map.pathname == MMapPath::Anonymous && map.perms == perms && map.address.1 - map.address.0 >= LEAST_TABLE_BYTES
    };
    let page_bytes = procfs::page_size() as usize;
    let zeros = vec![0_u8; page_bytes];
    for map in me.maps().into_iter().flatten().filter(is_large_and_plain) {
        let pages = (map.address.0 as usize..map.address.1 as usize).step_by(page_bytes);
        // SAFETY: the page is readable, and no other thread exists to change or unmap it.
        let is_zero = |page: &usize| unsafe { libc::memcmp(*page as *const _, zeros.as_ptr().cast(), page_bytes) == 0 };
        for run in pages.filter(is_zero).collect::<Vec<_>>().chunk_by(|a, b| a + page_bytes == *b) {
            // SAFETY: these pages are private, anonymous and all zeros, so each reads the same afterwards.
            unsafe { libc::madvise(run[0] as *mut _, run.len() * page_bytes, libc::MADV_DONTNEED) };
        }
    }
}
