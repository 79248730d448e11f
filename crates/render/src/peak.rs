//! A step's peak, for the terminal and for a cell's output.

use maud::{Markup, html};
use vramscope_protocol::{
    peak::{BatchSource, Category, Change, LargeTensor, ModulePart, Parts, Peak, WhatIf},
    text::{change, size},
};

use crate::{
    columns, compiled_peak,
    holders::{line_markup, line_rows},
    html::{FAINT, code, figures, prose, section},
    peak_chart::{self, CategoryStyle, phase_name, predicted},
};

const MODULES: usize = 14;
const TENSORS: usize = 5;
const LINES: usize = 5;

pub fn headline(peak: &Peak) -> String {
    let place = peak.device.map_or("the CPU".into(), |device| format!("GPU {device}"));
    if let Some(function) = peak.compiled.first() {
        return format!("The largest jitted function, {}, needs {} on {place}.", function.name, size(peak.peak_bytes));
    }
    let batch = peak.batch.map(|batch| format!("With a batch of {batch}, the step")).unwrap_or("The step".into());
    let when = if peak.is_training { format!(", in the {}", phase_name(peak.phase)) } else { String::new() };
    format!("{batch} peaks at {} on {place}{when}.", size(peak.peak_bytes))
}

/// The input's shape, and which of its axes were taken for what.
pub fn input(peak: &Peak) -> Option<String> {
    let input = peak.input.as_ref()?;
    let list =
        input.list_length.map(|length| format!("a list of {length} tensors, starting with ")).unwrap_or_default();
    let source = input.batch_source.map(|source| match source {
        BatchSource::Given => " (its size was given)",
        BatchSource::DataLoader => " (its size is the DataLoader's)",
        BatchSource::Operators => " (as the model's layers use it)",
        BatchSource::Unknown => "",
    });
    let place = input.batch_axis.map_or("The list".into(), |axis| format!("Axis {axis}"));
    let sequence = input.sequence_axis.map(|axis| format!(", and axis {axis} is the sequence")).unwrap_or_default();
    let axes = source.map(|source| format!(" {place} is the batch{source}{sequence}.")).unwrap_or_default();
    Some(format!("The model's input is {list}{}{:?}.{axes}", input.dtype, input.shape))
}

pub fn room(peak: &Peak) -> Option<String> {
    let largest =
        peak.largest_batch.map(|batch| format!(", so the largest batch that fits is {batch}")).unwrap_or_default();
    Some(format!("There is room for {}{largest}.", size(peak.limit_bytes?)))
}

pub fn difference(peak: &Peak, what_if: &WhatIf) -> String {
    let by = |bytes: u64| change(bytes as i64 - peak.peak_bytes as i64);
    what_if.low_bytes.map_or(by(what_if.peak_bytes), |low| format!("up to {}", by(low)))
}

pub fn fits(peak: &Peak, what_if: &WhatIf) -> bool {
    match what_if.batch.zip(peak.largest_batch).filter(|_| what_if.change == Change::Batch) {
        Some((batch, largest)) => batch <= largest,
        None => peak.limit_bytes.is_none_or(|limit| what_if.peak_bytes <= limit),
    }
}

/// As in `3 × float32[4, 512, 50257]`.
pub fn tensor_name(tensor: &LargeTensor) -> String {
    let count = if tensor.count > 1 { format!("{} × ", tensor.count) } else { String::new() };
    match tensor.dtype.as_ref().zip(tensor.shape.as_ref()) {
        Some((dtype, shape)) => {
            format!("{count}{}{dtype}{shape:?}", if tensor.is_shape_inferred { "like " } else { "" })
        }
        None => format!("{count}an unknown shape"),
    }
}

/// Each with the size of all its tensors together, which is what a figure means in every other list.
fn largest_tensors(peak: &Peak) -> Vec<(u64, &LargeTensor)> {
    let mut listed: Vec<_> =
        peak.tensors.iter().take(TENSORS).map(|it| (it.size_bytes * it.count as u64, it)).collect();
    listed.sort_by_key(|(bytes, _)| std::cmp::Reverse(*bytes));
    listed
}

fn tensor_place(tensor: &LargeTensor) -> String {
    let each = if tensor.count > 1 { format!("{} each, ", size(tensor.size_bytes)) } else { String::new() };
    let module = tensor.module.as_ref().map(|path| format!(", in {path}")).unwrap_or_default();
    format!("{each}{}{module}", tensor.category.label().to_lowercase())
}

/// The largest, in the order of their tree, without one that only wraps the next.
fn listed_modules(peak: &Peak) -> Vec<&ModulePart> {
    let wraps = |at: usize| {
        let (own, next) = (&peak.modules[at], peak.modules.get(at + 1));
        next.is_some_and(|next| next.size_bytes == own.size_bytes && next.path.starts_with(&own.path))
    };
    let mut listed: Vec<_> = (0..peak.modules.len()).filter(|at| !wraps(*at)).map(|at| &peak.modules[at]).collect();
    let mut sizes: Vec<_> = listed.iter().map(|part| std::cmp::Reverse(part.size_bytes)).collect();
    sizes.sort_unstable();
    listed.retain(|part| sizes.get(MODULES).is_none_or(|least| part.size_bytes > least.0));
    listed
}

