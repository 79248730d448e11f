//! Holds a refused call. All of this runs inside the driver, on a thread that may have the GIL or a library's lock. So it
//! calls neither the driver nor the program, and waits only for the probe's state and for other processes.

use std::{
    thread,
    time::{Duration, Instant},
};

use vramscope_gpu::{Attempt, CachingLibrary, Refusal};
use vramscope_protocol::{
    cleanup::CleanupStep,
    process_id::ProcessId,
    rescue::{HeldCall, HelperTask, HoldReason, MadeRoom, Rescue, RescueLevel, RescueSettings},
    text::{duration, size},
};
use vramscope_system::idle_note::{self, IdleNote};

use super::interrupts::Interrupts;
use crate::{Probe, last_refusal::LastRefusal, rescue_state::Futile, spill};

/// How long idle processes get to give memory back, by `RescueLevel`. Parking the largest GPU takes about a minute.
const TIMEOUTS: [u64; 4] = [0, 10, 30, 180];
const SERVER_TIMEOUT: Duration = Duration::from_secs(180);
const POLL_PERIOD: Duration = Duration::from_millis(5);
const REPEAT_PERIOD: Duration = Duration::from_millis(100);
/// Idle processes that had too little are asked again after this, since other memory may have come free.
const ASK_AGAIN: Duration = Duration::from_secs(5);
/// Those that had nothing at all are asked again after this, since a probe may only have been slow to answer.
const ASK_EMPTY_AGAIN: Duration = Duration::from_secs(30);
/// The driver and the libraries repeat a failed request at once. Refusals this close to a failure belong to it.
const SAME_REQUEST: Duration = Duration::from_secs(2);
/// A hold that lasts this long says so.
const NOTICE_DELAY: Duration = Duration::from_secs(2);

type Candidates = Vec<(ProcessId, IdleNote)>;

/// A call that is shown as held until this is dropped.
pub(super) struct Held<'a> {
    probe: &'a Probe,
    number: u64,
    pub call: HeldCall,
}

impl<'a> Held<'a> {
    pub fn new(probe: &'a Probe, reason: HoldReason, size_bytes: u64, uuid: Option<String>) -> Self {
        let call = HeldCall { reason, since: vramscope_system::now(), size_bytes, uuid, server_request: None };
        let mut state = probe.state();
        let number = state.rescue.next_number();
        state.rescue.held.insert(number, call.clone());
        drop(state);
        probe.judge_idleness();
        Self { probe, number, call }
    }

    /// Has a server with `--rescue` make room. Returns the number that its answer will have.
    pub fn ask_server(&self) -> u64 {
        let rescue = &mut self.probe.state().rescue;
        let request = rescue.next_number();
        rescue.held.entry(self.number).and_modify(|call| call.server_request = Some(request));
        request
    }

    pub fn stop_asking(&self) -> Option<MadeRoom> {
        let rescue = &mut self.probe.state().rescue;
        let request = rescue.held.get_mut(&self.number)?.server_request.take()?;
        rescue.server_answers.remove(&request)
    }
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        self.stop_asking();
        self.probe.state().rescue.held.remove(&self.number);
    }
}

struct Hold<'a> {
    probe: &'a Probe,
    held: Held<'a>,
    repeat: &'a mut dyn FnMut() -> bool,
    started: Instant,
    /// A restore has none: giving up would destroy the process's GPU state.
    interrupts: Option<Interrupts>,
    steps: Vec<CleanupStep>,
    is_page: bool,
    is_too_large: bool,
}

fn is_recent(time: Option<Instant>) -> bool {
    time.is_some_and(|then| then.elapsed() < SAME_REQUEST)
}

