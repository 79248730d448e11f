//! Tells which blocks follow the batch. Sizes alone cannot, as an activation may have the size of a weight.

use std::collections::BTreeSet;

use vramscope_protocol::peak::{Category, Phase};

use super::{
    log::Form,
    step::{Block, RecordedStep, slack},
};

/// The allocator's smallest block.
const SCALAR_BYTES: u64 = vramscope_protocol::pytorch::BLOCK_ROUNDING;

fn holds(block: &Block, bytes: u64) -> bool {
    (bytes..=bytes + slack(bytes)).contains(&block.size)
}

fn is_alike(one: &Form, other: &Form) -> bool {
    one.shape == other.shape || one.shape.iter().eq(other.shape.iter().rev())
}

/// Autocast makes one copy of each weight in half the width, in the call of its module. So do a parametrization and
/// the unpacking of a quantized weight, in other widths, and those are known by their shapes.
fn copies_of_weights(step: &RecordedStep) -> Vec<usize> {
    let mut copies = Vec::new();
    let is_half = |at: &usize| step.form(&step.blocks[*at]).is_some_and(|form| form.element_bytes == 2);
    let in_half: BTreeSet<u32> =
        step.calls.iter().filter(|call| call.outputs.iter().any(is_half)).map(|call| call.module).collect();
    for (number, call) in step.calls.iter().enumerate() {
        for (weight, _) in step.weights_of(call.module).filter(|(weight, _)| weight.shape.len() >= 2) {
            let is_cast = weight.element_bytes == 4 && in_half.contains(&call.module);
            let is_copy = |at: &usize| {
                let block = &step.blocks[*at];
                let fits =
                    step.form(block).map_or(is_cast && holds(block, weight.bytes() / 2), |form| is_alike(form, weight));
                block.call == Some(number) && fits && !call.outputs.contains(at)
            };
            copies.extend(
                step.born_in(call)
                    .filter(is_copy)
                    .max_by_key(|at| (step.blocks[*at].form.is_some(), step.blocks[*at].died)),
            );
        }
    }
    copies
}

fn has_size(sizes: &BTreeSet<u64>, block: &Block) -> bool {
    sizes.range(..=block.size).next_back().is_some_and(|bytes| holds(block, *bytes))
}

pub fn mark(step: &mut RecordedStep) {
    let trained = step
        .blocks
        .iter()
        .filter(|block| block.category == Category::Parameters && (block.needs_gradient || block.is_distributed));
    let of_weights: BTreeSet<u64> = trained.flat_map(|block| [block.size, block.size / 2]).collect();
    let first_call = step.calls.first().map_or(0, |call| call.start);
    let has_batch = |block: &Block| {
        step.form(block).zip(step.batch).is_none_or(|(form, batch)| form.shape.iter().any(|size| size % batch == 0))
    };
    let in_forward = |block: &Block| match block.category {
        Category::Other => block.is_input && has_batch(block),
        // Before the model is called, the program may be averaging its weights.
        Category::Activations if block.born <= first_call => block.is_input || !has_size(&of_weights, block),
        Category::Activations => !block.is_distributed && block.size > SCALAR_BYTES && has_batch(block),
        _ => false,
    };
    let mut scales: Vec<bool> = step.blocks.iter().map(in_forward).collect();
    copies_of_weights(step).into_iter().for_each(|at| scales[at] = false);

    // The backward pass makes the gradients of activations, and those of weights before they are stored.
    let scaling = step.blocks.iter().zip(&scales).filter(|(_, scales)| **scales).map(|(block, _)| block);
    let of_activations: BTreeSet<u64> = scaling.map(|block| step.form(block).map_or(block.size, Form::bytes)).collect();
    for (block, scales) in step.blocks.iter().zip(&mut scales) {
        if block.category == Category::Temporary && step.phase_at(block.born) == Phase::Backward {
            let is_of_weight = has_size(&of_weights, block) && !has_size(&of_activations, block);
            *scales = !is_of_weight && !block.is_distributed && block.size > SCALAR_BYTES;
        }
    }
    for at in 0..scales.len() {
        step.blocks[at].scales = scales[step.blocks[at].successor.unwrap_or(at)];
    }
}
