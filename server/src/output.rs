//! Printing. Text from processes passes through `printable`, and a closed pipe is no error.

use std::io::{Write, stderr, stdout};

use comfy_table::{CellAlignment, Table, presets::NOTHING};
use serde::Serialize;
use vramscope_model::{problem::Problem, text::printable};

pub fn say(line: impl AsRef<str>) {
    let _ = writeln!(stdout(), "{}", printable(line.as_ref()));
}

/// For what is not the command's result.
pub fn remark(line: impl AsRef<str>) {
    let _ = writeln!(stderr(), "{}", printable(line.as_ref()));
}

pub fn json(value: &impl Serialize) {
    let _ = writeln!(stdout(), "{}", serde_json::to_string(value).unwrap_or_default());
}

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

pub fn failure(error: &anyhow::Error, as_json: bool) {
    if let Some(problem) = error.downcast_ref::<Problem>().filter(|_| as_json) {
        json(problem);
    }
    remark(format!("vramscope: {error:#}"));
}
