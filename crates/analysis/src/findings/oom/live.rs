//! An error in a process that has a probe: joins what the library said with the probe's readings. In each `State` here,
//! the first process is the one that failed.

use vramscope_protocol::{
    MIB,
    action_kind::ActionKind,
    advice::{Suggestion, Tip, View},
    finding::Finding,
    holder::Holders,
    ledger::{Ledger, Share},
    process::Process,
    record::State,
    text::size,
};

use super::Figures;
use crate::{advice::advice_of, peaks::failure::FailedStep};

const MAX_NAMED_HOLDERS: usize = 3;
/// A holder is named if it has one part in so many of what is in use.
const NAMED_SHARE: u64 = 20;
const WORTH_RECLAIMING: u64 = 32 * MIB;

/// Whether an error's message is about the request that was judged already. Messages round their sizes.
pub fn is_same_request(judged: &Finding, told: &Figures) -> bool {
    judged.requested_bytes.zip(told.requested).is_some_and(|(exact, said)| exact.abs_diff(said) <= exact / 100)
}

/// The ledger of the GPU that the library named. Where it named none, that is the fullest of the process's GPUs.
pub fn failing_ledger<'a>(state: &'a State, named_uuid: Option<&str>) -> Option<&'a Ledger> {
    let free = |ledger: &Ledger| state.devices.iter().find(|device| device.uuid == ledger.uuid)?.free_bytes;
    state.processes.first()?.memory.iter().min_by_key(|ledger| (Some(&*ledger.uuid) != named_uuid, free(ledger)))
}

/// Adds what the memory in use was made of, the model's input, and the change that would have fitted.
pub fn with_step(finding: Finding, step: &FailedStep, figures: &Figures) -> Finding {
    let Some((in_use, requested)) = figures.in_use.zip(figures.requested) else { return finding };
    let input = figures.input.as_ref();
    let summary = [Some(finding.summary), Some(step.parts_sentence(in_use)), input.map(|it| step.input_sentence(it))];
    let advice = advice_of(finding.advice.to_tips().into_iter().chain([step.change(in_use, requested, input)]));
    Finding { summary: summary.into_iter().flatten().collect::<Vec<_>>().join(" "), advice, ..finding }
}

/// Without the commands that need the process to be running.
pub fn after_its_end(finding: Finding) -> Finding {
    let is_possible = |tip: &Tip| match &tip.suggestion {
        Some(Suggestion::Action { .. }) => false,
        Some(Suggestion::Show { view }) => *view == View::Processes,
        _ => true,
    };
    Finding { advice: advice_of(finding.advice.to_tips().into_iter().filter(is_possible)), ..finding }
}

/// Names the largest holders. No action is suggested unless the program `goes_on`.
pub fn holder_tips(found: &Holders, goes_on: bool) -> Vec<Tip> {
    let least = (found.in_use_bytes / NAMED_SHARE).max(MIB);
    let large = found.holders.iter().take(MAX_NAMED_HOLDERS).filter(|holder| holder.retained_bytes >= least);
    let named: Vec<_> = large.map(|holder| format!("`{}` ({})", holder.path, size(holder.retained_bytes))).collect();
    let held = named.first().map(|_| Tip::say(format!("This process's memory is held by {}.", named.join(", "))));
    let reclaim = found.offer(ActionKind::Reclaim).filter(|bytes| *bytes >= WORTH_RECLAIMING && goes_on);
    let reclaim = reclaim
        .map(|bytes| Tip::act(ActionKind::Reclaim, format!("frees {} now, without losing a variable.", size(bytes))));
    held.into_iter().chain(reclaim).collect()
}

/// Only PyTorch's errors are seen as they happen. After another's, the arrays of the failed call may be gone already.
/// If the library's peak left no room for the request, that peak was the moment.
pub fn with_peak(figures: Figures, peak_bytes: Option<u64>) -> Figures {
    let was_full = |peak: &u64| figures.limit.zip(figures.requested).is_some_and(|(limit, asked)| peak + asked > limit);
    let peak = peak_bytes.filter(was_full).filter(|_| !figures.is("pytorch"));
    Figures { in_use: figures.in_use.max(peak), ..figures }
}

