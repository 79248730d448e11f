//! Copies the program's code objects out for the analysis, which says what names they could still look up.

use std::collections::VecDeque;

use pyo3::{
    prelude::*,
    types::{PyBytes, PyDict, PyFrozenSet, PyList, PyString, PyTuple},
};
use rustc_hash::{FxHashMap, FxHashSet};
use vramscope_analysis::lookups::{
    LiveCode, Lookups,
    bytecode::{Code, Constant},
};
use vramscope_probe::Activity;

use super::{
    modules::is_users_module,
    raw::{self, Object},
    walk::Walk,
};

/// The compiler allows far less. Only code that was put together by hand goes deeper.
const MAX_NESTING: usize = 200;
/// Past these, values are taken for a data set, and not for names or formulas.
const MAX_STORED_VALUES: usize = 10_000;
const MAX_TEXT_LENGTH: usize = 2000;

pub fn texts(code: &Object, table: &str) -> Vec<String> {
    code.getattr(table).iter().flat_map(raw::items).filter_map(|item| raw::text(&item)).collect()
}

pub fn bytes(code: &Object, field: &str) -> Vec<u8> {
    let bytes = code.getattr(field).ok().and_then(|bytes| bytes.cast_into::<PyBytes>().ok());
    bytes.map(|bytes| bytes.as_bytes().to_vec()).unwrap_or_default()
}

/// `eval` takes bytes too.
fn text_in(object: &Object) -> Option<String> {
    let is_short = |length: usize| length <= MAX_TEXT_LENGTH;
    match object.cast_exact::<PyBytes>().map(|bytes| bytes.as_bytes()) {
        Ok(bytes) => is_short(bytes.len()).then(|| String::from_utf8_lossy(bytes).into()),
        Err(_) if object.is_exact_instance_of::<PyString>() && object.len().is_ok_and(is_short) => raw::text(object),
        Err(_) => None,
    }
}

fn strings_in(constant: Object) -> Vec<String> {
    let (mut strings, mut open) = (Vec::new(), vec![constant]);
    while let Some(one) = open.pop() {
        strings.extend(raw::text(&one).or_else(|| text_in(&one)));
        if one.is_exact_instance_of::<PyTuple>() || one.is_exact_instance_of::<PyFrozenSet>() {
            open.extend(raw::referents(&one));
        }
    }
    strings
}

fn copy(code: &Object, depth: usize) -> Code {
    let constant = |one: Object| match one.get_type().is(code.get_type()) && depth < MAX_NESTING {
        true => Constant::Code(copy(&one, depth + 1)),
        false => Constant::Strings(strings_in(one)),
    };
    Code {
        bytes: bytes(code, "co_code"),
        names: texts(code, "co_names"),
        constants: code.getattr("co_consts").iter().flat_map(raw::items).map(constant).collect(),
        exception_table: bytes(code, "co_exceptiontable"),
    }
}

/// What code that evaluates may be given: the strings and compiled code in a namespace's variables, containers and defaults.
fn stored_texts<'py>(walk: &Walk<'_, 'py>, namespace: &Bound<'py, PyDict>) -> Vec<String> {
    let is_users = |(name, _): &(Object, Object)| raw::text(name).is_some_and(|name| !name.starts_with("__"));
    let mut open: VecDeque<_> = namespace.iter().filter(is_users).map(|(_, value)| value).collect();
    let (mut found, mut left) = (Vec::new(), MAX_STORED_VALUES);
    while let Some(one) = open.pop_front() {
        found.extend(text_in(&one));
        let inside = if let Ok(table) = one.cast::<PyDict>() {
            table.iter().filter(|_| !table.is(namespace)).take(left).flat_map(|(key, value)| [key, value]).collect()
        } else if one.is_instance_of::<PyList>() || one.is_instance_of::<PyTuple>() {
            raw::items(&one).take(left).collect()
        } else if one.get_type().is(&walk.context.types.code) {
            ["co_names", "co_consts"].iter().flat_map(|field| one.getattr(field)).collect()
        } else if one.get_type().is(&walk.context.types.function) {
            ["__defaults__", "__kwdefaults__"].iter().flat_map(|field| one.getattr(field)).collect()
        } else {
            Vec::new()
        };
        left = left.saturating_sub(inside.len());
        open.extend(inside);
    }
    found
}

