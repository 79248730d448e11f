//! Chooses the changes that apply to a step, and ranks them.

use std::collections::BTreeSet;

use vramscope_protocol::peak::{Change, WhatIf};

use super::{
    changes::{Prediction, autocast, checkpointing, loss, no_grad, state},
    growth::{Axis, FACTORS},
    leeway,
    spans::Spans,
    step::RecordedStep,
};

/// A change must save one part in so many of the peak to be offered.
const LEAST_SAVING_SHARE: u64 = 100;
/// Sharding takes more GPUs, so it must save more.
const LEAST_SHARDING_SHARE: u64 = 10;
const RANKS: [u32; 2] = [2, 8];

fn batch(step: &RecordedStep, batch: u64, own: u64, is_largest: bool) -> Option<Prediction> {
    let cost = match (batch < own, step.is_training()) {
        (true, true) => "Noisier gradients, and fewer samples a second.",
        (true, false) => "Fewer samples a second.",
        (false, true) => "Fewer updates for each epoch, so the learning rate may need a change.",
        (false, false) => "Each answer waits for a fuller batch.",
    };
    let title = format!("Batch of {batch}{}", if is_largest { ", the largest that fits" } else { "" });
    let (how, cost) = (format!("batch_size={batch}"), cost.into());
    let words = WhatIf { change: Change::Batch, title, batch: Some(batch), how, cost, ..WhatIf::default() };
    Some(Prediction { words, spans: Spans::at_batch(step, batch as f64 / own as f64)?, least: None })
}

fn sequence(step: &RecordedStep, axis: &Axis, length: u64) -> Option<Prediction> {
    let cost = if length < axis.size { "Longer samples are cut." } else { "The model must accept this length." };
    let words = WhatIf {
        change: Change::Length,
        title: format!("Sequence length of {length}"),
        length: Some(length),
        how: format!("max_length={length}"),
        cost: cost.into(),
        ..WhatIf::default()
    };
    Some(Prediction { words, spans: Spans::along(step, axis, length as f64 / axis.size as f64)?, least: None })
}

fn other_sizes(axis: &Axis) -> BTreeSet<u64> {
    FACTORS.iter().map(|factor| (axis.size as f64 * factor) as u64).filter(|size| *size > 0).collect()
}

/// Those that leave the batch as it is. `spans` has `scale` times the recorded batch. The least costly comes first.
pub fn keeping_the_batch(step: &RecordedStep, spans: &Spans, scale: f64) -> impl Iterator<Item = Prediction> + use<> {
    let spans = || spans.clone();
    let accumulated = |parts: u64| {
        let own = step.batch_size()? as f64;
        let whole = (own * scale).round() as u64;
        let part = Some(whole.div_ceil(parts)).filter(|_| whole >= parts)?;
        state::accumulation(step, Spans::at_batch(step, part as f64 / own)?, part, parts)
    };
    let changes = [
        no_grad::no_grad(step, spans()),
        state::fused(step, spans()),
        accumulated(2),
        autocast::autocast(step, spans()),
        loss::chunked(step, spans()),
        accumulated(4),
        checkpointing::checkpointing(step, spans()),
        state::eight_bit(step, spans()),
    ];
    changes.into_iter().chain(RANKS.map(|ranks| state::sharding(step, spans(), ranks))).flatten()
}

/// Also gives the titles of the sizes that are left out for what the libraries may choose there.
pub fn all(step: &RecordedStep, largest_batch: Option<u64>) -> (Vec<WhatIf>, Vec<String>) {
    let recorded = Spans::of(step);
    let now = recorded.peak_bytes();
    let saves = |one: &WhatIf| {
        let share = if one.change == Change::Sharding { LEAST_SHARDING_SHARE } else { LEAST_SAVING_SHARE };
        // A range is offered if its better half saves.
        one.peak_bytes.midpoint(one.low_bytes.filter(|_| one.change == Change::Autocast).unwrap_or(one.peak_bytes))
            < now - now / share
    };
    let changes = keeping_the_batch(step, &recorded, 1.0).filter_map(|change| leeway::allow_for(step, change));
    let mut found: Vec<_> = changes.filter(saves).collect();
    let mut sized = Vec::new();
    if let Some(axis) = &step.batch {
        let mut sizes = other_sizes(axis);
        sizes.extend(largest_batch.filter(|size| *size != axis.size));
        sized.extend(sizes.into_iter().filter_map(|size| batch(step, size, axis.size, Some(size) == largest_batch)));
    }
    if let Some(axis) = &step.sequence {
        sized.extend(other_sizes(axis).into_iter().filter_map(|length| sequence(step, axis, length)));
    }
    let mut left_out = Vec::new();
    for prediction in sized {
        let title = prediction.words.title.split(',').next().unwrap_or_default().to_owned();
        match leeway::allow_for(step, prediction) {
            Some(figure) => found.push(figure),
            None => left_out.push(title),
        }
    }
    found.sort_by_key(|one| one.peak_bytes);
    (found, left_out)
}
