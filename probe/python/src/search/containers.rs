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
const WRAPPERS: [&str; 4] = ["WeakKeyDictionary", "WeakValueDictionary", "WeakIdKeyDictionary", "UserDict"];

#[derive(Clone, Copy, PartialEq)]
pub enum Container {
    Mapping,
    Sequence,
    Set,
    Cache,
    /// The cache of a library's cached function.
    LibraryCache,
    /// A mapping that only passes its entries on to a dictionary, as a weak one does.
    Wrapper,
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
            _ if walk.context.caches.iter().any(|(_, cache)| cache.is(object)) => return Some(Self::LibraryCache),
            _ if object.is_instance_of::<PyDict>() => Self::Mapping,
            _ if object.is_instance_of::<PyList>() || object.get_type().is(&types.deque) => Self::Sequence,
            _ if object.is_instance_of::<PySet>() => Self::Set,
            _ => {
                let is_plain = |name| {
                    walk.classes
                        .definition(object, name)
                        .is_some_and(|(_, class)| WRAPPERS.contains(&&*walk.classes.name(&class)))
                };
                return (is_plain("__setitem__") && is_plain("__delitem__")).then_some(Self::Wrapper);
            }
        };
        let overrides = |base: Object<'py>| {
            let methods =
                walk.classes.dict(&base).into_iter().flat_map(|own| CHANGING_METHODS.map(|name| own.get_item(name)));
            methods.flatten().flatten().any(|method| method.get_type().is(&types.function))
        };
        (!walk.classes.bases_of(object).into_iter().any(overrides)).then_some(builtin)
    }

    pub fn way(self) -> Way {
        match self {
            Self::Mapping | Self::Wrapper => Way::RemoveKeys,
            Self::LibraryCache => Way::CallClear,
            Self::Sequence | Self::Set => Way::RemoveItems,
            Self::Cache => Way::ClearCache,
            Self::ModuleMapping | Self::ModuleSequence => Way::RemoveMembers,
        }
    }

    /// Whether it is emptied by one call, and has no entries that could be named.
    pub fn is_cache(self) -> bool {
        matches!(self, Self::Cache | Self::LibraryCache)
    }

    /// The objects that have the entries. A loop over one of them must not see it change.
    pub fn tables<'py>(self, object: &Object<'py>) -> Vec<Object<'py>> {
        match self {
            Self::ModuleMapping | Self::ModuleSequence => {
                let table = |name| raw::attributes(object)?.get_item(name).ok()?;
                MODULE_TABLES.into_iter().filter(|name| *name != "_buffers").filter_map(table).collect()
            }
            Self::Wrapper => raw::attributes(object).and_then(|own| own.get_item("data").ok()?).into_iter().collect(),
            _ => vec![object.clone()],
        }
    }
}

/// The entries of one table, oldest first.
pub fn entries<'py>(walk: &Walk<'_, 'py>, table: &Object<'py>) -> Vec<Entry<'py>> {
    let from = walk.node(table);
    if let Ok(dict) = table.cast::<PyDict>() {
        // An ordered dictionary reports each key a second time, for its list of them.
        let is_ordered = walk.context.types.mappings.get(1).is_some_and(|ordered| raw::is_a(table, ordered));
        let entry = |(key, value): (Object<'py>, Object<'py>)| {
            let by_key = walk.node(&key);
            Entry {
                cut: Cut::new(from, [walk.node(&value), by_key, by_key.filter(|_| is_ordered)]),
                key,
                value: Some(value),
            }
        };
        return dict.iter().map(entry).collect();
    }
    let entry =
        |item: Object<'py>| Entry { cut: Cut::new(from, [walk.node(&item), None, None]), key: item, value: None };
    if table.is_instance_of::<PyList>() {
        return raw::items(table).map(entry).collect();
    }
    let is_librarys_cache = Container::of(walk, table) == Some(Container::LibraryCache);
    let own = raw::attributes(table).filter(|_| !is_librarys_cache);
    let wrapped = own.as_ref().and_then(|own| own.get_item("__wrapped__").ok()?);
    let is_entry = |one: &Object<'py>| {
        !one.is(table.get_type())
            && own.as_ref().is_none_or(|own| !own.is(one))
            && wrapped.as_ref().is_none_or(|it| !it.is(one))
    };
    raw::referents(table).into_iter().filter(is_entry).map(entry).collect()
}

/// The hop of each of those entries for which `is_wanted` holds, with its place.
pub fn hops<'py>(walk: &Walk<'_, 'py>, table: &Object<'py>, is_wanted: &[bool]) -> Vec<(usize, Hop)> {
    let wanted = (0..is_wanted.len()).filter(|at| is_wanted[*at]);
    let Ok(dict) = table.cast::<PyDict>() else { return wanted.map(|at| (at, Hop::Index(at as i64))).collect() };
    let named = dict.iter().enumerate().filter(|(at, _)| is_wanted.get(*at) == Some(&true));
    named.map(|(at, (key, _))| (at, names::key_hop(walk, &key))).collect()
}
