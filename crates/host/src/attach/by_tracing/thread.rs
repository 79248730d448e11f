//! One thread of another process, while it is traced.

use std::{
    io,
    time::{Duration, Instant},
};

use libc::user_regs_struct;
use nix::{
    sys::{
        ptrace::{self, Options},
        signal::Signal,
    },
    unistd::Pid,
};

const POLL_PERIOD: Duration = Duration::from_micros(20);

pub type Registers = user_regs_struct;

#[derive(Debug, PartialEq)]
pub enum Stop {
    /// It has stopped as it was asked to.
    Interrupted,
    SystemCall,
    /// The whole process has been stopped, as by Ctrl-Z.
    JobControl,
    TimedOut,
}

/// It runs on when this is dropped. If it cannot be stopped to be let go, the end of the tracing thread does that.
pub struct TracedThread(Pid);

impl TracedThread {
    /// The thread goes on running.
    pub fn seize(tid: i32) -> io::Result<Self> {
        ptrace::seize(Pid::from_raw(tid), Options::PTRACE_O_TRACESYSGOOD)?;
        Ok(Self(Pid::from_raw(tid)))
    }

    pub fn interrupt(&self) -> io::Result<()> {
        Ok(ptrace::interrupt(self.0)?)
    }

    pub fn resume(&self) -> io::Result<()> {
        Ok(ptrace::cont(self.0, None::<Signal>)?)
    }

    pub fn resume_until_system_call(&self) -> io::Result<()> {
        Ok(ptrace::syscall(self.0, None::<Signal>)?)
    }

    /// A signal that comes meanwhile is delivered as it would have been, and the thread is then asked to stop.
    pub fn wait(&self, deadline: Instant) -> io::Result<Stop> {
        loop {
            let mut status = 0;
            // nix cannot decode a stop for a real-time signal, which would then be lost.
            // SAFETY: it writes one integer.
            match unsafe { libc::waitpid(self.0.as_raw(), &mut status, libc::__WALL | libc::WNOHANG) } {
                ..0 => return Err(io::Error::last_os_error()),
                0 if Instant::now() >= deadline => return Ok(Stop::TimedOut),
                0 => std::thread::sleep(POLL_PERIOD),
                _ if !libc::WIFSTOPPED(status) => return Err(io::Error::from_raw_os_error(libc::ESRCH)),
                _ => match (status >> 16, libc::WSTOPSIG(status)) {
                    (libc::PTRACE_EVENT_STOP, libc::SIGTRAP) => return Ok(Stop::Interrupted),
                    (libc::PTRACE_EVENT_STOP, _) => return Ok(Stop::JobControl),
                    (_, signal) if signal == libc::SIGTRAP | 0x80 => return Ok(Stop::SystemCall),
                    (_, signal) => {
                        self.interrupt()?;
                        self.request(libc::PTRACE_CONT, 0, signal as usize)?;
                    }
                },
            }
        }
    }

    pub fn registers(&self) -> io::Result<Registers> {
        Ok(ptrace::getregs(self.0)?)
    }

    pub fn set_registers(&self, registers: Registers) -> io::Result<()> {
        Ok(ptrace::setregs(self.0, registers)?)
    }

    /// It also writes to code, of which the process then has its own copy. Newer kernels refuse that through `/proc`.
    /// `bytes` must be at least a word long.
    pub fn write(&self, address: u64, bytes: &[u8]) -> io::Result<()> {
        const WORD: usize = size_of::<usize>();
        let last = bytes.len() - WORD;
        (0..last).step_by(WORD).chain([last]).try_for_each(|at| {
            self.request(
                libc::PTRACE_POKETEXT,
                address as usize + at,
                bytemuck::pod_read_unaligned(&bytes[at..at + WORD]),
            )
        })
    }

    pub fn signal_mask(&self) -> io::Result<u64> {
        let mut mask = 0_u64;
        self.request(libc::PTRACE_GETSIGMASK, size_of::<u64>(), (&raw mut mask).expose_provenance()).map(|()| mask)
    }

    pub fn set_signal_mask(&self, mask: u64) -> io::Result<()> {
        self.request(libc::PTRACE_SETSIGMASK, size_of::<u64>(), (&raw const mask).expose_provenance())
    }

    fn request(&self, request: libc::c_uint, address: usize, data: usize) -> io::Result<()> {
        // SAFETY: the callers pass numbers, or the address of a value that has the size which they give.
        let status = unsafe { libc::ptrace(request, self.0.as_raw(), address, data) };
        if status == -1 { Err(io::Error::last_os_error()) } else { Ok(()) }
    }
}

impl Drop for TracedThread {
    fn drop(&mut self) {
        let _ = ptrace::detach(self.0, None::<Signal>);
    }
}
