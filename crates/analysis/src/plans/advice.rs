//! Says which action frees a holder's memory, and what that would take.

use vramscope_protocol::{
    holder::{Holder, HolderKind, Loss, Receiver, Remedy},
    text,
};

/// A row names so many of the things that its drop takes.
const MAX_LOSSES_NAMED: usize = 12;

/// The command that frees a holder's memory. `how` goes before an action's name, as `%vram `.
pub fn remedy(holder: &Holder, how: &str) -> String {
    if let Some(best) = offer(holder, how) {
        return best;
    }
    match holder.kind {
        HolderKind::Shared | HolderKind::NoObject if !holder.receivers.is_empty() => {
            format!("{} Once that has let go, `{how}reclaim` frees it here.", name_receivers(holder))
        }
        HolderKind::Shared => {
            format!("No process has it open. `{how}reclaim` frees it, unless it is still on its way to one.")
        }
        HolderKind::Garbage | HolderKind::Workspace | HolderKind::Orphan => format!("`{how}reclaim` frees it."),
        HolderKind::NoObject => format!("`{how}reclaim` frees it if it is in a library's cache."),
        HolderKind::Unknown => "It is a kind of holder that only a newer version knows.".into(),
        _ if holder.droppable => {
            format!("`{how}drop {}` frees it.{}", holder.id, drop_warning(holder).unwrap_or_default())
        }
        _ if holder.offloadable => format!("`{how}offload {}` moves its tensors to host RAM.", holder.id),
        _ => holder
            .prevention
            .as_ref()
            .map_or("Only the code that has it can free it.".into(), |line| format!("Run: {line}")),
    }
}

/// The processes that keep a holder's memory alive from outside, as sentences.
pub fn name_receivers(holder: &Holder) -> String {
    let verb = if holder.kind == HolderKind::NoObject { "may keep" } else { "keeps" };
    let sentence = |Receiver { pid, name, holders }: &Receiver| match holders.as_deref() {
        None => format!("PID {pid} ({name}) {verb} it through CUDA IPC."),
        Some([]) => format!("PID {pid} ({name}) has opened it through CUDA IPC, and no object there has it now."),
        Some(paths) => format!("PID {pid} ({name}) {verb} it through CUDA IPC, in `{}`.", paths.join("`, `")),
    };
    holder.receivers.iter().map(sentence).collect::<Vec<_>>().join(" ")
}

/// What a holder's drop takes, where that is not just what its row shows. It starts with a space.
pub fn drop_warning(holder: &Holder) -> Option<String> {
    let losses = &holder.drop_losses;
    let is_plain = |loss: &Loss| holder.kind.is_history() || (loss.what == holder.path && holder.shared_by.is_empty());
    let describe = |loss: &Loss| format!("{} ({})", loss.what, text::maybe_size(loss.size_bytes));
    let more = losses.len().checked_sub(MAX_LOSSES_NAMED).filter(|more| *more > 0);
    let more = more.map(|more| format!("and {more} more, which a dry run lists"));
    let named: Vec<_> = losses.iter().take(MAX_LOSSES_NAMED).map(describe).chain(more).collect();
    (!losses.iter().all(is_plain)).then(|| format!(" You would lose {}.", named.join(", ")))
}

/// The command for a part, as a shell or `%vram` takes it.
pub fn command(remedy: &Remedy) -> String {
    let action = serde_json::json!(remedy.action);
    let is_plain = remedy.part.chars().all(|c| c.is_alphanumeric() || "_.:".contains(c));
    let part = if is_plain { remedy.part.as_str().into() } else { shlex::try_quote(&remedy.part).unwrap_or_default() };
    format!("{} {part}", action.as_str().unwrap_or_default())
}

/// The holder's best remedy, as a sentence.
pub fn offer(holder: &Holder, how: &str) -> Option<String> {
    let remedy = holder.best_remedy.as_ref()?;
    let stays = if holder.weight_bytes > 0 { ", and the weights stay" } else { "" };
    Some(format!("`{how}{}` frees {}{stays}.", command(remedy), text::size(remedy.size_bytes)))
}
