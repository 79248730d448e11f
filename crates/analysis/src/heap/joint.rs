//! Names memory that several holders share, by the ones that its user would know.

use vramscope_protocol::{holder::HolderKind, text::clip};

use super::{input::Root, path::MAX_PATH};

/// The members that a joint entry names.
pub const MAX_MEMBERS_NAMED: usize = 3;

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
pub fn choose_members(roots: &[Root], members: &[usize]) -> (Vec<usize>, Vec<usize>) {
    let mut members = members.to_vec();
    members.sort_by_key(|root| rank(&roots[*root]));
    let best = rank(&roots[members[0]]);
    let is_small =
        members.len() <= MAX_MEMBERS_NAMED && members.iter().all(|root| roots[*root].kind() != HolderKind::Thread);
    members.into_iter().partition(|root| rank(&roots[*root]) == best || is_small || best > 2)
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
