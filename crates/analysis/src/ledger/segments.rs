//! The rule for what an allocator can give back of a segment.

use vramscope_protocol::{
    ledger::Row,
    map::{Block, BlockState, Segment},
};

/// Which of the free memory is cached, and which is stranded.
pub trait AllocatorRules {
    /// The address ranges that emptying the cache would return, if the blocks for which `gone` holds were freed first.
    fn returnable(&self, gone: impl Fn(&Block) -> bool) -> Vec<(u64, u64)>;
    fn returnable_bytes(&self, gone: impl Fn(&Block) -> bool) -> u64;
    fn stranded_bytes(&self) -> u64;
    /// The segment from end to end as (address, bytes, row). A free block is cut where only part of it is returnable.
    fn spans(&self) -> Vec<(u64, u64, Row)>;
}

impl AllocatorRules for Segment {
    fn returnable(&self, gone: impl Fn(&Block) -> bool) -> Vec<(u64, u64)> {
        let page = self.page_bytes.unwrap_or(self.size_bytes);
        if self.pinned || page == 0 {
            return Vec::new();
        }
        let live = self.blocks.iter().filter(|block| block.is_live() && !gone(block));
        let offsets = live.map(|block| (block.address.saturating_sub(self.address), block.size_bytes));
        let mut ranges = Vec::new();
        let mut free_from = 0_u64;
        for (offset, size) in offsets.chain([(self.size_bytes, 0)]) {
            let (first, last) = (free_from.div_ceil(page) * page, offset / page * page);
            if first < last {
                ranges.push((self.address + first, self.address + last));
            }
            free_from = offset + size;
        }
        ranges
    }

    fn returnable_bytes(&self, gone: impl Fn(&Block) -> bool) -> u64 {
        self.returnable(gone).iter().map(|(start, end)| end - start).sum()
    }

    fn stranded_bytes(&self) -> u64 {
        self.size_bytes.saturating_sub(self.live_bytes() + self.returnable_bytes(|_| false))
    }

    fn spans(&self) -> Vec<(u64, u64, Row)> {
        let returnable = self.returnable(|_| false);
        let mut spans = Vec::with_capacity(self.blocks.len());
        for block in &self.blocks {
            match block.state {
                BlockState::InUse => spans.push((block.address, block.size_bytes, Row::InUse)),
                BlockState::Unclaimed => spans.push((block.address, block.size_bytes, Row::Unclaimed)),
                BlockState::Free | BlockState::Pending => {
                    let next = returnable.get(returnable.partition_point(|range| range.1 <= block.address));
                    let cut = |at: u64| at.clamp(block.address, block.end());
                    let (from, to) = next.map_or((block.end(), block.end()), |range| (cut(range.0), cut(range.1)));
                    let parts = [
                        (block.address, from, Row::Stranded),
                        (from, to, Row::Cached),
                        (to, block.end(), Row::Stranded),
                    ];
                    spans.extend(parts.into_iter().filter(|p| p.0 < p.1).map(|(from, to, row)| (from, to - from, row)));
                }
            }
        }
        spans
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn segment(page_bytes: Option<u64>, live: &[(u64, u64)]) -> Segment {
        Segment { address: 1010, size_bytes: 100, page_bytes, ..Segment::default() }.with_live(live.to_vec())
    }

    #[test]
    fn one_live_block_strands_a_whole_segment() {
        let split = segment(None, &[(1040, 5)]);
        assert_eq!((split.returnable_bytes(|_| false), split.stranded_bytes()), (0, 95));
        assert_eq!(split.returnable_bytes(|block| block.address == 1040), 100);
        assert_eq!(split.largest_free_bytes(), 65);
    }

    #[test]
    fn pages_count_from_the_segments_start() {
        let paged = segment(Some(20), &[(1035, 20)]);
        assert_eq!(paged.returnable(|_| false), [(1010, 1030), (1070, 1110)]);
        let rows: Vec<_> = paged.spans().into_iter().map(|(_, bytes, row)| (bytes, row)).collect();
        let expected =
            [(20, Row::Cached), (5, Row::Stranded), (20, Row::InUse), (15, Row::Stranded), (40, Row::Cached)];
        assert_eq!(rows, expected);
    }

    #[test]
    fn a_pinned_segment_returns_nothing() {
        assert_eq!(Segment { pinned: true, ..segment(None, &[]) }.stranded_bytes(), 100);
    }
}
