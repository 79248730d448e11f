//! When an action runs, and the steps that are not safe then.

use vramscope_protocol::action::StepKind;

use super::Conditions;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Moment {
    /// The main thread chose it: between cells, in `safe_point()`, or by calling the action.
    #[default]
    Chosen,
    /// The main thread has just ended an optimizer's step.
    StepEnd,
    /// The main thread is between two instructions, where it could have run a signal handler.
    Interrupted,
    /// The main thread sleeps or is in native code, so the worker acts.
    Blocked,
    /// Another thread acts beside a main thread that did not expect it.
    Aside,
    /// The probe holds every thread still, and the GPU has finished its work.
    Standstill,
}

const NEEDS_MAIN_THREAD: &str = "This step must run on the main thread of a Python program.";
const MAY_BE_IN_USE: &str =
    "The program may be using this memory. It can be freed if the program's loop calls vramscope.safe_point().";
const NO_STEP_END: &str = "Tensors can move only between two steps, and no optimizer step has ended. Call \
                           vramscope.safe_point() in the program's loop.";

impl Moment {
    /// Why a step of this kind is skipped.
    pub fn forbids(self, step: StepKind, conditions: &Conditions) -> Option<String> {
        use StepKind::*;
        match (self, step) {
            (Self::Chosen | Self::Standstill, _) | (_, EmptyCache | TrimGraphs) => None,
            (Self::Aside, _) => Some(NEEDS_MAIN_THREAD.into()),
            (Self::StepEnd, ClearWorkspaces) => None,
            (_, ClearWorkspaces | ClearCaches | Release | ReleasePools | ShrinkStacks) => Some(MAY_BE_IN_USE.into()),
            (Self::Interrupted | Self::Blocked, Compact) => Some(NO_STEP_END.into()),
            (Self::Blocked, Collect | FreeOrphans) => conditions.thread_bound.as_ref().map(|name| {
                format!(
                    "{name} frees its objects only on the main thread, which is blocked. Try again when that \
                         thread is running."
                )
            }),
            _ => None,
        }
    }
}
