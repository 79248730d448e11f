//! Why a holder keeps more than it seems to, and the line that would prevent it.

use super::tree::Description;
use crate::{
    holder::{Holder, HolderKind},
    text::size,
};

/// Returns (why, prevention) for the holder `name`, whose `bytes` are described.
pub fn advise(kind: HolderKind, name: &str, bytes: u64, found: &Description) -> (Option<String>, Option<String>) {
    let path = found.path.trim_end_matches(" → autograd graph");
    let expression = path.rsplit(" → ").next().unwrap_or(path);
    // Several tensors under one path: the cure goes where each is stored.
    let cure = |method: &str, is_one: bool| match is_one {
        true => format!("{expression} = {expression}.{method}()"),
        false => format!("tensor.{method}()  # before it is stored in {expression}"),
    };
    let written_by_user = matches!(kind, HolderKind::Variable | HolderKind::Global | HolderKind::Thread);
    let (why, prevention) = match kind {
        _ if written_by_user && found.graph_bytes * 2 > bytes => (
            "It keeps an autograd graph, with every tensor that was saved for the backward pass.".into(),
            cure("detach", path.len() < found.path.len()),
        ),
        _ if written_by_user && found.shown_bytes < bytes / 2 => (
            format!("It keeps views, which show {} of the {} behind them.", size(found.shown_bytes), size(bytes)),
            cure("clone", found.tensor_count == 1),
        ),
        HolderKind::Global if found.path.contains("() → ") => (
            "It keeps a function's variables alive, through a closure or a stored error.".into(),
            format!("{name} = None  # of an error, store str(error)"),
        ),
        HolderKind::Variable | HolderKind::Global => (String::new(), format!("del {name}")),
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
            ("A function that is still running keeps it.".into(), format!("del {}", stem(expression)))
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
        HolderKind::Joint => ("It is freed only when all of them let go.".into(), String::new()),
    };
    let said = |text: String| (!text.is_empty()).then_some(text);
    (said(why), said(prevention))
}

/// `del a, b`, where every member of a joint entry is a name.
pub fn joint_prevention<'a>(members: impl Iterator<Item = &'a Holder>) -> Option<String> {
    let name =
        |member: &'a Holder| matches!(member.kind, HolderKind::Variable | HolderKind::Global).then_some(&*member.name);
    Some(format!("del {}", members.map(name).collect::<Option<Vec<_>>>()?.join(", ")))
}

/// `model` of `model.layers[0]`.
fn stem(expression: &str) -> &str {
    expression.split(['.', '[']).next().unwrap_or(expression)
}
