//! Answers the analysis's questions about objects: their names, and what an action would do to a part.

use std::{hash::Hasher, time::Instant};

use pyo3::{
    prelude::*,
    types::{PyDict, PyList, PyTuple},
};
use rustc_hash::FxHasher;
use vramscope_analysis::heap::{Edit, Namer, Reference, graph::Node, path::Hop};
use vramscope_protocol::action_kind::ActionKind;

use super::{aftermath::Edge, edits::Editor, numpy, raw};

const MAX_RECORD_FIELDS: usize = 64;

pub struct Inspector<'a, 'w, 'py> {
    pub editor: Editor<'a, 'w, 'py>,
}

impl Inspector<'_, '_, '_> {
    /// Those of the references that lead to memory.
    pub fn holding(&self, mut cut: Vec<Edge>) -> Vec<Edge> {
        cut.retain(|(_, to)| self.editor.rooted.holds[*to as usize]);
        cut
    }
}

impl Namer for Inspector<'_, '_, '_> {
    fn hops(&self, parent: Node, children: &[Node]) -> Vec<Hop> {
        self.all_hops(parent, children).into_iter().take(children.len()).map(|(_, hop)| hop).collect()
    }

    fn all_hops(&self, parent: Node, children: &[Node]) -> Vec<(Node, Hop)> {
        let mut named = self.editor.walk.name_references(parent, children);
        for (child, hop) in &mut named {
            if let (
                Some(table @ Hop::Table { name, .. }),
                Hop::Attribute(own) | Hop::Name(own) | Hop::Table { name: own, .. },
            ) = (self.editor.rooted.models.tables.get(child), &*hop)
                && own == name
            {
                *hop = table.clone();
            }
        }
        named
    }

    fn kind(&self, node: Node) -> usize {
        self.editor.object(node).get_type_ptr() as usize
    }

    fn pattern(&self, parent: Node, children: &[Node]) -> Option<u64> {
        let (object, mut pattern) = (self.editor.object(parent), FxHasher::default());
        let is_child = |one: &raw::Object| children.iter().any(|child| self.editor.object(*child).is(one));
        match object.cast::<PyDict>() {
            Ok(dict) if dict.len() > MAX_RECORD_FIELDS => return None,
            Ok(dict) => dict
                .iter()
                .filter(|(_, value)| is_child(value))
                .for_each(|(key, _)| pattern.write_usize(raw::address(&key))),
            // A tuple's hops are places. Objects of one class keep their attributes in one order.
            Err(_) => {
                let referents = Some(raw::referents(object)).filter(|all| all.len() <= MAX_RECORD_FIELDS)?;
                pattern.write_usize(referents.len());
                referents
                    .iter()
                    .enumerate()
                    .filter(|(_, one)| is_child(one))
                    .for_each(|(at, _)| pattern.write_usize(at));
            }
        }
        Some(pattern.finish())
    }

    fn out_of_time(&self) -> bool {
        Instant::now() >= self.editor.walk.deadline
    }

    fn length(&self, sequence: Node) -> Option<usize> {
        let object = self.editor.object(sequence);
        match object.cast::<PyDict>() {
            Ok(table) => self.editor.rooted.models.tables.contains_key(&sequence).then(|| table.len()),
            _ if object.get_type().is(&self.editor.walk.context.types.deque) => object.len().ok(),
            _ => (object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>())
                .then(|| raw::items(object).count()),
        }
    }

    fn is_model_attribute(&self, parent: Node) -> bool {
        self.editor.rooted.models.owners.contains_key(&parent)
    }

    fn can_be_copied(&self, node: Node) -> bool {
        let (walk, object) = (self.editor.walk, self.editor.object(node));
        walk.torch.as_ref().is_some_and(|torch| torch.can_be_copied(object))
            || walk.context.ndarray.as_ref().is_some_and(|ndarray| numpy::can_be_copied(object, ndarray))
    }

    fn is_hidden_by_property(&self, owner: Node, name: &str) -> bool {
        let walk = self.editor.walk;
        walk.objects.get(owner as usize).is_some_and(|owner| walk.property(owner, name).is_some())
    }

    fn may_offload(&self, part: &[Reference]) -> bool {
        self.editor.check_offload(part).is_ok()
    }

    fn edit(&self, action: ActionKind, part: &[Reference]) -> Option<Edit> {
        let changes = self.editor.plan(action, part).ok().filter(|_| self.editor.is_offered(action, part))?;
        let cut = self.holding(changes.cut());
        let changes_model = cut.iter().any(|(from, _)| self.editor.rooted.models.module_tables.contains(from));
        Some(Edit { changes_model, cut })
    }
}
