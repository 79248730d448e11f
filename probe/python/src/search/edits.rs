//! Says what `drop` or `clear` does to a part, or why it is refused. It takes what was named, and nothing in its place.

use pyo3::{
    prelude::*,
    types::{PyDict, PyString, PyType},
};
use rustc_hash::{FxHashMap, FxHashSet};
use vramscope_analysis::{
    heap::{
        Reference,
        graph::{NONE, Node},
        path::Hop,
        still_looked_up,
    },
    lookups::Name,
};
use vramscope_probe::Activity;
use vramscope_protocol::action_kind::ActionKind;

use super::{
    changes::{Change, Changes, Cut, Effect, Entry, Way},
    containers::{self, Container},
    found::Link,
    ownership::Ownership,
    raw::{self, Object},
    roots::Rooted,
    walk::Walk,
};

pub const ITERATED: &str = "A loop is iterating over this container. Try again when the loop has ended.";
const NO_CONTAINER: &str = "\
    This object is not a list, dictionary, set, deque, function cache or container of modules. Use `drop` for other \
    objects.";
const FIXED: &str =
    "This object is in a tuple, a function's variable or an object that cannot be changed from outside.";
const LIBRARYS_TABLE: &str = "A library created this container, and still needs it.";
const LIBRARYS_ENTRIES: &str =
    "This container belongs to a library, whose other state may depend on it. Give a single entry.";
const VIEW: &str = "A view cannot be detached from its graph in place.";
const IN_TRAINING: &str = "The program is running, and its model or its optimizer may still use this object.";

type EditResult<T> = Result<T, String>;

pub struct Editor<'a, 'w, 'py> {
    pub walk: &'a Walk<'w, 'py>,
    pub rooted: &'a Rooted<'py>,
    ownership: Ownership<'a, 'w, 'py>,
}

impl<'a, 'w, 'py> Editor<'a, 'w, 'py> {
    pub fn new(walk: &'a Walk<'w, 'py>, rooted: &'a Rooted<'py>) -> Self {
        Self { walk, rooted, ownership: Ownership::new(walk, rooted) }
    }

    pub fn object(&self, node: Node) -> &'a Object<'py> {
        &self.walk.objects[node as usize]
    }

