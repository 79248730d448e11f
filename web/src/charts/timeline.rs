//! A live or recorded subject's memory over time, with marks for cells, actions and errors.

use std::mem::discriminant;

use leptos::prelude::*;
use vramscope_analysis::actions::ActionInfo;
use vramscope_protocol::{
    Time,
    event::{Event, EventKind},
    past::Logged,
    timeline::{Subject, thin},
};
use vramscope_render::{
    event::{CellText, EventText},
    finding::FindingText,
    lanes::{Bar, bars},
};

use super::{
    Gesture, percent,
    phases::phase_bar,
    plot::{Frame, Plot},
};
use crate::{
    lab::Sidebar,
    route::FITTED_SECONDS,
    store::{Connection, store},
};

/// With no zoom chosen, a live chart shows what there is, within these many seconds.
const DEFAULT_SPAN: (f64, f64) = (30.0, FITTED_SECONDS);

const ZOOM_LIMITS: (f64, f64) = (2.0, 31.0 * 86400.0);
/// More marks than this would be a smear. The latest are kept.
const MAX_MARKS: usize = 150;
/// Of two marks of a kind that are closer than this, only the later has its label.
const LABEL_PIXELS: f64 = 90.0;
/// Past this share of the width, a label would not fit to the right of its mark.
const LATE_SHARE: f64 = 0.88;

/// `log` is the process's, and tells which actions were limited to one device.
#[component]
pub fn TimelineChart(
    subject: Subject,
    label: &'static str,
    #[prop(optional)] log: RwSignal<Vec<Logged>>,
) -> impl IntoView {
    let (store, width) = (store(), RwSignal::new(1000.0));
    let frame = Memo::new(move |_| {
        let host_state = store.host_state.read();
        let route = store.route.read();
        let now = store.now.get();
        let timeline = host_state.timelines.get(&subject);
        let (first, last) = store.player.range.get();
        let (fitted, last) = match store.connection.get() {
            Connection::Replay => ((last - first).max(1.0), last),
            _ => {
                // The charts on one screen share their span, so that they can be compared.
                let is_beside = |other: &Subject| {
                    other.process == subject.process && other.device.is_some() == subject.device.is_some()
                };
                let starts = host_state
                    .timelines
                    .iter()
                    .filter(|(other, _)| is_beside(other))
                    .filter_map(|(_, it)| it.0.first());
                (starts.map(|point| now - point.time).fold(DEFAULT_SPAN.0, f64::max).min(DEFAULT_SPAN.1), now)
            }
        };
        let end = route.end.unwrap_or(last);
        let span = route.span.map_or(fitted, |span| span.clamp(ZOOM_LIMITS.0, ZOOM_LIMITS.1));
        let points = timeline.map_or(Vec::new(), |t| thin(t.between(end - span, end), span / width.get()));
        // Otherwise the few mebibytes of an empty GPU would fill its chart.
        let whole =
            host_state.devices.iter().find(|device| subject == Subject { process: None, device: Some(device.device) });
        let least = whole.and_then(|device| device.total_bytes).unwrap_or(0) / 8;
        Frame::new((end - span, end), now, points, least)
    });

    let on_gesture = move |gesture| {
        let frame = frame.get_untracked();
        let is_replay = store.connection.get_untracked() == Connection::Replay;
        let latest = if is_replay { store.player.range.get_untracked().1 } else { store.now.get_untracked() };
        match (gesture, frame.after(gesture, ZOOM_LIMITS)) {
            (Gesture::Click((x, _)), _) if is_replay => store.player.pause_at(store, frame.time(x)),
            (Gesture::Click(_), _) => {}
            (_, view) => store.route.update(|route| {
                route.span = view.map(|(span, _)| span);
                route.end = view.map(|(_, end)| end).filter(|end| *end < latest);
            }),
        }
    };

    let uuid = Memo::new(move |_| {
        store
            .host_state
            .read()
            .devices
            .iter()
            .find(|one| Some(one.device) == subject.device)
            .map(|one| one.uuid.clone())
    });
    let is_for_other_gpu = move |event: &Event| {
        let (EventKind::Action { number: Some(number), .. }, Some(index)) = (&event.what, subject.device) else {
            return false;
        };
        let (id, log) = (format!("{}-{number}", event.process), log.read());
        let limit = log.iter().find(|entry| entry.id.as_ref() == Some(&id)).and_then(|entry| entry.device.as_ref());
        limit.is_some_and(|device| !device.names(index, uuid.read().as_deref().unwrap_or_default()))
    };
    let is_shown = move |frame: &Frame, event: &Event| {
        let is_in_frame = event.time >= frame.start && began(event) <= frame.end;
        Some(event.process) == subject.process && is_in_frame && !is_for_other_gpu(event)
    };
    let events = Memo::new(move |_| {
        let (host_state, frame) = (store.host_state.read(), frame.read());
        let marked =
            host_state.events.iter().rev().filter(|event| !event.what.is_frequent() && is_shown(&frame, event));
        marked.take(MAX_MARKS).cloned().collect::<Vec<_>>()
    });
    let caption = move |what: &EventKind| match uuid.read().as_ref().and_then(|uuid| what.cell_memory(uuid)) {
        Some(memory) => format!("{}: {}, peak {} in use", what.label(), memory.change(), memory.peak()),
        None => what.label(),
    };
    let marks = move || {
        let mark = move |event: Event| {
            let (time, kind) = (event.time, discriminant(&event.what));
            let is_covered = move || {
                let reach = frame.with(|frame| frame.end - frame.start) * LABEL_PIXELS / width.get();
                // A late label stands to the left of its mark, and so comes to meet this one.
                let reach = |next: &Event| if frame.read().share(next.time) > LATE_SHARE { 2.0 * reach } else { reach };
                let is_over = |next: &Event| {
                    discriminant(&next.what) == kind && next.time > time && next.time < time + reach(next)
                };
                events.read().iter().any(is_over)
            };
            mark(caption(&event.what), event, frame, is_covered)
        };
        view! { <For each=move || events.get() key=|event| (event.time.to_bits(), event.what.label()) children=mark /> }
    };
    let phases = move || {
        let (host_state, frame) = (store.host_state.read(), frame.read());
        let shown = host_state.events.iter().filter(|event| is_shown(&frame, event));
        let (spans, events): (Vec<_>, Vec<_>) = shown
            .filter_map(|event| match &event.what {
                EventKind::Phase { name, start, .. } => Some(((&**name, *start, event.time), event)),
                _ => None,
            })
            .unzip();
        let draw = |bar: &Bar| {
            phase_bar(&frame, bar, if bar.count == 1 { caption(&events[bar.first].what) } else { bar.label() })
        };
        bars(spans, (frame.end - frame.start) / width.get()).iter().map(draw).collect_view()
    };
    let ticks = |frame: &Frame, label_count| {
        let (step, ticks) =
            vramscope_render::axis::time_ticks(frame.start, frame.end, label_count, crate::local_time::zone_offset());
        ticks.into_iter().map(|time| (time, crate::local_time::clock(time, step))).collect()
    };
    let describe = move |frame: &Frame, time: Time| {
        let reach = (frame.end - frame.start) / 120.0;
        let near = |event: &&Event| (began(event) - reach..=event.time + reach).contains(&time);
        let title = if frame.now - time > 43200.0 {
            crate::local_time::moment(time)
        } else {
            crate::local_time::clock(time, 1.0)
        };
        let host_state = store.host_state.read();
        let here = host_state.events.iter().rev().filter(|event| is_shown(frame, event)).filter(near);
        let (phases, others): (Vec<_>, Vec<_>) = here.partition(|event| event.what.is_frequent());
        (title, others.into_iter().chain(phases).take(4).map(|event| caption(&event.what)).collect())
    };
    view! { <Plot frame width label is_marked=subject.process.is_some() on_gesture ticks describe>{phases}{marks()}</Plot> }
}

