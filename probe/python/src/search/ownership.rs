//! Tells the user's containers from a library's private ones, whose other state has to agree with their entries.

use std::cell::RefCell;

use pyo3::{
    prelude::*,
    types::{PyDict, PyFrozenSet, PyTuple},
};
use rustc_hash::FxHashMap;
use vramscope_analysis::heap::{graph::Node, is_hook_table, path::Hop};

use super::{
    classes::ClassCache,
    code::globals_of,
    containers::Container,
    modules::is_users_module,
    raw::{self, Object},
    roots::Rooted,
    walk::Walk,
};

/// How many of an object's owners are asked, and through how many containers around it.
const MAX_OWNERS: usize = 16;
const MAX_LEVELS: usize = 6;

pub struct Ownership<'a, 'w, 'py> {
    walk: &'a Walk<'w, 'py>,
    rooted: &'a Rooted<'py>,
    pub classes: ClassCache,
    known: RefCell<FxHashMap<Node, bool>>,
}

impl<'a, 'w, 'py> Ownership<'a, 'w, 'py> {
    pub fn new(walk: &'a Walk<'w, 'py>, rooted: &'a Rooted<'py>) -> Self {
        Self { walk, rooted, classes: ClassCache::default(), known: RefCell::default() }
    }

    fn object(&self, node: Node) -> &'a Object<'py> {
        &self.walk.objects[node as usize]
    }

    fn owners(&self, node: Node) -> impl Iterator<Item = Node> {
        self.rooted.backwards.successors(node).iter().copied().take(MAX_OWNERS)
    }

    /// Removing a module's hook from its table is all that the hook's own handle does.
    pub fn is_users_attribute(&self, owner: Node, name: &str) -> bool {
        (is_hook_table(name) && self.rooted.models.owners.contains_key(&owner))
            || !self.classes.of(self.walk, self.object(owner)).is_librarys(name)
    }

    /// Whether some name of the user's leads to the object through nothing but plain containers.
    pub fn is_users(&self, node: Node) -> bool {
        self.is_users_within(node, MAX_LEVELS)
    }

    fn is_users_within(&self, node: Node, levels: usize) -> bool {
        if let Some(known) = self.known.borrow().get(&node) {
            return *known;
        }
        let is_users = self.walk.locals.iter().any(|local| local.node == node && local.is_users)
            || (levels > 0 && self.owners(node).any(|owner| self.has_it_for_user(owner, node, levels - 1)));
        self.known.borrow_mut().insert(node, is_users);
        is_users
    }

    /// The object whose `__dict__` this is.
    fn instance_of(&self, dict: Node) -> Option<Node> {
        let has_it = |owner: &Node| raw::attributes(self.object(*owner)).is_some_and(|own| own.is(self.object(dict)));
        self.owners(dict).filter(|_| self.object(dict).is_exact_instance_of::<PyDict>()).find(has_it)
    }

    fn has_it_for_user(&self, parent: Node, child: Node, levels: usize) -> bool {
        let (walk, types, object) = (self.walk, &self.walk.context.types, self.object(parent));
        let is_users_code =
            |owner: &Object<'py>, field| globals_of(owner, field).is_some_and(|it| is_users_module(walk.context, &it));
        let kind = object.get_type();
        if let Some(namespace) = walk.namespaces.get(&parent) {
            return namespace.is_users(walk.context);
        } else if kind.is(&types.function) {
            return is_users_code(object, "__globals__");
        } else if kind.is(&types.frame) {
            return is_users_code(object, "f_globals");
        } else if let Some(field) = types.frame_attribute(object) {
            return object.getattr(field).is_ok_and(|frame| is_users_code(&frame, "f_globals"));
        }
        let models = &self.rooted.models;
        let is_plain = object.is_instance_of::<PyTuple>()
            || object.is_instance_of::<PyFrozenSet>()
            || kind.is(&types.cell)
            || kind.is(&types.local)
            || Container::of(walk, object).is_some_and(|kind| !kind.is_cache());
        let owner = match self.instance_of(parent) {
            Some(instance) => instance,
            // A module serves its layers as attributes. Any other object that serves a table has the user's values in it.
            None if models.module_tables.contains(&parent) => {
                let module = self.owners(parent).find_map(|owner| models.owners.get(&owner));
                let Some(module) = module else { return false };
                *module
            }
            None if models.tables.contains_key(&parent) => return true,
            None if is_plain => return self.is_users_within(parent, levels),
            None => parent,
        };
        if Container::of(walk, self.object(owner)).is_some_and(|kind| !kind.is_cache()) {
            return self.is_users_within(owner, levels);
        }
        let is_served = matches!(models.tables.get(&child), Some(Hop::Table { has_attributes: true, .. }));
        let names = walk.name_references(parent, &[child]).into_iter().filter_map(|(_, hop)| match hop {
            Hop::Attribute(name) | Hop::Name(name) => Some(name),
            _ => None,
        });
        (is_served && !models.module_tables.contains(&child))
            || names.into_iter().any(|name| self.is_users_attribute(owner, &name))
    }
}
