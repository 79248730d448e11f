//! Why a holder keeps more than it seems to, and the line that would prevent it.

use vramscope_protocol::{
    holder::{Holder, HolderKind},
    text::size,
};

use super::{
    AUTOGRAD_CYCLES,
    result::{Binding, Removal},
    tree::Summary,
};

#[derive(Default)]
pub struct Description {
    /// The last part of the path that is Python's syntax, without the frames before it or an autograd graph after it.
    pub expression: String,
    pub ends_in_graph: bool,
    /// Whether the path goes through a function's variable.
    pub passes_function: bool,
    /// Whether the path leads to what has piled up in a model, and not to the model itself.
    pub has_piled_up: bool,
    pub summary: Summary,
}

/// Whether `del` of its name is advice that the user can follow, and that breaks nothing.
fn may_delete(holder: &Holder, binding: &Binding) -> bool {
    matches!(holder.kind, HolderKind::Variable | HolderKind::Global)
        && binding.is_users
        && binding.removal == Removal::Whole
}

/// Returns (why, prevention) for the holder, whose `bytes` are described. A joint entry has no `binding`.
pub fn advise(
    holder: &Holder,
    binding: Option<&Binding>,
    bytes: u64,
    found: &Description,
) -> (Option<String>, Option<String>) {
    let kind = holder.kind;
    let name = &*holder.name;
    let removal = binding.map(|binding| &binding.removal);
    let expression = &*found.expression;
    // Several tensors under one path: the cure goes where each is stored.
    let cure = |method: &str, is_one: bool| match is_one {
        true => format!("{expression} = {expression}.{method}()"),
        false => format!("tensor.{method}()  # before it is stored in {expression}"),
    };
    let written_by_user = binding.is_some_and(|binding| binding.is_users);
    let (why, prevention) = match kind {
        _ if written_by_user && found.summary.graph_bytes * 2 > bytes => (
            "It keeps an autograd graph, with every tensor that was saved for the backward pass.".into(),
            cure("detach", found.ends_in_graph),
        ),
        _ if written_by_user && found.summary.shown_bytes < bytes / 2 => (
            format!(
                "It keeps views, which show {} of the {} behind them.",
                size(found.summary.shown_bytes),
                size(bytes)
            ),
            cure("clone", found.summary.tensor_count == 1),
        ),
        HolderKind::Global if found.passes_function && written_by_user => (
            "It keeps a function's variables alive, through a closure or a stored error.".into(),
            format!("{name} = None  # of an error, store str(error)"),
        ),
        _ if written_by_user && found.has_piled_up => {
            ("It has piled up in a model, which can stay.".into(), String::new())
        }
        _ if binding.is_some_and(|binding| may_delete(holder, binding)) => (String::new(), format!("del {name}")),
        HolderKind::Variable | HolderKind::Global => {
            let why = match removal {
                Some(Removal::Unsafe) if binding.is_some_and(|binding| binding.is_in_use) => {
                    "Running code still uses it."
                }
                Some(Removal::Unsafe) => {
                    "Code uses this name, and no way is known to free it that keeps that code working."
                }
                Some(Removal::InPlace(_)) => {
                    "Code uses this name, so `drop` leaves it and takes out what holds memory."
                }
                _ => "",
            };
            (why.into(), String::new())
        }
        HolderKind::Output => (
            "IPython keeps every value that a cell displays, even after `del`.".into(),
            "print(value)  # or end the cell with a semicolon".into(),
        ),
        HolderKind::Traceback => (
            "A stored error keeps the variables of every function that it passed through.".into(),
            "except (Exception, KeyboardInterrupt) as error: print(error)".into(),
        ),
        HolderKind::Cache => (
            "The cache keeps the arguments and the result of every call.".into(),
            format!("{}.cache_clear()", name.trim_end_matches("() cache")),
        ),
        HolderKind::Thread => {
            let cure = if written_by_user { format!("del {}", stem(expression)) } else { String::new() };
            ("A function that is still running keeps it.".into(), cure)
        }
        HolderKind::SignalHandler => (
            "The interpreter keeps a signal handler, with all that it refers to.".into(),
            format!("signal.signal(signal.{}, signal.SIG_DFL)", name.trim_end_matches(" handler")),
        ),
        HolderKind::Shell => ("It was registered with IPython.".into(), "get_ipython().events.unregister(…)".into()),
        HolderKind::Native => (
            "Only native code refers to it, as to a hook, a callback or an exit handler.".into(),
            "handle.remove()  # undo the registration, or register a weakref.WeakMethod".into(),
        ),
        HolderKind::Garbage if holder.id == AUTOGRAD_CYCLES => (
            "A tensor and its own autograd graph keep each other alive, which `gc.collect()` cannot undo.".into(),
            "tensor.detach()  # in a pack hook, or wherever the graph stores its own output".into(),
        ),
        HolderKind::Garbage => ("It is part of a cycle that nothing refers to.".into(), "gc.collect()".into()),
        HolderKind::Workspace => (
            "cuBLAS keeps a workspace for each thread and stream that multiplied matrices.".into(),
            "torch._C._cuda_clearCublasWorkspaces()".into(),
        ),
        HolderKind::Orphan => (
            "Its owner died on another thread than its context's, where PyCUDA cannot free it.".into(),
            "buffer.free()  # before context.pop()".into(),
        ),
        HolderKind::NoObject => (
            "A library keeps it in native code: the autocast cache, DDP's buckets, a CUDA graph.".into(),
            String::new(),
        ),
        HolderKind::Libraries => ("They reach it through an object that they all share.".into(), String::new()),
        HolderKind::Task => ("A task that waits keeps the variables of its coroutines.".into(), "task.cancel()".into()),
        HolderKind::Shared => (
            "It was sent through CUDA IPC, and stays until every receiver has let go of it.".into(),
            "tensor = received.clone(); del received  # in the receiver".into(),
        ),
        HolderKind::Resource | HolderKind::Unknown => Default::default(),
        HolderKind::Joint => ("It is freed only when all of them let go.".into(), String::new()),
    };
    let said = |text: String| (!text.is_empty()).then_some(text);
    (said(why), said(prevention))
}

/// `del a, b`, where every member of a joint entry is a name of the user's.
pub fn joint_prevention<'a>(members: impl Iterator<Item = (&'a Holder, &'a Binding)>) -> Option<String> {
    let name = |(member, binding): (&'a Holder, _)| may_delete(member, binding).then_some(&*member.name);
    Some(format!("del {}", members.map(name).collect::<Option<Vec<_>>>()?.join(", ")))
}

/// `model` of `model.layers[0]`.
fn stem(expression: &str) -> &str {
    expression.split(['.', '[']).next().unwrap_or(expression)
}
