//! A step on one device, as blocks of memory with lifetimes, and the calls of modules that made them.
//!
//! Time is counted in moments. Moment 0 is before the step, and each allocation or free makes the next.

use std::{collections::BTreeMap, sync::Arc};

use rustc_hash::FxHashMap;
use vramscope_protocol::{
    peak::{Category, ModelInput, Phase},
    pytorch::{BLOCK_ROUNDING, MAX_SMALL_REQUEST},
};

use super::{
    growth::Axis,
    log::{Entry, Form, Log, Module, Role},
};

pub const NEVER: u32 = u32::MAX;
/// Nothing is predicted if other threads' memory changes by more than one part in so many of the peak.
const MAX_UNSEEN_SHARE: u64 = 25;

#[derive(Clone, Debug, Default)]
pub struct Block {
    /// Zero for the one block that stands for all other memory from before the step.
    pub address: u64,
    pub size: u64,
    /// It is alive from the one moment up to the other.
    pub born: u32,
    pub died: u32,
    pub category: Category,
    /// The innermost call that was running, and the module that it belongs to.
    pub call: Option<usize>,
    pub module: Option<u32>,
    pub line: Option<(u32, u32)>,
    /// Of the largest tensor that was seen in it.
    pub form: Option<u32>,
    pub is_saved: bool,
    pub needs_gradient: bool,
    /// The code that shards or reduces made it.
    pub is_distributed: bool,
    /// The name of the operator that allocated it.
    pub operator: Option<u32>,
    /// Whether it grows with the input, unlike a weight's copy or gradient.
    pub is_of_samples: bool,
    /// For what the last step left and this one freed: the block that this one leaves in its place.
    pub successor: Option<usize>,
}

impl Block {
    /// Whether it belongs to the model or its optimizer. Only a buffer is from before the step and in a module.
    pub fn is_weight(&self) -> bool {
        let is_buffer = self.born == 0 && self.module.is_some();
        is_buffer || matches!(self.category, Category::Parameters | Category::Gradients | Category::Optimizer)
    }

    /// Whether it is what the allocator may give for so many bytes.
    pub fn holds(&self, bytes: u64) -> bool {
        (bytes..=bytes + slack(bytes)).contains(&self.size)
    }

    pub fn is_alive(&self, moment: u32) -> bool {
        (self.born..self.died).contains(&moment)
    }
}

/// Where a library may decide differently at another size. The numbers are places in the step's blocks.
#[derive(Clone, Copy, Debug)]
pub enum Choice {
    /// cuDNN picks an algorithm for each shape. `last` is the call's last block, which may be its workspace.
    Convolution {
        last: usize,
        is_workspace: bool,
        weight_bytes: u64,
    },
    RecurrentWorkspace(usize),
    /// On the CPU, a convolution has a buffer for each thread, which a smaller batch may not shrink.
    ThreadBuffers(usize),
    /// On the CPU, PyTorch's own convolution gives way to oneDNN for more samples. That copies tensors of so many bytes.
    Pointwise {
        last: usize,
        samples: u64,
        tensor_bytes: u64,
    },
    /// A copy that makes a tensor contiguous. With a batch of one, the tensor may be contiguous already.
    Copy(usize),
}

/// One call of a module. What it allocates is born after `start`, and by `end`.
#[derive(Clone, Debug, Default)]
pub struct Call {
    pub module: u32,
    pub parent: Option<usize>,
    pub start: u32,
    pub end: u32,
    pub is_leaf: bool,
    /// Blocks.
    pub inputs: Vec<usize>,
    pub outputs: Vec<usize>,
}