fn began(event: &Event) -> Time {
    event.what.start().unwrap_or(event.time)
}

fn mark<F: Fn() -> bool + Send + Sync + 'static>(
    caption: String,
    event: Event,
    frame: Memo<Frame>,
    is_covered: F,
) -> impl IntoView + use<F> {
    let (start, end, sidebar) = (began(&event), event.time, use_context::<Sidebar>());
    let left = move || frame.read().share(start);
    let right = move || frame.read().share(end);
    let (class, text) = match &event.what {
        EventKind::Cell { .. } => ("cell", event.what.label()),
        EventKind::Action { action, .. } => ("action", action.label().into()),
        EventKind::Rescue { .. } => ("action", "Rescued".into()),
        EventKind::Finding { finding } => ("alarm", finding.title().into()),
        EventKind::Error { .. } => ("error", caption.clone()),
        _ => ("other", caption.clone()),
    };
    let is_span = event.what.start().is_some();
    let figures = caption.strip_prefix(&text).filter(|_| is_span).map(String::from);
    view! {
        <div
            class=move || format!("mark {class} {}", if left() > LATE_SHARE { "late" } else { "early" })
            style:left=move || percent(left())
            style:width=move || percent(right() - left())
            title=caption
            on:click=move |_| sidebar.into_iter().for_each(|sidebar| sidebar.show_cell(&event.what))
        >
            <span hidden=move || !is_span && is_covered()>{text}{figures.map(|figures| view! { <small>{figures}</small> })}</span>
        </div>
    }
}

/// Buttons for the spans that people ask for most.
#[component]
pub fn TimeControls() -> impl IntoView {
    let store = store();
    let button = move |(name, span): (&'static str, Option<f64>)| {
        let is_chosen = move || store.route.with(|route| route.span == span && route.end.is_none()).to_string();
        let choose = move |_| store.route.update(|route| (route.span, route.end) = (span, None));
        view! { <button aria-pressed=is_chosen on:click=choose>{name}</button> }
    };
    let spans = [("Fit", None), ("1 min", Some(60.0)), ("10 min", Some(600.0)), ("1 h", Some(3600.0))];
    let longer = [("1 d", Some(86400.0)), ("30 d", Some(30.0 * 86400.0))];
    let longer =
        move || (store.connection.get() != Connection::Replay && !store.is_sidebar).then(|| longer.map(button));
    view! { <div class="choices" role="group" aria-label="Time span">{spans.map(button)}{longer}</div> }
}
