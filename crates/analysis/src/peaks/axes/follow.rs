//! Follows one axis of the model's input through the step's operators, to the growth of each block.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::{
    blocks::Findings,
    dims::{Certainty, Dim, elements, growth_of, has_shape, keep_one_growth, least_certainty},
    guesses::{Guesses, MAX_SHIFT},
    kinds::Kind,
    limits::Limits,
    roles::Roles,
    rules::{Partial, Rules},
    seed::Seed,
    single,
    trace::{Event, Identity, Operand, Operator, Trace},
    workspace,
};
use crate::peaks::growth::Growth;
use crate::peaks::step::{NEVER, RecordedStep};

/// Each pass starts with what the last one learned about its guesses.
const MAX_PASSES: usize = 4;
/// A result is large if it has one part in so many of its input's bytes.
const LOST_GROWTH_SHARE: u64 = 4;

/// One turn of a Python loop over the axis, such as a detector's over its images. There would be more turns, not larger ones.
#[derive(Clone, Copy)]
struct Turn {
    id: u64,
    axis: Dim,
}

#[derive(Clone)]
struct Known {
    dims: Rc<[Dim]>,
    turn: Option<Turn>,
    /// No tensor's dimensions went into it.
    is_made_up: bool,
    /// The event that set it.
    since: usize,
}

pub struct Followed {
    pub roles: Roles,
    pub limits: Limits,
    /// Each block's growth, with the doubtful dimensions fixed and, if there are any, with those growing.
    pub readings: Vec<Vec<Growth>>,
}

struct Pass<'a> {
    step: &'a RecordedStep,
    trace: &'a Trace<'a>,
    seed: Seed,
    guesses: &'a mut Guesses,
    now: usize,
    tensors: FxHashMap<Identity, Known>,
    /// The modules' inputs, by address alone, as their strides are not recorded.
    seeded: FxHashMap<u64, Known>,
    /// The running operators, each with the event that started it and its arguments.
    running: FxHashMap<usize, (usize, Vec<Known>)>,
    findings: Findings,
    roles: Roles,
}

pub fn follow(step: &RecordedStep, trace: &Trace, seed: Seed) -> Followed {
    let readings = |low: &Findings, high: &Findings| {
        let mut both = vec![low.reading(step, Growth::FIXED), high.reading(step, Growth::LINEAR)];
        both.dedup();
        both
    };
    if seed.size == 1 {
        let findings = single::follow(step, trace, seed);
        return Followed {
            roles: single::roles(trace),
            limits: Limits::default(),
            readings: readings(&findings, &findings),
        };
    }
    let mut guesses = Guesses::new(seed);
    for form in step.weights.values().flatten().map(|(form, _)| &step.forms[*form as usize]) {
        guesses.remember(&form.shape, &form.shape.iter().map(|size| Dim::fixed(*size)).collect::<Vec<_>>());
    }
    let (mut roles, mut low) = Pass::run(step, trace, seed, &mut guesses);
    for _ in 1..MAX_PASSES {
        if roles.has_conflict {
            return Followed { roles, limits: low.limits, readings: Vec::new() };
        }
        (guesses.has_doubted, guesses.has_learned) = (false, false);
        (roles, low) = Pass::run(step, trace, seed, &mut guesses);
        if !guesses.has_learned {
            break;
        }
    }
    guesses.doubts_grow = true;
    let high = guesses.has_doubted.then(|| Pass::run(step, trace, seed, &mut guesses).1);
    Followed { roles, limits: low.limits, readings: readings(&low, high.as_ref().unwrap_or(&low)) }
}

impl<'a> Pass<'a> {
    fn run(step: &'a RecordedStep, trace: &'a Trace, seed: Seed, guesses: &'a mut Guesses) -> (Roles, Findings) {
        let mut pass = Self {
            step,
            trace,
            seed,
            guesses,
            now: 0,
            tensors: FxHashMap::default(),
            seeded: FxHashMap::default(),
            running: FxHashMap::default(),
            findings: Findings::new(step),
            roles: Roles::default(),
        };
        for (now, event) in trace.events.iter().enumerate() {
            pass.now = now;
            match *event {
                Event::Input(at) => pass.seed_input(at),
                Event::Start(at) => pass.start(at),
                Event::End(at) => pass.end(at),
            }
        }
        (pass.roles, pass.findings)
    }

