//! `park`: the checks that must come first, and the action itself. `wake` undoes it, from any step at which it was cut off.

mod wake;

use std::{fs, path::PathBuf};

use vramscope_analysis::ledger::join_ledger;
use vramscope_gpu::{
    CheckpointState, Checkpointer, LOCK_MILLISECONDS, Sampler, has_swapped_memory, open_checkpointer, open_sampler,
    parking_obstacle, runs_under_wsl,
};
use vramscope_protocol::{
    MIB,
    action::{Action, ActionState, Asked, Meter, Step, StepKind},
    action_kind::ActionKind,
    advice::Tip,
    event::EventKind,
    holder::Loss,
    holder_id::HolderId,
    ledger::Ledger,
    problem::{Problem, Result},
    process::{Parked, Process},
    text::size,
};
use vramscope_system::{host_ram, park_note};
pub use wake::{MARGIN, SETTLING, needed_bytes, wake};

use crate::{services::refuse_service, target::Target};

const LEAST_DRIVER: u32 = 570;
/// Host RAM that is left over, beyond a twentieth of the state.
const HOST_MARGIN: u64 = 512 * MIB;
/// This share of the host's RAM stays free, or the next job would have the kernel kill a parked one for its size.
const HOST_RESERVE: f64 = 0.1;
/// A process that leaves less of its GPU than this could never be woken with a margin.
const LEAST_LEFT: u64 = 256 * MIB;

/// The note that counts comes first.
fn notes(target: &Target) -> Result<(u32, Vec<PathBuf>)> {
    let id = target.process.id;
    let gone = || Problem::not_found(format!("PID {} has exited.", id.pid));
    let owner = vramscope_system::owner(id.pid).filter(|_| vramscope_system::is_alive(id)).ok_or_else(gone)?;
    let mut paths: Vec<_> =
        target.socket.as_deref().map(park_note::beside).into_iter().chain([park_note::on_host(id, owner)]).collect();
    paths.dedup();
    Ok((owner, paths))
}

/// What it holds on each device, if nothing speaks against parking it.
fn check(target: &Target, nvml: &mut dyn Sampler) -> Result<Vec<Ledger>> {
    let refuse = |why: String| Err(Problem::refused(format!("PID {} {why}", target.process.pid)));
    refuse_service(target.process.pid)?;
    nvml.read_memory();
    let held: Vec<_> = nvml.usage_of(target.process.pid).collect();
    let memory: Vec<_> = held.iter().map(|(on, bytes)| join_ledger(on.device, &on.uuid, *bytes, None)).collect();
    let process = Process { memory, ..target.process.clone() };
    let version = nvml.driver_version().unwrap_or_default();
    if process.parked.is_some() {
        return refuse("is parked already. Run `vramscope wake` to wake it.".into());
    } else if nvml.cards().iter().all(|card| card.device.shares_host_ram)
        || held.iter().any(|(device, _)| device.shares_host_ram)
    {
        return refuse("is on a GPU that uses the host's RAM, so parking it would free nothing.".into());
    } else if runs_under_wsl(process.pid) {
        return refuse("runs under WSL, where NVML has no figure for it.".into());
    } else if held.is_empty() && nvml.cards().iter().any(|card| card.has_no_list) {
        return refuse("has no figure in NVML, which lists no processes here.".into());
    } else if held.is_empty() {
        return refuse("holds no GPU memory that NVML lists, so there is nothing to park.".into());
    } else if version.split('.').next().and_then(|major| major.parse().ok()) < Some(LEAST_DRIVER) {
        return refuse(format!("cannot be parked by driver {version}. Upgrade to {LEAST_DRIVER} or newer."));
    } else if held.iter().any(|(device, _)| device.is_split || device.parent.is_some()) {
        return refuse("is on a GPU that is split by MIG, where parking is not safe.".into());
    } else if let Some(why) = parking_obstacle(&process) {
        return refuse(format!("{why}. Parking it could hang the GPU."));
    } else if has_swapped_memory(process.pid) {
        return refuse("has swapped or spilled memory, and the driver could not wake such a process.".into())
            .map_err(|problem| problem.with_tip(Tip::act(ActionKind::SwapBack, "returns swapped memory to the GPU.")));
    } else if target.status().is_ok_and(|status| status.has_shared_memory) {
        return refuse("has opened its memory to other processes by CUDA IPC. Parking it could hang the GPU.".into());
    }
    let Some(bytes) = process.sum(|ledger| ledger.total_bytes) else {
        return refuse("has no figure in NVML, so vramscope could not check for enough free memory to wake it.".into());
    };
    if held.iter().any(|(device, _)| device.capacity().is_none()) {
        return refuse("is on a GPU whose free memory NVML does not report, so it could not be woken safely.".into());
    }
    let needed = bytes + bytes / 20 + HOST_MARGIN;
    let available = host_ram::available_bytes(process.pid, HOST_RESERVE).unwrap_or(0);
    if available < needed {
        let (needed, available) = (size(needed), size(available));
        return refuse(format!(
            "needs {needed} of host RAM to be parked, but only {available} is available. Free some RAM first."
        ));
    }
    if held.iter().any(|(device, bytes)| device.capacity() < bytes.map(|bytes| bytes + LEAST_LEFT)) {
        return refuse("fills its GPU, so it could not be woken with a safety margin.".into())
            .map_err(|problem| problem.with_tip(Tip::act(ActionKind::EmptyCache, "may free enough memory.")));
    }
    if target.usable_status()?.is_some_and(|status| status.cell_running == Some(true)) {
        return refuse("is running a cell. Park the process after the cell has finished.".into());
    }
    Ok(process.memory)
}

