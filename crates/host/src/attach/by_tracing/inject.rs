//! Borrows one thread to start the loader. Every state on the way is one from which that thread finds back by itself.

use std::{
    io::{self, ErrorKind},
    time::{Duration, Instant},
};

use nix::sys::signal::{SigSet, SigmaskHow};
use procfs::process::MemoryMap;
use vramscope_protocol::{
    loading::ENTRY,
    problem::{Problem, Result},
};
use vramscope_system::memory_maps;

use super::{
    machine_code::{self, ENTRY_NAME_BYTES, PAGE, RED_ZONE, XSAVE_BYTES},
    memory::Memory,
    moment::{self, Sleep},
    program::Program,
    rights,
    thread::{Registers, Stop, TracedThread},
};

/// For how long a thread may take to stop, as one in the driver or on a slow disk does.
const STOP_TIMEOUT: Duration = Duration::from_secs(1);
/// `pthread_create` may have to wait for a lock that another thread has.
const STUB_TIMEOUT: Duration = Duration::from_secs(5);
/// A thread that is nearly always in `malloc` is looked at this often in a row.
const MAX_STOPS: usize = 50;
const RUN_BETWEEN_STOPS: Duration = Duration::from_micros(20);
/// All but the two that the C library keeps for itself. `setuid` waits until every thread has taken one of them.
const BLOCKED_SIGNALS: u64 = !(0b11 << 31);

pub struct Injection<'a> {
    pid: u32,
    memory: &'a Memory,
    program: &'a Program,
    /// The loader, with its arguments.
    image: Vec<u8>,
}

impl<'a> Injection<'a> {
    pub fn new(pid: u32, memory: &'a Memory, program: &'a Program, library: &str) -> Result<Self> {
        let mut entry = ENTRY.as_bytes().to_vec();
        entry.resize(ENTRY_NAME_BYTES, 0);
        let functions = bytemuck::cast_slice(&program.functions.for_loader);
        let image = [machine_code::loader(), functions, &entry, library.as_bytes(), &[0]].concat();
        let too_long = || {
            Problem::refused(
                "cannot load vramscope, because the path is too long. Install vramscope under a shorter path.",
            )
        };
        (image.len() as u64 <= PAGE).then_some(Self { pid, memory, program, image }).ok_or_else(too_long)
    }

