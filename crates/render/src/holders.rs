//! The list of holders.

use maud::{Markup, html};
use vramscope_analysis::plans::advice::remedy;
use vramscope_protocol::{
    holder::{Holder, Holders, Part},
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

pub fn lines(found: &Holders, all: bool) -> Vec<String> {
    let (listed, rest) = found.holders.split_at(found.holders.len().min(if all { usize::MAX } else { LISTED }));
    let (mut rows, mut was_detailed) = (Vec::new(), true);
    for (at, holder) in listed.iter().enumerate() {
        let matters = at < DETAILED && holder.retained_bytes >= found.in_use_bytes / 1000;
        let is_detailed = holder.retained_bytes > 0 && (all || matters);
        if is_detailed || was_detailed {
            rows.push(vec![String::new()]);
        }
        was_detailed = is_detailed;
        rows.push(vec![size(holder.retained_bytes), title(holder)]);
        let details = is_detailed.then(|| details(holder)).into_iter().flatten();
        rows.extend(details.map(|line| vec![String::new(), format!("  {line}")]));
    }
    if !rest.is_empty() {
        let bytes = rest.iter().map(|holder| holder.retained_bytes).sum();
        rows.push(vec![size(bytes), format!("{} more, which --all lists", rest.len())]);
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
pub fn markup(holders: &[Holder]) -> Markup {
    let row = |holder: &Holder| {
        let aside = holder.asides().into_iter().chain((holder.retained_bytes > 0).then(|| remedy(holder, "%vram ")));
        let what =
            html! { (code(&holder.path)) br; span style=(FAINT) { (prose(&aside.collect::<Vec<_>>().join(" · "))) } };
        (size(holder.retained_bytes), what)
    };
    figures(holders.iter().map(row))
}

fn title(holder: &Holder) -> String {
    let asides = holder.asides();
    if asides.is_empty() { holder.path.clone() } else { format!("{}  ({})", holder.path, asides.join(", ")) }
}

fn details(holder: &Holder) -> Vec<String> {
    let shapes: Vec<_> = holder.shapes.iter().map(ToString::to_string).collect();
    let tensors =
        (holder.tensor_count > 0).then(|| format!("{}: {}", count(holder.tensor_count, "tensor"), shapes.join(", ")));
    let part = |part: &Part| format!("{} in {}", size(part.size_bytes), part.path);
    let parts = holder.parts.iter().filter(|_| holder.parts.len() > 1).take(4).map(part);
    let prevention = holder.prevention.iter().map(|line| format!("To prevent it: {line}"));
    tensors.into_iter().chain(parts).chain(holder.why.clone()).chain([remedy(holder, "")]).chain(prevention).collect()
}

/// How a list shows a holder.
pub trait HolderText {
    /// Libraries keep a few tiny arrays of their own, which a short list leaves out.
    fn is_tiny(&self) -> bool;
    /// What it shares, and how it has grown.
    fn asides(&self) -> Vec<String>;
}

impl HolderText for Holder {
    fn is_tiny(&self) -> bool {
        self.reachable_bytes < 4096
    }

    fn asides(&self) -> Vec<String> {
        let shared = self.reachable_bytes.saturating_sub(self.retained_bytes);
        let shared = (shared > 0).then(|| format!("shares {}", text::size(shared)));
        let growth = self.growth_bytes.filter(|bytes| *bytes != 0);
        shared.into_iter().chain(growth.map(|bytes| format!("{} since the last search", text::change(bytes)))).collect()
    }
}
