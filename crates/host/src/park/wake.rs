//! `wake`. A restore that finds no room destroys the GPU state of a process with no probe, so all here is about being sure
//! of room.

use std::{
    fs::{self, File},
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::{Duration, Instant},
};

use vramscope_analysis::ledger::join_ledger;
use vramscope_gpu::{CheckpointState, Checkpointer, Sampler, open_checkpointer, open_sampler};
use vramscope_protocol::{
    MIB,
    action::{Action, ActionState, Asked, Trigger},
    action_kind::ActionKind,
    device::{Device, DeviceRef},
    event::EventKind,
    ledger::Ledger,
    problem::{Problem, Result},
    process::Parked,
    rescue::HoldReason,
    text::size,
};
use vramscope_system::{names::describe, park_note};

use super::notes;
use crate::target::Target;

/// Beyond the state itself. For a process that nearly fills its GPU, it is half of what that leaves.
pub const MARGIN: u64 = 512 * MIB;
/// Free memory is measured at both ends of this time, to see whether another process is taking it.
const STEADY: Duration = Duration::from_millis(400);
/// The same, where a CUDA call waits and the memory was not freed for another job.
const BRIEFLY_STEADY: Duration = Duration::from_millis(50);
/// Room that has just appeared may have been made for a job that is about to start. It must stay for this long. At the
/// rate at which free memory is shrinking, it must also last this long.
pub const SETTLING: Duration = Duration::from_secs(10);
/// How often a restore asks the probe whether it is being held.
const HELD_PERIOD: Duration = Duration::from_millis(500);
/// Longer than parking or waking the largest GPU takes.
const LOCK_TIMEOUT: Duration = Duration::from_secs(120);

fn lock(file: &File) -> Result<()> {
    let deadline = Instant::now() + LOCK_TIMEOUT;
    while file.try_lock().is_err() {
        if Instant::now() >= deadline {
            return Err(Problem::busy(
                "Another park or wake has not finished in two minutes. `lslocks` shows which process is running it.",
            ));
        }
        thread::sleep(Duration::from_millis(50));
    }
    Ok(())
}

/// A lock for all users of the host. It is on a directory that exists anyway, so that nobody can plant or remove it.
pub(super) fn lock_for_all(directory: &str) -> Result<File> {
    let file = File::open(directory).map_err(|error| Problem::refused(format!("Cannot open {directory}: {error}.")))?;
    lock(&file).map(|()| file)
}

/// What must be free on the device for a process that had this ledger there.
pub fn needed_bytes(ledger: &Ledger, device: &Device) -> u64 {
    let bytes = ledger.known_bytes();
    bytes + MARGIN.min(device.capacity().unwrap_or(0).saturating_sub(bytes) / 2)
}

/// Returns what is free beyond the need, on each device.
fn check_free_memory(nvml: &mut dyn Sampler, pid: u32, needs: &[Ledger]) -> Result<Vec<u64>> {
    nvml.read_memory();
    let mut spare = Vec::new();
    for need in needs {
        let missing = || Problem::refused(format!("PID {pid} was parked from {}, which is not here.", need.uuid));
        let card = nvml.cards().iter().find(|card| card.device.uuid == need.uuid).ok_or_else(missing)?;
        let (needed, free) = (needed_bytes(need, &card.device), card.device.free_bytes.unwrap_or(0));
        if free < needed {
            let mut users: Vec<_> = card
                .usage
                .iter()
                .filter_map(|(pid, bytes)| Some(((*bytes)?, vramscope_system::identify(*pid)?)))
                .collect();
            users.sort_unstable();
            let name = |(bytes, id): (u64, _)| {
                let process = describe(id);
                format!(" {} (PID {}, {}) has {}.", process.name, id.pid, process.user, size(bytes))
            };
            let who = users.into_iter().rev().take(3).map(name).collect::<String>();
            let index = card.device.device;
            let (needed, free) = (size(needed), size(free));
            let detail = format!("PID {pid} stays parked: it needs {needed} on GPU {index}, and {free} is free.{who}");
            return Err(Problem::no_room(detail));
        }
        spare.push(free - needed);
    }
    Ok(spare)
}

fn check_free_memory_lasts(nvml: &mut dyn Sampler, pid: u32, needs: &[Ledger], watch: Duration) -> Result<()> {
    let before = check_free_memory(nvml, pid, needs)?;
    thread::sleep(watch);
    let lasts =
        |(before, now): (u64, u64)| before.saturating_sub(now) as f64 * SETTLING.div_duration_f64(watch) <= now as f64;
    if !before.into_iter().zip(check_free_memory(nvml, pid, needs)?).all(lasts) {
        let detail = format!("PID {pid} stays parked: another process is taking the free memory on its GPU.");
        return Err(Problem::no_room(detail));
    }
    Ok(())
}

