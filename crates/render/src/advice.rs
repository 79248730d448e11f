//! Advice names commands, in backticks. Where a button or a magic does the same, this names that one.

use std::path::Path;

use vramscope_analysis::actions::ActionInfo;
use vramscope_protocol::{action::Action, action_kind::ActionKind, device::DeviceRef, finding::Finding};

/// A command that has a counterpart in the page.
#[derive(Debug, PartialEq)]
pub enum Command<'a> {
    /// With the holders that it names, if any.
    Action(ActionKind, &'a str),
    Holders,
    Growth,
    Log,
    Processes,
}

impl<'a> Command<'a> {
    /// `code` is the text between two backticks.
    pub fn parse(code: &'a str) -> Option<Self> {
        let whole = code.strip_prefix("vramscope ");
        let words = whole.unwrap_or(code);
        let (name, rest) = words.split_once(' ').unwrap_or((words, ""));
        // Only a whole command has a PID.
        let rest = if whole.is_some() { rest.split_once(' ').map_or("", |(_, after)| after) } else { rest };
        match name {
            "holders" if rest.starts_with("--growth") => Some(Self::Growth),
            "holders" if !words.contains("--") => Some(Self::Holders),
            "log" if whole.is_some() => Some(Self::Log),
            "ps" if whole.is_some() => Some(Self::Processes),
            _ => ActionKind::ALL.into_iter().find(|action| action.command() == name).map(|it| Self::Action(it, rest)),
        }
    }

    fn as_magic(&self) -> Option<String> {
        match self {
            Self::Action(action, holders) if action.is_done_by_probe() => {
                Some(format!("%vram {} {holders}", action.command()).trim_end().into())
            }
            // Each search tells what has grown since the last.
            Self::Holders | Self::Growth => Some("%vram".into()),
            _ => None,
        }
    }
}

/// A file's name, as it must be typed in a command.
pub fn as_argument(path: &Path) -> String {
    let text = path.to_string_lossy();
    let text = if text.starts_with('-') { format!("./{text}").into() } else { text };
    shlex::try_quote(&text).unwrap_or_default().into()
}

/// `text`, with `%vram` wherever that can do what a command in it does.
pub fn with_magics(text: &str) -> String {
    let piece = |(at, piece): (usize, &str)| {
        Command::parse(piece).filter(|_| at % 2 == 1).and_then(|command| command.as_magic()).unwrap_or(piece.into())
    };
    text.split('`').enumerate().map(piece).collect::<Vec<_>>().join("`")
}

/// `text`, with each command in it as it is typed at a shell for that process.
pub fn as_commands(text: &str, pid: u32, device: Option<&DeviceRef>) -> String {
    let whole = |code: &str| {
        let (name, rest) = code.split_once(' ').unwrap_or((code, ""));
        let action = ActionKind::ALL.into_iter().find(|action| action.command() == name);
        if let Some((name, rest)) = code.strip_prefix("vramscope ").and_then(|words| words.split_once(" PID")) {
            return Some(format!("vramscope {name} {pid}{rest}"));
        }
        let rest = match action {
            Some(action) if action.takes_holders() => Some(rest).filter(|rest| !rest.is_empty())?,
            _ if rest.is_empty() && (action.is_some() || ["holders", "owners"].contains(&name)) => rest,
            _ if code == "vramscope holders" => return Some(format!("{code} {pid}{}", device_flag(device))),
            _ => return None,
        };
        // An id may have spaces or brackets in it. A part has been quoted already.
        let is_plain = rest.starts_with(['\'', '"']) || rest.chars().all(|c| c.is_alphanumeric() || "_.:-".contains(c));
        let rest = if is_plain { rest.into() } else { format!("'{}'", rest.replace('\'', r"'\''")) };
        let device = device.filter(|_| name != "owners" && action.is_none_or(|action| action.is_done_by_probe()));
        Some(format!("vramscope {name} {pid} {rest}").trim_end().to_owned() + &device_flag(device))
    };
    let piece =
        |(at, piece): (usize, &str)| Some(piece).filter(|_| at % 2 == 1).and_then(whole).unwrap_or(piece.into());
    text.split('`').enumerate().map(piece).collect::<Vec<_>>().join("`")
}

/// The option that names this device, with a space before it. With no device it is empty.
pub fn device_flag(device: Option<&DeviceRef>) -> String {
    device.map(|device| format!(" --device {device}")).unwrap_or_default()
}

pub fn report_with_magics(mut report: Action) -> Action {
    let remarks = report.steps.iter_mut().flat_map(|step| step.note.iter_mut().chain(&mut step.skipped));
    for text in remarks.chain(&mut report.notes) {
        *text = with_magics(text);
    }
    report
}

pub fn finding_with_magics(finding: Finding) -> Finding {
    Finding { advice: with_magics(&finding.advice), ..finding }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_a_magic_can_do_is_reworded() {
        for (text, reworded) in [
            ("Run `compact`, or drop it.", "Run `%vram compact`, or drop it."),
            ("`clear 'a[0]'` frees it.", "`%vram clear 'a[0]'` frees it."),
            ("`vramscope holders PID --growth 5s` names it.", "`%vram` names it."),
            ("`vramscope reclaim 41`", "`%vram reclaim`"),
        ] {
            assert_eq!(with_magics(text), reworded);
        }
        let kept = "`vramscope wake 41`, `vramscope ps`, `vramscope holders --json`, `%vram reset`, `dropout`, `log`";
        assert_eq!(with_magics(kept), kept);
    }
}
