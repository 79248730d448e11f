//! What the socket thread can answer from without touching the program: status, events and the table of actions.
//!
//! Its lock is held only to copy small things in and out.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::{Duration, Instant},
};

use vramscope_analysis::{
    actions::{ActionInfo, Timing, check_request, why_nothing_was_done},
    heap::Binding,
    ledger::cell::Meter,
    stream::retention::trim_events,
};
use vramscope_protocol::{
    Time,
    action::{Action, ActionRequest, ActionState, Asked, Step, Waiting},
    event::EventKind,
    finding::Finding,
    holder_id::HolderId,
    lines::Stacks,
    problem::{Problem, Result},
    process::JobPlace,
    process_id::ProcessId,
    wire::{AdapterStatus, PROTOCOL, Status},
};
use vramscope_render::{action::ActionText, event::EventText};

use crate::{idle::IdleTracker, oom_state::OomState, peak_state::PeakState, program::Shown, rescue_state::RescueState};

/// A leak that no watcher has confirmed for this long is taken to be over.
const LEAK_LIFE: Duration = Duration::from_secs(5);
/// Recent cells and errors, kept for whoever connects next.
const MAX_EVENTS: usize = 512;
/// Finished actions and dry runs that can still be looked up or named as a plan.
const MAX_ACTIONS: usize = 64;
const MAX_UNFINISHED: usize = 16;
/// Of what others did, so much is kept for the owner's next cell.
const MAX_ANNOUNCEMENTS: usize = 8;
/// An action that has not started after this long is shown as waiting.
const PROMPT: Duration = Duration::from_secs(1);
/// A dry run remembers its tensors by weak references, which take the program's RAM.
const PLAN_LIFETIME: Duration = Duration::from_secs(3600);
/// A watcher that follows an action asks about it far more often than this.
const FOLLOWER_TIMEOUT: Duration = Duration::from_secs(1);

/// When the main thread lends itself to the probe.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum SafePoints {
    #[default]
    Never,
    BetweenCells,
    WhenCalled,
}

/// What a question listed. The action that follows touches nothing else.
#[derive(Clone)]
pub struct Agreement {
    /// The ids of its losses, each with the types whose finalizers it named.
    pub listed: BTreeMap<HolderId, BTreeSet<String>>,
    /// The objects that those holders had.
    pub shown: Option<Shown>,
    pub steps: Vec<Step>,
    pub predicted_bytes: u64,
}

impl Agreement {
    /// Whether the question showed all that this root would take now.
    pub fn covers(&self, id: &HolderId, binding: &Binding) -> bool {
        let has_all = |listed: &BTreeSet<String>| binding.aftermath.finalizers.keys().all(|kind| listed.contains(kind));
        !binding.is_changed && self.listed.get(id).is_some_and(has_all)
    }
}

#[derive(Clone)]
pub struct Entry {
    pub action: Action,
    pub request: ActionRequest,
    pub agreement: Option<Agreement>,
    /// It is checked, and waits only for a safe point.
    pub queued: bool,
    /// It has finalizers to run, so it waits longer for the main thread.
    pub wants_main_thread: bool,
    pub opened: Instant,
    asked: Option<Asked>,
    /// When a watcher was last told that it is not over.
    followed: Option<Instant>,
}

impl Entry {
    pub(crate) fn needs_step_end(&self) -> bool {
        self.request.action.timing() == Timing::StepEnd
    }

    fn end_untouched(&mut self, state: ActionState, error: Option<Problem>) {
        self.action.state = state;
        self.action.error = error;
        self.agreement = None;
        self.action.losses.clear();
    }
}

#[derive(Default)]
pub struct ProbeState {
    pub process: ProcessId,
    pub failure: Option<String>,
    pub name: Option<String>,
    pub adapters: Vec<AdapterStatus>,
    /// When a recorder last read.
    pub recorded: Option<Instant>,
    /// By ordinal, PyTorch's highest mark at the moments when the program reset it.
    pub peaks_before_reset: std::collections::BTreeMap<u32, u64>,
    /// By its launcher's variables.
    pub has_other_ranks: bool,
    /// By its own process group.
    pub place: Option<JobPlace>,
    pub safe_points: SafePoints,
    pub cell_running: bool,
    pub(crate) cells_started: u64,
    pub(crate) cell: Option<Meter>,
    pub(crate) phases_started: u64,
    pub(crate) phases: BTreeMap<u64, Meter>,
    pub(crate) peaks: PeakState,
    pub(crate) stacks: Option<Stacks>,
    pub(crate) oom: OomState,
    /// What a watcher last said it has seen, and when.
    pub(crate) leaks: Option<(Instant, Vec<Finding>)>,
    pub(crate) idle: IdleTracker,
    /// When idleness was last judged.
    pub(crate) was_parked: bool,
    /// By the UUID of each GPU in use, as of the last count.
    pub(crate) cached_bytes: BTreeMap<String, u64>,
    pub(crate) rescue: RescueState,
    /// For the owner, oldest first.
    pub announcements: VecDeque<(Time, EventKind)>,
    /// Each with how many came before it.
    events: VecDeque<(u64, Time, EventKind)>,
    event_count: u64,
    entries: VecDeque<Entry>,
    action_count: u64,
}

