//! The list of holders.

use std::collections::BTreeSet;

use maud::{Markup, html};
use vramscope_analysis::actions::ActionInfo;
use vramscope_protocol::{
    MIB,
    action_kind::ActionKind,
    holder::{Holder, HolderKind, Holders, Loss, Part, Receiver, Remedy},
    lines::Line,
    text::{self, count, size},
};

use crate::{
    columns,
    html::{FAINT, code, figures, prose},
};

/// Without `all`: how many holders are listed, and how many of those in full.
pub const LISTED: usize = 15;
const DETAILED: usize = 5;
const PARTS: usize = 4;
/// A row names so many of the things that its drop takes.
const MAX_LOSSES_NAMED: usize = 12;

/// Goes before the names or the buttons of the actions that delete.
pub const DELETING: &str = "Deleting";
pub const SAFE: &str = "Safe for your data";
pub const MOVING: &str = "Moving, with some risk";

/// The heading under which a menu lists the action.
pub fn menu_heading(action: ActionKind) -> &'static str {
    match action {
        ActionKind::Compact | ActionKind::Park => MOVING,
        _ if action.is_deleting() => DELETING,
        _ => SAFE,
    }
}

/// Remembers what has been said, so that rows of one kind are explained once.
#[derive(Default)]
struct Said(BTreeSet<String>);

impl Said {
    fn once(&mut self, text: Option<String>) -> Option<String> {
        text.filter(|text| self.0.insert(text.clone()))
    }
}

pub fn lines(found: &Holders, all: bool) -> Vec<String> {
    let (listed, rest) = fold(&found.holders, if all { usize::MAX } else { LISTED }, all);
    let (mut rows, mut was_detailed, mut said) = (Vec::new(), true, Said::default());
    for (at, holder) in listed.iter().enumerate() {
        let matters = at < DETAILED && holder.retained_bytes >= found.in_use_bytes / 1000;
        let is_detailed = holder.is_unsized() || (holder.retained_bytes > 0 && (all || matters));
        if is_detailed || was_detailed {
            rows.push(vec![String::new()]);
        }
        was_detailed = is_detailed;
        rows.push(vec![holder.figure(), with_asides(&holder.name, &holder.asides())]);
        let below = match is_detailed {
            true => details(holder, all, &mut said),
            false => Vec::from_iter(place_line(holder)),
        };
        rows.extend(below.into_iter().map(|line| vec![String::new(), format!("  {line}")]));
    }
    if !rest.is_empty() {
        let bytes = rest.iter().map(|holder| holder.retained_bytes).sum();
        rows.push(vec![size(bytes), format!("{}, which --all lists", describe_folded(&rest))]);
    }
    let incomplete = found.incomplete.iter().map(|why| format!("The search ended early. {why}"));
    let by_line = found.lines.first().map(|_| [String::new(), "By the line that allocated it:".into()]);
    let by_line = by_line.into_iter().flatten().chain(line_rows(&found.lines, all));
    let further = how_to_delete(&listed, all).map(|text| [String::new(), text.into()]).into_iter().flatten();
    incomplete.chain(columns(rows, &[0])).chain(by_line).chain(further).collect()
}

/// The deleting actions are one step away.
pub fn how_to_delete(listed: &[&Holder], all: bool) -> Option<&'static str> {
    let any = |holder: &&Holder| {
        !holder.deletions().is_empty() || holder.top_parts().iter().any(|part| !part.deletions().is_empty())
    };
    (!all && listed.iter().any(any)).then_some(
        "The actions drop, clear and offload delete what you name. --all shows which of them work on each row.",
    )
}

/// A few holders, as the end of a report has them.
pub fn brief_rows(holders: &[Holder]) -> Vec<String> {
    let rows = |holder: &Holder| {
        let below = place_line(holder).into_iter().chain(name_receivers(holder));
        let below: Vec<_> = below.map(|line| vec![String::new(), format!("  {line}")]).collect();
        [vec![format!("  {}", holder.figure()), holder.name.clone()]].into_iter().chain(below)
    };
    columns(holders.iter().flat_map(rows), &[0])
}

pub fn line_rows(lines: &[Line], all: bool) -> Vec<String> {
    let row = |line: &Line| vec![size(line.size_bytes), line.label().into(), count(line.block_count, "block")];
    columns(lines.iter().take(if all { usize::MAX } else { LISTED }).map(row), &[0])
}

