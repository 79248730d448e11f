//! Lets go of memory that only the start needed: the driver's set-up, the command line's grammar, the API's document.

use procfs::process::{MMPermissions, MMapPath, MemoryMap, Process};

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
