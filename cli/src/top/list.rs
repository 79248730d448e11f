//! The first screen: the GPUs with their history, and the processes.

use ratatui::{
    Frame,
    layout::{Alignment, Constraint::*, Layout, Rect},
    style::{Style, Stylize},
    text::Line,
    widgets::{Paragraph, Sparkline, Wrap},
};
use vramscope_analysis::families::Listed;
use vramscope_protocol::{
    device::Device,
    ledger::{Ledger, Row},
    process::Process,
    process_id::ProcessId,
    text::{duration, maybe_size, size},
};
use vramscope_render::{device::DeviceText, finding::FindingText, process::ProcessText};

use super::{
    app::{App, Click, Column},
    host::Host,
    style::{self, ACCENT, ALARM, GAIN, text},
};

const UNKNOWN: &str = "–";
/// From this width on there is room for longer bars.
const WIDE: u16 = 110;
const KEYS: [(char, &str, &str); 8] = [
    ('\n', "Enter", "open"),
    ('a', "a", "actions"),
    ('s', "s", "signal"),
    ('/', "/", "filter"),
    ('>', "< >", "sort"),
    ('t', "t", "tree"),
    ('?', "?", "help"),
    ('q', "q", "quit"),
];

fn maybe(figure: Option<impl std::fmt::Display>, unit: &str) -> String {
    figure.map_or(UNKNOWN.into(), |figure| format!("{figure}{unit}"))
}

/// In one unit, as a narrow column needs.
fn brief(seconds: f64) -> String {
    let (length, unit) = [(86400.0, "d"), (3600.0, "h"), (60.0, "m")]
        .into_iter()
        .find(|(length, _)| seconds >= 2.0 * length)
        .unwrap_or((1.0, "s"));
    format!("{:.0}{unit}", (seconds / length).floor().max(0.0))
}

/// The ledgers' rows added up, and then what is known only as a total.
fn pieces<'a>(ledgers: impl Iterator<Item = &'a Ledger> + Clone) -> impl Iterator<Item = (Option<Row>, u64)> {
    let rows = Row::ALL.map(|row| (Some(row), ledgers.clone().filter_map(|ledger| ledger.row(row)).sum::<u64>()));
    let rest = ledgers.map(Ledger::known_bytes).sum::<u64>().saturating_sub(rows.iter().map(|row| row.1).sum());
    rows.into_iter().chain([(None, rest)])
}

fn gpu(frame: &mut Frame, host: &Host, device: &Device, area: Rect, is_charted: bool) {
    let widths =
        [Length(if area.width >= WIDE { 32 } else { 21 }), Fill(1), Length(20), Length(5), Length(6), Length(6)];
    let [name, bar, amount, busy, heat, power] = Layout::horizontal(widths).spacing(1).areas(area);
    let number = format!("{} ", device.device).bold();
    frame.render_widget(
        Line::from_iter([
            if is_charted { number.fg(ACCENT) } else { number },
            text(device.title().trim_start_matches("NVIDIA ")),
        ]),
        name,
    );
    let ledgers = host
        .state
        .processes
        .values()
        .flat_map(|process| &process.memory)
        .filter(|ledger| ledger.device == device.device);
    frame.render_widget("─".repeat(bar.width.into()).dim(), bar);
    let all = pieces(ledgers).chain([(None, device.unattributed_bytes.unwrap_or(0))]);
    frame.render_widget(
        style::bar(all, device.total_bytes.unwrap_or(u64::MAX), bar.width)
            .spans
            .into_iter()
            .map(|span| span.not_dim())
            .collect::<Line>(),
        bar,
    );
    frame.render_widget(
        Line::from_iter([maybe_size(device.used_bytes).bold(), format!("/{}", maybe_size(device.total_bytes)).dim()])
            .right_aligned(),
        amount,
    );
    for (figure, unit, place) in [
        (device.utilization_percent, "%", busy),
        (device.temperature_celsius, " °C", heat),
        (device.power_watts, " W", power),
    ] {
        frame.render_widget(Line::from(maybe(figure, unit)).right_aligned(), place);
    }
}

