//! Chooses how each block of a `swap` moves: at its own address, to a new one, or not at all.
//!
//! The pages of an expandable segment can change sides at the same address. A page may do so only if chosen blocks fill
//! it, or PyTorch would place new tensors in host RAM. Any other block needs a new address, which nothing may know.

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};
use vramscope_protocol::{
    map::{Block, Segment},
    text::size,
};

use super::MemoryState;
use crate::heap::{Allocation, Exposure};

/// Blocks keep their addresses if at least so many quarters of them are in whole pages. The rest stays on the GPU.
const LEAST_QUARTERS_IN_PAGES: u64 = 3;

const NOT_PYTORCH: &str = "Only PyTorch's tensors can be swapped.";
const NO_STORAGE: &str = "No PyTorch storage that owns the memory was found, or it was sent to another process.";
const NOT_OWN: &str = "PyTorch's allocator does not own the memory.";
const IN_PRIVATE_POOL: &str = "The memory is in the private pool of a CUDA graph or a MemPool.";
const SENT: &str = "Another process may have opened the memory through CUDA IPC.";
const HAS_POINTER: &str = "The program has saved the memory's address, as `data_ptr()` gives it.";
const IS_SHARED: &str = "Another array shares the memory, through DLPack or the CUDA array interface.";
const RISK_NOT_AGREED: &str = "Native code has begun to refer to the memory since the confirmation. Try again.";

/// One block that moves.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Move {
    pub address: u64,
    pub size_bytes: u64,
    pub stream: u64,
    /// The place of its device among the chosen ones.
    pub device: usize,
    /// The address and the size of each page that moves, if the block keeps its address. Neighbours may share a page.
    pub pages: Vec<(u64, u64)>,
}

#[derive(Default)]
pub struct Choice<'a> {
    pub moves: Vec<Move>,
    /// The allocations that get a new address.
    pub relocated: Vec<&'a Allocation>,
    /// What the pages that keep their addresses amount to.
    pub in_place_bytes: u64,
    /// What gets a new address although native code refers to it.
    pub risky_bytes: u64,
    pub skipped: Skipped,
}

impl Choice<'_> {
    pub fn moved_bytes(&self) -> u64 {
        self.in_place_bytes + self.relocated.iter().map(|allocation| allocation.size_bytes).sum::<u64>()
    }
}

/// The bytes that stay, by the reason.
#[derive(Default)]
pub struct Skipped(BTreeMap<String, u64>);

impl Skipped {
    pub fn add(&mut self, reason: impl Into<String>, bytes: u64) {
        *self.0.entry(reason.into()).or_default() += bytes;
    }

    pub fn sentences(&self) -> Option<String> {
        let all = self.0.iter().map(|(reason, bytes)| format!("{} cannot be moved. {reason}", size(*bytes)));
        all.reduce(|before, next| format!("{before} {next}"))
    }
}

#[derive(Clone, Copy)]
struct Place<'a> {
    device: usize,
    segment: &'a Segment,
    block: &'a Block,
}

type Candidate<'a> = (&'a Allocation, Place<'a>);

pub struct SwapRules<'a> {
    now: &'a MemoryState,
    /// PyTorch's live blocks, by address.
    places: FxHashMap<u64, Place<'a>>,
}

impl<'a> SwapRules<'a> {
    /// The error says why this process cannot swap at all.
    pub fn new(now: &'a MemoryState) -> Result<Self, String> {
        let conditions = &now.conditions;
        let unknown = now.unknown.as_ref().map(|unknown| &unknown.reason);
        let obstacles = [&conditions.no_swap, &conditions.lock_hazard, &conditions.no_segments];
        if let Some(why) = obstacles.into_iter().flatten().chain(unknown).next() {
            return Err(why.clone());
        }
        let mut places = FxHashMap::default();
        for (device, segments) in now.segments.iter().enumerate() {
            for segment in segments.iter().filter(|segment| segment.library == "pytorch") {
                let live = segment.blocks.iter().filter(|block| block.is_live());
                places.extend(live.map(|block| (block.address, Place { device, segment, block })));
            }
        }
        Ok(Self { now, places })
    }

    fn place(&self, allocation: &Allocation) -> Result<Place<'a>, &'static str> {
        let shared = &self.now.conditions.shared_ranges;
        match self.places.get(&allocation.address) {
            _ if allocation.library != "pytorch" => Err(NOT_PYTORCH),
            None => Err(NOT_OWN),
            Some(_) if !allocation.has_storage => Err(NO_STORAGE),
            Some(place) if place.segment.pool.starts_with("private") => Err(IN_PRIVATE_POOL),
            Some(_) if shared.iter().any(|(start, end)| (*start..*end).contains(&allocation.address)) => Err(SENT),
            Some(place) => Ok(*place),
        }
    }

