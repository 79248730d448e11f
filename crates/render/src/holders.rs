//! The list of holders.

use maud::{Markup, html};
use vramscope_analysis::{
    actions::ActionInfo,
    plans::advice::{command, remedy},
};
use vramscope_protocol::{
    MIB,
    holder::{Holder, HolderKind, Holders, Part, Remedy},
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

pub fn lines(found: &Holders, all: bool) -> Vec<String> {
    let (listed, rest) = fold(&found.holders, if all { usize::MAX } else { LISTED }, all);
    let (mut rows, mut was_detailed) = (Vec::new(), true);
    for (at, holder) in listed.iter().enumerate() {
        let matters = at < DETAILED && holder.retained_bytes >= found.in_use_bytes / 1000;
        let is_detailed = holder.is_unsized() || (holder.retained_bytes > 0 && (all || matters));
        if is_detailed || was_detailed {
            rows.push(vec![String::new()]);
        }
        was_detailed = is_detailed;
        rows.push(vec![holder.figure(), title(holder)]);
        let details = is_detailed.then(|| details(holder, all)).into_iter().flatten();
        rows.extend(details.map(|line| vec![String::new(), format!("  {line}")]));
    }
    if !rest.is_empty() {
        let bytes = rest.iter().map(|holder| holder.retained_bytes).sum();
        rows.push(vec![size(bytes), format!("{}, which --all lists", describe_folded(&rest))]);
    }
    let incomplete = found.incomplete.iter().map(|why| format!("The search stopped short. {why}"));
    let by_line = found.lines.first().map(|_| [String::new(), "By the line that allocated it:".into()]);
    let by_line = by_line.into_iter().flatten().chain(line_rows(&found.lines, all));
    incomplete.chain(columns(rows, &[0])).chain(by_line).collect()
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
pub fn markup<'a>(holders: impl IntoIterator<Item = &'a Holder>) -> Markup {
    let row = |holder: &Holder| {
        let aside = holder
            .asides()
            .into_iter()
            .chain((holder.retained_bytes > 0 || holder.is_unsized()).then(|| remedy(holder, "%vram ")));
        let what =
            html! { (code(&holder.path)) br; span style=(FAINT) { (prose(&aside.collect::<Vec<_>>().join(" · "))) } };
        (holder.figure(), what)
    };
    figures(holders.into_iter().map(row))
}

fn title(holder: &Holder) -> String {
    let asides = holder.asides();
    if asides.is_empty() { holder.path.clone() } else { format!("{}  ({})", holder.path, asides.join(", ")) }
}

fn details(holder: &Holder, all: bool) -> Vec<String> {
    let shapes: Vec<_> = holder.shapes.iter().map(ToString::to_string).collect();
    let tensors =
        (holder.tensor_count > 0).then(|| format!("{}: {}", count(holder.tensor_count, "tensor"), shapes.join(", ")));
    let chain = holder.full_path.iter().filter(|_| all).map(|path| format!("In full: {path}"));
    let parts = part_lines(&holder.parts, all).into_iter().filter(|_| all || holder.parts.len() > 1);
    let prevention = holder.prevention.iter().map(|line| format!("To prevent it: {line}"));
    chain.chain(tensors).chain(parts).chain(holder.why.clone()).chain([remedy(holder, "")]).chain(prevention).collect()
}

fn part_lines(parts: &[Part], all: bool) -> Vec<String> {
    let lines = |part: &Part| {
        let offer = |remedy: &Remedy| match part.path == remedy.part
            || part.path.ends_with(remedy.part.trim_end_matches(".grad"))
        {
            true => remedy.action.command().into(),
            false => command(remedy),
        };
        let asides: Vec<String> = part.alone().into_iter().chain(part.remedies.iter().map(offer)).collect();
        let asides = if asides.is_empty() { String::new() } else { format!("  ({})", asides.join(", ")) };
        let below = if all { part_lines(&part.parts, all) } else { Vec::new() };
        let own = format!("{} in {}{asides}", size(part.size_bytes), part.path);
        [own].into_iter().chain(below.into_iter().map(|line| format!("  {line}")))
    };
    parts.iter().take(if all { usize::MAX } else { PARTS }).flat_map(lines).collect()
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

/// The part that frees the most for the least loss, as `2.0 GiB is in `model._cache`; the weights stay.`
pub fn least_loss(found: &Holders) -> Option<(String, &Remedy)> {
    let offered = found.holders.iter().filter_map(|holder| Some((holder, holder.best_remedy.as_ref()?)));
    let (holder, remedy) = offered.max_by_key(|(_, remedy)| remedy.size_bytes)?;
    let stays = if holder.weight_bytes > 0 { "; the weights stay" } else { "" };
    let place = match remedy.part.strip_suffix(".grad") {
        Some(model) => format!("the gradients of `{model}`"),
        None => format!("`{}`", text::clip(&remedy.part, 100)),
    };
    let is_worthwhile = remedy.size_bytes >= MIB.max(found.in_use_bytes / 20);
    is_worthwhile.then(|| (format!("{} is in {place}{stays}.", size(remedy.size_bytes)), remedy))
}

pub trait PartText {
    /// What freeing it alone returns, where that is less than it has.
    fn alone(&self) -> Option<String>;
}

impl PartText for Part {
    fn alone(&self) -> Option<String> {
        let retained = self.retained_bytes.filter(|bytes| *bytes < self.size_bytes)?;
        Some(format!("{} alone", size(retained)))
    }
}

/// How a list shows a holder.
pub trait HolderText {
    /// It takes memory, and nothing tells how much.
    fn is_unsized(&self) -> bool;

    fn figure(&self) -> String;

    /// Libraries keep many tiny arrays of their own. A short list folds those, and rows of 0 B, into one line.
    fn is_minor(&self) -> bool;
    /// What it shares, and how it has grown.
    fn asides(&self) -> Vec<String>;
}

impl HolderText for Holder {
    fn is_unsized(&self) -> bool {
        self.kind == HolderKind::Resource && self.retained_bytes == 0 && self.reachable_bytes > 0
    }

    fn figure(&self) -> String {
        text::maybe_size((!self.is_unsized()).then_some(self.retained_bytes))
    }

    fn is_minor(&self) -> bool {
        (self.retained_bytes == 0 && !self.is_unsized()) || (self.in_library && self.retained_bytes < MIB)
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
            .chain(growth.map(|bytes| format!("{} since the last search", text::change(bytes))))
            .collect()
    }
}
