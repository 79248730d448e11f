//! One process: its timeline, and under it its holders, owners, map, peak or findings.

use ratatui::{
    Frame,
    layout::{Constraint::*, Layout, Rect},
    style::{Style, Stylize},
    text::Line,
    widgets::{Block, Borders, Paragraph, Row as TableRow, Table, Wrap},
};
use vramscope_analysis::{actions::ActionInfo, advice::FrontEnd};
use vramscope_protocol::{
    Time,
    action_kind::ActionKind,
    event::EventKind,
    holder::Offer,
    ledger::Row,
    map::Map,
    problem::Result,
    process::Process,
    text::{duration, maybe_size, size},
    timeline::{Point, Subject},
};
use vramscope_render::{
    finding,
    headline::{Emphasis, as_of, gain, holders_age},
    holders::{DELETING, HolderText, name_receivers},
    ledger::{STACK, SWAPPED, library_label},
    owners, peak,
    process::{ProcessText, departure},
    rescue::{self, present_in},
    sketch,
};

use super::{
    app::{App, Click, Detail, Tab},
    host::Host,
    style::{self, ACCENT, ALARM, GAIN, text},
};

const AXIS_WIDTH: u16 = 10;
const SPAN_SECONDS: (f64, f64) = (30.0, 600.0);
const MAX_SENTENCE_ROWS: usize = 4;
const MAX_SEGMENTS: usize = 500;
const KEYS: [(char, &str, &str); 3] = [('a', "a", "more"), ('\x1b', "Esc", "back"), ('?', "?", "help")];
const ACTION_KEYS: [(ActionKind, char, &str); 4] = [
    (ActionKind::EmptyCache, 'e', "e"),
    (ActionKind::Reset, 'R', "R"),
    (ActionKind::Reclaim, 'r', "r"),
    (ActionKind::Swap, 'S', "S"),
];

/// The recommended action with its gain, and then Empty cache and Reset.
fn action_keys(process: &Process, recommended: Option<Offer>) -> Vec<(char, &'static str, String)> {
    let key = |action: ActionKind, remark: String| {
        let (_, key, name) = ACTION_KEYS.into_iter().find(|(own, ..)| *own == action)?;
        Some((key, name, format!("{}{remark}", action.label().to_lowercase())))
    };
    if let Some(parked) = &process.parked {
        let wake = ('W', "W", format!("wake {}", size(parked.size_bytes)));
        return Vec::from_iter(process.held_call().is_none().then_some(wake));
    }
    let best = recommended.as_ref().map(|offer| offer.action);
    let applies = |action: &ActionKind| {
        process.attached && Some(*action) != best && (*action == ActionKind::Reset || !process.memory.is_empty())
    };
    let plain = [ActionKind::EmptyCache, ActionKind::Reset].into_iter().filter(applies);
    let first = recommended.and_then(|offer| key(offer.action, format!(" {}", gain(&offer))));
    let remark = |action: ActionKind| if action.is_deleting() { " (deletes)" } else { "" }.into();
    first.into_iter().chain(plain.filter_map(|action| key(action, remark(action)))).collect()
}

fn sentence(process: &Process, detail: &Detail, now: Time) -> Line<'static> {
    let styled = |(words, emphasis): (String, Emphasis)| match emphasis {
        Emphasis::None => words.into(),
        Emphasis::Total => words.bold(),
        Emphasis::Gain => words.bold().fg(GAIN),
    };
    let trouble = present_in(process, now).or_else(|| process.limitation()).map(|it| text(&format!(" {it}")).fg(ALARM));
    detail.headline(process, now).pieces.into_iter().map(styled).chain(trouble).collect()
}

