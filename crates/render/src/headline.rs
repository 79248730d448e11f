//! The sentence that every front end starts with, and the one action that it recommends.

use vramscope_analysis::advice::{FrontEnd, predicted, recommend};
use vramscope_protocol::{
    MIB, Time,
    action_kind::ActionKind,
    advice::Tip,
    holder::{Holders, Offer},
    ledger::Ledger,
    process::Process,
    text::{duration, size},
};

use crate::process::departure;

/// A younger figure is shown without its age.
const FRESH_SECONDS: f64 = 5.0;

/// The age of a figure, once that is worth saying.
pub fn as_of(time: Time, now: Time) -> Option<String> {
    (now - time >= FRESH_SECONDS).then(|| format!("As of {} ago", duration(now - time)))
}

/// The age of a search, if the program may have changed its memory since then.
fn outdated_by(process: &Process, ledgers: &[Ledger], found: &Holders, now: Time) -> Option<f64> {
    let age = (now - found.time).max(0.0);
    let is_old = age >= FRESH_SECONDS;
    let has_worked = is_old && process.idle_since.is_none_or(|since| since > found.time);
    // A kernel's threads allocate and free between its cells.
    let has_moved = sum(ledgers, |it| it.in_use_bytes).is_some_and(|bytes| bytes.abs_diff(found.in_use_bytes) > MIB);
    (process.cell_running.unwrap_or(has_worked) || (is_old && has_moved)).then_some(age)
}

/// `None` for the `cpu` device, which has no ledger.
fn sum(ledgers: &[Ledger], figure: impl Fn(&Ledger) -> Option<u64>) -> Option<u64> {
    ledgers.first().and_then(|_| ledgers.iter().map(figure).sum())
}

/// `None` if it is unknown on any of the devices.
pub fn cached_bytes_of(ledgers: &[Ledger]) -> Option<u64> {
    ledgers.iter().map(|ledger| ledger.cached_bytes).sum()
}

/// Of the bytes that a search found for an action, those that the allocators no longer have in use or stranded.
fn gone_since(found: &Holders, ledgers: &[Ledger], found_bytes: u64) -> u64 {
    let kept_bytes = sum(ledgers, |it| Some(it.in_use_bytes? + it.stranded_bytes?));
    kept_bytes.map_or(0, |kept| found_bytes.min(found.in_use_bytes).saturating_sub(kept))
}

/// Whether the program has freed memory since the search. Only a new search can tell whose memory that was.
pub fn has_fallen(found: &Holders, ledgers: &[Ledger]) -> bool {
    sum(ledgers, |it| it.in_use_bytes).is_some_and(|bytes| bytes + MIB < found.in_use_bytes)
}

/// The figure on an action's button. What the search found counts only up to what the allocators still keep.
pub fn predicted_now(action: ActionKind, ledgers: &[Ledger], found: &Holders) -> Option<u64> {
    let found_bytes = predicted(action, 0, found)?;
    let is_doubtful = action == ActionKind::Reclaim && has_fallen(found, ledgers);
    let left_bytes = if is_doubtful { 0 } else { found_bytes - gone_since(found, ledgers, found_bytes) };
    Some(cached_bytes_of(ledgers)? + left_bytes)
}

/// For a list of holders: its age, if the program may have changed its memory since the search.
pub fn holders_age(process: &Process, ledgers: &[Ledger], found: &Holders, now: Time) -> Option<String> {
    outdated_by(process, ledgers, found, now).map(|age| format!("As of {} ago", duration(age)))
}

/// The figure on the recommended action's button.
pub fn gain(offer: &Offer) -> String {
    match (offer.predicted_bytes, offer.may_free_more) {
        (0, true) => "size unknown".into(),
        (bytes, true) => format!("≥ {}", size(bytes)),
        (bytes, false) => size(bytes),
    }
}

/// How a piece of the sentence stands out, where a front end can show that.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Emphasis {
    None,
    Total,
    Gain,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Headline {
    pub pieces: Vec<(String, Emphasis)>,
    pub recommended: Option<Offer>,
}

