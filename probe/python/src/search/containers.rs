//! Lists the entries of the containers that can be changed in place without running any of the user's code.

use pyo3::{
    prelude::*,
    types::{PyDict, PyList, PySet},
};
use vramscope_analysis::heap::path::Hop;

use super::{
    changes::{Cut, Entry, Way},
    models::MODULE_TABLES,
    names,
    raw::{self, Object},
    walk::Walk,
};

/// A subclass that defines one of these may keep more state, which has to agree with its entries.
const CHANGING_METHODS: [&str; 5] = ["__setitem__", "__delitem__", "append", "add", "clear"];

#[derive(Clone, Copy, PartialEq)]
pub enum Container {
    Mapping,
    Sequence,
    Set,
    Cache,
    /// PyTorch's containers of modules or parameters.
    ModuleMapping,
    ModuleSequence,
}

impl Container {
    pub fn of<'py>(walk: &Walk<'_, 'py>, object: &Object<'py>) -> Option<Self> {
        let types = &walk.context.types;
        let is_any = |kinds: &[Object]| kinds.iter().any(|kind| raw::is_a(object, kind));
        let builtin = match &walk.context.model_types {
            Some(models) if is_any(&models.mappings) => return Some(Self::ModuleMapping),
            Some(models) if is_any(&models.sequences) => return Some(Self::ModuleSequence),
            _ if object.get_type().is(&types.cache) => return Some(Self::Cache),
            _ if object.is_instance_of::<PyDict>() => Self::Mapping,
            _ if object.is_instance_of::<PyList>() || object.get_type().is(&types.deque) => Self::Sequence,
            _ if object.is_instance_of::<PySet>() => Self::Set,
            _ => return None,
        };
        let overrides = |base: Object<'py>| {
            let methods =
                walk.classes.dict(&base).into_iter().flat_map(|own| CHANGING_METHODS.map(|name| own.get_item(name)));
            methods.flatten().flatten().any(|method| method.get_type().is(&types.function))
        };
        (!walk.classes.mro.get(object.get_type().as_any()).iter().flat_map(raw::items).any(overrides))
            .then_some(builtin)
    }

    pub fn way(self) -> Way {
        match self {
            Self::Mapping => Way::RemoveKeys,
            Self::Sequence | Self::Set => Way::RemoveItems,
            Self::Cache => Way::ClearCache,
            Self::ModuleMapping | Self::ModuleSequence => Way::RemoveMembers,
        }
    }

    pub fn has_keys(self) -> bool {
        matches!(self, Self::Mapping | Self::ModuleMapping)
    }

    /// The objects that have the entries. A loop over one of them must not see it change.
    pub fn tables<'py>(self, object: &Object<'py>) -> Vec<Object<'py>> {
        match self {
            Self::ModuleMapping | Self::ModuleSequence => {
                let table = |name| raw::attributes(object)?.get_item(name).ok()?;
                MODULE_TABLES.into_iter().filter(|name| *name != "_buffers").filter_map(table).collect()
            }
            _ => vec![object.clone()],
        }
    }
}

/// The entries of one table, oldest first. `holds` says which objects lead to memory.
pub fn entries<'py>(walk: &Walk<'_, 'py>, holds: &[bool], table: &Object<'py>) -> Vec<Entry<'py>> {
    let from = walk.node(table);
    let holding = |object: &Object| walk.node(object).filter(|to| holds[*to as usize]);
    if let Ok(dict) = table.cast::<PyDict>() {
        // An ordered dictionary reports each key a second time, for its list of them.
        let is_ordered = walk.context.types.mappings.get(1).is_some_and(|ordered| raw::is_a(table, ordered));
        let entry = |(key, value): (Object<'py>, Object<'py>)| {
            let by_key = holding(&key);
            Entry { key, cut: Cut::new(from, [holding(&value), by_key, by_key.filter(|_| is_ordered)]) }
        };
        return dict.iter().map(entry).collect();
    }
    let entry = |item: Object<'py>| Entry { cut: Cut::new(from, [holding(&item), None, None]), key: item };
    if table.is_instance_of::<PyList>() {
        return raw::items(table).map(entry).collect();
    }
    let own = raw::attributes(table);
    let is_entry = |one: &Object<'py>| !one.is(table.get_type()) && own.as_ref().is_none_or(|own| !own.is(one));
    raw::referents(table).into_iter().filter(is_entry).map(entry).collect()
}

/// The hop of each of those entries for which `is_wanted` holds, with its place.
pub fn hops<'py>(walk: &Walk<'_, 'py>, table: &Object<'py>, is_wanted: &[bool]) -> Vec<(usize, Hop)> {
    let wanted = (0..is_wanted.len()).filter(|at| is_wanted[*at]);
    let Ok(dict) = table.cast::<PyDict>() else { return wanted.map(|at| (at, Hop::Index(at as i64))).collect() };
    let named = names::entries(walk, dict).enumerate().filter(|(at, _)| is_wanted.get(*at) == Some(&true));
    named.map(|(at, (_, _, hop))| (at, hop())).collect()
}
