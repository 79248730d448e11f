//! The list of owners.

use vramscope_analysis::advice::FrontEnd;
use vramscope_protocol::{
    MIB,
    owner::{DeviceOwners, Origin, Owner, Owners},
    text::{maybe_size, size},
};

use crate::{columns, ledger::RowStyle};

/// Smaller owners get their line, but their sentences only on request.
pub const WORTH_EXPLAINING: u64 = 32 * MIB;

pub const PINNED: &str = "Pinned host memory";

/// As in "since `import keras` at train.py:3". Where the largest origin is not nearly all of it, that says how much it is.
pub fn since(owner: &Owner) -> Option<String> {
    let Origin { line, import, size_bytes } = owner.origins.first()?;
    let part = if *size_bytes < owner.size_bytes - owner.size_bytes / 20 {
        format!("of which {} ", size(*size_bytes))
    } else {
        String::new()
    };
    Some(match import {
        Some(module) => format!("{part}since `import {module}` at {line}"),
        None => format!("{part}since {line}"),
    })
}

fn rows(owner: &Owner, all: bool, front_end: &FrontEnd) -> Vec<Vec<String>> {
    let row = owner.row.map(|row| format!("  ({})", row.label().to_lowercase())).unwrap_or_default();
    let title = [owner.label.clone()].into_iter().chain(since(owner)).collect::<Vec<_>>().join(", ");
    let details = [owner.why.clone(), front_end.advice(&owner.advice)].into_iter();
    let details = details.filter(|text| !text.is_empty() && (all || owner.size_bytes >= WORTH_EXPLAINING));
    let details = details.map(|sentence| vec![String::new(), format!("  {sentence}")]);
    [vec![size(owner.size_bytes), title + &row]].into_iter().chain(details).collect()
}

fn device_lines(part: &DeviceOwners, all: bool, front_end: &FrontEnd) -> Vec<String> {
    let mut table: Vec<_> = part.owners.iter().flat_map(|owner| rows(owner, all, front_end)).collect();
    if part.unnamed_bytes != Some(0) {
        table.push(vec![maybe_size(part.unnamed_bytes), "owner unknown".into()]);
        table.extend(part.unnamed_reason.iter().map(|why| vec![String::new(), format!("  {why}")]));
    }
    let head = format!("GPU {}: {}", part.device, maybe_size(part.total_bytes));
    [head].into_iter().chain(columns(table, &[0])).collect()
}

pub fn lines(found: &Owners, all: bool, front_end: &FrontEnd) -> Vec<String> {
    let mut blocks: Vec<_> = found.devices.iter().map(|part| device_lines(part, all, front_end)).collect();
    if let Some(bytes) = found.pinned_host_bytes.filter(|bytes| *bytes > 0) {
        let at_least = if found.is_partial { "at least " } else { "" };
        let table = columns(found.pinned_host.iter().flat_map(|owner| rows(owner, all, front_end)), &[0]);
        blocks.push(
            [format!("{PINNED}, which is on no GPU: {at_least}{}", size(bytes))].into_iter().chain(table).collect(),
        );
    }
    if found.devices.is_empty() {
        blocks.insert(0, vec!["The process holds nothing on a GPU.".into()]);
    }
    blocks.join(&String::new())
}
