//! Events and the log of actions, in words.

use vramscope_analysis::actions::ActionInfo;
use vramscope_protocol::{
    action::ActionState,
    action_kind::ActionKind,
    device::DeviceRef,
    event::{CellMemory, EventKind},
    past::Logged,
    text::{self, size},
};

use crate::finding::FindingText;

/// An event's words.
pub trait EventText {
    /// Whether it is an action by which the owner lost nothing.
    fn is_harmless(&self) -> bool;
    /// What the owner is told of it, if someone else did it.
    fn announcement(&self) -> Option<String>;
    fn label(&self) -> String;
}

impl EventText for EventKind {
    fn is_harmless(&self) -> bool {
        matches!(self, Self::Action { action, skipped, .. } if skipped.is_some() || action.definition().loss_notice.is_none())
    }

    fn announcement(&self) -> Option<String> {
        let Self::Action { action, freed_bytes, asked: Some(asked), failed, .. } = self else { return None };
        let kept = match action.definition().loss_notice.filter(|_| !self.is_harmless()) {
            None => "Nothing was lost.",
            Some(_) if *failed => "The action failed before it finished. `vramscope log` shows what was done.",
            Some(notice) => notice,
        };
        let freed = freed_bytes.filter(|bytes| *bytes > 0).map(|bytes| format!(", which freed {}", text::size(bytes)));
        let is_rescue =
            *action == ActionKind::EmptyCache && asked.trigger == Some(vramscope_protocol::action::Trigger::Rescue);
        let (by, action, freed) = (&asked.by, action.command(), freed.unwrap_or_default());
        // Rescues that race each other may all ask for one cache.
        let is_needless = is_rescue && freed.is_empty();
        (asked.is_announced && !is_needless)
            .then(|| format!("`{action}` was run on this process{freed}. The action was requested by {by}. {kept}"))
    }

    fn label(&self) -> String {
        match self {
            Self::Cell { count: Some(count), .. } => format!("In [{count}]"),
            Self::Cell { count: None, .. } => "A cell".into(),
            Self::Error { name } | Self::Phase { name, .. } => name.clone(),
            Self::Action { action: ActionKind::Wake, .. } => "Woken".into(),
            Self::Action { action, failed: true, .. } => format!("{} failed", action.label()),
            Self::Action { action, skipped: Some(_), .. } => format!("{} was skipped", action.label()),
            Self::Action { action: ActionKind::SwapBack, .. } => "Swapped back".into(),
            Self::Action { action, freed_bytes: Some(bytes), .. } => {
                format!("{} freed {}", action.label(), text::size(*bytes))
            }
            Self::Action { action, freed_bytes: None, .. } => action.label().into(),
            Self::Finding { finding } => finding.title().into(),
            Self::Rescue { rescue } => crate::rescue::label(rescue),
            Self::Dropped { count } => format!("{count} earlier events were dropped"),
            Self::Exit => "Exited".into(),
            Self::Other => "An event from a newer version".into(),
        }
    }
}

/// A cell's two figures.
pub trait CellText {
    fn change(&self) -> String;
    fn peak(&self) -> String;
}

impl CellText for CellMemory {
    fn change(&self) -> String {
        if self.change_bytes == 0 { "0 B".into() } else { text::change(self.change_bytes) }
    }

    fn peak(&self) -> String {
        format!("{}{}", if self.peak_is_sampled { "≥ " } else { "" }, text::size(self.peak_bytes))
    }
}

/// How a logged action ended.
pub trait LoggedText {
    fn outcome(&self) -> String;
    /// The one device that it was limited to, as in `on GPU 1`.
    fn place(&self) -> Option<String>;
}

impl LoggedText for Logged {
    fn place(&self) -> Option<String> {
        self.device
            .as_ref()
            .map(|device| if *device == DeviceRef::Cpu { "on the CPU".into() } else { format!("on GPU {device}") })
    }

    fn outcome(&self) -> String {
        if let Some(why) = &self.skipped {
            return format!("skipped: {why}");
        }
        match (self.state, self.freed_bytes.filter(|_| self.action != ActionKind::Wake)) {
            (ActionState::Done, Some(0)) if self.action == ActionKind::Rescue => "waited or spilled".into(),
            (ActionState::Done, Some(bytes)) => format!("freed {}", size(bytes)),
            (ActionState::Done, None) => "done".into(),
            (ActionState::Cancelled, _) => "cancelled".into(),
            (ActionState::Failed, _) => self.error.as_ref().map_or("failed".into(), |why| format!("failed: {why}")),
            (ActionState::Unknown, _) => "unknown".into(),
            (ActionState::Waiting, _) => "waiting".into(),
            (ActionState::Running, _) => "running".into(),
        }
    }
}
