//! Works out who could know the address of each array's memory, and hands the storages that `swap` may move to it.

use pyo3::prelude::*;
use rustc_hash::FxHashMap;
use vramscope_analysis::heap::{Array, Exposure};
use vramscope_probe::{DataPointer, Storages};

use super::{kinds::Role, walk::Walk};

/// For each storage that was handed over, a tensor on it or the storage itself.
pub struct StorageObjects(pub FxHashMap<DataPointer, Py<PyAny>>);

/// The array's storage, if that owns its memory. The array must stay alive while the result is used.
fn data_pointer(walk: &Walk, array: &Array) -> Option<DataPointer> {
    let (torch, object) = (walk.torch.as_ref()?, &walk.objects[array.node as usize]);
    let place = match walk.role(array.node) {
        Role::Tensor => torch.data_place(torch.storage_of_tensor(object)?),
        Role::Storage => torch.data_place(torch.ask_storage(object)?),
        _ => None,
    };
    // SAFETY: the place was checked against what PyTorch reports, and the caller keeps the array alive.
    Some(unsafe { DataPointer::at(place?) }).filter(|pointer| pointer.deleter_of(array.address).is_some())
}

pub fn mark(walk: &Walk, arrays: &mut [Array]) {
    let Some(torch) = walk.torch.as_ref().filter(|_| walk.on_gpu()) else { return };
    let mut addresses: Vec<u64> = arrays.iter().map(|array| array.address).collect();
    addresses.sort_unstable();
    let shared = addresses.chunk_by(u64::eq).filter(|same| same.len() > 1).map(|same| (same[0], same.len()));
    let siblings: FxHashMap<u64, usize> = shared.collect();
    let saved = walk.saved_addresses(torch.tensor_type.py());
    for array in arrays {
        let (object, role) = (&walk.objects[array.node as usize], walk.role(array.node));
        let links = walk.hidden_references.get(&array.node).copied().unwrap_or(0) as usize;
        let siblings = siblings.get(&array.address).copied().unwrap_or(1);
        let is_accounted_for = match role {
            Role::Tensor => torch.reads_autograd && torch.is_accounted_for(object, links, siblings),
            _ => role == Role::Storage && torch.storage_users(object).is_some_and(|users| users <= siblings),
        };
        let next_saved = saved.get(saved.partition_point(|address| *address < array.address));
        array.owns_memory = data_pointer(walk, array).is_some();
        array.exposure = if !array.owns_memory {
            Exposure::Shared
        } else if next_saved.is_some_and(|address| *address < array.address + array.form.size_bytes) {
            Exposure::Pointer
        } else if is_accounted_for && walk.is_whole() {
            Exposure::None
        } else {
            Exposure::Native
        };
        array.movable = role == Role::Tensor && is_accounted_for && array.exposure <= Exposure::Native;
    }
}

pub fn storages(walk: &Walk) -> Storages {
    let (mut storages, mut objects) = (Storages::default(), FxHashMap::default());
    for (array, pointer) in walk.arrays.iter().filter_map(|array| Some((array, data_pointer(walk, array)?))) {
        storages.by_address.insert(array.address, pointer);
        objects.entry(pointer).or_insert_with(|| walk.objects[array.node as usize].clone().unbind());
    }
    Storages { objects: Some(Box::new(StorageObjects(objects))), ..storages }
}
