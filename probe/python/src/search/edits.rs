//! Decides how a part is dropped or cleared without breaking the code that uses it, or why it cannot be.

use std::rc::Rc;

use pyo3::{prelude::*, types::PyDict};
use rustc_hash::{FxHashMap, FxHashSet};
use vramscope_analysis::{
    heap::{
        Reference, Removal, Root,
        graph::{NONE, Node},
        path::Hop,
    },
    plans::IN_USE,
};
use vramscope_protocol::{action_kind::ActionKind, holder::HolderKind};

use super::{
    access::Access,
    bytecode::Op,
    changes::{Change, Changes, Cut, Effect, Entry, Way},
    classes::{Class, ClassCache},
    containers::{self, Container},
    raw::{self, Object},
    roots::Rooted,
    running::Code,
    walk::Walk,
};

pub const ITERATED: &str = "A loop is running over it. Ask again when that has ended.";
const NO_CONTAINER: &str = "It is no list, dictionary, set, deque, function cache or container of modules.";
const FIXED: &str = "It is in a tuple, a function's variable or an object that cannot be changed from outside.";
const IN_LIBRARY: &str = "It is inside a library, which is not seen to do without it.";
/// How many of a container's owners are asked for its names, and through how many containers around it.
const MAX_OWNERS: usize = 16;
const MAX_LEVELS: usize = 3;

type Outcome<T> = Result<T, &'static str>;

/// Whose code a root belongs to.
#[derive(Clone, Copy, PartialEq)]
enum Origin {
    User,
    /// `drop` of the whole root knows the library to fill its tables as it runs.
    RefillingLibrary,
    Library,
}

pub struct Editor<'a, 'w, 'py> {
    pub walk: &'a Walk<'w, 'py>,
    pub rooted: &'a Rooted<'py>,
    origins: Vec<Origin>,
    classes: ClassCache<'py>,
}

impl<'a, 'w, 'py> Editor<'a, 'w, 'py> {
    pub fn new(walk: &'a Walk<'w, 'py>, rooted: &'a Rooted<'py>, roots: &[Root]) -> Self {
        let origin = |root: &Root| match (root.kind, &root.binding.removal) {
            _ if root.binding.is_users => Origin::User,
            (HolderKind::Cache, _) | (_, Removal::InPlace(_)) => Origin::RefillingLibrary,
            (HolderKind::Output | HolderKind::Traceback, _) => Origin::User,
            _ => Origin::Library,
        };
        Self { walk, rooted, origins: roots.iter().map(origin).collect(), classes: ClassCache::default() }
    }

    pub fn object(&self, node: Node) -> &'a Object<'py> {
        &self.walk.objects[node as usize]
    }

