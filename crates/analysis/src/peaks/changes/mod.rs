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

/// A change, with the step as it would be.
pub struct Prediction {
    pub words: WhatIf,
    pub spans: Spans,
    /// Where the step does not tell it closely, `spans` is the most that it would take, and this the least.
    pub least: Option<Spans>,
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
