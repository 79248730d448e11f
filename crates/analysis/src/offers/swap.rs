//! Where `swap` is offered, and where it is recommended.

use vramscope_protocol::{
    MIB,
    action_kind::ActionKind,
    holder::{Holder, HolderKind, Part, Remedy},
};

use crate::{
    heap::Roots,
    plans::{Agreed, MemoryState, Moment, planner::Planner, swap::SwapRules},
};

/// Sizing a swap looks at every block, so only the largest holders get one recommended.
const MAX_RECOMMENDED: usize = 10;
const MAX_OFFERED: usize = 30;
/// Less is not worth a pause of the program.
const LEAST_RECOMMENDED_BYTES: u64 = 2 * MIB;

struct Adviser<'a> {
    now: &'a MemoryState,
    rules: SwapRules<'a>,
}

/// `holders` are largest first. It fills in `best_remedy` where no other safe action frees the holder.
pub fn advise(holders: &mut [Holder], now: &MemoryState) {
    let adviser = SwapRules::new(now).ok().map(|rules| Adviser { now, rules });
    for (rank, holder) in holders.iter_mut().enumerate() {
        for part in holder.parts.iter_mut().chain(&mut holder.main_part) {
            revise(part, adviser.as_ref());
        }
        let Some(adviser) = &adviser else { continue };
        if holder.swapped_bytes > 0 {
            holder.remedies.insert(0, remedy(ActionKind::SwapBack, holder, holder.swapped_bytes, true));
        }
        if rank < MAX_OFFERED && holder.retained_bytes > 0 && holder.kind != HolderKind::Garbage {
            adviser.advise(holder, rank < MAX_RECOMMENDED);
        }
    }
}

fn remedy(action: ActionKind, holder: &Holder, size_bytes: u64, keeps_weights: bool) -> Remedy {
    let is_plain = holder.kind == HolderKind::Variable;
    let part = if is_plain { holder.name.clone() } else { holder.id.to_string() };
    Remedy { action, part, size_bytes, keeps_weights }
}

/// Gives a row's swap the bytes that can really move, and withdraws it where none can.
fn revise(part: &mut Part, adviser: Option<&Adviser>) {
    part.remedies.retain_mut(|remedy| {
        if remedy.action == ActionKind::Swap {
            let moved = |it: &Adviser| {
                Some(it.rules.choose(it.now.search.swappable_parts.get(&remedy.part)?, true).moved_bytes())
            };
            remedy.size_bytes = adviser.and_then(moved).unwrap_or(0);
        }
        remedy.action != ActionKind::Swap || remedy.size_bytes > 0
    });
    part.parts.iter_mut().for_each(|below| revise(below, adviser));
}

fn swaps_in(part: &Part) -> Vec<&Remedy> {
    let own = part.remedies.iter().filter(|remedy| remedy.action == ActionKind::Swap);
    own.chain(part.parts.iter().flat_map(swaps_in)).collect()
}

impl Adviser<'_> {
    fn advise(&self, holder: &mut Holder, may_recommend: bool) {
        let search = &self.now.search;
        let roots: Roots = search.roots(|other, _| other.id == holder.id || holder.shared_by.contains(&other.id));
        let chosen = search.to_swap(&roots);
        let keeps_weights = !chosen.iter().any(|at| search.allocations[*at].is_weight_or_gradient());
        let whole = remedy(ActionKind::Swap, holder, self.rules.choose(&chosen, true).moved_bytes(), keeps_weights);
        if whole.size_bytes == 0 {
            return;
        }
        if may_recommend && holder.best_remedy.is_none() {
            let mut parts: Vec<_> = holder.main_part.iter().chain(&holder.parts).flat_map(swaps_in).collect();
            parts.sort_by_key(|remedy| std::cmp::Reverse(remedy.size_bytes));
            let parts = parts.into_iter().filter_map(|it| Some((it, search.swappable_parts.get(&it.part)?)));
            let best = [(&whole, &chosen)].into_iter().chain(parts).find_map(|(it, places)| self.if_safe(it, places));
            holder.best_remedy = best.map(|it| Remedy { size_bytes: it.size_bytes.min(holder.retained_bytes), ..it });
        }
        holder.remedies.insert(0, whole);
    }

    /// The remedy with what it returns to the GPU, if it has no risk and does not slow a model that is at work.
    fn if_safe(&self, remedy: &Remedy, places: &[usize]) -> Option<Remedy> {
        if self.now.is_running && places.iter().any(|at| self.now.search.allocations[*at].is_model_state()) {
            return None;
        }
        let choice = self.rules.choose(places, true);
        if choice.risky_bytes > 0 || choice.moved_bytes() < LEAST_RECOMMENDED_BYTES {
            return None;
        }
        let mut planner = Planner::new(self.now, Moment::Standstill, Agreed::EVERYTHING);
        let size_bytes = choice.in_place_bytes + planner.free(choice.relocated.into_iter());
        Some(Remedy { size_bytes, ..remedy.clone() })
    }
}
