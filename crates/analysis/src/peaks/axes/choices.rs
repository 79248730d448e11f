//! Finds the places in a step at which a library may choose differently for another size.

use rustc_hash::FxHashSet;

use super::{
    kinds::Kind,
    trace::{Operator, Trace},
};
use crate::peaks::step::{Choice, NEVER, RecordedStep};

pub fn find(trace: &Trace, step: &RecordedStep) -> Vec<Choice> {
    let name = |operator: &Operator| trace.names[operator.name as usize].as_str();
    let mut blocks = vec![Vec::new(); trace.operators.len()];
    let is_wanted = |operator: &Operator| {
        let is_convolution = matches!(trace.kind(operator), Kind::Convolution | Kind::ConvolutionGradient);
        is_convolution || name(operator).starts_with("aten::_cudnn_rnn") || name(operator) == "aten::clone"
    };
    for (at, operator) in trace.operators.iter().enumerate().filter(|(_, it)| !it.own_blocks.is_empty()) {
        if let Some(owner) = trace.callers(at).find(|at| is_wanted(&trace.operators[*at])) {
            blocks[owner].extend(&operator.own_blocks);
        }
    }
    let is_in_own_kernel =
        |at: &usize| trace.callers(*at).any(|at| name(&trace.operators[at]).starts_with("aten::_slow_conv"));
    let by_own_kernel: FxHashSet<_> = (0..trace.operators.len())
        .filter(is_in_own_kernel)
        .flat_map(|at| trace.operators[at].own_blocks.clone())
        .collect();
    let mut found = Vec::new();
    for (operator, blocks) in trace.operators.iter().zip(blocks).filter(|(_, blocks)| !blocks.is_empty()) {
        let is_scratch = |at: &usize| {
            step.blocks[*at].died != NEVER && operator.outputs.iter().all(|output| output.block != Some(*at))
        };
        let last = blocks.iter().copied().max().filter(|last| by_own_kernel.contains(last));
        found.extend(last.and_then(|last| pointwise(trace, operator, last)));
        match trace.kind(operator) {
            Kind::Convolution | Kind::ConvolutionGradient if step.ordinal.is_some() => {
                found.extend(
                    blocks.into_iter().max().and_then(|last| convolution(trace, operator, last, is_scratch(&last))),
                );
            }
            Kind::ConvolutionGradient => {
                // Its other scratch blocks are its tensors in another layout.
                let tensors = || operator.inputs.iter().map(|input| trace.form(input).bytes());
                let is_no_copy = |at: &usize| !tensors().any(|bytes| step.blocks[*at].size.is_multiple_of(bytes));
                found.extend(blocks.into_iter().filter(is_scratch).filter(is_no_copy).map(Choice::ThreadBuffers));
            }
            Kind::Convolution => {}
            // The program's own `clone` always copies.
            _ if name(operator) == "aten::clone" => {
                found.extend(blocks.into_iter().filter(|_| operator.parent.is_some()).map(Choice::Copy));
            }
            _ => found.extend(blocks.into_iter().filter(is_scratch).map(Choice::RecurrentWorkspace)),
        }
    }
    found
}

/// `None` for a kernel that is too small or too large for Winograd's algorithm.
fn convolution(trace: &Trace, operator: &Operator, last: usize, is_workspace: bool) -> Option<Choice> {
    let argument = if trace.kind(operator) == Kind::Convolution { 1 } else { 2 };
    let weights = trace.form(operator.inputs.iter().find(|input| input.argument == argument)?);
    let is_transformed = weights.shape.get(2..)?.iter().any(|size| (3..=5).contains(size));
    is_transformed.then(|| Choice::Convolution { last, is_workspace, weight_bytes: weights.bytes() })
}

/// oneDNN pads the channels to a multiple of 16.
fn pointwise(trace: &Trace, operator: &Operator, last: usize) -> Option<Choice> {
    let samples = *trace.form(operator.inputs.first()?).shape.first()?;
    let forms = operator.inputs.iter().chain(&operator.outputs).map(|it| trace.form(it));
    let batches = forms.filter(|form| form.shape.len() > 2 && form.shape[0] == samples && form.shape[1] > 0);
    let tensor_bytes = batches.map(|form| form.bytes() / form.shape[1] * form.shape[1].next_multiple_of(16)).sum();
    Some(Choice::Pointwise { last, samples, tensor_bytes })
}
