//! Spilling: PyTorch gets host RAM for what the GPU cannot give, behind addresses that can later get GPU memory.
//!
//! The account is global, since PyTorch's allocator reaches it through plain functions. Its lock is never held during a
//! call into PyTorch or the driver. `taking` gives the memory out, and `returning` moves it back.

mod episodes;
mod returning;
mod taking;

use std::{
    collections::{BTreeMap, HashMap},
    hash::{BuildHasherDefault, DefaultHasher},
    sync::{Arc, MutexGuard},
    time::Instant,
};

use episodes::Episodes;
pub use returning::{is_moving, move_back};
pub use taking::{HEADROOM_BYTES, prepare};
use vramscope_gpu::{Handle, HostMemorySign, Properties};
use vramscope_protocol::rescue::Rescue;
use vramscope_system::PerProcess;

/// A segment of PyTorch's default allocator. It stays ours after it has moved to the GPU.
struct Segment {
    ordinal: u32,
    size_bytes: u64,
    handle: Handle,
    is_on_host: bool,
}

/// A page of an expandable segment. PyTorch owns its handle.
struct Page {
    ordinal: u32,
    size_bytes: u64,
    address: Option<u64>,
    /// What PyTorch asked for.
    properties: Properties,
}

#[derive(Default)]
struct Account {
    limit_bytes: u64,
    /// By address.
    segments: BTreeMap<u64, Segment>,
    pages: HashMap<Handle, Page, BuildHasherDefault<DefaultHasher>>,
    /// By CUDA's number for each device: how much is on the host, and how much of that was free at the last look.
    host_bytes: BTreeMap<u32, u64>,
    free_bytes: BTreeMap<u32, u64>,
    /// Whether each device has been seen to use host RAM.
    is_able: BTreeMap<u32, bool>,
    /// It is there while anything is on the host.
    sign: Option<HostMemorySign>,
    /// Whether segments, and pages, can be spilled yet.
    is_prepared: [bool; 2],
    obstacle: Option<&'static str>,
    on_spill: Option<Arc<dyn Fn() + Send + Sync>>,
    episodes: Episodes,
}

fn account() -> MutexGuard<'static, Account> {
    static ACCOUNT: PerProcess<Account> = PerProcess::new();
    ACCOUNT.lock()
}

impl Account {
    fn total_bytes(&self) -> u64 {
        self.host_bytes.values().sum()
    }

    /// Takes memory that has left the host off the account.
    fn subtract(&mut self, ordinal: u32, size_bytes: u64) {
        self.host_bytes.entry(ordinal).and_modify(|bytes| *bytes -= size_bytes);
        if self.total_bytes() == 0 {
            self.sign = None;
            self.episodes.end();
        }
    }
}

pub fn set_limit(limit_bytes: u64) {
    account().limit_bytes = limit_bytes;
}

pub fn total_bytes() -> u64 {
    account().total_bytes()
}

/// What that device has on the host, and how much of that is in use.
pub fn bytes_on(ordinal: u32) -> (u64, u64) {
    let account = account();
    let [all, free] = [&account.host_bytes, &account.free_bytes].map(|bytes| bytes.get(&ordinal).copied().unwrap_or(0));
    (all, all.saturating_sub(free))
}

/// Returns whether the figure has changed.
pub fn note_free_bytes(ordinal: u32, free_bytes: u64) -> bool {
    account().free_bytes.insert(ordinal, free_bytes).unwrap_or(0) != free_bytes
}

/// The size of each part of that device's memory that is on the host, by its address.
pub fn host_ranges(ordinal: u32) -> BTreeMap<u64, u64> {
    let account = account();
    let segments = account.segments.iter().filter(|(_, it)| it.ordinal == ordinal && it.is_on_host);
    let pages = account.pages.values().filter(|it| it.ordinal == ordinal);
    let pages = pages.filter_map(|page| Some((page.address?, page.size_bytes)));
    segments.map(|(address, segment)| (*address, segment.size_bytes)).chain(pages).collect()
}

/// Why `--spill` does nothing, if it is set.
pub fn obstacle() -> Option<String> {
    let account = account();
    account.obstacle.filter(|_| account.limit_bytes > 0).map(|why| format!("Nothing can be spilled. {why}"))
}

/// True once for each time that the program begins to spill.
pub fn is_new() -> bool {
    account().episodes.take_news()
}

pub fn last_spill() -> Option<Instant> {
    account().episodes.last_spill()
}

/// The episodes that have not been reported, and have ended or whose last spill `is_due`.
pub fn take_rescues(is_due: impl Fn(Instant) -> bool) -> Vec<Rescue> {
    account().episodes.take_rescues(is_due)
}

/// Once in a process's life: that it spills all the time, or cannot spill.
pub fn take_warning() -> Option<String> {
    let why = obstacle();
    account().episodes.take_warning(why)
}
