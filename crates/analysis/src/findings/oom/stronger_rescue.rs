//! Names the rescue setting that would have kept the program alive.

use vramscope_protocol::{
    Time,
    advice::Tip,
    finding::{Cause, Finding},
    process::Process,
    rescue::{RescueLevel, RescueSettings},
    text::{duration, size},
};

use super::{CONTEXT_ALLOWANCE, Figures};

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

/// `others` are the other processes on that GPU.
pub fn for_neighbours(
    finding: &Finding,
    figures: &Figures,
    settings: &RescueSettings,
    others: &[&Process],
    now: Time,
) -> Option<Tip> {
    let requested = finding.requested_bytes.or(figures.refused.map(|part| part.max(CONTEXT_ALLOWANCE)))?;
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
            sum >= requested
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
    Some(Tip::say(format!("With the rescue setting `{}`, idle processes would have made room for it.", flags.trim())))
}

/// `host_bytes` is the host's available RAM.
pub fn for_own_data(finding: &Finding, figures: &Figures, settings: &RescueSettings, host_bytes: u64) -> Option<Tip> {
    let is_spike = matches!(finding.cause, Some(Cause::LiveData | Cause::Fragmentation));
    // At its own limit, PyTorch does not ask the driver, so there is no call to hold.
    let can_spill = figures.is("pytorch") && !figures.is_async && figures.binding_limit().is_none();
    let requested = finding.requested_bytes.filter(|_| is_spike && can_spill)?;
    let wanted = (SPILL_PER_REQUEST * requested).max(LEAST_SPILL_GIB * GIB).max(2 * settings.spill_bytes);
    let gib = wanted.div_ceil(GIB).min(host_bytes / 2 / GIB);
    (gib * GIB >= settings.spill_bytes + requested).then(|| {
        Tip::say(format!(
            "If only a few steps need this much, the rescue setting `--spill {gib}GiB` lets them use up to {} of host RAM.",
            size(gib * GIB)
        ))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::findings::oom::message;

    #[test]
    fn spilling_is_not_advised_for_the_asynchronous_back_end() {
        let text = "Allocation on device 0 would exceed allowed memory. (out of memory)\nCurrently allocated: 7.20 GiB\n\
                    Requested: 640.00 MiB\nDevice limit: 8.00 GiB\nFree (according to CUDA): 0 bytes";
        let figures = message::figures(text).unwrap();
        let is_advised = |it: &Figures| for_own_data(&it.judge(), it, &RescueSettings::default(), 64 * GIB).is_some();
        assert!(!is_advised(&figures));
        assert!(is_advised(&Figures { is_async: false, ..figures }));
    }
}
