//! Plays a step through the rules of PyTorch's caching allocator, to tell whether it fits with its fragmentation.

use std::collections::{BTreeMap, BTreeSet};

use vramscope_protocol::{
    peak::{Category, Phase},
    pytorch::{BLOCK_ROUNDING, MAX_SMALL_REQUEST, new_segment_bytes},
};

use super::{
    spans::Spans,
    step::{NEVER, RecordedStep},
};

/// The first step makes the optimizer's state, and by the third the cache has settled.
const STEPS: usize = 3;
/// One part in so many is kept back, as libraries choose other algorithms for other sizes.
const MARGIN_SHARE: u64 = 100;
/// cuBLAS's workspace on the newest GPUs. Each thread that multiplies matrices keeps one for good.
const WORKSPACE_BYTES: u64 = 32 << 20;
const TOP_ADDRESS: u64 = 1 << 62;
const MAX_TIMES_BATCH: u64 = 1 << 16;

/// What the allocator may take.
#[derive(Clone, Copy, Debug)]
pub struct Room {
    pub limit_bytes: u64,
    /// False for expandable segments and for the CPU, which give free pages back.
    pub fragments: bool,
    /// As the allocator's settings have it.
    pub large_segment_bytes: u64,
}

#[derive(Clone, Copy)]
struct Piece {
    size: u64,
    is_free: bool,
    is_small: bool,
    /// The address and the size of its segment.
    segment: (u64, u64),
}

#[derive(Default)]
struct Allocator {
    limit: u64,
    large_segment_bytes: u64,
    reserved: u64,
    next_address: u64,
    /// Of equal free blocks, PyTorch takes the one with the lowest address, and the driver's addresses may rise or fall.
    is_descending: bool,
    pieces: BTreeMap<u64, Piece>,
    /// By pool, size and address.
    free: BTreeSet<(bool, u64, u64)>,
}

impl Allocator {
    fn put(&mut self, address: u64, piece: Piece) {
        self.pieces.insert(address, piece);
        if piece.is_free {
            self.free.insert((piece.is_small, piece.size, address));
        }
    }

    fn take(&mut self, address: u64) -> Option<Piece> {
        self.pieces.remove(&address).inspect(|piece| _ = self.free.remove(&(piece.is_small, piece.size, address)))
    }

    fn reserve(&mut self, size: u64, is_small: bool) -> Option<u64> {
        let size = new_segment_bytes(size, self.large_segment_bytes);
        if self.reserved + size > self.limit {
            let unused: Vec<_> =
                self.pieces.iter().filter(|(_, it)| it.is_free && it.size == it.segment.1).map(|(at, _)| *at).collect();
            for address in unused {
                self.reserved -= self.take(address)?.size;
            }
        }
        self.reserved = Some(self.reserved + size).filter(|reserved| *reserved <= self.limit)?;
        self.next_address += size;
        let address = if self.is_descending { TOP_ADDRESS - self.next_address } else { self.next_address - size };
        self.put(address, Piece { size, is_free: true, is_small, segment: (address, size) });
        Some(address)
    }

    fn allocate(&mut self, size: u64) -> Option<u64> {
        let size = size.next_multiple_of(BLOCK_ROUNDING);
        let is_small = size <= MAX_SMALL_REQUEST;
        let best = self.free.range((is_small, size, 0)..=(is_small, u64::MAX, u64::MAX)).next().map(|found| found.2);
        let address = best.or_else(|| self.reserve(size, is_small))?;
        let piece = self.take(address)?;
        let rest = Some(piece.size - size)
            .filter(|rest| if is_small { *rest > 0 } else { *rest > MAX_SMALL_REQUEST })
            .unwrap_or(0);
        self.put(address, Piece { size: piece.size - rest, is_free: false, ..piece });
        if rest > 0 {
            self.put(address + size, Piece { size: rest, ..piece });
        }
        Some(address)
    }

    fn release(&mut self, mut address: u64) {
        let Some(mut piece) = self.take(address) else { return };
        let before = self.pieces.range(..address).next_back();
        let beside = [before, self.pieces.get_key_value(&(address + piece.size))].into_iter().flatten();
        let joining: Vec<_> =
            beside.filter(|(_, it)| it.is_free && it.segment == piece.segment).map(|(at, _)| *at).collect();
        for at in joining {
            piece.size += self.take(at).map_or(0, |other| other.size);
            address = address.min(at);
        }
        self.put(address, Piece { is_free: true, ..piece });
    }
}

