//! The outside half of a rescue. A probe cannot act on other processes, or park its own, so it starts a helper process
//! that runs one of these tasks. A server with `--rescue` makes room in the same way, with its own rights.

mod waking;

use std::time::Duration;

use vramscope_analysis::idle::Activity;
use vramscope_gpu::open_sampler;
use vramscope_protocol::{
    Time,
    action::{ActionState, Trigger},
    action_kind::ActionKind,
    cleanup::CleanupRequest,
    device::DeviceRef,
    past::Logged,
    problem::{Problem, Result},
    process::Process,
    process_id::ProcessId,
    rescue::{HeldCall, HelperRequest, HelperTask, HoldReason, MadeRoom, RescueSettings},
};
use vramscope_store::history::History;
use vramscope_system::{idle_note, names, rundir};

use crate::{
    cleanup::{Cleaner, ServerIdleness, VisibleDevices},
    monitor::Monitor,
    park::MARGIN as WAKE_MARGIN_BYTES,
    runner::{ActionRunner, Requester},
};

/// Who makes room, for whom, and from which processes.
pub struct RoomMaker<'a> {
    pub runner: &'a ActionRunner,
    pub settings: RescueSettings,
    pub rescued: &'a Process,
    pub idle_pids: Vec<u32>,
    pub server_idleness: ServerIdleness<'a>,
    /// The GPUs that the rescued process can use, where that is known.
    pub visible: Option<VisibleDevices>,
}

impl<'a> RoomMaker<'a> {
    /// For a helper, which has the environment and the rights of the process that it serves.
    fn in_helper(runner: &'a ActionRunner, settings: RescueSettings, rescued: &'a Process, uuid: Option<&str>) -> Self {
        let idle = idle_note::candidates(&rundir::path(), rescued.id, &settings, uuid);
        Self {
            runner,
            settings,
            rescued,
            idle_pids: idle.into_iter().map(|(id, _)| id.pid).collect(),
            server_idleness: &|_, _| Activity::Unknown,
            visible: VisibleDevices::from_environment(),
        }
    }

    pub fn make_room(&self, held: &HeldCall) -> Result<MadeRoom> {
        let mut nvml = open_sampler().map_err(Problem::refused)?;
        nvml.read_memory();
        let all: Vec<_> = nvml.cards().iter().map(|card| card.device.clone()).filter(|it| !it.is_split).collect();
        let named = all.iter().find(|it| held.uuid.is_some() && idle_note::is_same_gpu(&it.uuid, held.uuid.as_deref()));
        // A process that is making its context has no memory yet that would show its GPU.
        let fullest = || {
            let visible = self.visible.as_ref().and_then(|visible| visible.select(&all).ok()).unwrap_or(all.clone());
            visible.into_iter().filter(|it| it.free_bytes.is_some()).min_by_key(|it| it.free_bytes)
        };
        let unknown = || Problem::refused("The driver does not report free memory.");
        let device = named.cloned().or_else(fullest).ok_or_else(unknown)?;
        let free = device.free_bytes.ok_or_else(unknown)?;
        let own: u64 =
            nvml.usage_of(self.rescued.pid).filter(|it| it.0.uuid == device.uuid).filter_map(|it| it.1).sum();
        let reach = device.capacity().unwrap_or(0).saturating_sub(own);
        let has_others =
            nvml.cards().iter().filter(|card| card.device.uuid == device.uuid).any(|card| {
                card.usage.keys().any(|pid| *pid != self.rescued.pid) || reach > free + UNSEEN_PROCESS_BYTES
            });
        let is_too_large = held.size_bytes > reach || !has_others;
        let (Some(up_to), false, false) = (self.settings.rescue.action(), is_too_large, self.idle_pids.is_empty())
        else {
            return Ok(MadeRoom { is_too_large, ..MadeRoom::default() });
        };
        let wanted = held.size_bytes + if held.reason == HoldReason::Wake { WAKE_MARGIN_BYTES } else { 0 };
        let request = CleanupRequest {
            // The driver also refuses a little less than NVML shows as free.
            need_bytes: Some(if free < wanted + DRIVER_SLACK_BYTES { wanted.max(free + 1) } else { free }),
            idle_seconds: Some(self.settings.idle_seconds),
            up_to,
            pids: self.idle_pids.clone(),
            device: Some(DeviceRef::Uuid(device.uuid)),
            ..CleanupRequest::default()
        };
        let way = format!("a rescue of {} (PID {})", self.rescued.name, self.rescued.pid);
        let cleaner = Cleaner::new(request, self.runner, Requester::new(&way), self.server_idleness);
        let report = cleaner.for_rescue(self.settings.cache_idle_seconds()).run(|_| Ok::<_, Problem>(()))?;
        let has_nothing = report.steps.is_empty() && !report.met && report.available_bytes == Some(0);
        let steps = report.steps.into_iter().filter(|step| step.freed_bytes > Some(0)).collect();
        Ok(MadeRoom { steps, has_nothing, is_too_large })
    }
}

