//! Says how one object refers to another, in the words of the code that made the reference.

use pyo3::{
    exceptions::PyBaseException,
    prelude::*,
    types::{PyBool, PyBytes, PyCFunction, PyDict, PyFloat, PyFrozenSet, PyInt, PyList, PySet, PyString, PyTuple},
};
use rustc_hash::FxHashMap;
use vramscope_analysis::heap::{graph::Node, path::Hop};

use super::{
    frames,
    raw::{self, Getter, Object, function_name},
    walk::Walk,
};

const MAX_LITERAL: usize = 60;

/// A function's name, a bound method's with its class, or any other object's type.
pub fn title<'py>(walk: &Walk<'_, 'py>, object: &Object<'py>) -> String {
    let types = &walk.context.types;
    let part = |name| object.get_type().is(&types.method).then(|| object.getattr(name).ok()).flatten();
    match (part("__self__"), part("__func__")) {
        (Some(owner), Some(function)) if function.get_type().is(&types.function) => {
            format!("{}.{}", walk.classes.name_of(&owner), function_name(&function))
        }
        _ if object.get_type().is(&types.function) => function_name(object),
        _ if object.is_exact_instance_of::<PyCFunction>() => function_name(object),
        _ => walk.classes.name_of(object),
    }
}

/// The hop from a root that has no syntax to its object.
pub fn entry<'py>(walk: &Walk<'_, 'py>, object: &Object<'py>) -> Hop {
    let (types, kind) = (&walk.context.types, object.get_type());
    let is_called = kind.is(&types.function) || kind.is(&types.method);
    if is_called { Hop::Frame(title(walk, object)) } else { Hop::Via(title(walk, object)) }
}

/// The references of one object that are still to be named.
struct Open<'py> {
    aliases: Vec<(Object<'py>, Hop)>,
    hops: FxHashMap<usize, Option<Hop>>,
    left: usize,
}

impl<'py> Open<'py> {
    /// For a container's entry or an attribute, which is a reference of its own even if the object has a name already.
    fn name_again(&mut self, object: &Object<'py>, hop: impl FnOnce() -> Hop) {
        match self.hops.get(&raw::address(object)) {
            Some(Some(_)) => self.aliases.push((object.clone(), hop())),
            _ => self.name(object, hop),
        }
    }

    fn name(&mut self, object: &Object, hop: impl FnOnce() -> Hop) {
        if let Some(unnamed @ None) = self.hops.get_mut(&raw::address(object)) {
            *unnamed = Some(hop());
            self.left -= 1;
        }
    }

    fn number(&mut self, items: impl Iterator<Item = Object<'py>>) {
        for (at, item) in items.enumerate() {
            self.name_again(&item, || Hop::Index(at as i64));
        }
    }
}

/// A key that has no literal goes by its type and its address, which stay the same while other keys come and go.
pub fn key_hop<'py>(walk: &Walk<'_, 'py>, key: &Object<'py>) -> Hop {
    let is_literal = |one: &Object| {
        one.is_none()
            || one.is_exact_instance_of::<PyBool>()
            || one.is_exact_instance_of::<PyInt>()
            || one.is_exact_instance_of::<PyFloat>()
            || one.is_exact_instance_of::<PyString>()
            || one.cast_exact::<PyBytes>().is_ok_and(|bytes| bytes.as_bytes().len() <= MAX_LITERAL)
    };
    let is_plain =
        is_literal(key) || (key.is_exact_instance_of::<PyTuple>() && raw::items(key).all(|item| is_literal(&item)));
    let written = || Some(key.repr().ok()?.to_string()).filter(|text| text.len() <= MAX_LITERAL && !text.contains(']'));
    let index = key.is_exact_instance_of::<PyInt>().then(|| key.extract().ok()).flatten();
    (index.map(Hop::Index).or_else(|| raw::text(key).map(Hop::Name)))
        .or_else(|| is_plain.then(written).flatten().map(Hop::Key))
        .unwrap_or_else(|| {
            let key = raw::weak_target(key).unwrap_or_else(|| key.clone());
            Hop::Key(format!("<{} {:x}>", walk.classes.name_of(&key), raw::address(&key)))
        })
}