    fn seed_input(&mut self, at: usize) {
        let input = &self.trace.inputs[at];
        let Some(mut dims) = self.seed.dims(self.trace, input) else { return };
        dims.iter_mut().filter(|dim| !dim.is_certain()).for_each(|dim| dim.growth = self.guesses.doubt());
        if input.block.is_some_and(|at| self.step.blocks[at].is_weight()) {
            return;
        }
        let axis = Dim::new(self.seed.unit, Growth::LINEAR);
        let turn = self.seed.axis.is_none().then_some(Turn { id: input.address, axis });
        if let Some(block) =
            input.block.filter(|at| self.findings.blocks[*at].is_none_or(|(growth, _)| !growth.grows()))
        {
            self.findings.blocks[block] = Some((growth_of(&dims), turn.map(|it| it.axis.growth)));
            self.findings.collected.insert(block);
        }
        self.seeded.insert(input.address, Known { dims: dims.into(), turn, is_made_up: false, since: self.now });
    }

    /// What is known about an argument.
    fn look_up(&mut self, operator: usize, position: usize, operand: &Operand) -> Known {
        let (form, key) = (self.trace.form(operand), operand.identity());
        let block = operand.block.map(|at| &self.step.blocks[at]);
        let known = self.tensors.get(&key).cloned();
        let seed = self.seeded.get(&operand.address).filter(|seed| has_shape(&seed.dims, &form.shape)).cloned();
        let found = match (known, seed) {
            (Some(known), Some(seed)) if seed.since > known.since => {
                let is_doubtful = least_certainty(&*seed.dims) == Certainty::Doubtful;
                if known
                    .dims
                    .iter()
                    .any(|dim| dim.grows() && (dim.is_certain() || is_doubtful && dim.certainty == Certainty::Likely))
                {
                    return known;
                }
                known.dims.iter().zip(&*seed.dims).for_each(|(old, new)| _ = self.guesses.meet(*new, *old));
                seed
            }
            (Some(known), _) => return known,
            (None, Some(seed)) => seed,
            (None, None) => {
                let dim = |axis: usize| match block {
                    Some(block) if block.is_weight() => Dim::fixed(form.shape[axis]),
                    _ => {
                        let may_grow = block.is_some_and(|block| block.born > 0) || self.seed.is_of_graphs;
                        self.guesses.guess((operator as u32, position as u16, axis as u8), &form.shape, &[], may_grow)
                    }
                };
                let dims: Rc<[Dim]> = (0..form.shape.len()).map(dim).collect();
                match operand.block.filter(|_| operand.is_whole) {
                    Some(at) if self.step.blocks[at].born == 0 => {
                        _ = self.findings.blocks[at].get_or_insert((growth_of(&dims), None))
                    }
                    None if operand.is_whole => {
                        _ = self.findings.earlier.insert(operand.address, (form.bytes() as f64, growth_of(&dims)))
                    }
                    _ => {}
                }
                Known { dims, turn: None, is_made_up: false, since: 0 }
            }
        };
        self.remember(operand, found.clone());
        found
    }

    fn remember(&mut self, operand: &Operand, known: Known) {
        if known.turn.is_none() {
            self.guesses.remember(&self.trace.form(operand).shape, &known.dims);
        }
        self.tensors.insert(operand.identity(), known);
    }

    fn start(&mut self, at: usize) {
        let operator = &self.trace.operators[at];
        let inputs: Vec<_> =
            operator.inputs.iter().enumerate().map(|(position, it)| self.look_up(at, position, it)).collect();
        if operator.is_forward {
            let dims: Vec<_> = inputs.iter().map(|known| &*known.dims).collect();
            self.roles.observe(self.trace.kind(operator), operator, &dims, self.seed, self.guesses);
            if let Some(first) = dims.first().filter(|_| operator.parent.is_none()) {
                self.findings.limits.observe(self.trace.kind(operator), operator, first);
            }
        }
        self.running.insert(at, (self.now, inputs));
    }

    /// The innermost running operator that works on tensors, with its arguments.
    fn worker(&self, at: usize) -> Option<(&'a Operator, &[Known])> {
        let operators = &self.trace.operators;
        self.trace.callers(at).filter_map(|at| Some((&operators[at], &*self.running.get(&at)?.1))).find(
            |(operator, inputs)| self.trace.kind(operator) != Kind::Factory && inputs.iter().any(|it| !it.is_made_up),
        )
    }

