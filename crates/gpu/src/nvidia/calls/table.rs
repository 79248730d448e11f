//! Keeps the allocations that are alive, and which GPU each device handle stands for.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::{
    decode::{Key, Memory},
    unwind::Function,
};
use crate::allocations::{Allocation, Allocations, CallStack, StackHistory};

/// Stacks that no allocation has any more are forgotten once there are this many more stacks than allocations.
const SPARE_STACKS: usize = 256;

pub fn this_thread() -> usize {
    // SAFETY: it cannot fail.
    unsafe { libc::pthread_self() as usize }
}

struct Entry {
    client: u32,
    parent: u32,
    allocation: Allocation,
}

#[derive(Default)]
pub struct Table {
    live: FxHashMap<Key, Entry>,
    /// By handle, what went with its device or its client. Waking a parked process makes it again for a new client.
    retired: FxHashMap<u32, Entry>,
    /// The client of the latest allocation.
    client: u32,
    stacks: FxHashSet<Arc<CallStack>>,
    uuids: FxHashMap<u32, Arc<str>>,
    stack_histories: FxHashMap<u32, StackHistory>,
    /// The latest allocation and its thread, which maps it next.
    unmapped: Option<(usize, Key)>,
    /// The live ones that other processes may open.
    shared: FxHashSet<Key>,
    is_confirmed: bool,
    pub version: u64,
    pub probe_thread: Option<usize>,
}

impl Table {
    pub fn allocate(&mut self, memory: Memory, stack: CallStack, function: Function) {
        let Memory { key: key @ (client, handle), parent, size_bytes, is_on_host } = memory;
        self.version += 1;
        let before = std::mem::replace(&mut self.client, client);
        // Parking closes the driver's files, which frees a client with no call.
        if before != client && self.live.contains_key(&(before, handle)) && function == Function::DriversOwn {
            self.retire(|entry| entry.client == before);
        }
        let is_same = |old: &Entry| old.client != client && old.allocation.size_bytes == size_bytes;
        let allocation = match self.retired.remove(&handle).filter(is_same) {
            Some(old) if function == Function::DriversOwn => old.allocation,
            _ => {
                let (stack, number) = (self.share_stack(stack), self.version);
                Allocation { uuid: None, size_bytes, address: None, is_on_host, is_shared: false, number, stack }
            }
        };
        let history = self.stack_histories.entry(parent).or_default();
        match function {
            _ if is_on_host || self.probe_thread == Some(this_thread()) => {}
            Function::NewContext => history.initial_bytes = history.initial_bytes.max(size_bytes),
            Function::SetLimit => history.chosen_bytes = history.chosen_bytes.max(size_bytes),
            Function::Allocate | Function::CreatePage | Function::DriversOwn | Function::Other => {}
        }
        self.live.insert(key, Entry { client, parent, allocation });
        self.unmapped = Some((this_thread(), key));
    }

    fn share_stack(&mut self, stack: CallStack) -> Arc<CallStack> {
        if self.stacks.len() > self.live.len() + self.retired.len() + SPARE_STACKS {
            self.stacks.retain(|known| Arc::strong_count(known) > 1);
        }
        self.stacks.get(&stack).cloned().unwrap_or_else(|| {
            let stack = Arc::new(stack);
            self.stacks.insert(stack.clone());
            stack
        })
    }

    pub fn map(&mut self, address: u64, size_bytes: u64, uuid: Option<[u8; 16]>) {
        let latest = self.unmapped.take_if(|(thread, _)| *thread == this_thread());
        let entry = latest.and_then(|(_, key)| self.live.get_mut(&key));
        if let Some(entry) = entry.filter(|entry| entry.allocation.size_bytes == size_bytes) {
            entry.allocation.address = Some(address);
            if !entry.allocation.is_on_host {
                if let Some(uuid) = uuid {
                    self.uuids.entry(entry.parent).or_insert_with(|| uuid::Uuid::from_bytes(uuid).to_string().into());
                }
                self.is_confirmed = true;
            }
        }
    }

    pub fn uuid_of(&self, device: u32) -> Option<String> {
        self.uuids.get(&device).map(ToString::to_string)
    }

    pub fn share(&mut self, key: Key) {
        if let Some(entry) = self.live.get_mut(&key) {
            entry.allocation.is_shared = true;
            self.shared.extend((!entry.allocation.is_on_host).then_some(key));
        }
    }

    pub fn has_shared(&self) -> bool {
        self.shared.iter().any(|key| self.live.contains_key(key))
    }

    pub fn free(&mut self, key @ (client, handle): Key) {
        if self.live.remove(&key).is_some() {
            self.shared.remove(&key);
            self.version += 1;
        } else if handle == client || self.stack_histories.contains_key(&handle) {
            self.retire(|entry| entry.client == client && (handle == client || entry.parent == handle));
        }
    }

    fn retire(&mut self, is_gone: impl Fn(&Entry) -> bool) {
        for ((_, handle), entry) in self.live.extract_if(|_, entry| is_gone(entry)) {
            self.retired.insert(handle, entry);
            self.version += 1;
        }
    }

    pub fn list(&self) -> Allocations {
        let uuid = |parent| self.uuids.get(&parent).cloned();
        let placed = |entry: &Entry| Allocation { uuid: uuid(entry.parent), ..entry.allocation.clone() };
        Allocations {
            live: self.live.values().map(placed).collect(),
            stack_histories: self.stack_histories.iter().map(|(parent, history)| (uuid(*parent), *history)).collect(),
            version: self.version,
            is_confirmed: self.is_confirmed,
            is_complete: false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allocate(table: &mut Table, key: Key, entry: usize, function: Function) {
        let memory = Memory { key, parent: 2, size_bytes: 4096, is_on_host: false };
        table.allocate(memory, CallStack { entry, ..CallStack::default() }, function);
    }

    #[test]
    fn a_woken_process_keeps_its_stacks_however_its_client_went() {
        for freed in [Some((1, 1)), Some((1, 2)), None] {
            let mut table = Table::default();
            allocate(&mut table, (1, 10), 100, Function::Other);
            allocate(&mut table, (1, 11), 110, Function::Other);
            freed.into_iter().for_each(|key| table.free(key));
            allocate(&mut table, (7, 11), 0, Function::DriversOwn);
            allocate(&mut table, (7, 10), 0, Function::DriversOwn);
            let mut entries: Vec<_> = table.list().live.iter().map(|one| one.stack.entry).collect();
            entries.sort_unstable();
            assert_eq!(entries, [100, 110]);
        }
    }

    #[test]
    fn stacks_do_not_pile_up() {
        let mut table = Table::default();
        for entry in 0..10_000 {
            allocate(&mut table, (1, 10), entry, Function::Other);
            table.free((1, 10));
        }
        assert!(table.stacks.len() <= SPARE_STACKS + 1);
    }
}
