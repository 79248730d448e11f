//! What the probe gives to a search: the graph of objects with its roots and arrays, and a way to look at them.

use rustc_hash::{FxHashMap, FxHashSet};
use vramscope_protocol::{action_kind::ActionKind, holder::HolderKind, holder_id::HolderId};

use super::{allocations::Array, graph::Node, path::Hop, result::Binding};

#[derive(Default)]
pub struct Root {
    pub id: HolderId,
    pub name: String,
    pub binding: Binding,
    pub entries: Vec<(Hop, Node)>,
    /// It counts only for what no other root reaches. So it is with a bare tensor that native code refers to, since
    /// that code usually belongs to an object which a visible root holds.
    pub weak: bool,
    /// What lies inside it is a library's private structure, and gets no rows.
    pub is_opaque: bool,
}

impl Root {
    /// A thread has none: each of its variables has a name of its own.
    pub fn has_one_value(&self) -> bool {
        self.entries.iter().all(|(hop, _)| *hop == Hop::Hidden)
    }

    pub fn kind(&self) -> HolderKind {
        HolderKind::of(&self.id)
    }

    pub(super) fn is_in_library(&self) -> bool {
        match self.kind() {
            HolderKind::Global | HolderKind::Thread | HolderKind::Cache => !self.binding.is_users,
            kind => matches!(kind, HolderKind::Libraries | HolderKind::Shell | HolderKind::Native),
        }
    }
}

#[derive(Default)]
pub struct Heap {
    pub node_count: usize,
    pub edges: Vec<(Node, Node)>,
    pub roots: Vec<Root>,
    pub arrays: Vec<Array>,
    pub resources: Vec<Resource>,
    /// The nodes of autograd graphs.
    pub in_graph: FxHashSet<Node>,
    /// Functions, methods, generators and the like. A path avoids them where it can.
    pub indirect: FxHashSet<Node>,
    /// The variables of a library's running functions, each with its thread's root. A path starts there last.
    pub library_locals: FxHashSet<(usize, Node)>,
    /// PyTorch's modules.
    pub models: FxHashSet<Node>,
    /// The references by which modules have their parameters and buffers, and tensors their gradients.
    pub weights: FxHashSet<(Node, Node)>,
    pub gradients: FxHashSet<(Node, Node)>,
    pub optimizer_state: Vec<Node>,
    /// The roots that can be named without their module, each with the length of that prefix.
    pub short_names: FxHashMap<usize, usize>,
    /// The references from the finished frames of stored errors to their variables, which `reclaim` cuts.
    pub error_variables: Vec<(Node, Node)>,
    /// Whether the rows of the largest holders are to say what would free them.
    pub wants_remedies: bool,
    /// Code that is still to run may start a backward pass.
    pub may_need_graphs: bool,
    /// Whether the search may have missed arrays.
    pub is_partial: bool,
}

/// Looks at the objects, which only the probe can.
pub trait Namer {
    /// How `parent` refers to each of `children`.
    fn hops(&self, parent: Node, children: &[Node]) -> Vec<Hop>;
    /// Equal for objects of one type.
    fn kind(&self, node: Node) -> usize;
    fn out_of_time(&self) -> bool;

    /// Like `hops`, with every name of a child that has several.
    fn all_hops(&self, parent: Node, children: &[Node]) -> Vec<(Node, Hop)> {
        children.iter().copied().zip(self.hops(parent, children)).collect()
    }

    /// Equal for objects of one type that refer to their children by the same hops. `None` where that is costly to tell.
    fn pattern(&self, _parent: Node, _children: &[Node]) -> Option<u64> {
        None
    }

    /// A sequence's length, for negative indexes.
    fn length(&self, _sequence: Node) -> Option<usize> {
        None
    }

    /// Whether it is an attribute of a model that is no layer, parameter or buffer. `parent` is the module or its dictionary.
    fn is_model_attribute(&self, _parent: Node) -> bool {
        false
    }

    /// Whether it is an array with nothing that a copy would lack: a class, attributes, a gradient or another's writes.
    fn can_be_copied(&self, _node: Node) -> bool {
        false
    }

    /// Whether a property of that name hides what the object's dictionary has.
    fn is_hidden_by_property(&self, _owner: Node, _name: &str) -> bool {
        false
    }

    fn may_offload(&self, _part: &[Reference]) -> bool {
        true
    }

    /// What `drop` or `clear` would do to a part. `None` if it would not work, or is not to be offered.
    fn edit(&self, _action: ActionKind, _part: &[Reference]) -> Option<Edit> {
        None
    }
}

/// For a heap that is empty.
pub struct NoObjects;

impl Namer for NoObjects {
    fn hops(&self, _: Node, _: &[Node]) -> Vec<Hop> {
        Vec::new()
    }

    fn kind(&self, _: Node) -> usize {
        0
    }

    fn out_of_time(&self) -> bool {
        false
    }
}

/// One of the references that make up a part.
#[derive(Clone, Debug)]
pub struct Reference {
    /// The object that the user would say has it, and the one that does, which may be that object's dictionary.
    /// Both are `NONE` for a root's own value.
    pub owner: Node,
    pub parent: Node,
    pub hop: Hop,
    pub child: Node,
}

pub struct Edit {
    /// Whether it takes layers, parameters or buffers out of a model.
    pub changes_model: bool,
    /// The references that go.
    pub cut: Vec<(Node, Node)>,
}

/// The mildest action that releases a resource.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub enum ReleasedBy {
    Reclaim,
    Reset,
    #[default]
    Drop,
    /// The library has no call that is known to be safe.
    Nothing,
}

/// What a library or the driver keeps, and lets go of by a call of its own.
#[derive(Clone, Debug, Default)]
pub struct Resource {
    pub id: HolderId,
    pub name: String,
    pub why: String,
    /// A line of code that can be run as it stands, and loses nothing.
    pub prevention: Option<String>,
    /// What the question says is lost.
    pub loss: String,
    pub released_by: ReleasedBy,
    /// What it has in the ledger's `in_use` row beyond its arrays, and what it has in other rows.
    pub in_use_bytes: u64,
    pub outside_bytes: u64,
    /// What releasing it returns beyond its arrays. `None` where that cannot be told.
    pub gain_bytes: Option<u64>,
    /// Whether code that is running would fail without it. Otherwise it is made again when it is needed.
    pub is_in_use: bool,
}

impl Resource {
    /// It takes memory, and nothing tells how much.
    pub fn is_unsized(&self) -> bool {
        self.gain_bytes.is_none() && self.released_by == ReleasedBy::Drop
    }
}
