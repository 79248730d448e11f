//! Wakes a process that wants its GPU, as soon as there is room that was not made for another job.

use std::{
    thread,
    time::{Duration, Instant},
};

use vramscope_protocol::{
    Time,
    action::{ActionRequest, Trigger},
    action_kind::ActionKind,
    problem::Result,
    process::{Parked, Process},
    rescue::{HeldCall, RescueSettings, WakeFor},
};
use vramscope_render::action::ActionText;

use super::RoomMaker;
use crate::{
    monitor::Monitor,
    park::{SETTLING, needed_bytes},
    runner::{ActionRunner, Requester, Unfinished},
    target::Target,
};

const POLL_PERIOD: Duration = Duration::from_millis(200);
const REMINDER_PERIOD: Duration = Duration::from_secs(60);
/// Idle processes that had too little to give are looked at again after this.
const REPLAN_PERIOD: Duration = Duration::from_secs(5);
/// A job that is started after a `cleanup` has this long to take its memory, and a second for each GiB that was parked.
const START_SECONDS: f64 = 20.0;
/// A process that began to park so shortly before the wake is taken to be what has made room.
const PARKING_SECONDS: f64 = 60.0;

/// Whether the memory that this process left is still kept for the job that it was parked for.
fn is_kept(parked: &Parked, now: Time) -> bool {
    now - parked.since < START_SECONDS + (parked.size_bytes >> 30) as f64
}

fn is_room_kept(own: &Parked, all: &[Process], purpose: WakeFor) -> bool {
    let now = vramscope_system::now();
    let mut by_cleanup = all.iter().flat_map(|it| &it.parked).filter(|it| it.asked.trigger == Some(Trigger::Cleanup));
    match purpose {
        // Whoever parks a busy process wants its memory for something else.
        WakeFor::StoppedCall if own.asked.trigger.is_none() && is_kept(own, now) => true,
        WakeFor::Call | WakeFor::StoppedCall => by_cleanup.any(|parked| is_kept(parked, now)),
        WakeFor::GpuCell | WakeFor::AnyCell => false,
    }
}

/// Whether any idle process gave something.
fn make_room(runner: &ActionRunner, settings: RescueSettings, own: &Process, target: &Target) -> bool {
    let on_gpu = |ledger: &vramscope_protocol::ledger::Ledger| {
        let device = target.devices.iter().find(|device| device.uuid == ledger.uuid)?;
        let (size_bytes, uuid) = (needed_bytes(ledger, device), Some(ledger.uuid.clone()));
        let maker = RoomMaker::in_helper(runner, settings, own, uuid.as_deref());
        maker.make_room(&HeldCall { size_bytes, uuid, ..HeldCall::default() }).ok()
    };
    let needs = target.process.parked.iter().flat_map(|parked| &parked.memory);
    needs.filter_map(on_gpu).filter(|room| !room.steps.is_empty()).count() > 0
}

pub fn wake_when_possible(
    runner: &ActionRunner,
    settings: RescueSettings,
    own: &Process,
    purpose: WakeFor,
    say: &dyn Fn(String),
) -> Result<()> {
    let (mut monitor, started) = (Monitor::default(), vramscope_system::now());
    let requester = Requester::new("a CUDA call").triggered_by(Trigger::CudaCall);
    let (mut crowded, mut reminded, mut planned) = (None::<Instant>, None::<Instant>, None::<Instant>);
    while let Some((target, all)) = super::look_at(&mut monitor, own.id) {
        let Some(parked) = &target.process.parked else { break };
        let has_stepped_aside = |other: &Process| {
            let is_recent = |it: &&Parked| other.id != own.id && it.since > started - PARKING_SECONDS;
            let trigger = other.parked.as_ref().filter(is_recent).and_then(|it| it.asked.trigger);
            matches!(trigger, Some(Trigger::Idleness | Trigger::Rescue))
        };
        let is_settled = crowded.is_none_or(|last| last.elapsed() >= SETTLING) || all.iter().any(has_stepped_aside);
        let dry_run = !is_settled || is_room_kept(parked, &all, purpose);
        let request = ActionRequest { action: ActionKind::Wake, dry_run, ..ActionRequest::default() };
        let plan = ActionRequest { dry_run: true, ..request.clone() };
        let wake = |request| runner.perform(&target, request, &requester, |_| true, Unfinished::Stays);
        match wake(plan).and_then(|plan| if dry_run { Ok(plan) } else { wake(request) }) {
            Ok(report) if !dry_run => {
                if reminded.is_some() || matches!(purpose, WakeFor::GpuCell | WakeFor::AnyCell) {
                    say(report.headline());
                }
                break;
            }
            Err(problem) if problem.is_no_room() => {
                let is_due = planned.is_none_or(|last| last.elapsed() >= REPLAN_PERIOD);
                if is_due && make_room(runner, settings, own, &target) {
                    crowded = None;
                    continue;
                } else if purpose == WakeFor::AnyCell {
                    break;
                }
                // With no idle process yet, looking again costs nothing.
                let has_candidates = !RoomMaker::in_helper(runner, settings, own, None).idle_pids.is_empty();
                planned = if is_due { has_candidates.then(Instant::now) } else { planned };
                crowded = Some(Instant::now());
                let is_long = purpose == WakeFor::GpuCell || vramscope_system::now() - started > SETTLING.as_secs_f64();
                if is_long && reminded.is_none_or(|last| last.elapsed() >= REMINDER_PERIOD) {
                    reminded = crowded;
                    say(format!("{problem} Waiting for free memory."));
                }
            }
            Err(problem) if !problem.is_busy() => return Err(problem),
            Ok(_) | Err(_) => {}
        }
        thread::sleep(POLL_PERIOD);
    }
    Ok(())
}
