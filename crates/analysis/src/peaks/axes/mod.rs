//! Finds the batch and the sequence among the axes of the model's input, and how each block grows with them.
//!
//! `trace` reads the operators from the log, and `follow` carries an axis through them by `rules`. Where the growth of a
//! dimension or the choice of axis is in doubt, each possibility gives a reading. A figure is given only if all agree.

mod blocks;
mod choices;
mod dims;
mod follow;
mod guesses;
mod kinds;
mod limits;
mod pairs;
mod roles;
mod rules;
mod seed;
mod single;
mod trace;
mod workspace;

use std::collections::BTreeSet;

use follow::{Followed, follow};
use kinds::Kind;
use seed::Seed;
use trace::{Input, Operand, Operator, Trace};
use vramscope_protocol::peak::{BatchSource, ModelInput};

use super::{
    growth::{Axis, FACTORS, Growth},
    log::Log,
    spans::Spans,
    step::RecordedStep,
};

struct Finder<'a> {
    step: &'a RecordedStep,
    trace: &'a Trace<'a>,
    /// The model's first input.
    first: usize,
}

type Candidates = Vec<(Seed, Followed)>;

/// Sets the step's input and axes, and marks its blocks with their operators and shapes.
pub fn find(log: &Log, step: &mut RecordedStep) {
    let trace = Trace::of(log, step);
    label_blocks(&trace, step);
    step.choices = choices::find(&trace, step);
    let roots: Vec<_> = step.weights.keys().map(|module| step.modules[*module as usize].root).collect();
    let is_of_model = |input: &Input| roots.contains(&step.modules[input.module as usize].root);
    let Some(first) = trace.inputs.iter().position(is_of_model) else { return };
    let finder = Finder { step, trace: &trace, first };
    let form = trace.inputs[first].form;
    let list_length = Some(finder.list_length()).filter(|length| *length > 0);
    let mut input =
        ModelInput { shape: form.shape.clone(), dtype: form.dtype.clone(), list_length, ..ModelInput::default() };
    if trace.operators.is_empty() || log.operators.is_cut_short {
        step.input = Some(input);
        return;
    }
    let (source, candidates) = finder.batch().unzip();
    let seed = candidates.as_ref().map(|all| all[0].0);
    let sequence = seed.and_then(|batch| finder.sequence(batch));
    let batch_inputs = seed.map(|seed| finder.inputs_like_first(seed)).unwrap_or_default();
    let has_unrelated_inputs =
        seed.is_some_and(|seed| batch_inputs.len() > 1 && !pairs::are_one_batch(&trace, &batch_inputs, seed.size));
    let sequence_inputs = sequence.as_ref().map_or(0, |(seed, _)| finder.count_inputs_with_length(*seed));
    input.batch_source = source;
    input.batch_axis = seed.and_then(|seed| seed.axis).map(|axis| axis as u32);
    input.sequence_axis = sequence.as_ref().and_then(|(seed, _)| seed.axis).map(|axis| axis as u32);
    let axis = |all: Candidates| Axis {
        size: all[0].0.unit,
        is_ambiguous: all.len() > 1,
        has_unrelated_inputs: has_unrelated_inputs && all[0].0.is_batch,
        is_padded: all[0].1.limits.is_padded,
        max_factor: all[0].1.limits.max_factor,
        is_settled: true,
        readings: all.into_iter().flat_map(|it| it.1.readings).collect(),
    };
    let (batch, sequence) = (candidates.map(axis), sequence.map(|one| axis(vec![one])));
    // Any axis that can grow tells the activations from the copies of weights.
    let any = batch.as_ref().map(|axis| axis.readings[0].clone()).or_else(|| finder.any_growth());
    step.blocks
        .iter_mut()
        .zip(any.unwrap_or_default())
        .for_each(|(block, growth)| block.is_of_samples = growth.grows());
    let settle = |axis: Axis| {
        let is_agreed = |factor: &f64| axis.is_beyond_limit(*factor) || Spans::along(step, &axis, *factor).is_some();
        Axis { is_settled: !axis.is_padded && !axis.has_unrelated_inputs && FACTORS.iter().all(is_agreed), ..axis }
    };
    (step.batch, step.sequence, step.input) = (batch.map(settle), sequence.map(settle), Some(input));
    (step.batch_inputs, step.sequence_inputs) = (batch_inputs.len(), sequence_inputs);
}