pub fn line_markup(lines: &[Line], most: usize) -> Markup {
    let what =
        |line: &Line| html! { (code(line.label())) " " span style=(FAINT) { (count(line.block_count, "block")) } };
    figures(lines.iter().take(most).map(|line| (size(line.size_bytes), what(line))))
}

/// For a cell's output.
pub fn markup<'a>(holders: impl IntoIterator<Item = &'a Holder>, all: bool) -> Markup {
    let mut said = Said::default();
    let row = |holder: &Holder| {
        let parts = if all { holder.top_parts() } else { holder.brief_parts() };
        let what = html! {
            (code(&holder.name)) " " span style=(FAINT) { (holder.asides().join(" · ")) }
            div style=(FAINT) {
                @for part in parts { div { (size(part.size_bytes)) " in " (code(&part.path)) " " (part_asides(part, all).join(" · ")) } }
                @for line in remarks(holder, all, &mut said) { div { (prose(&line)) } }
            }
        };
        (holder.figure(), what)
    };
    figures(holders.into_iter().map(row))
}

fn with_asides(title: &str, asides: &[String]) -> String {
    if asides.is_empty() { title.into() } else { format!("{title}  ({})", asides.join(", ")) }
}

fn place_line(holder: &Holder) -> Option<String> {
    holder.place().map(|(lead, path)| format!("{lead} {path}"))
}

fn details(holder: &Holder, all: bool, said: &mut Said) -> Vec<String> {
    let shapes: Vec<_> = holder.shapes.iter().map(ToString::to_string).collect();
    let tensors =
        (holder.tensor_count > 0).then(|| format!("{}: {}", count(holder.tensor_count, "tensor"), shapes.join(", ")));
    let chain = holder.full_path.iter().filter(|_| all).map(|path| format!("In full: {path}"));
    let parts = if all { holder.top_parts() } else { holder.brief_parts() };
    let place = place_line(holder).filter(|_| parts.is_empty());
    place
        .into_iter()
        .chain(parts.into_iter().flat_map(|part| part_lines(part, all)))
        .chain(chain)
        .chain(tensors)
        .chain(remarks(holder, all, said))
        .collect()
}

fn remarks(holder: &Holder, all: bool, said: &mut Said) -> Vec<String> {
    let prevention = holder.prevention.as_ref().map(|line| format!("To prevent it: {line}"));
    let deleting = deleting(&holder.deletions(), &holder.name).filter(|_| all);
    let deleting = deleting.map(|text| format!("{text}.{}", holder.drop_warning().unwrap_or_default()));
    // The explanation says when the line is right.
    let why = said.once(holder.why.clone()).or(holder.prevention.as_ref().and(holder.why.clone()));
    [why, name_receivers(holder), prevention, deleting].into_iter().flatten().collect()
}

/// `Deleting: clear, drop`. An action's target is given where the row's own label would not do.
fn deleting(actions: &[(ActionKind, String)], label: &str) -> Option<String> {
    let word = |(action, target): &(ActionKind, String)| match target == label {
        true => action.command().into(),
        false => format!("{} {}", action.command(), crate::shell::quote(target)),
    };
    let words: Vec<String> = actions.iter().map(word).collect();
    words.first().map(|_| format!("{DELETING}: {}", words.join(", ")))
}

fn part_asides(part: &Part, all: bool) -> Vec<String> {
    part.alone().into_iter().chain(deleting(&part.deletions(), &part.path).filter(|_| all)).collect()
}

fn part_lines(part: &Part, all: bool) -> Vec<String> {
    let below = part.parts.iter().filter(|_| all).flat_map(|below| part_lines(below, all));
    [with_asides(&part.line(), &part_asides(part, all))]
        .into_iter()
        .chain(below.map(|line| format!("  {line}")))
        .collect()
}

/// The processes that keep a holder's memory alive from outside, as sentences.
pub fn name_receivers(holder: &Holder) -> Option<String> {
    let verb = if holder.kind == HolderKind::NoObject { "may keep" } else { "keeps" };
    let sentence = |Receiver { pid, name, holders }: &Receiver| match holders.as_deref() {
        None => format!("PID {pid} ({name}) {verb} this memory through CUDA IPC."),
        Some([]) => format!(
            "PID {pid} ({name}) has opened this memory through CUDA IPC, but no object in that \
                             process refers to it now."
        ),
        Some(paths) => format!("PID {pid} ({name}) {verb} this memory through CUDA IPC, in `{}`.", paths.join("`, `")),
    };
    holder.receivers.iter().map(sentence).reduce(|before, next| format!("{before} {next}"))
}

