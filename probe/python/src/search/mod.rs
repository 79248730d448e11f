//! The holder search. It runs none of the user's code, starts no collection, and keeps nothing alive afterwards.
//!
//! `walk` makes the graph, `roots` finds where it starts, the model divides the memory, and `names` labels the paths.
//! For an action, `running` says what is still in use, `removal` and `edits` how a holder or a part can let go, `shown`
//! remembers the question, and `targets` finds the objects.

mod access;
mod bytecode;
mod changes;
mod classes;
mod containers;
mod context;
mod cycles;
mod edits;
mod found;
pub mod frames;
mod index;
mod inspector;
mod kinds;
mod models;
mod modules;
mod names;
mod numpy;
mod parts;
pub mod raw;
mod removal;
mod resources;
mod roots;
mod running;
mod shown;
mod targets;
mod tasks;
pub mod torch;
mod torch_saved;
mod torch_storages;
mod usage;
mod walk;

use std::{
    collections::hash_map::Entry,
    sync::Arc,
    time::{Duration, Instant},
};

use context::{AdapterArrays, SearchContext};
use edits::Editor;
use inspector::Inspector;
use parts::Parts;
use pyo3::prelude::*;
use raw::Object;
use roots::Rooted;
use shown::Shown;
use targets::Release;
use vramscope_analysis::{
    heap::{self, Heap, SearchResult},
    plans::Task,
};
use vramscope_probe::{SearchQuery, Spared};
use walk::Walk;

/// How long a search waits for a gap between backward passes, and how often it looks.
const BACKWARD_TIMEOUT: Duration = Duration::from_secs(2);
const BACKWARD_POLL: Duration = Duration::from_millis(1);

/// Walks the heap and hands the walk to `with`.
fn walk<'py, T>(
    bridge: &Bound<'py, PyModule>,
    query: &SearchQuery,
    with: impl FnOnce(&Walk<'_, 'py>) -> T,
) -> PyResult<T> {
    let py = bridge.py();
    let context: SearchContext = bridge.call_method0("SearchContext")?.extract()?;
    raw::warm_up(py);
    let mut described = AdapterArrays::default();
    let (mut is_last_try, mut is_described) = (false, true);
    let mut deadline = Instant::now() + context.budget();
    loop {
        let waited = Instant::now();
        while waited.elapsed() < BACKWARD_TIMEOUT
            && frames::running(py)?.iter().any(|one| frames::disturbs_autograd(&one.frame, &context.stores))
        {
            py.detach(|| std::thread::sleep(BACKWARD_POLL));
        }
        // The program has run meanwhile.
        deadline += waited.elapsed();
        let started = Instant::now();
        let mut walk = Walk::new(&context, &described, query, deadline)?;
        walk.is_whole &= is_described;
        if walk.undescribed.is_empty() || is_last_try || !walk.is_whole {
            return Ok(with(&walk));
        }
        // An adapter's Python code yields the GIL, so it runs between two walks, holding only its arrays.
        let mut arrays: Vec<Object> =
            walk.undescribed.iter().map(|node| walk.objects[*node as usize].clone()).collect();
        drop(walk);
        let last_moment = started + deadline.saturating_duration_since(started) / 2;
        while let Some(array) = arrays.pop_if(|_| Instant::now() < last_moment) {
            if let Entry::Vacant(entry) = described.entry(raw::address(&array)) {
                let parts = entry.insert(context::describe_array(bridge, array)?).parts.iter();
                arrays
                    .extend(parts.filter(|part| context.array_types.iter().any(|kind| raw::is_a(part, kind))).cloned());
            }
        }
        is_described = arrays.is_empty();
        context::place(py, &mut described);
        is_last_try = true;
    }
}

/// Does what takes the dynamic loader's lock. Call it without the GIL.
pub fn prepare() {
    frames::get_var();
}

fn shown<'a>(query: &'a SearchQuery) -> Option<&'a Shown> {
    query.shown.as_ref()?.downcast_ref()
}

/// What the walk may have missed, and what to do about it.
fn gap_in(walk: &Walk) -> Option<String> {
    if !walk.is_whole {
        let seconds = walk.context.budget().as_secs_f64();
        let fix = "Raise VRAMSCOPE_SEARCH_SECONDS in the process";
        return Some(format!("It would have taken more than its {seconds} s, so some holders are missing. {fix}."));
    }
    let gap = match walk.torch.as_ref()? {
        torch if !torch.reads_autograd => {
            "Gradients were being changed all along, so they and their graphs were not read. Try again."
        }
        torch if torch.has_missed_saved => {
            "The tensors that autograd has saved cannot be read here, so they are missing. PyTorch 2.10 and newer tell them."
        }
        _ => return None,
    };
    Some(gap.into())
}

pub fn run(bridge: &Bound<PyModule>, query: &SearchQuery) -> PyResult<(SearchResult, Option<vramscope_probe::Shown>)> {
    let started = Instant::now();
    let (mut search, remembered) = walk(bridge, query, |walk| {
        let mut rooted = Rooted::new(walk);
        let new = shown(query).map(|shown| shown.mark_changes(walk, &mut rooted)).unwrap_or_default();
        let gap = gap_in(walk);
        let is_partial = gap.is_some() || walk.torch.is_none();
        let mut heap = Heap {
            wants_remedies: query.wants_remedies,
            is_partial,
            resources: query.resources.clone(),
            ..std::mem::take(&mut rooted.heap)
        };
        let inspector = Inspector::new(Editor::new(walk, &rooted, &heap.roots));
        let parts = query.named.map(|named| Parts::separate(&inspector, &mut heap, &named, &new)).unwrap_or_default();
        let values: Vec<Vec<_>> =
            heap.roots.iter().map(|root| root.entries.iter().map(|entry| entry.1).collect()).collect();
        let mut search = heap::attribute(heap, &query.live, query.in_use_bytes, &inspector);
        search.parts = parts.roots;
        search.notes = parts.notes;
        search.has_weak_keys = rooted.has_weak_keys;
        search.other_thread = walk.other_thread.clone();
        search.incomplete = gap.or(search.incomplete);
        let remembered = query.remember.map(|choose| Shown::new(walk, &search, &values, &choose(&search)));
        (search, remembered)
    })?;
    let gaps: Vec<String> = bridge.call_method0("search_gaps")?.extract()?;
    search.incomplete = search.incomplete.into_iter().chain(gaps).reduce(|before, gap| format!("{before} {gap}"));
    search.seconds = started.elapsed().as_secs_f64();
    Ok((search, remembered.map(|shown| Arc::new(shown) as _)))
}

pub fn releases(bridge: &Bound<PyModule>, task: &Task, query: &SearchQuery) -> PyResult<(Vec<Release>, Vec<Spared>)> {
    walk(bridge, query, |walk| targets::releases(walk, task, query.named, shown(query)))
}

pub fn tensors<'py>(
    bridge: &Bound<'py, PyModule>,
    task: &Task,
    query: &SearchQuery,
) -> PyResult<(Vec<Vec<Object<'py>>>, Vec<Spared>)> {
    walk(bridge, query, |walk| targets::tensors(walk, task, shown(query)))
}
