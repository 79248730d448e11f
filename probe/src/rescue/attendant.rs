//! The thread that reports rescues, parks an idle process and wakes a parked one. It needs neither the GIL nor the driver,
//! since a parked process's CUDA call may be blocked with both.

use std::{
    fs::File,
    thread,
    time::{Duration, Instant},
};

use vramscope_protocol::{
    Time,
    problem::Result,
    rescue::{HelperTask, HoldReason, WakeFor},
};
use vramscope_system::park_note;

use super::{blocked::DriverWatch, hold::Held};
use crate::{Probe, job::Job};

const PERIOD: Duration = Duration::from_secs(1);
/// The counters are first read a few seconds into an idle time. A short `--park-after` must not rest on that one reading.
const LEAST_STEADY_TIME: Duration = Duration::from_millis(500);
const PARKED_PERIOD: Duration = Duration::from_millis(40);
/// After a helper has failed to wake the process, the next one starts this much later.
const RETRY_PERIOD: Duration = Duration::from_secs(10);
const ASK_SERVER_PERIOD: Duration = Duration::from_secs(5);

/// What is known since the process was found parked.
struct Parked<'a> {
    watch: DriverWatch,
    /// A call was blocked while the process was being parked.
    was_busy: bool,
    next_try: Instant,
    cell: Option<WaitingWake<'a>>,
}

/// While this exists, front ends show that the process waits to wake.
struct WaitingWake<'a> {
    probe: &'a Probe,
    held: Held<'a>,
    asked: Option<Instant>,
}

impl<'a> WaitingWake<'a> {
    fn new(probe: &'a Probe) -> Option<Self> {
        let note = File::open(&probe.note).ok().map(|file| park_note::read(&file)).filter(|it| !it.is_lost)?;
        let largest = note.memory.iter().max_by_key(|ledger| ledger.known_bytes());
        let (size_bytes, uuid) = (largest.map_or(0, |it| it.known_bytes()), largest.map(|it| it.uuid.clone()));
        Some(Self { probe, held: Held::new(probe, HoldReason::Wake, size_bytes, uuid), asked: None })
    }

    fn ask_server_if_due(&mut self) {
        let is_due = self.asked.is_none_or(|then| then.elapsed() >= ASK_SERVER_PERIOD);
        if is_due && self.probe.state().rescue.has_server() {
            self.asked = Some(Instant::now());
            self.held.stop_asking();
            self.held.ask_server();
        }
    }
}

impl Probe {
    pub(super) fn attend_rescue(&self) -> Result<()> {
        self.state().idle.exclude_this_thread();
        let (mut parked, mut tried) = (None, None);
        // It outlasts the probe, since a parked program may call CUDA as it exits.
        loop {
            self.report_what_is_due();
            if !self.is_parked() {
                parked = None;
                self.park_if_due(&mut tried);
            }
            let is_parked = self.is_parked();
            if is_parked {
                let new =
                    || Parked { watch: DriverWatch::new(), was_busy: false, next_try: Instant::now(), cell: None };
                let parked = parked.get_or_insert_with(new);
                self.follow_waiting_cell(&mut parked.cell);
                self.wake_if_called(parked);
            }
            thread::park_timeout(if is_parked { PARKED_PERIOD } else { PERIOD });
        }
    }

    /// Whoever parks or wakes the process has that lock.
    fn is_note_locked(&self) -> bool {
        File::open(&self.note).is_ok_and(|file| file.try_lock_shared().is_err())
    }

    /// `tried` is the start of the idle time in which parking was last tried.
    fn park_if_due(&self, tried: &mut Option<Time>) {
        let state = self.state();
        let (limit, is_on_gpu) = (state.rescue.settings.park_after_seconds, !state.cached_bytes.is_empty());
        let since = state.idle.since().filter(|_| limit > 0.0 && !state.cell_running && !self.is_stopping());
        let is_steady = state.idle.steady_time() >= LEAST_STEADY_TIME;
        drop(state);
        let Some(since) = since.filter(|since| *tried != Some(*since)) else { return };
        // Only the allocators' counters show a program that launches kernels with next to no CPU.
        let _ = self.submit(Job::Count);
        if is_on_gpu && is_steady && vramscope_system::now() - since >= limit {
            *tried = Some(since);
            self.run_helper(HelperTask::Park, || !self.is_stopping(), |line| self.tell(line));
        }
    }

    /// The shell starts a cell's helper itself, so that the user can interrupt the wait.
    fn follow_waiting_cell<'a>(&'a self, cell: &mut Option<WaitingWake<'a>>) {
        let is_waiting = self.state().rescue.is_cell_waiting;
        *cell = if is_waiting { cell.take().or_else(|| WaitingWake::new(self)) } else { None };
        cell.iter_mut().for_each(WaitingWake::ask_server_if_due);
    }

    fn wake_if_called(&self, parked: &mut Parked) {
        let cpu_seconds = self.state().idle.programs_seconds();
        if Instant::now() < parked.next_try || !parked.watch.has_blocked_call(cpu_seconds) {
            return;
        } else if self.is_note_locked() {
            parked.was_busy = true;
            return;
        }
        let Some(mut waiting) = WaitingWake::new(self) else { return };
        let go_on = || {
            waiting.ask_server_if_due();
            true
        };
        let purpose = if parked.was_busy { WakeFor::StoppedCall } else { WakeFor::Call };
        self.run_helper(HelperTask::Wake(purpose), go_on, |line| self.tell(line));
        parked.next_try = Instant::now() + RETRY_PERIOD;
    }
}
