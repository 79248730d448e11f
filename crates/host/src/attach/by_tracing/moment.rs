//! Chooses a thread, and a moment at which it can call `pthread_create`, which calls `malloc`.
//!
//! That is so when it waits in a system call that no allocator makes under its lock, or runs code outside the C library
//! and every allocator. It must not be in a signal handler that interrupted one of those.

use std::{fs, ops::Range};

use libc::*;
use nix::{
    sched::{CpuSet, sched_setaffinity},
    unistd::Pid,
};
use procfs::process::{MMapPath, MemoryMap, Process};

use super::{machine_code::PAGE, memory::Memory, program::Program, thread::Registers};

/// The kernel's own results for a call that is to be started again, the last with what it has kept of the first try.
const RESTART: Range<i64> = -514..-511;
const RESTART_UNLESS_HANDLED: i64 = -514;
const RESUME: i64 = -516;

/// Calls that go on where they were, after a stop.
const WAITS: [c_long; 9] = [
    SYS_nanosleep,
    SYS_clock_nanosleep,
    SYS_poll,
    SYS_ppoll,
    SYS_select,
    SYS_pselect6,
    SYS_pause,
    SYS_rt_sigsuspend,
    SYS_restart_syscall,
];
/// Calls that have had no effect when they are interrupted. Some say `EINTR`, and are then started again from here.
const RECEIVES: [c_long; 10] = [
    SYS_read,
    SYS_readv,
    SYS_recvfrom,
    SYS_recvmsg,
    SYS_accept,
    SYS_accept4,
    SYS_wait4,
    SYS_waitid,
    SYS_flock,
    SYS_fcntl,
];
const EPOLL_WAITS: [c_long; 2] = [SYS_epoll_wait, SYS_epoll_pwait];
const OTHER_EINTR: [c_long; 9] = [
    SYS_rt_sigtimedwait,
    SYS_epoll_pwait2,
    SYS_semop,
    SYS_semtimedop,
    SYS_io_getevents,
    SYS_write,
    SYS_writev,
    SYS_sendto,
    SYS_sendmsg,
];
/// A thread that has just made one of these is not inside an allocator.
const ORDINARY: [c_long; 8] =
    [SYS_ioctl, SYS_stat, SYS_newfstatat, SYS_getdents64, SYS_pread64, SYS_sendto, SYS_sendmsg, SYS_lseek];

const SYSCALL_INSTRUCTION: [u8; 2] = [0x0f, 0x05];
/// `mov rax, 15; syscall`, to which a signal handler returns.
const SIGNAL_RETURN: [u8; 9] = [0x48, 0xc7, 0xc0, 15, 0, 0, 0, 0x0f, 0x05];
/// In a signal's frame, the word that has the interrupted instruction's address, counted from the return address.
const INTERRUPTED_AT: usize = 22;
/// How much of the stack must be free, and how much of it is searched for a signal's frame.
const STACK_NEEDED: u64 = 48 << 10;
const STACK_SEARCHED: u64 = 64 << 10;
/// More than the C library's record of a thread has, and more than lies between its start and the end of the stack's block.
const THREAD_RECORD_WORDS: usize = 512;
const MAX_RECORD_GAP: u64 = 4 * PAGE;
/// So many threads are tried before the others are looked at again.
const MAX_CANDIDATES: usize = 8;

/// The C library's own locks wait for the value 2 with the plain operation, perhaps while they hold another.
fn is_condition_wait(operation: u64, value: u64) -> bool {
    let command = operation as c_int & FUTEX_CMD_MASK;
    command == FUTEX_WAIT_BITSET || (command == FUTEX_WAIT && value as u32 != 2)
}

/// Lower for a thread that a stop disturbs less. `None` if it could cut the thread's call short.
fn rank(pid: u32, tid: i32) -> Option<u8> {
    // Some sandboxes do not tell.
    let Ok(line) = fs::read_to_string(format!("/proc/{pid}/task/{tid}/syscall")) else { return Some(4) };
    let mut words = line.split_whitespace();
    let Some(call) = words.next()?.parse::<c_long>().ok().filter(|call| *call >= 0) else { return Some(3) };
    let arguments: Vec<u64> = words.filter_map(|word| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok()).collect();
    let &[_, second, third, fourth, ..] = &arguments[..] else { return None };
    match call {
        libc::SYS_futex => is_condition_wait(second, third).then_some(0),
        libc::SYS_recvfrom if fourth & MSG_WAITALL as u64 != 0 => None,
        libc::SYS_recvmsg if third & MSG_WAITALL as u64 != 0 => None,
        libc::SYS_rt_sigtimedwait if third == 0 => Some(1),
        _ if WAITS.contains(&call) => Some(0),
        _ if RECEIVES.contains(&call) => Some(1),
        _ => EPOLL_WAITS.contains(&call).then_some(2),
    }
}

