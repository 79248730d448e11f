//! Results as lines of text and as static HTML, for the terminal and for a cell's output.

#![forbid(unsafe_code)]

pub mod action;
pub mod axis;
pub mod cleanup;
pub mod compiled_peak;
pub mod device;
pub mod event;
pub mod finding;
pub mod headline;
pub mod holders;
pub mod html;
pub mod lanes;
pub mod ledger;
pub mod news;
pub mod overview;
pub mod owners;
pub mod peak;
pub mod peak_chart;
pub mod process;
pub mod ranks;
pub mod report;
pub mod rescue;
pub mod shell;
pub mod sketch;
pub mod typed;

use comfy_table::{CellAlignment, Table, presets::NOTHING};
use vramscope_protocol::text::printable;

/// Lays `rows` out in columns. Those at `figures` are set to the right.
pub fn columns(rows: impl IntoIterator<Item = Vec<String>>, figures: &[usize]) -> Vec<String> {
    let mut table = Table::new();
    table.load_style(NOTHING).add_rows(rows.into_iter().map(|row| row.into_iter().map(|cell| printable(&cell))));
    for (at, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 2));
        column.set_cell_alignment(if figures.contains(&at) { CellAlignment::Right } else { CellAlignment::Left });
    }
    table.lines().map(|line| line.trim_end().into()).collect()
}
