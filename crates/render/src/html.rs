//! Pieces of static HTML. Styles are inline and colours are inherited, so it suits any front end and either theme.

use maud::{Markup, html};
use vramscope_protocol::ledger::Row;

use crate::ledger::RowStyle;

pub const FAINT: &str = "opacity:.68;font-size:.92em";

pub fn hex([red, green, blue]: [u8; 3]) -> String {
    format!("#{red:02x}{green:02x}{blue:02x}")
}

pub fn fill(row: Row) -> String {
    hex(row.colour())
}

pub fn swatch(colour: [u8; 3]) -> Markup {
    html! { span style={ "color:" (hex(colour)) } { "■ " } }
}

/// The box around a cell's output. Front ends would otherwise typeset what lies between two dollar signs.
pub fn frame(content: Markup) -> String {
    let style = "max-width:760px;font:13px/1.55 system-ui,sans-serif;font-variant-numeric:tabular-nums";
    html! { div class="tex2jax_ignore mathjax_ignore" style=(style) { (content) } }.into_string()
}

pub fn section(title: &str) -> Markup {
    html! { div style="margin:10px 0 2px;font-weight:600" { (title) } }
}

pub fn code(text: &str) -> Markup {
    html! { code style="padding:0;background:none;color:inherit;font-size:.95em;overflow-wrap:anywhere" { (text) } }
}

/// Text in which `backticks` mark code.
pub fn prose(text: &str) -> Markup {
    html! { @for (at, piece) in text.split('`').enumerate() { @if at % 2 == 0 { (piece) } @else { (code(piece)) } } }
}

/// Lines that each start with a size.
pub fn figures(rows: impl Iterator<Item = (String, Markup)>) -> Markup {
    html! {
        @for (figure, what) in rows {
            div style="display:flex;gap:12px" {
                b style="flex:none;width:72px;text-align:right;white-space:nowrap" { (figure) }
                span style="min-width:0" { (what) }
            }
        }
    }
}

/// Coloured pieces side by side, each as wide as its weight.
pub fn bar(pieces: impl Iterator<Item = (Row, u64)>, style: &str) -> Markup {
    html! {
        div style={ "display:flex;overflow:hidden;" (style) } {
            @for (row, weight) in pieces { span style={ "flex:" (weight) " 1 0;background:" (fill(row)) } {} }
        }
    }
}

pub fn legend(entries: impl Iterator<Item = (Row, String)>) -> Markup {
    html! {
        div style="display:flex;flex-wrap:wrap;gap:0 18px" {
            @for (row, figure) in entries {
                span title=(row.meaning()) { (swatch(row.colour())) (row.label()) " " b { (figure) } }
            }
        }
    }
}
