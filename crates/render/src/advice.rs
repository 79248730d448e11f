//! Advice names commands, in backticks. Where a button or a magic does the same, this names that one.

use vramscope_analysis::actions::ActionInfo;
use vramscope_protocol::{action::Action, action_kind::ActionKind, finding::Finding};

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

/// `text`, with `%vram` wherever that can do what a command in it does.
pub fn with_magics(text: &str) -> String {
    let piece = |(at, piece): (usize, &str)| {
        Command::parse(piece).filter(|_| at % 2 == 1).and_then(|command| command.as_magic()).unwrap_or(piece.into())
    };
    text.split('`').enumerate().map(piece).collect::<Vec<_>>().join("`")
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
