//! A snapshot's memory over time. A gesture redraws from what is here at once, and finer points follow from the server.

use std::time::Duration;

use gloo_timers::future::sleep;
use leptos::{prelude::*, task::spawn_local_scoped_with_cancellation as spawn};
use vramscope_protocol::{
    Time,
    finding::{Finding, FindingKind},
    problem::Result,
    report::{DeviceReport, Moment},
    text::{instant, size},
    timeline::{Timeline, thin},
};
use vramscope_render::finding::FindingText;
use vramscope_render::lanes::bars;

use super::{
    Gesture, percent,
    phases::phase_bar,
    plot::{Frame, Plot},
};
use crate::{api, store::store};

/// Finer points are fetched when a gesture has rested for this long.
const SETTLE: Duration = Duration::from_millis(60);
/// In CSS pixels. Each column has up to three points.
const COLUMN: f64 = 2.0;
const OVERVIEW_COLUMNS: u32 = 700;
const CLOSEST_SECONDS: f64 = 20e-6;
const MAX_MARKS: usize = 20;

/// The moment that is shown, which the chart marks and the rest of the view describes.
#[derive(Clone, Copy, Default)]
pub struct Cursor {
    pub fetched: RwSignal<Option<Result<Moment>>>,
    /// An event that the chart is to bring into view, once its time is known.
    pub to_reveal: RwSignal<Option<u32>>,
}