/// Each column is the fullest moment of its time. With no GPU in use, it is the host RAM. True if it has drawn a total
/// whose rows are unknown.
fn timeline(frame: &mut Frame, host: &Host, process: &Process, area: Rect) -> bool {
    let mut has_bare_total = false;
    let [axis, plot] = Layout::horizontal([Length(AXIS_WIDTH), Fill(1)]).areas(area);
    let devices =
        process.memory.iter().map(|ledger| Some(ledger.device)).chain(process.memory.is_empty().then_some(None));
    let timelines: Vec<_> =
        devices.filter_map(|device| host.state.timelines.get(&Subject { process: Some(process.id), device })).collect();
    let now = host.state.time;
    let span = timelines
        .iter()
        .filter_map(|it| it.0.first())
        .map(|first| now - first.time)
        .fold(SPAN_SECONDS.0, f64::max)
        .min(SPAN_SECONDS.1);
    let column = |at: u16| -> Vec<&Point> {
        let time = |at: u16| now - span * f64::from(plot.width - at) / f64::from(plot.width);
        timelines
            .iter()
            .filter_map(|it| it.between(time(at), time(at + 1)).iter().max_by_key(|point| point.top()))
            .collect()
    };
    let columns: Vec<_> = (0..plot.width).map(column).collect();
    let height = |points: &[&Point]| points.iter().map(|point| point.top()).sum::<u64>();
    let top = columns.iter().map(|points| height(points)).max().unwrap_or(0);
    for (points, x) in columns.iter().zip(plot.x..) {
        let rows =
            STACK.map(|row| (Some(row), points.iter().filter_map(|point| point.rows()[row as usize]).sum::<u64>()));
        for (level, y) in (plot.y..plot.bottom()).rev().enumerate() {
            let (middle, mut below) = ((level as f64 + 0.5) / f64::from(plot.height) * top as f64, 0);
            let row =
                rows.iter().find(|(_, bytes)| (below += bytes, middle < below as f64).1).and_then(|found| found.0);
            if middle < height(points) as f64 {
                has_bare_total |= row.is_none();
                frame.render_widget(style::cells(row, 1, "█"), Rect::new(x, y, 1, 1));
            }
        }
    }
    let last = if process.memory.is_empty() { "host RAM ".into() } else { format!("{} ago ", duration(span)) };
    for (label, place) in [(last, axis.rows().next_back()), (format!("{} ", size(top)), axis.rows().next())] {
        place.inspect(|place| frame.render_widget(Line::from(label.dim()).right_aligned(), *place));
    }
    has_bare_total
}

fn plain(lines: Vec<String>) -> Vec<Line<'static>> {
    lines.iter().map(|line| text(line).into()).collect()
}

fn fetched<T>(
    answer: &Option<Result<T>>,
    waiting: &str,
    show: impl Fn(&T) -> Vec<Line<'static>>,
) -> Vec<Line<'static>> {
    match answer {
        Some(Ok(found)) => show(found),
        Some(Err(problem)) => vec![text(&problem.detail).into()],
        None => vec![text(waiting).dim().into()],
    }
}

fn map_lines(map: &Map, width: u16) -> Vec<Line<'static>> {
    let mut lines = Vec::new();
    for part in map.devices.iter().filter(|part| !part.segments.is_empty()) {
        let (shown, rest) = sketch::chosen(&part.segments, MAX_SEGMENTS);
        lines.push(
            format!("GPU {}: one row for each segment, with the most stranded memory first", part.device).dim().into(),
        );
        for segment in shown {
            let cells = sketch::cells(segment, width.saturating_sub(AXIS_WIDTH + 12).into());
            let runs = cells.chunk_by(|a, b| a == b).map(|run| style::cells(Some(run[0]), run.len(), "■"));
            lines.push(
                [format!("{:>9} ", size(segment.size_bytes)).into()]
                    .into_iter()
                    .chain(runs)
                    .chain([text(&format!(" {:.10}", library_label(&segment.library).trim_end_matches(" allocators")))
                        .dim()])
                    .collect(),
            );
        }
        lines.extend(rest.map(|rest| format!("and {rest}").dim().into()));
    }
    if lines.is_empty() { vec!["The process has no segments on a GPU.".into()] } else { lines }
}

fn findings(host: &Host, process: &Process) -> Vec<Line<'static>> {
    let past = host.state.events.iter().rev().filter(|event| event.process == process.id).filter_map(|event| {
        match &event.what {
            EventKind::Finding { finding } if finding.cause.is_some() => Some(&**finding),
            _ => None,
        }
    });
    let rescues = host.state.events.iter().rev().filter(|event| event.process == process.id).filter_map(|event| {
        let EventKind::Rescue { rescue } = &event.what else { return None };
        Some(rescue::summary(std::slice::from_ref(rescue)))
    });
    let verdicts = process.findings.iter().chain(past).map(|one| finding::lines(one, &[], &FrontEnd::Screen));
    let lines: Vec<_> = verdicts.flat_map(|lines| lines.into_iter().chain([String::new()])).chain(rescues).collect();
    let mut lines =
        plain(if lines.is_empty() { vec!["No leak and no out-of-memory error has been seen.".into()] } else { lines });
    if let Some(status) = &process.rescue {
        let title = format!("Rescue's settings. `vramscope rescue {}` changes them.", process.pid);
        lines.extend([Line::default(), text(&title).dim().into()]);
        lines.extend(plain(rescue::settings_table(&status.settings)));
    }
    lines
}

