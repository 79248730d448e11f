//! Answers the analysis's questions about objects: their names, and what an action would do to a part.

use std::{cell::RefCell, time::Instant};

use pyo3::{
    prelude::*,
    types::{PyDict, PyList, PyTuple},
};
use rustc_hash::FxHashMap;
use vramscope_analysis::heap::{Edit, Namer, Reference, graph::Node, path::Hop};
use vramscope_protocol::action_kind::ActionKind;

use super::{edits::Editor, raw};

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
