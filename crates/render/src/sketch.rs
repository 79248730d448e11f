//! A small fragmentation map: the segments that strand most, one to a row.

use maud::{Markup, html};
use vramscope_analysis::ledger::segments::AllocatorRules;
use vramscope_protocol::{
    ledger::Row,
    map::Segment,
    text::{count, size},
};

use crate::{
    columns,
    html::{FAINT, bar},
    ledger::RowStyle,
};

const ROWS: usize = 10;
const TEXT_CELLS: usize = 56;
const HTML_CELLS: usize = 200;
/// By ledger row.
const GLYPHS: [char; 5] = ['█', '·', '░', '▒', ' '];

/// The segments to show, and a remark on the rest.
pub fn chosen(segments: &[Segment], most: usize) -> (Vec<&Segment>, Option<String>) {
    let mut shown: Vec<_> = segments.iter().filter(|segment| segment.size_bytes > 0).collect();
    shown.sort_by_cached_key(|segment| std::cmp::Reverse((segment.stranded_bytes(), segment.size_bytes)));
    let rest = shown.split_off(most.min(shown.len()));
    let bytes = size(rest.iter().map(|segment| segment.size_bytes).sum());
    (shown, rest.first().map(|_| format!("{bytes} in {}", count(rest.len(), "more segment"))))
}

/// A segment in equal cells. A live block always gets one, since a small one may pin all the rest.
pub fn cells(segment: &Segment, width: usize) -> Vec<Row> {
    let mut cells = vec![Row::Cached; width];
    let place =
        |address: u64| address.saturating_sub(segment.address) as f64 / segment.size_bytes as f64 * width as f64;
    for (address, bytes, row) in segment.spans() {
        let touched = cells.iter_mut().take(place(address + bytes).ceil() as usize).skip(place(address) as usize);
        for cell in touched.filter(|cell| **cell != Row::InUse) {
            *cell = row;
        }
    }
    cells
}

pub fn lines(segments: &[Segment]) -> Vec<String> {
    let (shown, rest) = chosen(segments, ROWS);
    let row = |segment: &&Segment| {
        let picture = cells(segment, TEXT_CELLS).into_iter().map(|row| GLYPHS[row as usize]).collect();
        vec![size(segment.size_bytes), picture, crate::ledger::library_label(&segment.library).to_owned()]
    };
    let key = Row::ALL[..4].iter().map(|row| format!("{} {}", GLYPHS[*row as usize], row.label().to_lowercase()));
    let key = key.chain(rest).collect::<Vec<_>>().join("   ");
    columns(shown.iter().map(row), &[0]).into_iter().chain([key]).collect()
}

pub fn markup(segments: &[Segment]) -> Markup {
    let (shown, rest) = chosen(segments, ROWS);
    html! {
        @for segment in shown {
            @let cells = cells(segment, HTML_CELLS);
            div style="display:flex;align-items:center;gap:12px;line-height:1.2" title=(crate::ledger::library_label(&segment.library)) {
                span style={ "width:78px;text-align:right;" (FAINT) } { (size(segment.size_bytes)) }
                (bar(cells.chunk_by(|a, b| a == b).map(|run| (run[0], run.len() as u64)), "flex:1;height:11px"))
            }
        }
        @if let Some(rest) = rest { div style={ "margin-left:90px;" (FAINT) } { "and " (rest) } }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tiny_block_that_pins_a_segment_shows() {
        let segment =
            Segment { address: 1 << 30, size_bytes: 1 << 28, ..Segment::default() }.with_live([(9 << 27, 512)]);
        assert_eq!(cells(&segment, 4), [Row::Stranded, Row::Stranded, Row::InUse, Row::Stranded]);
    }
}
