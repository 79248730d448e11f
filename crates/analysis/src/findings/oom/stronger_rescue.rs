//! Names the rescue setting that would have kept the program alive.

use vramscope_protocol::{
    Time,
    advice::Tip,
    finding::{Cause, Finding},
    process::Process,
    rescue::{RescueLevel, RescueSettings},
    text::{duration, size},
};

use super::{CONTEXT_ALLOWANCE, Figures, ROUNDING};

/// A spike often needs several times the request that happened to fail.
const SPILL_PER_REQUEST: u64 = 4;
const LEAST_SPILL_GIB: u64 = 8;
/// A process that has been idle for less may only be between two pieces of work, so parking it is not advised.
const LEAST_IDLE_SECONDS: f64 = 60.0;
const GIB: u64 = 1 << 30;

/// The shortest round time for `--idle` that a process idle for so long would have met.
fn idle_flag(settings: &RescueSettings, idle_seconds: f64) -> String {
    let time = duration(idle_seconds).replace(' ', "");
    if idle_seconds >= settings.idle_seconds { String::new() } else { format!(" --idle {time}") }
}

/// `others` are the other processes, and `host_bytes` is the host's available RAM.
pub fn tip(
    finding: &Finding,
    figures: &Figures,
    settings: &RescueSettings,
    others: &[&Process],
    (now, host_bytes): (Time, u64),
) -> Option<Tip> {
    // At its own limit, a library does not ask the driver, so there is no call to hold.
    if !figures.can_be_held || figures.binding_limit().is_some() {
        return None;
    }
    let spill = || by_spilling(figures, settings, host_bytes);
    match finding.cause? {
        Cause::Neighbour => from_neighbours(finding, figures, settings, others, now).or_else(spill),
        Cause::LiveData | Cause::Fragmentation => spill(),
        _ => None,
    }
}

fn from_neighbours(
    finding: &Finding,
    figures: &Figures,
    settings: &RescueSettings,
    others: &[&Process],
    now: Time,
) -> Option<Tip> {
    let needed = figures.requested.or(figures.refused.as_ref().map(|part| part.size_bytes.max(CONTEXT_ALLOWANCE)))?;
    let missing = needed.saturating_sub(figures.free.unwrap_or(0)).saturating_add(ROUNDING).min(needed);
    let uuid = finding.uuid.as_ref()?;
    let ledger = |process: &&Process| process.memory.iter().find(|ledger| ledger.uuid == *uuid).cloned();
    let usable = others.iter().filter(|it| it.attached && it.permitted && !it.has_other_ranks());
    let mut idle: Vec<_> = usable.filter_map(|it| Some((now - it.idle_since?, ledger(it)?))).collect();
    idle.sort_by(|a, b| b.0.total_cmp(&a.0));
    // How long the last process that is needed has been idle.
    let enough = |is_cache: bool| {
        let mut sum = 0;
        let found = idle.iter().find(|(_, ledger)| {
            sum += if is_cache { ledger.cached_bytes.unwrap_or(0) } else { ledger.known_bytes() };
            sum >= missing
        });
        found.map(|(seconds, _)| *seconds)
    };
    let flags = match (enough(true), enough(false).filter(|it| *it >= settings.idle_seconds.min(LEAST_IDLE_SECONDS))) {
        (Some(seconds), _) if seconds < settings.cache_idle_seconds() || settings.rescue == RescueLevel::Off => {
            let level = if settings.rescue == RescueLevel::Off { "--rescue empty-cache" } else { "" };
            let idle =
                if seconds < settings.cache_idle_seconds() { idle_flag(settings, seconds) } else { String::new() };
            format!("{level}{idle}")
        }
        (None, Some(seconds)) if settings.rescue < RescueLevel::Park || seconds < settings.idle_seconds => {
            format!("--rescue park{}", idle_flag(settings, seconds))
        }
        (None, None) if settings.wait_seconds == 0.0 => {
            return Some(Tip::say(
                "With the rescue setting `--wait 1h`, the request would have waited for free memory.",
            ));
        }
        _ => return None,
    };
    Some(Tip::say(format!(
        "With the rescue setting `{}`, idle processes would have made room for this request.",
        flags.trim()
    )))
}

fn by_spilling(figures: &Figures, settings: &RescueSettings, host_bytes: u64) -> Option<Tip> {
    let requested = figures.requested.filter(|_| figures.can_spill)?;
    let wanted = (SPILL_PER_REQUEST * requested).max(LEAST_SPILL_GIB * GIB).max(2 * settings.spill_bytes);
    let gib = wanted.div_ceil(GIB).min(host_bytes / 2 / GIB);
    (gib * GIB >= settings.spill_bytes + requested).then(|| {
        Tip::say(format!(
            "If only a few steps need this much, the rescue setting `--spill {gib}GiB` lets them use up to {} of host RAM.",
            size(gib * GIB)
        ))
    })
}
