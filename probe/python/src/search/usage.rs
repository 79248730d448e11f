//! Reads from the program's bytecode how it uses a name, so that an action can leave that code working.

use pyo3::{prelude::*, types::PyDict};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{
    bytecode::{Instruction, Op, decode, texts, with_nested},
    context::SearchContext,
    modules::{is_users_module, package_of},
    raw::{self, Object},
    walk::Walk,
};

/// Methods whose caller does not count on a container's having any one entry.
const REFILLING_METHODS: [&str; 13] = [
    "add",
    "append",
    "appendleft",
    "clear",
    "discard",
    "extend",
    "get",
    "insert",
    "pop",
    "popitem",
    "popleft",
    "setdefault",
    "update",
];

/// What the functions that use one name do.
#[derive(Clone, Default)]
pub struct Usage {
    calls_refilling_method: bool,
    stores_items: bool,
    /// Their string constants. A dictionary's entry under one of these is a field, which they may read at any time.
    pub constants: FxHashSet<String>,
}

impl Usage {
    /// Of a function's own code.
    pub fn of(context: &SearchContext, function: &Object) -> Self {
        let mut usage = Self::default();
        for code in function.getattr("__code__").iter().flat_map(with_nested) {
            usage.add(context, &code);
        }
        usage
    }

    /// Whether the program fills the container as it runs. Storing into a list needs the item to be there.
    pub fn refills(&self, is_mapping: bool) -> bool {
        self.calls_refilling_method || (is_mapping && self.stores_items)
    }

    fn add(&mut self, context: &SearchContext, code: &Object) {
        self.calls_refilling_method |= texts(code, "co_names").iter().any(|name| REFILLING_METHODS.contains(&&**name));
        self.stores_items |= decode(context, code).iter().any(|one| one.op == Op::StoreItem);
        self.constants.extend(texts(code, "co_consts"));
    }
}

/// A name in a module or a class, and its value.
pub struct Name<'py> {
    pub text: String,
    pub value: Object<'py>,
    /// The top-level package, if other modules can reach the name as an attribute.
    pub package: Option<String>,
}

/// For each name, what the code that uses it does. `None` where no code does.
pub fn of_names<'py>(walk: &Walk<'_, 'py>, names: &[Name<'py>]) -> Vec<Option<Usage>> {
    let (context, mut usages) = (walk.context, vec![None; names.len()]);
    let mut by_text: FxHashMap<&str, Vec<usize>> = FxHashMap::default();
    for (at, name) in names.iter().enumerate() {
        by_text.entry(&name.text).or_default().push(at);
    }
    let functions = walk.objects.iter().filter(|object| object.get_type().is(&context.types.function));
    let functions = functions.map(|function| (function, "__code__", "__globals__"));
    let frames = walk.unfinished_frames.iter().map(|frame| (frame, "f_code", "f_globals"));
    let packages: FxHashSet<&String> = names.iter().flat_map(|name| &name.package).collect();
    // By the address of their globals: whether the user wrote them, and their package.
    let mut modules = FxHashMap::default();
    for (owner, code, globals) in functions.chain(frames).take_while(|_| !names.is_empty()) {
        let Some(globals) = owner.getattr(globals).ok().and_then(|found| found.cast_into::<PyDict>().ok()) else {
            continue;
        };
        let (is_users, package) = &*modules
            .entry(raw::address(&globals))
            .or_insert_with(|| (is_users_module(context, &globals), package_of(&globals)));
        if !is_users && package.as_ref().is_none_or(|package| !packages.contains(package)) {
            continue;
        }
        for code in owner.getattr(code).iter().flat_map(with_nested) {
            let mut users = FxHashSet::<&usize>::default();
            for (text, is_attribute) in loaded_names(context, &code, |text| by_text.contains_key(text)) {
                let is_meant = |at: &&usize| match (is_attribute, &names[**at]) {
                    (true, name) => name.package.is_some() && (*is_users || name.package == *package),
                    (false, name) => globals.get_item(&text).ok().flatten().is_some_and(|own| own.is(&name.value)),
                };
                users.extend(by_text[&*text].iter().filter(is_meant));
            }
            for at in users {
                usages[*at].get_or_insert_with(Usage::default).add(context, &code);
            }
        }
    }
    usages
}

/// The wanted names that the code loads, each with whether it does so as an attribute.
fn loaded_names(context: &SearchContext, code: &Object, is_wanted: impl Fn(&str) -> bool) -> Vec<(String, bool)> {
    if !texts(code, "co_names").iter().any(|name| is_wanted(name)) {
        return Vec::new();
    }
    let loaded = |one: Instruction| match one.op {
        Op::Global(name) => Some((name, false)),
        Op::Attribute(name) => Some((name, true)),
        _ => None,
    };
    decode(context, code).into_iter().filter_map(loaded).filter(|(name, _)| is_wanted(name)).collect()
}
