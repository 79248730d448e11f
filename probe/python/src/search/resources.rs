//! Tells which objects and names are the insides of a resource, such as compiled code, and so make one holder.

use pyo3::prelude::*;
use rustc_hash::FxHashMap;
use vramscope_analysis::heap::graph::Node;

use super::{context::Identity, walk::Walk};

pub fn objects_of_resources<'a>(walk: &Walk<'a, '_>) -> Vec<(Node, &'a Identity)> {
    let classes = walk
        .context
        .resources
        .iter()
        .flat_map(|(identity, classes, _)| classes.iter().map(move |class| (class.as_ptr() as usize, identity)));
    let classes: FxHashMap<_, _> = classes.collect();
    walk.examined()
        .filter_map(|(node, object)| Some((node, *classes.get(&(object.get_type_ptr() as usize))?)))
        .collect()
}

/// The resource that a root is part of.
pub fn resource_of(walk: &Walk, root: &Identity) -> Option<Identity> {
    let id = root.id.to_string();
    let has = |pieces: &[String]| pieces.iter().any(|piece| id.contains(piece));
    walk.context.resources.iter().find(|(.., pieces)| has(pieces)).map(|(identity, ..)| identity.clone())
}
