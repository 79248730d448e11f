//! Decides how a named holder lets go without breaking the code that uses its name.
//!
//! A name of the user's that no code needs is deleted. Otherwise the name stays, and its memory must all be in places
//! that the program fills as it runs: a table, a function's cache, an error's traceback. If not, nothing is offered.

use pyo3::{
    exceptions::PyBaseException,
    prelude::*,
    types::{PyDict, PyList, PySet, PyTuple},
};
use rustc_hash::{FxHashMap, FxHashSet};
use vramscope_analysis::heap::{Removal, Root, graph::Node};
use vramscope_protocol::holder::HolderKind;

use super::{
    modules,
    raw::{self, Getter, Object},
    usage::{self, Name, Usage},
    walk::Walk,
};

/// A name in a dictionary or a class that makes up a holder, or a function's cache, which has no key.
pub struct Slot<'py> {
    pub container: Object<'py>,
    pub key: Option<Object<'py>>,
    pub value: Node,
    /// The globals of the module that it belongs to.
    pub module: Option<Bound<'py, PyDict>>,
}

/// The functions of `vramscope._release` that take something out of a value.
#[derive(Clone, Copy, PartialEq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Method {
    RemoveKeys,
    RemoveItems,
    ClearCache,
    CutTraceback,
}

pub struct Cut<'py> {
    pub method: Method,
    pub container: Node,
    /// The keys or items to remove, each with the objects through which it holds memory. One may be there twice.
    pub entries: Vec<(Object<'py>, [Node; 2])>,
}

/// Sets `is_users` and `removal` for each variable and global. Returns the cuts of those that let go in place.
pub fn choose_removals<'py>(
    walk: &Walk<'_, 'py>,
    all_roots: &mut [Root],
    slots: &[Vec<Slot<'py>>],
    holds: &[bool],
) -> FxHashMap<usize, Vec<Cut<'py>>> {
    let mut in_place = FxHashMap::default();
    let (mut roots, mut names) = (Vec::new(), Vec::new());
    for (at, root) in all_roots.iter_mut().enumerate() {
        let is_variable = root.kind == HolderKind::Variable;
        let Some(slot) = slots[at].first().filter(|_| is_variable || root.kind == HolderKind::Global) else {
            continue;
        };
        root.binding.is_users = slot.module.as_ref().is_none_or(|own| modules::is_users_module(walk.context, own));
        let value = walk.objects[slot.value as usize].clone();
        let text = slot.key.as_ref().and_then(raw::text).unwrap_or_default();
        // Unless running code uses it, a variable that is no container is deleted, as `del` would.
        if root.binding.is_in_use || !is_variable || container_method(walk, &value).is_some() {
            let package = slot.module.as_ref().filter(|_| !is_variable).and_then(modules::package_of);
            names.push(Name { text, value, package });
            roots.push(at);
        }
    }
    for (at, usage) in roots.into_iter().zip(usage::of_names(walk, &names)) {
        let (root, slot) = (&all_roots[at], &slots[at][0]);
        let is_unused = root.binding.is_users && usage.is_none();
        let is_variable = root.kind == HolderKind::Variable;
        let mut finder = Finder { walk, holds, seen: FxHashSet::default(), cuts: Vec::new() };
        // Nothing reads an unused container, so it can lose any entry. Later cells may still fill it.
        let may_cut = !is_variable || container_method(walk, &walk.objects[slot.value as usize]).is_some();
        let found = (may_cut && (!is_unused || !is_variable))
            .then(|| finder.cut(slot.value, usage.as_ref(), is_unused))
            .flatten();
        let cuts = finder.cuts;
        let removal = match found {
            Some(()) if !cuts.is_empty() => Removal::InPlace(describe(walk, &root.id, &root.name, &cuts)),
            _ if root.binding.is_in_use => Removal::Unsafe,
            _ if is_variable || (is_unused && is_plain_data(walk, slot)) => Removal::Whole,
            _ => Removal::Unsafe,
        };
        if matches!(removal, Removal::InPlace(_)) {
            in_place.insert(at, cuts);
        }
        all_roots[at].binding.removal = removal;
    }
    in_place
}

/// False for what is used without its name being loaded: a method, or an attribute that a base class may read.
fn is_plain_data<'py>(walk: &Walk<'_, 'py>, slot: &Slot<'py>) -> bool {
    let kind = walk.objects[slot.value as usize].get_type();
    let bases = |class: &Object<'py>| walk.classes.mro.get(class).iter().flat_map(raw::items).collect::<Vec<_>>();
    let binds =
        |class: &Object<'py>| walk.classes.dict(class).is_some_and(|own| own.contains("__get__").unwrap_or(true));
    let has_base = !slot.container.is_instance_of::<PyDict>() && bases(&slot.container).len() > 2;
    !has_base && !bases(kind.as_any()).iter().any(binds)
}

fn describe(walk: &Walk, id: &str, name: &str, cuts: &[Cut]) -> String {
    let has = |method| cuts.iter().any(|cut| cut.method == method);
    match walk.context.library_losses.get(id) {
        Some(what) => what.clone(),
        None if has(Method::RemoveKeys) || has(Method::RemoveItems) => {
            format!("the entries of {name} that hold memory")
        }
        None if has(Method::ClearCache) => format!("the cached results of {name}"),
        None => format!("the traceback of {name}"),
    }
}

