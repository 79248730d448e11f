//! Where a walk starts: namespaces, running frames, exit functions, and at last whatever else the collector tracks.

use pyo3::{
    ffi,
    prelude::*,
    types::{PyDict, PyFrozenSet, PyList, PyModule, PyTuple, PyType},
};
use vramscope_analysis::heap::path::Hop;
use vramscope_probe::Activity;
use vramscope_protocol::holder_id::HolderId;

use super::{Local, Namespace, Walk};
use crate::search::{
    context::Identity,
    exit_functions, frames,
    kinds::{Kind, Notable},
    modules,
    raw::{self, Getter, Object},
};

/// While one of these modules has a running frame, someone may be looking at a stored error's variables.
const DEBUGGERS: [&str; 4] = ["bdb", "pdb", "IPython.core.debugger", "pudb.debugger"];
/// debugpy has threads of its own all along, and stops the program's in this function.
const DEBUGPY_STOP: &str = "do_wait_suspend";

impl<'py> Walk<'_, 'py> {
    /// The tracked objects that no name leads to: garbage, and what native code holds.
    pub(super) fn add_the_rest(&mut self, everything: &Bound<'py, PyList>) {
        for at in 0..everything.len() {
            let object = item(everything, at);
            if self.node(&object).is_none()
                // SAFETY: the list keeps it alive.
                && !unsafe { self.kinds.is_leaf(object.as_ptr()) }
                && self.add_with_room(&object).is_none()
                && !self.is_whole()
            {
                return;
            }
        }
    }

    /// An object's weak references may have callbacks, which are finalizers too. Those of weak containers only tidy up.
    pub(super) fn add_weakly_finalized(&mut self, references: Vec<Object<'py>>) -> PyResult<()> {
        let (types, callback) = (&self.context.types, Getter::new(&self.context.types.weak_reference, "__callback__")?);
        for reference in references {
            let Some(callback) = callback.get(&reference) else { continue };
            let is_felt = match callback.get_type().is(&types.function) {
                true => {
                    callback.getattr("__globals__")?.cast().is_ok_and(|it| modules::is_users_module(self.context, it))
                }
                false => raw::is_heap_type(&callback.get_type()) || callback.get_type().is(&types.method),
            };
            // A `WeakKeyDictionary` lets go of a value when its key dies, and that value may have a finalizer.
            let is_key =
                !is_felt && callback.get_type().is(&types.function) && raw::function_name(&callback) == "remove";
            let is_wanted = |object: &Object| is_felt || (is_key && !object.is_instance_of::<PyType>());
            if let Some(object) = raw::weak_target(&reference).filter(is_wanted) {
                let kind = Kind { is_always_placed: true, ..self.kind(&object) };
                self.kinds.set(object.get_type_ptr() as usize, kind);
                match (self.add(&object), is_felt) {
                    (Some(node), true) => self.notable.push((node, Notable::Finalizer)),
                    (Some(node), false) => _ = self.weak_keys.insert(raw::address(&reference), node),
                    (None, _) => {}
                }
            }
        }
        Ok(())
    }

    pub(super) fn add_exit_functions(&mut self, everything: &Bound<'py, PyList>) {
        let (own, count) = &self.context.exit_functions;
        let (entries, table) = exit_functions::entries(own, count, everything).unwrap_or_default();
        table.inspect(|table| self.add_opaque(table));
        for entry in entries {
            let nodes = entry.map(|object| self.add(&object?));
            let hops = [Hop::Hidden, Hop::Attribute("args".into()), Hop::Attribute("kwargs".into())];
            let Some(function) = nodes[0] else { continue };
            self.exit_functions
                .extend(hops.into_iter().zip(nodes).filter_map(|(hop, node)| Some((function, hop, node?))));
        }
    }

    fn add_opaque(&mut self, object: &Object<'py>) {
        let node = self.add(object);
        self.opaque.extend(node);
    }

    pub(super) fn add_frame(&mut self, thread: u64, frame: Object<'py>) -> PyResult<()> {
        let (context, identity) = (self.context, self.context.threads.get(&thread));
        let is_main = identity.is_some_and(|identity| identity.id == HolderId::main_thread());
        let globals = frame.getattr("f_globals")?.cast_into::<PyDict>()?;
        let is_users = modules::is_users_module(context, &globals);
        if !is_main && (is_users || context.may_use_tensors(&globals)) {
            self.other_thread = Some(identity.map_or_else(|| format!("thread {thread}"), |known| known.name.clone()));
        }
        self.has_users_thread |= is_users && !is_main;
        self.add_opaque(&frame);
        let function = frames::code_text(&frame, "co_name");
        self.is_being_debugged |= function == DEBUGPY_STOP || DEBUGGERS.contains(&&*modules::name_of(&globals));
        for (name, value) in frames::variables(&frame)? {
            let node = self.add(&value);
            let hop = Hop::Local { function: function.clone(), name };
            self.locals.extend(node.map(|node| Local { thread, hop, node, is_users }));
        }
        if !is_main || self.query.activity != Activity::Notebook {
            self.unfinished_frames.push(frame);
        }
        Ok(())
    }

    fn add_namespace(
        &mut self,
        dict: &Bound<'py, PyDict>,
        class: Option<Object<'py>>,
        module: Option<Bound<'py, PyDict>>,
        prefix: Identity,
    ) {
        if let Some(node) = self.add(dict) {
            self.namespaces.entry(node).or_insert(Namespace { dict: dict.clone(), class, module, prefix });
        }
    }

    pub(super) fn add_namespaces(&mut self) {
        let context = self.context;
        let variables = Identity { id: HolderId::Variable(String::new()), name: String::new() };
        self.add_namespace(&context.variables, None, None, variables);
        for (dict, owner, prefix) in &context.namespaces {
            self.add_opaque(owner);
            self.add_namespace(dict, None, None, prefix.clone());
        }
        for (name, module) in context.modules.iter().filter(|(_, module)| module.is_instance_of::<PyModule>()) {
            if let (Some(name), Some(dict)) = (raw::text(&name), raw::attributes(&module)) {
                self.add_opaque(&module);
                self.add_namespace(&dict, None, Some(dict.clone()), global(&name));
            }
        }
    }

    /// Makes a namespace of a class that its module has under its own name. Instances then do not hold its attributes.
    pub(super) fn add_class(&mut self, class: &Object<'py>) -> Option<()> {
        let (dict, name) = (self.classes.dict(class)?, self.classes.name(class));
        let module_name = raw::text(&dict.get_item("__module__").ok()??)?;
        let module = self.context.modules.get_item(&module_name).ok()??;
        let globals = raw::attributes(&module)?;
        globals.get_item(&name).ok()?.filter(|bound| bound.is(class))?;
        let name = if module_name == "__main__" { name } else { format!("{module_name}.{name}") };
        self.kinds.dead_ends.insert(raw::address(class));
        self.add_namespace(&dict, Some(class.clone()), Some(globals), global(&name));
        Some(())
    }
}

