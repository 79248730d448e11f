//! Finds PyTorch's modules with their weights and gradients, and the dictionaries that objects serve as attributes.

use pyo3::{prelude::*, types::PyDict};
use rustc_hash::{FxHashMap, FxHashSet};
use vramscope_analysis::heap::{Heap, graph::Node, path::Hop};

use super::{
    bytecode::texts,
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
    pub weights: FxHashSet<Node>,
}

/// The private dictionaries from which a class's `__getattr__` serves attributes, as that of Starlette's `State` does.
fn served_tables<'py>(walk: &Walk<'_, 'py>, object: &Object<'py>) -> Vec<String> {
    let bases = walk.classes.mro.get(object.get_type().as_any());
    let own = |base: Object<'py>| walk.classes.dict(&base)?.get_item("__getattr__").ok()?;
    let getter =
        bases.iter().flat_map(raw::items).find_map(own).filter(|one| one.get_type().is(&walk.context.types.function));
    let names = getter.and_then(|getter| getter.getattr("__code__").ok()).map(|code| texts(&code, "co_names"));
    let private: Vec<_> =
        names.into_iter().flatten().filter(|name| name.starts_with('_') && !name.starts_with("__")).collect();
    if private.len() == 1 { private } else { Vec::new() }
}

impl Models {
    /// It also fills in the heap's `models`, `weights`, `gradients` and `indirect`.
    pub fn find<'py>(walk: &Walk<'_, 'py>, heap: &mut Heap, holds: &[bool]) -> Self {
        let (types, mut models) = (&walk.context.types, Self::default());
        let mut by_type = FxHashMap::default();
        for (node, object) in (0..).zip(&walk.objects).filter(|(node, _)| holds[*node as usize]) {
            let (is_module, is_indirect, tables) = by_type.entry(object.get_type_ptr()).or_insert_with(|| {
                let is_module = walk.context.model_types.as_ref().is_some_and(|types| raw::is_a(object, &types.module));
                let generators = types.generators.iter().map(|(kind, _)| kind);
                let mut indirect = [&types.function, &types.method, &types.frame].into_iter().chain(generators);
                let is_indirect =
                    indirect.any(|kind| object.get_type().is(kind)) || walk.classes.name_of(object) == "partial";
                (
                    is_module,
                    is_indirect,
                    if is_module { MODULE_TABLES.map(Into::into).into() } else { served_tables(walk, object) },
                )
            });
            heap.indirect.extend(is_indirect.then_some(node));
            let Some(own) = tables.first().and_then(|_| raw::attributes(object)) else { continue };
            let mappings = walk.context.model_types.iter().flat_map(|types| &types.mappings);
            let has_attributes = !(*is_module && mappings.into_iter().any(|kind| raw::is_a(object, kind)));
            for name in &*tables {
                let Some(table) = own.get_item(name).ok().flatten().and_then(|it| it.cast_into::<PyDict>().ok()) else {
                    continue;
                };
                let Some(at) = walk.node(&table) else { continue };
                models.tables.insert(at, Hop::Table { name: name.clone(), has_attributes });
                if *is_module && name != "_modules" {
                    heap.weights.extend(table.iter().filter_map(|(_, tensor)| Some((at, walk.node(&tensor)?))));
                }
            }
            if *is_module {
                heap.models.insert(node);
                models.owners.extend([node].into_iter().chain(walk.node(&own)).map(|key| (key, node)));
            }
        }
        models.weights = heap.weights.iter().map(|(_, tensor)| *tensor).collect();
        let gradients = walk.hidden.iter().filter(|(_, link)| **link == Link::Gradient);
        heap.gradients = gradients.map(|(edge, _)| *edge).filter(|(_, gradient)| holds[*gradient as usize]).collect();
        models
    }
}