pub fn modules_title(peak: &Peak) -> &'static str {
    if peak.modules.iter().any(|part| part.path.contains('*')) {
        "By module (* is all layers together)"
    } else {
        "By module"
    }
}

pub fn part_rows(parts: Parts) -> Vec<String> {
    let whole = parts.amounts().iter().map(|bytes| *bytes as f64).sum::<f64>();
    let row = |(category, bytes): (Category, u64)| {
        vec![size(bytes), format!("{:.0}%", 100.0 * bytes as f64 / whole), category.label().into()]
    };
    columns(Category::ALL.into_iter().zip(parts.amounts()).filter(|(_, bytes)| *bytes > 0).map(row), &[0, 1])
}

pub fn lines(peak: &Peak) -> Vec<String> {
    let mut grouped: Vec<_> = peak.what_if.iter().collect();
    grouped.sort_by_key(|one| (one.length, one.batch.filter(|_| one.change.is_of_size())));
    let what_ifs = grouped.into_iter().flat_map(|one| {
        let title = format!("{}{}", one.title, if fits(peak, one) { "" } else { ", which does not fit" });
        let details = [&one.how, &one.cost].into_iter().filter(|_| !one.change.is_of_size());
        [vec![predicted(one), difference(peak, one), title]]
            .into_iter()
            .chain(details.map(|text| vec![String::new(), String::new(), format!("  {text}")]))
    });
    let tensors =
        largest_tensors(peak).into_iter().map(|(bytes, it)| vec![size(bytes), tensor_name(it), tensor_place(it)]);
    let modules_title = format!("{}:", modules_title(peak));
    let compiled_title = format!("{}:", compiled_peak::TITLE);
    let sections = [
        (&*compiled_title, compiled_peak::rows(peak)),
        ("At the peak:", if peak.compiled.is_empty() { part_rows(peak.parts) } else { Vec::new() }),
        ("What if:", columns(what_ifs, &[0, 1])),
        (
            &modules_title,
            columns(listed_modules(peak).into_iter().map(|it| vec![size(it.size_bytes), it.path.clone()]), &[0]),
        ),
        ("By the line that allocated it:", line_rows(&peak.lines[..peak.lines.len().min(LINES)], true)),
        ("The largest tensors:", columns(tensors, &[0])),
    ];
    let mut lines = vec![[headline(peak)].into_iter().chain(room(peak)).collect::<Vec<_>>().join(" ")];
    lines.extend(input(peak));
    for (title, rows) in sections.into_iter().filter(|(_, rows)| !rows.is_empty()) {
        lines.extend([String::new(), title.into()].into_iter().chain(rows.into_iter().map(|row| format!("  {row}"))));
    }
    lines.extend(peak.notes.first().map(|_| String::new()).into_iter().chain(peak.notes.clone()));
    lines
}

pub fn tensor_markup(peak: &Peak) -> Markup {
    let row = |(bytes, it): (u64, &LargeTensor)| {
        (size(bytes), html! { (code(&tensor_name(it))) " " span style=(FAINT) { (tensor_place(it)) } })
    };
    figures(largest_tensors(peak).into_iter().map(row))
}

/// It has no script, so that it is the same in a notebook that was saved. Each what-if opens to its own picture.
pub fn markup(peak: &Peak) -> Markup {
    html! {
        div style="font-size:1.15em;font-weight:600" { (headline(peak)) }
        @if peak.compiled.is_empty() { (step_markup(peak)) } @else { (section(compiled_peak::TITLE)) (compiled_peak::markup(peak)) }
        @for note in &peak.notes { div style=(FAINT) { (prose(note)) } }
    }
}

fn step_markup(peak: &Peak) -> Markup {
    html! {
        @if let Some(room) = room(peak) { div { (room) } }
        @if let Some(input) = input(peak) { div style=(FAINT) { (input) } }
        (peak_chart::legend(peak.parts.amounts()))
        (peak_chart::chart(peak, None))
        @if !peak.what_if.is_empty() { (section("What if")) }
        @for one in &peak.what_if {
            details {
                summary style="cursor:pointer" {
                    b style="display:inline-block;width:112px;text-align:right;margin-right:12px" { (predicted(one)) }
                    (one.title) " " span style=(FAINT) { (difference(peak, one)) @if !fits(peak, one) { ", does not fit" } }
                }
                div style="margin:2px 0 10px 16px" { (code(&one.how)) div style=(FAINT) { (one.cost) } (peak_chart::chart(peak, Some(one))) }
            }
        }
        @if !peak.modules.is_empty() { (section(modules_title(peak))) (peak_chart::icicle(peak)) }
        @if !peak.lines.is_empty() { (section("By the line that allocated it")) (line_markup(&peak.lines, LINES)) }
        (section("The largest tensors"))
        (tensor_markup(peak))
    }
}
