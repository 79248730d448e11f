//! A step's memory as sizes and lifetimes that a change can alter, and the peak that those give.

use vramscope_protocol::peak::{Amounts, Category};

use super::step::{NEVER, RecordedStep, slack};

/// The points of a curve.
const COLUMNS: u32 = 120;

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
    /// With so many times the batch.
    pub fn of(step: &RecordedStep, scale: f64) -> Self {
        let all = step.blocks.iter().map(|block| {
            // What the allocator added to a block does not grow with it.
            let asked = step
                .form(block)
                .map(|form| form.bytes())
                .filter(|bytes| (*bytes..=bytes + slack(*bytes)).contains(&block.size));
            let asked = asked.unwrap_or(block.size);
            let size = if block.scales { (asked as f64 * scale) as u64 + (block.size - asked) } else { block.size };
            Span { size, born: block.born, died: block.died, category: block.category }
        });
        Self { all: all.collect(), last_moment: step.last_moment, places: step.places.clone() }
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
