//! The sentence that every front end starts with, and the one action that it recommends.

use vramscope_analysis::advice::{FrontEnd, recommend};
use vramscope_protocol::{
    action_kind::ActionKind,
    advice::Tip,
    holder::{Holders, Offer},
    ledger::Ledger,
    process::Process,
    text::size,
};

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
    pub fn new(process: &Process, ledgers: &[Ledger], found: Option<&Holders>, place: &str) -> Self {
        let cached_bytes = ledgers.iter().map(|ledger| ledger.cached_bytes).sum::<Option<u64>>();
        let may_hang = process.is_running_rank() && !ledgers.is_empty();
        Self::recommending(recommend(cached_bytes.unwrap_or(0), found), may_hang, ledgers, found, place)
    }

    /// For a search that is newer than the ledgers.
    pub fn of_search(ledgers: &[Ledger], found: &Holders) -> Self {
        let cached_bytes = found.offer(ActionKind::EmptyCache).unwrap_or(0);
        Self::recommending(recommend(cached_bytes, Some(found)), found.may_hang_ranks, ledgers, Some(found), "")
    }

    fn recommending(
        recommended: Option<Offer>,
        may_hang: bool,
        ledgers: &[Ledger],
        found: Option<&Holders>,
        place: &str,
    ) -> Self {
        let is_swap = recommended.as_ref().is_some_and(|offer| offer.action == ActionKind::Swap);
        let mut headline = Self { pieces: Vec::new(), recommended: recommended.filter(|_| is_swap || !may_hang) };
        let known_bytes: u64 = ledgers.iter().map(Ledger::known_bytes).sum();
        match (ledgers, found) {
            ([], Some(found)) => headline.figure("Holds ", found.in_use_bytes, " in CPU tensors and arrays"),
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
            Some((bytes, _)) => {
                headline.say(", of which ");
                headline.pieces.push((size(bytes), Emphasis::Gain));
                headline.say(match is_swap {
                    true => " can be swapped to host RAM with no loss.",
                    false => " can be freed without losing a variable.",
                });
            }
            None if found.is_some_and(|found| found.in_use_bytes > 0) => {
                headline.say(", and there is no safe action to recommend.")
            }
            None => headline.say("."),
        }
        headline
    }

    /// For the `cpu` device of a process that also uses a GPU, until a search has answered.
    pub fn of_unsearched_cpu() -> Self {
        Self { pieces: vec![("CPU tensors and arrays.".into(), Emphasis::None)], recommended: None }
    }

    /// `None` unless the process is parked.
    pub fn of_parked(process: &Process) -> Option<Self> {
        let (parked, mut headline) = (process.parked.as_ref()?, Self::default());
        headline.figure("Parked, with ", parked.size_bytes, " in host RAM.");
        match process.cell_running {
            _ if parked.is_lost => headline.say(" Waking failed, and the GPU state is lost."),
            _ if process.held_call().is_some() => headline.say(" A CUDA call is waiting for the process to wake."),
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
