//! `cleanup`: the request, the report, and the choice of the least harm that meets a need.

use std::{cmp::Reverse, collections::BTreeMap};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    action::ActionKind,
    host::{DeviceRef, ProcessId},
    problem::{Problem, Result},
    text::{maybe_size, size},
};

pub const LADDER: [ActionKind; 5] =
    [ActionKind::EmptyCache, ActionKind::Reclaim, ActionKind::Park, ActionKind::Reset, ActionKind::Kill];
/// Long enough that nobody who has only gone for lunch is touched by default.
pub const DEFAULT_IDLE_SECONDS: f64 = 3600.0;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CleanupRequest {
    /// What one GPU is to have free. Without it, every allowed step that frees something is taken.
    pub need_bytes: Option<u64>,
    /// Above the first rung, only processes that have been idle for this long are touched. The default is an hour.
    pub idle_seconds: Option<f64>,
    /// The highest rung: empty_cache, reclaim, park, reset or kill.
    pub up_to: ActionKind,
    /// For how long to wait for room, if the need cannot be met at once.
    pub wait_seconds: f64,
    pub pids: Vec<u32>,
    pub users: Vec<String>,
    /// Touch only Jupyter kernels.
    pub notebooks: bool,
    /// Processes whose name, command, user or container has one of these in it are left alone. `*` is any text.
    pub exclude: Vec<String>,
    #[schema(value_type = Option<serde_json::Value>)]
    pub device: Option<DeviceRef>,
    pub dry_run: bool,
}

impl CleanupRequest {
    pub fn rungs(&self) -> Result<&'static [ActionKind]> {
        let fault = match LADDER.iter().position(|rung| *rung == self.up_to) {
            _ if self.device == Some(DeviceRef::Cpu) => "`cleanup` frees GPUs. Leave the device out, or name a GPU.",
            _ if self.wait_seconds < 0.0 || self.idle_seconds < Some(0.0) && self.idle_seconds.is_some() => {
                "A time is negative. Give 0 or more."
            }
            _ if self.wait_seconds > 0.0 && self.need_bytes.is_none() => {
                "There is nothing to wait for. Give a need too."
            }
            Some(top) => return Ok(&LADDER[..=top]),
            None => "That is no rung of the ladder. Go up to empty-cache, reclaim, park, reset or kill.",
        };
        Err(Problem::invalid(fault))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct CleanupStep {
    pub process: ProcessId,
    pub pid: u32,
    pub name: String,
    pub user: String,
    pub action: ActionKind,
    pub predicted_bytes: u64,
    pub freed_bytes: Option<u64>,
    /// Why it was not done.
    pub skipped: Option<String>,
}

/// A process that a rung leaves alone.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Spared {
    pub pid: u32,
    pub name: String,
    pub reason: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Cleanup {
    pub dry_run: bool,
    pub need_bytes: Option<u64>,
    /// Whether the need is met or, in a dry run, would be.
    pub met: bool,
    /// The GPU that has the room, or comes closest. With no need it is null, unless one was chosen.
    pub device: Option<u32>,
    pub uuid: Option<String>,
    /// On that GPU: at the end or, in a dry run, now.
    pub free_bytes: Option<u64>,
    pub predicted_bytes: u64,
    /// Null in a dry run.
    pub freed_bytes: Option<u64>,
    pub steps: Vec<CleanupStep>,
    pub spared: Vec<Spared>,
    pub notes: Vec<String>,
}

impl Cleanup {
    pub fn headline(&self) -> String {
        let done = match self.freed_bytes {
            Some(bytes) => format!("Freed {}.", size(bytes)),
            None => format!("Would free {}.", size(self.predicted_bytes)),
        };
        let (Some(need), Some(device)) = (self.need_bytes, self.device) else { return done };
        let (verb, more) = if self.freed_bytes.is_some() { ("has", 0) } else { ("would have", self.predicted_bytes) };
        let (free, verdict) = (self.free_bytes.map(|free| free + more), if self.met { "meets" } else { "is short of" });
        format!("{done} GPU {device} {verb} {} free, which {verdict} the need of {}.", maybe_size(free), size(need))
    }

