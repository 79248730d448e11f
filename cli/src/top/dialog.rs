//! Questions, menus and reports, which lie over the screen.

use ratatui::{
    Frame,
    layout::{Constraint::*, Layout},
    style::Stylize,
    text::Line,
    widgets::{Block, BorderType, Clear, Padding, Paragraph, Wrap},
};
use vramscope_protocol::text::clip;
use vramscope_render::holders::{DELETING, SAFE};

use super::{
    app::{App, Click, Dialog},
    style::{self, ACCENT, ALARM, GAIN, text},
};

const MAX_WIDTH: u16 = 110;
/// The border and the padding.
const FRAME_WIDTH: u16 = 4;

pub fn draw(frame: &mut Frame, app: &mut App) {
    let Some(dialog) = &mut app.dialog else { return };
    let (is_menu, colour) =
        (matches!(dialog, Dialog::Menu { .. }), if matches!(dialog, Dialog::Question { .. }) { ALARM } else { ACCENT });
    // For each line of a menu, its entry.
    let mut choices = Vec::new();
    let (title, lines, scroll, keys): (_, Vec<Line>, _, &[_]) = match dialog {
        Dialog::Text { title, lines, scroll } => {
            (title, lines.iter().map(|it| text(it).into()).collect(), Some(scroll), &[('\x1b', "Esc", "close")])
        }
        Dialog::Question { title, lines, scroll, .. } => (
            title,
            lines.iter().map(|it| text(it).into()).collect(),
            Some(scroll),
            &[('y', "y", "go ahead"), ('n', "n", "cancel")],
        ),
        Dialog::Menu { title, entries, headings, place, .. } => {
            let mut lines = Vec::new();
            for (at, (label, _)) in entries.iter().enumerate() {
                if let Some((_, heading)) = headings.iter().rfind(|(before, _)| *before == at) {
                    lines.push(match *heading {
                        SAFE => heading.bold().fg(GAIN).into(),
                        DELETING => heading.bold().fg(ALARM).into(),
                        _ => heading.bold().into(),
                    });
                    choices.push(None);
                }
                let label = text(&clip(label, usize::from(frame.area().width.saturating_sub(FRAME_WIDTH + 1))));
                lines.push(Line::from(if at == *place { label.reversed() } else { label }));
                choices.push(Some(at));
            }
            (title, lines, None, &[('\n', "Enter", "choose"), ('\x1b', "Esc", "cancel")])
        }
    };
    let title = text(&format!(" {title} ")).bold();
    let widest = lines.iter().map(Line::width).chain([title.width(), 36]).max().unwrap_or(0);
    let width = (widest.min(MAX_WIDTH.into()) as u16 + FRAME_WIDTH).min(frame.area().width).max(FRAME_WIDTH + 1);
    let paragraph = if is_menu { Paragraph::new(lines) } else { Paragraph::new(lines).wrap(Wrap { trim: false }) };
    let height = paragraph.line_count(width - FRAME_WIDTH).min(9999) as u16;
    let area = frame.area().centered(Length(width), Length(height + 4));
    let mut block = Block::bordered()
        .border_type(BorderType::Rounded)
        .border_style(colour)
        .padding(Padding::horizontal(1))
        .title(title);
    let [body, _, footer] = Layout::vertical([Fill(1), Length(1), Length(1)]).areas(block.inner(area));
    let hidden = height.saturating_sub(body.height);
    let scroll = scroll.map_or(0, |scroll| (*scroll = hidden.min(*scroll), *scroll).1);
    if hidden > scroll {
        block = block.title_bottom(style::more_lines((hidden - scroll).into()));
    }
    app.clicks = body.rows().zip(choices).filter_map(|(row, at)| Some((row, Click::Row(at?)))).collect();
    frame.render_widget(Clear, area);
    frame.render_widget(block, area);
    frame.render_widget(paragraph.scroll((scroll, 0)), body);
    style::keys(frame, app, footer, keys);
}
