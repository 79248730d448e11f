//! One device's counters at one moment: the libraries', and those of the driver's pools.

use vramscope_analysis::ledger::excess::Claim;

use crate::program::LibraryUsage;

#[derive(Default)]
pub struct Counts {
    pub usages: Vec<LibraryUsage>,
    /// Each pool with its reserved and used bytes. The handles serve only to tell pools apart.
    pub pools: Vec<(usize, u64, u64)>,
}

impl Counts {
    /// What each library took from the driver directly.
    pub fn claims(&self) -> impl Iterator<Item = Claim<'_>> {
        self.usages.iter().filter(|usage| !usage.pooled).map(|usage| Claim {
            library: &usage.library,
            size_bytes: usage.reserved_bytes,
            has_whole_pages: usage.counters_address.is_some() || usage.arena.is_some(),
        })
    }

    pub fn direct_bytes(&self) -> u64 {
        self.claims().map(|claim| claim.size_bytes).sum()
    }

    /// That, and all that the pools took.
    pub fn explained_bytes(&self) -> u64 {
        self.direct_bytes() + self.pools.iter().map(|pool| pool.1).sum::<u64>()
    }

    /// In use in the pools.
    pub fn pooled_bytes(&self) -> u64 {
        self.pools.iter().map(|pool| pool.2).sum()
    }

    /// As much of that as no library says is its own.
    pub fn unowned_pooled_bytes(&self) -> u64 {
        let owned = self.usages.iter().filter(|usage| usage.pooled).map(|usage| usage.reserved_bytes).sum();
        self.pooled_bytes().saturating_sub(owned)
    }
}
