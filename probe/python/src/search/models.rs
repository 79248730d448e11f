//! Finds PyTorch's modules with their weights and gradients, and the dictionaries that objects serve as attributes.

use pyo3::{prelude::*, types::PyDict};
use rustc_hash::{FxHashMap, FxHashSet};
use vramscope_analysis::heap::{Heap, graph::Node, path::Hop};

use super::{
    code::texts,
    found::Link,
    raw::{self, Object},
    walk::Walk,
};

pub const MODULE_TABLES: [&str; 3] = ["_parameters", "_buffers", "_modules"];

#[derive(Default)]
pub struct Models {
    /// The hop into each dictionary that its owner serves as its own attributes or items.
    pub tables: FxHashMap<Node, Hop>,
    /// For each module, and for its `__dict__`, that module.
    pub owners: FxHashMap<Node, Node>,
    /// The dictionaries in which modules have their layers, parameters and buffers.
    pub module_tables: FxHashSet<Node>,
}

/// The dictionary from which a class serves attributes, as Starlette's `State` does, or items, as aiohttp's application and
/// a weak dictionary do. With its name comes whether it serves attributes.
pub fn served_table<'py>(walk: &Walk<'_, 'py>, object: &Object<'py>) -> Option<(String, bool)> {
    let only_name = |method: &str, is_table: &dyn Fn(&String) -> bool| {
        let (function, _) = walk.classes.definition(object, method)?;
        let code =
            Some(function).filter(|it| it.get_type().is(&walk.context.types.function))?.getattr("__code__").ok()?;
        <[String; 1]>::try_from(texts(&code, "co_names").into_iter().filter(is_table).collect::<Vec<_>>()).ok()
    };
    if let Some([name]) = only_name("__getattr__", &|name| name.starts_with('_') && !name.starts_with("__")) {
        return Some((name, true));
    }
    walk.classes.bases_of(object).iter().find(|base| walk.classes.name(base) == "Mapping")?;
    let is_dict = |name: &String| walk.own_attribute(object, name).is_some_and(|it| it.is_instance_of::<PyDict>());
    only_name("__getitem__", &is_dict).map(|[name]| (name, false))
}

/// What an event loop has changes with every timer and connection, so a name that goes through it would not last.
fn is_of_event_loop<'py>(walk: &Walk<'_, 'py>, object: &Object<'py>) -> bool {
    let names = ["AbstractEventLoop", "Loop", "Handle", "Future", "BaseTransport", "BaseProtocol", "BaseSelector"];
    walk.classes.bases_of(object).iter().any(|base| names.contains(&&*walk.classes.name(base)))
}

impl Models {
    /// It also fills in the heap's `models`, `weights`, `gradients`, `optimizer_state` and `indirect`.
    pub fn find<'py>(walk: &Walk<'_, 'py>, heap: &mut Heap, holds: &[bool]) -> Self {
        let (types, mut models) = (&walk.context.types, Self::default());
        let mut by_type = FxHashMap::default();
        for (node, object) in (0..).zip(&walk.objects).filter(|(node, _)| holds[*node as usize]) {
            let (is_module, is_optimizer, is_indirect, tables) =
                by_type.entry(object.get_type_ptr()).or_insert_with(|| {
                    let is_module =
                        walk.context.model_types.as_ref().is_some_and(|types| raw::is_a(object, &types.module));
                    let generators = types.generators.iter().map(|(kind, _)| kind);
                    let mut indirect = [&types.function, &types.method, &types.frame].into_iter().chain(generators);
                    let is_indirect = indirect.any(|kind| object.get_type().is(kind))
                        || walk.classes.name_of(object) == "partial"
                        || is_of_event_loop(walk, object);
                    let tables: Vec<_> = match is_module {
                        true => MODULE_TABLES.map(|name| (name.into(), true)).into(),
                        false => served_table(walk, object).into_iter().collect(),
                    };
                    let optimizer = walk.context.model_types.as_ref().and_then(|types| types.optimizer.as_ref());
                    (is_module, optimizer.is_some_and(|class| raw::is_a(object, class)), is_indirect, tables)
                });
            heap.indirect.extend(is_indirect.then_some(node));
            if *is_optimizer {
                let state = walk.own_attribute(object, "state").and_then(|table| walk.node(&table));
                let of_each_weight = state.into_iter().flat_map(|table| walk.successors(table));
                heap.optimizer_state.extend(of_each_weight.flat_map(|entry| walk.successors(entry)));
            }
            if tables.is_empty() {
                continue;
            }
            let mappings = walk.context.model_types.iter().flat_map(|types| &types.mappings);
            let is_module_mapping = *is_module && mappings.into_iter().any(|kind| raw::is_a(object, kind));
            for (name, serves_attributes) in &*tables {
                let Some(table) = walk.own_attribute(object, name).and_then(|it| it.cast_into::<PyDict>().ok()) else {
                    continue;
                };
                let Some(at) = walk.node(&table) else { continue };
                models.tables.insert(
                    at,
                    Hop::Table { name: name.clone(), has_attributes: *serves_attributes && !is_module_mapping },
                );
                if *is_module {
                    models.module_tables.insert(at);
                }
                if *is_module && name != "_modules" {
                    heap.weights.extend(table.iter().filter_map(|(_, tensor)| Some((at, walk.node(&tensor)?))));
                }
            }
            if *is_module {
                heap.models.insert(node);
                let own = raw::attributes(object).and_then(|own| walk.node(&own));
                models.owners.extend([node].into_iter().chain(own).map(|key| (key, node)));
            }
        }
        let gradients = walk.hidden.iter().filter(|(_, link)| **link == Link::Gradient);
        heap.gradients = gradients.map(|(edge, _)| *edge).filter(|(_, gradient)| holds[*gradient as usize]).collect();
        models
    }
}
