//! What `%vram` shows: the ledger, the holders, the largest cells and a small map.

use maud::{Markup, html};
use vramscope_analysis::{advice::FrontEnd, ledger::cell};
use vramscope_protocol::{
    event::EventKind,
    finding::Finding,
    holder::Holders,
    ledger::{Ledger, Row},
    map::{Map, Segment},
    text::maybe_size,
};

use crate::{
    columns,
    event::{CellText, EventText},
    finding,
    headline::Headline,
    holders,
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
    fn headline(&self) -> Headline {
        Headline::of_search(&self.ledgers, &self.holders)
    }

    fn segments(&self, ledger: &Ledger) -> &[Segment] {
        self.map.devices.iter().find(|part| part.uuid == ledger.uuid).map_or(&[], |part| &part.segments)
    }

    /// Each cell's change, and its name with its peak.
    fn cells(&self, ledger: &Ledger) -> Vec<(String, String)> {
        let ranked = cell::ranked(self.events.iter(), &ledger.uuid).into_iter().take(CELLS);
        ranked.map(|(cell, memory)| (memory.change(), format!("{}, peak {}", cell.label(), memory.peak()))).collect()
    }

    pub fn lines(&self, front_end: &FrontEnd) -> Vec<String> {
        let mut lines = self.headline().lines(front_end);
        lines.extend(self.ledgers.iter().find_map(|ledger| ledger.unknown_reason.clone()));
        lines.extend(self.ledgers.iter().filter_map(|ledger| Some(ledger.excess.as_ref()?.reason.clone())));
        lines.extend(self.ledgers.iter().filter_map(crate::ledger::swapped_sentence));
        lines.extend(self.leaks.iter().flat_map(|leak| finding::lines(leak, &[], front_end)));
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

    pub fn markup(&self, front_end: &FrontEnd) -> Markup {
        let most = if self.all { usize::MAX } else { holders::LISTED };
        let (listed, rest) = holders::fold(&self.holders.holders, most, self.all);
        html! {
            @for (at, line) in self.headline().lines(front_end).iter().enumerate() {
                div style=[(at == 0).then_some("font-size:1.15em;font-weight:600")] { (prose(line)) }
            }
            @for leak in &self.leaks { (finding::markup(leak, &[], front_end)) }
            @for ledger in &self.ledgers {
                (section(&format!("GPU {}: {}", ledger.device, maybe_size(ledger.total_bytes))))
                (bar(Row::ALL.into_iter().filter_map(|row| Some((row, ledger.row(row)?))), "height:14px;border-radius:4px"))
                (legend(Row::ALL.into_iter().map(|row| (row, maybe_size(ledger.row(row))))))
                @if let Some(why) = &ledger.unknown_reason { div style=(FAINT) { (prose(why)) } }
                @if let Some(text) = crate::ledger::swapped_sentence(ledger) { div style=(FAINT) { (text) } }
                @if let Some(excess) = &ledger.excess { div style=(FAINT) { (prose(&excess.reason)) } }
            }
            @if !listed.is_empty() { (section("Holders")) (holders::markup(listed.iter().copied(), self.all)) }
            @if !rest.is_empty() { div style=(FAINT) { (holders::describe_folded(&rest)) (prose(", which `%vram --all` lists")) } }
            @if let Some(text) = holders::how_to_delete(&listed, self.all) { div style=(FAINT) { (text) } }
            @if !self.holders.lines.is_empty() { (section("By the line that allocated it")) (holders::line_markup(&self.holders.lines, holders::LISTED)) }
            @if let Some(why) = &self.holders.incomplete { div style=(FAINT) { "The search ended early. " (why) } }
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
