//! Tells whether inputs of one shape are one batch, as two views of each image are, or have the same size by chance.

use rustc_hash::FxHashMap;

use super::trace::{Operand, Trace};

/// Whether the step joins or compares them all while each still has `size` rows. `inputs` are addresses.
pub fn are_one_batch(trace: &Trace, inputs: &[u64], size: u64) -> bool {
    // For each input, the first input that it has met, directly or through others.
    let mut groups: Vec<usize> = (0..inputs.len()).collect();
    // By a storage's address, an input that it was computed from.
    let mut sources: FxHashMap<u64, usize> = FxHashMap::default();
    let has_rows = |operand: &&Operand| trace.form(operand).shape.contains(&size);
    for operator in trace.operators.iter().filter(|it| it.is_forward && it.parent.is_none()) {
        let source = |operand: &Operand| {
            inputs.iter().position(|input| *input == operand.address).or(sources.get(&operand.storage).copied())
        };
        let met: Vec<usize> =
            operator.inputs.iter().filter(has_rows).filter_map(|it| Some(groups[source(it)?])).collect();
        let first = met.iter().copied().min();
        if let Some(first) = first {
            groups.iter_mut().filter(|group| met.contains(group)).for_each(|group| *group = first);
        }
        // Inside a layer the rows are often merged with another axis, so a source is passed on whatever the shape.
        let from = operator.inputs.iter().find_map(source);
        for output in &operator.outputs {
            // A part that is cut into groups, as the examples of each class are, has a size of its own.
            let is_grouped = operator.inputs.first().is_some_and(|input| {
                let (old, new) = (&trace.form(input).shape, &trace.form(output).shape);
                old.first() == Some(&size)
                    && matches!(new[..], [a, b, ..] if a > 1 && b > 1 && a * b == size && new.len() > old.len())
            });
            match from.filter(|_| !is_grouped) {
                Some(input) => _ = sources.insert(output.storage, input),
                None => _ = sources.remove(&output.storage),
            }
        }
    }
    groups.iter().all(|group| *group == 0)
}
