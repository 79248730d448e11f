//! Answers the analysis's questions about objects: their names, and what an action would do to a part.

use std::{cell::RefCell, hash::Hasher, time::Instant};

use pyo3::{
    prelude::*,
    types::{PyDict, PyList, PyTuple},
};
use rustc_hash::{FxHashMap, FxHasher};
use vramscope_analysis::heap::{Edit, Namer, Reference, graph::Node, path::Hop};
use vramscope_protocol::action_kind::ActionKind;

use super::{edits::Editor, raw};

const MAX_RECORD_FIELDS: usize = 64;

pub struct Inspector<'a, 'w, 'py> {
    pub editor: Editor<'a, 'w, 'py>,
    gathered: RefCell<FxHashMap<(usize, String), bool>>,
}

impl<'a, 'w, 'py> Inspector<'a, 'w, 'py> {
    pub fn new(editor: Editor<'a, 'w, 'py>) -> Self {
        Self { editor, gathered: RefCell::default() }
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

    fn has_gathered(&self, parent: Node, name: &str) -> bool {
        let Some(module) = self.editor.rooted.models.owners.get(&parent) else { return false };
        let mut known = self.gathered.borrow_mut();
        *known
            .entry((self.kind(*module), name.into()))
            .or_insert_with(|| self.editor.class(*module).has_gained(self.editor.walk, name))
    }

    fn edit(&self, action: ActionKind, root: usize, part: &[Reference]) -> Option<Edit> {
        let edits = self.editor.plan(action, root, part).ok()?;
        Some(Edit { action: edits.action(), cut: edits.cut() })
    }
}
