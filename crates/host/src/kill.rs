//! The `kill` action. It needs no probe, and signals a PID only while it still has the start time that was listed.

use std::{collections::BTreeMap, time::Duration};

use rustix::process::{Pid, Signal, kill_process};
use vramscope_gpu::{Sampler, open_sampler};
use vramscope_protocol::{
    action::{Action, ActionRequest, ActionState, Meter, Step, StepKind},
    action_kind::ActionKind,
    advice::Tip,
    device::DeviceRef,
    holder::Loss,
    holder_id::HolderId,
    problem::{Problem, Result},
    process_id::ProcessId,
};
use vramscope_system::{is_alive, names, park_note, wait_until};

use crate::{
    services::refuse_service,
    target::{Target, resolve},
};

/// Time to save a checkpoint after SIGTERM.
const SIGTERM_TIMEOUT: Duration = Duration::from_secs(5);
/// Time for the kernel and the driver to tear a process down.
const TEARDOWN_TIMEOUT: Duration = Duration::from_secs(10);
const POLL_PERIOD: Duration = Duration::from_millis(20);

/// With a `plan`, it ends only what that dry run listed.
pub fn kill(target: &Target, request: &ActionRequest, plan: Option<Action>) -> Result<Action> {
    target.check_permission()?;
    let id = target.process.id;
    if id.pid == 1 || !is_alive(id) {
        let why = if id.pid == 1 { "is init. Stop its container instead" } else { "has exited" };
        return Err(Problem::refused(format!("PID {} {why}.", id.pid)));
    }
    let mut action = Action { process: id, action: ActionKind::Kill, dry_run: request.dry_run, ..Action::default() };
    let mut victims = family(id);
    if let Some(asked) = plan {
        let listed: Vec<ProcessId> = asked.losses.iter().filter_map(|loss| loss.id.process()).collect();
        let spared = victims.iter().filter(|victim| !listed.contains(victim));
        action
            .notes
            .extend(spared.map(|new| format!("PID {} started after the confirmation, and was left alone.", new.pid)));
        victims = listed.into_iter().filter(|victim| is_alive(*victim)).collect();
    }

    victims.iter().try_for_each(|victim| refuse_service(victim.pid))?;

    let device = resolve(request.device.clone(), &target.devices)?;
    let mut nvml = open_sampler().ok();
    let mut held = |victims: &[ProcessId]| held_bytes(nvml.as_deref_mut()?, victims, device.as_ref());
    let before = held(&victims);
    let name = |victim| if victim == id { target.process.name.clone() } else { names::describe(victim).name };
    let loss = |victim: &ProcessId| {
        let own = target.process.parked.as_ref().filter(|_| *victim == id);
        let parked = own.map(|parked| parked.size_bytes).or_else(|| parked_bytes(*victim));
        let state = if parked.is_some() { ", with its parked GPU state" } else { "" };
        Loss {
            id: HolderId::Process(*victim),
            what: format!("{} (PID {}){state}", name(*victim), victim.pid),
            size_bytes: parked.or_else(|| held(&[*victim])),
            ..Loss::default()
        }
    };
    action.losses = victims.iter().map(loss).collect();
    if target.process.has_other_ranks() && request.dry_run {
        action.tips.push(Tip::say("This process is a rank of a job. The other ranks will hang or fail without it."));
    }
    let mut step = Step::new(StepKind::Kill, before);
    if !request.dry_run {
        step.note = terminate(&victims)?;
        wait_until(TEARDOWN_TIMEOUT, POLL_PERIOD, || held(&victims).is_none_or(|bytes| bytes == 0));
        step.freed_bytes = before.zip(held(&victims)).map(|(before, after)| before.saturating_sub(after));
        action.freed_bytes = step.freed_bytes;
        action.measured_by = step.freed_bytes.map(|_| Meter::Nvml);
    }
    action.predicted_bytes = before;
    action.steps = vec![step];
    action.state = ActionState::Done;

    Ok(action)
}

/// Sends one signal, to that process alone.
pub fn signal(target: &Target, signal: Signal) -> Result<()> {
    target.check_permission()?;
    let id = target.process.id;
    refuse_service(id.pid)?;
    let pid = Pid::from_raw(id.pid as i32)
        .filter(|_| is_alive(id))
        .ok_or_else(|| Problem::not_found(format!("PID {} has exited.", id.pid)))?;
    kill_process(pid, signal)
        .map_err(|error| Problem::refused(format!("PID {} could not be signalled: {error}.", id.pid)))
}

/// NVML does not list a parked process, whose GPU state is in host RAM and is lost all the same.
fn parked_bytes(id: ProcessId) -> Option<u64> {
    let owner = vramscope_system::owner(id.pid)?;
    Some(park_note::read(&park_note::open_existing(&park_note::on_host(id, owner), owner, false)?).size_bytes)
}

fn held_bytes(nvml: &mut dyn Sampler, victims: &[ProcessId], chosen: Option<&DeviceRef>) -> Option<u64> {
    nvml.read_memory();
    // Such a card says of no process what it holds.
    if nvml.cards().iter().any(|card| card.has_no_list) {
        return None;
    }
    let usage = victims.iter().flat_map(|victim| nvml.usage_of(victim.pid));
    usage
        .filter(|(device, _)| chosen.is_none_or(|chosen| chosen.names(device.device, &device.uuid)))
        .map(|(_, bytes)| bytes)
        .sum()
}

/// The process and its descendants, but never this one: `!vramscope kill` is a child of the kernel that it ends.
fn family(root: ProcessId) -> Vec<ProcessId> {
    let mut children: BTreeMap<u32, Vec<ProcessId>> = BTreeMap::new();
    let all = procfs::process::all_processes().into_iter().flatten().flatten();
    for stat in all.filter_map(|process| vramscope_system::stat(process.pid as u32)) {
        children.entry(stat.ppid as u32).or_default().push(ProcessId { pid: stat.pid as u32, start: stat.starttime });
    }
    let mut family = vec![root];
    let mut at = 0;
    while let Some(member) = family.get(at) {
        family
            .extend(children.remove(&member.pid).into_iter().flatten().filter(|child| child.pid != std::process::id()));
        at += 1;
    }
    family
}

/// Returns a remark if it took SIGKILL.
fn terminate(victims: &[ProcessId]) -> Result<Option<String>> {
    let send = |signal| {
        let living = victims.iter().filter(|victim| is_alive(**victim));
        for pid in living.filter_map(|victim| Pid::from_raw(victim.pid as i32)) {
            let _ = kill_process(pid, signal);
        }
    };
    let all_gone = || !victims.iter().any(|victim| is_alive(*victim));
    send(Signal::TERM);
    // A stopped process would not see SIGTERM.
    send(Signal::CONT);
    if wait_until(SIGTERM_TIMEOUT, POLL_PERIOD, all_gone) {
        return Ok(None);
    }
    send(Signal::KILL);
    wait_until(TEARDOWN_TIMEOUT, POLL_PERIOD, all_gone);
    match victims.iter().find(|victim| is_alive(**victim)) {
        None => Ok(Some(format!("SIGKILL was needed, {} s after SIGTERM.", SIGTERM_TIMEOUT.as_secs()))),
        Some(ProcessId { pid, .. }) => Err(Problem::refused(format!(
            "PID {pid} is still running after SIGKILL. The process belongs to another user, or is stuck in the \
             driver: see `ps -o user,stat {pid}`."
        ))),
    }
}
