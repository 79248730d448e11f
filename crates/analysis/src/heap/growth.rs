//! Compares two searches. Growth follows the memory, since a row's id changes whenever its co-holders do.

use rustc_hash::{FxHashMap, FxHashSet};
use vramscope_protocol::{
    holder::{Holder, Holders},
    holder_id::HolderId,
};

fn members(holder: &Holder) -> FxHashSet<&HolderId> {
    holder.shared_by.iter().chain([&holder.id]).collect()
}

/// A probe that gives no sizes has no blocks to compare.
fn blocks(holder: &Holder) -> impl Iterator<Item = (u64, u64)> {
    holder.blocks.iter().copied().zip(holder.block_sizes.iter().copied())
}

/// All that `set_growth` reads of an earlier search.
pub fn baseline(holders: &[Holder]) -> Vec<Holder> {
    let bare = |holder: &Holder| Holder {
        id: holder.id.clone(),
        shared_by: holder.shared_by.clone(),
        retained_bytes: holder.retained_bytes,
        blocks: holder.blocks.clone(),
        block_sizes: holder.block_sizes.clone(),
        ..Holder::default()
    };
    holders.iter().filter(|holder| holder.retained_bytes > 0).map(bare).collect()
}

/// A block that one of a row's members held before is no growth of that row.
pub fn set_growth(later: &mut [Holder], earlier: &[Holder]) {
    let place: FxHashMap<_, _> =
        later.iter().enumerate().flat_map(|(at, holder)| blocks(holder).map(move |block| (block, at))).collect();
    let by_id: FxHashMap<_, _> = later.iter().enumerate().map(|(at, holder)| (&holder.id, at)).collect();
    let all_members: Vec<_> = later.iter().map(members).collect();
    let mut before = vec![0; later.len()];
    for old in earlier.iter().filter(|old| old.retained_bytes > 0) {
        let own = members(old);
        let common = |at: usize| all_members[at].intersection(&own).count();
        let mut kept: FxHashMap<usize, u64> = FxHashMap::default();
        for (at, bytes) in blocks(old).filter_map(|block| Some((*place.get(&block)?, block.1))) {
            *kept.entry(at).or_default() += bytes;
        }
        kept.retain(|at, _| common(*at) > 0);
        for (at, bytes) in &kept {
            before[*at] += bytes;
        }
        // What is gone counts against the row that has taken this one's place.
        let same = by_id.get(&old.id).copied();
        let related = || (0..later.len()).filter(|at| later[*at].retained_bytes > 0 && common(*at) > 0);
        let successor = (same.filter(|at| later[*at].retained_bytes > 0))
            .or_else(|| related().max_by_key(|at| (kept.get(at), common(*at), later[*at].retained_bytes)))
            .or(same);
        if let Some(at) = successor {
            before[at] += old.retained_bytes.saturating_sub(kept.values().sum());
        }
    }
    for (holder, before) in later.iter_mut().zip(before) {
        holder.growth_bytes = Some(holder.retained_bytes as i64 - before as i64);
    }
}

/// The later search, with each holder's growth since the earlier one, and the largest growth first.
pub fn grown_since(mut later: Holders, earlier: &Holders) -> Holders {
    set_growth(&mut later.holders, &earlier.holders);
    later.holders.sort_by_key(|holder| std::cmp::Reverse(holder.growth_bytes));
    later
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A row is its members' letters, and the addresses of its blocks of 10 bytes.
    fn growth(earlier: &[(&str, &[u64])], later: &[(&str, &[u64])]) -> Vec<i64> {
        let row = |(members, blocks): &(&str, &[u64])| Holder {
            id: (*members).into(),
            shared_by: members.chars().filter(|_| members.len() > 1).map(|it| it.to_string().into()).collect(),
            retained_bytes: 10 * blocks.len() as u64,
            blocks: blocks.to_vec(),
            block_sizes: vec![10; blocks.len()],
            ..Holder::default()
        };
        let mut later: Vec<_> = later.iter().map(row).collect();
        set_growth(&mut later, &earlier.iter().map(row).collect::<Vec<_>>());
        later.iter().filter_map(|holder| holder.growth_bytes).collect()
    }

    #[test]
    fn memory_that_only_changed_its_co_holders_has_not_grown() {
        assert_eq!(growth(&[("m", &[1, 2])], &[("mt", &[1, 2]), ("m", &[])]), [0, 0]);
        assert_eq!(growth(&[("mt", &[1, 2, 3])], &[("mu", &[1, 2, 4, 5])]), [10]);
        assert_eq!(growth(&[("mt", &[1])], &[("mu", &[2])]), [0]);
    }

    #[test]
    fn a_block_that_passed_to_another_holder_is_growth_there() {
        assert_eq!(growth(&[("a", &[1, 2]), ("b", &[3])], &[("a", &[1]), ("b", &[2, 3])]), [-10, 10]);
    }
}
