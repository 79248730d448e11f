//! `swap`: moves the memory of the named holders to host RAM that the GPU can address.

use rustc_hash::{FxHashMap, FxHashSet};
use vramscope_protocol::{
    action::StepKind,
    advice::Tip,
    holder::Loss,
    holder_id::HolderId,
    map::Block,
    problem::{Problem, Result},
    pytorch::DEFAULT_LARGE_SEGMENT,
};

use super::{Definition, Offered, ProbeAction, Runs, Timing};
use crate::{
    heap::Roots,
    plans::{
        MemoryState,
        planner::Planner,
        repack::repack,
        swap::{Move, SwapRules},
        why_missing,
    },
};

pub const DEFINITION: Definition = Definition {
    command: "swap",
    label: "Swap",
    summary: "Move the memory of the named holders or parts to host RAM. Their tensors stay CUDA tensors",
    example: "4121 history",
    asks: true,
    takes_holders: true,
    needs_gpu: true,
    is_deleting: false,
    destroys: false,
    loss_notice: Some("Your variables are kept, and some tensors are slower to read."),
    runs: Runs::InProbe(ProbeAction {
        timing: Timing::Standstill,
        always_collects: false,
        offered: Offered::ForEachHolder,
        concerned: |_, _| Roots::default(),
        plan,
        is_essential: |step, _| step.step == StepKind::Swap,
    }),
};

/// Neighbours are moved only if that frees at least one byte for so many that are copied.
const MAX_COPIED_PER_FREED: u64 = 8;

const SLOWER: &str = "The tensors keep their device and values. Reading them is slower until they are swapped back.";
const ALREADY_SWAPPED: &str = "This memory is already in host RAM.";

fn plan(planner: &mut Planner, named: &Roots) -> Result<()> {
    let search = &planner.now.search;
    let rules = SwapRules::new(planner.now).map_err(|why| Problem::refused(format!("Nothing was swapped. {why}")))?;
    let chosen = search.to_swap(named);
    let choice = rules.choose(&chosen, planner.agreed.stale_pointers);
    let predicted = choice.in_place_bytes + planner.free(choice.relocated.iter().copied());
    let mut roots: Vec<_> = named.iter().copied().collect();
    roots.sort_unstable();
    if let Some(first) = roots.first() {
        planner.add_loss(Loss {
            what: format!("{}: the memory moves to host RAM", planner.names(roots.iter().copied())),
            size_bytes: Some(choice.moved_bytes()),
            id: search.holders[*first].id.clone(),
            part_of: search.bindings[*first].part_of.clone(),
            ..Loss::default()
        });
    }
    add_risk(planner, choice.risky_bytes);
    let (staying, is_idle) = (choice.skipped.sentences(), choice.moves.is_empty());
    let nothing = if chosen.is_empty() { why_missing(search) } else { ALREADY_SWAPPED };
    let skipped = is_idle.then(|| staying.clone().unwrap_or(nothing.into()));
    let task = planner.add_unless(StepKind::Swap, Some(predicted), skipped);
    (task.step.note, task.moves) = (staying, choice.moves.clone());
    task.holders = roots.iter().map(|at| search.holders[*at].id.clone()).chain([HolderId::Pointers]).collect();
    if !is_idle {
        planner.plan.warnings.push(Tip::say(SLOWER));
        compact_neighbours(planner, &rules, &choice.moves);
    }
    Ok(())
}

/// Lists what gets a new address although native code refers to it.
pub(super) fn add_risk(planner: &mut Planner, risky_bytes: u64) {
    if risky_bytes > 0 {
        planner.add_loss(Loss {
            id: HolderId::Pointers,
            what: "Risk: native code refers to tensors whose address changes. If that code has kept the address, the \
                   program may crash or compute wrong results"
                .into(),
            size_bytes: Some(risky_bytes),
            is_beyond_request: true,
            ..Loss::default()
        });
    }
}

/// Moves the blocks that would keep the swapped blocks' segments or pages from being returned.
fn compact_neighbours(planner: &mut Planner, rules: &SwapRules, moves: &[Move]) {
    let MemoryState { search, segments, conditions, .. } = planner.now;
    let relocated: FxHashSet<_> = moves.iter().filter(|it| it.pages.is_empty()).map(|it| it.address).collect();
    let chosen: FxHashSet<_> = moves.iter().map(|it| it.address).collect();
    let mut neighbours = FxHashSet::default();
    for segment in segments.iter().flatten().filter(|segment| segment.size_bytes > 0) {
        let page = segment.page_bytes.unwrap_or(segment.size_bytes);
        let ends = |block: &Block| [block.address, block.end() - 1].map(|at| (at - segment.address) / page);
        let left = segment.blocks.iter().filter(|block| relocated.contains(&block.address));
        let pages: FxHashSet<_> = left.flat_map(ends).collect();
        let beside = segment.blocks.iter().filter(|block| ends(block).iter().any(|page| pages.contains(page)));
        neighbours.extend(beside.map(|block| block.address).filter(|address| !chosen.contains(address)));
    }
    let candidates = search.allocations.iter().filter(|allocation| neighbours.contains(&allocation.address));
    let mut movable: FxHashMap<_, _> =
        candidates.filter_map(|one| Some((one.address, rules.safe_relocation(one)?))).collect();
    let large = conditions.large_segment_bytes.unwrap_or(DEFAULT_LARGE_SEGMENT);
    let is_gone = |block: &Block| relocated.contains(&block.address);
    let plans = segments.iter().map(|own| repack(own, large, is_gone, |block| movable.contains_key(&block.address)));
    let plans: Vec<_> = plans.filter(|plan| plan.moved_bytes <= MAX_COPIED_PER_FREED * plan.freed_bytes).collect();
    let freed: u64 = plans.iter().map(|plan| plan.freed_bytes).sum();
    if freed > 0 {
        let addresses = plans.iter().flat_map(|plan| &plan.addresses);
        let moves: Vec<_> = addresses.filter_map(|address| movable.remove(address)).collect();
        list_neighbours(planner, &moves);
        planner.add(StepKind::CompactNeighbours, Some(freed)).moves = moves;
    }
}

/// Only the user can know of an address that is kept where no search sees it.
fn list_neighbours(planner: &mut Planner, moves: &[Move]) {
    let search = &planner.now.search;
    let moved: FxHashSet<_> = moves.iter().map(|one| one.address).collect();
    let roots = search.holders_of(search.allocations.iter().filter(|one| moved.contains(&one.address)));
    if let Some(first) = roots.first() {
        planner.add_loss(Loss {
            id: search.holders[*first].id.clone(),
            what: format!("{}: tensors stay on the GPU, at new addresses", planner.names(roots.iter().copied())),
            size_bytes: Some(moves.iter().map(|one| one.size_bytes).sum()),
            is_beyond_request: true,
            ..Loss::default()
        });
    }
}
