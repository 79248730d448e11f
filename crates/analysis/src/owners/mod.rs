//! Owners: from the calls that took memory to names that a user knows, each with its reason and its cure.

pub mod check;
mod libraries;
pub mod origin;
mod words;

use std::{cmp::Reverse, collections::BTreeMap};

pub use libraries::{identify, is_known_library};
use vramscope_protocol::{
    advice::{Tip, View},
    device::DeviceRef,
    ledger::{Reading, Row, Share},
    owner::{Origin, Owner, Owners, Purpose},
    problem::{Problem, Result},
};
pub use words::{Abilities, DRIVER};

use crate::{advice::advice_of, ledger::POOL_LIBRARY};

/// An allocator is filled from many lines. The largest few tell enough.
const MAX_ORIGINS: usize = 3;

pub fn check_device(device: Option<&DeviceRef>) -> Result<()> {
    if device == Some(&DeviceRef::Cpu) {
        let instead = Tip::show(View::Holders, "shows what holds the arrays on the CPU.");
        return Err(Problem::invalid("Only GPU memory has owners.").with_tip(instead));
    }
    Ok(())
}

/// Leaves out the other GPUs, if one is chosen.
pub fn on_device(mut found: Owners, device: Option<&DeviceRef>) -> Result<Owners> {
    check_device(device)?;
    found.devices.retain(|part| device.is_none_or(|device| device.names(part.device, &part.uuid)));
    Ok(found)
}

/// One allocation, once its call is understood.
pub struct Claim<'a> {
    pub library: &'a str,
    pub purpose: Purpose,
    pub size_bytes: u64,
    /// Its own size is ignored.
    pub origin: Option<&'a Origin>,
}

/// Adds claims up into owners, largest first. `shares` are the libraries that the ledger counts.
pub fn tally<'a>(claims: impl Iterator<Item = Claim<'a>>, shares: &[Share], can: Abilities) -> Vec<Owner> {
    let mut sums: BTreeMap<_, (u64, BTreeMap<_, u64>)> = BTreeMap::new();
    for Claim { library, purpose, size_bytes, origin } in claims {
        let sum = sums.entry((words::name(library, purpose), purpose)).or_default();
        sum.0 = sum.0.saturating_add(size_bytes);
        if let Some(Origin { line, import, .. }) = origin {
            let by_line = sum.1.entry((line, import)).or_default();
            *by_line = by_line.saturating_add(size_bytes);
        }
    }
    let mut owners = Vec::new();
    for ((name, purpose), (size_bytes, by_line)) in sums {
        let origin = |((line, import), size_bytes): ((&String, &Option<String>), _)| Origin {
            line: line.clone(),
            import: import.clone(),
            size_bytes,
        };
        let mut origins: Vec<_> = by_line.into_iter().map(origin).collect();
        origins.sort_by_key(|origin| Reverse(origin.size_bytes));
        origins.truncate(MAX_ORIGINS);
        let share = shares.iter().find(|share| share.library.eq_ignore_ascii_case(name));
        let has_no_arena = share.is_some_and(|share| share.note.is_none());
        let (why, advice) = words::explain(name, purpose, has_no_arena);
        let has_cache = match purpose {
            Purpose::Pool => shares.iter().any(|share| share.library == POOL_LIBRARY && share.cached_bytes > 0),
            _ => share.is_some_and(|share| share.cached_bytes > 0),
        };
        let advice = advice_of(words::action(name, purpose, can, has_cache).into_iter().chain([Tip::say(advice)]));
        let (label, row) = (words::label(name, purpose, has_no_arena), row(name, purpose, share.is_some()));
        owners.push(Owner { name: name.into(), purpose, label, size_bytes, row, why, advice, origins });
    }
    owners.sort_by_key(|owner| Reverse(owner.size_bytes));
    owners
}

/// Gives each allocator what it reports itself, where its calls came before the probe and so were not seen.
pub fn add_unseen_shares(owners: &mut Vec<Owner>, reading: &Reading, total_bytes: u64, can: Abilities) {
    // Managed memory is in a library's count and not in NVML's.
    for share in reading.shares.iter().filter(|_| reading.excess.is_none()) {
        let (library, purpose) = match libraries::named(&share.library) {
            POOL_LIBRARY => (DRIVER, Purpose::Pool),
            libraries::NCCL => (libraries::NCCL, Purpose::Buffers),
            library => (library, Purpose::Allocator),
        };
        let claim = Claim { library, purpose, size_bytes: 0, origin: None };
        let Some(blank) = tally([claim].into_iter(), &reading.shares, can).pop() else { continue };
        // A library may have its memory from a pool, or through another library's calls.
        let is_counted = |owner: &&Owner| owner.row.is_none() || owner.row == Some(Row::InUse);
        let counted: u64 = owners.iter().filter(is_counted).map(|owner| owner.size_bytes).sum();
        let unnamed = total_bytes.saturating_sub(owners.iter().map(|owner| owner.size_bytes).sum());
        let at = owners.iter().position(|owner| owner.name == blank.name && owner.purpose == purpose);
        let missing = share.reserved_bytes().saturating_sub(at.map_or(0, |at| owners[at].size_bytes));
        let missing = missing.min(unnamed).min(reading.reserved_bytes().saturating_sub(counted));
        match at {
            Some(at) => owners[at].size_bytes += missing,
            None if missing > 0 => owners.push(Owner { size_bytes: missing, ..blank }),
            None => {}
        }
    }
    owners.sort_by_key(|owner| Reverse(owner.size_bytes));
}

/// The line whose memory in that row has grown most between two readings, if it made up over half of the growth.
pub fn growing_line(before: &[Owner], after: &[Owner], row: Row) -> Option<String> {
    let (mut by_line, mut whole) = (BTreeMap::<_, i64>::new(), 0);
    for (sign, owner) in
        before.iter().map(|it| (-1, it)).chain(after.iter().map(|it| (1, it))).filter(|it| it.1.row == Some(row))
    {
        whole += sign * owner.size_bytes as i64;
        for origin in &owner.origins {
            *by_line.entry(&origin.line).or_default() += sign * origin.size_bytes as i64;
        }
    }
    let (line, grown) = by_line.into_iter().max_by_key(|(_, grown)| *grown)?;
    (whole > 0 && 2 * grown > whole).then(|| line.clone())
}

fn row(name: &str, purpose: Purpose, is_counted: bool) -> Option<Row> {
    match purpose {
        Purpose::Pool | Purpose::Pinned => None,
        Purpose::Allocator if is_counted => None,
        Purpose::Buffers if is_counted && name == libraries::NCCL => Some(Row::InUse),
        Purpose::Allocator | Purpose::Buffers => Some(Row::Unclaimed),
        _ => Some(Row::Context),
    }
}