#[derive(Clone, Debug, Default)]
pub struct RecordedStep {
    /// CUDA's number for the device. `None` is the CPU.
    pub ordinal: Option<u32>,
    pub(super) input: Option<ModelInput>,
    pub(super) given_batch: Option<u64>,
    pub(super) batch: Option<Axis>,
    pub(super) sequence: Option<Axis>,
    /// How many separate inputs of the model were taken for batches, by their shape alone.
    pub(super) batch_inputs: usize,
    /// The same for the sequence.
    pub(super) sequence_inputs: usize,
    pub(super) choices: Vec<Choice>,
    /// A model that ran has an optimizer that made no update, so other steps do more than this one.
    pub(super) has_idle_optimizer: bool,
    pub(super) operator_names: Vec<String>,
    pub(super) has_too_many_operators: bool,
    /// The moments of the first products of matrices in the forward pass and after it.
    pub(super) first_products: Vec<u32>,
    /// By how much the memory of threads that were not recorded changed, if that is too much to ignore.
    pub(super) unseen_bytes: Option<u64>,
    /// In the order of their birth.
    pub(super) blocks: Vec<Block>,
    /// Those of forward passes, in the order of their start.
    pub(super) calls: Vec<Call>,
    /// Each with its first moment.
    pub(super) phases: Vec<(u32, Phase)>,
    pub(super) last_moment: u32,
    /// Where each moment starts in a picture, from 0 to 1, and last the end.
    pub(super) places: Arc<[f64]>,
    pub(super) modules: Vec<Module>,
    paths: Vec<Vec<String>>,
    is_numbered: Vec<bool>,
    /// For each module, the forms of its own parameters, and whether each is trained.
    pub(super) weights: FxHashMap<u32, Vec<(u32, bool)>>,
    pub(super) forms: Vec<Form>,
    pub(super) functions: Vec<(String, String)>,
    pub(super) optimizers: Vec<String>,
    /// It has checkpointing already.
    pub(super) recomputes: bool,
    pub(super) is_compiled: bool,
}

struct Builder<'a> {
    log: &'a Log,
    step: RecordedStep,
    /// By address.
    live: BTreeMap<u64, usize>,
    /// By address, where each operand's storage ends.
    storage_ends: BTreeMap<u64, u64>,
    /// Each with its place in `calls`, unless it is in a backward pass.
    open: Vec<(u32, Option<usize>)>,
    backward_depth: u32,
    /// The next allocation begins a forward pass. Until then, gradients are being freed.
    has_updated: bool,
    /// The allocator's highest figure, and its moment counted back from `NEVER`, so that the first is the greatest.
    highest: (u64, u32),
    /// The sum of the recorded changes, and the least and the most that the allocator had beyond that sum.
    recorded_bytes: i64,
    unrecorded: (i64, i64),
}

impl RecordedStep {
    /// `None` if nothing was allocated there.
    pub(super) fn new(log: &Log, ordinal: Option<u32>) -> Option<Self> {
        let totals = log.entries.iter().filter_map(|entry| match *entry {
            Entry::Memory { device, total, bytes: 1.., .. } if ordinal.is_none_or(|it| it as i8 == device) => {
                Some((total, device))
            }
            _ => None,
        });
        let (_, chosen) = totals.max()?;
        let Log { modules, forms, functions, optimizers, .. } = log.clone();
        let ordinal = u32::try_from(chosen).ok();
        let step = Self {
            ordinal,
            modules,
            forms,
            functions,
            optimizers,
            has_idle_optimizer: log.has_idle_optimizer,
            recomputes: log.has_checkpoints,
            has_too_many_operators: log.operators.is_cut_short,
            phases: vec![(0, Phase::Forward)],
            ..Self::default()
        };
        let mut builder = Builder {
            log,
            step,
            live: BTreeMap::new(),
            storage_ends: BTreeMap::new(),
            open: Vec::new(),
            backward_depth: 0,
            has_updated: false,
            highest: (0, 0),
            recorded_bytes: 0,
            unrecorded: (i64::MAX, i64::MIN),
        };
        for entry in &log.entries {
            builder.add(*entry, chosen);
        }
        Some(builder.finish())
    }

    /// What is still alive at its end.
    pub fn lasting_bytes(&self) -> u64 {
        self.blocks.iter().filter(|block| block.died == NEVER).map(|block| block.size).sum()
    }

    /// The optimizer's state that it made, if that is enough to make later steps differ.
    pub fn new_state_bytes(&self) -> Option<u64> {
        let new = self.blocks.iter().filter(|block| block.category == Category::Optimizer && block.born > 0);
        Some(new.map(|block| block.size).sum()).filter(|bytes| *bytes > self.lasting_bytes() / 100)
    }

    pub(super) fn phase_at(&self, moment: u32) -> Phase {
        self.phases[self.phases.partition_point(|(start, _)| *start <= moment) - 1].1
    }