impl Headline {
    /// `ledgers` are those of the chosen GPUs, and none for the `cpu` device. `place` is like ` on GPU 1`.
    pub fn new(process: &Process, ledgers: &[Ledger], found: Option<&Holders>, place: &str, now: Time) -> Self {
        let cached_bytes = cached_bytes_of(ledgers).unwrap_or(0);
        let may_hang = process.is_running_rank() && !ledgers.is_empty();
        // An action or the program may have freed what an earlier search found.
        let held_bytes: u64 = ledgers.iter().map(Ledger::known_bytes).sum();
        let is_possible = |found: &&Holders| {
            let bytes = recommend(cached_bytes, Some(found)).map_or(cached_bytes, |offer| offer.predicted_bytes);
            ledgers.is_empty() || (bytes <= held_bytes && gone_since(found, ledgers, bytes - cached_bytes) <= MIB)
        };
        let found = found.filter(is_possible);
        let age = found.and_then(|found| outdated_by(process, ledgers, found, now));
        let mut recommended = recommend(cached_bytes, found);
        let is_doubtful = found.is_some_and(|found| has_fallen(found, ledgers));
        if let Some(offer) = recommended.as_mut().filter(|offer| offer.action == ActionKind::Reclaim && is_doubtful) {
            (offer.predicted_bytes, offer.may_free_more) = (cached_bytes, true);
        }
        Self::recommending(recommended, cached_bytes, may_hang, ledgers, found, place, age)
    }

    /// For a search that is newer than the ledgers.
    pub fn of_search(ledgers: &[Ledger], found: &Holders) -> Self {
        let cached_bytes = found.offer(ActionKind::EmptyCache).unwrap_or(0);
        let recommended = recommend(cached_bytes, Some(found));
        Self::recommending(recommended, cached_bytes, found.may_hang_ranks, ledgers, Some(found), "", None)
    }

    fn recommending(
        recommended: Option<Offer>,
        cached_bytes: u64,
        may_hang: bool,
        ledgers: &[Ledger],
        found: Option<&Holders>,
        place: &str,
        search_age: Option<f64>,
    ) -> Self {
        // On the CPU, the sentence starts with the age.
        let dated_end = search_age
            .filter(|_| !ledgers.is_empty())
            .map_or(".".into(), |age| format!(", as of {} ago.", duration(age)));
        let is_swap = recommended.as_ref().is_some_and(|offer| offer.action == ActionKind::Swap);
        let mut headline = Self { pieces: Vec::new(), recommended: recommended.filter(|_| is_swap || !may_hang) };
        let known_bytes: u64 = ledgers.iter().map(Ledger::known_bytes).sum();
        match (ledgers, found) {
            ([], Some(found)) => {
                let lead = search_age
                    .map_or("Holds ".into(), |age| format!("At the last search, {} ago, held ", duration(age)));
                headline.figure(&lead, found.in_use_bytes, " in CPU tensors and arrays")
            }
            ([], None) => headline.say("Holds no GPU memory"),
            _ if ledgers.iter().all(|ledger| ledger.total_bytes.is_some()) => {
                headline.figure("Holds ", known_bytes, place)
            }
            _ if known_bytes > 0 => headline.figure("Holds at least ", known_bytes, place),
            _ => headline.say("Holds an amount that the driver does not report"),
        }
        match headline.recommended.as_ref().map(|offer| (offer.predicted_bytes, offer.may_free_more)) {
            None if may_hang => {
                headline.say(". Nothing is recommended, because freeing a running rank's memory can hang its job.")
            }
            Some((0, true)) => headline.say(", some of which may be freed without losing a variable."),
            Some((0, false)) => headline.say(". None can go back to the GPU, but the program could reuse some of it."),
            Some((bytes, _)) if is_swap => {
                // The action's gain includes the cache, which is emptied and not swapped.
                headline.gain(", of which ", bytes - cached_bytes, " can be swapped to host RAM with no loss");
                if cached_bytes > bytes / 20 {
                    headline.gain(", and ", cached_bytes, " is cache");
                }
                headline.say(&dated_end);
            }
            Some((bytes, _)) => {
                headline.gain(", of which ", bytes, " can be freed without losing a variable");
                // The cache is read all the time, and the rest only by a search.
                headline.say(if bytes > cached_bytes { &dated_end } else { "." });
            }
            None if found.is_some_and(|found| found.in_use_bytes > 0) => {
                headline.say(&format!(", and there is no safe action to recommend{dated_end}"))
            }
            None => headline.say("."),
        }
        headline
    }

