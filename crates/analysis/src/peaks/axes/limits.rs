//! Signs that the program's own code would do something else at another size.

use super::{dims::Dim, guesses::MAX_SHIFT, kinds::Kind, trace::Operator};

/// Padding to a multiple of this, or of a larger power of two, is taken for padding to whole blocks.
const LEAST_BLOCK: u64 = 8;
/// A slice with a larger end has none.
const MAX_END: u64 = 1 << 40;

#[derive(Clone, Copy, Debug, Default)]
pub struct Limits {
    /// The program pads the axis to whole blocks, whose size it does not show.
    pub is_padded: bool,
    /// Beyond this factor, the program would cut the axis short, or into chunks.
    pub max_factor: Option<f64>,
}

impl Limits {
    /// `input` is the first argument of an operator that the program itself called.
    pub fn observe(&mut self, kind: Kind, operator: &Operator, input: &[Dim]) {
        let along = |argument| operator.axis(argument, input.len()).map(|at| &input[at]);
        let (dim, bound) = match kind {
            Kind::Pad => {
                let amounts: Vec<_> = operator.numbers(1).collect();
                let is_blocks = |(dim, ends): (&Dim, &[i64])| {
                    let added = ends.iter().sum::<i64>().unsigned_abs();
                    // A call that adds nothing is there for other sizes.
                    let is_meant = added > MAX_SHIFT || amounts.iter().all(|it| *it == 0);
                    dim.grows() && is_meant && ends.contains(&0) && (dim.size + added).is_multiple_of(LEAST_BLOCK)
                };
                self.is_padded |= input.iter().rev().zip(amounts.chunks(2)).any(is_blocks);
                return;
            }
            // A loop over chunks has made one turn. Nothing shows how much more that chunk could take.
            Kind::Cat if operator.inputs.len() == 1 && !operator.is_in_module => {
                if along(1).is_some_and(Dim::grows) {
                    self.max_factor.get_or_insert(1.0);
                }
                return;
            }
            Kind::Split if operator.numbers(1).count() == 1 => {
                (along(2), operator.numbers(1).next().map(i64::unsigned_abs))
            }
            Kind::Slice => {
                let from_end = operator.numbers(2).next().filter(|start| *start < 0);
                (along(1), from_end.or(operator.numbers(3).next().filter(|end| *end > 0)).map(i64::unsigned_abs))
            }
            _ => return,
        };
        // A slice often ends at the size of its axis, whatever that size is.
        let least = |dim: &Dim| dim.size + u64::from(kind == Kind::Slice);
        if let Some((dim, bound)) =
            dim.zip(bound).filter(|(dim, bound)| dim.grows() && (least(dim)..MAX_END).contains(bound))
        {
            let factor = bound as f64 / dim.size as f64;
            self.max_factor = Some(self.max_factor.map_or(factor, |known| known.min(factor)));
        }
    }
}