/// The first `most` holders that are worth a line, or with `all` any, and the rest.
pub fn fold(holders: &[Holder], most: usize, all: bool) -> (Vec<&Holder>, Vec<&Holder>) {
    let mut places = 0..most;
    holders.iter().partition(|holder| (all || !holder.is_minor()) && places.next().is_some())
}

/// `3 more`, or what they have in common.
pub fn describe_folded(rest: &[&Holder]) -> String {
    let kinds = match (rest.iter().any(|one| one.retained_bytes == 0), rest.iter().any(|one| one.retained_bytes > 0)) {
        _ if !rest.iter().all(|holder| holder.is_minor()) => "",
        (true, false) => " with only shared memory",
        (false, true) => " with tiny arrays",
        _ => " with tiny arrays or only shared memory",
    };
    format!("{} more{kinds}", rest.len())
}

/// The remedies of one kind, each as its action and the name to give.
fn named(remedies: &[Remedy], is_deleting: bool) -> Vec<(ActionKind, String)> {
    let wanted = remedies.iter().filter(|remedy| remedy.action.is_deleting() == is_deleting);
    wanted.map(|remedy| (remedy.action, remedy.part.clone())).collect()
}

pub trait PartText {
    /// What freeing it alone returns, where that is less than it has.
    fn alone(&self) -> Option<String>;
    /// Its figure with its path.
    fn line(&self) -> String;
    /// The deleting actions that would work on it, each with the name to give.
    fn deletions(&self) -> Vec<(ActionKind, String)>;
    /// The same, for `swap`.
    fn swaps(&self) -> Vec<(ActionKind, String)>;
}

impl PartText for Part {
    fn alone(&self) -> Option<String> {
        let retained = self.retained_bytes.filter(|bytes| *bytes < self.size_bytes)?;
        Some(format!("{} alone", size(retained)))
    }

    fn line(&self) -> String {
        format!("{} in {}", size(self.size_bytes), self.path)
    }

    fn deletions(&self) -> Vec<(ActionKind, String)> {
        named(&self.remedies, true)
    }

    fn swaps(&self) -> Vec<(ActionKind, String)> {
        named(&self.remedies, false)
    }
}

/// Whether the row or one below it is that part, or all of that part's items.
fn shows(row: &Part, part: &Part) -> bool {
    row.path.strip_prefix(&part.path).is_some_and(|rest| rest.is_empty() || rest == "[*]")
        || row.parts.iter().any(|below| shows(below, part))
}

/// How a list shows a holder.
pub trait HolderText {
    /// It takes memory, and nothing tells how much.
    fn is_unsized(&self) -> bool;

    fn figure(&self) -> String;

    /// Libraries keep many tiny arrays of their own. A short list folds those, and rows of 0 B, into one line.
    fn is_minor(&self) -> bool;
    /// What it shares, how it has grown, and what the safe action frees.
    fn asides(&self) -> Vec<String>;
    /// How much of it the safe action frees.
    fn safe_gain(&self) -> Option<String>;
    /// Where most of its memory is, if its name does not say: the words before a path, and that path.
    fn place(&self) -> Option<(String, &str)>;
    /// The tops of its tree of rows: the end of its path, unless the tree has that, and then its parts.
    fn top_parts(&self) -> Vec<&Part>;
    /// The rows of a short list, which has no tree: the end of its path, and the larger parts that are about other memory.
    fn brief_parts(&self) -> Vec<&Part>;
    /// The deleting actions that would work on the root itself, each with the name to give.
    fn deletions(&self) -> Vec<(ActionKind, String)>;
    /// The same, for `swap` and `swap --back`.
    fn swaps(&self) -> Vec<(ActionKind, String)>;
    /// How much of it is in host RAM.
    fn swapped(&self) -> Option<String>;
    /// What its drop takes, where that is not just the root. It starts with a space.
    fn drop_warning(&self) -> Option<String>;
}

impl HolderText for Holder {
    fn is_unsized(&self) -> bool {
        self.kind == HolderKind::Resource && self.retained_bytes == 0 && self.reachable_bytes > 0
    }

    fn figure(&self) -> String {
        text::maybe_size((!self.is_unsized()).then_some(self.retained_bytes))
    }

