//! Colours and bars, and the lines at the top and the bottom that every screen has.

use std::sync::LazyLock;

use ratatui::{
    Frame,
    buffer::Buffer,
    layout::Rect,
    style::{Color, Stylize},
    text::{Line, Span},
};
use vramscope_protocol::{
    ledger::Row,
    text::{clip, count, duration, printable},
};
use vramscope_render::ledger::RowStyle;

use super::{
    app::{App, Click},
    host::Feed,
};

/// From the 256 that every terminal has, and tmux passes on. The rows' are nearest to the page's.
pub const ACCENT: Color = Color::Indexed(68);
pub const GAIN: Color = Color::Indexed(35);
pub const ALARM: Color = Color::Indexed(172);
pub const WHOLE: Color = Color::Indexed(104);
const ROWS: [u8; 5] = [32, 79, 214, 175, 247];
/// The rows differ without their colours too.
const GLYPHS: [&str; 5] = ["█", "▒", "░", "▓", "·"];

static IS_PLAIN: LazyLock<bool> = LazyLock::new(|| std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty()));

pub fn finish(buffer: &mut Buffer) {
    if *IS_PLAIN {
        buffer.content.iter_mut().for_each(|cell| (cell.fg, cell.bg) = (Color::Reset, Color::Reset));
    }
}

/// Text from a process, with its escapes spelt out.
pub fn text(text: &str) -> Span<'static> {
    printable(text).into()
}

/// The sign that a text goes on below the screen.
pub fn more_lines(hidden: usize) -> Line<'static> {
    Line::from(format!(" ↓ {} ", count(hidden, "more line"))).right_aligned()
}

/// So many cells of a row or, with none, of a total whose rows are unknown.
pub fn cells(row: Option<Row>, count: usize, solid: &str) -> Span<'static> {
    let glyph = if *IS_PLAIN { row.map_or("#", |row| GLYPHS[row as usize]) } else { solid };
    glyph.repeat(count).fg(row.map_or(WHOLE, |row| Color::Indexed(ROWS[row as usize])))
}

/// `whole` bytes would fill the width.
pub fn bar(pieces: impl IntoIterator<Item = (Option<Row>, u64)>, whole: u64, width: u16) -> Line<'static> {
    let (mut bytes, mut drawn) = (0.0, 0);
    let piece = |(row, size): (Option<Row>, u64)| {
        bytes += size as f64;
        let end = ((bytes / whole.max(1) as f64 * f64::from(width)).round() as usize)
            .max(usize::from(size > 0))
            .clamp(drawn, width.into());
        cells(row, end - std::mem::replace(&mut drawn, end), "■")
    };
    pieces.into_iter().map(piece).collect()
}

/// `None` is memory of which only the total is known. Labels are shortened if the legend would be wider than `width`.
pub fn legend(rows: &[Option<Row>], width: usize, figure: impl Fn(Option<Row>) -> String) -> Line<'static> {
    let line = |is_short: bool| -> Line<'static> {
        let label = |row| match row {
            Some(Row::Unclaimed) if is_short => "Outside",
            Some(row) => Row::label(row),
            None => "Total only",
        };
        rows.iter().flat_map(|row| [cells(*row, 1, "■"), format!(" {}{} ", label(*row), figure(*row)).dim()]).collect()
    };
    line(line(false).width() > width)
}

pub fn title(frame: &mut Frame, app: &App, area: Rect) {
    let host = app.host();
    let names = app.hosts.iter().enumerate().map(|(at, host)| (at, text(&format!(" {} ", host.state.hello.host))));
    let names = names.map(|(at, name)| {
        if at != app.shown {
            name.dim()
        } else if app.hosts.len() > 1 {
            name.reversed()
        } else {
            name
        }
    });
    let hello = &host.state.hello;
    let state = match &host.feed {
        Feed::Recording(playback, moment, _) => {
            let (place, length) = (duration(moment - playback.range.0), duration(playback.range.1 - playback.range.0));
            text(&format!(
                "{place} of {length}{} · {}",
                if host.is_paused { ", paused" } else { "" },
                hello.recording.as_deref().unwrap_or("A recording")
            ))
            .fg(ALARM)
        }
        _ => text(&hello.driver.as_ref().map(|version| format!("driver {version}")).unwrap_or_default()).dim(),
    };
    let left: Line = ["vramscope ".bold().fg(ACCENT)].into_iter().chain(names).collect();
    let room = usize::from(area.width).saturating_sub(left.width() + 2);
    frame.render_widget(Line::from(Span::styled(clip(&state.content, room), state.style)).right_aligned(), area);
    frame.render_widget(left, area);
}

/// Each is a key, its name and what it does, and can be clicked.
pub fn keys(frame: &mut Frame, app: &mut App, mut area: Rect, keys: &[(char, &str, &str)]) {
    for (key, name, meaning) in keys {
        let line = Line::from_iter([name.bold().fg(ACCENT), format!(" {meaning}  ").into()]);
        let own = Rect { width: (line.width() as u16).min(area.width), ..area };
        frame.render_widget(line, own);
        app.clicks.push((own, Click::Key(*key)));
        (area.x, area.width) = (area.x + own.width, area.width - own.width);
    }
}

/// What is under way takes the place of the keys.
pub fn footer(frame: &mut Frame, app: &mut App, area: Rect, usual: &[(char, &str, &str)]) {
    match (&app.running, app.host().trouble) {
        (Some(running), _) => frame
            .render_widget(Line::from_iter(["Esc".bold().fg(ACCENT), " cancels  ".into(), text(&running.words)]), area),
        _ if app.is_typing => {
            frame.render_widget(Line::from_iter(["Filter: ".bold(), text(&app.filter), " ".reversed()]), area)
        }
        (_, Some(trouble)) => frame.render_widget(trouble.fg(ALARM), area),
        _ => keys(frame, app, area, usual),
    }
}
