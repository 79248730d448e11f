//! Joins the arrays that a search found with the allocators' live blocks. Memory is counted by allocation, once.

use std::sync::Arc;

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

/// Memory that is freed as one piece, or like pieces that are freed together.
#[derive(Clone, Debug)]
pub struct Allocation {
    pub address: u64,
    /// The addresses of the other pieces, which all have one size.
    pub others: Vec<u64>,
    /// Of all the pieces.
    pub size_bytes: u64,
    pub library: String,
    /// Whether every array on it can be moved without anyone else's pointer going stale.
    pub movable: bool,
    pub(super) purpose: Purpose,
    pub(super) otherwise: HolderKind,
    /// The holders that reach it, and those that reach each of its arrays, as indexes of sets.
    pub(super) set: usize,
    pub(super) array_sets: Vec<usize>,
    /// The holders that reach it once stored errors have lost their variables.
    pub(super) set_without_errors: usize,
}

impl Allocation {
    pub fn addresses(&self) -> impl Iterator<Item = u64> {
        [self.address].into_iter().chain(self.others.iter().copied())
    }

    pub fn piece_bytes(&self) -> u64 {
        self.size_bytes / (1 + self.others.len() as u64)
    }
}

/// Merges overlapping ranges. Returns the allocations in address order, and each array's allocation.
pub fn merge(arrays: &[Array], live: &[LiveBlock]) -> (Vec<Allocation>, Vec<usize>) {
    let blocks = live.iter().map(|b| (b.address, None, b.size_bytes, &b.library, b.otherwise));
    let seen = arrays
        .iter()
        .enumerate()
        .map(|(n, a)| (a.address, Some(n), a.form.size_bytes, &a.form.library, HolderKind::default()));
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
                    others: Vec::new(),
                    size_bytes,
                    library,
                    movable: true,
                    purpose: Purpose::Other,
                    otherwise,
                    set: 0,
                    set_without_errors: 0,
                    array_sets,
                });
            }
        }
        if let Some(array) = array {
            let at = allocations.len() - 1;
            allocation_of[array] = at;
            allocations[at].movable &= arrays[array].movable && allocations[at].address == address;
        }
    }
    (allocations, allocation_of)
}

/// An object that has memory on the device. There may be millions, so like ones share their form.
#[derive(Clone, Debug, Default)]
pub struct Array {
    pub node: Node,
    /// Of the whole storage.
    pub address: u64,
    pub form: Arc<Form>,
    pub movable: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Form {
    pub library: String,
    /// Of the whole storage.
    pub size_bytes: u64,
    /// What its shape and type amount to.
    pub own_bytes: u64,
    pub shape: Vec<u64>,
    pub dtype: String,
}

/// What an allocation is to a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Purpose {
    Other,
    Gradient,
    /// A parameter or a buffer.
    Weight,
}
