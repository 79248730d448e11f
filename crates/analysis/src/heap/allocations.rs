//! Joins the arrays that a search found with the allocators' live blocks. Memory is counted by allocation, once.

use std::sync::Arc;

use vramscope_protocol::holder::HolderKind;

use super::graph::Node;

/// A block that an allocator lists as in use.
#[derive(Clone)]
pub struct LiveBlock {
    pub address: u64,
    pub size_bytes: u64,
    pub library: String,
    /// Its holder if no Python object turns out to have it.
    pub otherwise: HolderKind,
    /// How much of it is in host RAM.
    pub swapped_bytes: u64,
}

/// Who could know an array's address, from the least to the most doubt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Exposure {
    /// Only Python and autograd refer to its storage.
    None,
    /// Native code refers to it, and may have kept its address with no sign.
    #[default]
    Native,
    /// An integer, a ctypes pointer or a DLPack capsule points into it.
    Pointer,
    /// Another library's array is on the same memory.
    Shared,
}

/// Memory that is freed as one piece, or like pieces that are freed together.
#[derive(Clone, Debug)]
pub struct Allocation {
    pub address: u64,
    /// The addresses of the other pieces, which all have one size.
    pub others: Vec<u64>,
    /// Of all the pieces, less what is swapped.
    pub size_bytes: u64,
    pub swapped_bytes: u64,
    pub library: String,
    /// Whether every array on it can be moved without anyone else's pointer going stale.
    pub movable: bool,
    pub exposure: Exposure,
    /// Whether the search reached the PyTorch storage that owns it.
    pub has_storage: bool,
    pub is_optimizer_state: bool,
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

    pub fn is_weight_or_gradient(&self) -> bool {
        self.purpose != Purpose::Other
    }

    /// Whether a training step reads it.
    pub fn is_model_state(&self) -> bool {
        self.is_weight_or_gradient() || self.is_optimizer_state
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
                    swapped_bytes: 0,
                    movable: true,
                    exposure: Exposure::None,
                    has_storage: false,
                    is_optimizer_state: false,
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
            let (allocation, array) = (&mut allocations[at], &arrays[array]);
            allocation.movable &= array.movable && allocation.address == address;
            allocation.exposure = allocation.exposure.max(array.exposure);
            allocation.has_storage |= array.owns_memory && allocation.address == address;
        }
    }
    for block in live.iter().filter(|block| block.swapped_bytes > 0) {
        let at = allocations.partition_point(|one| one.address <= block.address) - 1;
        let allocation = &mut allocations[at];
        allocation.size_bytes -= block.swapped_bytes;
        allocation.swapped_bytes += block.swapped_bytes;
        allocation.movable = false;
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
    pub exposure: Exposure,
    /// Whether its storage would free the memory itself, and has lent it to no other process.
    pub owns_memory: bool,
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