    pub(super) fn is_training(&self) -> bool {
        self.phases.iter().any(|(_, phase)| *phase == Phase::Backward)
    }

    /// Whether the program also has steps that train more than this one does.
    pub(super) fn has_other_steps(&self) -> bool {
        self.has_idle_optimizer && self.is_training()
    }

    /// The start and the end of the backward pass that follows `moment`, if one does.
    pub(super) fn backward_after(&self, moment: u32) -> Option<(u32, u32)> {
        let at = self.phases.iter().position(|(start, phase)| *phase == Phase::Backward && *start > moment)?;
        Some((self.phases[at].0, self.phases.get(at + 1).map_or(self.last_moment + 1, |next| next.0)))
    }

    pub(super) fn form(&self, block: &Block) -> Option<&Form> {
        self.forms.get(block.form? as usize)
    }

    /// Its size without the allocator's rounding, where a tensor shows that.
    pub(super) fn asked_bytes(&self, block: &Block) -> u64 {
        self.form(block).map(Form::bytes).filter(|bytes| block.holds(*bytes)).unwrap_or(block.size)
    }

    pub(super) fn batch_size(&self) -> Option<u64> {
        self.batch.as_ref().map(|axis| axis.size)
    }

    pub(super) fn module(&self, call: &Call) -> &Module {
        &self.modules[call.module as usize]
    }

    pub(super) fn path(&self, module: u32) -> &[String] {
        &self.paths[module as usize]
    }

    /// Whether it is one of a model's numbered layers.
    pub(super) fn is_layer(&self, call: &Call) -> bool {
        self.is_numbered[call.module as usize]
    }

    pub(super) fn weights_of(&self, module: u32) -> impl Iterator<Item = (&Form, bool)> {
        self.weights
            .get(&module)
            .into_iter()
            .flatten()
            .map(|(form, is_trained)| (&self.forms[*form as usize], *is_trained))
    }

    /// The places of the blocks that were born in a call, or in the calls inside it.
    pub(super) fn born_in(&self, call: &Call) -> std::ops::Range<usize> {
        let after = |moment| self.blocks.partition_point(|block| block.born <= moment);
        after(call.start)..after(call.end)
    }
}

