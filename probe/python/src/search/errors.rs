//! Finds the finished frames of stored errors, whose variables `reclaim` clears. The errors and their text stay.

use pyo3::{
    exceptions::PyBaseException,
    ffi,
    prelude::*,
    types::{PyDict, PyList, PyTuple},
};
use rustc_hash::FxHashSet;
use vramscope_analysis::heap::graph::{Graph, Node};

use super::{
    aftermath::Edge,
    frames,
    raw::{self, Object},
    walk::Walk,
};

pub struct FinishedFrame {
    pub node: Node,
    /// The references that clearing it cuts.
    pub variables: Vec<Edge>,
    /// Before 3.13, reading `f_locals` leaves a copy of the variables in the frame, which `clear()` does not empty.
    pub copy: Option<Node>,
}

fn is_generator(walk: &Walk, object: &Object) -> bool {
    walk.context.types.frame_attribute(object).is_some()
}

/// The errors that a thread, or a suspended generator, is in the middle of handling.
fn handled<'py>(walk: &Walk<'_, 'py>, backwards: &Graph, errors: &[Node]) -> PyResult<Vec<Node>> {
    // SAFETY: it returns a borrowed reference, or null.
    let lister = unsafe {
        Borrowed::from_ptr_or_err(walk.context.modules.py(), ffi::PySys_GetObject(c"_current_exceptions".as_ptr()))
    }?;
    let mut handled = Vec::new();
    for (_, current) in lister.call0()?.cast_into::<PyDict>()? {
        // Before 3.12, each is a tuple of a type, a value and a traceback.
        let parts =
            if current.is_exact_instance_of::<PyTuple>() { raw::items(&current).collect() } else { vec![current] };
        handled.extend(parts.iter().filter_map(|part| walk.node(part)));
    }
    for error in errors {
        let owners = backwards.successors(*error);
        for owner in owners.iter().filter(|owner| is_generator(walk, &walk.objects[**owner as usize])) {
            let generator = &walk.objects[*owner as usize];
            let field = walk.context.types.frame_attribute(generator);
            let variables = field.and_then(|field| frames::variables(&generator.getattr(field).ok()?).ok());
            let named =
                variables.iter().flatten().filter(|(_, value)| value.is(&walk.objects[*error as usize])).count();
            // In 3.10 the variables are the frame's, so every reference of the generator's own is to an error in hand.
            let own = if walk.context.interpreter.has_exception_table { named } else { 0 };
            handled.extend((owners.iter().filter(|other| *other == owner).count() > own).then_some(*error));
        }
    }
    Ok(handled)
}

/// The frames that these errors or tracebacks have passed through, with their callers and those of linked errors.
fn frames_of(walk: &Walk, starts: Vec<Node>) -> Vec<Node> {
    let (types, mut seen, mut open) = (&walk.context.types, FxHashSet::default(), starts);
    let is_frame = |node: &Node| walk.objects[*node as usize].get_type().is(&types.frame);
    while let Some(node) = open.pop() {
        let object = &walk.objects[node as usize];
        // An exception group has its errors in a tuple, and in a list among its arguments.
        let is_link = object.is_instance_of::<PyBaseException>()
            || object.get_type().is(&types.traceback)
            || object.is_exact_instance_of::<PyTuple>()
            || object.is_exact_instance_of::<PyList>();
        if (is_link || is_frame(&node)) && seen.insert(node) {
            open.extend(walk.successors(node).filter(|next| is_link || is_frame(next)));
        }
    }
    seen.into_iter().filter(is_frame).collect()
}

fn read_frame(walk: &Walk, node: Node) -> Option<FinishedFrame> {
    let (frame, types) = (&walk.objects[node as usize], &walk.context.types);
    let (values, code) = (frames::variables(frame).ok()?, frame.getattr("f_code").ok()?);
    let mut found = FinishedFrame { node, variables: Vec::new(), copy: None };
    for next in walk.successors(node) {
        let object = &walk.objects[next as usize];
        let is_own_function =
            || object.get_type().is(&types.function) && object.getattr("__code__").is_ok_and(|own| own.is(&code));
        if object.is_exact_instance_of::<PyDict>() && !values.iter().any(|(_, value)| value.is(object)) {
            // The program has that copy too if it kept the result of `locals()`.
            if walk.namespaces.contains_key(&next)
                || walk.seen_references[next as usize] > 1
                || walk.is_held_natively(next)
            {
                continue;
            }
            found.copy = Some(next);
        } else if object.get_type().is(&types.frame) || is_own_function() {
            continue;
        }
        found.variables.push((node, next));
    }
    Some(found)
}

/// Those whose variables hold memory. `is_wanted` says which objects lead to memory, and are not garbage.
///
/// Clearing the frame of a suspended generator or coroutine would close it, so no frame that one has is among them.
pub fn finished_frames(walk: &Walk, backwards: &Graph, is_wanted: impl Fn(Node) -> bool) -> Vec<FinishedFrame> {
    let wanted = || (0..walk.objects.len() as Node).filter(|node| is_wanted(*node));
    let is_traceback =
        |node: &Node| walk.objects[*node as usize].get_type_ptr().cast() == walk.context.types.traceback.as_ptr();
    let tracebacks: Vec<Node> = wanted().filter(is_traceback).collect();
    // A walk that ended early may have missed a generator.
    if tracebacks.is_empty() || walk.is_being_debugged || !walk.is_whole() {
        return Vec::new();
    }
    let errors: Vec<Node> =
        wanted().filter(|it| walk.objects[*it as usize].is_instance_of::<PyBaseException>()).collect();
    let Ok(handled) = handled(walk, backwards, &errors) else { return Vec::new() };
    let spared: FxHashSet<Node> = frames_of(walk, handled).into_iter().collect();
    let is_finished = |node: &Node| {
        !spared.contains(node)
            && !walk.is_running_frame(*node)
            && !backwards.successors(*node).iter().any(|owner| is_generator(walk, &walk.objects[*owner as usize]))
            && frames::has_own_variables(&walk.objects[*node as usize])
    };
    let read = frames_of(walk, tracebacks).into_iter().filter(is_finished).filter_map(|node| read_frame(walk, node));
    read.filter(|frame| frame.variables.iter().any(|(_, value)| is_wanted(*value))).collect()
}
