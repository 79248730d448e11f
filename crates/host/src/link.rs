//! One connection to a probe. It never blocks past a deadline, since the probe's process may be stopped.

use std::{
    io::{self, ErrorKind, Read},
    net::Shutdown,
    os::{fd::AsFd, unix::net::UnixStream},
    path::Path,
    time::Instant,
};

use rustix::{
    event::{PollFd, PollFlags, poll},
    net::{AddressFamily, SendFlags, SocketAddrUnix, SocketFlags, SocketType, connect, send, socket_with},
    process::geteuid,
};
use vramscope_protocol::{
    problem::Problem,
    wire::{MAX_REQUEST_BYTES, ProbeVersion, Reply, Request},
};

/// The map of several million blocks. A probe that sends more is broken.
const MAX_REPLY_BYTES: usize = 256 << 20;
/// Of a status or a reading. The monitor reads these for all probes in turn, so one must not keep it for long.
pub const MAX_ROUTINE_BYTES: usize = 1 << 20;

pub struct Link {
    stream: UnixStream,
    /// The probe's process, as the kernel tells it, in this PID namespace.
    pub pid: u32,
    input: Vec<u8>,
    /// No line ends before this.
    searched: usize,
    /// Known from the first reply, which must be a status.
    pub version: Option<ProbeVersion>,
}

impl Link {
    pub fn connect(socket: &Path) -> io::Result<Self> {
        let fd =
            socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::NONBLOCK | SocketFlags::CLOEXEC, None)?;
        vramscope_system::rundir::addressed(socket, |path| Ok(connect(&fd, &SocketAddrUnix::new(path)?)?))?;
        let peer = vramscope_system::rundir::peer(&fd)?;
        if peer.uid != geteuid().as_raw() && !geteuid().is_root() {
            return Err(ErrorKind::PermissionDenied.into());
        }
        Ok(Self { stream: fd.into(), pid: peer.pid as u32, input: Vec::new(), searched: 0, version: None })
    }

    pub fn send(&mut self, request: &Request, deadline: Instant) -> io::Result<()> {
        let mut line = serde_json::to_vec(request)?;
        line.push(b'\n');
        if line.len() > MAX_REQUEST_BYTES {
            return Err(ErrorKind::ArgumentListTooLong.into());
        }
        let mut rest = &line[..];
        while !rest.is_empty() {
            match send(&self.stream, rest, SendFlags::NOSIGNAL) {
                Ok(length) => rest = &rest[length..],
                Err(rustix::io::Errno::AGAIN) if wait([&*self], PollFlags::OUT, deadline) => {}
                Err(rustix::io::Errno::AGAIN) => return Err(ErrorKind::TimedOut.into()),
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    /// The next reply, if all of it has come. From a probe of another protocol, that is an error which names the mismatch.
    pub fn try_receive(&mut self, limit: usize) -> io::Result<Option<Reply>> {
        loop {
            if let Some(at) = self.input[self.searched..].iter().position(|byte| *byte == b'\n') {
                let rest = self.input.split_off(self.searched + at + 1);
                self.searched = 0;
                let line = std::mem::replace(&mut self.input, rest);
                return self.parse(&line).map(Some);
            }
            self.searched = self.input.len();
            let mut chunk = [0; 16 << 10];
            match self.stream.read(&mut chunk) {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(_) if self.input.len() > limit => return Err(ErrorKind::InvalidData.into()),
                Ok(length) => self.input.extend(&chunk[..length]),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
                Err(error) => return Err(error),
            }
        }
    }

    fn parse(&mut self, line: &[u8]) -> io::Result<Reply> {
        if self.version.is_none() {
            self.version = Some(ProbeVersion::in_reply(line).ok_or(ErrorKind::InvalidData)?);
        }
        match self.mismatch() {
            Some(why) => Ok(Reply::Error(Problem::other_protocol(why))),
            None => Ok(serde_json::from_slice(line)?),
        }
    }

    pub fn mismatch(&self) -> Option<String> {
        self.version.as_ref()?.mismatch()
    }

    pub fn ask(&mut self, request: &Request, deadline: Instant) -> io::Result<Reply> {
        self.send(request, deadline)?;
        loop {
            match self.try_receive(MAX_REPLY_BYTES)? {
                Some(reply) => return Ok(reply),
                None if wait([&*self], PollFlags::IN, deadline) => {}
                // From here on the probe cannot deliver its reply, and so does not start what was asked.
                None => {
                    self.stream.shutdown(Shutdown::Read)?;
                    return self.try_receive(MAX_REPLY_BYTES).ok().flatten().ok_or(ErrorKind::TimedOut.into());
                }
            }
        }
    }
}

/// Waits until one of `links` is ready. False if the deadline had passed.
pub fn wait<'a>(links: impl IntoIterator<Item = &'a Link>, ready: PollFlags, deadline: Instant) -> bool {
    let left = deadline.saturating_duration_since(Instant::now());
    let mut polled: Vec<_> =
        links.into_iter().map(|link| PollFd::from_borrowed_fd(link.stream.as_fd(), ready)).collect();
    let worth_waiting = !left.is_zero() && !polled.is_empty();
    if worth_waiting {
        let _ = poll(&mut polled, left.try_into().ok().as_ref());
    }
    worth_waiting
}
