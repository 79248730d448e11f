//! How a holder or a part lets go, as calls that `vramscope._release` makes.

use pyo3::{prelude::*, types::PyList};
use vramscope_analysis::heap::graph::{NONE, Node};

use super::{aftermath::Edge, raw::Object};

/// The functions of `vramscope._release`.
#[derive(Clone, Copy, PartialEq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Way {
    Unbind,
    ForgetOutput,
    ForgetError,
    Cancel,
    RemoveKeys,
    RemoveItems,
    RemoveAt,
    RemoveMembers,
    ClearCache,
    CallClear,
    CloseFigures,
    SetNone,
    SetSlotsNone,
    DropGradient,
    Detach,
    CutTraceback,
    ClearFrame,
}

/// What the user is told is done.
#[derive(Clone, Copy, PartialEq)]
pub enum Effect {
    Removed,
    Deleted,
    SetNone,
    Emptied,
    Detached,
}

pub struct Entry<'py> {
    /// What the way is given: a key, an item or a slot.
    pub key: Object<'py>,
    /// What a key must still stand for.
    pub value: Option<Object<'py>>,
    pub cut: Cut,
}

/// References of one object. A container may have millions of entries, so they are kept in place.
#[derive(Clone, Copy)]
pub struct Cut {
    from: Node,
    to: [Node; 3],
}

impl Cut {
    pub fn new(from: Option<Node>, to: [Option<Node>; 3]) -> Self {
        Self { from: from.unwrap_or(NONE), to: to.map(|node| from.and(node).unwrap_or(NONE)) }
    }

    pub fn one(from: Node, to: Node) -> Self {
        Self { from, to: [to, NONE, NONE] }
    }

    pub fn targets(self) -> impl Iterator<Item = Node> {
        self.to.into_iter().filter(|node| *node != NONE)
    }
}

pub struct Change<'py> {
    pub way: Way,
    pub effect: Effect,
    pub target: Object<'py>,
    pub entries: Vec<Entry<'py>>,
}

impl<'py> Change<'py> {
    fn leaves_items(&self) -> bool {
        self.target.cast::<PyList>().is_ok_and(|list| list.len() > self.entries.len())
    }

    /// A call that takes no keys, and cuts these references.
    pub fn whole(way: Way, target: &Object<'py>, cut: impl IntoIterator<Item = Edge>) -> Self {
        let entry = |(from, to)| Entry {
            key: target.py().None().into_bound(target.py()),
            value: None,
            cut: Cut::one(from, to),
        };
        Self { way, effect: Effect::Emptied, target: target.clone(), entries: cut.into_iter().map(entry).collect() }
    }
}

#[derive(Default)]
pub struct Changes<'py>(pub Vec<Change<'py>>);

impl Changes<'_> {
    /// All the references that go, also those that lead to no memory.
    pub fn cut(&self) -> Vec<Edge> {
        let entries = self.0.iter().flat_map(|change| &change.entries);
        entries.flat_map(|entry| entry.cut.targets().map(|to| (entry.cut.from, to))).collect()
    }

    /// The line in the list of losses.
    pub fn describe(&self, name: &str) -> String {
        let has = |effect| self.0.iter().any(|change| change.effect == effect);
        match (has(Effect::Deleted), has(Effect::SetNone)) {
            _ if has(Effect::Emptied) => format!("the contents of {name}"),
            _ if has(Effect::Detached) => format!("{name}, which is detached. The values stay, and need no gradient"),
            (true, true) => format!("{name}, which is deleted or set to None"),
            (true, false) => format!("{name}, which is deleted"),
            (false, true) => format!("{name}, which is set to None"),
            (false, false) if name.contains("[*]") && self.0.iter().any(Change::leaves_items) => {
                format!("the items of {name} that hold memory. The other items stay, and move up")
            }
            (false, false) => format!("{name}, which is removed"),
        }
    }
}
