//! `vramscope ps`.

use std::time::Duration;

use anyhow::Result;
use vramscope_analysis::advice::FrontEnd;
use vramscope_analysis::{
    actions::ActionInfo,
    families::{Listed, grouped},
};
use vramscope_host::{monitor::Monitor, target::resolve};
use vramscope_protocol::{
    Time,
    device::DeviceRef,
    ledger::{Ledger, Row},
    process::{Parked, Process, Processes},
    text::{clip, duration, maybe_size, size},
};
use vramscope_render::ledger::swapped_sentence;
use vramscope_render::{columns, device::DeviceText, ledger::RowStyle, process::ProcessText};

use crate::output::{self, remark, say};

/// How long to wait for a probe whose program holds the GIL.
pub const PROBE_TIMEOUT: Duration = Duration::from_secs(2);

pub fn ps(device: Option<DeviceRef>, json: bool) -> Result<()> {
    let mut monitor = Monitor::default();
    let mut state = monitor.sample(PROBE_TIMEOUT).state;
    if let Some(notice) = monitor.hello().notice {
        remark(notice);
    }
    if let Some(chosen) = resolve(device, &state.devices)? {
        state.devices.retain(|device| chosen.names(device.device, &device.uuid));
        for process in &mut state.processes {
            process.memory.retain(|l| chosen.names(l.device, &l.uuid));
        }
        state
            .processes
            .retain(|process| !process.memory.is_empty() || (!process.lacks_probe() && chosen == DeviceRef::Cpu));
    }
    if json {
        output::json(&Processes { processes: state.processes });
        return Ok(());
    }
    for device in &state.devices {
        let [used, total, rest] = [device.used_bytes, device.total_bytes, device.unattributed_bytes].map(maybe_size);
        let figures = match (device.is_split, device.shares_host_ram) {
            (true, _) => String::new(),
            (_, true) => format!("  {used} of {total} used"),
            _ => format!("  {used} of {total} used, {rest} with no visible process"),
        };
        say(format!("GPU {}  {}{figures}", device.device, device.title()));
    }
    if state.processes.is_empty() {
        say("No process holds GPU memory or has a probe.");
        return Ok(());
    }
    state.processes.sort_by_key(|process| std::cmp::Reverse(process.known_bytes()));
    let heads = ["PID", "Name", "User", "GPU", "Total"].into_iter().chain(Row::ALL.map(Row::label)).chain(["Idle"]);
    let (mut table, mut headings) = (vec![heads.map(str::to_uppercase).collect()], Vec::new());
    for listed in grouped(&state.processes.iter().collect::<Vec<_>>()) {
        match listed {
            Listed::Heading(name, about) => headings.push((table.len(), format!("{name} ({about}):"))),
            Listed::Process(process, is_under) => table.extend(rows(process, is_under, state.time)),
        }
    }
    let mut lines = columns(table, &[0, 3, 4, 5, 6, 7, 8, 9, 10]);
    headings.into_iter().rev().for_each(|(at, heading)| lines.insert(at, heading));
    state.devices.first().map(|_| String::new()).into_iter().chain(lines).for_each(say);
    for process in &state.processes {
        let pid = process.pid;
        if let Some(trouble) = process.limitation() {
            say(format!("PID {pid}: {trouble}"));
        }
        for sentence in process.memory.iter().filter_map(swapped_sentence) {
            say(format!("PID {pid}: {sentence}"));
        }
        if let Some(Parked { size_bytes, since, asked, .. }) = &process.parked {
            let (bytes, age) = (size(*size_bytes), duration(state.time - since));
            say(format!(
                "PID {pid}: Parked with {bytes}, {age} ago, by {}. `vramscope wake {pid}` wakes the process.",
                asked.by
            ));
        }
        if let Some(sentence) = vramscope_render::rescue::present_in(process, state.time) {
            say(format!("PID {pid}: {sentence}"));
        }
        for finding in &process.findings {
            let lines = vramscope_render::finding::lines(finding, &[], &FrontEnd::Shell(Some(pid), None));
            say(format!("PID {pid}: {}", lines.join(" ")));
        }
        for w in &process.waiting {
            say(format!("PID {pid}: {} waits for {}.", w.action.command(), w.waiting_for));
        }
    }
    if let Some(bare) =
        state.processes.iter().find(|process| process.lacks_probe() && process.permitted && process.known_bytes() > 0)
    {
        say("");
        say(format!("PID {} has no probe, so only its total is known. {}", bare.pid, bare.how_to_attach()));
    }
    Ok(())
}

fn rows(process: &Process, is_under: bool, now: Time) -> Vec<Vec<String>> {
    let rank = process.rank.map_or(String::new(), |rank| format!(" (rank {rank})"));
    let place = process.container.as_ref().map_or(String::new(), |container| format!(" in {}", clip(container, 32)));
    let who = [
        process.pid.to_string(),
        format!("{}{}", if is_under { "  " } else { "" }, clip(&process.name, 32)) + &rank + &place,
        process.user.clone(),
    ];
    let idle = process.idle_since.map(|since| duration(now - since));
    let row = |ledger: &Ledger| {
        let figures = [ledger.total_bytes].into_iter().chain(Row::ALL.map(|row| ledger.row(row))).map(maybe_size);
        who.iter().cloned().chain([ledger.device.to_string()]).chain(figures).chain(idle.clone()).collect()
    };
    let bare = process.memory.is_empty().then(|| who.iter().cloned().chain(["none".into()]).collect());
    process.memory.iter().map(row).chain(bare).collect()
}
