//! What a step's figures leave out, and why a prediction is not given.

use vramscope_protocol::text::size;

use super::{growth::Axis, step::RecordedStep};

/// The block whose growth is most in doubt, in words.
fn doubtful_part(step: &RecordedStep, axis: &Axis) -> String {
    let mut by_operator = std::collections::BTreeMap::<_, u64>::new();
    for (at, block) in step.blocks.iter().enumerate() {
        if axis.readings.iter().any(|reading| reading[at] != axis.readings[0][at]) {
            *by_operator.entry(block.operator).or_default() += block.size;
        }
    }
    match by_operator.into_iter().max_by_key(|(_, bytes)| *bytes).and_then(|(operator, _)| operator) {
        Some(name) => format!("the memory of `{}`", step.operator_names[name as usize]),
        None if step.is_compiled => "the memory of compiled code".into(),
        None => "memory that no PyTorch operator allocated".into(),
    }
}

fn on_axis(step: &RecordedStep, axis: Option<&Axis>, noun: &str) -> Option<String> {
    let axis = axis?;
    if axis.is_settled {
        let most = (axis.size as f64 * axis.max_factor?) as u64;
        return Some(format!(
            "Beyond a {noun} of {most}, the program may cut or split its data, so that is not predicted."
        ));
    }
    if axis.is_padded {
        return Some(format!("The program pads to whole blocks, so no other {noun} is predicted."));
    }
    if axis.has_unrelated_inputs {
        return Some(format!(
            "The model was called with {} inputs of one shape, and nothing shows that all of them are batches. So no \
             other batch size is predicted. Make the batches inside the recorded step, or record another batch size.",
            step.batch_inputs
        ));
    }
    if axis.is_ambiguous {
        return Some(format!(
            "Several axes of the input have the size {}, so no other batch size is predicted. Record another batch size.",
            axis.size
        ));
    }
    let fix = if step.is_compiled { " Record a step without `torch.compile`." } else { "" };
    let part = doubtful_part(step, axis);
    Some(format!("vramscope cannot tell how {part} depends on the {noun}, so no other {noun} is predicted.{fix}"))
}

fn on_missing_batch(step: &RecordedStep) -> String {
    match step.given_batch {
        _ if step.has_too_many_operators => {
            "The step has too many operators to follow, so other batch sizes are not predicted. Record a shorter step."
                .into()
        }
        _ if step.operator_names.is_empty() => {
            "This PyTorch does not report its operators, so other batch sizes are not predicted. Upgrade vramscope."
                .into()
        }
        _ if step.input.is_none() => {
            "No module with weights was called with a plain tensor, so other batch sizes are not predicted.".into()
        }
        Some(batch) => format!(
            "No axis of the input can be a batch of {batch}, so other batch sizes are not predicted. Pass the number of \
             samples that go through the model at once as `--batch`."
        ),
        None => {
            "Nothing in the step shows which axis is the batch. To see predictions for other sizes, give the batch \
                 size: `--batch` on the command line, `batch=` in Python, or the field on the page."
                .into()
        }
    }
}

/// `left_out` are the titles of the sizes that have no figure.
pub fn all(step: &RecordedStep, left_out: &[String]) -> Vec<String> {
    let mut notes = Vec::new();
    if let Some(new_state) = step.new_state_bytes() {
        notes.push(format!(
            "The optimizer created its state in this step, so later steps may peak up to {} higher. Record a later \
             step.",
            size(new_state)
        ));
    }
    if let Some(bytes) = step.unseen_bytes {
        notes.push(format!(
            "Other threads allocated or freed {} during the step, as `nn.DataParallel` does. That memory cannot be \
             accounted for, so nothing is predicted.",
            size(bytes)
        ));
    } else if step.batch.is_none() {
        notes.push(on_missing_batch(step));
    } else {
        let on_batch = on_axis(step, step.batch.as_ref(), "batch size");
        notes.extend(on_batch.or_else(|| on_axis(step, step.sequence.as_ref(), "sequence length")));
    }
    if !left_out.is_empty() {
        notes.push(format!(
            "There is no figure for: {}. At that size, a library may take another workspace or skip a copy, which could \
             move the peak by over 10%.",
            left_out.join(", ").to_lowercase()
        ));
    }
    if step.has_other_steps() {
        notes.push(
            "An optimizer of this model made no update in this step, so other steps may need more memory, and no \
             largest batch is given. Record a step in which every optimizer updates, with `vramscope.peak()`."
                .into(),
        );
    }
    if step.batch_inputs > 1 && step.batch.as_ref().is_some_and(|axis| axis.is_settled) {
        notes.push(format!(
            "The model was called with {} inputs of one shape, and the predictions assume that all of them grow with \
             the batch. If one has a fixed size, record a step with another batch size.",
            step.batch_inputs
        ));
    }
    if step.sequence_inputs > 1 && step.sequence.as_ref().is_some_and(|axis| axis.is_settled) {
        notes.push(format!(
            "The model was called with {} inputs of this length, and the predictions change all of them together. If one \
             keeps its length, as a translation's labels may, record a step in which the lengths differ.",
            step.sequence_inputs
        ));
    }
    if step.is_compiled {
        notes.push(
            "Compiled code calls no modules, so its activations belong to the module around it, and changes inside \
             compiled code are not predicted."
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
    notes
}
