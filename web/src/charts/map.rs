//! The fragmentation map: one row for each segment, grouped by pool and stream.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use leptos::prelude::*;
use vramscope_protocol::{
    holder::Holders,
    holder_id::HolderId,
    ledger::Row,
    map::Segment,
    text::{count, size},
};
use wasm_bindgen::Clamped;
use web_sys::ImageData;

use super::{
    Gesture, Spot, Surface, beside, named_swatch,
    pools::{Group, Key, Lens, Window, groups},
    prepare,
};
use crate::store::store;

/// In CSS pixels: the height that the groups share, the least that one gets, and the most that a row does.
const SHARED_HEIGHT: f64 = 270.0;
const MIN_GROUP_HEIGHT: f64 = 18.0;
const MAX_ROW_HEIGHT: f64 = 30.0;
/// Groups that are shown before "Show all".
const FIRST_GROUPS: usize = 8;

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
        found.holders.get(at).map(|holder| (holder.id.clone(), holder.name.clone()))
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
    [Some(vramscope_render::ledger::library_label(library).to_owned()), pool, stream]
        .into_iter()
        .flatten()
        .collect::<Vec<_>>()
        .join(" · ")
}

#[component]
fn GroupMap(
    title: String,
    group: Memo<Arc<Group>>,
    total: Memo<u64>,
    lit: Memo<Option<HashSet<u64>>>,
    /// The id and the name of the holder of the block at an address.
    holder_of: impl Fn(u64) -> Option<(HolderId, String)> + Copy + Send + Sync + 'static,
) -> impl IntoView {
    let store = store();
    let canvas = NodeRef::<leptos::html::Canvas>::new();
    let pointer = RwSignal::new(None);
    let windows = RwSignal::new((Window::WHOLE, Window::WHOLE));
    let height = Memo::new(move |_| {
        let (group, total) = (group.read(), total.get().max(1));
        let fair = SHARED_HEIGHT * (group.size_bytes as f64 / total as f64).sqrt();
        fair.min(MAX_ROW_HEIGHT * group.rows.len() as f64).max(MIN_GROUP_HEIGHT).round()
    });
    let lens = move || {
        let (across, down) = windows.get();
        let width = canvas.get().map_or(0, |canvas| canvas.client_width());
        Lens { across, down, columns: group.read().columns((width.into(), height.get()), down.zoom) }
    };
    Effect::new(move || {
        // Set here, so that the canvas has its new height before it is measured.
        canvas.get().map(|canvas| canvas.set_attribute("style", &format!("height:{}px", height.get())));
        if let Some((canvas, context)) = prepare(store, canvas) {
            let picture =
                group.read().draw((canvas.width().into(), canvas.height().into()), lens(), lit.read().as_ref());
            let image = ImageData::new_with_u8_clamped_array(Clamped(picture.as_flattened()), canvas.width());
            let _ = image.and_then(|image| context.put_image_data(&image, 0.0, 0.0));
        }
    });
    let span_at = move |spot: Spot| group.read().span_at(lens(), spot);
    let on_gesture = move |gesture| {
        let Lens { across: x, down: y, columns } = untrack(lens);
        windows.set(match gesture {
            // Rows are spread until they fill one column, and only then stretched.
            Gesture::Zoom(factor, (across, down)) if x.zoom == 1.0 && (columns > 1.0 || factor < 1.0) => {
                (x, y.zoomed(factor, ((across * columns).floor() + down) / columns))
            }
            Gesture::Zoom(factor, (across, _)) => (x.zoomed(factor, across), y),
            Gesture::Pan((across, down)) if columns > 1.0 => (x, y.moved(across + down / columns)),
            Gesture::Pan((across, down)) => (x.moved(across), y.moved(down)),
            Gesture::Reset => (Window::WHOLE, Window::WHOLE),
            Gesture::Click(spot) => {
                let holder = untrack(|| span_at(spot).and_then(|((address, ..), ..)| holder_of(address)));
                return store.route.update(|route| {
                    route.holder = holder.map(|(id, _)| id).filter(|id| route.holder.as_ref() != Some(id))
                });
            }
        });
    };
    let tooltip = move || {
        let spot = pointer.get()?;
        let ((address, bytes, row), segment_bytes, line) = span_at(spot)?;
        let holder =
            holder_of(address).filter(|_| row == Row::InUse).map(|(_, path)| view! { <p><code>{path}</code></p> });
        Some(view! {
            <div class="tooltip" style=beside(spot)>
                <p class="title">{named_swatch(row)}<b>{size(bytes)}</b></p>
                {holder}
                {line.map(|line| view! { <p><code>{line}</code></p> })}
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
