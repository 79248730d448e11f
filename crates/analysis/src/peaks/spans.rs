//! A step's memory as sizes and lifetimes that a change can alter, and the peak that those give.

use vramscope_protocol::peak::{Amounts, Category};

use super::{
    growth::{Axis, Growth},
    step::{NEVER, RecordedStep},
};

/// The points of a curve.
const COLUMNS: u32 = 120;
/// The readings of an axis must give the same peak to within one part in so many.
const AGREEMENT_SHARE: u64 = 40;
/// It fits no device, and a sum of many does not overflow.
const MAX_SPAN_BYTES: f64 = 1e13;

#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub size: u64,
    pub born: u32,
    pub died: u32,
    pub category: Category,
}

#[derive(Clone)]
pub struct Spans {
    /// One for each of the step's blocks, and then those that a change has added.
    pub all: Vec<Span>,
    last_moment: u32,
    places: std::sync::Arc<[f64]>,
}

impl Spans {
    /// As it was recorded.
    pub fn of(step: &RecordedStep) -> Self {
        let all =
            step.blocks.iter().map(|it| Span { size: it.size, born: it.born, died: it.died, category: it.category });
        Self { all: all.collect(), last_moment: step.last_moment, places: step.places.clone() }
    }

    /// With an axis so many times as long, by one reading of that axis.
    pub fn grown(step: &RecordedStep, reading: &[Growth], factor: f64) -> Self {
        let mut spans = Self::of(step);
        for ((span, block), growth) in spans.all.iter_mut().zip(&step.blocks).zip(reading).filter(|(_, it)| it.grows())
        {
            // What the allocator added to a block does not grow with the block, but it does with the number of blocks.
            let (asked, times) = (step.asked_bytes(block), growth.at(factor));
            let added = (block.size - asked) as f64 * if growth.is_of_count { times } else { 1.0 };
            span.size = (asked as f64 * times + added).min(MAX_SPAN_BYTES) as u64;
        }
        spans
    }

    /// By the reading with the highest peak. `None` if the readings disagree.
    pub fn along(step: &RecordedStep, axis: &Axis, factor: f64) -> Option<Self> {
        if !axis.is_settled || axis.is_beyond_limit(factor) {
            return None;
        }
        let all = axis.readings.iter().map(|reading| Self::grown(step, reading, factor));
        let mut all: Vec<_> = all.map(|spans| (spans.peak_bytes(), spans)).collect();
        all.sort_by_key(|(peak, _)| *peak);
        let (lowest, (highest, spans)) = (all.first()?.0, all.pop()?);
        (highest - lowest <= highest / AGREEMENT_SHARE).then_some(spans)
    }

    /// With another axis changed too, as it is in `other`.
    pub fn times(mut self, step: &RecordedStep, other: &Self) -> Self {
        for ((span, other), block) in self.all.iter_mut().zip(&other.all).zip(&step.blocks) {
            span.size = (span.size as f64 * other.size as f64 / block.size.max(1) as f64) as u64;
        }
        self
    }

    /// With so many times the batch.
    pub fn at_batch(step: &RecordedStep, factor: f64) -> Option<Self> {
        if factor == 1.0 { Some(Self::of(step)) } else { Self::along(step, step.batch.as_ref()?, factor) }
    }

    /// After a change, the last step would have left what this one does.
    pub fn repeat(mut self, step: &RecordedStep) -> Self {
        for (at, successor) in step.blocks.iter().enumerate().filter_map(|(at, block)| Some((at, block.successor?))) {
            let next = self.all[successor];
            self.all[at].size = if next.died == NEVER && next.born > 0 { next.size } else { 0 };
        }
        self
    }

    pub fn add(&mut self, size: u64, born: u32, died: u32, category: Category) {
        self.all.push(Span { size, born, died: died.max(born + 1), category });
    }

    /// What is alive at each moment.
    pub fn levels(&self) -> impl Iterator<Item = Amounts> + use<> {
        let mut changes = vec![[0_i64; 6]; self.last_moment as usize + 2];
        for span in self.all.iter().filter(|span| span.born < span.died) {
            for (moment, sign) in [(span.born, 1), (span.died, -1)] {
                changes[moment.min(self.last_moment + 1) as usize][span.category as usize] += sign * span.size as i64;
            }
        }
        changes.pop();
        changes.into_iter().scan([0_i64; 6], |level, change| {
            *level = std::array::from_fn(|at| level[at] + change[at]);
            Some(level.map(|bytes| bytes as u64))
        })
    }

    /// The first of the fullest moments.
    pub fn peak(&self) -> (u32, Amounts) {
        (0..)
            .zip(self.levels())
            .min_by_key(|(_, level)| std::cmp::Reverse(level.iter().sum::<u64>()))
            .unwrap_or_default()
    }

    pub fn peak_bytes(&self) -> u64 {
        self.peak().1.iter().sum()
    }

    pub fn curve(&self) -> Vec<Amounts> {
        let levels: Vec<_> = self.levels().collect();
        let moment = |column: u32| {
            let place = f64::from(column) / f64::from(COLUMNS);
            self.places.partition_point(|start| *start <= place).min(levels.len()) - 1
        };
        let fullest = |column: u32| {
            levels[moment(column)..=moment(column + 1)].iter().copied().max_by_key(|level| level.iter().sum::<u64>())
        };
        (0..COLUMNS).filter_map(fullest).collect()
    }
}
