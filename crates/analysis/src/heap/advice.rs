//! Why a holder keeps more than it seems to and, where one can be written, the line that would prevent it.

use vramscope_protocol::{
    holder::{Holder, HolderKind},
    holder_id::HolderId,
    text::size,
};

use super::{
    path::{Hop, expression},
    tree::Summary,
};

#[derive(Default)]
pub struct Description {
    /// The way to most of the memory.
    pub hops: Vec<Hop>,
    /// Whether the root is in code that the user wrote, and so can change.
    pub is_users: bool,
    /// Whether the root's own value is an array that a copy could stand in for.
    pub can_be_copied: bool,
    pub may_need_graphs: bool,
    pub summary: Summary,
}

impl Description {
    fn keeps_graph(&self, bytes: u64) -> bool {
        self.is_users && self.summary.graph_bytes * 2 > bytes
    }

    fn keeps_views(&self, bytes: u64) -> bool {
        self.is_users && self.summary.shown_bytes < bytes / 2
    }

    fn copy_method(&self) -> &'static str {
        if self.summary.library == "pytorch" { "clone" } else { "copy" }
    }

    /// What is true of the memory itself, whichever roots reach it.
    fn cause(&self, bytes: u64) -> Option<String> {
        let has = |wanted: fn(&Hop) -> bool| self.hops.iter().any(wanted);
        if self.keeps_graph(bytes) {
            Some(
                "This holder keeps an autograd graph, with every tensor that was saved for the backward pass. If no \
                 backward pass will need the graph, store the tensor detached."
                    .into(),
            )
        } else if self.keeps_views(bytes) {
            let (shown, whole) = (size(self.summary.shown_bytes), size(bytes));
            Some(format!(
                "This holder keeps views, which use only {shown} of the {whole} that they keep alive. Store \
                          copies instead."
            ))
        } else if has(|hop| matches!(hop, Hop::Attribute(name) if is_hook_table(name))) {
            Some(
                "A module's hooks keep this memory. A hook stays until the handle from its registration is removed."
                    .into(),
            )
        } else {
            None
        }
    }
}

/// As `_forward_hooks` is.
pub fn is_hook_table(attribute: &str) -> bool {
    attribute.starts_with('_') && attribute.ends_with("_hooks")
}

const STORED_ERROR: &str = "A stored error keeps the variables of every function that it passed through.";

/// `bytes` are those that `found` describes.
pub fn why(holder: &Holder, bytes: u64, found: &Description) -> Option<String> {
    let passes_error = found.hops.iter().skip(1).any(|hop| matches!(hop, Hop::Frame(_)));
    let of_kind = match holder.kind {
        HolderKind::Traceback => STORED_ERROR,
        HolderKind::Variable | HolderKind::Global | HolderKind::Joint if passes_error => STORED_ERROR,
        HolderKind::Output => {
            "IPython keeps every value that a cell displays, even after `del`. A semicolon at the cell's end prevents that."
        }
        HolderKind::Cache => "The cache keeps the arguments and the result of every call.",
        HolderKind::Thread => "A function that is still running keeps this memory.",
        HolderKind::SignalHandler => {
            "The interpreter keeps a signal handler, and everything that the handler refers to."
        }
        HolderKind::ExitFunction => "`atexit` keeps each function and its arguments until the program ends.",
        HolderKind::Shell => "This object was registered with IPython.",
        HolderKind::Native => "Only native code refers to this object, which is typical of a hook or a callback.",
        HolderKind::Garbage if holder.id == HolderId::AutogradCycles => {
            "A tensor and its own autograd graph keep each other alive, which `gc.collect()` cannot undo. Detach what a \
             pack hook returns, or what a function stores on its context."
        }
        HolderKind::Garbage => {
            "This memory is in an unreachable reference cycle. A later garbage collection will free it."
        }
        HolderKind::Workspace => "cuBLAS keeps a workspace for each thread and stream that multiplied matrices.",
        HolderKind::Orphan => {
            "The buffer's Python object was deleted on a thread other than its context's thread, where PyCUDA cannot \
             free the buffer. Free each buffer before its context is popped."
        }
        HolderKind::NoObject => {
            "A library keeps this memory in native code, for example in the autocast cache, \
                                 DDP's buckets or a CUDA graph."
        }
        HolderKind::Libraries => "These globals all reach the memory through one shared object.",
        HolderKind::Task => "A waiting task keeps the variables of its coroutines.",
        HolderKind::Shared => "This memory was sent through CUDA IPC, and stays until every receiver has released it.",
        HolderKind::Joint if holder.why.is_none() => "This memory is freed only when all of these holders release it.",
        HolderKind::Variable | HolderKind::Global | HolderKind::Joint | HolderKind::Resource | HolderKind::Unknown => {
            ""
        }
    };
    found.cause(bytes).or((!of_kind.is_empty()).then(|| of_kind.into()))
}

/// Only a variable has a path that its user can type, and only one tensor can be cured by one line.
pub fn prevention(holder: &Holder, bytes: u64, found: &Description) -> Option<String> {
    let HolderId::Variable(variable) = &holder.id else { return None };
    let is_base = |hop: &Hop| matches!(hop, Hop::Attribute(name) if name == "_base" || name == "base");
    if found.keeps_graph(bytes) {
        let tensor = found.hops.strip_suffix(&[Hop::Graph]).filter(|_| !found.may_need_graphs)?;
        // A view's graph is its base's, and a view cannot be detached in place.
        let end = tensor.iter().position(is_base).unwrap_or(tensor.len());
        let line = match expression(variable, &tensor[..end])? {
            name if name == *variable => format!("{name} = {name}.detach()"),
            path if end == tensor.len() => format!("{path}.detach_()"),
            _ => return None,
        };
        // The next cell is not written yet, so the condition goes wherever the line is shown or pasted.
        return Some(format!("{line}  # only if no backward pass will use it"));
    }
    let is_the_view = found.hops.iter().all(|hop| *hop == Hop::Hidden || is_base(hop)) && found.can_be_copied;
    let name = expression(variable, &[]).filter(|_| found.keeps_views(bytes) && is_the_view)?;
    Some(format!("{name} = {name}.{}()", found.copy_method()))
}
