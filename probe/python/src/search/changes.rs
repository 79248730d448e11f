//! What `drop` or `clear` does to a part, as calls that `vramscope._release` makes.

use vramscope_analysis::heap::graph::{NONE, Node};
use vramscope_protocol::action_kind::ActionKind;

use super::raw::Object;

/// The functions of `vramscope._release` that change a part's owner.
#[derive(Clone, Copy, PartialEq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Way {
    RemoveKeys,
    RemoveItems,
    RemoveAt,
    RemoveMembers,
    ClearCache,
    SetNone,
    SetSlotsNone,
    DropGradient,
}

/// What the user is told is done.
#[derive(Clone, Copy, PartialEq)]
pub enum Effect {
    Removed,
    Deleted,
    SetNone,
    Emptied,
    /// Only the entries that hold memory go.
    Thinned,
}

pub struct Entry<'py> {
    /// What the way is given: a key, an item or a slot.
    pub key: Object<'py>,
    /// The references that go with it, as far as they lead to memory.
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

    pub fn targets(self) -> impl Iterator<Item = Node> {
        self.to.into_iter().filter(|node| *node != NONE)
    }

    pub fn is_empty(self) -> bool {
        self.targets().next().is_none()
    }
}

pub struct Change<'py> {
    pub way: Way,
    pub effect: Effect,
    pub target: Object<'py>,
    pub entries: Vec<Entry<'py>>,
    /// Whether some entries that hold memory stay, because running code may read them.
    pub spares_entries: bool,
}

#[derive(Default)]
pub struct Changes<'py>(pub Vec<Change<'py>>);

impl Changes<'_> {
    pub fn action(&self) -> ActionKind {
        let empties = self.0.iter().any(|change| matches!(change.effect, Effect::Emptied | Effect::Thinned));
        if empties { ActionKind::Clear } else { ActionKind::Drop }
    }

    pub fn cut(&self) -> Vec<(Node, Node)> {
        self.0
            .iter()
            .flat_map(|change| &change.entries)
            .flat_map(|entry| entry.cut.targets().map(|to| (entry.cut.from, to)))
            .collect()
    }

    /// The line in the list of losses.
    pub fn describe(&self, name: &str) -> String {
        let has = |effect| self.0.iter().any(|change| change.effect == effect);
        match () {
            _ if has(Effect::Thinned) => format!("the entries of {name} that hold memory"),
            _ if has(Effect::Emptied) => format!("the contents of {name}"),
            _ if has(Effect::Deleted) && has(Effect::SetNone) => format!("{name}, which is deleted or set to None"),
            _ if has(Effect::Deleted) => format!("{name}, which is deleted"),
            _ if has(Effect::SetNone) => format!("{name}, which is set to None"),
            _ => format!("{name}, which is removed"),
        }
    }
}
