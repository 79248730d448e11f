//! Tells the `functools` caches that are holders of their own, and names each after its function.

use pyo3::{prelude::*, types::PyTuple};
use vramscope_analysis::heap::graph::{Graph, Node};
use vramscope_protocol::holder_id::HolderId;

use super::{
    context::Identity,
    modules::is_users_module,
    raw::{self, Object},
    walk::Walk,
};

/// Each decorator around a cache adds a cell, a tuple and a function.
const MAX_WRAPPING: usize = 10;
const MAX_OWNERS: usize = 64;

/// The qualified name of a plain function.
pub fn qualified_name<'py>(walk: &Walk<'_, 'py>, object: &Object<'py>) -> Option<String> {
    raw::text(&object.get_type().is(&walk.context.types.function).then(|| object.getattr("__qualname__").ok())??)
}

/// Whether it is a cache on a function that a module or a class defines, perhaps behind other decorators. One around a
/// closure or a bound method, or one that an object keeps, is a value like any other.
pub fn is_of_definition(walk: &Walk, backwards: &Graph, node: Node) -> bool {
    let (types, cache) = (&walk.context.types, &walk.objects[node as usize]);
    let wrapped = || raw::attributes(cache)?.get_item("__wrapped__").ok()?;
    if cache.get_type_ptr().cast() != types.cache.as_ptr()
        || wrapped().and_then(|function| qualified_name(walk, &function)).is_none_or(|name| name.contains('<'))
    {
        return false;
    }
    let only_wraps = |owner: &Node| {
        let (object, kind) = (&walk.objects[*owner as usize], walk.objects[*owner as usize].get_type());
        object.is_exact_instance_of::<PyTuple>()
            || kind.is(&types.function)
            || types.wrappers.iter().any(|it| kind.is(it))
    };
    let mut level = vec![node];
    for _ in 0..MAX_WRAPPING {
        let owners = || level.iter().flat_map(|node| backwards.successors(*node)).copied();
        if owners().any(|owner| walk.namespaces.contains_key(&owner)) {
            return true;
        }
        level = owners().filter(only_wraps).take(MAX_OWNERS).collect();
    }
    false
}

pub enum Author {
    /// The notebook or the script.
    Main,
    UsersModule,
    Library,
}

pub fn identify(walk: &Walk, cache: Node) -> (Identity, Author) {
    let own = raw::attributes(&walk.objects[cache as usize]);
    let said = |name| own.as_ref().and_then(|own| raw::text(&own.get_item(name).ok()??)).unwrap_or_default();
    let (module, function) = (said("__module__"), said("__qualname__"));
    let globals = walk.context.modules.get_item(&module).ok().flatten().and_then(|module| raw::attributes(&module));
    let author = match globals {
        _ if module == "__main__" => Author::Main,
        Some(globals) if is_users_module(walk.context, &globals) => Author::UsersModule,
        _ => Author::Library,
    };
    let name = if matches!(author, Author::Main) { function } else { format!("{module}.{function}") };
    (Identity { name: format!("{name}() cache"), id: HolderId::Cache(name) }, author)
}
