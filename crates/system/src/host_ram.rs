//! How much host RAM a process may still take. Past it the kernel does not fail an allocation: it kills.

use std::{fs, path::Path};

use procfs::Current;

/// A cgroup hierarchy's mount, and its names for the limit, the use and the page cache that can be evicted.
const HIERARCHIES: [[&str; 4]; 2] = [
    ["/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"],
    ["/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"],
];

/// Less a `reserve`, which is a share of all the host's RAM.
pub fn available_bytes(pid: u32, reserve: f64) -> Option<u64> {
    let available = procfs::Meminfo::current()
        .ok()
        .and_then(|info| Some(info.mem_available?.saturating_sub((reserve * info.mem_total as f64) as u64)));
    let groups = procfs::process::Process::new(pid as i32)
        .and_then(|process| process.cgroups())
        .map(|groups| groups.0)
        .unwrap_or_default();
    let limits = groups.iter().flat_map(|group| Path::new(group.pathname.trim_start_matches('/')).ancestors());
    limits
        .flat_map(|group| HIERARCHIES.map(|[mount, names @ ..]| available_in(&Path::new(mount).join(group), names)))
        .flatten()
        .chain(available)
        .min()
}

fn available_in(group: &Path, [limit, used, evictable]: [&str; 3]) -> Option<u64> {
    let read = |name| fs::read_to_string(group.join(name)).ok();
    let number = |text: &str| text.trim().parse::<u64>().ok();
    let cache = read("memory.stat")?.lines().find_map(|line| number(line.strip_prefix(evictable)?)).unwrap_or(0);
    Some(number(&read(limit)?)?.saturating_sub(number(&read(used)?)?.saturating_sub(cache)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn page_cache_counts_as_room() {
        let folder = tempfile::tempdir().unwrap();
        let group = folder.path();
        let [_, names @ ..] = HIERARCHIES[0];
        fs::write(group.join("memory.current"), "700\n").unwrap();
        fs::write(group.join("memory.stat"), "anon 500\ninactive_file 200\n").unwrap();
        let available = ["1000\n", "max\n"].map(|limit| {
            fs::write(group.join("memory.max"), limit).unwrap();
            available_in(group, names)
        });
        assert_eq!(available, [Some(500), None]);
    }
}