    fn is_minor(&self) -> bool {
        let own_bytes = self.retained_bytes + self.swapped_bytes;
        (own_bytes == 0 && !self.is_unsized()) || (self.in_library && own_bytes < MIB)
    }

    fn asides(&self) -> Vec<String> {
        let shared = self.reachable_bytes.saturating_sub(self.retained_bytes);
        let shared = (shared > 0 && !self.is_unsized()).then(|| format!("shares {}", text::size(shared)));
        let received = (self.received_bytes > 0)
            .then(|| format!("{} of it belongs to the process that sent it", size(self.received_bytes)));
        let growth = self.growth_bytes.filter(|bytes| *bytes != 0);
        shared
            .into_iter()
            .chain(received)
            .chain(self.swapped())
            .chain(growth.map(|bytes| format!("{} since the last search", text::change(bytes))))
            .chain(self.safe_gain())
            .collect()
    }

    fn safe_gain(&self) -> Option<String> {
        // A recording may have an earlier version's advice.
        let remedy = self.best_remedy.as_ref().filter(|remedy| !remedy.action.is_deleting())?;
        if remedy.size_bytes == 0 {
            return Some(format!("{} lets the program reuse it", remedy.action.command()));
        }
        let share = if remedy.size_bytes < self.retained_bytes { size(remedy.size_bytes) } else { "all of it".into() };
        Some(format!("{} frees {share}", remedy.action.command()))
    }

    fn place(&self) -> Option<(String, &str)> {
        match &self.main_part {
            Some(part) => Some((format!("{} in", size(part.size_bytes)), &part.path)),
            // A joint entry has a path for each member, and an earlier version's recording has no figure for a path.
            None => (self.retained_bytes > 0 && !self.name.starts_with(self.path.trim_end_matches('…')))
                .then(|| ("In".into(), &*self.path)),
        }
    }

    fn top_parts(&self) -> Vec<&Part> {
        let main = self.main_part.iter().filter(|main| !self.parts.iter().any(|part| shows(part, main)));
        main.chain(&self.parts).collect()
    }

    fn brief_parts(&self) -> Vec<&Part> {
        let least = self.retained_bytes / 1000;
        let is_inside = |inner: &Part, outer: &Part| inner.id.iter().zip(&outer.id).any(|(a, b)| a.starts_with(b));
        let repeats = |part: &Part, main: &Part| {
            let is_same_memory = part.size_bytes.abs_diff(main.size_bytes) <= least;
            part.path == main.path || (is_same_memory && (shows(part, main) || is_inside(part, main)))
        };
        // A model's weights and gradients have rows of their own, which together would repeat the model's.
        let is_divided = |main: &&Part| {
            let named = |what| format!("{what} of {}", main.path);
            self.parts.iter().any(|part| ["weights", "gradients"].map(named).contains(&part.path))
        };
        let main = self.main_part.as_ref().filter(|main| !is_divided(main));
        let says_more = |part: &&Part| part.size_bytes >= least && !main.is_some_and(|main| repeats(part, main));
        main.into_iter().chain(self.parts.iter().filter(says_more)).take(PARTS).collect()
    }

    fn deletions(&self) -> Vec<(ActionKind, String)> {
        let whole = [(ActionKind::Drop, self.droppable), (ActionKind::Offload, self.offloadable)];
        let whole = whole.into_iter().filter(|(_, works)| *works).map(|(action, _)| (action, self.id.to_string()));
        named(&self.remedies, true).into_iter().chain(whole).collect()
    }

    fn swaps(&self) -> Vec<(ActionKind, String)> {
        named(&self.remedies, false)
    }

    fn swapped(&self) -> Option<String> {
        (self.swapped_bytes > 0).then(|| format!("{} swapped", size(self.swapped_bytes)))
    }

    fn drop_warning(&self) -> Option<String> {
        let losses = &self.drop_losses;
        let is_plain = |loss: &Loss| self.kind.is_history() || (loss.what == self.name && self.shared_by.is_empty());
        let describe = |loss: &Loss| format!("{} ({})", loss.what, text::maybe_size(loss.size_bytes));
        let more = losses.len().checked_sub(MAX_LOSSES_NAMED).filter(|more| *more > 0);
        let more = more.map(|more| format!("and {more} more, which a dry run lists"));
        let named: Vec<_> = losses.iter().take(MAX_LOSSES_NAMED).map(describe).chain(more).collect();
        (!losses.iter().all(is_plain)).then(|| format!(" A drop would lose {}.", named.join(", ")))
    }
}
