//! The dimensions of an operator's result, from those of its arguments.

use super::{
    dims::{Certainty, Dim, agreed, elements, growth_of, has_shape, least_certainty, reshape},
    guesses::{Guesses, MAX_SHIFT},
    kinds::Kind,
    trace::{Operand, Operator, Trace},
};
use crate::peaks::growth::Growth;

/// `None` is a dimension that the arguments do not determine.
pub type Partial = Vec<Option<Dim>>;

/// One result of one operator.
pub struct Rules<'a> {
    pub trace: &'a Trace<'a>,
    pub operator: &'a Operator,
    pub inputs: &'a [&'a [Dim]],
    pub output: &'a Operand,
    pub guesses: &'a mut Guesses,
}

fn whole(dims: impl IntoIterator<Item = Dim>) -> Option<Partial> {
    Some(dims.into_iter().map(Some).collect())
}

impl<'a> Rules<'a> {
    fn shape(&self) -> &'a [u64] {
        &self.trace.form(self.output).shape
    }

    /// For an operator whose kind settles the result, whatever its inner operators did.
    pub fn by_kind(&mut self) -> Option<Partial> {
        let (shape, kind) = (self.shape(), self.trace.kind(self.operator));
        let mut first = self.inputs.first()?.to_vec();
        let found = match kind {
            Kind::Reshape if elements(&first) == shape.iter().product::<u64>() => {
                whole(reshape(&first, shape, self.guesses.unit, self.operator.numbers(1).position(|size| size == -1)))
            }
            Kind::Unsqueeze => {
                first.insert(self.operator.axis(1, first.len() + 1)?, Dim::fixed(1));
                whole(first)
            }
            Kind::Transpose => {
                let (one, other) = (self.operator.axis(1, first.len())?, self.operator.axis(2, first.len())?);
                first.swap(one, other);
                whole(first)
            }
            Kind::Permute => whole(self.operator.axes(1, first.len()).map(|at| first[at])),
            Kind::Select => {
                first.remove(self.operator.axis(1, first.len())?);
                whole(first)
            }
            Kind::Chunk | Kind::Split => {
                let is_known = |dim: &Dim, size| kind == Kind::Chunk || dim.size == size || !dim.grows();
                Some(
                    first
                        .iter()
                        .zip(shape)
                        .map(|(dim, size)| is_known(dim, *size).then(|| dim.resized(*size)))
                        .collect(),
                )
            }
            Kind::IndexSelect => {
                let at = self.operator.axis(1, first.len())?;
                first[at] = *self.inputs.get(1)?.first()?;
                whole(first)
            }
            Kind::TableGradient => whole(shape.iter().map(|size| Dim::fixed(*size))),
            Kind::Index => self.index(&first),
            Kind::Gather => whole(self.inputs.get(1)?.to_vec()),
            Kind::Cat | Kind::Stack => self.join(kind),
            Kind::Reduction => self.reduce(&first),
            Kind::MatrixProduct => self.multiply(),
            Kind::Convolution => Some(first.iter().zip(shape).map(|(dim, size)| Some(dim.resized(*size))).collect()),
            Kind::Resample => {
                // A weight is often padded or stretched to a size that the input has.
                let is_fixed = !growth_of(&first).grows();
                let resampled = |(dim, size): (&Dim, &u64)| match is_fixed && *size > dim.size {
                    true => None,
                    false => Some(dim.resized(*size)),
                };
                Some(first.iter().zip(shape).map(resampled).collect())
            }
            Kind::Repeat => {
                let added = std::iter::repeat_n(None, shape.len().checked_sub(first.len())?);
                // A fixed dimension is often repeated once for each sample.
                let repeated = |(dim, size): (Option<&Dim>, &u64)| {
                    dim.filter(|dim| dim.grows() || dim.size == *size).map(|dim| dim.resized(*size))
                };
                Some(added.chain(first.iter().map(Some)).zip(shape).map(repeated).collect())
            }
            Kind::Filter => self.filter(&first),
            _ => None,
        };
        let fits = |(dim, size): (&Option<Dim>, &u64)| dim.is_none_or(|dim| dim.size == *size);
        found.filter(|found| found.len() == shape.len() && found.iter().zip(shape).all(fits))
    }

    /// Some of the elements of `source`. Their share is taken to stay the same, which is doubtful for pairs of samples.
    fn selected(&mut self, count: u64, source: &[Dim]) -> Dim {
        let (growth, certainty) = (growth_of(source), least_certainty(source).min(Certainty::Likely));
        if growth.is_superlinear() && !self.guesses.doubt().grows() {
            return Dim { certainty: Certainty::Doubtful, ..Dim::new(count, Growth::LINEAR) };
        }
        Dim { certainty, ..Dim::new(count, growth) }
    }

    fn meet_all(&mut self, dims: impl Iterator<Item = Dim>) -> Option<Dim> {
        dims.reduce(|one, other| self.guesses.meet(one, other))
    }

    fn join(&mut self, kind: Kind) -> Option<Partial> {
        let (shape, inputs) = (self.shape(), self.inputs);
        let (at, rank) = (self.operator.axis(1, shape.len())?, shape.len() - usize::from(kind == Kind::Stack));
        let parts: Vec<_> = inputs.iter().filter(|dims| dims.len() == rank).collect();
        let others = (0..rank).filter(|other| kind == Kind::Stack || *other != at);
        let mut found: Partial = others.map(|other| self.meet_all(parts.iter().map(|dims| dims[other]))).collect();
        let joined = if kind == Kind::Stack {
            Dim::fixed(shape[at])
        } else {
            let (along, first) = (|| parts.iter().map(|dims| &dims[at]), parts.first()?[at]);
            let growth = Growth::of_sum(along().map(|dim| (dim.size as f64, dim.growth)));
            let joined = Dim { certainty: least_certainty(along()), ..Dim::new(shape[at], growth) };
            let are_alike = along().all(|dim| dim.size == first.size);
            if are_alike { Dim { outer: parts.len() as u64 * first.outer, core: first.core, ..joined } } else { joined }
        };
        // With a part for each sample or token, it is the number of parts that grows.
        let has_unit_parts =
            parts.len() as u64 == self.guesses.unit && parts.iter().all(|dims| !growth_of(dims).grows());
        found.insert(at, Some(joined).filter(|it| !has_unit_parts && it.certainty != Certainty::Doubtful));
        Some(found)
    }

    /// The log does not say which axes are indexed, so they are the first with which the shapes agree.
    fn index(&mut self, source: &[Dim]) -> Option<Partial> {
        let (shape, indices) = (self.shape(), self.inputs.get(1..)?);
        let widest = indices.iter().max_by_key(|dims| (dims.len(), growth_of(dims).grows()))?;
        let is_mask = self.trace.form(&self.operator.inputs[1]).dtype == "bool";
        let used = if is_mask { widest.len() } else { indices.len() };
        let at_axis = |at: usize| {
            let selected = self.selected(*shape.get(at)?, widest);
            let middle = if is_mask { &[selected] } else { *widest };
            Some([&source[..at], middle, source.get(at + used..)?].concat()).filter(|dims| has_shape(dims, shape))
        };
        whole((0..source.len()).find_map(at_axis)?)
    }

    fn reduce(&self, input: &[Dim]) -> Option<Partial> {
        let argument = if self.trace.names[self.operator.name as usize].ends_with("norm") { 2 } else { 1 };
        let axes: Vec<_> = self.operator.axes(argument, input.len()).collect();
        let keeps = (input.len() == self.shape().len()).then(|| Dim::fixed(1));
        whole((0..input.len()).filter_map(|at| if axes.contains(&at) { keeps } else { Some(input[at]) }))
            .filter(|_| !axes.is_empty())
    }

    fn multiply(&mut self) -> Option<Partial> {
        let [.., left, right] = self.inputs else { return None };
        let ([batch @ .., rows, inner], [other_batch @ .., other_inner, columns]) = (left, right) else { return None };
        self.guesses.meet(*inner, *other_inner);
        let batch = batch.iter().zip(other_batch).map(|(one, other)| self.guesses.meet(*one, *other));
        whole(batch.chain([*rows, *columns]))
    }

    fn filter(&mut self, input: &[Dim]) -> Option<Partial> {
        let (rows, rest) = self.shape().split_first()?;
        let rows = self.selected(*rows, input);
        // Packing a sequence also returns a short list of sizes.
        whole([rows].into_iter().chain(rest.iter().map(|size| Dim::fixed(*size)))).filter(|_| self.output.argument == 0)
    }

    /// For any other operator, unless an inner operator has worked the result out.
    pub fn by_shape(&mut self) -> Partial {
        let is_view = |input: &Operand| input.storage == self.output.storage && input.layout != self.output.layout;
        match self.operator.inputs.first() {
            Some(source) if is_view(source) => self.view(source),
            _ => self.broadcast().unwrap_or_else(|| self.match_sizes()),
        }
    }

    /// A view's dimensions are told by their strides.
    fn view(&self, source: &Operand) -> Partial {
        let axes = |operand: &Operand| &self.trace.layouts[operand.layout as usize].axes;
        let mut unused: Vec<_> =
            axes(source).iter().zip(self.inputs[0]).map(|((_, stride), dim)| (*stride, *dim)).collect();
        let mut take = |is_wanted: &dyn Fn(u64, &Dim) -> bool| {
            unused.iter().position(|(stride, dim)| is_wanted(*stride, dim)).map(|at| unused.remove(at).1)
        };
        let same =
            |(size, stride): &(u64, u64)| take(&|other, dim| dim.size == *size && (other == *stride || *size == 1));
        let same: Partial = axes(self.output).iter().map(same).collect();
        // A table, such as that of positions, is cut to the size that is needed. An activation is cut into fixed parts.
        let is_table = !growth_of(self.inputs[0]).grows() || source.block.is_none();
        let rest = |(found, &(size, stride)): (Option<Dim>, &(u64, u64))| {
            if found.is_some() || size == 1 {
                return found.or(Some(Dim::fixed(1)));
            }
            let dim = take(&|other, dim| stride > 0 && dim.size > size && [other, 2 * other].contains(&stride))?;
            if !dim.grows() {
                return (!is_table).then(|| dim.resized(size));
            }
            let growth =
                Growth::of_sum([(dim.size as f64, dim.growth), (size as f64 - dim.size as f64, Growth::FIXED)]);
            (dim.size - size <= MAX_SHIFT && 2 * size > dim.size).then(|| Dim { growth, ..dim.resized(size) })
        };
        same.into_iter().zip(axes(self.output)).map(rest).collect()
    }

    fn broadcast(&mut self) -> Option<Partial> {
        let (shape, inputs) = (self.shape(), self.inputs);
        let aligned =
            |at: usize| inputs.iter().filter_map(move |dims| dims.get((dims.len() + at).checked_sub(shape.len())?));
        let broadcasts = |(at, size): (usize, &u64)| aligned(at).all(|dim| [1, *size].contains(&dim.size));
        if inputs.iter().any(|dims| dims.len() > shape.len()) || !shape.iter().enumerate().all(broadcasts) {
            return None;
        }
        let one = |(at, size): (usize, &u64)| self.meet_all(aligned(at).filter(|dim| dim.size == *size).copied());
        Some(shape.iter().enumerate().map(one).collect())
    }

    /// Takes each dimension from an argument of the same shape, from the same axis of one of the same rank, or from
    /// wherever a size is that the result has only once.
    fn match_sizes(&self) -> Partial {
        let (shape, inputs) = (self.shape(), || self.inputs.iter());
        let one = |(at, size): (usize, &u64)| {
            let same_rank = || inputs().filter(|dims| dims.len() == shape.len() && dims[at].size == *size);
            let is_unique = shape.iter().filter(|other| *other == size).count() == 1;
            agreed(same_rank().filter(|dims| has_shape(dims, shape)).map(|dims| &dims[at]))
                .or_else(|| agreed(same_rank().map(|dims| &dims[at])))
                .or_else(|| agreed(inputs().flat_map(|dims| *dims).filter(|dim| is_unique && dim.size == *size)))
        };
        shape.iter().enumerate().map(one).collect()
    }
}
