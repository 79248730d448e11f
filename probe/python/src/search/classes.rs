//! Reads from a class's own code which attributes its objects are made with.

use std::{cell::RefCell, rc::Rc};

use pyo3::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use super::{
    bytecode::{Op, texts},
    modules::is_users_module,
    raw::{self, Object},
    running::Code,
    walk::Walk,
};

const CONSTRUCTORS: [&str; 3] = ["__new__", "__init__", "__post_init__"];
/// Code that calls one of these sets the attributes that it has strings for.
const SETTERS: [&str; 5] = ["__setattr__", "add_module", "register_buffer", "register_parameter", "setattr"];
/// Code that uses one of these may set any attribute.
const DYNAMIC_SETTERS: [&str; 3] = ["setattr", "vars", "__dict__"];

#[derive(Default)]
pub struct Class<'py> {
    /// The code of all methods, with those of its bases, by their names.
    methods: FxHashMap<String, Vec<Rc<Code<'py>>>>,
    made_with: FxHashSet<String>,
    /// It is made in native code, or by code that sets attributes whose names it is given.
    pub may_set_any: bool,
    pub is_users: bool,
}

impl<'py> Class<'py> {
    fn new(walk: &Walk<'_, 'py>, kind: &Object<'py>) -> Self {
        let mut class = Self::default();
        let dicts: Vec<_> = walk
            .classes
            .mro
            .get(kind)
            .iter()
            .flat_map(raw::items)
            .filter_map(|base| walk.classes.dict(&base))
            .collect();
        for (name, value) in dicts.iter().flatten() {
            let is_function = |one: &Object| one.get_type().is(&walk.context.types.function);
            // A decorator's function has the one that it wraps.
            let wrapped =
                |outer: &Object<'py>| raw::attributes(outer)?.get_item("__wrapped__").ok()?.filter(is_function);
            let is_wrapper = walk.context.types.wrappers.iter().any(|wrapper| value.get_type().is(wrapper));
            let outer = if is_wrapper { raw::referents(&value) } else { vec![value] }.into_iter().filter(is_function);
            let functions = outer.flat_map(|one| std::iter::successors(Some(one), wrapped).take(8));
            let codes: Vec<_> = functions.flat_map(|function| Code::of_function(&function)).collect();
            if let Some(name) = raw::text(&name).filter(|_| !codes.is_empty()) {
                class.methods.entry(name).or_default().extend(codes);
            }
        }
        let module =
            dicts.first().and_then(|own| walk.context.modules.get_item(own.get_item("__module__").ok()??).ok()?);
        class.is_users = module
            .and_then(|module| raw::attributes(&module))
            .is_some_and(|globals| is_users_module(walk.context, &globals));
        class.may_set_any = !CONSTRUCTORS.iter().any(|name| class.methods.contains_key(*name)) && !class.is_users;
        class.read_constructors(walk);
        class
    }

    fn read_constructors(&mut self, walk: &Walk<'_, 'py>) {
        let mut open: Vec<String> = CONSTRUCTORS.map(Into::into).into();
        let mut seen: FxHashSet<String> = open.iter().cloned().chain(SETTERS.map(Into::into)).collect();
        while let Some(method) = open.pop() {
            for code in self.methods.get(&method).into_iter().flatten() {
                let names = texts(&code.object, "co_names");
                let uses = |wanted: &[&str]| names.iter().any(|name| wanted.contains(&&**name));
                self.may_set_any |= CONSTRUCTORS.contains(&&*method) && uses(&DYNAMIC_SETTERS);
                for (_, op) in code.remaining(walk.context) {
                    match op {
                        Op::StoreAttribute(name) => _ = self.made_with.insert(name.clone()),
                        Op::Text(name) if uses(&SETTERS) => _ = self.made_with.insert(name.clone()),
                        Op::Attribute(name) if seen.insert(name.clone()) => open.push(name.clone()),
                        _ => {}
                    }
                }
            }
        }
    }

    /// The code that may run on an object once it has been made, and that has this name or string.
    pub fn mentioning<'a>(&'a self, word: &'a str) -> impl Iterator<Item = &'a Rc<Code<'py>>> {
        let later =
            self.methods.iter().filter(|(name, _)| !CONSTRUCTORS.contains(&&***name)).flat_map(|(_, codes)| codes);
        later.filter(move |code| code.words().any(|own| own == word))
    }

    /// Whether an object gained the attribute after it was made. Where that cannot be told, it did not.
    pub fn has_gained(&self, walk: &Walk, name: &str) -> bool {
        let stores = |code: &Rc<Code>| {
            code.remaining(walk.context).any(|(_, op)| matches!(op, Op::StoreAttribute(own) if own == name))
        };
        !self.made_with.contains(name) && (!self.may_set_any || self.mentioning(name).any(stores))
    }
}

#[derive(Default)]
pub struct ClassCache<'py>(RefCell<FxHashMap<usize, Rc<Class<'py>>>>);

impl<'py> ClassCache<'py> {
    pub fn of(&self, walk: &Walk<'_, 'py>, object: &Object<'py>) -> Rc<Class<'py>> {
        let mut known = self.0.borrow_mut();
        let class = known.entry(object.get_type_ptr() as usize);
        class.or_insert_with(|| Rc::new(Class::new(walk, object.get_type().as_any()))).clone()
    }
}
