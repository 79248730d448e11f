//! Each change to a program, played on the blocks of its recorded step. One that does not apply gives `None`.

pub mod autocast;
pub mod checkpointing;
pub mod loss;
pub mod no_grad;
pub mod state;

use vramscope_protocol::peak::WhatIf;

use super::{
    spans::Spans,
    step::{Call, RecordedStep},
};

/// Each end of a range is moved out by one part in so many, for the workspaces that libraries choose differently.
const RANGE_MARGIN_SHARE: u64 = 25;

/// A change, with the step as it would be.
pub struct Prediction {
    pub words: WhatIf,
    pub spans: Spans,
    /// Where the step does not tell it closely, `spans` is the most that it would take, and this the least.
    pub least: Option<Spans>,
}

impl Prediction {
    pub fn figure(self) -> WhatIf {
        let Self { words, spans, least } = self;
        let (most, curve_bytes) = (spans.peak_bytes(), spans.curve());
        let Some(least) = least else { return WhatIf { peak_bytes: most, curve_bytes, ..words } };
        let (low, high) = (least.peak_bytes().min(most), least.peak_bytes().max(most));
        let middle =
            curve_bytes.iter().zip(least.curve()).map(|(a, b)| std::array::from_fn(|at| a[at].midpoint(b[at])));
        WhatIf {
            peak_bytes: low.midpoint(high),
            low_bytes: Some(low - low / RANGE_MARGIN_SHARE),
            high_bytes: Some(high + high / RANGE_MARGIN_SHARE),
            curve_bytes: middle.collect(),
            ..words
        }
    }
}

/// Whether it multiplies its input by a matrix of its own, as a linear layer or a convolution does.
fn multiplies(step: &RecordedStep, call: &Call) -> bool {
    !step.module(call).class.contains("Embedding")
        && call.is_leaf
        && step.weights_of(call.module).any(|(form, _)| form.shape.len() >= 2)
}

/// The moment by which the backward pass is done with a call. Its inputs are needed until then, and all that came earlier.
fn backward_done(step: &RecordedStep, call: &Call) -> Option<u32> {
    let (start, end) = step.backward_after(call.end)?;
    let earlier = step.blocks[..step.born_in(call).start].iter().rev().take_while(|block| block.born > 0);
    Some(earlier.map(|block| block.died).find(|died| (start..end).contains(died)).unwrap_or(end))
}
