//! Finds the asyncio tasks that wait in the user's code. Each is a holder of its own, whatever refers to the task.

use pyo3::prelude::*;
use vramscope_analysis::heap::graph::Node;

use super::{
    modules::is_users_module,
    raw::{self, Getter, Object},
    walk::Walk,
};

/// How many coroutines may await each other in one task.
const MAX_DEPTH: usize = 200;

pub struct WaitingTask {
    pub task: Node,
    pub coroutine: Node,
    /// That coroutine, and what it awaits in turn. Cancelling ends them all, whatever else refers to them.
    pub chain: Vec<Node>,
    pub name: String,
    /// The loop runs until it ends, so cancelling it would end the program.
    pub is_main: bool,
}

pub fn waiting<'py>(walk: &Walk<'_, 'py>) -> Vec<WaitingTask> {
    let kinds = &walk.context.task_types;
    let kind_of = |object: &Object| kinds.iter().find(|kind| raw::is_a(object, kind));
    walk.examined().filter_map(|(node, object)| describe(walk, node, kind_of(object)?)).collect()
}

fn describe<'py>(walk: &Walk<'_, 'py>, node: Node, kind: &Object<'py>) -> Option<WaitingTask> {
    let task = &walk.objects[node as usize];
    let own = |name: &str| raw::attributes(task)?.get_item(name).ok()?;
    let is_native = walk.classes.dict(kind)?.contains("_coro").ok()?;
    let coroutine = if is_native { Getter::new(kind, "_coro").ok()?.get(task)? } else { own("_coro")? };
    let is_coroutine = walk.context.types.frame_attribute(&coroutine).is_some();
    if !is_coroutine || coroutine.getattr("cr_running").ok()?.is_truthy().ok()? {
        return None;
    }
    let chain = await_chain(walk, &coroutine);
    if !chain.iter().any(|link| is_users(walk, link) == Some(true)) {
        return None;
    }
    let name = if is_native { kind.call_method1("get_name", (task,)).ok()? } else { own("_name")? };
    let callbacks = if is_native {
        Getter::new(&kind.getattr("__base__").ok()?, "_callbacks").ok()?.get(task)
    } else {
        own("_callbacks")
    };
    let stops_loop = |pair: Object<'py>| {
        let callback = raw::items(&pair).next().filter(|one| one.get_type().is(&walk.context.types.function));
        callback
            .and_then(|one| raw::text(&one.getattr("__name__").ok()?))
            .is_some_and(|name| name == "_run_until_complete_cb")
    };
    // uvloop's callback has no name to tell it by. `asyncio.run` keeps its task in a variable.
    let is_awaited_by_thread = walk.locals.iter().any(|local| local.node == node && !local.is_users);
    let is_main = is_awaited_by_thread || callbacks.iter().flat_map(raw::items).any(stops_loop);
    Some(WaitingTask {
        task: node,
        coroutine: walk.node(&coroutine)?,
        chain: chain.iter().filter_map(|link| walk.node(link)).collect(),
        name: raw::text(&name)?,
        is_main,
    })
}

fn is_users(walk: &Walk, object: &Object) -> Option<bool> {
    let globals = object
        .getattr(walk.context.types.frame_attribute(object)?)
        .ok()?
        .getattr("f_globals")
        .ok()?
        .cast_into()
        .ok()?;
    Some(is_users_module(walk.context, &globals))
}

fn await_chain<'py>(walk: &Walk<'_, 'py>, outermost: &Object<'py>) -> Vec<Object<'py>> {
    // What `async for` awaits has the generator behind it.
    let is_wrapper =
        |object: &Object<'py>| ["async_generator_asend", "coroutine_wrapper"].contains(&&*walk.classes.name_of(object));
    let awaited = |object: &Object<'py>| match walk.context.types.frame_attribute(object) {
        Some("gi_frame") => object.getattr("gi_yieldfrom").ok(),
        Some(frame) => object.getattr(frame.replace("frame", "await")).ok(),
        None => raw::referents(object).into_iter().find(|inner| walk.context.types.frame_attribute(inner).is_some()),
    };
    let next = |object: &Object<'py>| {
        awaited(object).filter(|next| walk.context.types.frame_attribute(next).is_some() || is_wrapper(next))
    };
    std::iter::successors(Some(outermost.clone()), next).take(MAX_DEPTH).collect()
}
