//! The socket thread. It waits for neither the GIL nor the driver, so status and cancelling always answer.
//!
//! No other thread can reach its descriptors, so none can wake it from `poll`. While the worker owes an answer, it waits
//! on the worker's channel instead, and looks at its sockets in between.

use std::{
    collections::BTreeMap,
    fs,
    io::{self, ErrorKind, Read},
    os::{
        fd::AsFd,
        unix::net::{UnixListener, UnixStream},
    },
    path::Path,
    sync::mpsc::{Receiver, Sender},
    time::{Duration, Instant},
};

use rustix::{
    event::{PollFd, PollFlags, poll},
    fs::{AtFlags, CWD, Timespec, Timestamps, UTIME_NOW, utimensat},
    net::{SendFlags, send},
    process::geteuid,
};
use vramscope_protocol::{
    problem::{Problem, Result},
    wire::{MAX_REQUEST_BYTES, Reply, Request},
};
use vramscope_system::rundir;

use crate::{
    Probe,
    descriptors::{self, OwnSocket},
    job::{Answer, Job, encode},
};

/// How often idleness is judged, and the socket's file checked. A cleaner of /tmp may remove it from under a week-long job.
const CHECK_PERIOD: Duration = Duration::from_secs(1);
/// While the worker owes an answer, a new request waits at most this long to be read.
const BUSY_POLL_PERIOD: Duration = Duration::from_millis(5);

fn listen(path: &Path) -> Result<OwnSocket<UnixListener>> {
    rundir::prepare(path.parent().unwrap_or(path))?;
    if rundir::addressed(path, |path| UnixStream::connect(path)).is_ok() {
        return Err(Problem::refused("This process has a probe already, which was loaded as a plain library."));
    }
    // After an exec, the same process finds its own dead socket.
    let _ = fs::remove_file(path);
    let bound = rundir::addressed(path, |path| UnixListener::bind(path))
        .and_then(|listener| listener.set_nonblocking(true).map(|()| listener))
        .and_then(|listener| OwnSocket::new(listener).ok_or(ErrorKind::QuotaExceeded.into()));
    bound.map_err(|error| {
        Problem::refused(format!(
            "Cannot listen on {}: {error}. Set VRAMSCOPE_RUN_DIR to a local directory.",
            path.display()
        ))
    })
}

struct Watcher {
    stream: OwnSocket<UnixStream>,
    input: Vec<u8>,
    output: Vec<u8>,
    written: usize,
    /// One job at a time, so that a watcher which does not read cannot pile up replies.
    has_job: bool,
    /// An action whose id has not reached the watcher yet. It starts only once it has: a watcher that gave up, as on a
    /// stopped process, has told its user that nothing was done.
    unconfirmed: Option<String>,
}

/// The thread's whole life. `started` hears whether it could listen.
pub fn serve(probe: &Probe, started: &Sender<Result<()>>, answers: &Receiver<Answer>) {
    descriptors::use_private_table();
    let first = listen(&probe.path);
    let _ = started.send(first.as_ref().map(drop).map_err(Clone::clone));
    let Ok(mut listener) = first.inspect_err(|problem| log::error!("{problem}")) else { return };
    let mut watchers: BTreeMap<u64, Watcher> = BTreeMap::new();
    let (mut numbers, mut checked) = (0_u64.., Instant::now());
    probe.state().idle.exclude_this_thread();
    while !probe.is_stopping() {
        let mut timeout = CHECK_PERIOD.saturating_sub(checked.elapsed());
        if watchers.values().any(|watcher| watcher.has_job) {
            timeout = Duration::ZERO;
            for (number, line) in answers.recv_timeout(BUSY_POLL_PERIOD).into_iter().chain(answers.try_iter()) {
                if let Some(watcher) = watchers.get_mut(&number) {
                    watcher.output.extend(line);
                    watcher.has_job = false;
                }
            }
        }
        watchers.retain(|_, watcher| watcher.stream.get().is_some() || watcher.hang_up(probe));
        probe.ask_for_gil();
        let ready = wait(&listener, &watchers, timeout);
        watchers.retain(|number, watcher| {
            !ready.contains(&Some(*number)) || watcher.exchange(*number, probe).is_ok() || watcher.hang_up(probe)
        });
        match listener.get().filter(|_| ready.contains(&None)).map(UnixListener::accept) {
            Some(Ok((stream, _))) => {
                watchers.extend(accept_watcher(stream).map(|watcher| (numbers.next().unwrap_or(0), watcher)))
            }
            // Out of descriptors, the listener stays readable, and this loop would spin.
            Some(Err(_)) => std::thread::sleep(Duration::from_millis(100)),
            None => {}
        }
        if checked.elapsed() >= CHECK_PERIOD {
            checked = Instant::now();
            probe.judge_idleness();
            probe.expire_plans();
            // The note of a process that stays parked for weeks must not look abandoned either.
            let now = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
            let _ =
                utimensat(CWD, &probe.note, &Timestamps { last_access: now, last_modification: now }, AtFlags::empty());
            if listener.get().is_none() || !probe.path.exists() {
                let _alone = super::lock(&probe.listening);
                if !probe.is_stopping() {
                    log::warn!("the socket was closed or removed, and is made again");
                    listener = listen(&probe.path).unwrap_or(listener);
                }
            }
        }
    }
}

