//! The ledger's rows stacked over time, with axes and a tooltip. A live process and a snapshot are both drawn by it.

use leptos::prelude::*;
use plotters::prelude::*;
use plotters_canvas::CanvasBackend;
use vramscope_protocol::{
    Time,
    ledger::Row,
    text::{maybe_size, size},
    timeline::Point,
};
use vramscope_render::ledger::STACK;

use super::{Gesture, Spot, Surface, WHOLE, beside, colour, named_swatch, percent, prepare};
use crate::store::{change, store};

#[derive(Clone, Default, PartialEq)]
pub struct Frame {
    pub start: Time,
    pub end: Time,
    /// The present, where the picture stops.
    pub now: Time,
    points: Vec<Point>,
    top: u64,
    step: u64,
}

impl Frame {
    /// Its axis goes up to `least` bytes or more.
    pub fn new((start, end): (Time, Time), now: Time, points: Vec<Point>, least: u64) -> Self {
        let (top, step) = vramscope_render::axis::size_axis(points.iter().map(Point::top).fold(least, u64::max));
        Self { start, end, now, points, top, step }
    }

    pub fn share(&self, time: Time) -> f64 {
        ((time - self.start) / (self.end - self.start)).clamp(0.0, 1.0)
    }

    pub fn time(&self, share: f64) -> Time {
        self.start + share * (self.end - self.start)
    }

    /// The span and the end after a zoom or a pan.
    pub fn after(&self, gesture: Gesture, (least, most): (f64, f64)) -> Option<(f64, Time)> {
        let span = self.end - self.start;
        match gesture {
            Gesture::Zoom(factor, (x, _)) => {
                let closer = (span / factor).min(most).max(least);
                Some((closer, self.end - (1.0 - x) * (span - closer)))
            }
            Gesture::Pan((x, _)) => Some((span, self.end - x * span)),
            Gesture::Reset | Gesture::Click(_) => None,
        }
    }
}

fn draw(backend: CanvasBackend, frame: &Frame) -> Option<()> {
    let area = backend.into_drawing_area();
    let mut chart = ChartBuilder::on(&area).build_cartesian_2d(frame.start..frame.end, 0.0..frame.top as f64).ok()?;
    let line = |bytes: u64| {
        PathElement::new([(frame.start, bytes as f64), (frame.end, bytes as f64)], RGBAColor(128, 136, 152, 0.22))
    };
    chart.draw_series((1..=frame.top / frame.step).map(|count| line(count * frame.step))).ok()?;
    let mut fill = |height: &dyn Fn(&Point) -> u64, style: RGBAColor| {
        let ends = frame.points.iter().skip(1).map(|next| next.time).chain([frame.now]);
        let steps = frame.points.iter().zip(ends).flat_map(|(point, until)| {
            [point.time, until].map(|time| (time.clamp(frame.start, frame.end), height(point) as f64))
        });
        chart.draw_series(AreaSeries::new(steps, 0.0, style).border_style(TRANSPARENT)).ok().map(drop)
    };
    // Each layer is painted from the floor, over the higher ones. The total shows where the rows are unknown.
    if frame.points.iter().any(|point| point.in_use_bytes.is_none()) {
        fill(&|point| if point.in_use_bytes.is_none() { point.height() } else { 0 }, WHOLE.mix(0.75))?;
    }
    let is_there = |row: &Row| frame.points.iter().any(|point| point.rows()[*row as usize] > Some(0));
    for (at, row) in STACK.iter().enumerate().rev().filter(|(_, row)| is_there(row)) {
        fill(
            &|point| STACK[..=at].iter().filter_map(|below| point.rows()[*below as usize]).sum(),
            colour(*row).into(),
        )?;
    }
    Some(())
}

#[component]
pub fn Plot(
    frame: Memo<Frame>,
    /// Set to the canvas's, in CSS pixels.
    width: RwSignal<f64>,
    label: &'static str,
    is_marked: bool,
    on_gesture: impl Fn(Gesture) + Copy + Send + 'static,
    /// The axis's labels for a frame that has room for so many.
    ticks: impl Fn(&Frame, f64) -> Vec<(Time, String)> + Copy + Send + 'static,
    /// A moment's name, and what happened near it.
    describe: impl Fn(&Frame, Time) -> (String, Vec<String>) + Copy + Send + 'static,
    /// The marks.
    children: Children,
) -> impl IntoView {
    let (store, canvas, pointer) = (store(), NodeRef::new(), RwSignal::new(None::<Spot>));
    Effect::new(move || {
        let backend = prepare(store, canvas).and_then(|(canvas, _)| CanvasBackend::with_canvas_object(canvas));
        if let Some(canvas) = canvas.get() {
            change(width, canvas.client_width().max(1).into());
        }
        backend.and_then(|backend| draw(backend, &frame.read()));
    });
    let sizes = Memo::new(move |_| frame.with(|frame| (frame.top, frame.step)));
    let size_labels = move || {
        let (top, step) = sizes.get();
        let label = |bytes: u64| view! { <span style:bottom=percent(bytes as f64 / top as f64)>{size(bytes).replace(".0 ", " ")}</span> };
        (1..=top / step).map(|count| label(count * step)).collect_view()
    };
    let time_labels = move || {
        let (frame, label_count) = (frame.read(), (width.get() / 100.0).max(1.5));
        let inner =
            ticks(&frame, label_count).into_iter().filter(|(time, _)| frame.share(*time) < 1.0 - 0.15 / label_count);
        inner.map(|(time, text)| view! { <span style:left=percent(frame.share(time))>{text}</span> }).collect_view()
    };
    let tooltip = move || {
        let (spot, frame) = (pointer.get()?, frame.read());
        let time = Some(frame.time(spot.0)).filter(|time| *time <= frame.now)?;
        let point = *frame.points[..frame.points.partition_point(|point| point.time <= time)].last()?;
        let (title, happened) = describe(&frame, time);
        let row = |row: Row| {
            let bytes = point.rows()[row as usize]?;
            Some(view! { <p>{named_swatch(row)}<b>{size(bytes)}</b></p> })
        };
        Some(view! {
            <div class="cursor" style:left=percent(spot.0) />
            <div class="tooltip" style=beside((spot.0, 0.04))>
                <p class="title">{title}<b>{maybe_size(point.total_bytes)}</b></p>
                {STACK.into_iter().rev().map(row).collect_view()}
                {happened.into_iter().map(|label| view! { <p class="aside">{label}</p> }).collect_view()}
            </div>
        })
    };
    view! {
        <div class="timeline" class:marked=is_marked>
            <div class="sizes">{size_labels}</div>
            <div class="plot">
                <Surface canvas label pointer on_gesture />
                <div class="marks">{children()}</div>
                {tooltip}
            </div>
            <div class="times">{time_labels}</div>
        </div>
    }
}
