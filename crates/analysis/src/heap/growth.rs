//! Compares two searches.

use rustc_hash::FxHashMap;
use vramscope_protocol::holder::Holders;

/// The later search, with each holder's growth since the earlier one, whatever others came between, and the largest growth first.
pub fn grown_since(mut later: Holders, earlier: &Holders) -> Holders {
    let before: FxHashMap<_, _> = earlier.holders.iter().map(|holder| (&holder.id, holder.retained_bytes)).collect();
    for holder in &mut later.holders {
        holder.growth_bytes = Some(holder.retained_bytes as i64 - *before.get(&holder.id).unwrap_or(&0) as i64);
    }
    later.holders.sort_by_key(|holder| std::cmp::Reverse(holder.growth_bytes));
    later
}
