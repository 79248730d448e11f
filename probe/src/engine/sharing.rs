//! Memory that is shared through CUDA IPC: which processes have opened this one's, and what this one has received.

use vramscope_analysis::plans::MemoryState;
use vramscope_gpu::{Sampler, ipc_senders};
use vramscope_protocol::{
    holder::{Holder, HolderKind, Receiver},
    process_id::ProcessId,
};
use vramscope_system::{memory_maps, names};

/// The processes that have sent to this one, with this one among them if it has sent.
pub fn senders() -> Vec<u32> {
    ipc_senders(&memory_maps("self").unwrap_or_default())
}

pub fn receivers(nvml: &dyn Sampler) -> Vec<Receiver> {
    let own = std::process::id();
    let mut pids: Vec<_> =
        nvml.cards().iter().flat_map(|card| card.usage.keys().copied()).filter(|pid| *pid != own).collect();
    pids.sort_unstable();
    pids.dedup();
    pids.retain(|pid| memory_maps(*pid).is_some_and(|maps| ipc_senders(&maps).contains(&own)));
    let describe = |id: ProcessId| Receiver { pid: id.pid, name: names::describe(id).name, holders: None };
    pids.into_iter().filter_map(vramscope_system::identify).map(describe).collect()
}

/// Where no allocation was seen to be shared, the memory that has no object is all that can be suspected.
pub fn mark_sent(holders: &mut [Holder], receivers: &[Receiver], shared_ranges: &[(u64, u64)]) {
    let is_shared = |address: &u64| shared_ranges.iter().any(|(start, end)| (start..end).contains(&address));
    for holder in holders.iter_mut().filter(|holder| !receivers.is_empty() && holder.retained_bytes > 0) {
        match holder.kind {
            HolderKind::NoObject if shared_ranges.is_empty() => holder.receivers = receivers.into(),
            HolderKind::Shared => {
                holder.receivers = receivers.into();
                let others =
                    if receivers.len() > 1 { format!(" and {} more", receivers.len() - 1) } else { String::new() };
                holder.path = format!("sent to PID {} ({}){others}", receivers[0].pid, receivers[0].name);
            }
            _ if holder.blocks.iter().any(is_shared) => {
                holder.receivers = receivers.into();
                holder.why = Some("The memory may stay allocated after it is dropped in this process.".into());
            }
            _ => {}
        }
    }
}

/// A received tensor lies in none of the allocator's segments.
pub fn mark_received(holders: &mut [Holder], now: &MemoryState) {
    if now.conditions.no_segments.is_some() || now.unknown.is_some() {
        return;
    }
    let is_own = |address: u64| {
        now.segments
            .iter()
            .flatten()
            .filter(|it| it.library == "pytorch")
            .any(|it| (it.address..it.address + it.size_bytes).contains(&address))
    };
    let received = now
        .search
        .allocations
        .iter()
        .filter(|one| one.library == "pytorch" && one.swapped_bytes == 0 && !is_own(one.address));
    for allocation in received {
        for holder in holders.iter_mut().filter(|holder| holder.blocks.contains(&allocation.address)) {
            holder.received_bytes += allocation.size_bytes;
            holder.outside_bytes = holder.retained_bytes.min(holder.outside_bytes + allocation.size_bytes);
        }
    }
}