impl ProbeState {
    pub(crate) fn announce(&mut self, what: &EventKind) {
        self.announcements.extend(what.announcement().map(|_| (vramscope_system::now(), what.clone())));
        if self.announcements.len() > MAX_ANNOUNCEMENTS {
            // A nightly `empty-cache` must not push out the news that variables are gone.
            let harmless = self.announcements.iter().position(|(_, what)| what.is_harmless());
            self.announcements.remove(harmless.unwrap_or(0));
        }
    }

    pub fn note(&mut self, what: EventKind) {
        self.announce(&what);
        self.events.push_back((self.event_count, vramscope_system::now(), what));
        trim_events(&mut self.events, MAX_EVENTS, |(.., what)| what);
        self.event_count += 1;
    }

    pub(crate) fn is_rank(&self) -> bool {
        self.has_other_ranks || self.place.as_ref().is_some_and(JobPlace::has_other_ranks)
    }

    pub(crate) fn leaks(&self) -> Vec<Finding> {
        self.leaks.iter().filter(|(told, _)| told.elapsed() < LEAK_LIFE).flat_map(|(_, leaks)| leaks.clone()).collect()
    }

    pub(crate) fn status(&self, events_since: u64) -> Status {
        let new = self.event_count.saturating_sub(events_since) as usize;
        let unseen = self.events.range(self.events.partition_point(|(number, ..)| *number < events_since)..);
        let mut events: Vec<_> = unseen.map(|(_, time, what)| (*time, what.clone())).collect();
        if let Some((time, _)) = events.first().filter(|_| new > events.len()) {
            events.insert(0, (*time, EventKind::Dropped { count: (new - events.len()) as u64 }));
        }
        let waiting = |entry: &Entry| {
            Some(Waiting {
                waiting_for: self.waiting_for(entry)?,
                id: entry.action.id.clone(),
                action: entry.action.action,
            })
        };
        Status {
            protocol: PROTOCOL,
            version: env!("CARGO_PKG_VERSION").into(),
            failure: self.failure.clone(),
            name: self.name.clone(),
            cell_running: (self.safe_points == SafePoints::BetweenCells).then_some(self.cell_running),
            waiting: self.entries.iter().filter(|entry| !entry.action.dry_run).filter_map(waiting).collect(),
            adapters: self.adapters.clone(),
            place: self.place.clone(),
            has_shared_memory: vramscope_gpu::has_shared_memory(),
            leaks: self.leaks(),
            stacks: self.stacks,
            owners_failure: vramscope_gpu::watch_failure().map(Into::into),
            interpreter_seconds: crate::budget::gil_seconds(),
            idle_since: self.idle.since().filter(|_| !self.cell_running),
            rescue: self.rescue.status(vramscope_gpu::watch_failure()).into(),
            peak_time: self.peaks.last.as_ref().map(|(peak, _)| peak.time),
            events,
            event_count: self.event_count,
        }
    }

    fn waiting_for(&self, entry: &Entry) -> Option<String> {
        let what = match (entry.queued, self.safe_points) {
            _ if entry.action.state != ActionState::Waiting => return None,
            (true, SafePoints::BetweenCells) if self.cell_running => "the running cell to finish",
            _ if entry.opened.elapsed() < PROMPT => return None,
            (true, SafePoints::WhenCalled) => "the program's next call of vramscope.safe_point()",
            (true, SafePoints::Never) if entry.needs_step_end() => "the end of an optimizer's step",
            (true, _) => "the program's main thread",
            (false, _) => "the program to release the GIL",
        };
        Some(what.into())
    }

    /// Enters a request in the table, filled in from the plan that it names.
    pub(crate) fn open(&mut self, request: ActionRequest, asked: Option<Asked>) -> Result<String> {
        let mut request = check_request(request)?;
        let (mut agreement, mut losses) = (None, Vec::new());
        if let Some(plan) = request.plan.take() {
            let stale =
                || Problem::refused("That plan is unknown or has expired. Make another dry run, and give its id.");
            let question = self.entry(&plan).ok().filter(|entry| entry.action.dry_run).ok_or_else(stale)?;
            let same_device = request.device.is_none() || request.device == question.request.device;
            let same_holders = request.holders.is_empty() || request.holders == question.request.holders;
            if question.request.action != request.action || !same_device || !same_holders {
                return Err(Problem::invalid(
                    "That plan is for another action, device or holder. Make another dry run.",
                ));
            }
            agreement = Some(question.agreement.clone().ok_or_else(stale)?);
            losses = question.action.losses.clone();
            let ActionRequest { dry_run, may_hang_ranks, .. } = request;
            request = ActionRequest { dry_run, may_hang_ranks, ..question.request.clone() };
        }
        if self.entries.iter().filter(|entry| !entry.action.state.is_over()).count() >= MAX_UNFINISHED {
            return Err(Problem::busy(format!("{MAX_UNFINISHED} actions are waiting already. Cancel some, or wait.")));
        }
        if self.entries.len() >= MAX_ACTIONS {
            let oldest = self.entries.iter().position(|entry| entry.action.state.is_over());
            oldest.and_then(|at| self.entries.remove(at));
        }
        self.action_count += 1;
        let id = self.action_count.to_string();
        let ActionRequest { action, dry_run, .. } = request;
        let action = Action { id: id.clone(), process: self.process, action, dry_run, losses, ..Action::default() };
        let opened = Instant::now();
        self.entries.push_back(Entry {
            action,
            request,
            agreement,
            queued: false,
            wants_main_thread: false,
            opened,
            asked,
            followed: None,
        });
        Ok(id)
    }

