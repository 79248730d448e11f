//! Lays a pool's segments out and paints them. Every row has a column's width and a height by its size, so that within
//! a pool area is memory.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use vramscope_analysis::ledger::segments::AllocatorRules;
use vramscope_protocol::{ledger::Row, map::Segment};
use vramscope_render::ledger::RowStyle;

use super::Spot;

/// In CSS pixels: the height that an average row should have, and the narrowest column.
const READABLE_ROW: f64 = 7.0;
const MIN_COLUMN: f64 = 40.0;
/// Between columns, in the canvas's pixels.
const GUTTER: f64 = 3.0;
const MAX_ZOOM: f64 = 1e6;
const FADED: u8 = 46;

/// An address, its bytes and its ledger row.
pub type Span = (u64, u64, Row);

/// Library, pool and stream.
pub type Key = (String, String, u64);

#[derive(Default, PartialEq)]
pub struct Group {
    /// Fullest first.
    pub rows: Vec<MapRow>,
    pub size_bytes: u64,
    pub largest_free_bytes: u64,
}

#[derive(PartialEq)]
pub struct MapRow {
    address: u64,
    size_bytes: u64,
    /// The bytes of the rows above.
    above: u64,
    spans: Vec<Span>,
    /// The blocks that have a line, by address.
    lines: Vec<(u64, Arc<str>)>,
}

pub fn groups(segments: &[Segment]) -> BTreeMap<Key, Arc<Group>> {
    let mut sorted: Vec<_> = segments.iter().filter(|segment| segment.size_bytes > 0).collect();
    sorted.sort_by_cached_key(|s| {
        (std::cmp::Reverse(u128::from(s.live_bytes()) * 1000 / u128::from(s.size_bytes)), s.address)
    });
    let mut groups: BTreeMap<Key, Group> = BTreeMap::new();
    for segment in sorted {
        let Segment { address, size_bytes, stream, .. } = *segment;
        let group = groups.entry((segment.library.clone(), segment.pool.clone(), stream)).or_default();
        let names: Vec<Arc<str>> = segment.lines.iter().map(|line| line.as_str().into()).collect();
        let lines =
            segment.blocks.iter().filter_map(|block| Some((block.address, names.get(block.line? as usize)?.clone())));
        group.rows.push(MapRow {
            address,
            size_bytes,
            above: group.size_bytes,
            spans: segment.spans(),
            lines: lines.collect(),
        });
        group.size_bytes += size_bytes;
        group.largest_free_bytes = group.largest_free_bytes.max(segment.largest_free_bytes());
    }
    groups.into_iter().map(|(key, group)| (key, Arc::new(group))).collect()
}

/// The visible part of one axis, as shares of the whole.
#[derive(Clone, Copy, PartialEq)]
pub struct Window {
    from: f64,
    pub zoom: f64,
}

impl Window {
    pub const WHOLE: Self = Self { from: 0.0, zoom: 1.0 };

    fn to_whole(self, shown: f64) -> f64 {
        self.from + shown / self.zoom
    }

    fn to_shown(self, whole: f64) -> f64 {
        (whole - self.from) * self.zoom
    }

    pub fn moved(self, by: f64) -> Self {
        Self { from: (self.from - by / self.zoom).clamp(0.0, 1.0 - 1.0 / self.zoom), ..self }
    }

    pub fn zoomed(self, factor: f64, around: f64) -> Self {
        let zoom = (self.zoom * factor).clamp(1.0, MAX_ZOOM);
        Self { from: self.to_whole(around) - around / zoom, zoom }.moved(0.0)
    }
}

/// How a group is shown: its rows run down one column and on into the next, and both axes can be zoomed.
#[derive(Clone, Copy, PartialEq)]
pub struct Lens {
    pub across: Window,
    pub down: Window,
    pub columns: f64,
}

