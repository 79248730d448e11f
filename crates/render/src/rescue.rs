//! Rescues, held calls and the settings, in words.

use std::collections::BTreeSet;

use vramscope_analysis::actions::ActionInfo;
use vramscope_protocol::{
    Time,
    process::Process,
    rescue::{HeldCall, HoldReason, Rescue, RescueLevel, RescueSettings, RescueStatus},
    text::{clip, count, duration, size},
};

use crate::columns;

const MAX_NAMED: usize = 3;

/// One sentence on one rescue, or on several together.
pub fn summary(rescues: &[Rescue]) -> String {
    let sum = |figure: fn(&Rescue) -> u64| rescues.iter().map(figure).sum::<u64>();
    let steps = || rescues.iter().flat_map(|rescue| &rescue.steps);
    let targets: BTreeSet<_> = steps().map(|step| (step.action.command(), clip(&step.name, 40), step.pid)).collect();
    let mut named: Vec<_> =
        targets.iter().take(MAX_NAMED).map(|(action, name, pid)| format!("`{action}` on {name} (PID {pid})")).collect();
    named.extend((targets.len() > MAX_NAMED).then(|| format!("{} more", targets.len() - MAX_NAMED)));
    let (own, spilled) = (sum(|it| it.own_bytes), rescues.iter().map(|it| it.spilled_bytes).max().unwrap_or(0));
    let means = [
        (!named.is_empty()).then(|| format!("{} freed {}", named.join(" and "), size(sum(Rescue::freed_bytes) - own))),
        (own > 0).then(|| format!("this process's other libraries gave back {} of cache", size(own))),
        (spilled > 0).then(|| format!("up to {} was spilled to host RAM, which is slower", size(spilled))),
    ];
    let means: Vec<_> = means.into_iter().flatten().collect();
    let how = if means.is_empty() { "another process freed memory".into() } else { means.join(", and ") };
    let what = match rescues {
        [one] if one.spilled_bytes == 0 => format!("a refused request for {}", size(one.requested_bytes)),
        [_] => "running out of GPU memory".into(),
        _ => count(rescues.len(), "refused request"),
    };
    let seconds: f64 = rescues.iter().map(|it| it.seconds).sum();
    let time = if seconds < 10.0 { format!("{seconds:.2} s") } else { duration(seconds) };
    format!("Rescued from {what}: {how}. The program was held for {time}.")
}

/// For a mark on the timeline.
pub fn label(rescue: &Rescue) -> String {
    match (rescue.spilled_bytes, rescue.freed_bytes()) {
        (0, 0) => format!("Rescued by waiting {}", duration(rescue.seconds)),
        (0, freed) => format!("Rescued: {} was freed", size(freed)),
        (spilled, _) => format!("Rescued: {} was spilled", size(spilled)),
    }
}

/// A few words, for a table's cell.
pub fn held_briefly(held: &HeldCall) -> String {
    match held.reason {
        HoldReason::Allocation => format!("Waiting for {}", size(held.size_bytes)),
        HoldReason::Wake | HoldReason::Restore => "Waiting to wake".into(),
    }
}

fn held_sentence(held: &HeldCall, now: Time) -> String {
    let (bytes, time) = (size(held.size_bytes), duration((now - held.since).max(0.0)));
    match held.reason {
        HoldReason::Allocation => format!("A request for {bytes} has been waiting for free memory for {time}."),
        HoldReason::Wake => format!("The process has been waiting for {time} for room to wake with its {bytes}."),
        HoldReason::Restore => {
            format!("The wake ran out of memory, and has been waiting for {bytes} for {time}. Nothing is lost.")
        }
    }
}

/// What is going on now: the held call and the spilled memory.
fn present(status: &RescueStatus, now: Time) -> Vec<String> {
    let spilled = (status.spilled_bytes > 0)
        .then(|| format!("{} is spilled to host RAM until the GPU has room.", size(status.spilled_bytes)));
    status.held.iter().map(|held| held_sentence(held, now)).chain(spilled).collect()
}

