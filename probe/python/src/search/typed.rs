//! Follows a typed name on the objects themselves, as Python would, where the graph of holders has no such path.
//!
//! That graph stops at modules and classes, and has no weak references. This finds the way back into it, or says whether
//! the name is missing or only holds no memory. It runs no property and no `__getattr__`.

use pyo3::{
    prelude::*,
    types::{PyDict, PyList, PyModule, PyTuple, PyType},
};
use vramscope_analysis::heap::{
    Heap, missing, not_found,
    parts::{Accessor, Found, Resolver, parse, split_word, tidy},
    path::Hop,
};
use vramscope_protocol::{holder_id::HolderId, problem::Result, text::clip};

use super::{
    code,
    models::{MODULE_TABLES, served_table},
    names::key_hop,
    raw::{self, Object},
    roots::Rooted,
    walk::Walk,
};

enum Next<'py> {
    /// With the dictionary that has it, where that is a module's or a class's.
    Value(Object<'py>, Option<Bound<'py, PyDict>>),
    /// The graph has it from this object on, under this step.
    Renamed(Object<'py>, Accessor),
    Missing,
    Computed,
    Unknown,
}

pub struct Follower<'a, 'w, 'py> {
    pub walk: &'a Walk<'w, 'py>,
    pub rooted: &'a Rooted<'py>,
    pub heap: &'a Heap,
    pub resolver: &'a Resolver<'a>,
}

impl<'py> Follower<'_, '_, 'py> {
    pub fn find(&self, typed: &str) -> Result<Found> {
        let text = tidy(typed)?;
        let id = HolderId::from(&*text);
        let text = id.key().filter(|_| matches!(id, HolderId::Variable(_) | HolderId::Global(_))).unwrap_or(&text);
        let (word, rest) = split_word(text);
        let steps = parse(rest).map_err(|_| not_found(typed))?;
        let (mut next, shown) = (self.variable(word).ok_or_else(|| not_found(typed))?, clip(typed, 80));
        let mut name = word.to_owned();
        for at in 0..=steps.len() {
            let object = match next {
                Next::Value(object, namespace) => {
                    let root = self.root_of(&object, namespace.as_ref(), &name);
                    if let Some(found) = root.and_then(|root| self.resolver.follow(root, &steps[at..])) {
                        return Ok(found);
                    }
                    raw::weak_target(&object).unwrap_or(object)
                }
                Next::Renamed(owner, step) => {
                    let renamed = [&[step], &steps[at..]].concat();
                    return self.follow_from(&owner, &renamed).ok_or_else(|| not_found(typed));
                }
                Next::Missing => return Err(missing(&format!("{shown:?} was not found: there is no {name:?} there."))),
                Next::Computed => {
                    let why = "is computed by a property or a method, which vramscope does not run";
                    return Err(missing(&format!(
                        "In {shown:?}, {name:?} {why}. Give the attribute that stores the value."
                    )));
                }
                Next::Unknown => return Err(not_found(typed)),
            };
            let Some(step) = steps.get(at) else {
                let holds = self.walk.node(&object).is_some_and(|node| self.rooted.holds[node as usize]);
                return Err(missing(&match holds {
                    true => format!("{shown:?} does not keep its memory alive. Give the holder that does."),
                    false => format!("{shown:?} holds no memory on this device."),
                }));
            };
            if let Some(found) = self.follow_from(&object, &steps[at..]) {
                return Ok(found);
            }
            (next, name) = match step {
                Accessor::Attribute(name) => (self.attribute(&object, name), name.clone()),
                Accessor::Name(key) | Accessor::Key(key) => (self.item(&object, step), key.clone()),
                Accessor::Index(index) => (self.item(&object, step), index.to_string()),
                _ => (Next::Unknown, String::new()),
            };
        }
        Err(not_found(typed))
    }

