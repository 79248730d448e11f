//! What a recorded step says of a later one that ran out of memory.

use vramscope_protocol::{
    advice::{Tip, View},
    peak::{Amounts, Category},
    pytorch::SEGMENT_ROUNDING,
    text::size,
};

use super::{
    allocator::{Room, fits},
    spans::Spans,
    step::{RecordedStep, slack},
    what_if::{keeping_the_batch, predicted},
};

/// The recorded step must explain what was in use to within one part in so many.
const TOLERANCE_SHARE: f64 = 25.0;

const UNLIKE: &str = "\
    The failed step differs from the recorded step, so no prediction is possible. Record a smaller version of the \
    failed step.";

pub fn how_to_record() -> Tip {
    Tip::show(View::Peak, "records a smaller step that does not fail, and shows what would fit.")
}

/// What was in use, by the program's own objects.
pub fn parts_sentence([parameters, gradients, state]: [u64; 3], in_use_bytes: u64) -> String {
    let rest = in_use_bytes.saturating_sub(parameters + gradients + state);
    let parts = [
        (parameters, "parameters"),
        (gradients, "gradients"),
        (state, "optimizer state"),
        (rest, "activations and other tensors"),
    ];
    let parts: Vec<_> =
        parts.iter().filter(|part| part.0 > 0).map(|(bytes, name)| format!("{} of {name}", size(*bytes))).collect();
    format!("The memory in use was {}.", parts.join(", "))
}

/// How many times the recorded batch the failed step had. It is the scale at which one of the recorded allocations has
/// the size that was refused, with as much in use before it as there was.
fn scale_of_failure(step: &RecordedStep, in_use_bytes: u64, state_bytes: u64, requested_bytes: u64) -> Option<f64> {
    // The optimizer's state is left out, since a first step has none yet.
    let rest = |level: Amounts| (level.iter().sum::<u64>() - level[Category::Optimizer as usize]) as f64;
    let [fixed, whole] = [0.0, 1.0].map(|scale| Spans::of(step, scale).levels().map(rest).collect::<Vec<_>>());
    let wanted = (in_use_bytes.saturating_sub(state_bytes) + requested_bytes) as f64;
    let candidates = step.blocks.iter().filter(|block| block.born > 0 && block.size > 0).filter_map(|block| {
        let (fixed, scaling) = (fixed[block.born as usize], whole[block.born as usize] - fixed[block.born as usize]);
        let bytes =
            step.form(block).map(|form| form.bytes()).filter(|bytes| bytes.abs_diff(block.size) <= slack(block.size));
        let scale = match block.scales {
            true => likeliest_scale(step.batch, bytes.unwrap_or(block.size), requested_bytes),
            false => Some(1.0).filter(|_| block.size.abs_diff(requested_bytes) <= SEGMENT_ROUNDING)?,
        };
        Some(((fixed + scale * scaling - wanted).abs(), scale))
    });
    let (error, scale) = candidates.min_by(|a, b| a.0.total_cmp(&b.0))?;
    (error <= wanted / TOLERANCE_SHARE).then_some(scale)
}

/// A request is reported rounded up to a segment. Of the batches that would give it, people choose the roundest.
fn likeliest_scale(batch: Option<u64>, recorded_bytes: u64, requested_bytes: u64) -> f64 {
    let scale = |bytes: u64| bytes as f64 / recorded_bytes as f64;
    let roundest = batch.and_then(|batch| {
        let [least, most] = [requested_bytes.saturating_sub(SEGMENT_ROUNDING), requested_bytes]
            .map(|bytes| (batch as f64 * scale(bytes)) as u64);
        let roundness = |size: &u64| {
            size.trailing_zeros() + (1..5).filter(|power| size.is_multiple_of(5_u64.pow(*power))).count() as u32
        };
        Some((least + 1..=most).rev().take(1000).max_by_key(roundness)? as f64 / batch as f64)
    });
    roundest.unwrap_or(scale(requested_bytes))
}

/// The least costly change with which the failed step would have fitted, as a sentence.
pub fn smallest_change(
    step: &RecordedStep,
    in_use_bytes: u64,
    state_bytes: u64,
    requested_bytes: u64,
    room: Room,
) -> String {
    let Some(scale) = scale_of_failure(step, in_use_bytes, state_bytes, requested_bytes) else { return UNLIKE.into() };
    let needed = Spans::of(step, scale).peak_bytes();
    let batch = step.batch.map(|batch| format!(" with a batch of {:.0}", batch as f64 * scale)).unwrap_or_default();
    let head = format!(
        "If the failed step is the recorded step{batch}, it needs {}, and {} is available.",
        size(needed),
        size(room.limit_bytes)
    );
    let is_enough =
        |outcome: &super::changes::Prediction| outcome.spans.peak_bytes() < needed && fits(step, &outcome.spans, room);
    let change = keeping_the_batch(step, scale).find(is_enough).map(predicted);
    let change = change.map(|it| format!("{} would have fitted, in {}: `{}`", it.title, size(it.peak_bytes), it.how));
    let smaller = || {
        let batch = step.batch?;
        let mut sizes =
            std::iter::successors(Some((batch as f64 * scale) as u64), |size| size.checked_sub(1 + size / 10));
        let size = sizes.find(|size| *size > 0 && fits(step, &Spans::of(step, *size as f64 / batch as f64), room))?;
        Some(format!("A batch of {size} would have fitted, with samples as large as the recorded ones."))
    };
    format!("{head} {}", change.or_else(smaller).unwrap_or("No single change would have been enough.".into()))
}
