//! Ties between objects' lives that are no references: a weak dictionary's keys, and tensors on an array's memory.

use pyo3::types::PyDict;
use rustc_hash::{FxHashMap, FxHashSet};
use vramscope_analysis::heap::graph::{Graph, Node};

use super::{kinds::Role, raw, walk::Walk};

/// The table lets go of the value when the key dies.
#[derive(Clone, Copy)]
pub struct WeakEntry {
    pub table: Node,
    pub key: Node,
    pub value: Node,
}

pub fn weak_entries_by_value(walk: &Walk, backwards: &Graph) -> FxHashMap<Node, Vec<WeakEntry>> {
    let references = walk.weak_keys.keys().filter_map(|address| walk.node_at(*address));
    let tables: FxHashSet<Node> = references.flat_map(|node| backwards.successors(node)).copied().collect();
    let mut found: FxHashMap<Node, Vec<WeakEntry>> = FxHashMap::default();
    for table in tables {
        for (reference, value) in walk.objects[table as usize].cast_exact::<PyDict>().into_iter().flatten() {
            if let (Some(&key), Some(value)) = (walk.weak_keys.get(&raw::address(&reference)), walk.node(&value)) {
                found.entry(value).or_default().push(WeakEntry { table, key, value });
            }
        }
    }
    found
}

/// `torch.from_numpy` keeps its array from native code, for as long as a tensor has that array's memory.
pub struct ArraysByAddress {
    /// The start and the end of each NumPy array's memory.
    ranges: FxHashMap<Node, (u64, u64)>,
    /// In the order of their addresses.
    tensors: Vec<(u64, Node)>,
}

impl ArraysByAddress {
    pub fn new(walk: &Walk) -> Self {
        let of_role = |role| walk.arrays.iter().filter(move |array| walk.role(array.node) == role);
        let ranges = of_role(Role::Ndarray).map(|it| (it.node, (it.address, it.address + it.form.size_bytes)));
        let mut tensors: Vec<_> = of_role(Role::Tensor).map(|tensor| (tensor.address, tensor.node)).collect();
        tensors.sort_unstable();
        Self { ranges: ranges.collect(), tensors }
    }

    pub fn tensors_on(&self, array: Node) -> Vec<Node> {
        let (start, end) = self.ranges.get(&array).copied().unwrap_or_default();
        let later = &self.tensors[self.tensors.partition_point(|(address, _)| *address < start)..];
        later.iter().take_while(|(address, _)| *address < end).map(|(_, tensor)| *tensor).collect()
    }
}
