//! Works out what the concerned holders would bring about, and hands over the calls that make them let go.

use std::sync::{Mutex, PoisonError};

use pyo3::{
    prelude::*,
    types::{PyDict, PyList},
};
use rustc_hash::FxHashMap;
use vramscope_analysis::heap::{Removal, Roots, SearchResult, graph::Node};
use vramscope_protocol::holder_id::HolderId;

use super::{
    aftermath::{count_model_parts, has_cycle, items_of_queue},
    changes::{Change, Changes, Way},
    kinds::Notable,
    removal,
    roots::Rooted,
    walk::Walk,
};
use crate::enum_names::wire_name;

pub struct Calls {
    /// By each holder's id, as `vramscope._release.release` takes them.
    pub by_holder: Py<PyDict>,
    /// Garbage that has finalizers. A Python container would change the order in which a later collection runs those,
    /// and a connection could be closed before its owner's `__del__` commits.
    garbage: Mutex<Vec<Py<PyAny>>>,
}

impl Calls {
    /// Lets the next collection take that garbage.
    pub fn let_garbage_go(&self, py: Python) {
        let garbage = std::mem::take(&mut *self.garbage.lock().unwrap_or_else(PoisonError::into_inner));
        garbage.into_iter().for_each(|object| object.drop_ref(py));
    }
}

impl Drop for Calls {
    /// The objects go now, on this thread, and not whenever PyO3 next gets the GIL.
    fn drop(&mut self) {
        Python::try_attach(|py| {
            self.by_holder.bind(py).clear();
            self.let_garbage_go(py);
        });
    }
}

/// The changes of each concerned root that can let go. Those of parts are known already.
pub fn changes<'py>(
    walk: &Walk<'_, 'py>,
    rooted: &Rooted<'py>,
    search: &SearchResult,
    concerned: &Roots,
    mut of_parts: FxHashMap<usize, Changes<'py>>,
) -> Vec<(usize, Changes<'py>)> {
    let object = |node: Node| &walk.objects[node as usize];
    let of_root = |at: &usize| {
        let (holder, binding) = (&search.holders[*at], &search.bindings[*at]);
        let changes = match (&holder.id, &binding.removal) {
            (HolderId::StoredErrors, _) => {
                let frames = rooted.error_frames.iter().flat_map(|frame| {
                    let copy = frame.copy.map(|copy| Change::whole(Way::CallClear, object(copy), []));
                    [Change::whole(Way::ClearFrame, object(frame.node), frame.variables.iter().copied())]
                        .into_iter()
                        .chain(copy)
                });
                Changes(frames.collect())
            }
            (_, Removal::Part(_)) => of_parts.remove(at)?,
            _ if binding.refusal(holder.kind).is_some() => return None,
            (id, removal) => removal::changes(walk, rooted, id, removal, rooted.slots.get(*at)?),
        };
        Some((*at, changes))
    };
    concerned.iter().filter_map(of_root).collect()
}

/// Sets each of those roots' `aftermath`, as it would be if all of them let go.
pub fn set_aftermath<'py>(
    walk: &Walk<'_, 'py>,
    rooted: &Rooted<'py>,
    all: &[(usize, Changes<'py>)],
    search: &mut SearchResult,
) {
    let cuts: Vec<_> = all.iter().map(|(_, changes)| changes.cut()).collect();
    let whole = cuts.concat();
    if whole.is_empty() {
        return;
    }
    let (survivors, has_cycle) = (rooted.lifetimes.survivors(&whole), has_cycle(walk, &whole));
    let queues = walk.notable.iter().filter(|(_, what)| *what == Notable::Queue);
    let queued: Vec<_> = queues.filter_map(|(node, _)| items_of_queue(&walk.objects[*node as usize])).collect();
    for ((at, changes), cut) in all.iter().zip(cuts) {
        let mut aftermath = rooted.lifetimes.aftermath(walk, &cut, &survivors);
        // What leaves a model is lost to it, even if an optimizer keeps it alive.
        let members = cut.iter().filter(|(from, _)| rooted.models.module_tables.contains(from));
        let (layers, parameters) =
            count_model_parts(walk, members.map(|(_, to)| walk.objects[*to as usize].clone()).collect(), true);
        (aftermath.layers, aftermath.parameters) = (aftermath.layers.max(layers), aftermath.parameters.max(parameters));
        let of_queues = changes.0.iter().filter(|change| queued.iter().any(|items| items.is(&change.target)));
        aftermath.queued_items += of_queues.map(|change| change.entries.len()).sum::<usize>();
        aftermath.has_cycle = has_cycle;
        search.bindings[*at].aftermath = aftermath;
    }
}

/// With the calls come those for garbage. Garbage that has finalizers is kept alive until its own step.
pub fn calls<'py>(
    walk: &Walk<'_, 'py>,
    rooted: &Rooted<'py>,
    all: Vec<(usize, Changes<'py>)>,
    search: &SearchResult,
) -> PyResult<Calls> {
    let py = walk.context.modules.py();
    let object = |node: &Node| &walk.objects[*node as usize];
    let cycles =
        Changes(rooted.autograd_cycles.iter().map(|node| Change::whole(Way::Detach, object(node), [])).collect());
    let calls = PyDict::new(py);
    let all = all.into_iter().map(|(at, changes)| (search.holders[at].id.clone(), changes));
    for (id, changes) in all.chain([(HolderId::AutogradCycles, cycles)]) {
        let call = |Change { way, target, entries, .. }: Change<'py>| {
            let (keys, values): (Vec<_>, Vec<_>) = entries.into_iter().map(|entry| (entry.key, entry.value)).unzip();
            (wire_name(way), target, keys, values)
        };
        calls.set_item(id.to_string(), PyList::new(py, changes.0.into_iter().map(call))?)?;
    }
    let garbage = rooted.finalized_garbage.iter().map(|node| object(node).clone().unbind()).collect();
    Ok(Calls { by_holder: calls.unbind(), garbage: Mutex::new(garbage) })
}