    /// Why the allocation may not get another address.
    pub fn why_address_must_stay(&self, allocation: &Allocation, accepts_risk: bool) -> Option<String> {
        let own = match allocation.exposure {
            Exposure::None => None,
            Exposure::Native => (!accepts_risk).then_some(RISK_NOT_AGREED),
            Exposure::Pointer => Some(HAS_POINTER),
            Exposure::Shared => Some(IS_SHARED),
        };
        self.now.conditions.why_addresses_must_stay().or(own.map(Into::into))
    }

    /// The move to a new address, if that is safe with no confirmation.
    pub fn safe_relocation(&self, allocation: &Allocation) -> Option<Move> {
        let is_safe = allocation.swapped_bytes == 0 && self.why_address_must_stay(allocation, false).is_none();
        self.place(allocation).ok().filter(|_| is_safe).map(|place| place.as_move(Vec::new()))
    }

    /// `places` are those of the allocations in the search.
    pub fn choose(&self, places: &[usize], accepts_risk: bool) -> Choice<'a> {
        let (mut choice, mut candidates) = (Choice::default(), Vec::new());
        let allocations = places.iter().map(|at| &self.now.search.allocations[*at]);
        for allocation in allocations.filter(|allocation| allocation.swapped_bytes == 0) {
            match self.place(allocation) {
                Ok(place) => candidates.push((allocation, place)),
                Err(why) => choice.skipped.add(why, allocation.size_bytes),
            }
        }
        candidates.sort_unstable_by_key(|(allocation, _)| allocation.address);
        let mut pages = self.pages_by_block(&candidates);
        choice.in_place_bytes = pages.values().flatten().collect::<FxHashSet<_>>().iter().map(|page| page.1).sum();
        for (allocation, place) in candidates {
            if let Some(pages) = pages.remove(&allocation.address) {
                choice.moves.push(place.as_move(pages));
            } else if let Some(why) = self.why_address_must_stay(allocation, accepts_risk) {
                choice.skipped.add(why, allocation.size_bytes);
            } else {
                choice.moves.push(place.as_move(Vec::new()));
                choice.relocated.push(allocation);
                choice.risky_bytes += if allocation.exposure == Exposure::Native { allocation.size_bytes } else { 0 };
            }
        }
        choice
    }

    /// For each block that keeps its address, its pages that move.
    fn pages_by_block(&self, candidates: &[Candidate<'a>]) -> FxHashMap<u64, Vec<(u64, u64)>> {
        let conditions = &self.now.conditions;
        let mut staying = Vec::new();
        for run in runs(candidates).filter(|run| conditions.remappable.contains(&run[0].1.segment.address)) {
            let (in_pages, whole) = (whole_pages(run), run[run.len() - 1].1.block.end() - run[0].1.block.address);
            let in_pages: u64 = in_pages.iter().map(|page| page.1).sum();
            let is_enough = 4 * in_pages >= LEAST_QUARTERS_IN_PAGES * whole && !conditions.has_memory_fraction;
            staying.extend(run.iter().filter(|(one, _)| is_enough || self.why_address_must_stay(one, false).is_some()));
        }
        let mut by_block = FxHashMap::default();
        for run in runs(&staying) {
            let pages = whole_pages(run);
            for block in run.iter().map(|(_, place)| place.block) {
                let from = &pages[pages.partition_point(|(address, bytes)| address + bytes <= block.address)..];
                let own: Vec<_> = from.iter().copied().take_while(|(address, _)| *address < block.end()).collect();
                by_block.extend((!own.is_empty()).then_some((block.address, own)));
            }
        }
        by_block
    }
}

impl Place<'_> {
    fn as_move(self, pages: Vec<(u64, u64)>) -> Move {
        let Self { device, segment, block } = self;
        Move { address: block.address, size_bytes: block.size_bytes, stream: segment.stream, device, pages }
    }
}

/// The stretches of one segment with no gap between their blocks.
fn runs<'c, 'a>(candidates: &'c [Candidate<'a>]) -> impl Iterator<Item = &'c [Candidate<'a>]> {
    candidates.chunk_by(|(_, a), (_, b)| a.segment.address == b.segment.address && a.block.end() == b.block.address)
}

fn whole_pages(run: &[Candidate]) -> Vec<(u64, u64)> {
    let (first, last) = (run[0].1, run[run.len() - 1].1);
    let (Some(page), base) = (first.segment.page_bytes, first.segment.address) else { return Vec::new() };
    let numbers = (first.block.address - base).div_ceil(page)..(last.block.end() - base) / page;
    numbers.map(|number| (base + number * page, page)).collect()
}