/// The threads that are worth a try now, the best first.
pub fn candidates(pid: u32) -> Vec<i32> {
    let tasks = Process::new(pid as i32).and_then(|process| process.tasks()).into_iter().flatten().flatten();
    let mut tids: Vec<i32> = tasks.map(|task| task.tid).collect();
    fastrand::shuffle(&mut tids);
    let mut ranked: Vec<_> =
        tids.into_iter().filter_map(|tid| Some((rank(pid, tid)?, tid == pid as i32, tid))).collect();
    ranked.sort_by_key(|(rank, is_main, _)| (*rank, *is_main));
    ranked.into_iter().take(MAX_CANDIDATES).map(|(.., tid)| tid).collect()
}

/// For how long a thread has slept, by the scheduler's records.
pub struct Sleep {
    milliseconds: f64,
    switches: f64,
}

fn scheduler_figure(task: &str, name: &str) -> Option<f64> {
    let text = fs::read_to_string(format!("/proc/{task}/sched")).ok()?;
    text.lines().find(|line| line.starts_with(name))?.rsplit(' ').next()?.parse().ok()
}

impl Sleep {
    /// `None` unless it waits in `epoll`, which keeps no record of the time that is left.
    pub fn of(pid: u32, tid: i32) -> Option<Self> {
        let task = format!("{pid}/task/{tid}");
        let switches = scheduler_figure(&task, "nr_voluntary_switches")?;
        if rank(pid, tid)? != 2 {
            return None;
        }
        let since = scheduler_figure(&task, "se.exec_start")?;
        let mut core = CpuSet::new();
        core.set(Process::new(pid as i32).ok()?.task_from_tid(tid).ok()?.stat().ok()?.processor? as usize).ok()?;
        // Each core has its own clock, so the present is read on the one where the thread fell asleep.
        let read_there = || {
            sched_setaffinity(Pid::from_raw(0), &core).ok()?;
            std::thread::yield_now();
            scheduler_figure("thread-self", "se.exec_start")
        };
        let now = std::thread::scope(|scope| scope.spawn(read_there).join()).ok()??;
        Some(Self { milliseconds: now - since, switches })
    }

    /// Once the thread is stopped. It is zero if the thread woke meanwhile, and so is in another call.
    pub fn milliseconds(&self, pid: u32, tid: i32) -> u64 {
        let switches = scheduler_figure(&format!("{pid}/task/{tid}"), "nr_voluntary_switches");
        if switches == Some(self.switches + 1.0) { self.milliseconds as u64 } else { 0 }
    }
}

/// The registers with which a call that the stop has failed with `EINTR` is started again. A signal still ends it.
pub fn without_eintr(mut registers: Registers, slept_milliseconds: u64) -> Registers {
    let call = registers.orig_rax as c_long;
    if registers.rax as i64 == -i64::from(EINTR) && [&RECEIVES[..], &EPOLL_WAITS, &OTHER_EINTR].concat().contains(&call)
    {
        registers.rax = RESTART_UNLESS_HANDLED as u64;
        if EPOLL_WAITS.contains(&call) && registers.r10 as i32 > 0 {
            registers.r10 = (registers.r10 as u32 as u64).saturating_sub(slept_milliseconds);
        }
    }
    registers
}

fn is_restarting(registers: &Registers) -> bool {
    registers.orig_rax as i64 >= 0 && (RESTART.contains(&(registers.rax as i64)) || registers.rax as i64 == RESUME)
}

/// What the kernel would make of the registers on the way back to the program, if no signal comes.
pub fn as_resumed(mut registers: Registers) -> Registers {
    if is_restarting(&registers) {
        registers.rax = if registers.rax as i64 == RESUME { SYS_restart_syscall as u64 } else { registers.orig_rax };
        registers.rip -= SYSCALL_INSTRUCTION.len() as u64;
    }
    registers
}

fn is_in(ranges: &[Range<u64>], address: u64) -> bool {
    ranges.iter().any(|range| range.contains(&address))
}

