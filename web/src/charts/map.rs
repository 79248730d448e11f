//! The fragmentation map: one row for each segment, grouped by pool and stream.
//!
//! Every row has the full width and a height by its size, so that within a group area is memory.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use leptos::prelude::*;
use vramscope_model::{
    holder::Holders,
    ledger::Row,
    map::Segment,
    text::{count, size},
};
use web_sys::CanvasRenderingContext2d;

use super::{Gesture, Spot, Surface, beside, colour, css, prepare};
use crate::store::store;

/// In CSS pixels: the height that the groups share, the least that one gets, and the most that a row does.
const SHARED_HEIGHT: f64 = 330.0;
const MIN_GROUP_HEIGHT: f64 = 14.0;
const MAX_ROW_HEIGHT: f64 = 30.0;
/// Groups that are shown before "Show all".
const FIRST_GROUPS: usize = 8;
const MAX_ZOOM: f64 = 1e6;

/// Library, pool and stream.
type Key = (String, String, u64);

#[derive(Default, PartialEq)]
struct Group {
    /// Fullest first.
    rows: Vec<MapRow>,
    size_bytes: u64,
    largest_free_bytes: u64,
}

#[derive(PartialEq)]
struct MapRow {
    address: u64,
    size_bytes: u64,
    /// The bytes of the rows above.
    above: u64,
    spans: Vec<(u64, u64, Row)>,
}

fn groups(segments: &[Segment]) -> BTreeMap<Key, Arc<Group>> {
    let mut sorted: Vec<_> = segments.iter().filter(|segment| segment.size_bytes > 0).collect();
    sorted.sort_by_cached_key(|s| {
        (std::cmp::Reverse(u128::from(s.live_bytes()) * 1000 / u128::from(s.size_bytes)), s.address)
    });
    let mut groups: BTreeMap<Key, Group> = BTreeMap::new();
    for segment in sorted {
        let Segment { address, size_bytes, stream, .. } = *segment;
        let group = groups.entry((segment.library.clone(), segment.pool.clone(), stream)).or_default();
        group.rows.push(MapRow { address, size_bytes, above: group.size_bytes, spans: segment.spans() });
        group.size_bytes += size_bytes;
        group.largest_free_bytes = group.largest_free_bytes.max(segment.largest_free_bytes());
    }
    groups.into_iter().map(|(key, group)| (key, Arc::new(group))).collect()
}

/// The visible part of one axis, as shares of the whole.
#[derive(Clone, Copy, PartialEq)]
struct Window {
    from: f64,
    zoom: f64,
}

impl Window {
    const WHOLE: Self = Self { from: 0.0, zoom: 1.0 };

    fn to_whole(self, shown: f64) -> f64 {
        self.from + shown / self.zoom
    }

    fn to_shown(self, whole: f64) -> f64 {
        (whole - self.from) * self.zoom
    }

    fn moved(self, by: f64) -> Self {
        Self { from: (self.from - by / self.zoom).clamp(0.0, 1.0 - 1.0 / self.zoom), ..self }
    }

    fn zoomed(self, factor: f64, around: f64) -> Self {
        let zoom = (self.zoom * factor).clamp(1.0, MAX_ZOOM);
        Self { from: self.to_whole(around) - around / zoom, zoom }.moved(0.0)
    }
}

impl Group {
    fn row_at(&self, share: f64) -> Option<&MapRow> {
        self.rows[..self.rows.partition_point(|row| row.above as f64 <= share * self.size_bytes as f64)].last()
    }