#[component]
pub fn TraceChart(
    checksum: StoredValue<String>,
    device: DeviceReport,
    findings: Vec<Finding>,
    cursor: Cursor,
) -> impl IntoView {
    let (store, width) = (store(), RwSignal::new(1000.0));
    let DeviceReport { device: index, seconds, start_time, peak_seconds, peak_bytes, .. } = device;
    let limits = (if start_time.is_some() { CLOSEST_SECONDS } else { 10.0 }, seconds.max(CLOSEST_SECONDS));
    let view = Memo::new(move |_| {
        let route = store.route.read();
        let span = route.span.map_or(limits.1, |span| span.max(limits.0).min(limits.1));
        let end = route.end.unwrap_or(limits.1).clamp(span, limits.1);
        (end - span, end)
    });
    let overview = RwSignal::new(Timeline::default());
    let detail = RwSignal::new(Timeline::default());
    let fetch = move |query: String, into: RwSignal<Timeline>| async move {
        let fetched =
            api::get(store, &format!("snapshots/{}/timeline?device={index}&{query}", checksum.get_value())).await;
        if let Ok(points) = fetched {
            into.set(points);
        }
    };
    let shown = Memo::new(move |_| {
        cursor.fetched.read().as_ref()?.as_ref().ok().map(|moment| (moment.event, moment.figures.time))
    });
    // The chart's own requests are repeated when the server answers again.
    let has_failed = Memo::new(move |_| matches!(*cursor.fetched.read(), Some(Err(_))));
    Effect::new(move || {
        has_failed.with(|_| ());
        if overview.read_untracked().0.is_empty() {
            spawn(fetch(format!("columns={OVERVIEW_COLUMNS}"), overview));
        }
    });
    Effect::new(move || {
        let Some((_, time)) = shown.get().filter(|(event, _)| cursor.to_reveal.get() == Some(*event)) else { return };
        cursor.to_reveal.set(None);
        let (start, end) = view.get_untracked();
        if !(start..=end).contains(&time) {
            store.route.write().end = Some((time + (end - start) / 2.0).min(limits.1));
        }
    });
    Effect::new(move || {
        has_failed.with(|_| ());
        // A quarter more on each side, so that a pan shows detail at once.
        let ((start, end), columns) = (view.get(), (1.5 * width.get() / COLUMN) as u32);
        let query =
            format!("since={}&until={}&columns={columns}", start - (end - start) / 4.0, end + (end - start) / 4.0);
        if end - start < limits.1 {
            spawn(async move {
                sleep(SETTLE).await;
                fetch(query, detail).await;
            });
        }
    });
    let points = Memo::new(move |_| {
        let mut points = overview.get();
        points.merge(detail.get());
        points
    });
    let frame = Memo::new(move |_| {
        let (start, end) = view.get();
        Frame::new((start, end), end, thin(points.read().between(start, end), COLUMN * (end - start) / width.get()), 0)
    });
    let on_gesture = move |gesture| match gesture {
        Gesture::Click((x, _)) => {
            let path = format!(
                "snapshots/{}/moment?device={index}&time={}",
                checksum.get_value(),
                frame.read_untracked().time(x)
            );
            leptos::task::spawn_local(async move {
                match api::get::<Moment>(store, &path).await {
                    Ok(moment) => store.route.write().event = Some(moment.event),
                    failure => _ = cursor.fetched.try_set(Some(failure)),
                }
            });
        }
        _ => {
            let (span, end) = frame.read_untracked().after(gesture, limits).unzip();
            store.route.update(|route| (route.span, route.end) = (span, end));
        }
    };
    let name = move |time: Time, step: f64| start_time.map_or(format!("event {time:.0}"), |_| instant(time, step));
    let ticks = move |frame: &Frame, label_count: f64| {
        let step = vramscope_render::axis::round_step((frame.end - frame.start) / label_count);
        let numbers = (frame.start / step).ceil() as u64..=(frame.end / step) as u64;
        numbers.map(|number| number as f64 * step).map(|time| (time, name(time, step))).collect()
    };
    let phases = device.phases.iter().flat_map(|phase| phase.spans.iter().map(|span| (phase.name.clone(), *span)));
    let phases = StoredValue::new(phases.collect::<Vec<_>>());
    let describe = move |frame: &Frame, time: Time| {
        let phases = phases.read_value();
        let around =
            phases.iter().filter(|(_, (start, end))| (*start..=*end).contains(&time)).map(|(name, _)| name.clone());
        (name(time, (frame.end - frame.start) / 500.0), around.chain(["Click to see this moment".into()]).collect())
    };
    let spans = move || {
        let (frame, phases) = (frame.read(), phases.read_value());
        let shown = phases.iter().filter(|(_, (start, end))| *end >= frame.start && *start <= frame.end);
        let bars =
            bars(shown.map(|(name, (start, end))| (&**name, *start, *end)), (frame.end - frame.start) / width.get());
        bars.iter().map(|bar| phase_bar(&frame, bar, bar.label())).collect_view()
    };

    let mark = move |class: &'static str, time: Signal<Option<Time>>, text: String| {
        let share = move || {
            time.get()
                .filter(|time| frame.with(|frame| (frame.start..=frame.end).contains(time)))
                .map(|time| frame.read().share(time))
        };
        view! {
            <div
                class=move || format!("mark {class} {}", if share() > Some(0.8) { "late" } else { "early" })
                style:left=move || percent(share().unwrap_or(0.0))
                hidden=move || share().is_none()
            >
                {(!text.is_empty()).then(|| view! { <span>{text}</span> })}
            </div>
        }
    };
    let failures = findings.into_iter().rev().filter(|finding| finding.kind == FindingKind::Oom).take(MAX_MARKS).map(
        move |finding| {
            let time = finding
                .time
                .zip(start_time)
                .map(|(time, start)| (time - start).min(seconds))
                .or(finding.event.map(f64::from));
            mark("error", time.into(), finding.title().into())
        },
    );
    let failures = failures.collect_view();
    view! {
        <Plot frame width label="The snapshot's memory over time" is_marked=true on_gesture ticks describe>
            {spans}
            {mark("peak", Some(peak_seconds).into(), format!("Peak {}", size(peak_bytes)))}
            {failures}
            {mark("shown", Signal::derive(move || shown.get().map(|(_, time)| time)), String::new())}
        </Plot>
    }
}
