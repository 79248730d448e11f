//! Finds where a step of a program that says nothing about its steps begins and ends.
//!
//! A training step goes from the end of one update by an optimizer to the end of its next. Any other goes from one call
//! of a model to the next. Which it is shows only later, so recording starts at the first sign, and starts again at a better.

/// A program that has an optimizer may call its model several times before the backward pass. It is taken to be
/// evaluating after so many calls without one: the first if none built a graph, and otherwise the second.
const CALLS_WITHOUT_BACKWARD: (u32, u32) = (3, 6);

/// Objects are told apart by their addresses.
#[derive(Clone, Copy, PartialEq)]
pub enum Sign {
    /// A model that has weights is called, outside any other.
    Model(usize),
    UpdateEnded(usize),
}

#[derive(Debug, PartialEq)]
pub enum Verdict {
    GoOn,
    /// What has been recorded so far is thrown away.
    Begin,
    End,
}

#[derive(Default)]
pub struct Bounds {
    pub has_optimizer: bool,
    /// Since the last beginning.
    pub has_backward: bool,
    pub has_graph: bool,
    began_with: Option<Sign>,
    calls: u32,
}

impl Bounds {
    pub fn new(has_optimizer: bool) -> Self {
        Self { has_optimizer, ..Self::default() }
    }

    pub fn observe(&mut self, sign: Sign) -> Verdict {
        let is_repeat = self.began_with == Some(sign);
        match (sign, self.began_with) {
            (Sign::UpdateEnded(_), Some(Sign::UpdateEnded(_))) => {
                return if is_repeat { Verdict::End } else { Verdict::GoOn };
            }
            (Sign::UpdateEnded(_), _) | (_, None) => {}
            (Sign::Model(_), _) if !is_repeat || (self.has_backward && self.has_optimizer) => return Verdict::GoOn,
            (Sign::Model(_), _) => {
                self.calls += 1;
                let (without_graph, with_graph) = CALLS_WITHOUT_BACKWARD;
                if !self.has_optimizer || self.calls >= if self.has_graph { with_graph } else { without_graph } {
                    return Verdict::End;
                }
            }
        }
        (self.began_with, self.has_backward) = (Some(sign), false);
        Verdict::Begin
    }

    /// Whether the step is whole if the program now stops calling models, as a server does after a request.
    pub fn may_end_idle(&self) -> bool {
        matches!(self.began_with, Some(Sign::Model(_)))
            && !(self.has_optimizer && (self.has_graph || self.has_backward))
    }
}

#[cfg(test)]
mod tests {
    use super::{Sign::*, Verdict::*, *};

    #[test]
    fn a_teacher_accumulation_and_a_second_optimizer_are_all_inside_one_step() {
        let mut bounds = Bounds::new(true);
        let mut verdicts = Vec::new();
        for sign in [Model(1), Model(2), Model(1), Model(2), UpdateEnded(3), Model(1), UpdateEnded(4), UpdateEnded(3)] {
            verdicts.push(bounds.observe(sign));
            bounds.has_backward |= sign == Model(2);
        }
        assert_eq!(verdicts, [Begin, GoOn, GoOn, GoOn, Begin, GoOn, GoOn, End]);
    }

    #[test]
    fn with_no_optimizer_a_step_ends_where_its_first_model_is_called_again() {
        let mut bounds = Bounds::new(false);
        assert_eq!([Model(1), Model(2), Model(2), Model(1)].map(|sign| bounds.observe(sign)), [Begin, GoOn, GoOn, End]);
    }
}
