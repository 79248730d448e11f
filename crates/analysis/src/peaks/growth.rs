//! How sizes depend on an axis of the model's input: the batch, or the sequence.

use std::ops::Mul;

/// The multiples of an axis that are predicted.
pub const FACTORS: [f64; 4] = [0.25, 0.5, 2.0, 4.0];

#[derive(Clone, Debug)]
pub struct Axis {
    /// The batch size, or the length.
    pub size: u64,
    /// Each has a growth for every block.
    pub readings: Vec<Vec<Growth>>,
    /// Several axes of the input could be this one.
    pub is_ambiguous: bool,
    /// Another input has the batch's size, and nothing shows that it is of the batch.
    pub has_unrelated_inputs: bool,
    /// See `axes::limits`.
    pub is_padded: bool,
    pub max_factor: Option<f64>,
    /// The readings agree at every size that is offered. If they do not, they may all be wrong.
    pub is_settled: bool,
}

impl Axis {
    pub fn is_beyond_limit(&self, factor: f64) -> bool {
        self.max_factor.is_some_and(|most| factor > most)
    }
}

/// A polynomial in the factor by which that axis is multiplied, with the constant first. It is 1 at a factor of 1.
#[derive(Clone, Copy, Debug)]
pub struct Growth {
    terms: [f32; TERMS],
    /// A loop makes more blocks of this size, and not larger ones.
    pub is_of_count: bool,
}

/// Up to the cube. Higher powers are counted as the cube.
const TERMS: usize = 4;
const ROUNDING: f32 = 1e-4;

impl Growth {
    pub const FIXED: Self = Self::of([1.0, 0.0, 0.0, 0.0]);
    pub const LINEAR: Self = Self::of([0.0, 1.0, 0.0, 0.0]);

    const fn of(terms: [f32; TERMS]) -> Self {
        Self { terms, is_of_count: false }
    }

    pub fn as_count(self) -> Self {
        Self { is_of_count: true, ..self }
    }

    pub fn at(self, factor: f64) -> f64 {
        self.terms.iter().rev().fold(0.0, |sum, term| sum * factor + f64::from(*term)).max(0.0)
    }

    pub fn grows(self) -> bool {
        self != Self::FIXED
    }

    pub fn is_superlinear(self) -> bool {
        self.terms[2..].iter().any(|term| term.abs() >= ROUNDING)
    }

    /// The linear growth of which this is the square.
    pub fn root(self) -> Option<Self> {
        let root = Self::of([self.terms[0].abs().sqrt().copysign(self.terms[1]), self.terms[2].abs().sqrt(), 0.0, 0.0]);
        Some(root).filter(|root| root.grows() && *root * *root == self)
    }

    /// The growth of a sum, from its parts' sizes and growths. A size may be negative.
    pub fn of_sum(parts: impl IntoIterator<Item = (f64, Self)>) -> Self {
        let mut terms = [0.0; TERMS];
        for (size, growth) in parts {
            terms = std::array::from_fn(|at| terms[at] + size * f64::from(growth.terms[at]));
        }
        let whole: f64 = terms.iter().sum();
        if whole > 0.0 { Self::of(terms.map(|term| (term / whole) as f32)) } else { Self::FIXED }
    }
}

impl PartialEq for Growth {
    fn eq(&self, other: &Self) -> bool {
        self.terms.iter().zip(other.terms).all(|(one, other)| (one - other).abs() < ROUNDING)
    }
}

impl Mul for Growth {
    type Output = Self;

    fn mul(self, other: Self) -> Self {
        let mut terms = [0.0; TERMS];
        for (power, one) in self.terms.into_iter().enumerate() {
            (power..).zip(other.terms).for_each(|(sum, other)| terms[sum.min(TERMS - 1)] += one * other);
        }
        Self::of(terms)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn attention_over_a_prompt_and_a_fixed_prefix_grows_with_their_sum_squared() {
        let length = Growth::of_sum([(30.0, Growth::LINEAR), (10.0, Growth::FIXED)]);
        assert_eq!((40.0 * 40.0 * (length * length).at(4.0)).round(), 130.0 * 130.0);
    }
}