/// A probe may hold the restore for hours, and no other wake must wait for that. So `alone` is given up then.
fn restore(target: &Target, driver: &dyn Checkpointer, alone: File) -> Result<()> {
    let (_running, ended) = mpsc::channel::<()>();
    let target = target.clone();
    thread::spawn(move || {
        let reason = || Some(target.status().ok()?.rescue.held?.reason);
        while ended.recv_timeout(HELD_PERIOD) == Err(RecvTimeoutError::Timeout) && reason() != Some(HoldReason::Restore)
        {
        }
        drop(alone);
    });
    driver.restore()
}

/// With its note lost, the state is at most the process's host RAM, on any GPU that `device` does not rule out.
fn at_most(target: &Target, device: Option<&DeviceRef>) -> Vec<Ledger> {
    let swapped = procfs::process::Process::new(target.process.pid as i32).and_then(|process| process.status());
    let bytes = swapped.map_or(u64::MAX / 2, |status| 1024 * (status.vmrss.unwrap_or(0) + status.vmswap.unwrap_or(0)));
    let chosen = target.devices.iter().filter(|one| device.is_none_or(|device| device.names(one.device, &one.uuid)));
    chosen.map(|one| join_ledger(one.device, &one.uuid, Some(bytes), None)).collect()
}

/// With nobody who `asked`, it is a dry run. Otherwise it starts CUDA in this process.
pub fn wake(target: &Target, device: Option<&DeviceRef>, asked: Option<Asked>) -> Result<Action> {
    target.check_permission()?;
    let (id, (owner, paths)) = (target.process.id, notes(target)?);
    let mut nvml = open_sampler().map_err(Problem::refused)?;
    let file = park_note::open_existing(&paths[0], owner, asked.is_some());
    file.iter().filter(|_| asked.is_some()).try_for_each(lock)?;
    let parked = file.as_ref().map(park_note::read).unwrap_or_default();
    let (mut needs, size_bytes) = (parked.memory.clone(), parked.size_bytes);
    let loss =
        |why: &str| Problem::refused(format!("{why} The GPU state of PID {} is lost. Restart the process.", id.pid));
    if parked.is_lost {
        return Err(loss("An earlier wake failed."));
    }
    let mut report = Action {
        process: id,
        action: ActionKind::Wake,
        state: ActionState::Done,
        dry_run: asked.is_none(),
        predicted_bytes: Some(0),
        restored_bytes: Some(size_bytes).filter(|bytes| *bytes > 0),
        ..Action::default()
    };
    if asked.is_none() {
        nvml.read_memory();
        // One that NVML lists was cut off before it left the GPU.
        let is_off_gpu = nvml.usage_of(id.pid).next().is_none();
        return if is_off_gpu { check_free_memory(&mut *nvml, id.pid, &needs).map(|_| report) } else { Ok(report) };
    }
    if needs.is_empty() {
        needs = at_most(target, device);
    }
    let driver = open_checkpointer(id.pid)?;
    let alone = lock_for_all("/tmp")?;
    let never = |_| Problem::refused(format!("PID {} is not parked: the driver does not know the process.", id.pid));
    let state = if file.is_some() { driver.state()? } else { driver.state().map_err(never)? };
    let lost = |why: &str| {
        // Its kernel then lets cells run, so that what is on the host can be saved.
        if let Some(file) = &file {
            let _ = park_note::rewrite(file, &Parked { is_lost: true, ..parked.clone() });
        }
        loss(why)
    };
    match state {
        CheckpointState::Checkpointed => {
            let is_urgent = asked.as_ref().is_some_and(|asked| asked.trigger == Some(Trigger::CudaCall))
                && !matches!(parked.asked.trigger, Some(Trigger::Cleanup | Trigger::Rescue));
            check_free_memory_lasts(&mut *nvml, id.pid, &needs, if is_urgent { BRIEFLY_STEADY } else { STEADY })?;
            restore(target, &*driver, alone).map_err(|problem| lost(&problem.detail)).and_then(|()| driver.unlock())?;
        }
        CheckpointState::Locked => driver.unlock()?,
        CheckpointState::Running => report.restored_bytes = None,
        CheckpointState::Failed => return Err(lost("The driver says that a checkpoint has failed.")),
    }
    for path in &paths {
        let _ = fs::remove_file(path);
    }
    if state != CheckpointState::Running {
        target.announce(EventKind::done(ActionKind::Wake, None, asked));
    }
    Ok(Action { freed_bytes: Some(0), ..report })
}