/// In a container, NVML lists no process of the host. Less memory than a context is not taken for one.
const UNSEEN_PROCESS_BYTES: u64 = 256 << 20;
/// With more than this free beyond a request, room has appeared since the refusal.
const DRIVER_SLACK_BYTES: u64 = 64 << 20;

/// The helper's whole work. `say` prints a line for the probe.
pub fn help(request: HelperRequest, say: &dyn Fn(String)) -> Result<()> {
    let HelperRequest { process, settings, task } = request;
    let (history, own) = (History::new(None), names::describe(process));
    let runner = ActionRunner::new(history.clone());
    match task {
        HelperTask::MakeRoom(held) => {
            let room = RoomMaker::in_helper(&runner, settings, &own, held.uuid.as_deref()).make_room(&held)?;
            say(serde_json::json!(room).to_string());
            Ok(())
        }
        HelperTask::Wake(purpose) => waking::wake_when_possible(&runner, settings, &own, purpose, say),
        HelperTask::Park => {
            let request = CleanupRequest {
                idle_seconds: Some(settings.park_after_seconds),
                pids: vec![own.pid],
                ..CleanupRequest::default()
            };
            let requester = Requester::new("--park-after").triggered_by(Trigger::Idleness);
            Cleaner::new(request, &runner, requester, &|_, _| Activity::Unknown).park_if_idle(process)
        }
        HelperTask::Log(rescues) => rescues.iter().try_for_each(|(time, freed)| log(&history, &own, *time, *freed)),
    }
}

fn log(history: &History, process: &Process, time: Time, freed_bytes: u64) -> Result<()> {
    let logged = Logged {
        time,
        process: process.id,
        name: process.name.clone(),
        user: process.user.clone(),
        action: ActionKind::Rescue,
        by: "the process itself".into(),
        state: ActionState::Done,
        freed_bytes: Some(freed_bytes),
        ..Logged::default()
    };
    let written = history.log(&uuid::Uuid::new_v4().simple().to_string(), &logged);
    written.map_err(|error| Problem::refused(format!("A rescue could not be logged: {error:#}.")))
}

/// The processes of a server's sample that these settings may act on.
pub fn idle_processes<'a>(
    processes: impl Iterator<Item = &'a Process>,
    settings: &RescueSettings,
    now: Time,
) -> Vec<ProcessId> {
    let may_use = |process: &&Process| {
        let cached = process.memory.iter().filter_map(|ledger| ledger.cached_bytes).sum();
        let is_idle = process.idle_since.is_some_and(|since| settings.may_use(now - since, cached));
        is_idle && process.permitted && process.known_bytes() > 0 && !process.has_other_ranks()
    };
    processes.filter(may_use).map(|process| process.id).collect()
}

/// The process as it is now, with no question to any probe.
fn look_at(monitor: &mut Monitor, id: ProcessId) -> Option<(crate::target::Target, Vec<Process>)> {
    let sample = monitor.sample(Duration::ZERO);
    let target = sample.target(sample.state.processes.iter().find(|process| process.id == id)?);
    Some((target, sample.state.processes))
}