    /// It is all of the part or nothing.
    pub fn plan(&self, action: ActionKind, part: &[Reference]) -> EditResult<Changes<'py>> {
        let (mut changes, mut cleared) = (Vec::new(), FxHashSet::default());
        let mut items: FxHashMap<Node, Vec<&Reference>> = FxHashMap::default();
        for reference in part {
            match (&reference.hop, action) {
                (_, ActionKind::Clear) if cleared.insert(reference.child) => changes.push(self.clear(reference.child)?),
                (_, ActionKind::Clear) => {}
                _ if reference.parent == NONE => return Err(FIXED.into()),
                (Hop::Graph, _) => changes.push(self.detach(reference)?),
                (Hop::Attribute(name), _) => changes.push(self.drop_attribute(reference, name)?),
                (Hop::Index(_) | Hop::Name(_) | Hop::Key(_) | Hop::Every | Hop::Keys, _) => {
                    self.check_item(reference)?;
                    items.entry(reference.parent).or_default().push(reference);
                }
                _ => return Err(FIXED.into()),
            }
        }
        for references in items.values() {
            changes.push(self.drop_items(references)?);
        }
        Ok(Changes(changes))
    }

    /// Whether a row may offer the edit. What is a library's private structure is edited only when its user types that.
    pub fn is_offered(&self, action: ActionKind, part: &[Reference]) -> bool {
        part.iter().all(|reference| match (&reference.hop, action) {
            (_, ActionKind::Clear) => {
                Container::of(self.walk, self.object(reference.child)).is_some_and(Container::is_cache)
                    || self.ownership.is_users(reference.child)
            }
            _ if reference.parent == NONE => false,
            _ if self.walk.link(reference.parent, reference.child).is_some() => true,
            (Hop::Attribute(name), _) => {
                self.is_served(reference.parent) || self.ownership.is_users_attribute(reference.owner, name)
            }
            _ => self.ownership.is_users(self.container_of(reference)),
        })
    }

    /// Whether it is a table of values that the user has set as attributes, as on a server's `app.state`.
    fn is_served(&self, table: Node) -> bool {
        self.rooted.models.tables.contains_key(&table) && !self.rooted.models.module_tables.contains(&table)
    }

    fn is_interrupted(&self) -> bool {
        self.walk.query.activity == Activity::Interrupted
    }

    /// `forward`, `state_dict` and an optimizer use a model's layers, weights and gradients without naming them.
    fn check_model(&self, Reference { parent, child, .. }: &Reference) -> EditResult<()> {
        let is_of_model = self.rooted.models.module_tables.contains(parent)
            || self.walk.link(*parent, *child) == Some(Link::Gradient);
        if is_of_model && self.is_interrupted() { Err(IN_TRAINING.into()) } else { Ok(()) }
    }

    /// The check on names, for an item. Only a string can be a name.
    fn check_item(&self, reference: &Reference) -> EditResult<()> {
        self.check_model(reference)?;
        match &reference.hop {
            Hop::Name(key) if self.is_interrupted() => {
                let user = self.rooted.lookups(self.walk).user_of(Name::Attribute(key));
                user.map_or(Ok(()), |code| Err(still_looked_up(code)))
            }
            _ => Ok(()),
        }
    }

    /// The same for an attribute. A program that asks for the action itself means what `del` would.
    fn check_attribute(&self, reference: &Reference, name: &str) -> EditResult<()> {
        if !self.is_interrupted() {
            return Ok(());
        }
        self.check_model(reference)?;
        let class = self.ownership.classes.of(self.walk, self.object(reference.owner));
        let user = self.rooted.lookups(self.walk).user_of(Name::Attribute(name)).or_else(|| class.user_of(name));
        user.map_or(Ok(()), |code| Err(still_looked_up(code)))
    }

    pub fn check_offload(&self, part: &[Reference]) -> EditResult<()> {
        part.iter().filter(|reference| reference.parent != NONE).try_for_each(|reference| match &reference.hop {
            Hop::Attribute(name) => self.check_attribute(reference, name),
            _ => self.check_item(reference),
        })
    }

    fn check_no_loop(&self, tables: &[Object]) -> EditResult<()> {
        let mut nodes = tables.iter().filter_map(|table| self.walk.node(table));
        if nodes.any(|table| self.rooted.is_iterated(self.walk, table)) { Err(ITERATED.into()) } else { Ok(()) }
    }

    /// A closure's variable is a cell around its value.
    fn value_of(&self, node: Node) -> Node {
        let is_cell = self.object(node).get_type().is(&self.walk.context.types.cell);
        self.walk.successors(node).next().filter(|_| is_cell).unwrap_or(node)
    }

    fn clear(&self, node: Node) -> EditResult<Change<'py>> {
        let object = self.object(self.value_of(node));
        let kind = Container::of(self.walk, object).ok_or(NO_CONTAINER)?;
        let tables = kind.tables(object);
        if !kind.is_cache() {
            self.check_no_loop(&tables)?;
        }
        let entries = tables.iter().flat_map(|table| containers::entries(self.walk, table)).collect();
        let target = tables.first().filter(|_| kind == Container::Wrapper).unwrap_or(object).clone();
        Ok(Change { way: kind.way(), effect: Effect::Emptied, target, entries })
    }

    /// The container that the user would say has the entry.
    fn container_of(&self, Reference { owner, parent, .. }: &Reference) -> Node {
        let models = &self.rooted.models;
        if models.module_tables.contains(parent) && models.owners.contains_key(owner) { *owner } else { *parent }
    }

    /// All of `references` are entries of one container.
    fn drop_items(&self, references: &[&Reference]) -> EditResult<Change<'py>> {
        let (node, table) = (self.container_of(references[0]), self.object(references[0].parent));
        let kind = Container::of(self.walk, self.object(node)).filter(|kind| !kind.is_cache()).ok_or(FIXED)?;
        self.check_no_loop(&kind.tables(self.object(node)))?;
        let entries = containers::entries(self.walk, table);
        let hops: FxHashSet<&Hop> = references.iter().map(|one| &one.hop).collect();
        let unnamed = references.iter().filter(|one| matches!(one.hop, Hop::Every | Hop::Keys));
        let unnamed: FxHashSet<Node> = unnamed.map(|one| one.child).collect();
        let children: FxHashSet<Node> = references.iter().map(|one| one.child).collect();
        let may_be_named: Vec<bool> =
            entries.iter().map(|entry| entry.cut.targets().any(|to| children.contains(&to))).collect();
        let mut named = containers::hops(self.walk, table, &may_be_named);
        named.retain(|(at, hop)| {
            hops.contains(hop)
                || hops.contains(&hop.clone().after(Some(&Hop::Attributes)))
                || entries[*at].cut.targets().any(|to| unnamed.contains(&to))
        });
        if named.len() > 1 && !self.ownership.is_users(node) {
            return Err(LIBRARYS_ENTRIES.into());
        }
        let keyed = |(at, _): (usize, Hop)| {
            let Entry { key, value, cut } = &entries[at];
            // The same object may be in another place too, which stays.
            Some(match kind {
                Container::Sequence => {
                    Entry { key: at.into_pyobject(key.py()).ok()?.into_any(), value: Some(key.clone()), cut: *cut }
                }
                _ => Entry { key: key.clone(), value: value.clone(), cut: *cut },
            })
        };
        let way = if kind == Container::Sequence { Way::RemoveAt } else { kind.way() };
        let entries = named.into_iter().filter_map(keyed).collect();
        Ok(Change { way, effect: Effect::Removed, target: self.object(node).clone(), entries })
    }

    /// The tensor keeps its values.
    fn detach(&self, Reference { parent, child, .. }: &Reference) -> EditResult<Change<'py>> {
        let is_base = |owner: &Node| self.walk.link(*owner, *parent) == Some(Link::TensorBase);
        if self.rooted.backwards.successors(*parent).iter().any(is_base) {
            return Err(VIEW.into());
        } else if self.walk.autograd_nodes.contains(parent) {
            return Err(FIXED.into());
        }
        Ok(Change { effect: Effect::Detached, ..Change::whole(Way::Detach, self.object(*parent), [(*parent, *child)]) })
    }

    fn drop_attribute(&self, reference: &Reference, name: &str) -> EditResult<Change<'py>> {
        let Reference { owner, parent, child, .. } = *reference;
        let (object, value) = (self.object(parent), self.object(child));
        let change = |way, effect, target: &Object<'py>, key| Change {
            way,
            effect,
            target: target.clone(),
            entries: vec![Entry { key, value: Some(value.clone()), cut: Cut::one(parent, child) }],
        };
        let key = PyString::new(object.py(), name).into_any();
        let link = self.walk.link(parent, child);
        if link.is_some_and(|link| link != Link::Gradient) || (name.starts_with("__") && name.ends_with("__")) {
            return Err(FIXED.into());
        }
        self.check_attribute(reference, name)?;
        if link.is_some() {
            return Ok(change(Way::DropGradient, Effect::SetNone, object, key));
        } else if self.object(owner).is_instance_of::<PyType>() {
            // A class remembers its lookups, so its dictionary must not be changed behind its back.
            return Ok(change(Way::Unbind, Effect::Deleted, self.object(owner), key));
        }
        let class = self.ownership.classes.of(self.walk, self.object(owner));
        let is_gained = class.has_gained(name);
        let is_table =
            matches!(Container::of(self.walk, value), Some(Container::Mapping | Container::Sequence | Container::Set));
        if is_table && !is_gained && !self.is_served(parent) && class.is_librarys(name) {
            return Err(LIBRARYS_TABLE.into());
        }
        let has_it = |table: &Bound<'py, PyDict>| table.get_item(name).ok().flatten().is_some_and(|own| own.is(value));
        match object.cast::<PyDict>().ok().cloned().filter(has_it).or_else(|| raw::attributes(object).filter(has_it)) {
            Some(table) => {
                self.check_no_loop(std::slice::from_ref(table.as_any()))?;
                Ok(match is_gained {
                    true => change(Way::RemoveKeys, Effect::Deleted, &table, key),
                    false => change(Way::SetNone, Effect::SetNone, &table, key),
                })
            }
            None => {
                let slot = self.walk.classes.definition(object, name).map(|(slot, _)| slot);
                let slot = slot.filter(|slot| slot.get_type().is(&self.walk.context.types.member) && class.is_users);
                Ok(change(Way::SetSlotsNone, Effect::SetNone, object, slot.ok_or(FIXED)?))
            }
        }
    }
}
