//! Divides one moment of a step by module, by line and by tensor.

use std::{cmp::Reverse, collections::BTreeMap};

use rustc_hash::FxHashMap;
use vramscope_protocol::{
    lines::Line,
    peak::{Amounts, LargeTensor, ModulePart, PhaseSpan},
};

use super::step::{Block, RecordedStep, slack};
use crate::ledger::lines::{Frame, tally};

/// A module with less than one part in so many is left to its parent.
const LEAST_SHARE: u64 = 200;
const MAX_LINES: usize = 20;
const MAX_TENSORS: usize = 10;

fn alive(step: &RecordedStep, moment: u32) -> impl Iterator<Item = &Block> {
    step.blocks.iter().filter(move |block| block.is_alive(moment) && block.size > 0)
}

pub fn modules(step: &RecordedStep, moment: u32) -> Vec<ModulePart> {
    let mut own: FxHashMap<u32, Amounts> = FxHashMap::default();
    for (block, module) in alive(step, moment).filter_map(|block| Some((block, block.module?))) {
        own.entry(module).or_default()[block.category as usize] += block.size;
    }
    let mut sums: BTreeMap<&[String], Amounts> = BTreeMap::new();
    for (module, amounts) in own {
        let path = step.path(module);
        for depth in 1..=path.len() {
            let sum = sums.entry(&path[..depth]).or_default();
            *sum = std::array::from_fn(|at| sum[at] + amounts[at]);
        }
    }
    let (size, whole) =
        (|amounts: &Amounts| amounts.iter().sum::<u64>(), alive(step, moment).map(|block| block.size).sum::<u64>());
    let mut listed: Vec<_> = sums.iter().filter(|(_, amounts)| size(amounts) >= whole / LEAST_SHARE).collect();
    listed.sort_by_cached_key(|(path, _)| {
        (1..=path.len()).map(|depth| (Reverse(size(&sums[&path[..depth]])), &path[depth - 1])).collect::<Vec<_>>()
    });
    listed
        .into_iter()
        .map(|(path, amounts)| ModulePart { path: path.join("."), size_bytes: size(amounts), parts: (*amounts).into() })
        .collect()
}

pub fn lines(step: &RecordedStep, moment: u32) -> Vec<Line> {
    let mut labels = FxHashMap::default();
    for (function, line) in alive(step, moment).filter_map(|block| block.line) {
        let (file, name) = &step.functions[function as usize];
        labels.entry((function, line)).or_insert_with(|| Frame { file, line: line.into(), function: name }.label());
    }
    let mut lines = tally(alive(step, moment).filter_map(|block| Some((Some(&*labels[&block.line?]), block.size))));
    lines.truncate(MAX_LINES);
    lines
}

pub fn tensors(step: &RecordedStep, moment: u32) -> Vec<LargeTensor> {
    let by_size: BTreeMap<u64, u32> =
        step.blocks.iter().filter_map(|block| Some((step.form(block)?.bytes(), block.form?))).collect();
    let like = |size: u64| by_size.range(size.saturating_sub(slack(size))..=size).next_back().map(|(_, form)| *form);
    let mut groups = FxHashMap::<_, (u64, usize)>::default();
    let mut paths = FxHashMap::default();
    // What is left over from before the step is not one tensor.
    for block in alive(step, moment).filter(|block| block.born > 0 || block.form.is_some() || block.successor.is_some())
    {
        let path =
            block.module.map(|module| paths.entry(module).or_insert_with(|| step.path(module).join(".")).clone());
        let form = block.form.or_else(|| like(block.size));
        let size = form.map_or(block.size, |_| 0);
        let group = groups
            .entry((form, size, block.form.is_none(), block.category, path.filter(|it| !it.is_empty())))
            .or_default();
        *group = (group.0.max(block.size), group.1 + 1);
    }
    let mut tensors = Vec::new();
    for ((form, _, is_unseen, category, module), (size_bytes, count)) in groups {
        let form = form.map(|form| &step.forms[form as usize]);
        let (shape, dtype) = (form.map(|form| form.shape.clone()), form.map(|form| form.dtype.clone()));
        tensors.push(LargeTensor {
            size_bytes,
            count,
            category,
            is_shape_inferred: is_unseen && form.is_some(),
            shape,
            dtype,
            module,
        });
    }
    tensors.sort_by_key(|one| (Reverse(one.size_bytes), Reverse(one.count), one.category as u8, one.module.clone()));
    tensors.truncate(MAX_TENSORS);
    tensors
}

pub fn phases(step: &RecordedStep) -> Vec<PhaseSpan> {
    let place = |moment: u32| step.places[moment as usize];
    let ends = step.phases.iter().skip(1).map(|(start, _)| *start).chain([step.last_moment + 1]);
    let spans = step.phases.iter().zip(ends).filter(|((start, _), end)| start < end);
    spans.map(|((start, phase), end)| PhaseSpan { phase: *phase, start: place(*start), end: place(end) }).collect()
}