/// False where there is no tree to draw.
fn tree(
    frame: &mut Frame,
    detail: &mut Detail,
    age: Option<String>,
    area: Rect,
    clicks: &mut Vec<(Rect, Click)>,
) -> bool {
    let branches = detail.branches();
    let Some(last) = branches.len().checked_sub(1) else { return false };
    let (place, count) = (detail.place.min(last), branches.len());
    let rows = branches.iter().map(|branch| {
        let (figure, path) = branch.part.map_or((branch.holder.figure().bold(), &branch.holder.name), |part| {
            (size(part.size_bytes).into(), &part.path)
        });
        let path = path
            .strip_prefix(&branch.holder.name)
            .filter(|rest| branch.depth > 0 && rest.starts_with([' ', '.', '[']))
            .map_or(&**path, |rest| rest.trim_start_matches([' ', '→']));
        let gain = branch.holder.safe_gain().filter(|_| branch.part.is_none());
        let swapped = branch.holder.swapped().filter(|_| branch.part.is_none());
        let swapped = swapped.map(|text| format!("  {text}")).unwrap_or_default();
        TableRow::new([
            Line::from(figure).right_aligned(),
            Line::from_iter([text(&format!("{}{path}", "  ".repeat(branch.depth))), swapped.dim()]),
            Line::from(gain.unwrap_or_default().fg(GAIN)).right_aligned(),
        ])
    });
    let table = Table::new(rows.collect::<Vec<_>>(), [Length(9), Fill(1), Length(23)])
        .row_highlight_style(Style::new().reversed().not_dim());
    let holder = branches[place].holder;
    let prevention = holder.prevention.as_ref().map(|line| format!("To prevent it: {line}"));
    let cut = detail
        .holders
        .iter()
        .flatten()
        .find_map(|found| found.incomplete.as_ref())
        .map(|why| format!("The search ended early. {why}"));
    let ways: Vec<_> = branches[place].deletions().iter().map(|(action, _)| action.command()).collect();
    let ways = ways.first().map(|_| format!("{DELETING}: {}. Press a to choose.", ways.join(", ")));
    let swap_key = |(action, _): (ActionKind, _)| {
        if action == ActionKind::Swap { "Press w to swap it." } else { "Press W to swap it back." }
    };
    let swaps = branches[place].swaps().into_iter().map(swap_key).map(String::from).reduce(|a, b| format!("{a} {b}"));
    let why = [age.map(|age| age + "."), cut, holder.why.clone(), name_receivers(holder), prevention, swaps, ways]
        .into_iter()
        .flatten()
        .collect::<Vec<_>>()
        .join(" ");
    let [list, below] = Layout::vertical([Fill(1), Length(3)]).areas(area);
    detail.place = place;
    detail.rows.select(Some(place));
    frame.render_stateful_widget(table, list, &mut detail.rows);
    frame.render_widget(Paragraph::new(text(&why).dim()).wrap(Wrap { trim: true }), below);
    clicks.extend(list.rows().zip(detail.rows.offset()..count).map(|(row, at)| (row, Click::Row(at))));
    true
}

/// The age of what the open tab shows, if the program may have changed its memory since then.
fn tab_age(process: &Process, detail: &Detail, now: Time) -> Option<String> {
    let time = match detail.tab {
        Tab::Holders => return holders_age(process, &process.memory, detail.holders.iter().flatten().next()?, now),
        Tab::Owners => detail.owners.iter().flatten().next()?.time,
        Tab::Map => detail.map.iter().flatten().next()?.time,
        Tab::Peak | Tab::Findings => return None,
    };
    as_of(time, now)
        .filter(|_| process.idle_since.is_none_or(|since| since > time) || process.memory != detail.asked.memory)
}