fn history(frame: &mut Frame, host: &Host, device: &Device, area: Rect) {
    let Some(samples) = host.gauges.get(&device.device) else { return };
    let charts = [
        ("Memory", device.total_bytes, ACCENT),
        ("Utilisation", Some(100), GAIN),
        ("Temperature", Some(100), ALARM),
        ("Power", None, style::WHOLE),
    ];
    for (at, ((name, most, colour), area)) in
        charts.into_iter().zip(Layout::horizontal([Fill(1); 4]).spacing(2).areas::<4>(area)).enumerate()
    {
        let [label, chart] = Layout::vertical([Length(1), Fill(1)]).areas(area);
        let shown: Vec<_> =
            samples.iter().skip(samples.len().saturating_sub(chart.width.into())).map(|gauges| gauges[at]).collect();
        let highest = shown.iter().flatten().max().copied();
        let figure = if at == 0 { maybe_size(highest) } else { maybe(highest, ["%", " °C", " W"][at - 1]) };
        let gpu = if at == 0 { format!("GPU {} ", device.device) } else { String::new() };
        let title = if label.width >= 26 { format!("{gpu}{name}, max {figure}") } else { format!("{gpu}{name}") };
        frame.render_widget(title.dim(), label);
        // The least mark shows that there was a sample.
        let most = most.or(highest).unwrap_or(1).max(1);
        let raised =
            shown.iter().map(|value| value.map(|value| value.max(most / (8 * u64::from(chart.height.max(1))) + 1)));
        let chart = Rect { x: chart.right() - shown.len() as u16, width: shown.len() as u16, ..chart };
        frame.render_widget(Sparkline::default().data(raised).max(most).style(colour), chart);
    }
}

fn cell(host: &Host, process: &Process, column: Column, (width, largest): (u16, u64)) -> Line<'static> {
    let usage = host.usage.get(&process.id).copied().unwrap_or_default();
    match column {
        Column::Pid => process.pid.to_string().into(),
        Column::User => text(&process.user).into(),
        Column::Gpu if process.memory.len() > 1 && width < 5 => format!("{}+", process.memory[0].device).into(),
        Column::Gpu => {
            process.memory.iter().map(|ledger| ledger.device.to_string()).collect::<Vec<_>>().join(",").into()
        }
        Column::Memory if process.parked.is_some() => "parked".into(),
        Column::Memory if process.memory.is_empty() => "none".dim().into(),
        Column::Memory => maybe_size(process.sum(|ledger| ledger.total_bytes)).bold().into(),
        Column::Ledger => style::bar(pieces(process.memory.iter()), largest, width),
        Column::Freeable => match process.sum(|ledger| ledger.cached_bytes) {
            Some(bytes @ 1..) => size(bytes).fg(GAIN).into(),
            _ if process.lacks_probe() => "no probe".dim().into(),
            _ if process.memory.is_empty() => Line::default(),
            bytes => maybe_size(bytes).dim().into(),
        },
        Column::Cpu => maybe(usage.cpu_percent.map(f64::round), "%").into(),
        Column::Ram => maybe_size(process.host_bytes).into(),
        Column::Time => maybe(usage.age_seconds.map(brief), "").into(),
        Column::Idle => process.idle_seconds(host.state.time).map(brief).unwrap_or_default().into(),
        Column::Command => {
            let alarm = process.findings.first().map(|_| "! ".bold().fg(ALARM));
            let rank = process.rank.map(|rank| format!("rank {rank} ").fg(ACCENT));
            alarm
                .into_iter()
                .chain(process.held_call().map(|_| "waiting ".bold().fg(ALARM)))
                .chain(rank)
                .chain([text(&process.name), text(&format!("  {}", process.command)).dim()])
                .collect()
        }
    }
}

fn table(frame: &mut Frame, app: &mut App, own: Option<ProcessId>, area: Rect) {
    let is_wide = area.width >= WIDE;
    let widths = if is_wide { [7, 9, 5, 9, area.width / 7, 8, 5, 8, 4, 4] } else { [7, 6, 3, 9, 6, 8, 4, 8, 4, 0] };
    let places =
        Layout::horizontal(widths.into_iter().map(|width| Length(width + u16::from(width > 0))).chain([Fill(1)]))
            .split(area);
    let place = |column: Column, y| Rect {
        y,
        height: 1,
        width: places[column as usize].width.saturating_sub(1),
        ..places[column as usize]
    };
    let side = |column| {
        if [Column::User, Column::Ledger, Column::Command].contains(&column) {
            Alignment::Left
        } else {
            Alignment::Right
        }
    };
    let mut clicks = Vec::new();
    for (column, head) in Column::ALL
        .into_iter()
        .zip(["PID", "USER", "GPU", "MEMORY", "LEDGER", "FREEABLE", "CPU", "RAM", "TIME", "IDLE", "COMMAND"])
    {
        let head = if column == app.sort { head.bold().underlined().fg(ACCENT) } else { head.dim() };
        frame.render_widget(Line::from(head).alignment(side(column)), place(column, area.y));
        clicks.push((place(column, area.y), Click::Sort(column)));
    }
    let (listed, room) = (app.listed(), usize::from(area.height.saturating_sub(1)));
    let selected = listed.iter().position(|row| matches!(row, Listed::Process(process, _) if Some(process.id) == own));
    let offset =
        selected.map_or(0, |at| app.rows.offset().min(at.saturating_sub(1)).max((at + 1).saturating_sub(room)));
    let largest = app.host().state.processes.values().map(Process::known_bytes).max().unwrap_or(0);
    for ((at, row), y) in listed.iter().enumerate().skip(offset).zip(area.y + 1..area.bottom()) {
        let whole = Rect { y, height: 1, ..area };
        match row {
            Listed::Heading(name, about) => {
                frame.render_widget(Line::from_iter([text(name).bold(), format!("  {about}").dim()]), whole)
            }
            Listed::Process(process, is_under) => {
                for column in Column::ALL {
                    let mut line =
                        cell(app.host(), process, column, (place(column, y).width, largest)).alignment(side(column));
                    line.spans.splice(..0, (*is_under && column == Column::Command).then(|| "└ ".dim()));
                    frame.render_widget(line, place(column, y));
                    if Some(at) == selected && column != Column::Ledger {
                        frame
                            .buffer_mut()
                            .set_style(Rect { y, height: 1, ..places[column as usize] }, Style::reset().reversed());
                    }
                }
                clicks.push((whole, Click::Row(at)));
            }
        }
    }
    if listed.is_empty() {
        let why = if app.filter.is_empty() {
            "No process holds GPU memory or has a probe."
        } else {
            "No process matches. Esc clears the filter."
        };
        frame.render_widget(
            Line::from(why.dim()).centered(),
            Rect { y: area.y + 2, height: 1, ..area }.intersection(area),
        );
    }
    *app.rows.offset_mut() = offset;
    app.clicks.extend(clicks);
}