impl Group {
    /// As many columns as make its rows thick enough to tell apart, in a canvas of this many CSS pixels.
    pub fn columns(&self, (width, height): Spot, zoom: f64) -> f64 {
        (self.rows.len() as f64 * READABLE_ROW / height / zoom).ceil().min((width / MIN_COLUMN).floor()).max(1.0)
    }

    /// The span at a spot, the size of its segment, and the line that allocated it.
    pub fn span_at(&self, lens: Lens, (x, y): Spot) -> Option<(Span, u64, Option<String>)> {
        let column = (x * lens.columns).floor().min(lens.columns - 1.0);
        let bytes_above = lens.down.to_whole((column + y) / lens.columns) * self.size_bytes as f64;
        let row = self.rows[..self.rows.partition_point(|row| row.above as f64 <= bytes_above)].last()?;
        let address = row.address + (lens.across.to_whole(x * lens.columns - column) * row.size_bytes as f64) as u64;
        let span = *row.spans[..row.spans.partition_point(|span| span.0 <= address)].last()?;
        let line = row.lines.iter().find(|(address, _)| *address == span.0).map(|(_, line)| line.to_string());
        Some((span, row.size_bytes, line))
    }

    /// The picture as RGBA, `width` by `height` of the canvas's own pixels. Blocks that are not `lit` fade.
    ///
    /// A call to the canvas for each of 100,000 blocks would take several frames, so the pixels are set here.
    pub fn draw(&self, (width, height): Spot, lens: Lens, lit: Option<&HashSet<u64>>) -> Vec<[u8; 4]> {
        let mut picture = vec![[0; 4]; (width * height) as usize];
        let pitch = (width + GUTTER) / lens.columns;
        let mut strip = vec![[0; 4]; (pitch - GUTTER).round().clamp(1.0, width) as usize];
        for row in &self.rows {
            // Whole pixels keep edges sharp. Of rows thinner than one, the first that crosses it is drawn.
            let edge = |bytes: u64| {
                (lens.down.to_shown(bytes as f64 / self.size_bytes as f64) * lens.columns * height).round()
            };
            let from = edge(row.above).max(0.0);
            let to = edge(row.above + row.size_bytes).min(lens.columns * height);
            if from >= to {
                continue;
            }
            row.paint(&mut strip, lens.across, lit);
            for column in ((from / height) as u32..(to / height).ceil() as u32).map(f64::from) {
                let top = (from - column * height).max(0.0);
                let bottom = (to - column * height).min(height);
                let origin = ((column * pitch).round() as usize).min(width as usize - strip.len());
                for y in top as usize..bottom as usize - usize::from(bottom - top >= 3.0) {
                    picture[y * width as usize + origin..][..strip.len()].copy_from_slice(&strip);
                }
            }
        }
        picture
    }
}

impl MapRow {
    fn paint(&self, strip: &mut [[u8; 4]], across: Window, lit: Option<&HashSet<u64>>) {
        let width = strip.len();
        let edge =
            |at: u64| (across.to_shown((at - self.address) as f64 / self.size_bytes as f64) * width as f64).round();
        strip.fill([0; 4]);
        let mut claimed = 0;
        let first = self.spans.partition_point(|(address, bytes, _)| edge(address + bytes) < 0.0);
        for (address, bytes, kind) in self.spans[first..].iter().take_while(|span| edge(span.0) <= width as f64) {
            let left = (edge(*address) as usize).min(width - 1);
            let right = (edge(address + bytes) as usize).min(width);
            let gap = usize::from(right >= left + 4 && right < width);
            // A small block that pins a large segment is the very thing to see, so it gets a pixel, and keeps it.
            let (left, right) = (left.max(claimed), (right - gap).max(left + usize::from(*kind == Row::InUse)));
            if left < right {
                let [red, green, blue] = kind.colour();
                let is_lit = lit.is_none_or(|lit| lit.contains(address));
                strip[left..right].fill([red, green, blue, if is_lit { u8::MAX } else { FADED }]);
                claimed = if *kind == Row::InUse && is_lit { right } else { claimed };
            }
        }
    }
}