    /// The notebook's or the script's, a running function's, one of the user's modules', or a module itself.
    fn variable(&self, name: &str) -> Option<Next<'py>> {
        let (walk, context) = (self.walk, self.walk.context);
        let of = |dict: &Bound<'py, PyDict>| Some(Next::Value(dict.get_item(name).ok()??, Some(dict.clone())));
        let is_named = |hop: &Hop| matches!(hop, Hop::Local { name: own, .. } if own == name);
        let local = || walk.locals.iter().find(|local| local.is_users && is_named(&local.hop));
        let mut modules =
            walk.namespaces.values().filter(|it| it.class.is_none() && it.module.is_some() && it.is_users(context));
        (of(&context.variables))
            .or_else(|| Some(Next::Value(walk.objects[local()?.node as usize].clone(), None)))
            .or_else(|| modules.find_map(|namespace| of(&namespace.dict)))
            .or_else(|| of(&context.modules))
    }

    /// The root that this name in this namespace is, or the one that this function's cache is.
    fn root_of(&self, object: &Object<'py>, namespace: Option<&Bound<'py, PyDict>>, name: &str) -> Option<usize> {
        let (node, parent) = (self.walk.node(object)?, namespace.and_then(|dict| self.walk.node(dict)));
        self.rooted.slots.iter().position(|slots| {
            slots.iter().filter(|slot| slot.value == node).any(|slot| match &slot.key {
                Some(key) => Some(slot.parent) == parent && raw::text(key).as_deref() == Some(name),
                None => true,
            })
        })
    }

    fn follow_from(&self, object: &Object<'py>, steps: &[Accessor]) -> Option<Found> {
        let node = self.walk.node(object).filter(|node| self.rooted.holds[*node as usize])?;
        let leads = self.rooted.leading_to(&[node], &Default::default());
        let root = self.heap.roots.iter().position(|root| root.entries.iter().any(|(_, to)| leads[*to as usize]))?;
        self.resolver.follow_from(root, node, steps)
    }

    fn attribute(&self, object: &Object<'py>, name: &str) -> Next<'py> {
        let (walk, types) = (self.walk, &self.walk.context.types);
        let in_class = |class: &Object<'py>| {
            let dict = walk.classes.dict(class)?;
            let value = dict.get_item(name).ok()??;
            Some(match walk.node(&dict).is_some_and(|node| walk.namespaces.contains_key(&node)) {
                true => Next::Value(value, Some(dict)),
                false => Next::Renamed(class.clone(), Accessor::Attribute(name.into())),
            })
        };
        if object.is_instance_of::<PyType>() {
            let bases = walk.classes.mro.get(object);
            return bases.iter().flat_map(raw::items).find_map(|base| in_class(&base)).unwrap_or(Next::Missing);
        }
        if let Some(property) = walk.property(object, name) {
            let stored = self.behind(&property).map(Accessor::Attribute);
            return stored.map_or(Next::Computed, |stored| Next::Renamed(object.clone(), stored));
        } else if let Some(value) = walk.own_attribute(object, name) {
            return Next::Value(value, raw::attributes(object).filter(|_| object.is_instance_of::<PyModule>()));
        }
        let fields = walk.classes.definition(object, "_fields").filter(|_| object.is_instance_of::<PyTuple>());
        let is_named = |field: Object| raw::text(&field).as_deref() == Some(name);
        if let Some(at) = fields.and_then(|(fields, _)| raw::items(&fields).position(is_named)) {
            return Next::Renamed(object.clone(), Accessor::Index(at as i64));
        }
        match walk.classes.definition(object, name) {
            Some((slot, _)) if slot.get_type().is(&types.member) => Next::Missing,
            Some((value, _)) if walk.classes.definition(&value, "__set__").is_some() => Next::Computed,
            Some((_, class)) => in_class(&class).unwrap_or(Next::Unknown),
            None => match self.tables_of(object).into_iter().find_map(|table| table.get_item(name).ok()?) {
                Some(value) => Next::Value(value, None),
                None if self.tables_of(object).is_empty()
                    && walk.classes.definition(object, "__getattr__").is_some() =>
                {
                    Next::Computed
                }
                None => Next::Missing,
            },
        }
    }

    /// The attribute that a property does nothing but return.
    fn behind(&self, property: &Object<'py>) -> Option<String> {
        let getter = property.getattr("fget").ok().filter(|it| it.get_type().is(&self.walk.context.types.function))?;
        let code = getter.getattr("__code__").ok()?;
        code::texts(&code, "co_names")
            .into_iter()
            .next()
            .filter(|_| code::bytes(&code, "co_code") == self.walk.context.plain_getter)
    }

    /// The dictionaries from which the object serves attributes or items.
    fn tables_of(&self, object: &Object<'py>) -> Vec<Bound<'py, PyDict>> {
        let is_module = self.walk.context.model_types.as_ref().is_some_and(|types| raw::is_a(object, &types.module));
        let names = match is_module {
            true => MODULE_TABLES.map(String::from).into(),
            false => Vec::from_iter(served_table(self.walk, object).map(|(name, _)| name)),
        };
        names.iter().filter_map(|name| self.walk.own_attribute(object, name)?.cast_into().ok()).collect()
    }

    fn item(&self, object: &Object<'py>, step: &Accessor) -> Next<'py> {
        let walk = self.walk;
        let is_deque = object.get_type().is(&walk.context.types.deque);
        if object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>() || is_deque {
            let Accessor::Index(index) = step else { return Next::Missing };
            let length = if is_deque { object.len().unwrap_or(0) } else { raw::items(object).count() };
            let at = usize::try_from(if *index < 0 { length as i64 + index } else { *index }).ok();
            let item = at.and_then(|at| if is_deque { object.get_item(at).ok() } else { raw::items(object).nth(at) });
            return item.map_or(Next::Missing, |item| Next::Value(item, None));
        }
        let tables = object.cast::<PyDict>().map_or_else(|_| self.tables_of(object), |dict| vec![dict.clone()]);
        if tables.is_empty() {
            return if walk.classes.definition(object, "__getitem__").is_some() {
                Next::Computed
            } else {
                Next::Missing
            };
        }
        let is_named = |key: &Object<'py>| {
            let hop = key_hop(walk, key);
            step.matches(&hop) || step.matches(&hop.after(Some(&Hop::Attributes)))
        };
        if let Some((_, value)) = tables.iter().flatten().find(|(key, _)| is_named(key)) {
            // A weak dictionary's value is behind a weak reference.
            return Next::Value(
                raw::weak_target(&value).filter(|_| !object.is_instance_of::<PyDict>()).unwrap_or(value),
                None,
            );
        }
        // A `Sequential` counts its layers, also where they have names.
        let is_counted = walk.classes.bases_of(object).iter().any(|base| walk.classes.name(base) == "Sequential");
        let layers = walk.own_attribute(object, "_modules").and_then(|table| table.cast_into::<PyDict>().ok());
        if let (Accessor::Index(index), Some(layers)) = (step, layers.filter(|_| is_counted)) {
            let at = usize::try_from(if *index < 0 { layers.len() as i64 + index } else { *index }).ok();
            let name = at.and_then(|at| raw::text(&layers.iter().nth(at)?.0));
            return name.map_or(Next::Missing, |name| Next::Renamed(object.clone(), Accessor::Attribute(name)));
        }
        // A bare word may be a variable whose value is the key, as in `cache[model]`.
        let Some(Next::Value(wanted, _)) = (if let Accessor::Name(word) = step { self.variable(word) } else { None })
        else {
            return Next::Missing;
        };
        let key = tables
            .iter()
            .flatten()
            .map(|(key, _)| key)
            .find(|key| raw::weak_target(key).as_ref().unwrap_or(key).is(&wanted));
        match key.map(|key| key_hop(walk, &key)) {
            Some(Hop::Key(key)) => Next::Renamed(object.clone(), Accessor::Key(key.replace(' ', ""))),
            _ => Next::Missing,
        }
    }
}