/// With the `position` of a frame, only the rest of the code counts.
fn live(walk: &Walk, code: &Object, globals: &Bound<PyDict>, position: Option<usize>) -> LiveCode {
    let name = ["co_qualname", "co_name"].into_iter().find_map(|field| raw::text(&code.getattr(field).ok()?));
    let title = match name.unwrap_or_default() {
        name if name == "<module>" => "the rest of its code".into(),
        name => format!("`{name}()`"),
    };
    LiveCode {
        title,
        namespace: raw::address(globals),
        words: walk.context.interpreter.words(&copy(code, 0), position),
    }
}

pub fn globals_of<'py>(owner: &Object<'py>, attribute: &str) -> Option<Bound<'py, PyDict>> {
    owner.getattr(attribute).ok()?.cast_into().ok()
}

/// `function` must be a plain function.
pub fn of_function(walk: &Walk, function: &Object) -> Option<LiveCode> {
    Some(live(walk, &function.getattr("__code__").ok()?, &globals_of(function, "__globals__")?, None))
}

/// All of the user's code that can still run: functions, suspended generators, and the rest of each running frame.
pub fn lookups<'py>(walk: &Walk<'_, 'py>) -> Lookups {
    let (context, mut all) = (walk.context, Vec::new());
    let (mut are_users, mut seen) = (FxHashMap::default(), FxHashSet::default());
    let mut add = |globals: Option<Bound<'py, PyDict>>, code: &dyn Fn() -> Option<Object<'py>>, position| {
        let globals = globals?;
        if !*are_users.entry(raw::address(&globals)).or_insert_with(|| is_users_module(context, &globals)) {
            return None;
        }
        let code = code()?;
        if !seen.insert((raw::address(&code), raw::address(&globals), position)) {
            return None;
        }
        all.push(live(walk, &code, &globals, position));
        Some(())
    };
    for frame in &walk.unfinished_frames {
        let position = frame.getattr("f_lasti").ok().and_then(|at| at.extract::<usize>().ok());
        add(globals_of(frame, "f_globals"), &|| frame.getattr("f_code").ok(), position);
    }
    for (_, object) in walk.examined() {
        let kind = object.get_type_ptr().cast();
        if kind == context.types.function.as_ptr() {
            // From 3.11 on, a module's own code runs in a function. Only the rest of it counts, which its frame tells.
            let is_module =
                |code: &Object| code.getattr("co_name").is_ok_and(|it| raw::text(&it).as_deref() == Some("<module>"));
            add(
                globals_of(object, "__globals__"),
                &|| object.getattr("__code__").ok().filter(|it| !is_module(it)),
                None,
            );
        } else if let Some(field) = context.types.frame_attribute(object)
            && let Ok(frame) = object.getattr(field)
        {
            add(globals_of(&frame, "f_globals"), &|| frame.getattr("f_code").ok(), None);
        }
    }
    // One copy for each namespace will do, since any code that has a name keeps it.
    let mut evaluated = FxHashSet::default();
    for code in all.iter_mut().filter(|code| code.uses_stored_texts() && evaluated.insert(code.namespace)) {
        let namespace = walk.namespaces.values().find(|it| raw::address(&it.dict) == code.namespace);
        namespace.iter().flat_map(|it| stored_texts(walk, &it.dict)).for_each(|text| code.may_evaluate(&text));
    }
    let main = context.modules.get_item("__main__").ok().flatten();
    let has_main =
        |globals: &Bound<'py, PyDict>| globals.iter().any(|(_, value)| main.as_ref().is_some_and(|it| it.is(value)));
    let mut modules = walk.namespaces.values().filter(|it| are_users.get(&raw::address(&it.dict)) == Some(&true));
    let mut lookups = Lookups::new(all, modules.any(|namespace| has_main(&namespace.dict)));
    lookups.is_partial = !walk.is_whole();
    if let Some(named) = walk.query.named.filter(|_| walk.query.activity != Activity::Interrupted) {
        lookups.ignore_arguments(named.texts);
    }
    lookups
}
