//! Peaks: from the log of one step to its anatomy, and to the peak that each change would give.
//!
//! `log` is what the probe records, and `step` turns that into blocks with lifetimes. `axes` finds how the blocks grow
//! with the batch. A change is played on those blocks in `changes`, and `allocator` plays the result through PyTorch's
//! allocator to tell whether it fits.

mod allocator;
mod anatomy;
mod axes;
pub mod bounds;
mod changes;
pub mod failure;
mod growth;
mod leeway;
pub mod log;
mod notes;
mod paths;
mod spans;
mod step;
mod what_if;

pub use allocator::Room;
use log::Log;
use spans::Spans;
pub use step::RecordedStep;
use vramscope_protocol::{
    peak::{CompiledFunction, Parts, Peak, PeakRequest, Phase},
    problem::{Problem, Result},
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
    step.given_batch = batch;
    axes::find(log, &mut step);
    Ok(step)
}

/// `functions` are a JAX program's, largest first.
pub fn describe_compiled(functions: Vec<CompiledFunction>) -> Result<Peak> {
    let nothing =
        || Problem::refused("JAX has compiled no function for that device yet. Try again after the first step.");
    let &CompiledFunction { peak_bytes, temporary_bytes, .. } = functions.first().ok_or_else(nothing)?;
    let note = "These are XLA's own figures for the functions that JAX has compiled. They do not show which function \
                ran last, and leave out arrays that are not a function's arguments.";
    Ok(Peak {
        peak_bytes,
        phase: Phase::Unknown,
        parts: Parts { temporary_bytes, other_bytes: peak_bytes.saturating_sub(temporary_bytes), ..Parts::default() },
        compiled: functions,
        notes: vec![note.into()],
        ..Peak::default()
    })
}

pub fn describe(step: &RecordedStep, room: Option<Room>) -> Peak {
    let spans = Spans::of(step);
    let (moment, amounts) = spans.peak();
    let is_predictable = step.unseen_bytes.is_none();
    let room_for_all_steps = room.filter(|_| is_predictable && !step.has_other_steps());
    let largest_batch = room_for_all_steps.and_then(|room| allocator::largest_batch(step, room));
    let (what_if, left_out) = if is_predictable { what_if::all(step, largest_batch) } else { Default::default() };
    let has_figure = |size: &u64| step.batch_size() == Some(*size) || what_if.iter().any(|it| it.batch == Some(*size));
    let largest_batch = largest_batch.filter(has_figure);
    Peak {
        peak_bytes: amounts.iter().sum(),
        phase: step.phase_at(moment),
        is_training: step.is_training(),
        batch: step.batch_size(),
        input: step.input.clone(),
        largest_batch,
        limit_bytes: room.map(|room| room.limit_bytes),
        parts: amounts.into(),
        modules: anatomy::modules(step, moment),
        lines: anatomy::lines(step, moment),
        tensors: anatomy::tensors(step, moment),
        what_if,
        curve_bytes: spans.curve(),
        phases: anatomy::phases(step),
        notes: notes::all(step, &left_out),
        ..Peak::default()
    }
}