/// By the exact type: a subclass may keep more state that has to agree with its entries.
pub fn container_method(walk: &Walk, object: &Object) -> Option<Method> {
    let (types, kind) = (&walk.context.types, object.get_type());
    let is_collection = object.is_exact_instance_of::<PyList>() || object.is_exact_instance_of::<PySet>();
    match () {
        _ if types.mappings.iter().any(|mapping| kind.is(mapping)) => Some(Method::RemoveKeys),
        _ if is_collection || kind.is(&types.deque) => Some(Method::RemoveItems),
        _ => None,
    }
}

struct Finder<'a, 'w, 'py> {
    walk: &'a Walk<'w, 'py>,
    holds: &'a [bool],
    seen: FxHashSet<Node>,
    cuts: Vec<Cut<'py>>,
}

/// A table inside a closure inside a decorator is as deep as real code goes. The limit keeps the stack small.
const MAX_VISITS: usize = 256;

impl<'py> Finder<'_, '_, 'py> {
    fn holding(&self, object: &Object<'py>) -> Option<Node> {
        self.walk.node(object).filter(|node| self.holds[*node as usize])
    }

    fn cut_each(&mut self, objects: Vec<Object<'py>>, usage: Option<&Usage>, is_unused: bool) -> Option<()> {
        let nodes: Vec<Node> = objects.iter().filter_map(|object| self.holding(object)).collect();
        nodes.into_iter().try_for_each(|node| self.cut(node, usage, is_unused))
    }

    /// Finds the cuts after which `node` holds no memory. `None` if there is a part that cannot safely go.
    fn cut(&mut self, node: Node, usage: Option<&Usage>, is_unused: bool) -> Option<()> {
        if !self.seen.insert(node) {
            return Some(());
        }
        (self.seen.len() <= MAX_VISITS).then_some(())?;
        let (walk, types) = (self.walk, &self.walk.context.types);
        let object = &walk.objects[node as usize];
        let kind = object.get_type();
        let values = |dict: Option<Bound<'py, PyDict>>| dict.into_iter().flatten().map(|(_, value)| value);
        if let Some(method) = container_method(walk, object) {
            self.cut_container(node, method, usage, is_unused)
        } else if kind.is(&types.cache) {
            self.cuts.push(Cut { method: Method::ClearCache, container: node, entries: Vec::new() });
            self.cut_each(values(raw::attributes(object)).collect(), None, false)
        } else if kind.is(&types.function) {
            let keywords = object.getattr("__kwdefaults__").ok().and_then(|found| found.cast_into().ok());
            let tuples = ["__closure__", "__defaults__"].into_iter().filter_map(|name| object.getattr(name).ok());
            let parts = tuples.chain(values(keywords)).chain(values(raw::attributes(object)));
            self.cut_each(parts.collect(), Some(&Usage::of(walk.context, object)), false)
        } else if object.is_exact_instance_of::<PyTuple>() || types.wrappers.iter().any(|wrapper| kind.is(wrapper)) {
            // A wrapper's own dictionary has copies of its function's attributes.
            let own = raw::attributes(object);
            let parts = raw::referents(object).into_iter().filter(|part| own.as_ref().is_none_or(|own| !own.is(part)));
            self.cut_each(parts.chain(values(own.clone())).collect(), usage, is_unused)
        } else if object.is_instance_of::<PyBaseException>() {
            self.cut_error(node)
        } else if types.weak_mapping.as_ref().is_some_and(|weak| kind.is(weak)) {
            let table = raw::attributes(object)?.get_item("data").ok()??;
            self.cut_each(vec![table], usage, is_unused)
        } else {
            None
        }
    }

    fn cut_container(&mut self, node: Node, method: Method, usage: Option<&Usage>, is_unused: bool) -> Option<()> {
        let object = &self.walk.objects[node as usize];
        let (mut entries, mut fields) = (Vec::new(), Vec::new());
        if let Ok(dict) = object.cast::<PyDict>() {
            for (key, value) in dict {
                let [by_key, by_value] = [&key, &value].map(|part| self.holding(part));
                let through = by_key.or(by_value).zip(by_value.or(by_key)).map(<[Node; 2]>::from);
                match usage.is_some_and(|usage| raw::text(&key).is_some_and(|key| usage.constants.contains(&key))) {
                    true => fields.push(value),
                    false => entries.extend(through.map(|through| (key, through))),
                }
            }
            // A defaultdict's factory is no entry.
            fields.extend(object.getattr("default_factory").ok());
        } else {
            let items = raw::referents(object).into_iter();
            entries.extend(items.filter_map(|item| Some((item.clone(), [self.holding(&item)?; 2]))));
        }
        if !entries.is_empty() {
            (is_unused || usage?.refills(method == Method::RemoveKeys)).then_some(())?;
            self.cuts.push(Cut { method, container: node, entries });
        }
        self.cut_each(fields, usage, is_unused)
    }

    fn cut_error(&mut self, node: Node) -> Option<()> {
        let error = &self.walk.objects[node as usize];
        let class = error.py().get_type::<PyBaseException>();
        let part = |name| Getter::new(&class, name).ok()?.get(error);
        let linked: Vec<_> = ["__context__", "__cause__"].into_iter().filter_map(part).collect();
        let is_expected = |held: &Object<'py>| linked.iter().chain(&part("__traceback__")).any(|known| known.is(held));
        raw::referents(error).iter().filter(|held| self.holding(held).is_some()).all(is_expected).then_some(())?;
        self.cuts.push(Cut { method: Method::CutTraceback, container: node, entries: Vec::new() });
        self.cut_each(linked, None, false)
    }
}
