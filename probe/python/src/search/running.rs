//! The code that goes on running after an action, and the names that it still loads.
//!
//! That is the rest of each unfinished frame of the user's, each function that such code names, and each function that
//! something else could call, such as a method or a route. A name that is reached only by `getattr` looks unused.

use std::{cell::OnceCell, rc::Rc};

use pyo3::{prelude::*, types::PyDict};
use rustc_hash::{FxHashMap, FxHashSet};
use vramscope_analysis::heap::graph::Node;

use super::{
    bytecode::{Instruction, Op, decode, reachable, table, texts, with_nested},
    context::SearchContext,
    frames,
    modules::is_users_module,
    raw::{self, Object},
    walk::Walk,
};

pub struct Code<'py> {
    pub object: Object<'py>,
    globals: Bound<'py, PyDict>,
    /// The byte at which a frame is. Without one, all of the code can run.
    position: Option<usize>,
    decoded: OnceCell<(Vec<Instruction>, Vec<bool>)>,
}

impl<'py> Code<'py> {
    fn new(object: Object<'py>, globals: &Bound<'py, PyDict>, position: Option<usize>) -> Rc<Self> {
        Rc::new(Self { object, globals: globals.clone(), position, decoded: OnceCell::new() })
    }

    /// A plain function's code, and that inside it.
    pub fn of_function(function: &Object<'py>) -> Vec<Rc<Self>> {
        let Some(globals) = globals_of(function, "__globals__") else { return Vec::new() };
        function.getattr("__code__").iter().flat_map(with_nested).map(|code| Self::new(code, &globals, None)).collect()
    }

    fn decoded(&self, context: &SearchContext) -> &(Vec<Instruction>, Vec<bool>) {
        self.decoded.get_or_init(|| {
            let all = decode(context, &self.object);
            let flags = self.position.map_or_else(|| vec![true; all.len()], |byte| reachable(&self.object, &all, byte));
            (all, flags)
        })
    }

    pub fn instructions(&self, context: &SearchContext) -> &[Instruction] {
        &self.decoded(context).0
    }

    /// The instructions that can still run, each with its place.
    pub fn remaining(&self, context: &SearchContext) -> impl Iterator<Item = (usize, &Op)> {
        let (all, flags) = self.decoded(context);
        all.iter().enumerate().filter(|(at, _)| flags[*at]).map(|(at, one)| (at, &one.op))
    }

    /// Every name and string that it could use. It takes no decoding.
    pub fn words(&self) -> impl Iterator<Item = String> {
        ["co_names", "co_varnames", "co_cellvars", "co_freevars", "co_consts"]
            .into_iter()
            .flat_map(|name| texts(&self.object, name))
    }
}

fn globals_of<'py>(owner: &Object<'py>, attribute: &str) -> Option<Bound<'py, PyDict>> {
    owner.getattr(attribute).ok()?.cast_into().ok()
}

#[derive(Default)]
pub struct RunningCode<'py> {
    by_word: FxHashMap<String, Vec<Rc<Code<'py>>>>,
    /// The words of every unfinished frame, those of libraries too.
    pub frame_words: FxHashSet<String>,
    /// The values of the frames' variables that can still be used.
    pub used_locals: Vec<Node>,
    /// The addresses of all that unfinished frames and suspended coroutines refer to.
    pub held: FxHashSet<usize>,
}

