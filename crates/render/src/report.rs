//! A report, for the terminal and as a page that needs no other file.

use maud::{DOCTYPE, Markup, PreEscaped, html};
use vramscope_analysis::advice::ANY_SHELL;
use vramscope_analysis::ledger::segments::AllocatorRules;
use vramscope_protocol::{
    finding::{Finding, FindingKind},
    ledger::Row,
    lines::{Line, NO_LINE},
    map::Segment,
    report::{DeviceReport, LineChange, NamedPhase, Report},
    text::{bounded, change, count, instant, maybe_size, size},
    timeline::Point,
};

use crate::{
    columns, finding,
    holders::line_markup,
    html::{FAINT, code, figures, fill, frame, hex, legend, prose, section, swatch},
    ledger::{RowStyle, STACK, WHOLE_COLOUR},
    peak, peak_chart, sketch,
};

/// In the terminal, and on the page. `--json` has all.
const SHOWN: (usize, usize) = (8, 30);
const BY_PURPOSE: &str = "At the peak, by purpose";
pub const PHASES: &str = "The peak in each named phase";
pub const NO_CHANGE: &str = "No line differs.";
const TITLE_END: &str = " · vramscope";
const CHART: (f64, f64) = (760.0, 180.0);

fn change_row(one: &LineChange) -> Vec<String> {
    vec![change(one.change_bytes), change(one.peak_change_bytes), one.line.as_deref().unwrap_or(NO_LINE).into()]
}

fn comparison_title(report: &Report) -> String {
    format!("Compared with {}", report.against.as_deref().unwrap_or("the other file"))
}

pub fn lines(report: &Report) -> Vec<String> {
    let (findings, remark) = shown_findings(report, SHOWN.0);
    let verdicts = findings.iter().flat_map(|one| finding::lines(one, &[], &ANY_SHELL)).chain(remark);
    let mut lines: Vec<_> = verdicts.chain(report.notes.clone()).collect();
    for device in &report.devices {
        lines.extend(lines.first().map(|_| String::new()));
        let rows = device.rows().map(|(row, bytes)| format!("{} {}", row.label(), maybe_size(bytes))).join(", ");
        lines.extend([device.headline(), format!("{rows}. {}", device.extent()).trim_end().into()]);
        if let Some(parts) = device.peak_parts {
            lines.extend(
                [format!("{BY_PURPOSE}:")]
                    .into_iter()
                    .chain(peak::part_rows(parts).into_iter().map(|row| format!("  {row}"))),
            );
        }
        let phase_row =
            |one: &NamedPhase| vec![format!("  {}", size(one.peak_bytes)), one.name.clone(), count(one.count, "time")];
        lines.extend(device.phases.first().map(|_| format!("{PHASES}:")));
        lines.extend(columns(device.phases.iter().take(SHOWN.0).map(phase_row), &[0]));
        for (title, listed) in device.lists() {
            let row = |line: &Line| {
                vec![format!("  {}", size(line.size_bytes)), line.label().into(), count(line.block_count, "block")]
            };
            lines.extend([format!("{title}:")].into_iter().chain(columns(listed.iter().take(SHOWN.0).map(row), &[0])));
        }
    }
    if let Some(changes) = &report.changes {
        let head = ["AT THE END", "AT THE PEAK", "LINE"].map(String::from).into();
        let table = columns([head].into_iter().chain(changes.iter().take(SHOWN.1).map(change_row)), &[0, 1]);
        lines.extend([String::new(), format!("{}:", comparison_title(report))]);
        lines.extend(if changes.is_empty() { vec![NO_CHANGE.into()] } else { table });
    }
    lines
}

/// Part of its memory is that of processes whose rows are unknown.
fn has_bare_total(point: &Point) -> bool {
    point.height() > point.rows().into_iter().flatten().sum()
}

/// The allocator's rows always have their figures. The others are listed where the chart or the segments have them.
fn is_drawn(device: &DeviceReport, row: Row) -> bool {
    device.rows().iter().any(|(own, _)| *own == row)
        || device.timeline.iter().any(|point| point.rows()[row as usize] > Some(0))
        || device.segments.iter().flat_map(Segment::spans).any(|span| span.2 == row)
}