pub fn draw(frame: &mut Frame, app: &mut App, area: Rect) {
    app.clicks.clear();
    let now = app.host().state.time;
    let first =
        app.detail.as_ref().zip(app.process()).map(|(detail, own)| sentence(own, detail, now)).unwrap_or_default();
    let first = Paragraph::new(first).wrap(Wrap { trim: true });
    let sentence_rows = first.line_count(area.width).clamp(1, MAX_SENTENCE_ROWS);
    let heights = [
        Length(1),
        Length(1),
        Length(sentence_rows as u16),
        Length((area.height / 5).min(10)),
        Length(1),
        Length(1),
        Fill(1),
        Length(1),
    ];
    let [title, name, holds, chart, key, tabs, body, footer] = Layout::vertical(heights).areas(area);
    style::title(frame, app, title);
    let shown = app.detail.as_ref().zip(app.process());
    let own = shown.map(|(detail, process)| action_keys(process, detail.headline(process, now).recommended));
    let own = own.iter().flatten().map(|(key, name, meaning)| (*key, *name, &**meaning));
    // A process that has left the list has no more actions.
    let general = KEYS.into_iter().skip(usize::from(shown.is_none()));
    style::footer(frame, app, footer, &own.chain(general).collect::<Vec<_>>());
    let (host, Some(detail)) = (&app.hosts[app.shown], &mut app.detail) else { return };
    let Some(process) = host.state.processes.get(&detail.id) else {
        let why = departure(&format!("PID {}", detail.id.pid), host.state.exit_time(detail.id).is_some());
        return frame.render_widget(Paragraph::new(why).wrap(Wrap { trim: true }), holds.union(chart));
    };
    frame.render_widget(
        Line::from_iter([
            text(&process.name).bold(),
            text(&format!("  PID {} · {} · {}", process.pid, process.user, process.command)).dim(),
        ]),
        name,
    );
    frame.render_widget(first, holds);
    let has_bare_total = timeline(frame, host, process, chart) && !process.memory.is_empty();
    let rows = Row::ALL.map(Some);
    if process.memory.iter().any(|ledger| ledger.in_use_bytes.is_some()) {
        let figure = |row: Option<Row>| {
            let bytes = format!(" {}", maybe_size(process.sum(|ledger| ledger.row(row?))));
            if key.width >= 100 { bytes + " " } else { bytes.replace(" GiB", "G").replace(" MiB", "M") }
        };
        frame.render_widget(style::legend(&rows, key.width.into(), figure), key);
    }
    let swapped = process.memory.iter().filter_map(|ledger| ledger.swapped_bytes).reduce(|a, b| a + b);
    let swapped = swapped.map(|bytes| format!(" {} {} ", SWAPPED.0, size(bytes))).unwrap_or_default();
    // The line above has no room for these.
    let age = tab_age(process, detail, now);
    let (age, age_below) =
        if swapped.is_empty() || tabs.width >= 100 || detail.tab != Tab::Holders { (age, None) } else { (None, age) };
    let mut more = Line::from(age.map(|age| format!(" {age} ")).unwrap_or_default() + &swapped);
    if has_bare_total {
        more.push_span(" ");
        more.extend(
            style::legend(&[None], tabs.width.into(), |_| String::new()).spans.into_iter().map(Stylize::not_dim),
        );
    }
    frame.render_widget(Block::new().borders(Borders::TOP).title(more.right_aligned()).dim(), tabs);
    let mut x = tabs.x + 1;
    for (tab, label) in Tab::ALL {
        let own = Rect { x, width: label.len() as u16 + 2, ..tabs }.intersection(tabs);
        let label = format!(" {label} ").not_dim();
        frame.render_widget(if tab == detail.tab { label.bold().fg(ACCENT).reversed() } else { label }, own);
        app.clicks.push((own, Click::Tab(tab)));
        x = own.right() + 1;
    }
    if detail.tab == Tab::Holders && process.parked.is_none() && tree(frame, detail, age_below, body, &mut app.clicks) {
        return;
    }
    let lines = match detail.tab {
        Tab::Holders if process.parked.is_some() => vec!["A parked process has nothing on the GPU.".into()],
        Tab::Holders if process.lacks_probe() && host.source.is_some() => {
            vec!["The process has no probe. Press A to attach.".into()]
        }
        Tab::Holders => fetched(&detail.holders, "Searching…", |_| vec!["The search found nothing in use.".into()]),
        Tab::Owners => {
            fetched(&detail.owners, "Asking…", |found| plain(owners::lines(found, false, &FrontEnd::Screen)))
        }
        Tab::Map => fetched(&detail.map, "Asking…", |map| map_lines(map, body.width)),
        Tab::Peak => fetched(&detail.peak, "Press p to record the next step and see how to lower its peak.", |found| {
            plain(peak::lines(found))
        }),
        Tab::Findings => findings(host, process),
    };
    scrolled(frame, lines, &mut detail.place, body);
}

/// `place` is the first row that is shown. The last row tells how many are below the screen.
fn scrolled(frame: &mut Frame, lines: Vec<Line>, place: &mut usize, area: Rect) {
    let paragraph = Paragraph::new(lines).wrap(Wrap { trim: false });
    let beyond = paragraph.line_count(area.width).saturating_sub(area.height.into());
    *place = beyond.min(*place);
    let [body, sign] = Layout::vertical([Fill(1), Length((beyond > *place).into())]).areas(area);
    frame.render_widget(paragraph.scroll((*place as u16, 0)), body);
    frame.render_widget(style::more_lines(beyond - *place + 1).dim(), sign);
}
