//! The pictures of a step. They are plain boxes with inline styles, as Jupyter takes SVG out of a notebook that it does
//! not trust yet. The page shows the same ones.

use maud::{Markup, html};
use vramscope_protocol::{
    peak::{Amounts, Category, ModulePart, Peak, Phase, WhatIf},
    text::size,
};

use crate::html::{FAINT, hex, swatch};

const HEIGHT_PIXELS: f64 = 190.0;
/// The chart reaches up to the limit unless that is so many times the peak, and would flatten it.
const MAX_HEADROOM: u64 = 4;
const LINE: &str = "1px solid rgba(128,128,128,.45)";
const DANGER: &str = "#d55e00";
/// Narrower stretches and modules get no text.
const LEAST_LABELLED_SHARE: f64 = 0.06;
const MAX_ICICLE_ROWS: usize = 6;

pub trait CategoryStyle {
    fn label(self) -> &'static str;

    /// From Tol's muted palette, which colour-blind readers can tell apart, and from the ledger's colours.
    fn colour(self) -> [u8; 3];
}

impl CategoryStyle for Category {
    fn label(self) -> &'static str {
        ["Parameters", "Optimizer state", "Gradients", "Activations", "Temporaries", "Other"][self as usize]
    }

    fn colour(self) -> [u8; 3] {
        [
            [0x55, 0x49, 0xb0],
            [0x88, 0xcc, 0xee],
            [0x11, 0x88, 0x55],
            [0xdd, 0xcc, 0x77],
            [0xcc, 0x66, 0x77],
            [0xb0, 0xb4, 0xbc],
        ][self as usize]
    }
}

pub fn phase_name(phase: Phase) -> &'static str {
    ["forward pass", "backward pass", "optimizer's step", "step"][phase as usize]
}

pub fn legend(amounts: Amounts) -> Markup {
    html! {
        div style="display:flex;flex-wrap:wrap;gap:0 18px;margin:6px 0" {
            @for (category, bytes) in Category::ALL.into_iter().zip(amounts) {
                span style="white-space:nowrap" { (swatch(category.colour())) (category.label()) " " b { (size(bytes)) } }
            }
        }
    }
}

/// The categories one after another, each as long as its bytes.
fn stripes(direction: &str, amounts: Amounts, whole: u64) -> String {
    let mut below = 0.0;
    let stripe = |(category, bytes): (Category, u64)| {
        let (colour, from) = (hex(category.colour()), below);
        below += 100.0 * bytes as f64 / whole.max(1) as f64;
        format!("{colour} {from:.1}%,{colour} {below:.1}%")
    };
    let stripes: Vec<_> = Category::ALL.into_iter().zip(amounts).filter(|(_, bytes)| *bytes > 0).map(stripe).collect();
    format!("background:linear-gradient({direction},{},transparent {below:.1}%)", stripes.join(","))
}

/// The legend under one bar.
pub fn bar(amounts: Amounts) -> Markup {
    html! {
        div style={ "height:10px;border-radius:3px;" (stripes("to right", amounts, amounts.iter().fold(0, |sum, it| it.saturating_add(sum)))) } {}
        (legend(amounts))
    }
}

/// The fullest point of a curve, and its place.
pub fn highest(curve: &[Amounts]) -> (usize, Amounts) {
    curve
        .iter()
        .copied()
        .enumerate()
        .min_by_key(|(_, level)| std::cmp::Reverse(level.iter().sum::<u64>()))
        .unwrap_or_default()
}