fn device_legend(device: &DeviceReport) -> Markup {
    let end = device.timeline.last();
    let figure = |row: Row| match device.rows().into_iter().find(|(own, _)| *own == row) {
        Some((_, bytes)) => bytes,
        None => end.and_then(|end| end.rows()[row as usize]),
    };
    let rows = Row::ALL.into_iter().filter(|row| is_drawn(device, *row));
    html! {
        (legend(rows.map(|row| (row, maybe_size(figure(row))))))
        @if device.timeline.iter().any(has_bare_total) {
            div { (swatch(WHOLE_COLOUR)) "No probe, so only the total is known" }
        }
    }
}

fn chart(device: &DeviceReport) -> Markup {
    let (points, (width, height)) = (&device.timeline, CHART);
    let top = points.iter().map(Point::height).max().unwrap_or(0).max(1);
    let area = |figure: &dyn Fn(&Point) -> u64| {
        let step = |point: &Point| {
            format!(
                "H{:.1}V{:.1}",
                width * point.time / device.seconds,
                height - height * figure(point) as f64 / top as f64
            )
        };
        format!("M0 {height}{}H{width}V{height}Z", points.iter().map(step).collect::<String>())
    };
    html! {
        div style=(FAINT) { (size(top)) }
        svg viewBox={ "0 0 " (width) " " (height) } role="img" aria-label="Memory over time" style="display:block" {
            @if points.iter().any(has_bare_total) { path d=(area(&Point::height)) fill=(hex(WHOLE_COLOUR)) {} }
            @for at in (0..STACK.len()).rev().filter(|at| is_drawn(device, STACK[*at])) {
                path d=(area(&|point| STACK[..=at].iter().filter_map(|row| point.rows()[*row as usize]).sum())) fill=(fill(STACK[at])) {}
            }
        }
        div style={ "display:flex;justify-content:space-between;" (FAINT) } { span { "0" } span { (device.extent()) } }
    }
}

pub fn phase_markup(phases: &[NamedPhase]) -> Markup {
    figures(phases.iter().take(SHOWN.0).map(|one| {
        (size(one.peak_bytes), html! { (code(&one.name)) " " span style=(FAINT) { (count(one.count, "time")) } })
    }))
}

/// Whether a file that starts so was written by `page`.
pub fn is_page(start: &str) -> bool {
    start.starts_with(DOCTYPE.0) && start.contains(&format!("{TITLE_END}</title>"))
}

pub fn page(report: &Report) -> String {
    let (findings, remark) = shown_findings(report, SHOWN.1);
    let changed = |one| {
        (
            change_row(one).remove(0),
            html! { (code(&change_row(one)[2])) " " span style=(FAINT) { (change_row(one)[1]) " at the peak" } },
        )
    };
    let body = html! {
        h1 style="font-size:20px" { (report.name) }
        @for one in &findings { (finding::markup(one, &[], &ANY_SHELL)) }
        @for note in remark.iter().chain(&report.notes) { p { (prose(note)) } }
        @if let Some(changes) = &report.changes {
            (section(&comparison_title(report)))
            @if changes.is_empty() { (NO_CHANGE) } @else { (figures(changes.iter().take(SHOWN.1).map(changed))) }
        }
        @for device in &report.devices {
            h2 style="margin:24px 0 4px;font-size:15px" { (device.headline()) }
            (device_legend(device))
            @if device.seconds > 0.0 { (chart(device)) }
            @if let Some(parts) = device.peak_parts { (section(BY_PURPOSE)) (peak_chart::bar(parts.amounts())) }
            @if !device.phases.is_empty() { (section(PHASES)) (phase_markup(&device.phases)) }
            @for (title, listed) in device.lists() { (section(title)) (line_markup(listed, SHOWN.1)) }
            @if !device.segments.is_empty() { (section("The segments with the most stranded memory")) (sketch::markup(&device.segments)) }
        }
    };
    document(&report.name, body)
}