impl<'py> RunningCode<'py> {
    pub fn new(walk: &Walk<'_, 'py>) -> Self {
        let mut running = Self::default();
        let mut open = Vec::new();
        for frame in &walk.unfinished_frames {
            open.extend(running.add_frame(walk, frame).into_iter().flatten());
        }
        if open.is_empty() && !walk.interrupts_main_thread {
            return running;
        }
        let suspended = running.add_suspended(walk);
        let mut by_name: FxHashMap<String, Vec<&Object<'py>>> = FxHashMap::default();
        let mut are_users = FxHashMap::default();
        for (node, function) in
            walk.objects.iter().enumerate().filter(|(_, one)| one.get_type().is(&walk.context.types.function))
        {
            let Some(globals) = globals_of(function, "__globals__") else { continue };
            if !*are_users.entry(raw::address(&globals)).or_insert_with(|| is_users_module(walk.context, &globals)) {
                continue;
            }
            let name = function.getattr("__name__").ok().and_then(|name| raw::text(&name)).unwrap_or_default();
            // From 3.11 on, a module's own code runs in a function. Only the rest of it counts, which its frame tells.
            if name == "<module>" {
                continue;
            }
            let is_only_defined = walk.seen_references[node] == 1
                && globals.get_item(&name).ok().flatten().is_some_and(|own| own.is(function))
                && !function.getattr("__code__").is_ok_and(|code| suspended.contains(&raw::address(&code)));
            // In a notebook, nothing calls a function but the threads that run.
            if is_only_defined || !walk.interrupts_main_thread || name == "__init__" {
                by_name.entry(name).or_default().push(function);
            } else {
                open.extend(Code::of_function(function));
            }
        }
        while let Some(code) = open.pop() {
            let loaded = |(_, op): (usize, &Op)| match op {
                Op::Global(name) | Op::Attribute(name) => Some(name.clone()),
                _ => None,
            };
            let called = match code.position {
                Some(_) => code.remaining(walk.context).filter_map(loaded).collect(),
                None => texts(&code.object, "co_names"),
            };
            open.extend(called.iter().filter_map(|name| by_name.remove(name)).flatten().flat_map(Code::of_function));
            // A class that is named may be made, and its `__init__` then runs.
            let classes = called.iter().filter_map(|name| walk.classes.dict(&code.globals.get_item(name).ok()??));
            for function in classes.filter_map(|class| class.get_item("__init__").ok()?) {
                let waiting =
                    by_name.get_mut("__init__").into_iter().flat_map(|all| all.extract_if(.., |one| one.is(&function)));
                open.extend(waiting.flat_map(Code::of_function));
            }
            for word in code.words().collect::<FxHashSet<_>>() {
                running.by_word.entry(word).or_default().push(code.clone());
            }
        }
        running
    }

    /// Returns the frame's code if it is the user's, with the functions that it has yet to make.
    fn add_frame(&mut self, walk: &Walk<'_, 'py>, frame: &Object<'py>) -> Option<Vec<Rc<Code<'py>>>> {
        let globals = globals_of(frame, "f_globals")?;
        let is_users = is_users_module(walk.context, &globals);
        (is_users || walk.interrupts_main_thread).then_some(())?;
        let position = frame.getattr("f_lasti").ok()?.extract::<isize>().ok()?.max(0) as usize;
        let code = Code::new(frame.getattr("f_code").ok()?, &globals, Some(position));
        self.frame_words.extend(code.words());
        let shared = [texts(&code.object, "co_cellvars"), texts(&code.object, "co_freevars")].concat();
        for (name, value) in frames::variables(frame).ok()? {
            let is_loaded = || code.remaining(walk.context).any(|(_, op)| matches!(op, Op::Local(own) if *own == name));
            self.held.insert(raw::address(&value));
            self.used_locals.extend(walk.node(&value).filter(|_| !is_users || shared.contains(&name) || is_loaded()));
        }
        is_users.then_some(())?;
        // The variables of a script's own loop are its globals.
        let stored = code.words().filter_map(|word| globals.get_item(word).ok()?);
        self.held.extend(stored.map(|value| raw::address(&value)));
        let constants = table(&code.object, "co_consts");
        let inner = code
            .remaining(walk.context)
            .filter_map(|(_, op)| if let Op::Code(at) = op { constants.get(*at) } else { None });
        let mut all: Vec<_> = inner.flat_map(with_nested).map(|nested| Code::new(nested, &globals, None)).collect();
        all.push(code);
        Some(all)
    }

    /// Returns the addresses of the code objects of generators and coroutines.
    fn add_suspended(&mut self, walk: &Walk<'_, 'py>) -> FxHashSet<usize> {
        let mut codes = FxHashSet::default();
        for (kind, frame) in &walk.context.types.generators {
            for generator in walk.objects.iter().filter(|object| object.get_type().is(kind)) {
                codes.extend(generator.getattr(frame.replace("frame", "code")).map(|code| raw::address(&code)));
                self.held.extend(raw::referents(generator).iter().map(raw::address));
            }
        }
        codes
    }

    pub fn mentioning(&self, word: &str) -> &[Rc<Code<'py>>] {
        self.by_word.get(word).map_or(&[], Vec::as_slice)
    }

    /// Whether the name of this value is loaded as a global or, if it is a module's or a class's, as an attribute.
    pub fn loads(&self, context: &SearchContext, name: &str, value: &Object<'py>, is_attribute: bool) -> bool {
        self.mentioning(name).iter().any(|code| {
            code.remaining(context).any(|(_, op)| match op {
                Op::Global(own) => {
                    own == name && code.globals.get_item(name).ok().flatten().is_some_and(|it| it.is(value))
                }
                Op::Attribute(own) => is_attribute && own == name,
                _ => false,
            })
        })
    }
}