/// Runs the program from its start, as it would be run again with the change.
fn run(step: &RecordedStep, spans: &Spans, mut allocator: Allocator) -> Option<()> {
    let mut sizes: Vec<_> = spans.all.iter().map(|span| span.size).collect();
    let first_update =
        step.phases.iter().find(|(start, phase)| *phase == Phase::Optimizer && *start > 1).map(|(start, _)| *start);
    // Each is a moment, whether it allocates, the span, and whether it happens only in the first step.
    let mut events = Vec::new();
    for (at, span) in spans.all.iter().enumerate().filter(|(_, span)| span.size > 0 && span.born < span.died) {
        let successor = step.blocks.get(at).and_then(|block| block.successor);
        match (span.born, span.category, successor) {
            (0, _, Some(_)) => events.push((span.died, false, at, false)),
            (0, Category::Optimizer, _) => events.push((first_update.unwrap_or(0), true, at, true)),
            (born, category, _) => {
                events.push((born, true, at, born == 0 || (category == Category::Optimizer && span.died == NEVER)));
                events.extend((span.died != NEVER).then_some((span.died, false, at, false)));
            }
        }
    }
    // The workspaces are in the block for all older memory. Each is really made in the first step, and may then split a
    // large cached block, which the allocator can never give back.
    if let Some(rest) = step.blocks.iter().position(|block| block.address == 0) {
        for moment in &step.first_products {
            let size = (spans.all[rest].size / step.first_products.len() as u64).clamp(1, WORKSPACE_BYTES);
            sizes[rest] = sizes[rest].saturating_sub(size).max(1);
            events.push((*moment, true, sizes.len(), true));
            sizes.push(size);
        }
    }
    let mut addresses: Vec<Option<u64>> = vec![None; sizes.len()];
    events.sort_unstable();
    for round in 0..STEPS {
        for (_, allocates, at, _) in events.iter().filter(|event| round == 0 || !event.3) {
            if let Some(address) = addresses[*at].take() {
                allocator.release(address);
            }
            if *allocates {
                addresses[*at] = Some(allocator.allocate(sizes[*at])?);
            }
        }
        for (at, successor) in step.blocks.iter().enumerate().filter_map(|(at, block)| Some((at, block.successor?))) {
            addresses[at] = addresses[successor].take();
        }
    }
    Some(())
}

pub fn fits(step: &RecordedStep, spans: &Spans, room: Room) -> bool {
    let limit = room.limit_bytes - room.limit_bytes / MARGIN_SHARE;
    let runs = |is_descending| {
        let large_segment_bytes = room.large_segment_bytes;
        run(step, spans, Allocator { limit, large_segment_bytes, is_descending, ..Allocator::default() }).is_some()
    };
    spans.peak_bytes() <= limit && (!room.fragments || (runs(true) && runs(false)))
}

/// It is never less than the batch that has just run. `None` if the peak at that size is in doubt.
pub fn largest_batch(step: &RecordedStep, room: Room) -> Option<u64> {
    let axis = step.batch.as_ref().filter(|axis| axis.is_settled)?;
    let factor = |batch: u64| batch as f64 / axis.size as f64;
    let (mut fitting, mut failing) = (axis.size, axis.size * MAX_TIMES_BATCH);
    while failing - fitting > 1 {
        let tried = (2 * fitting).min(fitting.midpoint(failing));
        match axis.readings.iter().all(|reading| fits(step, &Spans::grown(step, reading, factor(tried)), room)) {
            true => fitting = tried,
            false => failing = tried,
        }
    }
    Spans::along(step, axis, factor(failing)).map(|_| fitting)
}

#[cfg(test)]
mod tests {
    use vramscope_protocol::MIB;

    use super::*;

    #[test]
    fn a_larger_segment_size_leaves_less_room() {
        let fit = |large_segment_bytes| {
            let mut allocator = Allocator { limit: 100 * MIB, large_segment_bytes, ..Allocator::default() };
            std::iter::from_fn(|| allocator.allocate(4 * MIB)).count()
        };
        assert_eq!([20 * MIB, 64 * MIB].map(fit), [25, 16]);
    }
}
