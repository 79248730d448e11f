//! PyTorch counts swapped pages and spilled memory as the GPU's. This takes them out of its figures.

use std::collections::BTreeMap;

use vramscope_analysis::heap::LiveBlock;
use vramscope_protocol::{
    holder::HolderKind,
    map::{Block, BlockState, Segment},
};

use crate::{program::LibraryUsage, spill, swap::Swaps};

pub const LIBRARY: &str = "pytorch";

pub fn correct(swaps: &Swaps, ordinal: u32, usage: LibraryUsage) -> LibraryUsage {
    if usage.library != LIBRARY {
        return usage;
    }
    let (swapped, (spilled, spilled_in_use)) = (swaps.page_bytes(ordinal), spill::bytes_on(ordinal));
    LibraryUsage {
        reserved_bytes: usage.reserved_bytes.saturating_sub(swapped + spilled),
        in_use_bytes: usage.in_use_bytes.saturating_sub(swapped + spilled_in_use),
        ..usage
    }
}

/// The start and the end of each part of the segment that one of `ranges` covers.
fn covered<'a>(segment: &Segment, ranges: &'a BTreeMap<u64, u64>) -> impl Iterator<Item = (u64, u64)> + use<'a> {
    ranges
        .range(segment.address..segment.address + segment.size_bytes)
        .map(|(address, bytes)| (*address, address + bytes))
}

/// The blocks in use that are spilled, wholly or in part. A search counts them like swapped ones, as in host RAM.
fn spilled_blocks(segments: &[Segment], ranges: &BTreeMap<u64, u64>) -> Vec<LiveBlock> {
    let mut found = Vec::new();
    for segment in segments.iter().filter(|segment| covered(segment, ranges).next().is_some()) {
        for block in segment.blocks.iter().filter(|block| block.state == BlockState::InUse) {
            let Block { address, size_bytes, .. } = *block;
            let overlap = |(start, end): (u64, u64)| end.min(block.end()).saturating_sub(start.max(address));
            let (swapped_bytes, otherwise) = (covered(segment, ranges).map(overlap).sum(), HolderKind::NoObject);
            if swapped_bytes > 0 {
                found.push(LiveBlock { address, size_bytes, swapped_bytes, library: LIBRARY.into(), otherwise });
            }
        }
    }
    found
}

/// PyTorch's segments as the GPU has them, its spilled blocks, and whether the spilled memory's free share has changed.
pub fn on_gpu(swaps: &Swaps, ordinal: u32, segments: Vec<Segment>) -> (Vec<Segment>, Vec<LiveBlock>, bool) {
    let mut ranges = spill::host_ranges(ordinal);
    let free_in = |segment: &Segment| -> u64 {
        covered(segment, &ranges).map(|(start, end)| end - start - segment.between(start, end).live_bytes()).sum()
    };
    let has_changed = spill::note_free_bytes(ordinal, segments.iter().map(free_in).sum());
    let spilled = spilled_blocks(&segments, &ranges);
    ranges.extend(swaps.host_pages(ordinal));
    if ranges.is_empty() {
        return (segments, spilled, has_changed);
    }
    let pieces = |segment: &Segment| {
        let (mut from, last) = (segment.address, segment.address + segment.size_bytes);
        let mut pieces = Vec::new();
        for (start, end) in covered(segment, &ranges).chain([(last, last)]) {
            pieces.extend((from < start).then(|| segment.between(from, start)));
            from = end;
        }
        pieces
    };
    (segments.iter().flat_map(pieces).collect(), spilled, has_changed)
}