/// It takes no reference, and so does not touch the object.
fn item<'a, 'py>(everything: &'a Bound<'py, PyList>, at: usize) -> Borrowed<'a, 'py, PyAny> {
    // SAFETY: the list is the walk's own, so it keeps its items. An index past its end gives null, which panics.
    unsafe { Borrowed::from_ptr(everything.py(), ffi::PyList_GetItem(everything.as_ptr(), at as _)) }
}

/// Takes tuples and frozen sets out of the list, and returns the weak references in it.
///
/// A tuple that is still being built must have no second owner, and PyTorch may yield the GIL during the walk. Those that
/// are finished are reached through whatever holds them.
pub(super) fn sift<'py>(everything: &Bound<'py, PyList>, weak_reference: &Object<'py>) -> PyResult<Vec<Object<'py>>> {
    let (py, mut references, mut last_plain) = (everything.py(), Vec::new(), [std::ptr::null_mut(); 2]);
    for at in 0..everything.len() {
        if at + raw::PREFETCH_DISTANCE < everything.len() {
            raw::prefetch(item(everything, at + raw::PREFETCH_DISTANCE).as_ptr());
        }
        let object = item(everything, at);
        let kind = object.get_type_ptr();
        if last_plain.contains(&kind) {
            continue;
        } else if kind.cast() == weak_reference.as_ptr() {
            references.try_reserve(1).map_err(|_| pyo3::exceptions::PyMemoryError::new_err(()))?;
            references.push(object.to_owned());
        } else if object.is_instance_of::<PyTuple>() || object.is_exact_instance_of::<PyFrozenSet>() {
            everything.set_item(at, py.None())?;
        } else {
            last_plain = [kind, last_plain[0]];
        }
    }
    Ok(references)
}

fn global(name: &str) -> Identity {
    Identity { id: HolderId::Global(format!("{name}.")), name: format!("{name}.") }
}
