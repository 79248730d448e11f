//! Chooses what `compact` moves, by playing the move through with PyTorch's rules for sizing segments.

use std::collections::BTreeSet;

use vramscope_protocol::{
    map::{Block, Segment},
    pytorch::{SMALL_SEGMENT, new_segment_bytes},
};

use crate::ledger::segments::AllocatorRules;

#[derive(Debug, Default, PartialEq)]
pub struct Repack {
    /// The blocks to move, largest first, which is also the order in which to bring them back.
    pub addresses: Vec<u64>,
    pub moved_bytes: u64,
    pub freed_bytes: u64,
}

/// Plans for one device's segments. Blocks for which `gone` holds are freed beforehand.
pub fn repack(
    segments: &[Segment],
    large_segment: u64,
    gone: impl Fn(&Block) -> bool,
    movable: impl Fn(&Block) -> bool,
) -> Repack {
    let mut plan = Repack::default();
    for pool in ["large", "small"] {
        // A block that came back on the default stream could be reused while its own stream still reads it.
        let ours = |s: &&Segment| s.library == "pytorch" && s.pool == pool && s.stream == 0 && !s.pinned;
        let (mut moving, mut holes) = (Vec::new(), Vec::new());
        let (mut released, mut page) = (0, None);
        for segment in segments.iter().filter(ours) {
            let live = || segment.blocks.iter().filter(|block| block.is_live() && !gone(block));
            let returned = segment.returnable_bytes(&gone);
            let stranded = segment.size_bytes - returned - live().map(|block| block.size_bytes).sum::<u64>();
            let gain = segment.returnable_bytes(|block| gone(block) || movable(block)) - returned;
            page = page.or(segment.page_bytes);
            // A segment that is nearly full is not worth its copy.
            if gain > 0 && stranded >= SMALL_SEGMENT.min(segment.size_bytes / 4) {
                moving.extend(live().filter(|block| movable(block)).copied());
                released += gain;
            } else if returned == 0 {
                holes.extend(segment.blocks.iter().filter(|block| !block.is_live()).map(|block| block.size_bytes));
            }
        }
        moving.sort_by_key(|block| std::cmp::Reverse(block.size_bytes));
        let moved: u64 = moving.iter().map(|block| block.size_bytes).sum();
        let needed = page.map_or_else(|| refill(&moving, holes, large_segment), |page| moved.next_multiple_of(page));
        if released > needed {
            plan.addresses.extend(moving.iter().map(|block| block.address));
            plan.moved_bytes += moved;
            plan.freed_bytes += released - needed;
        }
    }
    plan
}

/// The bytes of new segments that the allocator takes to place `blocks`, each in the smallest hole that fits.
fn refill(blocks: &[Block], holes: Vec<u64>, large_segment: u64) -> u64 {
    let mut serials = 0_usize..;
    let mut holes: BTreeSet<_> = holes.into_iter().zip(&mut serials).collect();
    let mut taken = 0;
    for (size, serial) in blocks.iter().map(|block| block.size_bytes).zip(serials) {
        let available = if let Some(hole) = holes.range((size, 0)..).next().copied() {
            holes.remove(&hole);
            hole.0
        } else {
            let fresh = new_segment_bytes(size, large_segment);
            taken += fresh;
            fresh
        };
        holes.insert((available - size, serial));
    }
    taken
}

#[cfg(test)]
mod tests {
    use vramscope_protocol::MIB;

    use super::*;

    /// Sixteen segments of 256 MiB, each pinned by a block of 8 MiB.
    fn fragmented() -> Vec<Segment> {
        let segment = |n: u64| Segment {
            library: "pytorch".into(),
            pool: "large".into(),
            address: n << 30,
            size_bytes: 256 * MIB,
            ..Segment::default()
        };
        (1..=16).map(|n| segment(n).with_live([(n << 30, 8 * MIB)])).collect()
    }

    #[test]
    fn survivors_pack_two_to_a_segment() {
        let plan = repack(&fragmented(), 20 * MIB, |_| false, |_| true);
        assert_eq!((plan.addresses.len(), plan.freed_bytes), (16, (4096 - 160) * MIB));
    }

    #[test]
    fn a_block_that_cannot_move_keeps_its_segment_which_takes_the_others() {
        let plan = repack(&fragmented(), 20 * MIB, |_| false, |block| block.address != 1 << 30);
        assert_eq!((plan.addresses.len(), plan.freed_bytes), (15, 15 * 256 * MIB));
    }

    #[test]
    fn larger_segments_take_more_survivors_each() {
        assert_eq!(repack(&fragmented(), 96 * MIB, |_| false, |_| true).freed_bytes, (4096 - 2 * 96) * MIB);
    }

    #[test]
    fn nothing_moves_for_no_gain() {
        assert_eq!(repack(&fragmented(), 20 * MIB, |_| false, |_| false), Repack::default());
    }
}
