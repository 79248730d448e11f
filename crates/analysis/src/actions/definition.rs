//! What an action has to say about itself. No field has a default, so the compiler names any that is left out.

use vramscope_protocol::{
    action::{Action, Step},
    problem::Result,
};

use crate::{
    heap::{Roots, SearchResult},
    plans::planner::Planner,
};

pub struct Definition {
    /// The subcommand.
    pub command: &'static str,
    /// The button's text.
    pub label: &'static str,
    /// One line for `--help` and the button's tooltip, with no full stop.
    pub summary: &'static str,
    /// The arguments of the example under `--help`.
    pub example: &'static str,
    /// Whether it lists what will be lost, and waits for a yes.
    pub asks: bool,
    pub takes_holders: bool,
    /// Whether it is refused on the `cpu` device.
    pub needs_gpu: bool,
    /// Whether it takes or changes what the program could read. It is then labelled so, and never recommended.
    pub is_deleting: bool,
    /// Whether the things that its question lists are destroyed. Otherwise they only move.
    pub destroys: bool,
    /// What the owner is told when someone else has done it. `None` if nothing is lost by it.
    pub loss_notice: Option<&'static str>,
    pub runs: Runs,
}

pub enum Runs {
    InProbe(ProbeAction),
    OnHost(HostAction),
}

/// The actions that need no probe. The host crate's `ActionRunner` has an arm for each.
#[derive(Clone, Copy)]
pub enum HostAction {
    Park,
    Wake,
    Kill,
}

pub struct ProbeAction {
    pub timing: Timing,
    /// Whether it collects garbage even where the search saw none that refers to an array.
    pub always_collects: bool,
    pub offered: Offered,
    /// Given the holders that the request names, all of which it may take something.
    pub concerned: fn(Roots, &SearchResult) -> Roots,
    /// Adds its steps, given the holders that the request names.
    pub plan: fn(&mut Planner, &Roots) -> Result<()>,
    /// Whether nothing that was asked for was done, if this step of the report was skipped.
    pub is_essential: fn(&Step, &Action) -> bool,
}

/// When an action runs.
#[derive(Clone, Copy, PartialEq)]
pub enum Timing {
    /// Beside the program, with no search.
    AtOnce,
    /// At a safe point of the main thread. It collects garbage first.
    SafePoint,
    /// The same, but in a program that names no safe point, at the end of an optimizer's step.
    StepEnd,
    /// While the probe holds all of the program's threads still.
    Standstill,
}

/// Where a search predicts what the action would free, and the page has a button for it.
#[derive(Clone, Copy, PartialEq)]
pub enum Offered {
    OnGpus,
    OnEveryDevice,
    /// Its button is on each holder's row instead.
    ForEachHolder,
}