/// With nobody who `asked`, it is a dry run. Otherwise it starts CUDA in this process.
pub fn park(target: &Target, asked: Option<Asked>) -> Result<Action> {
    target.check_permission()?;
    let (id, mut nvml) = (target.process.id, open_sampler().map_err(Problem::refused)?);
    let mut memory = check(target, &mut *nvml)?;
    let total = |memory: &[Ledger]| memory.iter().map(Ledger::known_bytes).sum::<u64>();
    let mut step = Step::new(StepKind::Park, Some(total(&memory)));
    let status = target.usable_status()?;
    let wakes_itself = status.is_some();
    let until = match status.map(|status| status.cell_running.is_some()) {
        Some(true) => "The process wakes before its next cell, when the GPU has enough free memory.",
        Some(false) => "The process wakes at its next CUDA call, when the GPU has enough free memory.",
        None if target.socket.is_some() => "The process may not wake by itself, and its next CUDA call may block.",
        None => {
            "The process has no probe, so it does not wake by itself, and its next CUDA call will block. Its GPU state \
             is lost if another process takes the memory in the middle of the wake."
        }
    };
    let mut report = Action {
        process: id,
        action: ActionKind::Park,
        state: ActionState::Done,
        dry_run: asked.is_none(),
        predicted_bytes: step.predicted_bytes,
        tips: Vec::from_iter((!wakes_itself).then(|| Tip::act(ActionKind::Wake, "restores the GPU state."))),
        ..Action::default()
    };
    if let Some(asked) = asked {
        let driver = open_checkpointer(id.pid)?;
        // Otherwise two would both count on the same free RAM.
        let _alone = wake::lock_for_all("/")?;
        // Starting CUDA took a while, and a busy process may have moved on.
        memory = check(target, &mut *nvml)?;
        let parked =
            Parked { since: vramscope_system::now(), asked, size_bytes: total(&memory), memory, is_lost: false };
        let held = move_out(target, &*driver, &mut *nvml, parked.clone())?;
        nvml.read_memory();
        let left: u64 = nvml.usage_of(id.pid).filter_map(|(_, bytes)| bytes).sum();
        step.freed_bytes = Some(held.saturating_sub(left));
        report.freed_bytes = step.freed_bytes;
        report.measured_by = Some(Meter::Nvml);
    } else {
        let what = "The process cannot use the GPU while its GPU state is in host RAM".into();
        report.losses.push(Loss {
            id: HolderId::Process(id),
            what,
            size_bytes: step.predicted_bytes,
            ..Loss::default()
        });
        report.notes.push(until.into());
    }
    report.steps.push(step);
    Ok(report)
}

/// Returns the bytes that it held.
fn move_out(target: &Target, driver: &dyn Checkpointer, nvml: &mut dyn Sampler, mut parked: Parked) -> Result<u64> {
    let (pid, (owner, paths)) = (target.process.pid, notes(target)?);
    let unwritten =
        |error| Problem::refused(format!("Cannot write {}: {error}. Nothing was touched.", paths[0].display()));
    let first = park_note::write(&paths[0], owner, &parked).map_err(unwritten)?;
    // In a container the process is found again by this one.
    let _second = paths.get(1).map(|path| (fs::remove_file(path), park_note::write(path, owner, &parked)));
    let mut attempt = || {
        if target.usable_status()?.is_some() {
            // This comes back once the probe has left the driver, and it sees the note before it goes in again.
            let _ = target.map();
            if target.status()?.cell_running == Some(true) {
                return Err(Problem::refused(format!("PID {pid} has just started a cell.")));
            }
        }
        let seconds = LOCK_MILLISECONDS / 1000;
        driver.lock().map_err(|problem| {
            Problem::refused(format!("{problem} The process's GPU work may not have paused within {seconds} s."))
        })?;
        // Only now can it allocate no more, and it is this figure that a wake must find room for.
        parked.memory = check(target, nvml)?;
        parked.size_bytes = parked.memory.iter().map(Ledger::known_bytes).sum();
        park_note::rewrite(&first, &parked).map_err(unwritten)?;
        driver.checkpoint()
    };
    if let Err(problem) = attempt() {
        let is_whole = match driver.state() {
            Ok(CheckpointState::Locked) => driver.unlock().is_ok(),
            state => state == Ok(CheckpointState::Running) || state.is_err(),
        };
        for path in paths.iter().filter(|_| is_whole) {
            let _ = fs::remove_file(path);
        }
        let outlook =
            if is_whole { "The process continues as before.".into() } else { format!("Try `vramscope wake {pid}`.") };
        return Err(Problem::refused(format!("{problem} {outlook}")));
    }
    let (freed_bytes, asked) = (Some(parked.size_bytes), Some(parked.asked));
    target.announce(EventKind::done(ActionKind::Park, freed_bytes, asked));
    Ok(parked.size_bytes)
}
