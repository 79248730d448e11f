//! The holder search. It runs none of the user's code, starts no collection, and keeps nothing alive afterwards.
//!
//! `walk` makes the graph, `roots` finds where it starts, the model divides the memory, and `names` labels the paths.

mod frames;
mod kinds;
mod names;
mod numpy;
mod raw;
mod roots;
mod scene;
mod torch;
mod walk;

use std::{
    collections::hash_map::Entry,
    time::{Duration, Instant},
};

use kinds::Role;
use pyo3::prelude::*;
use raw::Object;
use roots::Rooted;
use rustc_hash::{FxHashMap, FxHashSet};
use scene::{Accounts, Scene};
use vramscope_model::heap::{self, Findings};
use vramscope_probe::guest::Quarry;
use walk::Walk;

/// How long a search waits for a gap between backward passes, and how often it looks.
const BACKWARD_PATIENCE: Duration = Duration::from_secs(2);
const BACKWARD_POLL: Duration = Duration::from_millis(1);

/// Walks the heap and hands the walk to `with`.
fn walk<'py, T>(
    bridge: &Bound<'py, PyModule>,
    ordinals: Option<&[u32]>,
    with: impl FnOnce(&Walk<'_, 'py>) -> T,
) -> PyResult<T> {
    let py = bridge.py();
    let scene: Scene = bridge.call_method0("Scene")?.extract()?;
    raw::warm_up(py);
    let mut accounts = Accounts::default();
    let mut is_last_try = false;
    loop {
        let waited = Instant::now();
        while waited.elapsed() < BACKWARD_PATIENCE
            && frames::running(py)?.iter().any(|one| frames::disturbs_autograd(&one.frame, &scene.stores))
        {
            py.detach(|| std::thread::sleep(BACKWARD_POLL));
        }
        let walk = Walk::new(&scene, &accounts, ordinals, Instant::now() + scene.budget())?;
        if walk.undescribed.is_empty() || is_last_try {
            return Ok(with(&walk));
        }
        // An adapter's Python code yields the interpreter, so it runs between two walks, holding only its arrays.
        let mut arrays: Vec<Object> =
            walk.undescribed.iter().map(|node| walk.objects[*node as usize].clone()).collect();
        drop(walk);
        while let Some(array) = arrays.pop() {
            if let Entry::Vacant(entry) = accounts.entry(raw::address(&array)) {
                let parts = entry.insert(scene::account(bridge, array)?).parts.iter();
                arrays.extend(parts.filter(|part| scene.array_types.iter().any(|kind| raw::is_a(part, kind))).cloned());
            }
        }
        is_last_try = true;
    }
}

pub fn findings(bridge: &Bound<PyModule>, quarry: &Quarry) -> PyResult<Findings> {
    let started = Instant::now();
    let mut findings = walk(bridge, quarry.ordinals.as_deref(), |walk| {
        let Rooted { heap, has_weak_keys, .. } = Rooted::new(walk);
        let mut findings = heap::attribute(heap, &quarry.live, quarry.in_use_bytes, walk);
        (findings.has_weak_keys, findings.other_thread) = (has_weak_keys, walk.other_thread.clone());
        if !walk.is_whole {
            let seconds = walk.scene.budget().as_secs_f64();
            let fix = "Raise VRAMSCOPE_SEARCH_SECONDS in the process";
            findings.incomplete = Some(format!("It used up its {seconds} s, so some holders are missing. {fix}."));
        } else if walk.torch.as_ref().is_some_and(|torch| !torch.reads_autograd) {
            findings.incomplete = Some(
                "Gradients were being changed all along, so they and their graphs were not read. Try again.".into(),
            );
        }
        findings
    })?;
    findings.seconds = started.elapsed().as_secs_f64();
    Ok(findings)
}

/// A holder's kind, a container and a key, as `vramscope._release` takes them.
type Slot = (String, Py<PyAny>, Option<Py<PyAny>>);

/// The references that make up the holders with these ids.
pub fn slots<'py>(bridge: &Bound<'py, PyModule>, ordinals: Option<&[u32]>, ids: &[String]) -> PyResult<Vec<Slot>> {
    let ids: FxHashSet<&String> = ids.iter().collect();
    walk(bridge, ordinals, |walk| {
        let Rooted { heap, slots, .. } = Rooted::new(walk);
        let chosen =
            heap.roots.iter().zip(slots).filter(|(root, _)| ids.contains(&root.id)).flat_map(|(_, slots)| slots);
        chosen
            .map(|(kind, container, key)| (crate::program::wire_name(kind), container.unbind(), key.map(Bound::unbind)))
            .collect()
    })
}

/// For each of `addresses`, the tensors on the storage there.
pub fn tensors<'py>(
    bridge: &Bound<'py, PyModule>,
    ordinals: Option<&[u32]>,
    addresses: &[u64],
) -> PyResult<Vec<Vec<Object<'py>>>> {
    walk(bridge, ordinals, |walk| {
        let mut found: FxHashMap<u64, Vec<Object>> = FxHashMap::default();
        for array in walk.arrays.iter().filter(|array| walk.role(array.node) == Role::Tensor) {
            found.entry(array.address).or_default().push(walk.objects[array.node as usize].clone());
        }
        addresses.iter().filter_map(|address| found.remove(address)).collect()
    })
}
