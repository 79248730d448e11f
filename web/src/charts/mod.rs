//! The canvases, and what they share: colours, sharpness, and the gestures that zoom and pan.

mod map;
mod phases;
mod plot;
mod pools;
mod timeline;
mod trace;

use leptos::{ev, html, prelude::*};
pub use map::FragmentationMap;
use plotters::style::RGBColor;
pub use pools::Key;
pub use timeline::{TimeControls, TimelineChart};
pub use trace::{Cursor, TraceChart};
use vramscope_protocol::ledger::Row;
use vramscope_render::ledger::{RowStyle, WHOLE_COLOUR};
use wasm_bindgen::JsCast;
use web_sys::{CanvasRenderingContext2d, HtmlCanvasElement};

use crate::store::Store;

/// For a total that is not split into rows.
pub const WHOLE: RGBColor = RGBColor(WHOLE_COLOUR[0], WHOLE_COLOUR[1], WHOLE_COLOUR[2]);

pub fn colour(row: Row) -> RGBColor {
    let [red, green, blue] = row.colour();
    RGBColor(red, green, blue)
}

pub fn css(RGBColor(red, green, blue): RGBColor) -> String {
    format!("#{red:02x}{green:02x}{blue:02x}")
}

pub fn named_swatch(row: Row) -> impl IntoView {
    view! { {swatch(colour(row))}{row.label()} }
}

pub fn swatch(fill: RGBColor) -> impl IntoView {
    view! { <i class="swatch" style:background=css(fill) /> }
}

/// Gives the canvas one pixel for each of the screen's, which also clears it.
fn prepare(store: Store, canvas: NodeRef<html::Canvas>) -> Option<(HtmlCanvasElement, CanvasRenderingContext2d)> {
    let (canvas, (_, density)) = (canvas.get()?, store.screen.get());
    let pixels = |length: i32| (f64::from(length) * density).round().max(1.0) as u32;
    canvas.set_width(pixels(canvas.client_width()));
    canvas.set_height(pixels(canvas.client_height()));
    let context = canvas.get_context("2d").ok()??.dyn_into().ok()?;
    Some((canvas, context))
}

/// A place on a chart, each coordinate from 0 to 1.
type Spot = (f64, f64);

#[derive(Clone, Copy)]
pub enum Gesture {
    /// By a factor, which is above 1 to come closer.
    Zoom(f64, Spot),
    /// The picture moves by this share of the chart.
    Pan(Spot),
    Reset,
    Click(Spot),
}

/// A canvas that turns the pointer, the wheel and the keys into gestures.
#[component]
fn Surface(
    canvas: NodeRef<html::Canvas>,
    #[prop(into)] label: Signal<String>,
    pointer: RwSignal<Option<Spot>>,
    on_gesture: impl Fn(Gesture) + Copy + 'static,
) -> impl IntoView {
    let spot = move |event: &ev::MouseEvent| {
        let area = canvas.get_untracked()?.get_bounding_client_rect();
        let x = f64::from(event.client_x()) - area.left();
        let y = f64::from(event.client_y()) - area.top();
        Some((x / area.width(), y / area.height()))
    };
    // Where the pointer was last, and whether it has moved since it went down.
    let drag = StoredValue::new(None::<(Spot, bool)>);
    let down = move |event: ev::PointerEvent| {
        let _ = canvas.get_untracked().map(|canvas| canvas.set_pointer_capture(event.pointer_id()));
        pointer.set(spot(&event));
        drag.set_value(spot(&event).map(|at| (at, false)));
    };
    let moved = move |event: ev::PointerEvent| {
        let Some(at) = spot(&event) else { return };
        if let Some((from, _)) = drag.get_value().filter(|(from, _)| *from != at) {
            on_gesture(Gesture::Pan((at.0 - from.0, at.1 - from.1)));
            drag.set_value(Some((at, true)));
        }
        pointer.set(Some(at).filter(|(x, y)| (0.0..=1.0).contains(x) && (0.0..=1.0).contains(y)));
    };
    let up = move |_| {
        if let Some((at, false)) = drag.write_value().take() {
            on_gesture(Gesture::Click(at));
        }
    };
    let wheel = move |event: ev::WheelEvent| {
        event.prevent_default();
        let factor = (-event.delta_y().clamp(-120.0, 120.0) / 400.0).exp();
        if let Some(at) = spot(&event) {
            on_gesture(Gesture::Zoom(factor, at));
        }
    };
    let key = move |event: ev::KeyboardEvent| {
        on_gesture(match event.key().as_str() {
            _ if event.ctrl_key() || event.meta_key() || event.alt_key() => return,
            "+" | "=" => Gesture::Zoom(1.5, (0.5, 0.5)),
            "-" => Gesture::Zoom(1.0 / 1.5, (0.5, 0.5)),
            "ArrowLeft" => Gesture::Pan((0.1, 0.0)),
            "ArrowRight" => Gesture::Pan((-0.1, 0.0)),
            "ArrowUp" => Gesture::Pan((0.0, 0.1)),
            "ArrowDown" => Gesture::Pan((0.0, -0.1)),
            "0" | "Escape" => Gesture::Reset,
            _ => return,
        });
        event.prevent_default();
    };
    view! {
        <canvas
            node_ref=canvas
            tabindex="0"
            role="img"
            aria-label=move || format!("{}. Plus and minus zoom, the arrows pan, and 0 resets.", label.get())
            on:pointerdown=down
            on:pointermove=moved
            on:pointerup=up
            on:pointercancel=move |_| drag.set_value(None)
            on:pointerleave=move |_| pointer.set(None)
            on:dblclick=move |_| on_gesture(Gesture::Reset)
            on:wheel=wheel
            on:keydown=key
        />
    }
}

fn percent(share: f64) -> String {
    format!("{:.3}%", 100.0 * share)
}

/// Places a tooltip beside the pointer, on the side that has more room.
fn beside((x, y): Spot) -> String {
    let side = if x > 0.5 {
        format!("right:calc({} + 14px)", percent(1.0 - x))
    } else {
        format!("left:calc({} + 14px)", percent(x))
    };
    format!("{side};top:{}", percent(y))
}
