//! Joins the arrays that a search found with the allocators' live blocks. Memory is counted by allocation, once.

use vramscope_protocol::holder::HolderKind;

use super::graph::Node;

/// A block that an allocator lists as in use.
pub struct LiveBlock {
    pub address: u64,
    pub size_bytes: u64,
    pub library: String,
    /// Its holder if no Python object turns out to have it.
    pub otherwise: HolderKind,
}

/// Memory that is freed as one piece.
#[derive(Clone, Debug)]
pub struct Allocation {
    pub address: u64,
    pub size_bytes: u64,
    pub library: String,
    /// Whether every array on it can be moved without anyone else's pointer going stale.
    pub movable: bool,
    pub is_in_use: bool,
    pub(super) purpose: Purpose,
    pub(super) otherwise: HolderKind,
    /// The holders that reach it, and those that reach each of its arrays, as indexes of sets.
    pub(super) set: usize,
    pub(super) array_sets: Vec<usize>,
}

/// Merges overlapping ranges. Returns the allocations in address order, and each array's allocation.
pub fn merge(arrays: &[Array], live: &[LiveBlock]) -> (Vec<Allocation>, Vec<usize>) {
    let blocks = live.iter().map(|b| (b.address, None, b.size_bytes, &b.library, b.otherwise));
    let seen =
        arrays.iter().enumerate().map(|(n, a)| (a.address, Some(n), a.size_bytes, &a.library, HolderKind::default()));
    let mut ranges: Vec<_> = blocks.chain(seen).collect();
    ranges.sort_by_key(|range| (range.0, range.1));

    let mut allocations: Vec<Allocation> = Vec::new();
    let mut allocation_of = vec![0; arrays.len()];
    for (address, array, size_bytes, library, otherwise) in ranges {
        match allocations.last_mut() {
            Some(last) if address < last.address + last.size_bytes => {
                last.size_bytes = last.size_bytes.max(address + size_bytes - last.address);
            }
            _ => {
                let (library, array_sets) = (library.clone(), Vec::new());
                allocations.push(Allocation {
                    address,
                    size_bytes,
                    library,
                    movable: true,
                    is_in_use: false,
                    purpose: Purpose::Other,
                    otherwise,
                    set: 0,
                    array_sets,
                });
            }
        }
        if let Some(array) = array {
            let at = allocations.len() - 1;
            allocation_of[array] = at;
            allocations[at].is_in_use |= arrays[array].is_in_use;
            allocations[at].movable &= arrays[array].movable && allocations[at].address == address;
        }
    }
    (allocations, allocation_of)
}

/// An object that has memory on the device.
#[derive(Clone, Debug, Default)]
pub struct Array {
    pub node: Node,
    pub library: String,
    /// Of the whole storage.
    pub address: u64,
    pub size_bytes: u64,
    /// What its shape and type amount to.
    pub own_bytes: u64,
    pub shape: Vec<u64>,
    pub dtype: String,
    pub movable: bool,
    /// Whether code that goes on running after an action can reach it.
    pub is_in_use: bool,
}

/// What an allocation is to a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Purpose {
    Other,
    Gradient,
    /// A parameter or a buffer.
    Weight,
}