impl Probe {
    pub(super) fn on_refusal(&'static self, refusal: &Refusal, repeat: &mut dyn FnMut() -> bool) {
        log::debug!("the driver refused {refusal:?}");
        if refusal.is_drivers_own && self.is_parked() {
            return Hold::new(self, HoldReason::Restore, refusal, repeat).hold_restore();
        }
        let mut state = self.state();
        let (settings, rescue) = (state.rescue.settings, &state.rescue);
        let is_passed = rescue.is_moving_tensors || state.failure.is_some() || is_recent(rescue.interrupted);
        let is_patient = !is_recent(rescue.gave_up) && spill::total_bytes() == 0;
        let has_server = settings.rescue > RescueLevel::Off && rescue.has_server();
        state.rescue.gave_up = is_recent(state.rescue.gave_up).then(Instant::now);
        drop(state);
        if is_passed || self.is_stopping() || spill::is_moving() {
            return;
        }
        if let Attempt::First(library) = refusal.attempt {
            if library == CachingLibrary::PyTorch && settings.spill_bytes > 0 {
                spill::prepare(refusal.is_page, move || self.notice_spill());
            }
            self.empty_other_pools(library, refusal, settings);
        }
        if self.await_other_pools() && repeat() || matches!(refusal.attempt, Attempt::First(_)) {
            return;
        }
        let has_means = (is_patient && (has_server || settings.wait_seconds > 0.0))
            || self.fresh_candidates(&settings, refusal.size_bytes, refusal.uuid.as_deref()).is_some();
        if !(has_means && Hold::new(self, HoldReason::Allocation, refusal, repeat).hold_allocation(is_patient)) {
            let last = LastRefusal::new(refusal);
            let rescue = &mut self.state().rescue;
            (rescue.failed, rescue.unconfirmed) = (Some(Instant::now()), None);
            rescue.last_refusal = Some(last.after(rescue.last_refusal.take()));
        }
    }

    /// The idle processes that could give something, unless they have just failed to.
    fn fresh_candidates(&self, settings: &RescueSettings, size_bytes: u64, uuid: Option<&str>) -> Option<Candidates> {
        let own = self.state().process;
        let candidates = idle_note::candidates(self.path.parent()?, own, settings, uuid);
        let is_futile = |futile: &Futile| {
            futile.settings == *settings
                && candidates.iter().all(|candidate| futile.candidates.contains(candidate))
                && Instant::now() < futile.until
                && size_bytes >= futile.size_bytes
        };
        let is_fresh = !candidates.is_empty() && !self.state().rescue.futile.as_ref().is_some_and(is_futile);
        is_fresh.then_some(candidates)
    }
}

impl<'a> Hold<'a> {
    fn new(probe: &'a Probe, reason: HoldReason, refusal: &Refusal, repeat: &'a mut dyn FnMut() -> bool) -> Self {
        Self {
            probe,
            interrupts: (reason == HoldReason::Allocation).then(Interrupts::watch),
            held: Held::new(probe, reason, refusal.size_bytes, refusal.uuid.clone()),
            repeat,
            started: Instant::now(),
            steps: Vec::new(),
            is_page: refusal.is_page,
            is_too_large: false,
        }
    }

    fn is_interrupted(&self) -> bool {
        self.interrupts.as_ref().is_some_and(|interrupts| interrupts.has_arrived() || self.probe.is_stopping())
    }

    /// Runs a helper once. Returns whether it freed anything.
    fn ask_helper(&mut self, candidates: Candidates, settings: RescueSettings, deadline: Instant) -> bool {
        let mut room = MadeRoom::default();
        let go_on = || !self.is_interrupted() && Instant::now() < deadline;
        let task = HelperTask::MakeRoom(self.held.call.clone());
        self.probe.run_helper(task, go_on, |line| match serde_json::from_str(line) {
            Ok(made) => room = made,
            Err(_) => log::warn!("no room was made: {line}"),
        });
        if room.steps.is_empty() {
            let (size_bytes, pause) =
                if room.has_nothing { (0, ASK_EMPTY_AGAIN) } else { (self.held.call.size_bytes, ASK_AGAIN) };
            let until = Instant::now() + pause;
            self.probe.state().rescue.futile = Some(Futile { candidates, settings, size_bytes, until });
        }
        self.add(room)
    }

    fn add(&mut self, room: MadeRoom) -> bool {
        let has_freed = !room.steps.is_empty();
        self.is_too_large |= room.is_too_large;
        self.steps.extend(room.steps);
        has_freed
    }

