//! `no_grad`, for a step that builds a graph and never goes back through it.

use vramscope_protocol::peak::{Category, Change, WhatIf};

use super::Prediction;
use crate::peaks::{spans::Spans, step::RecordedStep};

/// A block that only the graph kept goes when its last user is done. That is no earlier than the last call that was given
/// it, and no later than the end of the call that has it in a variable.
fn without_graph(step: &RecordedStep, mut spans: Spans, is_least: bool) -> Spans {
    let mut last_given = vec![None; step.blocks.len()];
    for call in &step.calls {
        call.inputs.iter().for_each(|at| last_given[*at] = last_given[*at].max(Some(call.end)));
    }
    for (at, block) in step.blocks.iter().enumerate().filter(|(_, block)| block.category == Category::Activations) {
        let callers = || std::iter::successors(block.call, |at| step.calls[*at].parent).map(|at| &step.calls[at]);
        let Some(keeper) = callers().find(|call| !call.outputs.contains(&at)) else { continue };
        // A loop over layers has one variable, which each of them takes over.
        let came_from_layer =
            callers().take_while(|call| call.outputs.contains(&at)).last().is_some_and(|call| step.is_layer(call));
        let end = match last_given[at] {
            Some(given) if is_least || came_from_layer => given,
            None if is_least => block.born,
            _ => keeper.end,
        };
        spans.all[at].died = block.died.min(end.max(block.born) + 1);
    }
    spans.repeat(step)
}

pub fn no_grad(step: &RecordedStep, spans: Spans) -> Option<Prediction> {
    let mut outputs = step.calls.iter().filter(|call| call.parent.is_none()).flat_map(|call| &call.outputs);
    if step.is_training() || !outputs.any(|at| step.blocks[*at].needs_gradient) {
        return None;
    }
    let words = WhatIf {
        change: Change::NoGrad,
        title: "No gradients".into(),
        how: "with torch.no_grad():  # around the model's call".into(),
        cost: "No cost, because this step has no backward pass.".into(),
        ..WhatIf::default()
    };
    Some(Prediction {
        words,
        least: Some(without_graph(step, spans.clone(), true)),
        spans: without_graph(step, spans, false),
    })
}