impl Builder<'_> {
    fn add(&mut self, entry: Entry, chosen: i8) {
        match entry {
            Entry::Memory { device, .. } | Entry::Tensor { device, .. } if device != chosen => {}
            Entry::Memory { address, bytes, total, line, is_distributed, .. } => {
                if self.has_updated && bytes > 0 {
                    self.begin(Phase::Forward);
                }
                self.step.last_moment += 1;
                self.highest = self.highest.max((total, NEVER - self.step.last_moment));
                self.recorded_bytes += bytes;
                let rest = total as i64 - self.recorded_bytes;
                self.unrecorded = (self.unrecorded.0.min(rest), self.unrecorded.1.max(rest));
                match u64::try_from(bytes) {
                    Ok(size) => self.allocate(address, Block { size, line, is_distributed, ..Block::default() }),
                    Err(_) => self.free(address, bytes.unsigned_abs()),
                }
            }
            Entry::Tensor { address, form, role, needs_gradient, .. } => self.note(address, form, role, needs_gradient),
            Entry::Gone(address) => {
                if let Some(at) = self.live.get(&address).copied().filter(|at| self.step.blocks[*at].born == 0) {
                    self.step.last_moment += 1;
                    self.free(address, self.step.blocks[at].size);
                }
            }
            Entry::Enter(module) => self.enter(module),
            Entry::Leave => {
                if let Some((_, Some(call))) = self.open.pop() {
                    self.step.calls[call].end = self.step.last_moment;
                }
            }
            Entry::Backward(true) => {
                self.backward_depth += 1;
                self.begin(Phase::Backward);
            }
            Entry::Backward(false) => {
                self.backward_depth = self.backward_depth.saturating_sub(1);
                // What lies between the two, such as clipping, counts as the optimizer's.
                if self.backward_depth == 0 {
                    self.begin(if self.log.optimizers.is_empty() { Phase::Forward } else { Phase::Optimizer });
                }
            }
            Entry::Optimizer(true) => self.begin(Phase::Optimizer),
            Entry::Optimizer(false) => self.has_updated = true,
            Entry::Operand { storage, storage_bytes, .. } => {
                _ = self.storage_ends.insert(storage, storage + storage_bytes)
            }
            Entry::Loaded(_) | Entry::Operator { .. } | Entry::Return { .. } | Entry::Number { .. } => {}
        }
    }

    fn begin(&mut self, phase: Phase) {
        self.has_updated = false;
        let (phases, next) = (&mut self.step.phases, self.step.last_moment + 1);
        phases.pop_if(|(start, _)| *start == next);
        if phases.last().is_none_or(|(_, last)| *last != phase) {
            phases.push((next, phase));
        }
    }

    fn enter(&mut self, module: u32) {
        self.step.is_compiled |= self.log.modules[module as usize].class == "OptimizedModule";
        if self.backward_depth > 0 {
            return self.open.push((module, None));
        }
        self.begin(Phase::Forward);
        let (parent, start) = (self.open.last().and_then(|(_, call)| *call), self.step.last_moment);
        if let Some(parent) = parent {
            self.step.calls[parent].is_leaf = false;
        }
        self.open.push((module, Some(self.step.calls.len())));
        self.step.calls.push(Call { module, parent, start, end: start, is_leaf: true, ..Call::default() });
    }

    fn take_range(&mut self, address: u64, size: u64) -> Vec<usize> {
        let starts: Vec<u64> = self.live.range(address..address + size).map(|(start, _)| *start).collect();
        starts.iter().filter_map(|start| self.live.remove(start)).collect()
    }

    fn allocate(&mut self, address: u64, block: Block) {
        let born = self.step.last_moment;
        // Whatever was there has gone, on a thread that is not recorded.
        for old in self.take_range(address, block.size) {
            self.step.blocks[old].died = born;
        }
        let category = match self.step.phase_at(born) {
            // Sharded weights are gathered for each layer.
            Phase::Forward if block.is_distributed && !self.open.is_empty() => Category::Parameters,
            Phase::Forward => Category::Activations,
            _ => Category::Temporary,
        };
        let (module, call) = self.open.last().map_or((None, None), |(module, call)| (Some(*module), *call));
        self.live.insert(address, self.step.blocks.len());
        self.step.blocks.push(Block { address, born, died: NEVER, category, module, call, ..block });
    }

    fn free(&mut self, address: u64, size: u64) {
        let died = self.step.last_moment;
        match self.live.remove(&address) {
            Some(at) => (self.step.blocks[at].died, self.step.blocks[at].size) = (died, size),
            None if self.log.is_on_cpu => {}
            None => self.step.blocks.push(Block { address, size, died, ..Block::default() }),
        }
        // The other views of a block from before the step are counted in it now.
        for view in self.take_range(address, size) {
            self.step.blocks[view].size = 0;
        }
    }

    fn note(&mut self, address: u64, form: u32, role: Role, needs_gradient: bool) {
        let (step, bytes) = (&mut self.step, self.log.forms[form as usize].bytes());
        let around =
            self.live.range(..=address).next_back().filter(|(start, at)| address < *start + step.blocks[**at].size);
        let at = around.map(|(_, at)| *at).unwrap_or_else(|| {
            // An expanded tensor has more elements than its storage.
            let end = self.storage_ends.range(..=address).next_back().map(|(_, end)| *end).filter(|end| *end > address);
            step.blocks.push(Block {
                address,
                size: end.map_or(bytes, |end| bytes.min(end - address)),
                died: NEVER,
                ..Block::default()
            });
            self.live.insert(address, step.blocks.len() - 1);
            step.blocks.len() - 1
        });
        let (block, call) = (&mut step.blocks[at], self.open.last().and_then(|(_, call)| *call));
        if bytes <= block.size && block.form.is_none_or(|known| self.log.forms[known as usize].bytes() < bytes) {
            block.form = Some(form);
        }
        block.needs_gradient |= needs_gradient;
        match (role, call) {
            (Role::Input, Some(call)) => step.calls[call].inputs.push(at),
            (Role::Output, Some(call)) => step.calls[call].outputs.push(at),
            (Role::Input | Role::Output, None) | (Role::ListItem, _) => {}
            (Role::Saved, _) => block.is_saved = true,
            (Role::Parameter(module), _) => {
                // A tied weight belongs to the first module that has it.
                let first = block.module.filter(|_| block.category == Category::Parameters);
                (block.category, block.module) = (Category::Parameters, first.or(module).or(block.module));
                module
                    .into_iter()
                    .for_each(|module| step.weights.entry(module).or_default().push((form, needs_gradient)));
            }
            (Role::Gradient(module), _) => {
                (block.category, block.module) = (Category::Gradients, module.or(block.module))
            }
            (Role::State(module), _) => (block.category, block.module) = (Category::Optimizer, module.or(block.module)),
            (Role::Buffer(module), _) => block.module = Some(module),
        }
    }

    fn finish(self) -> RecordedStep {
        let Self { mut step, highest: (total, reversed), open, log, unrecorded: (least, most), .. } = self;
        for call in open.into_iter().filter_map(|(_, call)| call) {
            step.calls[call].end = step.last_moment;
        }
        if !log.is_on_cpu {
            step.unseen_bytes = Some(most.abs_diff(least)).filter(|bytes| *bytes > total / MAX_UNSEEN_SHARE);
            let known: u64 =
                step.blocks.iter().filter(|block| block.is_alive(NEVER - reversed)).map(|block| block.size).sum();
            step.blocks.push(Block { size: total.saturating_sub(known), died: NEVER, ..Block::default() });
        }
        let roots: rustc_hash::FxHashSet<_> =
            step.weights.keys().map(|module| step.modules[*module as usize].root).collect();
        step.is_numbered = super::paths::numbered(&step.modules);
        step.paths = super::paths::fold(&step.modules, &step.is_numbered, roots.len() > 1);
        sort_by_birth(&mut step);
        find_successors(&mut step);
        step.places = places(&step);
        step
    }
}

