//! Checkpointing: a layer keeps only its input and its output, and runs again just before its backward pass.

use std::collections::{BTreeMap, BTreeSet};

use vramscope_protocol::peak::{Category, Change, WhatIf};

use super::Prediction;
use crate::peaks::{
    spans::Spans,
    step::{Call, RecordedStep},
};

fn kept_bytes(step: &RecordedStep, call: &Call) -> u64 {
    step.blocks[step.born_in(call)].iter().filter(|block| block.died > call.end).map(|block| block.size).sum()
}

/// The calls of the layers that a model repeats, by class. The class that keeps most comes first.
pub fn layers(step: &RecordedStep) -> Vec<Vec<usize>> {
    let mut by_class: BTreeMap<&str, Vec<usize>> = BTreeMap::new();
    for (at, call) in step.calls.iter().enumerate().filter(|(_, call)| !call.is_leaf) {
        let module = step.module(call);
        if step.is_layer(call) {
            let own = by_class.entry(&module.class).or_default();
            own.extend(own.last().is_none_or(|last| step.calls[*last].end <= call.start).then_some(at));
        }
    }
    let mut classes: Vec<_> = by_class.into_values().filter(|calls| calls.len() >= 2).collect();
    classes.sort_by_cached_key(|calls| {
        std::cmp::Reverse(calls.iter().map(|at| kept_bytes(step, &step.calls[*at])).sum::<u64>())
    });
    classes
}

fn checkpoint(step: &RecordedStep, spans: &mut Spans, call: &Call) -> Option<()> {
    let (start, end) = step.backward_after(call.end)?;
    let own = step.born_in(call);
    let is_dropped = |at: &usize| {
        let block = &step.blocks[*at];
        // A cache of keys and values, which Transformers turns off under checkpointing, goes too.
        block.died >= start
            && block.category == Category::Activations
            && (block.is_saved || block.died < end)
            && !call.outputs.contains(at)
    };
    let dropped: Vec<_> = own.clone().filter(is_dropped).collect();
    let deaths = || dropped.iter().map(|at| step.blocks[*at].died).filter(|died| *died < end);
    let (first_free, last_free) = (deaths().min()?, deaths().max()?);
    // Its backward pass begins once the layer after it has freed its last block, which may be this one's output.
    let later = step.blocks[own.end..].iter().take_while(|block| block.born < start);
    let later = later.chain(call.outputs.iter().map(|at| &step.blocks[*at]));
    let again = later.map(|block| block.died).filter(|died| *died < first_free).max().unwrap_or(start).max(start);

    let mut changes: Vec<_> = own
        .clone()
        .flat_map(|at| {
            [(spans.all[at].born, spans.all[at].size as i64), (spans.all[at].died, -(spans.all[at].size as i64))]
        })
        .collect();
    changes.sort_unstable();
    let most = changes
        .iter()
        .scan(0, |level, (_, change)| {
            *level += change;
            Some(*level)
        })
        .max()? as u64;
    let mut kept = 0;
    for at in dropped {
        let span = spans.all[at];
        kept += span.size;
        spans.add(span.size, again, span.died.min(last_free), Category::Activations);
        spans.all[at].died = last_use(step, call, at);
    }
    spans.add(most.saturating_sub(kept), again, again, Category::Temporary);
    Some(())
}

/// With nothing saved, a block lasts at most as long as the call that made it or, if that returned it, as its caller.
fn last_use(step: &RecordedStep, layer: &Call, block: usize) -> u32 {
    let mut callers =
        std::iter::successors(step.blocks[block].call, |at| step.calls[*at].parent).map(|at| &step.calls[at]);
    callers.find(|call| !call.outputs.contains(&block)).map_or(layer.end, |call| call.end.min(layer.end)) + 1
}

pub fn checkpointing(step: &RecordedStep, spans: Spans) -> Option<Prediction> {
    if !step.is_training() || step.recomputes {
        return None;
    }
    let tried = layers(step).into_iter().map(|calls| {
        let mut spans = spans.clone();
        calls.iter().for_each(|at| _ = checkpoint(step, &mut spans, &step.calls[*at]));
        (spans.repeat(step), calls)
    });
    let (spans, calls) = tried.min_by_key(|(spans, _)| spans.peak_bytes())?;
    let modules: BTreeSet<_> = calls.iter().map(|at| step.path(step.calls[*at].module).join(".")).collect();
    let class = &step.module(&step.calls[calls[0]]).class;
    let how = match step.modules.iter().any(|module| module.is_from_transformers) {
        true => "model.gradient_checkpointing_enable()".into(),
        false => format!("torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=False)  # for each {class}"),
    };
    let words = WhatIf {
        change: Change::Checkpointing,
        title: format!("Checkpointing each {class}"),
        modules: modules.into_iter().collect(),
        how,
        cost: "Those layers run twice, which makes a step about a third longer.".into(),
        ..WhatIf::default()
    };
    Some(Prediction { words, spans, least: None })
}
