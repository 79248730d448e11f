//! What the other processes on a full GPU could give back. Only their own probes know that.

use vramscope_protocol::{
    MIB, Time,
    advice::{Advice, Tip},
    ledger::Ledger,
    process::{Process, ProcessKind},
    text::{duration, size},
};

use crate::advice::advice_of;

const MAX_NAMED: usize = 3;

pub(super) fn cleanup_tip() -> Tip {
    Tip::code("vramscope cleanup", "empties the caches of those that have a probe.")
}

/// The advice without `cleanup`, if that would free nothing. `cleanup` can attach to a kernel and then empty its cache.
pub fn workable_advice(advice: &Advice, others: &[&Process], uuid: &str) -> Advice {
    let may_have_cache = |process: &&Process| {
        let ledger = process.memory.iter().find(|ledger| ledger.uuid == uuid);
        let may_attach = process.lacks_probe() && process.kind == ProcessKind::Notebook;
        ledger.is_some_and(|ledger| ledger.cached_bytes.map_or(process.attached || may_attach, |bytes| bytes >= MIB))
    };
    let can_help = others.iter().any(may_have_cache);
    advice_of(advice.to_tips().into_iter().filter(|tip| can_help || *tip != cleanup_tip()))
}

fn account(process: &Process, ledger: &Ledger, now: Time) -> String {
    let cache = match ledger.cached_bytes {
        Some(bytes) if bytes >= MIB => format!(", of which {} is cache", size(bytes)),
        Some(_) => ", and has no cache".into(),
        None => String::new(),
    };
    let activity = match process.idle_since {
        _ if !process.attached => "It has no probe, so its cache and its idleness are not known.".into(),
        Some(since) => format!("It has been idle for {}.", duration(now - since)),
        None => "It may be working.".into(),
    };
    format!("{} (PID {}) holds {}{cache}. {activity}", process.name, process.pid, size(ledger.known_bytes()))
}

/// One for each of the largest processes on that GPU, other than `own`.
pub fn neighbour_tips(processes: &[Process], own: u32, uuid: &str, now: Time) -> Vec<Tip> {
    let others = processes.iter().filter(|process| process.pid != own);
    let mut others: Vec<_> = others.filter_map(|it| Some((it, it.memory.iter().find(|on| on.uuid == uuid)?))).collect();
    others.sort_by_key(|(_, ledger)| std::cmp::Reverse(ledger.known_bytes()));
    others.into_iter().take(MAX_NAMED).map(|(process, ledger)| Tip::say(account(process, ledger, now))).collect()
}