    /// Takes from the same user's idle processes, for as long as they give. True once the call has succeeded.
    fn take_from_neighbours(&mut self) -> bool {
        let settings = self.probe.rescue_settings();
        let deadline = Instant::now() + Duration::from_secs(TIMEOUTS[settings.rescue as usize]);
        let HeldCall { size_bytes, uuid, .. } = self.held.call.clone();
        while !self.is_interrupted() && Instant::now() < deadline {
            let Some(candidates) = self.probe.fresh_candidates(&settings, size_bytes, uuid.as_deref()) else { break };
            let has_freed = self.ask_helper(candidates, settings, deadline);
            if (self.repeat)() {
                return true;
            } else if !has_freed {
                break;
            }
        }
        false
    }

    /// True once the call has succeeded.
    fn take_from_server(&mut self) -> bool {
        let (probe, deadline) = (self.probe, Instant::now() + SERVER_TIMEOUT);
        let go_on =
            |hold: &Self| !hold.is_interrupted() && Instant::now() < deadline && probe.state().rescue.has_server();
        while probe.rescue_settings().rescue > RescueLevel::Off && go_on(self) {
            let request = self.held.ask_server();
            while go_on(self) && !probe.state().rescue.server_answers.contains_key(&request) {
                thread::sleep(POLL_PERIOD);
            }
            let has_freed = self.held.stop_asking().is_some_and(|room| self.add(room));
            if (self.repeat)() {
                return true;
            } else if !has_freed {
                break;
            }
        }
        false
    }

    /// Repeats the call, and asks again now and then, until it succeeds or `go_on` says no.
    fn wait(&mut self, notice: &str, go_on: impl Fn(&Self) -> bool) -> bool {
        let (mut has_told, mut asked_server) = (false, Instant::now());
        while !self.is_interrupted() && go_on(self) {
            if !has_told && self.started.elapsed() >= NOTICE_DELAY {
                has_told = true;
                self.probe.tell(notice);
            }
            thread::sleep(REPEAT_PERIOD);
            let is_due = asked_server.elapsed() >= ASK_AGAIN;
            if (self.repeat)() || self.take_from_neighbours() || (is_due && self.take_from_server()) {
                return true;
            }
            asked_server = if is_due { Instant::now() } else { asked_server };
        }
        false
    }

    fn wait_for_other_jobs(&mut self) -> bool {
        let settings = self.probe.rescue_settings();
        if settings.wait_seconds == 0.0 {
            return false;
        }
        // The helper also tells whether any process's end could help.
        let deadline = Instant::now() + Duration::from_secs(TIMEOUTS[RescueLevel::EmptyCache as usize]);
        self.ask_helper(Vec::new(), settings, deadline);
        let (bytes, limit) = (size(self.held.call.size_bytes), duration(settings.wait_seconds));
        let bytes = if self.is_page { format!("another {bytes}") } else { bytes };
        let notice = format!("The GPU has no room for {bytes}. Waiting up to {limit} for another job to free memory.");
        // The setting may be changed meanwhile.
        let is_early = |hold: &Self| hold.started.elapsed().as_secs_f64() < hold.probe.rescue_settings().wait_seconds;
        self.wait(&notice, |hold| !hold.is_too_large && is_early(hold))
    }

    /// Without `is_patient`, it asks no server and does not wait. Returns whether the call has succeeded.
    fn hold_allocation(mut self, is_patient: bool) -> bool {
        let has_succeeded =
            self.take_from_neighbours() || (is_patient && (self.take_from_server() || self.wait_for_other_jobs()));
        if has_succeeded {
            self.report();
        } else {
            let (rescue, now) = (&mut self.probe.state().rescue, Some(Instant::now()));
            rescue.interrupted = now.filter(|_| self.is_interrupted());
            rescue.gave_up = now.filter(|_| is_patient && !self.is_too_large).or(rescue.gave_up);
        }
        has_succeeded
    }

    fn hold_restore(mut self) {
        let notice = "Another process took the memory in the middle of this process's wake. The wake waits for free \
                      memory for as long as it takes, and nothing is lost.";
        if self.take_from_neighbours() || self.take_from_server() || self.wait(notice, |hold| hold.probe.is_parked()) {
            self.report();
        }
    }

    fn report(self) {
        let HeldCall { size_bytes, uuid, .. } = self.held.call.clone();
        let seconds = self.started.elapsed().as_secs_f64();
        self.probe.record(Rescue {
            uuid,
            requested_bytes: size_bytes,
            seconds,
            steps: self.steps,
            ..Rescue::default()
        });
    }
}