/// Returns the numbers of the watchers that are ready, and `None` if the listener is.
fn wait(listener: &OwnSocket<UnixListener>, watchers: &BTreeMap<u64, Watcher>, timeout: Duration) -> Vec<Option<u64>> {
    let listening = listener.get().map(|listener| (None, PollFd::new(listener, PollFlags::IN)));
    let connected = watchers.iter().filter_map(|(number, watcher)| {
        let wanted = if watcher.output.is_empty() { PollFlags::IN } else { PollFlags::OUT };
        Some((Some(*number), PollFd::from_borrowed_fd(watcher.stream.get()?.as_fd(), wanted)))
    });
    let (names, mut polled): (Vec<_>, Vec<_>) = listening.into_iter().chain(connected).unzip();
    let _ = poll(&mut polled, timeout.try_into().ok().as_ref());
    names.into_iter().zip(polled).filter(|(_, one)| !one.revents().is_empty()).map(|(name, _)| name).collect()
}

fn accept_watcher(stream: UnixStream) -> Option<Watcher> {
    let stream = OwnSocket::new(stream)?;
    let peer = rundir::peer(stream.get()?).ok()?.uid;
    if peer != geteuid().as_raw() && peer != 0 {
        return None;
    }
    stream.get()?.set_nonblocking(true).ok()?;
    Some(Watcher { stream, input: Vec::new(), output: Vec::new(), written: 0, has_job: false, unconfirmed: None })
}

impl Watcher {
    fn stream(&self) -> io::Result<&UnixStream> {
        self.stream.get().ok_or(ErrorKind::NotConnected.into())
    }

    /// Always false, for `retain`.
    fn hang_up(&mut self, probe: &Probe) -> bool {
        if let Some(id) = self.unconfirmed.take() {
            let _ = probe.state().cancel(&id);
        }
        false
    }

    /// Reads or writes what the socket takes. An error ends the connection.
    fn exchange(&mut self, number: u64, probe: &Probe) -> io::Result<()> {
        if self.output.is_empty() {
            let mut chunk = [0; 8192];
            match self.stream()?.read(&mut chunk) {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(length) => self.input.extend(&chunk[..length]),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(error) => return Err(error),
            }
        }
        loop {
            self.flush()?;
            if let Some(id) = self.unconfirmed.take_if(|_| self.output.is_empty())
                && let Err(problem) = probe.submit(Job::Act(id.clone()))
            {
                probe.state().refuse(&id, problem);
            }
            let end = self.input.iter().position(|byte| *byte == b'\n').filter(|_| self.output.is_empty());
            let Some(end) = end else { break };
            let line: Vec<u8> = self.input.drain(..=end).collect();
            if let Some(reply) = probe.catch_fault(|| self.answer(number, &line, probe)).transpose() {
                self.output = encode(reply);
            }
        }
        if self.input.len() > MAX_REQUEST_BYTES {
            let refusal = Problem::invalid(format!("A request can have at most {MAX_REQUEST_BYTES} bytes."));
            self.output.extend(encode(Err(refusal)));
            return self.flush().and(Err(ErrorKind::InvalidData.into()));
        }
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        while self.written < self.output.len() {
            // NOSIGNAL: a watcher that has gone must not raise SIGPIPE in the program.
            match send(self.stream()?, &self.output[self.written..], SendFlags::NOSIGNAL) {
                Ok(length) => self.written += length,
                Err(rustix::io::Errno::AGAIN) => return Ok(()),
                Err(error) => return Err(error.into()),
            }
        }
        self.output = Vec::new();
        self.written = 0;
        Ok(())
    }

    /// `None` when the worker will answer.
    fn answer(&mut self, number: u64, line: &[u8], probe: &Probe) -> Result<Option<Reply>> {
        let request = serde_json::from_slice(line).map_err(|error| {
            let version = env!("CARGO_PKG_VERSION");
            Problem::invalid(format!(
                "This probe, version {version}, does not know that request ({error}). Restart the process."
            ))
        })?;
        let action = match request {
            Request::Status { events_since, offers_room } => {
                if offers_room {
                    probe.state().rescue.offered = Some(Instant::now());
                }
                probe.judge_idleness();
                return Ok(Some(Reply::Status(probe.state().status(events_since))));
            }
            Request::LastPeak { is_waiting } => {
                return probe.state().peaks.answer(is_waiting).map(|peak| Some(Reply::Peak(peak)));
            }
            Request::CancelPeak => {
                probe.state().peaks.cancel();
                return Ok(Some(Reply::Peak(None)));
            }
            Request::Rescue { change } => {
                probe.change_rescue(change)?;
                return Ok(Some(Reply::Status(probe.state().status(u64::MAX))));
            }
            Request::RoomMade { server_request, room } => {
                let mut state = probe.state();
                state.rescue.hear_of_room(server_request, room);
                return Ok(Some(Reply::Status(state.status(u64::MAX))));
            }
            Request::Action { id } => {
                let action = probe.state().follow(&id);
                // Whoever has just emptied the cache must not find it in the note.
                probe.publish_idleness();
                action
            }
            Request::Cancel { id } => probe.state().cancel(&id),
            Request::Announce { what } => {
                let mut state = probe.state();
                state.announce(&what);
                return Ok(Some(Reply::Status(state.status(u64::MAX))));
            }
            Request::Act { request, asked } => {
                let id = probe.state().open(request, asked)?;
                probe.state().follow(self.unconfirmed.insert(id))
            }
            _ if self.has_job => {
                return Err(Problem::busy("Wait for the previous answer before sending another request."));
            }
            request => {
                probe.submit(Job::Answer(number, request))?;
                self.has_job = true;
                return Ok(None);
            }
        };
        Ok(Some(Reply::Action(Box::new(action?))))
    }
}
