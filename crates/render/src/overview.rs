//! What `%vram` shows: the ledger, the holders, the largest cells and a small map.

use maud::{Markup, html};
use vramscope_analysis::ledger::cell;
use vramscope_protocol::{
    action_kind::ActionKind,
    event::EventKind,
    finding::Finding,
    holder::Holders,
    ledger::{Ledger, Row},
    map::{Map, Segment},
    text::{maybe_size, size},
};

use crate::{
    columns,
    event::{CellText, EventText},
    finding, holders,
    html::{FAINT, bar, figures, legend, prose, section},
    ledger::RowStyle,
    sketch,
};

const CELLS: usize = 5;

pub struct Overview {
    /// With none, the holders are those of the `cpu` device.
    pub ledgers: Vec<Ledger>,
    pub holders: Holders,
    pub map: Map,
    pub events: Vec<EventKind>,
    pub leaks: Vec<Finding>,
    /// List every holder.
    pub all: bool,
}

impl Overview {
    fn headline(&self) -> String {
        let total = size(self.ledgers.iter().map(Ledger::known_bytes).sum());
        let holds = match self.ledgers.iter().all(|ledger| ledger.total_bytes.is_some()) {
            _ if self.ledgers.is_empty() => {
                format!("Holds {} in CPU tensors and arrays.", size(self.holders.in_use_bytes))
            }
            true => format!("Holds {total}."),
            false => format!("Holds at least {total}."),
        };
        let reclaim = self.holders.offer(ActionKind::Reclaim).filter(|bytes| *bytes > 0);
        let reclaim = reclaim.map(|bytes| format!("`%vram reclaim` frees {} without losing a variable.", size(bytes)));
        let part = holders::least_loss(&self.holders).map(|(sentence, _)| sentence);
        [holds].into_iter().chain(reclaim).chain(part).collect::<Vec<_>>().join(" ")
    }

    fn segments(&self, ledger: &Ledger) -> &[Segment] {
        self.map.devices.iter().find(|part| part.uuid == ledger.uuid).map_or(&[], |part| &part.segments)
    }

    /// Each cell's change, and its name with its peak.
    fn cells(&self, ledger: &Ledger) -> Vec<(String, String)> {
        let ranked = cell::ranked(self.events.iter(), &ledger.uuid).into_iter().take(CELLS);
        ranked.map(|(cell, memory)| (memory.change(), format!("{}, peak {}", cell.label(), memory.peak()))).collect()
    }

    pub fn lines(&self) -> Vec<String> {
        let mut lines = vec![self.headline()];
        lines.extend(self.ledgers.iter().find_map(|ledger| ledger.unknown_reason.clone()));
        lines.extend(self.ledgers.iter().filter_map(|ledger| Some(ledger.excess.as_ref()?.reason.clone())));
        lines.extend(self.leaks.iter().flat_map(|leak| finding::lines(leak, &[])));
        let heads = ["GPU", "Total"].into_iter().chain(Row::ALL.map(Row::label)).map(Into::into).collect();
        let row = |ledger: &Ledger| {
            let figures = [ledger.total_bytes].into_iter().chain(Row::ALL.map(|row| ledger.row(row))).map(maybe_size);
            [ledger.device.to_string()].into_iter().chain(figures).collect()
        };
        let table = self.ledgers.first().map(|_| heads).into_iter().chain(self.ledgers.iter().map(row));
        lines.extend(columns(table, &[0, 1, 2, 3, 4, 5, 6]).into_iter().chain(holders::lines(&self.holders, self.all)));
        for ledger in &self.ledgers {
            let cells = columns(self.cells(ledger).into_iter().map(|(change, what)| vec![change, what]), &[0]);
            let map = Some(self.segments(ledger)).filter(|all| !all.is_empty()).map_or(Vec::new(), sketch::lines);
            for (title, part) in [("Cells", cells), ("Segments", map)].into_iter().filter(|part| !part.1.is_empty()) {
                lines.extend([String::new(), format!("{title} on GPU {}:", ledger.device)].into_iter().chain(part));
            }
        }
        lines
    }

    pub fn markup(&self) -> Markup {
        let most = if self.all { usize::MAX } else { holders::LISTED };
        let (listed, rest) = holders::fold(&self.holders.holders, most, self.all);
        html! {
            div style="font-size:1.15em;font-weight:600" { (prose(&self.headline())) }
            @for leak in &self.leaks { (finding::markup(leak, &[])) }
            @for ledger in &self.ledgers {
                (section(&format!("GPU {}: {}", ledger.device, maybe_size(ledger.total_bytes))))
                (bar(Row::ALL.into_iter().filter_map(|row| Some((row, ledger.row(row)?))), "height:14px;border-radius:4px"))
                (legend(Row::ALL.into_iter().map(|row| (row, maybe_size(ledger.row(row))))))
                @if let Some(why) = &ledger.unknown_reason { div style=(FAINT) { (prose(why)) } }
                @if let Some(excess) = &ledger.excess { div style=(FAINT) { (prose(&excess.reason)) } }
            }
            @if !listed.is_empty() { (section("Holders")) (holders::markup(listed)) }
            @if !rest.is_empty() { div style=(FAINT) { (holders::describe_folded(&rest)) (prose(", which `%vram --all` lists")) } }
            @if !self.holders.lines.is_empty() { (section("By the line that allocated it")) (holders::line_markup(&self.holders.lines, holders::LISTED)) }
            @if let Some(why) = &self.holders.incomplete { div style=(FAINT) { "The search stopped short. " (why) } }
            @for ledger in &self.ledgers {
                @let (cells, segments) = (self.cells(ledger), self.segments(ledger));
                @if !cells.is_empty() {
                    (section(&format!("Cells on GPU {}", ledger.device)))
                    (figures(cells.into_iter().map(|(change, what)| (change, html! { (what) }))))
                }
                @if !segments.is_empty() { (section(&format!("Segments on GPU {}", ledger.device))) (sketch::markup(segments)) }
            }
        }
    }
}