    /// For the `cpu` device of a process that also uses a GPU, until a search has answered.
    pub fn of_unsearched_cpu() -> Self {
        Self { pieces: vec![("CPU tensors and arrays.".into(), Emphasis::None)], recommended: None }
    }

    /// The ledgers of such a process are its last reading.
    pub fn of_gone(ledgers: &[Ledger], place: &str, has_exited: bool) -> Self {
        let mut headline = Self::default();
        headline.say(&departure("The process", has_exited));
        if let bytes @ 1.. = ledgers.iter().map(Ledger::known_bytes).sum() {
            headline.figure(" It last held ", bytes, &format!("{place}."));
        }
        headline
    }

    /// `None` unless the process is parked.
    pub fn of_parked(process: &Process) -> Option<Self> {
        let (parked, mut headline) = (process.parked.as_ref()?, Self::default());
        headline.figure("Parked, with ", parked.size_bytes, " in host RAM.");
        match process.cell_running {
            _ if parked.is_lost => headline.say(" Waking failed, and the GPU state is lost."),
            // The wait has a sentence of its own.
            _ if process.held_call().is_some() => {}
            Some(_) => headline.say(" The process wakes before its next cell."),
            None if process.attached => headline.say(" The process wakes at its next CUDA call."),
            None => {}
        }
        Some(headline)
    }

    fn say(&mut self, text: &str) {
        self.pieces.push((text.into(), Emphasis::None));
    }

    fn figure(&mut self, before: &str, bytes: u64, after: &str) {
        self.say(before);
        self.pieces.push((size(bytes), Emphasis::Total));
        self.say(after);
    }

    fn gain(&mut self, before: &str, bytes: u64, after: &str) {
        self.say(before);
        self.pieces.push((size(bytes), Emphasis::Gain));
        self.say(after);
    }

    /// The sentence and then its command, for a front end that has no buttons.
    pub fn lines(&self, front_end: &FrontEnd) -> Vec<String> {
        let tip = |offer: &Offer| match &offer.part {
            Some(part) => Tip::act_on(offer.action, part, "does that."),
            None => Tip::act(offer.action, "does that."),
        };
        let command = self.recommended.as_ref().and_then(|offer| front_end.sentence(&tip(offer)));
        [self.pieces.iter().map(|(text, _)| text.as_str()).collect()].into_iter().chain(command).collect()
    }
}

#[cfg(test)]
mod tests {
    use vramscope_protocol::holder::{Holder, Remedy};

    use super::*;

    fn offer(action: ActionKind, mib: u64) -> Offer {
        Offer { action, predicted_bytes: mib * MIB, ..Offer::default() }
    }

    fn ledger(in_use_mib: u64, cached_mib: u64) -> Ledger {
        Ledger {
            total_bytes: Some((in_use_mib + cached_mib + 518) * MIB),
            in_use_bytes: Some(in_use_mib * MIB),
            cached_bytes: Some(cached_mib * MIB),
            stranded_bytes: Some(0),
            ..Ledger::default()
        }
    }

