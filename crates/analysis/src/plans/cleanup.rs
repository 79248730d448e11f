//! Chooses the steps of a cleanup: the least harm that meets a need.

use std::{cmp::Reverse, collections::BTreeMap};

use vramscope_protocol::{
    action_kind::ActionKind,
    cleanup::{Cleanup, CleanupStep, LADDER},
    process_id::ProcessId,
};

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

/// Of two plans, each for its own GPU, the lesser is the better.
pub fn harm(plan: &Cleanup) -> impl Ord + use<> {
    let available = Reverse(plan.free_bytes.unwrap_or(0) + plan.predicted_bytes);
    let steps_at = |rung: &ActionKind| plan.steps.iter().filter(|step| plan.met && step.action == *rung).count();
    (!plan.met, LADDER.iter().rev().map(steps_at).collect::<Vec<_>>(), available)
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
