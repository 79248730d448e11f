//! Gives host RAM back once the program has freed what was in it.
//!
//! A block that kept its address goes back to PyTorch, whose cache is emptied before any thread can allocate again. A
//! page that the block shares with a live one must first return to the GPU.

use std::collections::BTreeMap;

use vramscope_protocol::{action::StepKind, problem::Result};

use super::{Device, Swapped};
use crate::program::Program;

/// Freed blocks with no gap between them.
struct Run {
    addresses: Vec<u64>,
    /// The host pages that reach beyond it.
    shared_pages: Vec<u64>,
}

impl Swapped {
    /// The blocks of the chunks in which nothing lives.
    fn in_dead_chunks(&self) -> Vec<u64> {
        let mut by_chunk = BTreeMap::<u64, Vec<u64>>::new();
        for (address, block) in self.blocks.iter().filter(|(_, block)| block.is_freed) {
            block.chunk.into_iter().for_each(|chunk| by_chunk.entry(chunk).or_default().push(*address));
        }
        by_chunk
            .into_iter()
            .filter(|(chunk, freed)| self.chunks[chunk].block_count == freed.len())
            .flat_map(|it| it.1)
            .collect()
    }

    /// Those that free at least as many pages as would return to the GPU for them.
    fn dead_runs(&self) -> Vec<Run> {
        let freed = self.blocks.iter().filter(|(_, block)| block.is_freed && block.chunk.is_none());
        let freed: Vec<_> = freed.map(|(address, block)| (*address, address + block.size_bytes)).collect();
        let run = |blocks: &[(u64, u64)]| {
            let (start, end) = (blocks[0].0, blocks[blocks.len() - 1].1);
            let (own, shared): (Vec<_>, Vec<_>) =
                self.pages_in(start, end).partition(|(page, bytes)| start <= *page && page + bytes <= end);
            let first = |pairs: &[(u64, u64)]| pairs.iter().map(|pair| pair.0).collect();
            (own.len() >= shared.len()).then(|| Run { addresses: first(blocks), shared_pages: first(&shared) })
        };
        freed.chunk_by(|a, b| a.1 == b.0).filter_map(run).collect()
    }

    /// The host pages whose blocks PyTorch has been given back.
    fn abandoned_pages(&self) -> Vec<u64> {
        let has_block = |page: &u64| {
            self.blocks.range(..=page).next_back().is_some_and(|(address, block)| *page < address + block.size_bytes)
        };
        self.pages.keys().copied().filter(|page| !has_block(page)).collect()
    }

    pub fn has_memory_to_release(&self) -> bool {
        !(self.in_dead_chunks().is_empty() && self.dead_runs().is_empty() && self.abandoned_pages().is_empty())
    }

    /// The GPU must have finished its work since the last `Swaps::update`.
    pub fn release(&mut self, program: &dyn Program, device: Device) -> Result<()> {
        self.in_dead_chunks().into_iter().for_each(|address| _ = self.remove(address));
        for run in self.dead_runs() {
            let still_shared = run.shared_pages.into_iter().filter(|page| self.pages.contains_key(page));
            let Some(mut pages) = self.device_pages(device, still_shared) else { continue };
            // SAFETY: the program stands still.
            if program.while_still(&mut || unsafe { self.return_pages(device, &mut pages) }).is_err() {
                break;
            }
            for address in run.addresses {
                // SAFETY: its storage has let go of it, and no kernel runs.
                self.remove(address).into_iter().for_each(|block| unsafe { block.deleter.free(address) });
            }
        }
        if self.abandoned_pages().is_empty() {
            return Ok(());
        }
        let emptied = program.perform_on(device.gpu, StepKind::EmptyCache);
        let is_on_host = |page: &u64| device.mapper.mapped_at(*page).is_some_and(|(_, it)| device.mapper.is_host(&it));
        let (left, unmapped): (Vec<_>, Vec<_>) = self.abandoned_pages().into_iter().partition(is_on_host);
        unmapped.iter().for_each(|page| _ = self.pages.remove(page));
        // A thread that woke just then may have allocated there.
        let mut pages = self.device_pages(device, left.into_iter()).unwrap_or_default();
        // SAFETY: the program stands still.
        emptied.and(program.while_still(&mut || unsafe { self.return_pages(device, &mut pages) }))
    }
}