pub fn document(title: &str, body: Markup) -> String {
    let page = html! {
        (DOCTYPE)
        meta charset="utf-8";
        meta name="viewport" content="width=device-width";
        meta name="color-scheme" content="light dark";
        title { (title) (TITLE_END) }
        body style="max-width:760px;margin:24px auto;padding:0 16px" { (PreEscaped(frame(body))) }
    };
    page.into_string()
}

/// A device's part of a report, in words.
pub trait DeviceReportText {
    fn rows(&self) -> [(Row, Option<u64>); 3];
    /// A moment of its trace, in words.
    fn when(&self, seconds: f64) -> String;
    fn extent(&self) -> String;
    fn headline(&self) -> String;
    /// Each list with its title. Where there is no trace, the peak is the end.
    fn lists(&self) -> impl Iterator<Item = (&'static str, &[Line])>;
}

impl DeviceReportText for DeviceReport {
    fn rows(&self) -> [(Row, Option<u64>); 3] {
        [(Row::InUse, self.in_use_bytes), (Row::Cached, self.cached_bytes), (Row::Stranded, self.stranded_bytes)]
    }

    fn when(&self, seconds: f64) -> String {
        self.start_time.map_or(format!("event {seconds:.0}"), |_| instant(seconds, self.seconds / 500.0))
    }

    fn extent(&self) -> String {
        let events =
            format!("{}, {}", count(self.event_count as usize, "event"), count(self.allocation_count, "allocation"));
        let length = self.start_time.map(|_| self.when(self.seconds));
        [length, (self.event_count > 0).then_some(events)].into_iter().flatten().collect::<Vec<_>>().join(", ")
    }

    fn headline(&self) -> String {
        let at = if self.event_count > 0 { format!(", at {}", self.when(self.peak_seconds)) } else { String::new() };
        let phase =
            self.peak_phase.map(|phase| format!(", in the {}", peak_chart::phase_name(phase))).unwrap_or_default();
        // Only a recording has a timeline with no events.
        let scope = if self.event_count == 0 { ", including memory outside allocators" } else { "" };
        let figure = bounded(self.peak_bytes, self.peak_ceiling_bytes);
        let peak = self.has_timeline().then(|| format!(" The peak in use is {figure}{at}{phase}{scope}."));
        let end = self
            .reserved_bytes
            .map_or("the reserved memory is unknown".into(), |bytes| format!("{} reserved at the end", size(bytes)));
        format!("GPU {}: {end}.{}", self.device, peak.unwrap_or_default())
    }

    fn lists(&self) -> impl Iterator<Item = (&'static str, &[Line])> {
        let peak = (self.peak_lines != self.lines).then_some(("At the peak", &*self.peak_lines));
        peak.into_iter().chain([("At the end", &*self.lines)]).filter(|(_, lines)| !lines.is_empty())
    }
}

/// Every leak and the first errors, and a remark on the rest.
fn shown_findings(report: &Report, most: usize) -> (Vec<Finding>, Option<String>) {
    let (failures, others): (Vec<_>, Vec<_>) = report.findings.iter().partition(|one| one.kind == FindingKind::Oom);
    let remark = match failures.len().saturating_sub(most) {
        0 if report.devices.iter().all(|device| device.seconds == 0.0 && device.event_count == 0) => None,
        0 if !report.findings.is_empty() => None,
        0 if report.devices.iter().any(|device| device.can_tell_leaks) => {
            Some("No leak and no out-of-memory error was found.".into())
        }
        0 => Some("The file has no out-of-memory error, and too little data to check for leaks.".into()),
        rest => Some(format!("`--json` has {}.", count(rest, "more out-of-memory error"))),
    };
    let placed = |one: &Finding| match one.device.filter(|_| report.devices.len() > 1) {
        Some(device) => Finding { summary: format!("GPU {device}: {}", one.summary), ..one.clone() },
        None => one.clone(),
    };
    (failures.into_iter().take(most).chain(others).map(placed).collect(), remark)
}
