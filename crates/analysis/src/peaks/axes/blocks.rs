//! From what following found about some blocks to a growth for every block.

use rustc_hash::{FxHashMap, FxHashSet};
use vramscope_protocol::{peak::Phase, pytorch::BLOCK_ROUNDING};

use super::limits::Limits;
use crate::peaks::growth::Growth;
use crate::peaks::step::{NEVER, RecordedStep};

#[derive(Default)]
pub struct Findings {
    /// Each block's own growth, and that of the number of turns if a loop made it.
    pub blocks: Vec<Option<(Growth, Option<Growth>)>>,
    /// Blocks of which a loop keeps one from each turn.
    pub collected: FxHashSet<usize>,
    /// By address, the bytes and the growth of tensors from before the step that have no block of their own.
    pub earlier: FxHashMap<u64, (f64, Growth)>,
    pub limits: Limits,
}

impl Findings {
    pub fn new(step: &RecordedStep) -> Self {
        Self { blocks: vec![None; step.blocks.len()], ..Self::default() }
    }

    pub fn set(&mut self, block: usize, growth: Growth) {
        self.blocks[block] = Some((growth, None));
    }

    fn growth(&self, step: &RecordedStep, at: usize, doubtful: Growth) -> Growth {
        let block = &step.blocks[at];
        let is_kept = block.is_saved || block.died == NEVER || step.phase_at(block.died) != Phase::Forward;
        match self.blocks[at] {
            _ if block.is_weight() || block.is_distributed => Growth::FIXED,
            // One that grows itself may only come after the loop, and use the last turn's result.
            Some((growth, Some(turns))) if is_kept || self.collected.contains(&at) => {
                if growth.grows() {
                    growth * doubtful
                } else {
                    turns.as_count()
                }
            }
            Some((growth, _)) => growth,
            None if block.born == 0
                || block.size <= BLOCK_ROUNDING
                || step.phase_at(block.born) == Phase::Optimizer =>
            {
                Growth::FIXED
            }
            // No operator accounts for it. Compiled code and extensions allocate like that.
            None => doubtful,
        }
    }

    /// `doubtful` is the growth of a block about which nothing is known.
    pub fn reading(&self, step: &RecordedStep, doubtful: Growth) -> Vec<Growth> {
        let mut growths: Vec<_> = (0..self.blocks.len()).map(|at| self.growth(step, at, doubtful)).collect();
        for (at, block) in step.blocks.iter().enumerate() {
            if let Some(successor) = block.successor.filter(|_| !growths[at].grows()) {
                growths[at] = growths[successor];
            } else if block.born == 0 && block.address == 0 {
                let known: f64 = self.earlier.values().map(|(bytes, _)| bytes).sum();
                let rest = ((block.size as f64 - known).max(0.0), Growth::FIXED);
                growths[at] = Growth::of_sum(self.earlier.values().copied().chain([rest]));
            }
        }
        growths
    }
}