    fn draw(
        &self,
        context: &CanvasRenderingContext2d,
        (width, height): Spot,
        (x, y): (Window, Window),
        lit: Option<&HashSet<u64>>,
    ) {
        let styles = Row::ALL.map(|row| css(colour(row)));
        let mut brush = None;
        for row in &self.rows {
            let edge = |bytes: u64| y.to_shown(bytes as f64 / self.size_bytes as f64) * height;
            // Whole pixels keep edges sharp. Of rows thinner than one, the first that crosses it is drawn.
            let (top, bottom) = (edge(row.above).round(), edge(row.above + row.size_bytes).round());
            if top == bottom || bottom < 0.0 || top > height {
                continue;
            }
            let thickness = bottom - top - f64::from(bottom - top >= 4.0);
            for (address, bytes, kind) in &row.spans {
                let edge = |at: u64| (x.to_shown((at - row.address) as f64 / row.size_bytes as f64) * width).round();
                let (left, right) = (edge(*address).max(-2.0), edge(address + bytes).min(width + 2.0));
                let is_lit = lit.is_none_or(|lit| lit.contains(address));
                // A small block that pins a large segment is the very thing to see, so it gets a pixel.
                let length = (right - left - f64::from(right - left >= 6.0)).max(f64::from(*kind == Row::InUse));
                if right < 0.0 || left > width || length <= 0.0 {
                    continue;
                }
                if brush.replace((*kind, is_lit)) != Some((*kind, is_lit)) {
                    context.set_fill_style_str(&styles[*kind as usize]);
                    context.set_global_alpha(if is_lit { 1.0 } else { 0.18 });
                }
                let left = if right == left { left.min(width - 1.0) } else { left };
                context.fill_rect(left, top, length, thickness);
            }
        }
    }
}

#[component]
pub fn FragmentationMap(segments: Memo<Arc<Vec<Segment>>>, holders: Memo<Option<Arc<Holders>>>) -> impl IntoView {
    let store = store();
    let all = Memo::new(move |_| groups(&segments.read()));
    let show_all = RwSignal::new(false);
    let keys = move || {
        let mut keys: Vec<_> =
            all.read().iter().map(|(key, group)| (std::cmp::Reverse(group.size_bytes), key.clone())).collect();
        keys.sort();
        keys.into_iter()
            .map(|(_, key)| key)
            .take(if show_all.get() { usize::MAX } else { FIRST_GROUPS })
            .collect::<Vec<_>>()
    };
    let total = Memo::new(move |_| all.read().values().map(|group| group.size_bytes).sum::<u64>());
    let owners = Memo::new(move |_| {
        let holders = holders.read();
        let listed = holders.iter().flat_map(|found| found.holders.iter().enumerate());
        listed
            .flat_map(|(at, holder)| holder.blocks.iter().map(move |address| (*address, at)))
            .collect::<HashMap<_, _>>()
    });
    let selected = Memo::new(move |_| store.route.read().holder.clone());
    let lit = Memo::new(move |_| {
        let (id, found) = (selected.get()?, holders.get()?);
        let its = found.holders.iter().filter(|holder| holder.id == id || holder.shared_by.contains(&id));
        Some(its.flat_map(|holder| &holder.blocks).copied().collect::<HashSet<u64>>())
            .filter(|blocks| !blocks.is_empty())
    });
    let holder_of = move |address: u64| {
        let (at, found) = (*owners.read().get(&address)?, holders.get()?);
        found.holders.get(at).map(|holder| (holder.id.clone(), holder.path.clone()))
    };
    let group_view = move |key: Key| {
        let title = title(&key);
        let group = Memo::new(move |_| all.read().get(&key).cloned().unwrap_or_default());
        view! { <GroupMap title group total lit holder_of /> }
    };
    let hidden = move || all.read().len().saturating_sub(FIRST_GROUPS) * usize::from(!show_all.get());
    view! {
        <For each=keys key=Clone::clone children=group_view />
        <Show when=move || hidden() != 0>
            <button class="link" on:click=move |_| show_all.set(true)>{move || format!("Show {}", count(hidden(), "more pool"))}</button>
        </Show>
    }
}

fn title((library, pool, stream): &Key) -> String {
    let pool = (!pool.is_empty()).then(|| format!("{pool} blocks"));
    let stream = (*stream != 0).then(|| format!("stream {stream:#x}"));
    [Some(library.clone()), pool, stream].into_iter().flatten().collect::<Vec<_>>().join(" · ")
}