fn label_blocks(trace: &Trace, step: &mut RecordedStep) {
    let first_form = step.forms.len() as u32;
    step.forms.extend(trace.forms.iter().cloned());
    step.operator_names = trace.names.to_vec();
    let products = || trace.operators.iter().filter(|it| trace.kind(it) == Kind::MatrixProduct);
    let firsts = [true, false].map(|is_forward| products().find(|it| it.is_forward == is_forward));
    step.first_products =
        firsts.iter().flatten().filter_map(|it| Some(step.blocks.get(it.first_block)?.born)).collect();
    for (at, operator) in trace.operators.iter().enumerate() {
        let outermost = trace.callers(at).last().map(|at| &trace.operators[at]);
        operator.own_blocks.iter().for_each(|at| step.blocks[*at].operator = outermost.map(|it| it.name));
        for (block, output) in operator.outputs.iter().filter(|it| it.is_whole).filter_map(|it| Some((it.block?, it))) {
            step.blocks[block].form.get_or_insert(first_form + output.layout);
        }
    }
}

impl Finder<'_> {
    fn shape(&self) -> &[u64] {
        &self.trace.inputs[self.first].form.shape
    }

    fn list_length(&self) -> u64 {
        self.trace.inputs[self.first..].iter().take_while(|input| input.is_list_item).count() as u64
    }

    /// The addresses of the tensors from before the step, with the first input's shape, that the model is called with.
    fn inputs_like_first(&self, seed: Seed) -> Vec<u64> {
        let first = &self.trace.inputs[self.first];
        let is_older = |input: &Input| input.block.is_none_or(|at| self.step.blocks[at].born == 0);
        let calls = self.trace.inputs.iter().filter(|it| it.is_first && it.is_outermost && it.module == first.module);
        let alike = calls.filter(|it| seed.axis.is_some() && it.form.shape == first.form.shape && is_older(it));
        alike.map(|it| it.address).collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// How many different tensors of the first input's shape and type the model is called with.
    fn count_inputs_with_length(&self, seed: Seed) -> usize {
        let first = &self.trace.inputs[seed.input];
        let alike =
            self.trace.inputs.iter().filter(|it| it.is_outermost && it.module == first.module && it.form == first.form);
        alike.map(|it| it.address).collect::<BTreeSet<_>>().len()
    }

    fn seed(&self, axis: usize, unit: u64) -> Seed {
        Seed {
            input: self.first,
            axis: Some(axis),
            size: self.shape()[axis],
            unit,
            is_batch: true,
            is_of_graphs: false,
        }
    }

    /// Those that the model's weights allow.
    fn possible(&self, seeds: impl Iterator<Item = Seed>) -> impl Iterator<Item = (Seed, Followed)> {
        seeds.map(|seed| (seed, follow(self.step, self.trace, seed))).filter(|(_, it)| !it.roles.has_conflict)
    }

    fn each_axis(&self) -> impl Iterator<Item = Seed> {
        self.shape().iter().enumerate().map(|(axis, size)| self.seed(axis, *size))
    }

    fn any_growth(&self) -> Option<Vec<Growth>> {
        self.possible(self.each_axis()).next()?.1.readings.into_iter().next()
    }

    fn is_from_transformers(&self) -> bool {
        self.step.modules[self.trace.inputs[self.first].module as usize].is_from_transformers
    }

    fn batch(&self) -> Option<(BatchSource, Candidates)> {
        if let Some(batch) = self.step.given_batch {
            return Some((BatchSource::Given, self.place(batch, true)?));
        }
        let loaded = self.trace.loaded.iter().find_map(|batch| self.place(*batch, false));
        loaded.map(|found| (BatchSource::DataLoader, found)).or_else(|| Some((BatchSource::Operators, self.infer()?)))
    }

    /// Where a batch of this size may be in the input.
    fn place(&self, batch: u64, is_given: bool) -> Option<Candidates> {
        let some = |all: Candidates| Some(all).filter(|all| !all.is_empty());
        let seeds = || self.each_axis().map(|seed| Seed { unit: batch, ..seed });
        let as_list = || {
            let seed = seeds().next().filter(|_| self.list_length() == batch);
            some(self.possible(seed.map(|seed| Seed { axis: None, size: batch, ..seed }).into_iter()).collect())
        };
        let as_axis = |may_be_positions: bool| {
            let is_wanted = |seed: &Seed| seed.size == batch && (seed.axis == Some(0) || !self.is_from_transformers());
            let mut all: Candidates = self.possible(seeds().filter(is_wanted)).collect();
            let score = |(_, it): &(Seed, Followed)| (!it.roles.is_positions, it.roles.is_samples);
            let best = all.iter().map(score).max()?;
            all.retain(|one| score(one) == best && (may_be_positions || best.0));
            some(all)
        };
        let as_graphs = || {
            let seed = seeds().find(|seed| seed.size > batch).filter(|_| self.has_graphs(batch, is_given));
            some(self.possible(seed.map(|seed| Seed { is_of_graphs: true, ..seed }).into_iter()).collect())
        };
        // Two views of each image, or several beams for each prompt.
        let as_multiple = || {
            let is_samples =
                |(seed, it): &(Seed, Followed)| !it.roles.is_positions && (it.roles.is_samples || seed.axis == Some(0));
            Some(vec![
                self.possible(
                    seeds().filter(|it| it.size > batch && it.size % batch == 0 && !self.is_joined_unevenly()),
                )
                .find(is_samples)?,
            ])
        };
        as_list()
            .or_else(|| as_axis(false))
            .or_else(as_graphs)
            .or_else(as_multiple)
            .or_else(|| if is_given && self.shape().len() <= 3 { as_axis(true) } else { None })
    }

    /// A DataLoader's last batch may be smaller, so its batch size must also show as the rows of some result.
    fn has_graphs(&self, batch: u64, is_given: bool) -> bool {
        let scatters =
            || self.trace.operators.iter().filter(|it| it.is_forward && self.trace.kind(it) == Kind::Scatter);
        let has_a_row_each = |output: &Operand| self.trace.form(output).shape.first() == Some(&batch);
        self.shape().len() <= 2
            && scatters().next().is_some()
            && (is_given || scatters().flat_map(|it| &it.outputs).any(has_a_row_each))
    }

    /// The axis that convolutions, attention or recurrent layers take as their samples. Transformers has it first.
    fn infer(&self) -> Option<Candidates> {
        let is_samples = |(seed, it): &(Seed, Followed)| match self.is_from_transformers() {
            true => seed.axis == Some(0),
            false => it.roles.is_samples && !it.roles.is_positions && !it.roles.has_fewer_samples,
        };
        let found = self.possible(self.each_axis().filter(|_| self.list_length() == 0)).find(is_samples)?;
        // If the program joined, repeated or folded its samples to make the input, its batch is smaller than that axis.
        let (axis, size) = (found.0.axis?, found.0.size);
        let multiplies = |operator: &Operator| match self.trace.kind(operator) {
            Kind::Cat | Kind::Repeat => true,
            _ => operator.inputs.first().is_some_and(|input| {
                let shape = &self.trace.form(input).shape;
                shape.len() > self.shape().len()
                    && shape.get(axis..axis + 2).is_some_and(|two| two[1] > 1 && two[0] * two[1] == size)
            }),
        };
        (!self.makers().any(multiplies)).then(|| vec![found])
    }

    /// The operators outside the model that give a tensor like its input.
    fn makers(&self) -> impl Iterator<Item = &Operator> {
        let outside = self.trace.operators.iter().filter(|it| it.is_forward && !it.is_in_module && it.parent.is_none());
        outside.filter(|it| it.outputs.iter().any(|output| self.trace.form(output).shape == self.shape()))
    }

    /// A batch that is joined to samples of another number, as from a replay buffer, may be the only part that grows.
    fn is_joined_unevenly(&self) -> bool {
        let is_uneven =
            |it: &Operator| !it.inputs.is_sorted_by(|a, b| self.trace.form(a).shape == self.trace.form(b).shape);
        self.makers().any(|it| self.trace.kind(it) == Kind::Cat && is_uneven(it))
    }

    /// The one other axis that can change. An image has two, and a table's columns meet a weight.
    fn sequence(&self, batch: Seed) -> Option<(Seed, Followed)> {
        if batch.axis.is_none() || batch.is_of_graphs || self.shape().len() > 3 {
            return None;
        }
        let seeds = self.each_axis().filter(|seed| seed.axis != batch.axis && seed.size > 1);
        let mut possible = self.possible(seeds.map(|seed| Seed { is_batch: false, ..seed }));
        possible.next().filter(|_| possible.next().is_none())
    }
}