    pub fn class(&self, node: Node) -> Rc<Class<'py>> {
        self.classes.of(self.walk, self.object(node))
    }

    /// It is all of the part or nothing.
    pub fn plan(&self, action: ActionKind, root: usize, part: &[Reference]) -> Outcome<Changes<'py>> {
        let origin = self.origins.get(root).copied().unwrap_or(Origin::Library);
        let (mut changes, mut cleared) = (Vec::new(), FxHashSet::default());
        let mut items: FxHashMap<Node, Vec<&Reference>> = FxHashMap::default();
        for reference in part {
            match (&reference.hop, action) {
                (_, ActionKind::Clear) if cleared.insert(reference.child) => {
                    changes.push(self.clear(reference.child, origin)?)
                }
                (_, ActionKind::Clear) => {}
                _ if reference.parent == NONE => return Err(FIXED),
                (Hop::Attribute(name), _) => changes.push(self.drop_attribute(reference, name, origin)?),
                (Hop::Index(_) | Hop::Name(_) | Hop::Key(_) | Hop::Every | Hop::Keys, _) => {
                    items.entry(reference.parent).or_default().push(reference);
                }
                _ => return Err(FIXED),
            }
        }
        for references in items.values() {
            changes.push(self.drop_items(references, origin)?);
        }
        Ok(Changes(changes))
    }

    fn clear(&self, node: Node, origin: Origin) -> Outcome<Change<'py>> {
        let object = self.object(node);
        let kind = Container::of(self.walk, object).ok_or(NO_CONTAINER)?;
        let tables = kind.tables(object);
        let of_tables = tables.iter().map(|table| containers::entries(self.walk, &self.rooted.holds, table));
        let mut entries = of_tables.reduce(|first, more| first.into_iter().chain(more).collect()).unwrap_or_default();
        let is_thinned = kind != Container::Cache && (origin != Origin::User || self.rooted.is_used[node as usize]);
        let needed = self.needed(node, kind, &entries, origin)?;
        let spares_entries = needed.iter().any(|at| !entries[*at].cut.is_empty());
        let mut places = 0..;
        entries.retain(|entry| {
            !(places.next().is_some_and(|at| needed.contains(&at)) || (is_thinned && entry.cut.is_empty()))
        });
        let effect = if is_thinned { Effect::Thinned } else { Effect::Emptied };
        Ok(Change { way: kind.way(), effect, target: object.clone(), entries, spares_entries })
    }

    /// All of `references` are entries of one container.
    fn drop_items(&self, references: &[&Reference], origin: Origin) -> Outcome<Change<'py>> {
        let Reference { owner, parent, .. } = *references[0];
        let node = if self.rooted.models.tables.contains_key(&parent) && self.rooted.models.owners.contains_key(&owner)
        {
            owner
        } else {
            parent
        };
        let kind = Container::of(self.walk, self.object(node)).filter(|kind| *kind != Container::Cache).ok_or(FIXED)?;
        let entries = containers::entries(self.walk, &self.rooted.holds, self.object(parent));
        let needed = self.needed(node, kind, &entries, origin)?;
        let hops: FxHashSet<&Hop> = references.iter().map(|one| &one.hop).collect();
        let unnamed = references.iter().filter(|one| matches!(one.hop, Hop::Every | Hop::Keys));
        let unnamed: FxHashSet<Node> = unnamed.map(|one| one.child).collect();
        let children: FxHashSet<Node> = references.iter().map(|one| one.child).collect();
        let may_be_named: Vec<bool> =
            entries.iter().map(|entry| entry.cut.targets().any(|to| children.contains(&to))).collect();
        let mut named = containers::hops(self.walk, self.object(parent), &may_be_named);
        named.retain(|(at, hop)| {
            hops.contains(hop)
                || hops.contains(&hop.clone().after(Some(&Hop::Attributes)))
                || entries[*at].cut.targets().any(|to| unnamed.contains(&to))
        });
        let count = named.len();
        named.retain(|(at, _)| !needed.contains(at));
        (!named.is_empty()).then_some(()).ok_or(IN_USE)?;
        let spares_entries = named.len() < count;
        let py = self.object(node).py();
        let keyed = |(at, _): (usize, Hop)| {
            let Entry { key, cut } = &entries[at];
            // The same object may be in another place too, which stays.
            let key =
                if kind == Container::Sequence { (at, key).into_pyobject(py).ok()?.into_any() } else { key.clone() };
            Some(Entry { key, cut: *cut })
        };
        let way = if kind == Container::Sequence { Way::RemoveAt } else { kind.way() };
        let entries = named.into_iter().filter_map(keyed).collect();
        Ok(Change { way, effect: Effect::Removed, target: self.object(node).clone(), entries, spares_entries })
    }

    /// The places of the entries that running code may be about to read. It is an error if that code counts on all of them.
    fn needed(&self, node: Node, kind: Container, entries: &[Entry<'py>], origin: Origin) -> Outcome<FxHashSet<usize>> {
        let tables = kind.tables(self.object(node));
        if kind != Container::Cache
            && tables
                .iter()
                .filter_map(|table| self.walk.node(table))
                .any(|table| self.rooted.is_iterated(self.walk, table))
        {
            return Err(ITERATED);
        }
        let is_used = self.rooted.is_used[node as usize];
        if kind == Container::Cache || (!is_used && origin != Origin::Library) {
            return Ok(FxHashSet::default());
        }
        let mut access = Access::default();
        self.gather_access(node, 0, &mut access);
        let refills = access.adds || (access.stores_items && kind.has_keys());
        let targets = || entries.iter().flat_map(|entry| entry.cut.targets());
        let has_models = targets().any(|to| self.rooted.models.owners.contains_key(&to));
        let is_model = matches!(kind, Container::ModuleMapping | Container::ModuleSequence);
        let reads = access.looks_up || access.least_length > 0 || is_model || (has_models && access.iterates);
        match () {
            _ if origin == Origin::Library && !refills => return Err(IN_LIBRARY),
            _ if !is_used => return Ok(FxHashSet::default()),
            // As an optimizer's state does. Training would go on, and come out differently.
            _ if targets().any(|to| self.rooted.models.weights.contains(&to)) => return Err(IN_USE),
            // A place in a list that was worked out a moment ago would be gone.
            _ if (reads && !refills) || (access.looks_up && !kind.has_keys()) || kind == Container::ModuleSequence => {
                return Err(IN_USE);
            }
            _ => {}
        }
        let newest = entries.len().saturating_sub(access.least_length.max(usize::from(access.looks_up)));
        let is_needed = |(at, entry): &(usize, &Entry)| {
            *at >= newest
                || (kind.has_keys()
                    && !access.fields.is_empty()
                    && raw::text(&entry.key).is_some_and(|key| access.fields.contains(&key)))
                || (access.looks_up && self.rooted.running.held.contains(&raw::address(&entry.key)))
        };
        Ok(entries.iter().enumerate().filter(is_needed).map(|(at, _)| at).collect())
    }

    /// The object whose `__dict__` or table this is, or else the object itself.
    fn owner_of(&self, node: Node) -> Node {
        let has_it = |parent: &&Node| {
            let own = raw::attributes(self.object(**parent)).and_then(|own| self.walk.node(&own));
            own == Some(node) || self.rooted.models.tables.contains_key(&node)
        };
        let parents = self.rooted.backwards.successors(node).iter().take(MAX_OWNERS);
        let parent = parents.filter(|_| self.object(node).is_instance_of::<PyDict>()).find(has_it);
        parent.map_or(node, |parent| {
            if self.rooted.models.tables.contains_key(&node) { self.owner_of(*parent) } else { *parent }
        })
    }

    /// Adds what code does with the object under each of its names or, past `levels` subscripts, with its items.
    fn gather_access(&self, node: Node, levels: usize, access: &mut Access) {
        let local = |hop: &Hop| if let Hop::Local { name, .. } = hop { Some(name.clone()) } else { None };
        let mut names: Vec<(String, Option<Node>)> = self
            .walk
            .locals
            .iter()
            .filter(|one| one.node == node)
            .filter_map(|one| Some((local(&one.hop)?, None)))
            .collect();
        for parent in self.rooted.backwards.successors(node).iter().take(MAX_OWNERS) {
            let owner = self.owner_of(*parent);
            let is_namespace = self.walk.namespaces.contains_key(parent);
            for (_, hop) in self.walk.name_references(*parent, &[node]) {
                match hop {
                    Hop::Name(name) if is_namespace => names.push((name, None)),
                    Hop::Attribute(name) => names.push((name, Some(owner))),
                    Hop::Name(name) if owner != *parent => names.push((name, Some(owner))),
                    Hop::Local { name, .. } => names.push((name, None)),
                    Hop::Index(_) | Hop::Name(_) | Hop::Key(_) if levels < MAX_LEVELS => {
                        self.gather_access(owner, levels + 1, access)
                    }
                    Hop::Hidden => names.extend(self.closure_names(*parent).map(|name| (name, None))),
                    _ => {}
                }
            }
        }
        for (name, owner) in names.into_iter().collect::<FxHashSet<_>>() {
            for code in self.mentioning(&name, owner) {
                let is_load = |(_, op): &(usize, &Op)| matches!(op, Op::Global(own) | Op::Attribute(own) | Op::Local(own) if *own == name);
                for (at, _) in code.remaining(self.walk.context).filter(is_load) {
                    access.follow(self.walk.context, code.instructions(self.walk.context), at, levels);
                }
            }
        }
    }

    /// The names under which functions have this cell.
    fn closure_names(&self, cell: Node) -> impl Iterator<Item = String> {
        let parents = |node: Node| self.rooted.backwards.successors(node).iter().copied().take(MAX_OWNERS);
        parents(cell).flat_map(move |cells| parents(cells).map(move |function| (function, cells))).filter_map(
            move |(function, cells)| {
                let closure = self.walk.name_references(function, &[cells]).pop()?.1;
                match self.walk.name_references(cells, &[cell]).pop()?.1.after(Some(&closure)) {
                    Hop::Local { name, .. } => Some(name),
                    _ => None,
                }
            },
        )
    }

    /// The running code that has this name, and the methods of its owner that do.
    fn mentioning(&self, name: &str, owner: Option<Node>) -> Vec<Rc<Code<'py>>> {
        let mut codes = self.rooted.running.mentioning(name).to_vec();
        if let Some(class) = owner.map(|owner| self.class(owner)) {
            codes.extend(class.mentioning(name).cloned());
        }
        codes
    }

    /// Whether running code would fail, or give another result, without the attribute.
    fn is_attribute_in_use(&self, reference: &Reference, name: &str, is_gained: bool) -> bool {
        if !self.rooted.is_used[reference.owner as usize] {
            return false;
        }
        let codes = self.mentioning(name, Some(reference.owner));
        let has = |wanted: &Op| codes.iter().any(|code| code.remaining(self.walk.context).any(|(_, op)| op == wanted));
        let (is_loaded, is_looked_for) = (has(&Op::Attribute(name.into())), has(&Op::Text(name.into())));
        let is_weight = self.rooted.models.tables.contains_key(&reference.parent)
            && self.rooted.models.owners.contains_key(&reference.owner);
        match is_gained {
            _ if is_weight => true,
            // Code that asks `hasattr` first makes it again, unless it is between the two now.
            true => is_loaded && (!is_looked_for || self.rooted.running.frame_words.contains(name)),
            false => is_loaded || is_looked_for || !self.class(reference.owner).is_users,
        }
    }

    fn drop_attribute(&self, reference: &Reference, name: &str, origin: Origin) -> Outcome<Change<'py>> {
        let Reference { owner, parent, child, .. } = *reference;
        let change = |way, effect, target: &Object<'py>, key| Change {
            way,
            effect,
            target: target.clone(),
            entries: vec![Entry { key, cut: Cut::new(Some(parent), [Some(child), None, None]) }],
            spares_entries: false,
        };
        let (object, value) = (self.object(parent), self.object(child));
        if self.walk.link(parent, child).is_some() {
            return match (name, self.rooted.is_used[parent as usize]) {
                ("grad", false) => Ok(change(Way::DropGradient, Effect::SetNone, object, value.clone())),
                ("grad", true) => Err(IN_USE),
                _ => Err(FIXED),
            };
        }
        let class = self.class(owner);
        let is_gained = class.has_gained(self.walk, name);
        let is_in_use = self.is_attribute_in_use(reference, name, is_gained);
        let kind = Container::of(self.walk, value);
        let is_librarys_table = !is_gained
            && !class.is_users
            && !class.may_set_any
            && matches!(kind, Some(Container::Mapping | Container::Sequence | Container::Set));
        match () {
            _ if kind.is_some() && (is_in_use || is_librarys_table || origin != Origin::User) => {
                return self.clear(child, origin);
            }
            _ if is_in_use => return Err(IN_USE),
            _ if origin != Origin::User => return Err(IN_LIBRARY),
            _ if name.starts_with("__") && name.ends_with("__") => return Err(FIXED),
            _ => {}
        }
        let has_it = |table: &Bound<'py, PyDict>| table.get_item(name).ok().flatten().is_some_and(|own| own.is(value));
        let table =
            object.cast::<PyDict>().ok().cloned().filter(has_it).or_else(|| raw::attributes(object).filter(has_it));
        let key = pyo3::types::PyString::new(object.py(), name).into_any();
        match table {
            Some(table) if self.walk.node(&table).is_some_and(|table| self.rooted.is_iterated(self.walk, table)) => {
                Err(ITERATED)
            }
            Some(table) if is_gained => Ok(change(Way::RemoveKeys, Effect::Deleted, &table, key)),
            Some(table) => Ok(change(Way::SetNone, Effect::SetNone, &table, key)),
            None => {
                let own = |base: Object<'py>| self.walk.classes.dict(&base)?.get_item(name).ok()?;
                let slot =
                    self.walk.classes.mro.get(object.get_type().as_any()).iter().flat_map(raw::items).find_map(own);
                let slot = slot.filter(|slot| slot.get_type().is(&self.walk.context.types.member) && class.is_users);
                Ok(change(Way::SetSlotsNone, Effect::SetNone, object, slot.ok_or(FIXED)?))
            }
        }
    }
}