/// A moment is as wide as the root of the bytes that move in it, or an optimizer's many scalars would fill the picture.
fn places(step: &RecordedStep) -> Arc<[f64]> {
    let mut widths = vec![1.0; step.last_moment as usize + 1];
    for (moment, size) in step.blocks.iter().flat_map(|block| [(block.born, block.size), (block.died, block.size)]) {
        widths
            .get_mut(moment as usize)
            .filter(|_| moment > 0)
            .into_iter()
            .for_each(|width| *width += (size as f64).sqrt());
    }
    let whole: f64 = widths.iter().sum();
    let ends = widths.iter().scan(0.0, |sum, width| {
        *sum += width;
        Some(*sum / whole)
    });
    [0.0].into_iter().chain(ends).collect()
}

fn sort_by_birth(step: &mut RecordedStep) {
    let mut order: Vec<usize> = (0..step.blocks.len()).collect();
    order.sort_by_key(|at| step.blocks[*at].born);
    let mut places = vec![0; order.len()];
    order.iter().enumerate().for_each(|(new, old)| places[*old] = new);
    step.blocks = order.iter().map(|at| step.blocks[*at].clone()).collect();
    for at in step.calls.iter_mut().flat_map(|call| call.inputs.iter_mut().chain(&mut call.outputs)) {
        *at = places[*at];
    }
}

/// A block may be this much larger than what was asked for, as the allocator leaves small remainders with it.
pub fn slack(size: u64) -> u64 {
    if size > MAX_SMALL_REQUEST { MAX_SMALL_REQUEST } else { BLOCK_ROUNDING }
}

/// Steps repeat. So what this one frees of the past is the like of something that it leaves, and changes with that.
fn find_successors(step: &mut RecordedStep) {
    let left = step.blocks.iter().enumerate().filter(|(_, block)| block.born > 0 && block.died == NEVER);
    let mut left: BTreeMap<_, _> = left.map(|(at, block)| ((block.size, at), block.category)).collect();
    for tolerance in [|_| 0, slack] {
        for old in
            step.blocks.iter_mut().filter(|block| block.born == 0 && block.died != NEVER && block.successor.is_none())
        {
            let near = (old.size.saturating_sub(tolerance(old.size)), 0)..=(old.size + tolerance(old.size), usize::MAX);
            let fits = |category: &Category| old.category == Category::Other || old.category == *category;
            if let Some((key, category)) = left.range(near).find(|(_, it)| fits(it)).map(|(key, it)| (*key, *it)) {
                left.remove(&key);
                old.successor = Some(key.1);
                old.category = if category == Category::Gradients { category } else { old.category };
            }
        }
    }
}
