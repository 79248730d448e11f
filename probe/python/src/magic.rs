//! Results as a cell's output, for `%vram`.

use vramscope_analysis::advice::FrontEnd;
use vramscope_protocol::{action::Action, device::DeviceRef, text::printable};
use vramscope_render::{action, html::frame, overview::Overview};

/// Text, and HTML.
pub type Output = (String, String);

pub fn plain(lines: &[String]) -> String {
    lines.iter().map(|line| printable(line)).collect::<Vec<_>>().join("\n")
}

/// `device` is the one that was typed.
pub fn overview(overview: &Overview, device: Option<DeviceRef>) -> Output {
    let front_end = FrontEnd::Magic(device);
    (plain(&overview.lines(&front_end)), frame(overview.markup(&front_end)))
}

pub fn report(report: &Action, front_end: &FrontEnd) -> Output {
    (plain(&action::lines(report, front_end)), frame(action::markup(report, front_end)))
}