    /// Of two plans, each for its own GPU, the lesser is the better.
    pub fn harm(&self) -> impl Ord + use<> {
        let available = Reverse(self.free_bytes.unwrap_or(0) + self.predicted_bytes);
        let steps_at = |rung: &ActionKind| self.steps.iter().filter(|step| self.met && step.action == *rung).count();
        (!self.met, LADDER.iter().rev().map(steps_at).collect::<Vec<_>>(), available)
    }
}

/// What each process gives up. A step's prediction includes those of the rungs below it.
fn yields<'a>(steps: impl IntoIterator<Item = &'a CleanupStep>) -> BTreeMap<ProcessId, u64> {
    let mut most = BTreeMap::new();
    for step in steps {
        let bytes = most.entry(step.process).or_default();
        *bytes = step.predicted_bytes.max(*bytes);
    }
    most
}

fn total<'a>(steps: impl IntoIterator<Item = &'a CleanupStep>) -> u64 {
    yields(steps).into_values().sum()
}

/// Climbs `rungs` until `missing` bytes are freed. `offers` gives a rung's possible steps, longest idle first, each
/// with what it would free alone. The steps that come back each have what they add.
pub fn choose(
    missing: u64,
    rungs: &[ActionKind],
    mut offers: impl FnMut(ActionKind) -> Vec<CleanupStep>,
) -> Vec<CleanupStep> {
    let mut chosen: Vec<CleanupStep> = Vec::new();
    for rung in rungs {
        let mut open = if total(&chosen) < missing { offers(*rung) } else { break };
        loop {
            let (so_far, left) = (yields(&chosen), missing.saturating_sub(total(&chosen)));
            let gain =
                |step: &CleanupStep| step.predicted_bytes.saturating_sub(*so_far.get(&step.process).unwrap_or(&0));
            // Of those that would each do, the one that has been idle longest. Otherwise the largest, so few are hit.
            let best = (0..open.len()).min_by_key(|at| Reverse(gain(&open[*at]).min(left)));
            let Some(at) = best.filter(|at| left > 0 && gain(&open[*at]) > 0) else { break };
            chosen.push(open.remove(at));
        }
    }
    // A large step on a high rung may make lesser harm needless.
    let goal = missing.min(total(&chosen));
    for at in (0..chosen.len()).rev() {
        if chosen[at].action != ActionKind::EmptyCache && total(chosen[..at].iter().chain(&chosen[at + 1..])) >= goal {
            chosen.remove(at);
        }
    }
    let added = |at: usize| total(&chosen[..=at]) - total(&chosen[..at]);
    chosen.iter().enumerate().map(|(at, step)| CleanupStep { predicted_bytes: added(at), ..step.clone() }).collect()
}

#[cfg(test)]
mod tests {
    use ActionKind::*;

    use super::*;

    /// Three processes, longest idle first. The last cannot be parked.
    fn plan(missing: u64) -> Vec<(u32, ActionKind, u64)> {
        let offers = |action| {
            let bytes = match action {
                EmptyCache => [1, 2, 0],
                Reclaim => [4, 2, 0],
                Park => [10, 30, 0],
                Reset => [9, 29, 90],
                _ => [10, 30, 100],
            };
            let step = |(pid, predicted_bytes)| CleanupStep {
                process: ProcessId { pid, start: 0 },
                pid,
                action,
                predicted_bytes,
                ..Default::default()
            };
            (1..).zip(bytes).map(step).collect()
        };
        choose(missing, &LADDER, offers).iter().map(|step| (step.pid, step.action, step.predicted_bytes)).collect()
    }

    #[test]
    fn it_stops_at_the_lowest_rung_that_meets_the_need() {
        assert_eq!(plan(0), []);
        assert_eq!(plan(2), [(2, EmptyCache, 2)]);
        assert_eq!(plan(6)[2..], [(1, Reclaim, 3)]);
        assert_eq!(plan(12)[2..], [(1, Park, 9)]);
        assert_eq!(plan(33)[2..], [(1, Reclaim, 3), (2, Park, 28)]);
    }

    #[test]
    fn harm_that_a_higher_step_makes_needless_is_left_out() {
        assert_eq!(plan(60)[2..], [(3, Reset, 90)]);
        assert_eq!(plan(140)[2..], [(2, Park, 28), (1, Park, 9), (3, Kill, 100)]);
    }
}
