//! Reads from a class's own code which attributes its objects are made with, and which of those are a library's.

use std::{cell::RefCell, rc::Rc};

use pyo3::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};
use vramscope_analysis::lookups::LiveCode;

use super::{
    code,
    modules::is_users_module,
    raw::{self, Object},
    walk::Walk,
};

const CONSTRUCTORS: [&str; 3] = ["__new__", "__init__", "__post_init__"];
/// Code that calls one of these sets the attributes that it has strings for.
const SETTERS: [&str; 5] = ["__setattr__", "add_module", "register_buffer", "register_parameter", "setattr"];
/// Code that uses one of these may set any attribute.
const DYNAMIC_SETTERS: [&str; 3] = ["setattr", "vars", "__dict__"];
const MAX_DECORATORS: usize = 8;

/// One class, without its bases.
struct Body {
    is_users: bool,
    methods: Vec<(String, LiveCode)>,
}

impl Body {
    fn new<'py>(walk: &Walk<'_, 'py>, class: &Object<'py>) -> Self {
        let (types, dict) = (&walk.context.types, walk.classes.dict(class));
        let mut methods = Vec::new();
        for (name, value) in dict.iter().flatten() {
            let is_function = |one: &Object| one.get_type().is(&types.function);
            // A decorator's function has the one that it wraps.
            let wrapped =
                |outer: &Object<'py>| raw::attributes(outer)?.get_item("__wrapped__").ok()?.filter(is_function);
            let is_wrapper = types.wrappers.iter().any(|wrapper| value.get_type().is(wrapper));
            let outer = if is_wrapper { raw::referents(&value) } else { vec![value] }.into_iter().filter(is_function);
            let functions = outer.flat_map(|one| std::iter::successors(Some(one), wrapped).take(MAX_DECORATORS));
            let codes = functions.filter_map(|function| code::of_function(walk, &function));
            methods.extend(codes.map(|code| (raw::text(&name).unwrap_or_default(), code)));
        }
        let module = dict.and_then(|own| walk.context.modules.get_item(own.get_item("__module__").ok()??).ok()?);
        let globals = module.and_then(|module| raw::attributes(&module));
        Self { is_users: globals.is_some_and(|globals| is_users_module(walk.context, &globals)), methods }
    }
}

pub struct Class {
    /// In the order in which methods are looked up.
    bodies: Vec<Rc<Body>>,
    made_with: FxHashSet<String>,
    /// It is made in native code, or by code that sets attributes whose names it is given.
    may_set_any: bool,
    pub is_users: bool,
}

fn uses_any(code: &LiveCode, names: &[&str]) -> bool {
    names.iter().any(|name| code.words.globals.contains(*name) || code.words.attributes.contains(*name))
}

fn stores(code: &LiveCode, name: &str) -> bool {
    code.words.stored_attributes.contains(name) || (code.words.strings.contains(name) && uses_any(code, &SETTERS))
}

impl Class {
    fn new(bodies: Vec<Rc<Body>>) -> Self {
        let is_users = bodies.first().is_some_and(|own| own.is_users);
        let methods = || bodies.iter().flat_map(|body| &body.methods);
        let constructors = || methods().filter(|(name, _)| CONSTRUCTORS.contains(&&**name));
        let may_set_any = (constructors().next().is_none() && !is_users)
            || constructors().any(|(_, code)| uses_any(code, &DYNAMIC_SETTERS));
        let (mut made_with, mut open) = (FxHashSet::default(), CONSTRUCTORS.to_vec());
        let mut seen: FxHashSet<&str> = CONSTRUCTORS.into_iter().chain(SETTERS).collect();
        while let Some(method) = open.pop() {
            for (_, code) in methods().filter(|(name, _)| name == method) {
                let words = code.words.stored_attributes.iter().chain(&code.words.strings);
                made_with.extend(words.filter(|name| stores(code, name)).cloned());
                open.extend(code.words.attributes.iter().map(String::as_str).filter(|name| seen.insert(name)));
            }
        }
        Self { made_with, may_set_any, is_users, bodies }
    }

    fn methods(&self, is_wanted: impl Fn(&Body) -> bool) -> impl Iterator<Item = &LiveCode> {
        self.bodies.iter().filter(move |body| is_wanted(body)).flat_map(|body| &body.methods).map(|(_, code)| code)
    }

    /// Whether an object gained the attribute after it was made. Where that cannot be told, it did not.
    pub fn has_gained(&self, name: &str) -> bool {
        !self.made_with.contains(name) && (!self.may_set_any || self.methods(|_| true).any(|code| stores(code, name)))
    }

    /// Whether the attribute is part of a library's own structure, and not something that the user put there.
    pub fn is_librarys(&self, name: &str) -> bool {
        (!self.is_users && name.starts_with('_')) || self.methods(|body| !body.is_users).any(|code| stores(code, name))
    }

    /// A method that could look the attribute up, whoever wrote it.
    pub fn user_of(&self, name: &str) -> Option<&str> {
        self.methods(|_| true).find(|code| code.has_attribute(name)).map(|code| &*code.title)
    }
}

/// Both by the class's address.
#[derive(Default)]
pub struct ClassCache {
    bodies: RefCell<FxHashMap<usize, Rc<Body>>>,
    classes: RefCell<FxHashMap<usize, Rc<Class>>>,
}

impl ClassCache {
    pub fn of<'py>(&self, walk: &Walk<'_, 'py>, object: &Object<'py>) -> Rc<Class> {
        let body = |base: Object<'py>| {
            let mut known = self.bodies.borrow_mut();
            known.entry(raw::address(&base)).or_insert_with(|| Rc::new(Body::new(walk, &base))).clone()
        };
        let mut known = self.classes.borrow_mut();
        let class = known.entry(object.get_type_ptr() as usize);
        class
            .or_insert_with(|| Rc::new(Class::new(walk.classes.bases_of(object).into_iter().map(body).collect())))
            .clone()
    }
}
