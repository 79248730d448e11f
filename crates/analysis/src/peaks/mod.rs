//! Peaks: from the log of one step to its anatomy, and to the peak that each change would give.
//!
//! `log` is what the probe records, and `step` turns that into blocks with lifetimes. A change is played on those blocks
//! in `changes`, and `allocator` plays the result through PyTorch's allocator to tell whether it fits.

mod allocator;
mod anatomy;
pub mod bounds;
mod changes;
pub mod failure;
pub mod log;
mod paths;
mod scaling;
mod spans;
mod step;
mod what_if;

pub use allocator::Room;
use log::Log;
use spans::Spans;
pub use step::RecordedStep;
use vramscope_protocol::{
    peak::{Category, Peak, PeakRequest},
    problem::{Problem, Result},
    text::size,
};

const DEFAULT_WAIT_SECONDS: f64 = 60.0;
const MAX_WAIT_SECONDS: f64 = 3600.0;
pub const MAX_BATCH: u64 = 1 << 30;

/// Returns how long to wait, in seconds.
pub fn check_request(request: &PeakRequest) -> Result<f64> {
    let wait = request.wait_seconds.unwrap_or(DEFAULT_WAIT_SECONDS);
    if request.batch.is_some_and(|batch| !(1..=MAX_BATCH).contains(&batch)) {
        Err(Problem::invalid(format!("The batch size must be a whole number from 1 to {MAX_BATCH}.")))
    } else if !(wait > 0.0 && wait <= MAX_WAIT_SECONDS) {
        Err(Problem::invalid("The time to wait for a step must be over 0, and at most an hour."))
    } else {
        Ok(wait)
    }
}

/// The step on one device: that which is given by CUDA's number or, with none, that which had the highest peak.
pub fn read_step(log: &Log, ordinal: Option<u32>, batch: Option<u64>) -> Result<RecordedStep> {
    let place = if log.is_on_cpu {
        "the CPU"
    } else if ordinal.is_some() {
        "that GPU"
    } else {
        "a GPU"
    };
    let nothing = || {
        Problem::refused(format!(
            "PyTorch allocated nothing on {place} in that step. Choose the device that the step runs on."
        ))
    };
    let mut step = RecordedStep::new(log, ordinal).ok_or_else(nothing)?;
    step.batch = batch.or(step.batch);
    scaling::mark(&mut step);
    Ok(step)
}

pub fn describe(step: &RecordedStep, room: Option<Room>) -> Peak {
    let spans = Spans::of(step, 1.0);
    let (moment, amounts) = spans.peak();
    let largest_batch = step.batch.zip(room).map(|(batch, room)| allocator::largest_batch(step, batch, room));
    let mut notes = Vec::new();
    let new_state = step.blocks.iter().filter(|block| block.category == Category::Optimizer && block.born > 0);
    let new_state: u64 = new_state.map(|block| block.size).sum();
    if new_state > amounts.iter().sum::<u64>() / 100 {
        notes.push(format!(
            "The optimizer created its state in this step, so later steps may peak up to {} higher. Record a later \
             step.",
            size(new_state)
        ));
    }
    if step.batch.is_none() {
        notes.push(
            "The batch size could not be detected from the model's input. Give the batch size to see predictions for \
             other sizes."
                .into(),
        );
    }
    if step.is_compiled {
        notes.push(
            "Compiled code calls no modules, so its activations belong to the module around it, and changes \
                    inside compiled code are not predicted."
                .into(),
        );
    }
    if step.ordinal.is_none() {
        notes.push(
            "On the CPU, memory allocated before the step is counted only if it belongs to the model, its inputs or \
             its optimizer."
                .into(),
        );
    }
    Peak {
        peak_bytes: amounts.iter().sum(),
        phase: step.phase_at(moment),
        is_training: step.is_training(),
        batch: step.batch,
        largest_batch,
        limit_bytes: room.map(|room| room.limit_bytes),
        parts: amounts.into(),
        modules: anatomy::modules(step, moment),
        lines: anatomy::lines(step, moment),
        tensors: anatomy::tensors(step, moment),
        what_if: what_if::all(step, largest_batch),
        curve_bytes: spans.curve(),
        phases: anatomy::phases(step),
        notes,
        ..Peak::default()
    }
}