    fn end(&mut self, at: usize) {
        let operator = &self.trace.operators[at];
        for (position, output) in operator.outputs.iter().enumerate() {
            let mut known = self.result(at, position, output);
            self.check_for_lost_growth(at, output, &mut known);
            // A DataLoader's worker sends a bare storage, which `set_` then gives its shape.
            let is_bare =
                |block: usize| self.trace.kind(operator) == Kind::Factory && self.findings.blocks[block].is_none();
            if let Some(block) =
                output.block.filter(|at| output.is_whole && (operator.has_allocated(output) || is_bare(*at)))
            {
                self.findings.blocks[block] = Some((growth_of(&known.dims), known.turn.map(|it| it.axis.growth)));
            }
            self.remember(output, known);
        }
        for block in operator.own_blocks.iter().copied() {
            if self.findings.blocks[block].is_none() {
                let is_lasting = self.step.blocks[block].died == NEVER;
                let growth = if is_lasting { Growth::FIXED } else { self.workspace(at, self.step.blocks[block].size) };
                self.findings.set(block, growth);
            }
        }
        self.running.remove(&at);
    }

    /// An operator with no rule is not trusted to make a large, fixed result from an input that grows.
    fn check_for_lost_growth(&mut self, at: usize, output: &Operand, result: &mut Known) {
        let (trace, operator) = (self.trace, &self.trace.operators[at]);
        let is_new = operator.has_allocated(output);
        let has_rule = !matches!(trace.kind(operator), Kind::Other | Kind::Foreign);
        let is_from_inner_operator = result.since < self.now;
        if !operator.is_forward || !is_new || has_rule || is_from_inner_operator || growth_of(&result.dims).grows() {
            return;
        }
        let inputs = operator.inputs.iter().zip(self.running.get(&at).into_iter().flat_map(|(_, inputs)| inputs));
        let growing = inputs.filter(|(_, known)| known.dims.iter().any(|dim| dim.grows() && dim.is_certain()));
        let largest = growing.map(|(input, _)| trace.form(input).bytes()).max();
        if largest.is_some_and(|bytes| trace.form(output).bytes() >= bytes / LOST_GROWTH_SHARE) {
            let mut dims = result.dims.to_vec();
            if let Some(dim) = dims.first_mut() {
                *dim = Dim { certainty: Certainty::Doubtful, ..Dim::new(dim.size, self.guesses.doubt()) };
            }
            result.dims = dims.into();
        }
    }

    fn workspace(&mut self, at: usize, bytes: u64) -> Growth {
        let Some((operator, inputs)) = self.worker(at) else { return Growth::FIXED };
        let growths = inputs.iter().map(|known| growth_of(&known.dims));
        workspace::growth(self.trace, operator, growths, bytes).unwrap_or_else(|| self.guesses.doubt())
    }

