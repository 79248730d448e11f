//! Moves the memory of PyTorch's storages to host RAM and back, and keeps the account of what is there.
//!
//! A block either gets a new address in a chunk of host RAM, or keeps its address while its pages change sides. Either
//! way its storage gets the probe's deleter, so PyTorch never hands that memory out again. Everything here that changes
//! memory needs the program at a standstill.

mod handle_table;
mod memory;
mod moving;
mod releasing;

use std::collections::BTreeMap;

pub use memory::Device;
use memory::Mapping;
pub use moving::{UNABLE, check_host_ram, no_room};
use vramscope_analysis::heap::LiveBlock;
use vramscope_gpu::{HostMemorySign, Properties};
use vramscope_protocol::holder::HolderKind;

use crate::storage::{self, Deleter};

const LIBRARY: &str = "pytorch";

struct SwappedBlock {
    size_bytes: u64,
    stream: u64,
    /// PyTorch's own.
    deleter: Deleter,
    /// The address of its chunk. A block that has kept its address has none.
    chunk: Option<u64>,
    /// The program has let go of it, but a kernel may still use it.
    is_freed: bool,
}

struct Chunk {
    mapping: Mapping,
    /// How many blocks have their data in it.
    block_count: usize,
}

/// A page of an expandable segment that has host RAM behind it.
struct HostPage {
    size_bytes: u64,
    /// Of the device memory that it had.
    properties: Properties,
}

/// What one device has swapped. Each table is by address.
#[derive(Default)]
pub struct Swapped {
    blocks: BTreeMap<u64, SwappedBlock>,
    chunks: BTreeMap<u64, Chunk>,
    pages: BTreeMap<u64, HostPage>,
    /// Whether the device has been seen to use host RAM. `None` until that is tried.
    is_able: Option<bool>,
    /// It is there from before any host memory is made until the last has gone.
    sign: Option<HostMemorySign>,
}

/// By CUDA's number for the device.
#[derive(Default)]
pub struct Swaps(BTreeMap<u32, Swapped>);

impl Swaps {
    pub fn on(&self, ordinal: u32) -> Option<&Swapped> {
        self.0.get(&ordinal)
    }

    pub fn on_mut(&mut self, ordinal: u32) -> &mut Swapped {
        self.0.entry(ordinal).or_default()
    }

    pub fn is_empty(&self) -> bool {
        self.0.values().all(Swapped::is_empty)
    }

    /// Takes note of what the program has freed.
    pub fn update(&mut self) {
        for address in storage::take_freed() {
            self.0.values_mut().filter_map(|own| own.blocks.get_mut(&address)).for_each(|block| block.is_freed = true);
        }
    }

    /// What PyTorch still counts as the GPU's, since those pages have kept their addresses.
    pub fn page_bytes(&self, ordinal: u32) -> u64 {
        self.on(ordinal).map_or(0, Swapped::page_bytes)
    }

    /// The size of each host page of that device, by its address.
    pub fn host_pages(&self, ordinal: u32) -> impl Iterator<Item = (u64, u64)> {
        self.on(ordinal).into_iter().flat_map(|own| own.pages_in(0, u64::MAX))
    }
}

impl Swapped {
    fn is_empty(&self) -> bool {
        self.blocks.is_empty() && self.pages.is_empty()
    }

    pub fn allow_parking_if_empty(&mut self) {
        if self.is_empty() {
            self.sign = None;
        }
    }

    /// The address and the size of each host page that overlaps the range.
    fn pages_in(&self, start: u64, end: u64) -> impl Iterator<Item = (u64, u64)> {
        let before = self.pages.range(..start).next_back().filter(|(address, page)| *address + page.size_bytes > start);
        before.into_iter().chain(self.pages.range(start..end)).map(|(address, page)| (*address, page.size_bytes))
    }

    /// The host pages of the block at this address.
    pub fn pages_of(&self, address: u64) -> impl Iterator<Item = (u64, u64)> {
        self.pages_in(address, address + self.blocks[&address].size_bytes)
    }

    fn page_bytes(&self) -> u64 {
        self.pages.values().map(|page| page.size_bytes).sum()
    }

    pub fn host_bytes(&self) -> u64 {
        self.page_bytes() + self.chunks.values().map(|chunk| chunk.mapping.size_bytes).sum::<u64>()
    }

    pub fn is_unable(&self) -> bool {
        self.is_able == Some(false)
    }

    pub fn addresses_kept(&self) -> impl Iterator<Item = u64> {
        self.blocks.iter().filter(|(_, block)| block.chunk.is_none()).map(|(address, _)| *address)
    }

    /// For a search.
    pub fn live_blocks(&self) -> impl Iterator<Item = LiveBlock> {
        self.blocks.iter().filter(|(_, block)| !block.is_freed).map(|(address, block)| {
            let (address, size_bytes, end) = (*address, block.size_bytes, address + block.size_bytes);
            let in_pages = self.pages_in(address, end).map(|(page, bytes)| end.min(page + bytes) - address.max(page));
            let swapped_bytes = if block.chunk.is_some() { size_bytes } else { in_pages.sum() };
            LiveBlock { address, size_bytes, swapped_bytes, library: LIBRARY.into(), otherwise: HolderKind::NoObject }
        })
    }

    /// Takes a block off the account, and frees its chunk if that is empty then.
    fn remove(&mut self, address: u64) -> Option<SwappedBlock> {
        let block = self.blocks.remove(&address)?;
        if let Some((start, chunk)) = block.chunk.and_then(|start| Some((start, self.chunks.get_mut(&start)?))) {
            chunk.block_count -= 1;
            if chunk.block_count == 0 {
                self.chunks.remove(&start);
            }
        }
        Some(block)
    }
}