/// The step as it was recorded or, on the same scale where that fits, as it would be after a change.
pub fn chart(peak: &Peak, what_if: Option<&WhatIf>) -> Markup {
    let (curve, bytes) = what_if.map_or((&peak.curve_bytes, peak.peak_bytes), |one| (&one.curve_bytes, one.peak_bytes));
    let range = what_if.and_then(|one| one.low_bytes.zip(one.high_bytes));
    let highest_bytes = range.map_or(bytes, |(_, high)| high);
    let most = highest_bytes.max(peak.peak_bytes);
    let limit = peak.limit_bytes.filter(|limit| *limit <= MAX_HEADROOM * most);
    let top = most.max(limit.unwrap_or(0)).max(1);
    let pixels = |bytes: u64| HEIGHT_PIXELS * bytes as f64 / top as f64;
    let place = (highest(curve).0 as f64 + 0.5) / curve.len().max(1) as f64;
    let (side, offset) = if place > 0.5 { ("right", 1.0 - place) } else { ("left", place) };
    let level = |bytes: u64, line: &str| {
        format!("position:absolute;left:0;right:0;bottom:{:.0}px;border-bottom:{line};line-height:1.4", pixels(bytes))
    };
    let far_side = if place > 0.5 { "left" } else { "right" };
    html! {
        div role="img" aria-label={ "Memory over the step, which peaks at " (size(bytes)) } style="margin-top:24px" {
            div style={ "position:relative;display:flex;height:" (HEIGHT_PIXELS) "px" } {
                @for amounts in curve {
                    span style={ "flex:1 1 0;margin-right:-1px;" (stripes("to top", *amounts, top)) } {}
                }
                @if let Some((low, high)) = range {
                    div class="range" style={ (level(low, LINE)) ";border-top:" (LINE) ";background:rgba(128,128,128,.22);height:" (format!("{:.0}px", pixels(high - low))) } {}
                }
                @if let Some(limit) = limit {
                    div style={ (level(limit, &format!("1px dashed {DANGER}"))) ";color:" (DANGER) ";text-align:" (far_side) } { "Limit " (size(limit)) }
                }
                @if what_if.is_some() && limit.is_none_or(|limit| (pixels(limit) - pixels(peak.peak_bytes)).abs() > 18.0) {
                    div style={ (level(peak.peak_bytes, "1px dotted")) ";text-align:" (far_side) ";" (FAINT) } { "Now " (size(peak.peak_bytes)) }
                }
                b style={ "position:absolute;white-space:nowrap;padding:0 5px;line-height:1.4;border-" (side) ":1px solid;" (side) ":" (format!("{:.1}%;bottom:{:.0}px", 100.0 * offset, pixels(highest_bytes))) } {
                    "Peak " (what_if.map_or(size(bytes), predicted))
                }
            }
            div style={ "display:flex;border-top:" (LINE) ";" (FAINT) } {
                @for span in &peak.phases {
                    @let share = span.end - span.start;
                    span title=(phase_name(span.phase)) style={ "box-sizing:border-box;overflow:hidden;white-space:nowrap;text-overflow:ellipsis;text-align:center;border-left:" (LINE) ";width:" (format!("{:.2}%", 100.0 * share)) } {
                        @if share >= LEAST_LABELLED_SHARE { (["Forward", "Backward", "Optimizer", ""][span.phase as usize]) }
                    }
                }
            }
            @if range.is_some() {
                div style={ "margin-top:6px;" (FAINT) } { "This prediction is a range. The peak will be in the grey band, and the curve shows the middle of the range." }
            }
        }
    }
}

/// One figure, or a range.
pub fn predicted(what_if: &WhatIf) -> String {
    match what_if.low_bytes.zip(what_if.high_bytes).map(|(low, high)| (size(low), size(high))) {
        Some((low, high)) => {
            let unit = high.split_once(' ').map_or("", |(_, unit)| unit);
            format!("{} to {high}", low.strip_suffix(unit).unwrap_or(&low).trim_end())
        }
        None => size(what_if.peak_bytes),
    }
}

fn children<'a>(modules: &'a [ModulePart], path: &str) -> Vec<&'a ModulePart> {
    modules.iter().filter(|part| part.path.rsplit_once('.').map_or("", |(parent, _)| parent) == path).collect()
}

fn icicle_row(modules: &[ModulePart], path: &str, (parent_bytes, whole): (u64, u64), rows_left: usize) -> Markup {
    // A module that only wraps another shares its box.
    let innermost = |part| {
        let only = |outer: &&ModulePart| {
            children(modules, &outer.path).into_iter().find(|it| it.size_bytes == outer.size_bytes)
        };
        std::iter::successors(Some(part), only).last().unwrap_or(part)
    };
    html! {
        div style="display:flex" {
            @for part in children(modules, path).into_iter().map(innermost) {
                @let name = part.path[path.len()..].trim_start_matches('.');
                div style={ "min-width:0;width:" (format!("{:.2}%", 100.0 * part.size_bytes as f64 / parent_bytes.max(1) as f64)) } {
                    div title={ (part.path) ": " (size(part.size_bytes)) } style="margin:0 2px 2px 0;border-radius:3px;overflow:hidden;background:rgba(128,128,128,.16)" {
                        div style="height:20px;padding:0 5px;overflow:hidden;white-space:nowrap;text-overflow:ellipsis;font-size:12px;line-height:20px" {
                            @if part.size_bytes as f64 >= LEAST_LABELLED_SHARE / 2.0 * whole as f64 { (name) " " span style=(FAINT) { (size(part.size_bytes)) } }
                        }
                        div style={ "height:4px;" (stripes("to right", part.parts.amounts(), part.size_bytes)) } {}
                    }
                    @if rows_left > 1 { (icicle_row(modules, &part.path, (part.size_bytes, whole), rows_left - 1)) }
                }
            }
        }
    }
}

/// Each module lies under the one that it is part of, and is as wide as its memory at the peak.
pub fn icicle(peak: &Peak) -> Markup {
    let whole = children(&peak.modules, "").iter().map(|part| part.size_bytes).sum();
    icicle_row(&peak.modules, "", (whole, whole), MAX_ICICLE_ROWS)
}
