//! What a probe of another version can be asked.

use vramscope_protocol::{
    action::ActionRequest,
    action_kind::ActionKind,
    holder::Holders,
    problem::{Problem, Result},
    wire::{PROTOCOL, Status},
};

/// The versions that brought each of these.
pub const PARTS: u32 = 2;
pub const OWNERS_AND_PEAKS: u32 = 3;

/// A newer probe answers in this version if it can. One that answers in its own may be misread.
pub fn mismatch(status: &Status) -> Option<String> {
    (status.protocol > PROTOCOL).then(|| {
        format!(
            "Its probe, version {}, speaks protocol {}, and this vramscope speaks {PROTOCOL}. Upgrade vramscope.",
            status.version, status.protocol
        )
    })
}

/// A job may run for weeks with the probe that it started with.
pub fn without_unsafe_advice(mut found: Holders) -> Holders {
    for holder in found.holders.iter_mut().filter(|_| !found.has_safe_advice) {
        (holder.best_remedy, holder.prevention) = (None, None);
    }
    found
}

/// Refuses what the probe would misunderstand. `search` is called only if a name may be that of a part.
pub fn check(request: &ActionRequest, status: &Status, search: impl FnOnce() -> Result<Holders>) -> Result<()> {
    if let Some(why) = mismatch(status) {
        return Err(Problem::refused(why));
    } else if status.protocol >= PARTS {
        return Ok(());
    }
    let too_old = |what: String| {
        Problem::refused(format!(
            "{what} needs a newer probe than this process has. Restart it, or name a whole holder to `drop`."
        ))
    };
    if request.action == ActionKind::Clear {
        return Err(too_old("`clear`".into()));
    } else if request.plan.is_some() || !request.holders.iter().any(|typed| typed.contains(['.', '['])) {
        return Ok(());
    }
    // The first probes take the path of a part for the whole of its holder.
    let found = search()?.holders;
    let is_part = |typed: &&str| {
        let is_inside = |name: &str| typed.strip_prefix(name).is_some_and(|rest| rest.starts_with(['.', '[']));
        found.iter().all(|holder| holder.id.to_string() != *typed && holder.name != *typed)
            && found.iter().any(|holder| is_inside(&holder.name))
    };
    let part = request.holders.iter().map(|typed| typed.trim()).find(is_part);
    part.map_or(Ok(()), |typed| Err(too_old(format!("Naming a part, as `{typed}` does,"))))
}