    pub(crate) fn entry(&mut self, id: &str) -> Result<&mut Entry> {
        let found = self.entries.iter_mut().find(|entry| entry.action.id == id);
        found.ok_or_else(|| {
            Problem::not_found(format!("There is no such action. A probe keeps its last {MAX_ACTIONS} actions."))
        })
    }

    pub(crate) fn action(&mut self, id: &str) -> Result<Action> {
        let entry = self.entry(id)?.clone();
        Ok(Action { waiting_for: self.waiting_for(&entry), ..entry.action })
    }

    /// The report for a watcher.
    pub(crate) fn follow(&mut self, id: &str) -> Result<Action> {
        let entry = self.entry(id)?;
        entry.followed = (!entry.action.state.is_over()).then(Instant::now);
        self.action(id)
    }

    /// Whether a watcher is following an action, and has not heard how it ended.
    pub(crate) fn owes_report(&self) -> bool {
        let followed = self.entries.iter().filter(|entry| !entry.action.dry_run).filter_map(|entry| entry.followed);
        followed.max().is_some_and(|last| last.elapsed() < FOLLOWER_TIMEOUT)
    }

    pub(crate) fn cancel(&mut self, id: &str) -> Result<Action> {
        let entry = self.entry(id)?;
        match entry.action.state {
            ActionState::Waiting | ActionState::Cancelled => entry.end_untouched(ActionState::Cancelled, None),
            _ => return Err(Problem::refused("That action has started, so it is too late to cancel it.")),
        }
        self.follow(id)
    }

    /// Fails an action, unless it has started or been cancelled meanwhile.
    pub(crate) fn refuse(&mut self, id: &str, problem: Problem) {
        if let Some(entry) = self.entry(id).ok().filter(|entry| entry.action.state == ActionState::Waiting) {
            entry.end_untouched(ActionState::Failed, Some(problem));
        }
    }

    pub(crate) fn refuse_waiting(&mut self, problem: &Problem) {
        for entry in self.entries.iter_mut().filter(|entry| entry.action.state == ActionState::Waiting) {
            entry.end_untouched(ActionState::Failed, Some(problem.clone()));
        }
    }

    /// True if any has expired.
    pub(crate) fn expire_plans(&mut self) -> bool {
        let old = self.entries.iter_mut().filter(|entry| entry.action.state.is_over());
        let old = old.filter(|entry| entry.opened.elapsed() >= PLAN_LIFETIME);
        old.filter_map(|entry| entry.agreement.take_if(|agreement| agreement.shown.is_some())).count() > 0
    }

    /// Marks a waiting action as running. From here on it cannot be cancelled.
    pub(crate) fn start(&mut self, id: &str) -> Option<Entry> {
        let entry = self.entry(id).ok().filter(|entry| entry.action.state == ActionState::Waiting)?;
        entry.action.state = ActionState::Running;
        let mut started = entry.clone();
        // It is planned afresh, and has lost nothing if that fails.
        started.action.losses.clear();
        Some(started)
    }

    /// Puts an action that has touched nothing back to wait for the main thread.
    pub(crate) fn wait_for_main_thread(&mut self, id: &str) {
        if let Ok(entry) = self.entry(id) {
            (entry.action.state, entry.wants_main_thread) = (ActionState::Waiting, true);
        }
    }

    /// The actions that wait for a safe point, oldest first.
    pub(crate) fn queued(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter().filter(|entry| entry.queued && entry.action.state == ActionState::Waiting)
    }

    pub(crate) fn finish(&mut self, mut done: Entry, outcome: Result<()>) {
        done.action.state = if outcome.is_ok() { ActionState::Done } else { ActionState::Failed };
        done.action.error = outcome.err();
        done.action.skipped = why_nothing_was_done(&done.action);
        log::info!("action {}, {}: {}", done.action.id, done.action.action.command(), done.action.headline());
        if !done.action.dry_run && done.action.measured_by.is_some() {
            self.note(EventKind::of_action(&done.action, done.asked.clone()));
        }
        if let Ok(entry) = self.entry(&done.action.id) {
            *entry = Entry { followed: entry.followed, ..done };
        }
    }

    /// Turns the probe off, and fails what was waiting on it.
    pub(crate) fn fail(&mut self, why: String) {
        self.refuse_waiting(&Problem::refused(&why));
        self.failure = Some(why);
    }
}
