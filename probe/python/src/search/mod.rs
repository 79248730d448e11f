//! The holder search. It runs none of the user's code, starts no collection, and keeps nothing alive afterwards.
//!
//! `walk` makes the graph, `roots` finds where it starts, the model divides the memory, and `names` labels the paths.
//! For an action, `typed` and `parts` find what was named, `removal` and `edits` say how a holder or a part lets go,
//! `aftermath` what else then happens, `shown` remembers the question, and `releases` hands the calls over.

mod addresses;
mod aftermath;
mod caches;
mod changes;
mod classes;
mod code;
mod containers;
mod context;
mod cycles;
mod edits;
mod errors;
mod exit_functions;
mod exposure;
mod found;
pub mod frames;
mod implied;
mod index;
mod inspector;
mod kinds;
mod models;
mod modules;
mod moves;
mod names;
mod numpy;
mod ownership;
mod parts;
pub mod raw;
mod releases;
mod removal;
mod resources;
mod room;
mod roots;
mod shown;
mod tasks;
pub mod torch;
mod torch_saved;
mod torch_storages;
mod typed;
mod walk;

use std::{
    collections::hash_map::Entry,
    sync::Arc,
    time::{Duration, Instant},
};

use context::{AdapterArrays, SearchContext};
use edits::Editor;
pub use exposure::StorageObjects;
use inspector::Inspector;
use parts::Parts;
use pyo3::{exceptions::PyMemoryError, prelude::*};
use raw::Object;
pub use releases::Calls;
use room::Room;
use roots::Rooted;
use shown::Shown;
use vramscope_analysis::{
    heap::{self, Heap, NoObjects},
    plans::Task,
};
use vramscope_probe::{Keep, SearchQuery, Searched, Spared, Storages};
use walk::{Shortage, Walk};

use crate::error::VramscopeError;

const NO_MEMORY: &str = "\
    The process could not get enough RAM for the search, so holders are missing. Raise the process's memory limit, \
    for example with `ulimit -v`.";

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
    let room = py.detach(Room::now);
    let context: SearchContext = bridge.call_method0("search_context")?.extract()?;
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
        let mut walk = Walk::new(&context, &described, query, deadline, room)?;
        walk.shortage = walk.shortage.or((!is_described).then_some(Shortage::Time));
        if walk.undescribed.is_empty() || is_last_try || !walk.is_whole() {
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
    if walk.shortage == Some(Shortage::Memory) {
        return Some(NO_MEMORY.into());
    } else if !walk.is_whole() {
        let seconds = walk.context.budget().as_secs_f64();
        let fix = "Raise VRAMSCOPE_SEARCH_SECONDS in the process";
        return Some(format!("The time limit of {seconds} s was reached, so some holders are missing. {fix}."));
    }
    let gap = match walk.torch.as_ref()? {
        torch if !torch.reads_autograd => {
            "Gradients kept changing during the search, so they and their graphs were not read. Try again."
        }
        torch if torch.has_missed_saved => {
            "The tensors that autograd has saved cannot be read here, so they are missing. They can be read with \
             PyTorch 2.10 or newer."
        }
        _ => return None,
    };
    Some(gap.into())
}

fn search(walk: &Walk, query: &SearchQuery) -> PyResult<Searched> {
    let mut rooted = Rooted::new(walk);
    let mut roots = std::mem::take(&mut rooted.heap.roots);
    for (root, slots) in roots.iter_mut().zip(&rooted.slots) {
        removal::judge(walk, &rooted, root, slots);
    }
    rooted.heap.roots = roots;
    rooted.shorten_names(walk);
    let new = shown(query).map(|shown| shown.mark_changes(walk, &mut rooted)).unwrap_or_default();
    let has_spared_frames = rooted.add_stored_errors(query.spares_finalizers);
    let runs_backward = |name| rooted.lookups(walk).user_of_global(name).is_some();
    let may_need_graphs =
        walk.is_running() && !walk.autograd_nodes.is_empty() && ["backward", "grad"].into_iter().any(runs_backward);
    let gap = gap_in(walk);
    let mut heap = Heap {
        wants_remedies: query.wants_remedies && walk.shortage != Some(Shortage::Memory),
        is_partial: gap.is_some() || walk.torch.is_none(),
        may_need_graphs,
        resources: query.resources.clone(),
        ..std::mem::take(&mut rooted.heap)
    };
    let inspector = Inspector { editor: Editor::new(walk, &rooted) };
    let parts = query.named.map(|named| Parts::separate(&inspector, &mut heap, &named, &new)).unwrap_or_default();
    let mut values: Vec<Vec<_>> = heap.roots.iter().map(|root| root.entries.iter().map(|it| it.1).collect()).collect();
    let mut result = heap::attribute(heap, &query.live, query.in_use_bytes, &inspector);
    result.parts = parts.roots;
    result.notes = parts.notes;
    result.has_weak_keys = rooted.has_weak_keys;
    result.has_garbage = rooted.has_garbage;
    result.has_spared_frames = has_spared_frames;
    result.other_thread = walk.other_thread.clone();
    result.may_miss_finalizers = !walk.is_whole();
    result.incomplete = gap.or(result.incomplete);

    let concerned = query.concerned.map(|choose| choose(&result)).unwrap_or_default();
    let changes = releases::changes(walk, &rooted, &result, &concerned, parts.changes);
    releases::set_aftermath(walk, &rooted, &changes, &mut result);
    let (mut shown, mut calls, mut storages) = (None, None, Storages::default());
    match query.keep {
        Keep::Nothing => {}
        Keep::Shown => {
            if let Some(root) = result.stored_errors {
                values[root] = rooted.error_frames.iter().map(|frame| frame.node).collect();
            }
            shown = Some(Arc::new(Shown::new(walk, &result, &values, &concerned)) as _);
        }
        Keep::Releases => calls = Some(Arc::new(releases::calls(walk, &rooted, changes, &result)?) as _),
        Keep::Storages if !walk.is_whole() => {
            return Err(VramscopeError::new_err(format!(
                "Nothing was moved. {}",
                result.incomplete.unwrap_or_default()
            )));
        }
        Keep::Storages => storages = exposure::storages(walk),
    }
    Ok(Searched { result, shown, releases: calls, storages })
}

pub fn run(bridge: &Bound<PyModule>, query: &SearchQuery) -> PyResult<Searched> {
    let started = Instant::now();
    let mut searched = match walk(bridge, query, |walk| search(walk, query)).flatten() {
        Err(error) if error.is_instance_of::<PyMemoryError>(bridge.py()) => {
            let heap = Heap { is_partial: true, ..Heap::default() };
            let mut nothing = heap::attribute(heap, &query.live, query.in_use_bytes, &NoObjects);
            (nothing.incomplete, nothing.may_miss_finalizers) = (Some(NO_MEMORY.into()), true);
            return Ok(nothing.into());
        }
        searched => searched?,
    };
    let (result, gaps): (_, Vec<String>) = (&mut searched.result, bridge.call_method0("search_gaps")?.extract()?);
    result.incomplete =
        result.incomplete.take().into_iter().chain(gaps).reduce(|before, gap| format!("{before} {gap}"));
    result.seconds = started.elapsed().as_secs_f64();
    Ok(searched)
}

pub fn tensors<'py>(
    bridge: &Bound<'py, PyModule>,
    task: &Task,
    query: &SearchQuery,
) -> PyResult<(Vec<Vec<Object<'py>>>, Vec<Spared>)> {
    walk(bridge, query, |walk| moves::tensors(walk, task, shown(query)))
}
