//! A recording's captions: the line that shows them, and the screen that follows them.

use ratatui::{
    Frame,
    layout::{Constraint::*, Layout, Rect},
    style::Stylize,
    text::Line,
    widgets::{Paragraph, Wrap},
};
use vramscope_protocol::advice::View;

use super::{
    app::{App, Detail, Tab},
    style::{ACCENT, text},
};

pub fn follow(app: &mut App) {
    let Some(caption) = app.host().caption().filter(|_| app.follows_captions) else { return };
    let tab = match caption.view {
        Some(View::Peak) => Tab::Peak,
        Some(View::Owners) => Tab::Owners,
        _ => Tab::Holders,
    };
    app.detail = caption.process.map(|id| Detail { id, tab, ..Detail::default() });
}

/// Returns the part of the screen that is left.
pub fn draw(frame: &mut Frame, app: &App) -> Rect {
    let Some(caption) = app.host().caption() else { return frame.area() };
    let [own, rest] = Layout::vertical([Length(2), Fill(1)]).areas(frame.area());
    let line = Line::from_iter([
        text(&format!(" {} ", caption.title)).bold().fg(ACCENT).reversed(),
        text(&format!(" {}", caption.text.replace('`', ""))),
    ]);
    frame.render_widget(Paragraph::new(line).wrap(Wrap { trim: false }), own);
    rest
}
