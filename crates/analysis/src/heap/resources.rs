//! Resources: what a library or the driver keeps, and lets go of by a call of its own. Each is one holder, named by
//! what it is, however many of the library's objects lead to its memory. What a variable has too is the variable's, until
//! that has let go.

use rustc_hash::FxHashSet;

use super::{
    allocations::LiveBlock,
    input::{ReleasedBy, Resource, Root},
    result::{Removal, SearchResult},
};

/// Gives each its root, which the walk has made already if it met any of its objects.
pub(super) fn add_roots(roots: &mut Vec<Root>, resources: &[Resource]) {
    for resource in resources {
        let at = roots.iter().position(|root| root.id == resource.id).unwrap_or_else(|| {
            roots.push(Root { id: resource.id.clone(), ..Root::default() });
            roots.len() - 1
        });
        let root = &mut roots[at];
        root.name = resource.name.clone();
        root.binding.is_changed = false;
        root.binding.removal = match resource.released_by {
            ReleasedBy::Nothing => {
                Removal::Refused("The library has no known call that frees this memory safely.".into())
            }
            _ if resource.is_in_use => {
                Removal::Refused("The program is running, and would fail without this resource.".into())
            }
            _ => Removal::Resource(resource.loss.clone()),
        };
    }
}

/// Adds the bytes that no array shows.
pub(super) fn add_bytes(search: &mut SearchResult, resources: &[Resource], live: &[LiveBlock]) {
    for resource in resources {
        let Some(holder) = search.holders.iter_mut().find(|holder| holder.id == resource.id) else { continue };
        if resource.outside_bytes > 0 {
            // A CUDA graph keeps tensors that point into the free blocks of its pool, and those are counted already.
            let own: FxHashSet<_> = holder.blocks.iter().collect();
            let blocks = live.iter().filter(|block| own.contains(&block.address));
            holder.retained_bytes = blocks.map(|block| block.size_bytes).sum();
        }
        holder.outside_bytes = resource.outside_bytes;
        holder.retained_bytes += resource.in_use_bytes + resource.outside_bytes;
        // Whatever reaches nothing is not listed.
        holder.reachable_bytes = holder.retained_bytes.max(resource.is_unsized().into());
        for loss in &mut holder.drop_losses {
            loss.size_bytes = (!resource.is_unsized()).then_some(holder.retained_bytes);
        }
    }
}

/// Puts its own words in place of a path through the library's insides.
pub(super) fn describe(search: &mut SearchResult, resources: &[Resource]) {
    for resource in resources {
        for holder in search.holders.iter_mut().filter(|holder| holder.id == resource.id) {
            (holder.full_path, holder.parts, holder.remedies, holder.main_part) = Default::default();
            holder.path = resource.name.clone();
            holder.offloadable = false;
            holder.why = Some(resource.why.clone());
            holder.prevention = resource.prevention.clone();
        }
    }
}
