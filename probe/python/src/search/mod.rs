//! The holder search. It runs none of the user's code, starts no collection, and keeps nothing alive afterwards.
//!
//! `walk` makes the graph, `roots` finds where it starts, the model divides the memory, and `names` labels the paths.
//! For an action, `removal` says how each holder can let go, `shown` remembers the question, and `targets` finds the objects.

mod cycles;
mod frames;
mod kinds;
mod names;
mod numpy;
mod raw;
mod removal;
mod roots;
mod scene;
mod shown;
mod targets;
mod torch;
mod usage;
mod walk;

use std::{
    collections::hash_map::Entry,
    sync::Arc,
    time::{Duration, Instant},
};

use pyo3::prelude::*;
use raw::Object;
use roots::Rooted;
use scene::{Accounts, Scene};
use shown::Shown;
use targets::Release;
use vramscope_model::{
    heap::{self, Findings},
    plan::Task,
};
use vramscope_probe::guest::{self, Quarry, Spared};
use walk::Walk;

/// How long a search waits for a gap between backward passes, and how often it looks.
const BACKWARD_PATIENCE: Duration = Duration::from_secs(2);
const BACKWARD_POLL: Duration = Duration::from_millis(1);

/// Walks the heap and hands the walk to `with`.
fn walk<'py, T>(bridge: &Bound<'py, PyModule>, quarry: &Quarry, with: impl FnOnce(&Walk<'_, 'py>) -> T) -> PyResult<T> {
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
        let walk = Walk::new(&scene, &accounts, quarry, Instant::now() + scene.budget())?;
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
        scene::place(py, &mut accounts);
        is_last_try = true;
    }
}

/// Does what takes the dynamic loader's lock. Call it without the GIL.
pub fn prepare() {
    frames::get_var();
}

fn shown<'a>(quarry: &'a Quarry) -> Option<&'a Shown> {
    quarry.shown.as_ref()?.downcast_ref()
}

pub fn findings(bridge: &Bound<PyModule>, quarry: &Quarry) -> PyResult<(Findings, Option<guest::Shown>)> {
    let started = Instant::now();
    let (mut findings, remembered) = walk(bridge, quarry, |walk| {
        let mut rooted = Rooted::new(walk);
        shown(quarry).map(|shown| shown.mark_changes(walk, &mut rooted));
        let Rooted { heap, has_weak_keys, .. } = rooted;
        let values: Vec<Vec<_>> =
            heap.roots.iter().map(|root| root.entries.iter().map(|entry| entry.1).collect()).collect();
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
        let remembered = quarry.remember.map(|choose| Shown::new(walk, &findings, &values, &choose(&findings)));
        (findings, remembered)
    })?;
    findings.seconds = started.elapsed().as_secs_f64();
    Ok((findings, remembered.map(|shown| Arc::new(shown) as _)))
}

pub fn releases(bridge: &Bound<PyModule>, task: &Task, quarry: &Quarry) -> PyResult<(Vec<Release>, Vec<Spared>)> {
    walk(bridge, quarry, |walk| targets::releases(walk, task, shown(quarry)))
}

pub fn tensors<'py>(
    bridge: &Bound<'py, PyModule>,
    task: &Task,
    quarry: &Quarry,
) -> PyResult<(Vec<Vec<Object<'py>>>, Vec<Spared>)> {
    walk(bridge, quarry, |walk| targets::tensors(walk, task, shown(quarry)))
}
