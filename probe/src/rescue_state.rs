//! What the probe remembers of its rescues. It is a part of `ProbeState`.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    time::{Duration, Instant},
};

use vramscope_protocol::{
    Time,
    process_id::ProcessId,
    rescue::{HeldCall, HoldReason, MadeRoom, Rescue, RescueSettings, RescueStatus},
};
use vramscope_system::idle_note::IdleNote;

use crate::{last_refusal::LastRefusal, spill};

/// A server renews its offer ten times a second.
const OFFER_LIFE: Duration = Duration::from_millis(1500);

/// Idle processes that had too little for a request of this size.
pub struct Futile {
    pub candidates: Vec<(ProcessId, IdleNote)>,
    pub settings: RescueSettings,
    pub size_bytes: u64,
    pub until: Instant,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum OwnPools {
    #[default]
    Resting,
    Asked(Instant),
    /// With the id of the thread that is emptying them.
    Emptying(i32),
}

#[derive(Default)]
pub struct RescueState {
    pub settings: RescueSettings,
    pub command: Option<PathBuf>,
    pub limitation: Option<String>,
    pub count: u64,
    /// By a number of its own, so the oldest is first.
    pub held: BTreeMap<u64, HeldCall>,
    numbers: u64,
    pub offered: Option<Instant>,
    /// By the number of the request.
    pub server_answers: BTreeMap<u64, MadeRoom>,
    pub futile: Option<Futile>,
    /// When a refusal last reached the program, and when a signal last ended a hold.
    pub failed: Option<Instant>,
    pub interrupted: Option<Instant>,
    pub last_refusal: Option<LastRefusal>,
    /// When a wait or a server last failed to help, or was passed over for that reason.
    pub gave_up: Option<Instant>,
    /// An action that moves tensors is running. It expects refusals, and may have stopped the program's threads.
    pub is_moving_tensors: bool,
    /// The kernel is parked, and a cell that needs the GPU waits for room.
    pub is_cell_waiting: bool,
    pub own_pools: OwnPools,
    /// What the other pools gave back. It is a rescue unless the request fails after all.
    pub unconfirmed: Option<(Instant, Rescue)>,
    /// Each with its time and the bytes that were freed.
    pub unlogged: Vec<(Time, u64)>,
    pub untold: Vec<Rescue>,
    /// When the first and the last of those happened.
    pub untold_times: Option<(Instant, Instant)>,
    pub told: Option<Instant>,
}

impl RescueState {
    pub fn next_number(&mut self) -> u64 {
        self.numbers += 1;
        self.numbers
    }

    /// The next request is a new one, however soon it follows a failure.
    pub fn forget_failures(&mut self) {
        (self.gave_up, self.interrupted, self.last_refusal) = (None, None, None);
    }

    pub fn has_server(&self) -> bool {
        self.offered.is_some_and(|then| then.elapsed() < OFFER_LIFE)
    }

    /// An answer that no call is waiting for is dropped.
    pub fn hear_of_room(&mut self, request: u64, room: MadeRoom) {
        if self.held.values().any(|held| held.server_request == Some(request)) {
            self.server_answers.insert(request, room);
        }
    }

    /// `watch_failure` says why the driver's calls are not watched.
    pub fn status(&self, watch_failure: Option<&str>) -> RescueStatus {
        let unwatched = watch_failure.map(|why| format!("No refused request can be held. {why}"));
        // A restore is a part of a wake, and says more.
        let rank = |held: &&HeldCall| (held.reason != HoldReason::Restore, held.server_request.is_none());
        RescueStatus {
            settings: self.settings,
            count: self.count,
            held: self.held.values().min_by_key(rank).cloned(),
            spilled_bytes: spill::total_bytes(),
            limitation: unwatched.or(self.limitation.clone()).or_else(spill::obstacle),
        }
    }
}