    #[test]
    fn a_search_is_dated_while_the_program_works_and_ignored_once_its_memory_has_gone() {
        let offer = Offer { action: ActionKind::Reclaim, predicted_bytes: 800 * MIB, ..Offer::default() };
        let found = Holders { time: 100.0, offers: vec![offer], ..Holders::default() };
        let sentence = |held_mib: u64, idle_since| {
            let ledger = vramscope_analysis::ledger::join_ledger(0, "GPU-0", Some(held_mib * MIB), None);
            let process = Process { idle_since, ..Process::default() };
            Headline::new(&process, &[ledger], Some(&found), "", 130.0).lines(&FrontEnd::Screen).remove(0)
        };
        let usual = "Holds 900 MiB, of which 800 MiB can be freed without losing a variable";
        assert_eq!(sentence(900, Some(90.0)), format!("{usual}."));
        assert_eq!(sentence(900, None), format!("{usual}, as of 30 s ago."));
        assert_eq!(sentence(500, None), "Holds 500 MiB.");
    }

    #[test]
    fn memory_that_was_freed_since_the_search_is_not_promised() {
        let offers = vec![offer(ActionKind::Reset, 4100), offer(ActionKind::Reclaim, 400)];
        let found = Holders { in_use_bytes: 4100 * MIB, offers, ..Holders::default() };
        let shown = |in_use_mib: u64, cached_mib: u64| {
            let ledgers = [ledger(in_use_mib, cached_mib)];
            let kernel = Process { cell_running: Some(false), ..Process::default() };
            let best = Headline::new(&kernel, &ledgers, Some(&found), "", 30.0).recommended.map(|offer| offer.action);
            let reset_mib = predicted_now(ActionKind::Reset, &ledgers, &found).unwrap() / MIB;
            (reset_mib, best, holders_age(&kernel, &ledgers, &found, 30.0).is_some())
        };
        assert_eq!(shown(4100, 0), (4100, Some(ActionKind::Reclaim), false));
        assert_eq!(shown(100, 4000), (4100, Some(ActionKind::EmptyCache), true));
        assert_eq!(shown(100, 0), (100, None, true));
        assert_eq!(shown(9000, 0), (4100, Some(ActionKind::Reclaim), true));
    }

    #[test]
    fn memory_that_has_become_cache_since_the_search_is_not_counted_twice() {
        let offers = vec![offer(ActionKind::EmptyCache, 100), offer(ActionKind::Reclaim, 500)];
        let found = Holders { in_use_bytes: 2000 * MIB, offers, ..Holders::default() };
        let shown = |in_use_mib: u64, cached_mib: u64| {
            let ledgers = [ledger(in_use_mib, cached_mib)];
            let offer = Headline::new(&Process::default(), &ledgers, Some(&found), "", 0.0).recommended.unwrap();
            assert_eq!(predicted_now(offer.action, &ledgers, &found), Some(offer.predicted_bytes));
            gain(&offer)
        };
        assert_eq!(shown(2000, 100), "500 MiB");
        assert_eq!(shown(2000, 300), "700 MiB");
        assert_eq!(shown(1600, 500), "≥ 500 MiB");
        assert_eq!(shown(1600, 0), "size unknown");
        assert_eq!(shown(1900, 200), "≥ 200 MiB");
    }

    #[test]
    fn cache_is_not_counted_as_swapped() {
        let swap = Remedy { action: ActionKind::Swap, size_bytes: 600 * MIB, part: "leak".into(), keeps_weights: true };
        let found =
            Holders { holders: vec![Holder { best_remedy: Some(swap), ..Holder::default() }], ..Holders::default() };
        let ledger = Ledger { total_bytes: Some(1000 * MIB), cached_bytes: Some(300 * MIB), ..Ledger::default() };
        let headline = Headline::new(&Process::default(), &[ledger], Some(&found), "", 0.0);
        assert_eq!(gain(headline.recommended.as_ref().unwrap()), "900 MiB");
        assert!(
            headline.lines(&FrontEnd::Screen)[0]
                .ends_with("600 MiB can be swapped to host RAM with no loss, and 300 MiB is cache.")
        );
    }
}
