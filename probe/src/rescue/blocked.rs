//! Finds a thread of the program that is blocked in the driver, as every CUDA call of a parked process is.
//!
//! Such a thread sleeps on a futex. The return addresses on its stack are the driver's, and further up another library's.

use std::{
    fs,
    ops::Range,
    time::{Duration, Instant},
};

use procfs::process::{MMPermissions, MMapPath, MemoryMap};
use vramscope_gpu::{is_driver_file, is_drivers_thread};

use crate::own_memory::{read_words, words_from};

/// The driver's frames take less than this.
const STACK_PAGES: u64 = 8;
/// A stale word in the C library's frames may be an address in the driver, but hardly two.
const LEAST_DRIVER_FRAMES: usize = 2;
/// From its list of robust mutexes on, glibc's record of a thread has at least so many words, with the start function among them.
const THREAD_WORDS: usize = 128;
/// A thread that has begun a call has used at least this much CPU.
const LEAST_CPU_SECONDS: f64 = 5e-6;
/// The threads are looked at this often even if none seems to have run.
const MAX_PERIOD: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq)]
enum Code {
    Driver,
    /// The C library and the probe, which are also on the stacks of the driver's own threads.
    Runtime,
    Program,
}

pub struct DriverWatch {
    /// In the order of their addresses.
    code: Vec<(Range<u64>, Code)>,
    /// When the threads were last looked at, and the program's CPU time then.
    looked: Option<(Instant, f64)>,
}

fn kind_of(map: &MemoryMap) -> Code {
    let MMapPath::Path(path) = &map.pathname else { return Code::Program };
    let path = path.to_string_lossy();
    if is_driver_file(&path) {
        Code::Driver
    } else if ["/libc.so", "/libc-", "/libpthread", "/libgcc_s", "/ld-", "/vramscope/"]
        .iter()
        .any(|it| path.contains(it))
    {
        Code::Runtime
    } else {
        Code::Program
    }
}

impl DriverWatch {
    pub fn new() -> Self {
        let maps = vramscope_system::memory_maps("self").unwrap_or_default();
        let code = maps.iter().filter(|map| map.perms.contains(MMPermissions::EXECUTE));
        Self { code: code.map(|map| (map.address.0..map.address.1, kind_of(map))).collect(), looked: None }
    }

    fn code_at(&self, address: u64) -> Option<Code> {
        let (range, code) = self.code.get(self.code.partition_point(|(range, _)| range.end <= address))?;
        range.contains(&address).then_some(*code)
    }

    fn is_blocked(&self, task: &fs::DirEntry) -> Option<bool> {
        let call = fs::read_to_string(task.path().join("syscall")).ok()?;
        let words: Vec<_> = call.split_whitespace().collect();
        if words.first()?.parse() != Ok(libc::SYS_futex) {
            return None;
        }
        let stack = u64::from_str_radix(words.get(7)?.strip_prefix("0x")?, 16).ok()?;
        let owners = |pages| words_from(stack, pages).into_iter().filter_map(|word| self.code_at(word));
        let mut innermost = owners(2).filter(|code| *code != Code::Runtime).take(LEAST_DRIVER_FRAMES);
        if !(0..LEAST_DRIVER_FRAMES).all(|_| innermost.next() == Some(Code::Driver)) {
            return None;
        }
        let name = fs::read_to_string(task.path().join("comm")).ok()?;
        let is_programs = !is_drivers_thread(&name) && !name.starts_with("vramscope-");
        let is_call = is_programs
            && owners(STACK_PAGES).any(|code| code == Code::Program)
            && !self.is_started_by_driver(task.file_name().to_str()?.parse().ok()?);
        if is_call {
            log::debug!("the thread {} ({}) is blocked in the driver", task.file_name().display(), name.trim());
        }
        Some(is_call)
    }

    /// The driver's thread for host callbacks has the program's name, and stale addresses of the program on its stack.
    fn is_started_by_driver(&self, thread: libc::pid_t) -> bool {
        let (mut list, mut size) = (0_u64, 0_usize);
        // SAFETY: it writes one address and one size, or fails.
        unsafe { libc::syscall(libc::SYS_get_robust_list, thread, &raw mut list, &raw mut size) };
        read_words::<THREAD_WORDS>(list).into_iter().flatten().any(|word| self.code_at(word) == Some(Code::Driver))
    }

    /// `cpu_seconds` is the program's CPU time. No thread can have begun a call unless that has grown.
    pub fn has_blocked_call(&mut self, cpu_seconds: f64) -> bool {
        let is_unchanged = |(then, before): (Instant, f64)| {
            (cpu_seconds - before).abs() < LEAST_CPU_SECONDS && then.elapsed() < MAX_PERIOD
        };
        if self.looked.is_some_and(is_unchanged) {
            return false;
        }
        let mut tasks = fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
        let is_found = tasks.any(|task| self.is_blocked(&task) == Some(true));
        self.looked = (!is_found).then(|| (Instant::now(), cpu_seconds));
        is_found
    }
}
