//! Chooses the changes that apply to a step, and ranks them.

use vramscope_protocol::peak::{Change, WhatIf};

use super::{
    changes::{Prediction, autocast, checkpointing, loss, no_grad, state},
    spans::Spans,
    step::RecordedStep,
};

/// A change must save one part in so many of the peak to be offered.
const LEAST_SAVING_SHARE: u64 = 100;
/// Sharding takes more GPUs, so it must save more.
const LEAST_SHARDING_SHARE: u64 = 10;
const RANKS: [u32; 2] = [2, 8];
/// Each end of a range is moved out by one part in so many, for the workspaces that libraries choose differently.
const RANGE_MARGIN_SHARE: u64 = 25;

fn batch(step: &RecordedStep, batch: u64, own: u64, is_largest: bool) -> Prediction {
    let cost = match (batch < own, step.is_training()) {
        (true, true) => "Noisier gradients, and fewer samples a second.",
        (true, false) => "Fewer samples a second.",
        (false, true) => "Fewer updates for each epoch, so the learning rate may need a change.",
        (false, false) => "Each answer waits for a fuller batch.",
    };
    let title = format!("Batch of {batch}{}", if is_largest { ", the largest that fits" } else { "" });
    let (how, cost) = (format!("batch_size={batch}"), cost.into());
    let words = WhatIf { change: Change::Batch, title, batch: Some(batch), how, cost, ..WhatIf::default() };
    Prediction { words, spans: Spans::of(step, batch as f64 / own as f64), least: None }
}

/// Those that leave the batch as it is, at so many times the recorded one. The least costly comes first.
pub fn keeping_the_batch(step: &RecordedStep, scale: f64) -> impl Iterator<Item = Prediction> {
    let spans = move || Spans::of(step, scale);
    let accumulated = move |parts: u64| {
        let whole = (step.batch? as f64 * scale).round() as u64;
        let part = Some(whole.div_ceil(parts)).filter(|_| whole >= parts)?;
        state::accumulation(step, Spans::of(step, part as f64 / step.batch? as f64), part, parts)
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

pub fn predicted(Prediction { words, spans, least }: Prediction) -> WhatIf {
    let (most, curve_bytes) = (spans.peak_bytes(), spans.curve());
    let Some(least) = least else { return WhatIf { peak_bytes: most, curve_bytes, ..words } };
    let (low, high) = (least.peak_bytes().min(most), least.peak_bytes().max(most));
    let middle = curve_bytes.iter().zip(least.curve()).map(|(a, b)| std::array::from_fn(|at| a[at].midpoint(b[at])));
    WhatIf {
        peak_bytes: low.midpoint(high),
        low_bytes: Some(low - low / RANGE_MARGIN_SHARE),
        high_bytes: Some(high + high / RANGE_MARGIN_SHARE),
        curve_bytes: middle.collect(),
        ..words
    }
}

pub fn all(step: &RecordedStep, largest_batch: Option<u64>) -> Vec<WhatIf> {
    let now = Spans::of(step, 1.0).peak_bytes();
    let saves = |one: &WhatIf| {
        let share = if one.change == Change::Sharding { LEAST_SHARDING_SHARE } else { LEAST_SAVING_SHARE };
        // A range is offered if its better half saves.
        one.peak_bytes.midpoint(one.low_bytes.filter(|_| one.change == Change::Autocast).unwrap_or(one.peak_bytes))
            < now - now / share
    };
    let mut found: Vec<_> = keeping_the_batch(step, 1.0).map(predicted).filter(saves).collect();
    if let Some(own) = step.batch {
        let mut sizes: Vec<_> = [own / 4, own / 2, 2 * own, 4 * own].into_iter().chain(largest_batch).collect();
        sizes.sort_unstable();
        sizes.dedup();
        let others = sizes.into_iter().filter(|size| ![0, own].contains(size));
        found.extend(others.map(|size| predicted(batch(step, size, own, Some(size) == largest_batch))));
    }
    found.sort_by_key(|one| one.peak_bytes);
    found
}