/// What the library said of the moment itself comes first. The ledger is from just after it.
pub fn with_ledger(told: Figures, ledger: &Ledger, state: &State) -> Figures {
    let device = state.devices.iter().find(|device| device.uuid == ledger.uuid).cloned().unwrap_or_default();
    let largest =
        || ledger.libraries.iter().max_by_key(|share| share.reserved_bytes()).map(|share| share.library.clone());
    let library = told.library.clone().or_else(largest);
    let (own, others): (Vec<&Share>, Vec<_>) =
        ledger.libraries.iter().partition(|share| Some(&share.library) == library.as_ref());
    let kept = |share: &&Share| share.cached_bytes + if share.note.is_some() { share.stranded_bytes } else { 0 };
    let remedy = |share: &Share| {
        share.note.clone().map_or(Tip::act(ActionKind::EmptyCache, "returns that memory to the driver."), Tip::say)
    };
    let held = |process: &Process| process.memory.iter().find(|other| other.uuid == ledger.uuid)?.total_bytes;
    let neighbours =
        state.processes[1..].iter().filter_map(|p| Some((format!("{} (PID {}, {})", p.name, p.pid, p.user), held(p)?)));
    let capacity = told.capacity.or(device.capacity());
    let is_counted = told.in_use.is_some() && told.reserved.is_some();
    let own = own.first().copied().cloned().unwrap_or_default();
    Figures {
        device: Some(ledger.device),
        capacity,
        free: told.free.or(device.free_bytes),
        limit: told.limit.filter(|limit| capacity.is_none_or(|capacity| *limit < capacity - capacity / 100)),
        in_use: if is_counted { told.in_use } else { Some(own.in_use_bytes) },
        reserved: if is_counted { told.reserved } else { Some(own.reserved_bytes()) },
        own: told.own.or(ledger.total_bytes),
        neighbour: neighbours.max_by_key(|(_, bytes)| *bytes),
        kept_elsewhere: others
            .iter()
            .copied()
            .max_by_key(kept)
            .map(|most| (others.iter().map(kept).sum(), remedy(most))),
        is_first_hand: true,
        library,
        ..told
    }
}

#[cfg(test)]
mod tests {
    use vramscope_protocol::{
        device::Device,
        holder::{Holder, Offer},
    };

    use super::*;
    use crate::ledger::join_ledger;

    #[test]
    fn the_named_gpu_is_taken_and_otherwise_the_fullest() {
        let device =
            |(uuid, free): (&str, _)| Device { uuid: uuid.into(), free_bytes: Some(free), ..Device::default() };
        let memory = vec![join_ledger(0, "a", Some(5), None), join_ledger(1, "b", Some(5), None)];
        let processes = vec![Process { memory, ..Process::default() }];
        let state = State { time: 0.0, devices: [("a", 9), ("b", 1)].map(device).into(), processes };
        assert_eq!([Some("a"), None].map(|named| failing_ledger(&state, named).unwrap().device), [0, 1]);
    }

    #[test]
    fn small_holders_are_not_named_and_a_program_that_ends_gets_no_action() {
        let holder =
            |(path, mib): (&str, u64)| Holder { path: path.into(), retained_bytes: mib * MIB, ..Holder::default() };
        let found = Holders {
            in_use_bytes: 100 * MIB,
            holders: [("model", 96), ("x", 4)].map(holder).into(),
            offers: vec![Offer { action: ActionKind::Reclaim, predicted_bytes: 96 * MIB, ..Offer::default() }],
            ..Holders::default()
        };
        assert_eq!(holder_tips(&found, false), [Tip::say("This process's memory is held by `model` (96 MiB).")]);
        assert_eq!(holder_tips(&found, true).len(), 2);
    }
}
