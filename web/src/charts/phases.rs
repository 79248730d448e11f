//! The bars of named phases, which live timelines and snapshots share.

use leptos::prelude::*;
use vramscope_render::lanes::Bar;

use super::{percent, plot::Frame};

/// `title` is the tooltip. What it has beyond the bar's label is shown too, where there is room.
pub fn phase_bar(frame: &Frame, bar: &Bar, title: String) -> impl IntoView + use<> {
    let (left, right) = (frame.share(bar.start), frame.share(bar.end));
    let figures = title.strip_prefix(&bar.label()).map(String::from);
    view! {
        <div class="mark cell phase" style=format!("left:{};width:{};--lane:{}", percent(left), percent(right - left), bar.lane) title=title>
            <span>{bar.label()}<small>{figures}</small></span>
        </div>
    }
}