/// The same in one text, if there is anything to say.
pub fn present_in(process: &Process, now: Time) -> Option<String> {
    process.rescue.iter().flat_map(|status| present(status, now)).reduce(|first, second| format!("{first} {second}"))
}

/// A setting's time in the largest unit that needs no rounding.
fn exact_time(seconds: f64) -> String {
    let units = [(86_400.0, "d"), (3600.0, "h"), (60.0, "min")];
    let (length, unit) =
        units.into_iter().find(|(length, _)| seconds > 0.0 && seconds % length == 0.0).unwrap_or((1.0, "s"));
    format!("{} {unit}", seconds / length)
}

/// Each setting's flag, value and meaning, in the order of `typed::RESCUE_FLAGS`.
pub fn setting_rows(settings: &RescueSettings) -> [[String; 3]; 5] {
    let caches = format!("Empty the caches of processes idle for {}", exact_time(settings.cache_idle_seconds()));
    let idle = exact_time(settings.idle_seconds);
    let level = match settings.rescue {
        RescueLevel::Off => "Touch no other process".into(),
        RescueLevel::EmptyCache => caches,
        RescueLevel::Reclaim => format!("{caches}, then reclaim those idle for {idle}"),
        RescueLevel::Park => format!("{caches}, then reclaim and park those idle for {idle}"),
    };
    let time = |seconds: f64| if seconds > 0.0 { exact_time(seconds) } else { "off".into() };
    let spill = if settings.spill_bytes > 0 { size(settings.spill_bytes) } else { "off".into() };
    let rows = [
        ("--rescue", settings.rescue.word().into(), level.as_str()),
        ("--idle", idle, "How long a process must be idle for reclaim and park"),
        ("--wait", time(settings.wait_seconds), "How long to wait for another job to free memory"),
        ("--spill", spill, "The most host RAM for PyTorch tensors that do not fit"),
        ("--park-after", time(settings.park_after_seconds), "Park this process once it has been idle this long"),
    ];
    rows.map(|(flag, value, meaning)| [flag.into(), value, meaning.into()])
}

pub fn settings_table(settings: &RescueSettings) -> Vec<String> {
    columns(setting_rows(settings).map(Vec::from), &[])
}

/// What `vramscope rescue` prints.
pub fn lines(status: &RescueStatus, now: Time) -> Vec<String> {
    let table = settings_table(&status.settings);
    let rescued =
        (status.count > 0).then(|| format!("The process has had {}.", count(status.count as usize, "rescue")));
    table.into_iter().chain(rescued).chain(present(status, now)).chain(status.limitation.clone()).collect()
}

#[cfg(test)]
mod tests {
    use vramscope_protocol::{MIB, cleanup::CleanupStep};

    use super::*;

    #[test]
    fn a_settings_time_is_shown_so_that_it_can_be_typed_again() {
        for (seconds, text) in [(0.5, "0.5 s"), (90.0, "90 s"), (5400.0, "90 min"), (3600.0, "1 h"), (86_400.0, "1 d")]
        {
            let shown = &setting_rows(&RescueSettings { wait_seconds: seconds, ..RescueSettings::default() })[2][1];
            assert_eq!((&**shown, crate::typed::seconds(shown)), (text, Ok(seconds)));
        }
    }

    #[test]
    fn repeats_are_summed_and_name_each_neighbour_once() {
        let step = CleanupStep { pid: 7, name: "a.ipynb".into(), freed_bytes: Some(300 * MIB), ..Default::default() };
        let one = Rescue { requested_bytes: 20 * MIB, seconds: 0.25, steps: vec![step], ..Rescue::default() };
        assert_eq!(
            summary(&[one.clone(), one]),
            "Rescued from 2 refused requests: `empty-cache` on a.ipynb (PID 7) freed 600 MiB. The program was held for \
             0.50 s."
        );
    }
}