/// What is worth saying of the selected process.
fn remark(app: &App, selected: Option<&Process>) -> Line<'static> {
    let Some(process) = selected else {
        return text(app.host().state.hello.notice.as_deref().unwrap_or("")).into();
    };
    let parked = process
        .parked
        .as_ref()
        .map(|it| format!("Parked with {}, {} ago.", size(it.size_bytes), duration(app.host().state.time - it.since)));
    let bare = (process.lacks_probe() && process.permitted)
        .then(|| "The process has no probe, so only its total is known. Press A to attach.".into());
    if let Some(rescue) = vramscope_render::rescue::present_in(process, app.host().state.time) {
        return text(&rescue).into();
    }
    match process.findings.first() {
        Some(finding) => Line::from_iter([format!("{}. ", finding.title()).bold().fg(ALARM), text(&finding.account())]),
        None => text(&parked.or(process.limitation()).or(bare).unwrap_or_else(|| process.command.clone())).dim().into(),
    }
}

pub fn draw(frame: &mut Frame, app: &mut App, area: Rect) {
    app.clicks.clear();
    let (devices, height) = (app.host().state.devices.clone(), area.height);
    let gpu_rows = (devices.len() as u16).min(height / 3);
    let chart_rows = if devices.is_empty() { 0 } else { (height.saturating_sub(gpu_rows) / 5).min(8) };
    let heights = [
        Length(1),
        Length(gpu_rows),
        Length(1),
        Length(chart_rows),
        Length(chart_rows.min(1)),
        Fill(1),
        Length(2),
        Length(1),
    ];
    let [title, gpus, key, charts, _, processes, about, footer] = Layout::vertical(heights).areas(area);
    style::title(frame, app, title);
    let selected = app.process();
    frame.render_widget(Paragraph::new(remark(app, selected)).wrap(Wrap { trim: true }), about);
    let (own, wanted) = (selected.map(|it| it.id), app.gpu.or_else(|| Some(selected?.memory.first()?.device)));
    let charted = devices.iter().position(|device| Some(device.device) == wanted).unwrap_or(0);
    for ((at, device), area) in
        devices.iter().enumerate().skip((charted + 1).saturating_sub(gpu_rows.into())).zip(gpus.rows())
    {
        gpu(frame, app.host(), device, area, at == charted);
        app.clicks.push((area, Click::Gpu(device.device)));
    }
    let beside_filter = usize::from(key.width).saturating_sub("Filter:  ".len() + app.filter.len());
    let rows = [&Row::ALL.map(Some)[..], &[None]].concat();
    frame.render_widget(style::legend(&rows, beside_filter, |_| " ".into()).right_aligned(), key);
    if !app.filter.is_empty() {
        frame.render_widget(text(&format!("Filter: {} ", app.filter)).fg(ALARM), key);
    } else if devices.len() > gpu_rows.into() {
        frame.render_widget(format!("g: {} more", devices.len() - usize::from(gpu_rows)).dim(), key);
    }
    devices.get(charted).inspect(|device| history(frame, app.host(), device, charts));
    table(frame, app, own, processes);
    style::footer(frame, app, footer, &KEYS);
}
