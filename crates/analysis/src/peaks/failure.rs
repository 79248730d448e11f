//! What a recorded step says of a later one that ran out of memory.

use std::sync::Arc;

use vramscope_protocol::{
    advice::{Tip, View},
    peak::{Amounts, Category},
    pytorch::SEGMENT_ROUNDING,
    text::size,
};

use super::{
    allocator::{Room, fits},
    changes::Prediction,
    growth::Growth,
    log::Form,
    spans::Spans,
    step::RecordedStep,
    what_if::keeping_the_batch,
};

/// The recorded step must explain what was in use to within one part in so many.
const TOLERANCE_SHARE: f64 = 25.0;

const UNLIKE: &str = "\
    The failed step differs from the recorded step, so no prediction is possible. Record a smaller version of the \
    failed step.";

const NO_BATCH: &str = "\
    The recorded step's batch size is not known, so no prediction is possible. Record the step again with `--batch`.";

const OTHER_THREADS: &str = "\
    Other threads allocated memory during the recorded step, as `nn.DataParallel` does, so no prediction is possible.";

/// What is known about a step of PyTorch's that ran out of memory.
#[derive(Clone)]
pub struct FailedStep {
    /// The bytes of parameters, gradients and optimizer state.
    pub weights_and_state: [u64; 3],
    pub recorded: Option<(Arc<RecordedStep>, Room)>,
}