impl<'py> Walk<'_, 'py> {
    /// The first name of each child, and then the further names of those that have several.
    pub fn name_references(&self, parent: Node, children: &[Node]) -> Vec<(Node, Hop)> {
        let object = |node: &Node| &self.objects[*node as usize];
        let hops = children.iter().map(|child| (raw::address(object(child)), None)).collect();
        let mut open = Open { hops, left: children.len(), aliases: Vec::new() };
        for child in children {
            if let Some(link) = self.link(parent, *child) {
                open.name(object(child), || link.hop());
            }
        }
        // An object that will not tell is named by its type below.
        if open.left > 0 {
            let _ = self.name_builtin(object(&parent), &mut open);
        }
        if open.left > 0 {
            self.name_attributes(object(&parent), &mut open);
        }
        let by_type = |child| if self.is_unnamed(child) { Hop::Hidden } else { entry(self, child) };
        let named = |child: &Node| {
            (*child, open.hops.remove(&raw::address(object(child))).flatten().unwrap_or_else(|| by_type(object(child))))
        };
        let mut all: Vec<_> = children.iter().map(named).collect();
        all.extend(open.aliases.into_iter().filter_map(|(child, hop)| Some((self.node(&child)?, hop))));
        all
    }

    /// Whether its type would say nothing. A coroutine is named by its function, where the path goes on to a variable.
    fn is_unnamed(&self, object: &Object<'py>) -> bool {
        object.is_exact_instance_of::<PyTuple>()
            || object.is_exact_instance_of::<PyDict>()
            || ["coroutine", "async_generator", "async_generator_asend"].contains(&&*self.classes.name_of(object))
    }

    fn name_builtin(&self, parent: &Object<'py>, open: &mut Open<'py>) -> PyResult<()> {
        let (types, kind) = (&self.context.types, parent.get_type());
        let all = |open: &mut Open<'py>, hop: Hop| {
            raw::referents(parent).iter().for_each(|one| open.name(one, || hop.clone()))
        };
        let attribute = |name: &str| Hop::Attribute(name.into());
        if let Ok(dict) = parent.cast::<PyDict>() {
            for (key, value) in dict {
                open.name_again(&value, || key_hop(self, &key));
                open.name(&key, || Hop::Keys);
            }
        } else if parent.is_instance_of::<PyList>() || parent.is_instance_of::<PyTuple>() {
            open.number(raw::items(parent));
        } else if kind.is(&types.deque) {
            open.number(parent.try_iter()?.flatten());
        } else if parent.is_instance_of::<PySet>() || parent.is_instance_of::<PyFrozenSet>() || kind.is(&types.cache) {
            self.name_attributes(parent, open);
            all(open, Hop::Every);
        } else if kind.is(&types.local) {
            all(open, Hop::Threads);
        } else if kind.is(&types.cell) || kind.is(&types.traceback) {
            self.name_frames(parent, open);
            all(open, Hop::Hidden);
        } else if kind.is(&types.frame) {
            self.name_variables(parent, parent, open)?;
        } else if let Some(frame) = types.frame_attribute(parent) {
            self.name_variables(parent, &parent.getattr(frame)?, open)?;
        } else if kind.is(&types.method) {
            open.name(&parent.getattr("__self__")?, || Hop::Local {
                function: title(self, parent),
                name: "self".into(),
            });
        } else if kind.is(&types.function) {
            let names = parent.getattr("__code__")?.getattr("co_freevars")?.extract()?;
            open.name(&parent.getattr("__closure__")?, || Hop::Closure { function: function_name(parent), names });
            for name in ["__defaults__", "__kwdefaults__"] {
                open.name(&parent.getattr(name)?, || attribute(name));
            }
        } else if parent.is_instance_of::<PyBaseException>() {
            let class = parent.py().get_type::<PyBaseException>();
            for name in ["__traceback__", "__context__", "__cause__", "args"] {
                if let Some(value) = Getter::new(&class, name)?.get(parent) {
                    open.name(&value, || if name == "args" { attribute(name) } else { Hop::Hidden });
                }
            }
        }
        Ok(())
    }

    fn name_frames(&self, parent: &Object<'py>, open: &mut Open<'py>) {
        for frame in raw::referents(parent).iter().filter(|one| one.get_type().is(&self.context.types.frame)) {
            open.name(frame, || Hop::Frame(frames::code_text(frame, "co_name")));
        }
    }

    /// `parent` is the frame, or the generator that owns it.
    fn name_variables(&self, parent: &Object<'py>, frame: &Object<'py>, open: &mut Open<'py>) -> PyResult<()> {
        if !frame.get_type().is(&self.context.types.frame) {
            return Ok(());
        }
        let function = frames::code_text(frame, "co_name");
        let referents = raw::referents(parent);
        let cells: Vec<_> = referents.iter().filter(|one| one.get_type().is(&self.context.types.cell)).collect();
        for (name, value) in frames::variables(frame)? {
            let its_cells =
                cells.iter().copied().filter(|cell| raw::referents(cell).iter().any(|inner| inner.is(&value)));
            for object in its_cells.chain([&value]) {
                open.name(object, || Hop::Local { function: function.clone(), name: name.clone() });
            }
        }
        self.name_frames(parent, open);
        // What is left of dictionaries is a debugger's copy of the variables, or the namespace of an `exec`.
        for dict in referents.iter().filter(|one| one.is_exact_instance_of::<PyDict>()) {
            open.name(dict, || Hop::Attributes);
        }
        Ok(())
    }

    pub fn property(&self, object: &Object<'py>, name: &str) -> Option<Object<'py>> {
        Some(self.classes.definition(object, name)?.0).filter(|it| it.get_type().is(&self.context.types.property))
    }

    /// What the object itself has under that name, in its dictionary or in a slot.
    pub fn own_attribute(&self, object: &Object<'py>, name: &str) -> Option<Object<'py>> {
        raw::attributes(object).and_then(|own| own.get_item(name).ok()?).or_else(|| {
            let (slot, _) = self.classes.definition(object, name)?;
            Getter::of(Some(slot).filter(|slot| slot.get_type().is(&self.context.types.member))?)?.get(object)
        })
    }

    fn name_attributes(&self, parent: &Object<'py>, open: &mut Open<'py>) {
        if let Some(dict) = raw::attributes(parent) {
            open.name(&dict, || Hop::Attributes);
            for (key, value) in &dict {
                open.name_again(&value, || {
                    Hop::Name(raw::text(&key).unwrap_or_default()).after(Some(&Hop::Attributes))
                });
            }
        }
        open.name(parent.get_type().as_any(), || Hop::Attribute("__class__".into()));
        let mro = self.classes.mro.get(parent.get_type().as_any()).filter(|_| open.left > 0);
        let classes = mro.and_then(|mro| mro.cast_into::<PyTuple>().ok()).into_iter().flatten();
        let entries = classes.filter_map(|class| self.classes.dict(&class)).flatten();
        for (name, member) in entries.filter(|(_, value)| value.get_type().is(&self.context.types.member)) {
            if let Ok(value) = member.call_method1("__get__", (parent,)) {
                open.name(&value, || Hop::Attribute(raw::text(&name).unwrap_or_default()));
            }
        }
    }
}
