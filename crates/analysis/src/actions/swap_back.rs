//! `swap --back`: returns swapped memory to the GPU.

use rustc_hash::FxHashMap;
use vramscope_protocol::{
    action::StepKind,
    holder_id::HolderId,
    problem::{Problem, Result},
};

use super::{Definition, Offered, ProbeAction, Runs, Timing, swap::add_risk};
use crate::{
    heap::{Exposure, Roots},
    plans::{
        planner::Planner,
        swap::{Skipped, SwapRules},
    },
};

pub const DEFINITION: Definition = Definition {
    command: "swap --back",
    label: "Swap back",
    summary: "Return the swapped memory of the named holders or parts to the GPU",
    example: "4121 history",
    asks: true,
    takes_holders: true,
    needs_gpu: true,
    is_deleting: false,
    destroys: false,
    loss_notice: None,
    runs: Runs::InProbe(ProbeAction {
        timing: Timing::Standstill,
        always_collects: false,
        offered: Offered::ForEachHolder,
        concerned: |_, _| Roots::default(),
        plan,
        is_essential: |step, _| step.step == StepKind::SwapBack,
    }),
};

const NOT_SWAPPED: &str = "None of this memory is swapped.";
const NO_STORAGE: &str = "The memory's PyTorch storage was not found.";

/// With no names, it takes all that is swapped.
fn plan(planner: &mut Planner, named: &Roots) -> Result<()> {
    let (search, conditions) = (&planner.now.search, &planner.now.conditions);
    let rules = SwapRules::new(planner.now).map_err(|why| Problem::refused(format!("Nothing was moved. {why}")))?;
    let is_named = |one: &&_| planner.now.search.is_held_by(one, named) || !planner.now.has_names;
    let swapped = search.allocations.iter().filter(|one| one.swapped_bytes > 0).filter(is_named);
    let (mut addresses, mut skipped, mut restored_bytes, mut risky_bytes) = (Vec::new(), Skipped::default(), 0, 0);
    // A page returns whole, with whatever else is in it.
    let mut pages = FxHashMap::<u64, u64>::default();
    for allocation in swapped {
        let own_pages = conditions.swapped_in_place.get(&allocation.address);
        let keeps_address = own_pages.is_some();
        let obstacle = match keeps_address {
            _ if !allocation.has_storage => Some(NO_STORAGE.into()),
            true => None,
            false => rules.why_address_must_stay(allocation, planner.agreed.stale_pointers),
        };
        if let Some(why) = obstacle {
            skipped.add(why, allocation.swapped_bytes);
            continue;
        }
        addresses.push(allocation.address);
        pages.extend(own_pages.into_iter().flatten().copied());
        restored_bytes += if keeps_address { 0 } else { allocation.swapped_bytes };
        let is_risky = !keeps_address && allocation.exposure == Exposure::Native;
        risky_bytes += if is_risky { allocation.swapped_bytes } else { 0 };
    }
    // Nothing is to change if there is no room, so the cache is emptied only as part of the move.
    planner.plan.tasks.clear();
    add_risk(planner, risky_bytes);
    let staying = skipped.sentences();
    let why = addresses.is_empty().then(|| staying.clone().unwrap_or(NOT_SWAPPED.into()));
    let task = planner.add_unless(StepKind::SwapBack, Some(0), why);
    (task.step.note, task.addresses) = (staying, addresses);
    task.holders = vec![HolderId::Pointers];
    planner.plan.restored_bytes = Some(restored_bytes + pages.values().sum::<u64>());
    Ok(())
}