pub fn is_safe(registers: &Registers, program: &Program, memory: &Memory, maps: &[MemoryMap]) -> bool {
    let (at, call) = (registers.rip, registers.orig_rax as c_long);
    let has_started =
        || program.environment_pointers.iter().any(|at| memory.read::<u64>(*at).is_ok_and(|value| value != 0));
    let holds_no_lock = match call {
        _ if is_in(&program.allocators, at) => false,
        // The loader's lock may be taken again by its holder, and its tables are in order between its system calls.
        _ if is_in(&program.dynamic_loader, at) => [SYS_openat, SYS_read, SYS_close, SYS_mmap].contains(&call),
        _ if !is_in(&program.c_library, at) => true,
        libc::SYS_futex => is_restarting(registers) && is_condition_wait(registers.rsi, registers.rdx),
        // `malloc` reads some files of /proc, which never block.
        libc::SYS_read => is_restarting(registers),
        _ => [&WAITS[..], &RECEIVES, &EPOLL_WAITS, &ORDINARY, &[SYS_rt_sigtimedwait]].concat().contains(&call),
    };
    holds_no_lock
        && (has_started() || !is_in(&program.dynamic_loader, at))
        && own_stack(registers, memory, maps)
            .is_some_and(|stack| !has_interrupted_library(registers.rsp, stack.end, program, memory))
}

/// The thread's stack, if it is on that and has room there. A coroutine's or a signal handler's may be tiny.
fn own_stack(registers: &Registers, memory: &Memory, maps: &[MemoryMap]) -> Option<Range<u64>> {
    let map = maps.iter().find(|map| (map.address.0..map.address.1).contains(&registers.rsp))?;
    let stack = match map.pathname {
        MMapPath::Stack => map.address.0..map.address.1,
        _ => stack_in_record(registers.fs_base, &memory.words_up_to(registers.fs_base, THREAD_RECORD_WORDS))?,
    };
    (stack.contains(&registers.rsp) && registers.rsp - stack.start >= STACK_NEEDED).then_some(stack)
}

/// Mappings do not show where a stack ends: from glibc 2.42 on, a guard is no mapping, and neighbouring stacks merge.
///
/// The C library's record of a thread lies at the top of its stack. It has that block's address, size and guard size
/// in a row. Their place varies, so they are known by describing a block which ends just after the record.
fn stack_in_record(record: u64, words: &[u64]) -> Option<Range<u64>> {
    words.windows(3).find_map(|row| {
        let (block, size, guard) = (row[0], row[1], row[2]);
        let end = block.checked_add(size)?;
        let is_block = block > 0 && block < record && (record..record + MAX_RECORD_GAP).contains(&end);
        (is_block && guard < size && guard % PAGE == 0).then(|| block + guard..record)
    })
}

fn has_interrupted_library(top: u64, end: u64, program: &Program, memory: &Memory) -> bool {
    let start = top.next_multiple_of(8);
    let Ok(words) = memory.read_many::<u64>(start, (end.saturating_sub(start).min(STACK_SEARCHED) / 8) as usize) else {
        return true;
    };
    words.windows(INTERRUPTED_AT + 1).any(|frame| {
        let (returns_to, interrupted) = (frame[0], frame[INTERRUPTED_AT]);
        let has =
            |address: u64, code: &[u8]| memory.read_many::<u8>(address, code.len()).is_ok_and(|found| found == code);
        is_in(&program.c_library, returns_to)
            && [&program.c_library, &program.dynamic_loader, &program.allocators]
                .iter()
                .any(|code| is_in(code, interrupted))
            && has(returns_to, &SIGNAL_RETURN)
            && !was_waiting(frame, has(interrupted - 2, &SYSCALL_INSTRUCTION))
    })
}

/// Whether the signal of this frame ended a blocking call, whose result is three words before the instruction's address.
fn was_waiting(frame: &[u64], follows_system_call: bool) -> bool {
    follows_system_call && frame[INTERRUPTED_AT - 3] as i64 == -i64::from(EINTR)
}

/// Whether it is in no system call but an allocator's, and so will be somewhere else in a moment.
pub fn is_computing(registers: &Registers) -> bool {
    [-1, SYS_brk, SYS_mmap, SYS_munmap, SYS_madvise, SYS_mprotect].contains(&(registers.orig_rax as c_long))
}
