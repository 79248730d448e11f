//! Remembers the objects that a question showed, so that the action which follows takes no others.
//!
//! An address does not identify an array, since a new one of the same size often gets the old one's. A weak reference
//! does, and keeps nothing alive. NumPy refuses to resize an array that has one, so its arrays go by a sample of their values.

use pyo3::{prelude::*, types::PyWeakrefReference};
use rustc_hash::{FxHashMap, FxHashSet};
use vramscope_analysis::heap::{Array, Roots, SearchResult, graph::Node};
use vramscope_probe::read_scattered;
use vramscope_protocol::{holder::HolderKind, holder_id::HolderId};

use super::{
    found::Link,
    kinds::Role,
    raw::{self, Object},
    roots::Rooted,
    walk::Walk,
};

/// Each takes about 100 bytes of the program's RAM. Smaller arrays past this many go by their addresses.
const MAX_WEAK_REFERENCES: usize = 100_000;

#[derive(Default)]
pub struct Shown {
    /// By holder id, the addresses of the objects that it referred to directly.
    values: FxHashMap<HolderId, FxHashSet<usize>>,
    owners: Vec<Py<PyWeakrefReference>>,
    /// Of each array that has no weak reference.
    marks: FxHashSet<Mark>,
}

/// An array's address, its size and, for NumPy's, some of its bytes.
type Mark = (u64, u64, [u64; SAMPLES]);

const SAMPLES: usize = 8;

fn mark(walk: &Walk, array: &Array) -> Mark {
    let (size_bytes, mut words) = (array.form.size_bytes, [0; SAMPLES]);
    if walk.role(array.node) == Role::Ndarray && size_bytes >= 8 {
        let place = |at: usize| (array.address + (size_bytes - 8) / (SAMPLES as u64 - 1) * at as u64, 8);
        let _ = read_scattered::<SAMPLES>(std::array::from_fn(place), &mut words);
    }
    (array.address, size_bytes, words)
}

/// The object that lives as long as the array's memory. A tensor will not do: PyTorch's `swap_tensors` refuses one that
/// has a weak reference.
fn owner<'py>(walk: &Walk<'_, 'py>, array: &Array) -> Option<Object<'py>> {
    let object = &walk.objects[array.node as usize];
    match (walk.role(array.node), &walk.torch) {
        (Role::Tensor | Role::Storage, _) if !walk.context.torch_keeps_storages => None,
        (Role::Ndarray, _) => None,
        (Role::Tensor, Some(torch)) => torch.storage_of(object).ok(),
        _ => Some(object.clone()),
    }
}

impl Shown {
    /// `values` has each root's objects.
    pub fn new(walk: &Walk, search: &SearchResult, values: &[Vec<Node>], roots: &Roots) -> Self {
        let addresses = |at: usize| {
            values.get(at).into_iter().flatten().map(|node| raw::address(&walk.objects[*node as usize])).collect()
        };
        let listed = roots.iter().map(|at| (search.holders[*at].id.clone(), addresses(*at)));
        let mut shown = Self { values: listed.collect(), ..Self::default() };
        let held = search.ranges_held_by(roots);
        let is_held = |array: &&Array| {
            held.get(held.partition_point(|(_, end)| *end <= array.address)).is_some_and(|one| one.0 <= array.address)
        };
        let mut arrays: Vec<&Array> = walk.arrays.iter().filter(is_held).collect();
        arrays.sort_by_key(|array| std::cmp::Reverse(array.form.size_bytes));
        for array in arrays {
            let owner = (shown.owners.len() < MAX_WEAK_REFERENCES).then(|| owner(walk, array)).flatten();
            match owner.and_then(|owner| PyWeakrefReference::new(&owner).ok()) {
                Some(reference) => shown.owners.push(reference.unbind()),
                None => _ = shown.marks.insert(mark(walk, array)),
            }
        }
        shown
    }

    /// The arrays that it did not show. Gradients are left out: a model is the same one after another step.
    pub fn new_arrays(&self, walk: &Walk) -> Vec<Node> {
        let py = walk.context.modules.py();
        let alive = self.owners.iter().filter_map(|reference| reference.bind(py).upgrade());
        let alive: Vec<Object> = alive.collect();
        let storages = walk.torch.iter().flat_map(|torch| {
            let storages = alive.iter().filter(|owner| raw::is_a(owner, &torch.storage_type));
            storages.filter_map(|storage| Some(torch.storage(storage)?.address))
        });
        let storages: FxHashSet<u64> = storages.collect();
        let alive: FxHashSet<Node> = alive.iter().filter_map(|owner| walk.node(owner)).collect();
        let gradients = walk.hidden.iter().filter(|(_, link)| **link == Link::Gradient);
        let gradients: FxHashSet<Node> = gradients.map(|((_, gradient), _)| *gradient).collect();
        let gradients = walk.arrays.iter().filter(|array| gradients.contains(&array.node));
        let gradients: FxHashSet<u64> = gradients.map(|array| array.address).collect();
        // A new view of memory that was shown is nothing new.
        let known = walk.arrays.iter().filter(|array| alive.contains(&array.node));
        let known: FxHashSet<u64> = known.map(|array| array.address).chain(storages).chain(gradients).collect();
        let is_new = |a: &&Array| !known.contains(&a.address) && !self.marks.contains(&mark(walk, a));
        walk.arrays.iter().filter(is_new).map(|array| array.node).collect()
    }

    /// Sets `is_changed` for each root, and returns the new arrays.
    pub fn mark_changes(&self, walk: &Walk, rooted: &mut Rooted) -> Vec<Node> {
        let new = self.new_arrays(walk);
        let is_new = rooted.leading_to(&new, &FxHashSet::default());
        let was_shown = |id: &HolderId, node: Node| {
            self.values.get(id).is_some_and(|values| values.contains(&raw::address(&walk.objects[node as usize])))
        };
        rooted.error_frames.retain(|frame| was_shown(&HolderId::StoredErrors, frame.node));
        for root in rooted.heap.roots.iter_mut().filter(|root| root.kind() != HolderKind::Garbage) {
            // A cache can compute its results again.
            let may_grow = root.kind() == HolderKind::Cache;
            root.binding.is_changed = root
                .entries
                .iter()
                .any(|(_, node)| !was_shown(&root.id, *node) || (is_new[*node as usize] && !may_grow));
        }
        new
    }
}