    /// The address of the loader's report, or `None` if this was not the thread's moment.
    pub fn attempt(&self, tid: i32) -> Result<Option<u64>> {
        // Ctrl-C waits until the thread is back. Each try has a thread of its own, whose end lets go of whatever is left.
        let before = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK);
        let outcome = std::thread::scope(|scope| scope.spawn(|| self.borrow(tid)).join());
        let _ = before.map(|before| before.thread_set_mask());
        match outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic)) {
            Ok(Some(number @ ..0)) => Err(Problem::refused(format!(
                "is not allowed to map code or start a thread ({}). The process continues as before. Start it with \
                 `vramscope run`.",
                io::Error::from_raw_os_error(-number as i32)
            ))),
            Ok(address) => Ok(address.map(|loader| loader as u64 + PAGE)),
            Err(error) if error.kind() == ErrorKind::TimedOut => Err(Problem::no_answer(
                "is slow to start a thread. The probe will start when the thread does. Check with `vramscope ps`.",
            )),
            // The thread has ended.
            Err(_)
                if !vramscope_system::stat(tid as u32)
                    .is_some_and(|stat| stat.state != 'Z' && !vramscope_system::is_exiting(&stat)) =>
            {
                Ok(None)
            }
            Err(error) if error.raw_os_error() == Some(libc::ESRCH) => Ok(None),
            Err(error) => Err(rights::explain(tid as u32, &error)),
        }
    }

    fn borrow(&self, tid: i32) -> io::Result<Option<i64>> {
        let maps = memory_maps(self.pid).unwrap_or_default();
        let mut sleep = Sleep::of(self.pid, tid);
        let thread = TracedThread::seize(tid)?;
        for stop in 0..MAX_STOPS {
            if stop > 0 {
                thread.resume()?;
                std::thread::sleep(RUN_BETWEEN_STOPS);
            }
            thread.interrupt()?;
            match thread.wait(Instant::now() + STOP_TIMEOUT)? {
                Stop::Interrupted => {}
                Stop::JobControl => return Err(ErrorKind::Interrupted.into()),
                Stop::SystemCall | Stop::TimedOut => break,
            }
            let found = thread.registers()?;
            let original =
                moment::without_eintr(found, sleep.take().map_or(0, |sleep| sleep.milliseconds(self.pid, tid)));
            if original.rax != found.rax {
                thread.set_registers(original)?;
            }
            if self.is_ready(&original, &maps) {
                return self.run_stub(&thread, original).map(Some);
            } else if !moment::is_computing(&original) {
                break;
            }
        }
        Ok(None)
    }

    /// The stub's place can no longer be read once the process has started another program.
    fn is_ready(&self, registers: &Registers, maps: &[MemoryMap]) -> bool {
        self.memory.read::<u8>(self.program.stub_address).is_ok()
            && moment::is_safe(registers, self.program, self.memory, maps)
    }

    /// Writes what the stub needs below the thread's stack, and returns the registers that start it.
    fn prepare(&self, thread: &TracedThread, original: Registers, mask: u64) -> io::Result<Registers> {
        let Registers {
            rax, rbx, rcx, rdx, rsi, rdi, rbp, r8, r9, r10, r11, r12, r13, r14, r15, eflags, rip, rsp, ..
        } = moment::as_resumed(original);
        let popped = [mask, rax, rbx, rcx, rdx, rsi, rdi, rbp, r8, r9, r10, r11, r12, r13, r14, r15, eflags, rip];
        let popped_at = rsp - RED_ZONE - size_of_val(&popped) as u64;
        let image_at = popped_at - self.image.len() as u64;
        let xsave_at = (image_at - XSAVE_BYTES) & !63;
        let zeros = vec![0; (image_at - xsave_at) as usize];
        thread.write(xsave_at, &[&zeros, &self.image, bytemuck::cast_slice(&popped)].concat())?;
        thread.write(self.program.stub_address, machine_code::stub())?;
        Ok(Registers {
            rip: self.program.stub_address,
            rsp: xsave_at,
            rbx: popped_at,
            r12: self.program.functions.pthread_create,
            r13: self.program.functions.errno_location,
            r14: image_at,
            rbp: self.image.len() as u64,
            // Otherwise the kernel would take it for a call that is to be started again.
            rax: 0,
            orig_rax: u64::MAX,
            ..original
        })
    }

    /// Returns the address of the loader, or a negative error number.
    fn run_stub(&self, thread: &TracedThread, original: Registers) -> io::Result<i64> {
        let mask = thread.signal_mask()?;
        // In this order, since the stub puts the mask back and the program would not.
        thread.set_registers(self.prepare(thread, original, mask)?)?;
        thread.set_signal_mask(BLOCKED_SIGNALS)?;
        let deadline = Instant::now() + STUB_TIMEOUT;
        let mark = self.program.stub_address + machine_code::mark_offset();
        let at_mark = loop {
            thread.resume_until_system_call()?;
            if matches!(thread.wait(deadline)?, Stop::TimedOut | Stop::JobControl) {
                return Err(ErrorKind::TimedOut.into());
            }
            let registers = thread.registers()?;
            if registers.rip == mark {
                break registers;
            }
        };
        // Only from this kind of stop does the kernel go on to deliver signals, and to restart the program's call.
        thread.interrupt()?;
        thread.resume()?;
        if thread.wait(deadline)? == Stop::Interrupted && thread.registers()?.rip == mark {
            thread.set_signal_mask(mask)?;
            thread.set_registers(original)?;
        }
        Ok(at_mark.r15 as i64)
    }
}
