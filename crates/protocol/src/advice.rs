//! Advice as data. Each front end writes a suggestion in its own way: as a command, a magic, a call or a button.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::action_kind::ActionKind;

/// Something that vramscope can show.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum View {
    Holders,
    /// The holders, by how much each has grown.
    Growth,
    Owners,
    Peak,
    Processes,
    /// From a newer version.
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Suggestion {
    /// An action on the process and the device that the advice is about.
    Action {
        action: ActionKind,
    },
    /// The same, for one holder or part.
    ActionOn {
        action: ActionKind,
        part: String,
    },
    Show {
        view: View,
    },
    /// An environment variable to start the program with.
    Setting {
        name: String,
        value: String,
    },
    /// A line of code, or a command of another tool.
    Code {
        line: String,
    },
    /// From a newer version.
    #[serde(other)]
    Unknown,
}

/// One piece of advice. With a suggestion, `text` is the rest of a sentence that starts with that suggestion.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Tip {
    pub suggestion: Option<Suggestion>,
    pub text: String,
}

impl Tip {
    pub fn say(text: impl Into<String>) -> Self {
        Self { suggestion: None, text: text.into() }
    }

    fn suggest(suggestion: Suggestion, text: impl Into<String>) -> Self {
        Self { suggestion: Some(suggestion), text: text.into() }
    }

    pub fn act(action: ActionKind, text: impl Into<String>) -> Self {
        Self::suggest(Suggestion::Action { action }, text)
    }

    pub fn act_on(action: ActionKind, part: &str, text: impl Into<String>) -> Self {
        Self::suggest(Suggestion::ActionOn { action, part: part.into() }, text)
    }

    pub fn show(view: View, text: impl Into<String>) -> Self {
        Self::suggest(Suggestion::Show { view }, text)
    }

    pub fn set(name: &str, value: &str, text: impl Into<String>) -> Self {
        Self::suggest(Suggestion::Setting { name: name.into(), value: value.into() }, text)
    }

    pub fn code(line: &str, text: impl Into<String>) -> Self {
        Self::suggest(Suggestion::Code { line: line.into() }, text)
    }
}

/// What to do about a finding or an owner.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Advice {
    /// The advice as text, with the command line's commands.
    #[serde(rename = "advice")]
    pub text: String,
    /// The same advice as data. It is left out where the text has no suggestion.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tips: Vec<Tip>,
}

impl Advice {
    pub fn to_tips(&self) -> Vec<Tip> {
        if self.tips.is_empty() && !self.text.is_empty() { vec![Tip::say(&self.text)] } else { self.tips.clone() }
    }
}

impl From<&str> for Advice {
    fn from(text: &str) -> Self {
        Self { text: text.into(), tips: Vec::new() }
    }
}
