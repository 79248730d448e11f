//! Finds the container whose items have filled the memory. A smaller batch only puts such an error off.

use vramscope_protocol::{
    holder::{Holder, HolderKind, Holders, Part},
    text::size,
};

/// Fewer may be one step's own, as a tuple of hidden states is.
const LEAST_ITEMS: usize = 8;
/// Of the memory that was in use, in percent.
const LEAST_SHARE: u64 = 40;
/// Containers that have an item for each layer or parameter.
const OF_A_MODEL: [&str; 5] = [".state[", "layers[", "_cache[", "past_key_values", "hidden_states"];

pub const GATHERED_OUTPUTS: &str = "\
    Trainer keeps every batch's logits on the GPU for `compute_metrics`. Pass `preprocess_logits_for_metrics`, to keep \
    only what the metric needs, such as `logits.argmax(-1)`. A smaller batch cannot help.";

#[derive(Clone, Debug, PartialEq)]
pub struct Collection {
    /// A sentence on what holds how much.
    pub account: String,
    pub cure: String,
    /// Nothing but the program's mistake keeps it.
    pub is_leak: bool,
}

/// The outermost row that stands for many items, and has so much.
fn folded(parts: &[Part], least_bytes: u64) -> Option<&Part> {
    let large = parts.iter().find(|part| part.size_bytes >= least_bytes)?;
    if large.count >= LEAST_ITEMS { Some(large) } else { folded(&large.parts, least_bytes) }
}

fn describe(holder: &Holder, least_bytes: u64) -> Option<Collection> {
    let (path, bytes) = (&holder.path, size(holder.retained_bytes));
    let whole =
        |cure: &str, is_leak| Collection { account: format!("`{path}` holds {bytes}."), cure: cure.into(), is_leak };
    match holder.kind {
        _ if path.contains("evaluation_loop()") && path.contains("all_preds") => Some(whole(GATHERED_OUTPUTS, false)),
        HolderKind::Cache if !holder.in_library => Some(whole(
            "A function's cache keeps the arguments and the result of every call, and for a method also the object. \
             Remove the cache, or call its `cache_clear()` after each use.",
            true,
        )),
        HolderKind::ExitFunction => Some(whole(
            "`atexit` keeps each function with its object until the program ends. Call `atexit.unregister` when the \
             object is no longer needed.",
            true,
        )),
        _ if holder.in_library || holder.weight_bytes > 0 => None,
        _ => {
            let items = folded(&holder.parts, least_bytes)?;
            let container = &items.path[..items.path.find("[*]")?];
            let cure = match path.ends_with("autograd graph") {
                true => {
                    "Each item keeps its step's autograd graph. Store `.item()` or `.detach()` of the tensor instead."
                }
                false => "Keep fewer items, or move each item to the host's RAM before you store it.",
            };
            let account = format!("`{container}` holds {} in {} similar items.", size(items.size_bytes), items.count);
            let is_models = OF_A_MODEL.iter().any(|words| items.path.contains(words));
            (!is_models).then(|| Collection { account, cure: cure.into(), is_leak: false })
        }
    }
}

/// `in_use_bytes` is from the moment of the error, which may be well before the search.
pub fn find(found: &Holders, in_use_bytes: u64) -> Option<Collection> {
    let least = (in_use_bytes / 100 * LEAST_SHARE).max(1);
    found.holders.iter().filter(|holder| holder.retained_bytes >= least).find_map(|holder| describe(holder, least))
}