    fn result(&mut self, at: usize, position: usize, output: &Operand) -> Known {
        let (trace, operator) = (self.trace, &self.trace.operators[at]);
        let (kind, form) = (trace.kind(operator), trace.form(output));
        let (started, mut inputs) = self.running.get(&at).cloned().unwrap_or_default();
        inputs.retain(|_| kind != Kind::Factory);
        let inner = self.tensors.get(&output.identity()).filter(|known| known.since > started).cloned();
        let dims: Vec<_> = inputs.iter().map(|known| &*known.dims).collect();
        let mut rules = Rules { trace, operator, inputs: &dims, output, guesses: self.guesses };
        // cuDNN takes a recurrent layer's weights as one tensor, which is made anew for each call.
        let is_weights = kind == Kind::Factory && output.block.is_some_and(|at| self.step.blocks[at].is_weight());
        let mut partial: Partial = match (rules.by_kind(), &inner) {
            _ if is_weights => form.shape.iter().map(|size| Some(Dim::fixed(*size))).collect(),
            (Some(found), _) => found,
            (None, Some(inner)) if !inner.is_made_up || inputs.is_empty() => return inner.clone(),
            (None, _) if inputs.is_empty() => vec![None; form.shape.len()],
            (None, _) => rules.by_shape(),
        };
        let turn = self.turn(operator, output, &inputs, &mut partial).filter(|_| operator.is_forward);
        let nearby: Vec<_> = self.worker(at).iter().flat_map(|(_, inputs)| *inputs).map(|it| it.dims.clone()).collect();
        let is_scratch = form.shape.len() == 1 && form.dtype.ends_with("int8") && !nearby.is_empty();
        let dim = |(axis, found): (usize, Option<Dim>)| match (found, inner.as_ref().map(|inner| inner.dims[axis])) {
            (Some(found), Some(inner)) if found.is_certain() && !inner.is_certain() => self.guesses.meet(found, inner),
            (Some(found), _) => found,
            // What a recurrent layer keeps for its backward pass has no copy of the weights.
            (None, _) if is_scratch && !inputs.is_empty() => {
                let largest = dims.iter().max_by_key(|dims| (growth_of(dims).grows(), elements(dims)));
                Dim {
                    certainty: Certainty::Likely,
                    ..Dim::new(form.shape[0], largest.map_or(Growth::FIXED, |it| growth_of(it)))
                }
            }
            (None, Some(inner)) if !matches!(kind, Kind::Split | Kind::Stack) => inner,
            (None, _) if is_scratch => {
                Dim { certainty: Certainty::Likely, ..Dim::new(form.shape[0], self.workspace(at, form.shape[0])) }
            }
            (None, _) => {
                let id = (at as u32, (operator.inputs.len() + position) as u16, axis as u8);
                let is_expanded = trace.layouts[output.layout as usize].axes[axis].1 == 0;
                let is_cut = !is_expanded
                    && operator.inputs.first().is_some_and(|input| input.storage == output.storage)
                    && dims.first().is_some_and(|dims| growth_of(dims).grows());
                let is_long = |size: &u64| size + MAX_SHIFT >= self.seed.unit;
                // A batch is in one dimension of a new tensor, but a sequence may be in two.
                let is_long =
                    is_long(&form.shape[axis]) && !(self.seed.is_batch && form.shape[..axis].iter().any(is_long));
                let is_from_fixed = !nearby.is_empty() && !nearby.iter().any(|dims| growth_of(dims).grows());
                // How many positions a program samples often depends on the length, by a formula of its own.
                let is_sampled = !self.seed.is_batch
                    && trace.callers(at).any(|at| trace.names[trace.operators[at].name as usize] == "aten::randint");
                self.guesses.guess(id, &form.shape, &nearby, is_cut || is_sampled || (is_long && !is_from_fixed))
            }
        };
        let mut dims: Vec<_> = partial.into_iter().enumerate().map(dim).collect();
        if self.seed.is_batch && inputs.is_empty() && dims.len() > 2 {
            keep_one_growth(&mut dims);
        }
        Known { dims: dims.into(), turn, is_made_up: inputs.iter().all(|input| input.is_made_up), since: self.now }
    }

    /// The turn of a loop that the result belongs to. Joining a tensor from each turn gives the axis back.
    fn turn(&mut self, operator: &Operator, output: &Operand, inputs: &[Known], dims: &mut Partial) -> Option<Turn> {
        let turns: Vec<_> = inputs.iter().filter_map(|input| input.turn).collect();
        match (self.trace.kind(operator), inputs.first(), turns.first()) {
            (Kind::Select, Some(source), _) => {
                let axis = operator.axis(1, source.dims.len()).map(|at| source.dims[at]).filter(|axis| axis.grows());
                let looped = axis.filter(|axis| self.trace.selections(&operator.inputs[0], output) >= axis.size);
                looped.map(|axis| Turn { id: output.address, axis }).or(source.turn)
            }
            (Kind::Cat | Kind::Stack, _, Some(Turn { axis, .. })) => {
                // With two turns, two parts may both be from the same turn.
                let has_each = turns.len() as u64 >= axis.size
                    && (axis.size > 2 || turns.iter().any(|turn| turn.id != turns[0].id));
                let Some(at) = operator.axis(1, dims.len()).filter(|_| has_each) else { return turns.first().copied() };
                let size = self.trace.form(output).shape[at];
                dims[at] = Some(Dim { core: axis.size, ..axis.resized(size) });
                self.findings.collected.extend(operator.inputs.iter().filter_map(|input| input.block));
                None
            }
            (.., turn) => turn.copied(),
        }
    }
}