#[component]
fn GroupMap(
    title: String,
    group: Memo<Arc<Group>>,
    total: Memo<u64>,
    lit: Memo<Option<HashSet<u64>>>,
    /// The id and the path of the holder of the block at an address.
    holder_of: impl Fn(u64) -> Option<(String, String)> + Copy + Send + Sync + 'static,
) -> impl IntoView {
    let (store, canvas, pointer) = (store(), NodeRef::new(), RwSignal::new(None));
    let windows = RwSignal::new((Window::WHOLE, Window::WHOLE));
    let height = Memo::new(move |_| {
        let (group, total) = (group.read(), total.get().max(1));
        let fair = SHARED_HEIGHT * (group.size_bytes as f64 / total as f64).sqrt();
        fair.min(MAX_ROW_HEIGHT * group.rows.len() as f64).max(MIN_GROUP_HEIGHT).round()
    });
    Effect::new(move || {
        // Set here, so that the canvas has its new height before it is measured.
        canvas.get().map(|canvas: web_sys::HtmlCanvasElement| {
            canvas.set_attribute("style", &format!("height:{}px", height.get()))
        });
        if let Some((canvas, context)) = prepare(store, canvas) {
            group.read().draw(
                &context,
                (canvas.width().into(), canvas.height().into()),
                windows.get(),
                lit.read().as_ref(),
            );
        }
    });
    // The span under a spot, and the size of its segment.
    let span_at = move |(across, down): Spot| {
        let ((x, y), group) = (windows.get(), group.get());
        let row = group.row_at(y.to_whole(down))?;
        let address = row.address + (x.to_whole(across) * row.size_bytes as f64) as u64;
        Some((*row.spans[..row.spans.partition_point(|span| span.0 <= address)].last()?, row.size_bytes))
    };
    let on_gesture = move |gesture| {
        let (x, y) = windows.get_untracked();
        windows.set(match gesture {
            // Rows are spread until they can be read, and only then stretched.
            Gesture::Zoom(factor, (across, down)) => {
                let share = untrack(|| span_at((across, down)))
                    .map_or(1.0, |(_, bytes)| bytes as f64 / group.read_untracked().size_bytes as f64);
                let is_thin =
                    share * y.zoom * height.get_untracked() < MAX_ROW_HEIGHT.min(height.get_untracked()) / 2.0;
                let is_vertical = if factor > 1.0 { is_thin } else { x.zoom == 1.0 };
                if is_vertical { (x, y.zoomed(factor, down)) } else { (x.zoomed(factor, across), y) }
            }
            Gesture::Pan((across, down)) => (x.moved(across), y.moved(down)),
            Gesture::Reset => (Window::WHOLE, Window::WHOLE),
            Gesture::Click(spot) => {
                let holder = untrack(|| span_at(spot).and_then(|((address, ..), _)| holder_of(address)));
                return store.route.update(|route| {
                    route.holder = holder.map(|(id, _)| id).filter(|id| route.holder.as_ref() != Some(id))
                });
            }
        });
    };
    let tooltip = move || {
        let spot = pointer.get()?;
        let ((address, bytes, row), segment_bytes) = span_at(spot)?;
        let holder =
            holder_of(address).filter(|_| row == Row::InUse).map(|(_, path)| view! { <p><code>{path}</code></p> });
        Some(view! {
            <div class="tooltip" style=beside(spot)>
                <p class="title"><i class="swatch" style:background=css(colour(row)) />{row.label()}<b>{size(bytes)}</b></p>
                {holder}
                <p class="aside">{format!("In a segment of {}", size(segment_bytes))}</p>
            </div>
        })
    };
    let facts = move || {
        let group = group.read();
        let fits = (group.largest_free_bytes > 0)
            .then(|| format!(" · largest request that fits: {}", size(group.largest_free_bytes)));
        format!("{} in {}{}", size(group.size_bytes), count(group.rows.len(), "segment"), fits.unwrap_or_default())
    };
    let label = format!("The segments of {title}");
    view! {
        <div class="pool">
            <p><b>{title}</b><span>{facts}</span></p>
            <div class="plot"><Surface canvas label pointer on_gesture />{tooltip}</div>
        </div>
    }
}