impl FailedStep {
    /// What was in use, by the program's own objects.
    pub fn parts_sentence(&self, in_use_bytes: u64) -> String {
        let [parameters, gradients, state] = self.weights_and_state;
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

    pub fn input_sentence(&self, input: &Form) -> String {
        let usual = self.recorded.as_ref().and_then(|(step, _)| step.input.as_ref());
        let usual = usual.map(|it| format!(", and in the recorded step it was {}{:?}", it.dtype, it.shape));
        format!("The model's input was {}{:?}{}.", input.dtype, input.shape, usual.unwrap_or_default())
    }

    /// The change with which the step would have fitted, or how to find that.
    pub fn change(&self, in_use_bytes: u64, requested_bytes: u64, input: Option<&Form>) -> Tip {
        let Some((step, room)) = &self.recorded else {
            return Tip::show(View::Peak, "records a smaller step that does not fail, and shows what would fit.");
        };
        Tip::say(match input.filter(|input| has_other_samples(step, input)) {
            Some(input) => longest_sequence(step, input, *room).unwrap_or(UNLIKE.into()),
            None => smallest_change(step, in_use_bytes, self.weights_and_state[2], requested_bytes, *room),
        })
    }
}

/// The axes on which `input` differs from the recorded step's. `None` if they cannot be compared.
fn differing_axes(step: &RecordedStep, input: &Form) -> Option<Vec<Option<u32>>> {
    let usual = step.input.as_ref().filter(|usual| usual.shape.len() == input.shape.len())?;
    Some((0..).zip(usual.shape.iter().zip(&input.shape)).filter(|(_, (a, b))| a != b).map(|it| Some(it.0)).collect())
}

fn has_other_samples(step: &RecordedStep, input: &Form) -> bool {
    let batch_axis = step.input.as_ref().and_then(|usual| usual.batch_axis);
    step.batch.is_some() && differing_axes(step, input).is_none_or(|axes| axes.iter().any(|axis| *axis != batch_axis))
}

/// For an input with longer samples than the recorded step's: the length that would have fitted, as a sentence.
fn longest_sequence(step: &RecordedStep, input: &Form, room: Room) -> Option<String> {
    let usual = step.input.as_ref().filter(|_| step.unseen_bytes.is_none())?;
    let (batch, sequence) = (step.batch.as_ref()?, step.sequence.as_ref()?);
    let (batch_axis, length) = (usual.batch_axis? as usize, *input.shape.get(usual.sequence_axis? as usize)?);
    if differing_axes(step, input)?.iter().any(|axis| ![usual.batch_axis, usual.sequence_axis].contains(axis)) {
        return None;
    }
    let batch_factor = input.shape[batch_axis] as f64 / usual.shape[batch_axis] as f64;
    let has_room = |length: u64| {
        let factor = length as f64 / sequence.size as f64;
        let spans = Spans::along(step, sequence, factor)?.times(step, &Spans::along(step, batch, batch_factor)?);
        Some(fits(step, &spans, room))
    };
    // Something other than the length filled the memory.
    if has_room(length)? {
        return None;
    }
    let mut shorter = std::iter::successors(Some(length), |length| length.checked_sub(1 + length / 20));
    let longest = shorter.find(|length| *length > 0 && has_room(*length) == Some(true))?;
    Some(format!("The samples were too long. With this batch size, `max_length={longest}` would have fitted."))
}

/// How many times the recorded batch the failed step had. It is the scale at which one of the recorded allocations has
/// the size that was refused, with as much in use before it as there was.
fn scale_of_failure(step: &RecordedStep, in_use_bytes: u64, state_bytes: u64, requested_bytes: u64) -> Option<f64> {
    // The optimizer's state is left out, since a first step has none yet.
    let rest = |level: Amounts| (level.iter().sum::<u64>() - level[Category::Optimizer as usize]) as f64;
    let reading = step.batch.as_ref()?.readings.first()?;
    let levels = [0.0, 1.0, 2.0].map(|scale| Spans::grown(step, reading, scale).levels().map(rest).collect::<Vec<_>>());
    // The parabola through those three.
    let level = |moment: u32, scale: f64| {
        let [zero, one, two] = levels.each_ref().map(|levels| levels[moment as usize]);
        zero + scale * (one - zero) + scale * (scale - 1.0) * (two - 2.0 * one + zero) / 2.0
    };
    let wanted = (in_use_bytes.saturating_sub(state_bytes) + requested_bytes) as f64;
    let new = step.blocks.iter().zip(reading).filter(|(block, _)| block.born > 0 && block.size > 0);
    let candidates = new.filter_map(|(block, growth)| {
        let scale = if *growth == Growth::LINEAR {
            likeliest_scale(step.batch_size(), step.asked_bytes(block), requested_bytes)
        } else if *growth == Growth::LINEAR * Growth::LINEAR {
            (requested_bytes as f64 / block.size as f64).sqrt()
        } else {
            Some(1.0).filter(|_| block.size.abs_diff(requested_bytes) <= SEGMENT_ROUNDING)?
        };
        Some(((level(block.born, scale) - wanted).abs(), scale))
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
    if step.unseen_bytes.is_some() {
        return OTHER_THREADS.into();
    }
    let Some(own) = step.batch_size() else { return NO_BATCH.into() };
    let scale = scale_of_failure(step, in_use_bytes, state_bytes, requested_bytes);
    let Some((scale, spans)) = scale.and_then(|scale| Some((scale, Spans::at_batch(step, scale)?))) else {
        return UNLIKE.into();
    };
    let (needed, batch) = (spans.peak_bytes(), (own as f64 * scale).round() as u64);
    let head = format!(
        "If the failed step is the recorded step with a batch of {batch}, it needs {}, and {} is available.",
        size(needed),
        size(room.limit_bytes)
    );
    let is_enough =
        |outcome: &super::changes::Prediction| outcome.spans.peak_bytes() < needed && fits(step, &outcome.spans, room);
    let change = keeping_the_batch(step, &spans, scale).find(is_enough).map(Prediction::figure);
    let change = change.map(|it| format!("{} would have fitted, in {}: `{}`", it.title, size(it.peak_bytes), it.how));
    let smaller = || {
        let mut sizes = std::iter::successors(Some(batch), |size| size.checked_sub(1 + size / 10));
        let has_room =
            |size: u64| Spans::at_batch(step, size as f64 / own as f64).is_some_and(|it| fits(step, &it, room));
        let size = sizes.find(|size| *size > 0 && has_room(*size))?;
        Some(format!("A batch of {size} would have fitted, with samples as large as the recorded ones."))
    };
    format!("{head} {}", change.or_else(smaller).unwrap_or("No single change would have been enough.".into()))
}
