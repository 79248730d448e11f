//! Names memory that several holders share, by the ones that its user would know.

use vramscope_protocol::{holder::HolderKind, holder_id::HolderId, text::clip};

use super::{input::Root, path::MAX_PATH};

/// The members that a joint entry names.
pub const MAX_MEMBERS_NAMED: usize = 3;
const MAX_MEMBERS_COMPARED: usize = 8;

/// Lower for a root that says more to the user.
fn rank(root: &Root) -> u8 {
    match root.kind() {
        HolderKind::Variable | HolderKind::Output | HolderKind::Traceback => 0,
        HolderKind::Global | HolderKind::Cache if root.binding.is_users => 0,
        HolderKind::Thread | HolderKind::Task if root.binding.is_users => 1,
        HolderKind::Global | HolderKind::Cache => 2,
        _ => 3,
    }
}

/// Returns the members to name, and the rest. A server's threads all reach its application, and say nothing about it.
///
/// Where none is the user's, the one with the shortest path is named. A longer one tends to lead through what changes
/// all the time, as an event loop's timers do.
pub fn choose_members(
    roots: &[Root],
    members: &[usize],
    mut path_length: impl FnMut(usize) -> usize,
) -> (Vec<usize>, Vec<usize>) {
    let mut members = members.to_vec();
    members.sort_by_key(|root| (rank(&roots[*root]), roots[*root].id != HolderId::main_thread()));
    let best = rank(&roots[members[0]]);
    let is_small =
        members.len() <= MAX_MEMBERS_NAMED && members.iter().all(|root| roots[*root].kind() != HolderKind::Thread);
    let compared = members.iter().copied().take(if best > 1 && !is_small { MAX_MEMBERS_COMPARED } else { 0 });
    match compared.min_by_key(|root| path_length(*root)) {
        Some(nearest) => members.into_iter().partition(|root| *root == nearest),
        None => members.into_iter().partition(|root| rank(&roots[*root]) == best || is_small),
    }
}

/// `a + b + c + 2 more`, with as many names as fit.
pub fn together(names: &[impl AsRef<str>], count: usize) -> String {
    let with = |named: usize| {
        let more = (count > named).then(|| format!("{} more", count - named));
        names[..named].iter().map(AsRef::as_ref).chain(more.as_deref()).collect::<Vec<_>>().join(" + ")
    };
    let mut shorter = (1..=names.len().min(MAX_MEMBERS_NAMED)).rev().map(with);
    shorter.find(|text| text.chars().count() <= MAX_PATH).unwrap_or_else(|| clip(&with(1), MAX_PATH - 1))
}
