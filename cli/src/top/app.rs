//! All that the view shows and remembers.

use std::{
    cmp::Ordering,
    sync::{Arc, atomic::AtomicBool, mpsc::Sender},
    thread::JoinHandle,
};

use ratatui::{layout::Rect, widgets::TableState};
use rustix::process::Signal;
use vramscope_analysis::families::{Listed, grouped};
use vramscope_protocol::{
    Time,
    action::ActionRequest,
    action_kind::ActionKind,
    holder::{Holder, Holders, Part},
    map::Map,
    owner::Owners,
    peak::Peak,
    problem::Result,
    process::Process,
    process_id::ProcessId,
};
use vramscope_render::{
    headline::Headline,
    holders::{HolderText, PartText, fold},
    process::LastRequest,
};

use super::{host::Host, source::Message};

#[derive(Clone, Copy, PartialEq)]
pub enum Column {
    Pid,
    User,
    Gpu,
    Memory,
    Ledger,
    Freeable,
    Cpu,
    Ram,
    Time,
    Idle,
    Command,
}

impl Column {
    pub const ALL: [Self; 11] = {
        use Column::*;
        [Pid, User, Gpu, Memory, Ledger, Freeable, Cpu, Ram, Time, Idle, Command]
    };
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Tab {
    #[default]
    Holders,
    Owners,
    Map,
    Peak,
    Findings,
}

impl Tab {
    pub const ALL: [(Self, &str); 5] = [
        (Self::Holders, "Holders"),
        (Self::Owners, "Owners"),
        (Self::Map, "Map"),
        (Self::Peak, "Peak"),
        (Self::Findings, "Findings"),
    ];
}

/// One process, opened. What is `None` has been asked for, and has not come yet.
#[derive(Default)]
pub struct Detail {
    pub id: ProcessId,
    pub tab: Tab,
    /// The selected holder, or how far the text is scrolled.
    pub place: usize,
    pub rows: TableState,
    /// The last request for the open tab's data, and the process's `peak_time` at that moment.
    pub asked: LastRequest,
    pub peak_time: Option<Time>,
    pub holders: Option<Result<Holders>>,
    pub owners: Option<Result<Owners>>,
    pub map: Option<Result<Map>>,
    pub peak: Option<Result<Box<Peak>>>,
}

/// A row of the holders' tree.
pub struct Branch<'a> {
    pub holder: &'a Holder,
    pub part: Option<&'a Part>,
    pub depth: usize,
}

impl Branch<'_> {
    /// The deleting actions that would work on it, each with the name to give.
    pub fn deletions(&self) -> Vec<(ActionKind, String)> {
        self.part.map_or_else(|| self.holder.deletions(), Part::deletions)
    }

    pub fn swaps(&self) -> Vec<(ActionKind, String)> {
        self.part.map_or_else(|| self.holder.swaps(), Part::swaps)
    }
}

impl Detail {
    pub fn headline(&self, process: &Process, now: Time) -> Headline {
        let found = self.holders.iter().flatten().next();
        Headline::of_parked(process).unwrap_or_else(|| Headline::new(process, &process.memory, found, "", now))
    }

    pub fn branches(&self) -> Vec<Branch<'_>> {
        let holders = self.holders.iter().flatten().flat_map(|found| fold(&found.holders, usize::MAX, false).0);
        let mut waiting: Vec<_> =
            holders.filter(|holder| !holder.is_minor()).map(|holder| Branch { holder, part: None, depth: 0 }).collect();
        let mut rows = Vec::new();
        waiting.reverse();
        while let Some(row) = waiting.pop() {
            let parts = row.part.map_or_else(|| row.holder.top_parts(), |part| part.parts.iter().collect());
            waiting.extend(parts.into_iter().rev().map(|part| Branch {
                holder: row.holder,
                part: Some(part),
                depth: row.depth + 1,
            }));
            rows.push(row);
        }
        rows
    }
}

#[derive(Clone)]
pub enum Task {
    /// A dry run leads to its question.
    Act(ActionRequest),
    Attach,
    Peak,
    Signal(&'static str, Signal),
}

/// A task is for the process that was selected when its dialog opened, whatever is selected by now.
pub type Subject = (usize, ProcessId);

pub enum Dialog {
    Text {
        title: String,
        lines: Vec<String>,
        scroll: u16,
    },
    Question {
        title: String,
        lines: Vec<String>,
        scroll: u16,
        subject: Subject,
        task: Task,
    },
    /// Each heading stands before the entry that has its number.
    Menu {
        title: String,
        entries: Vec<(String, Task)>,
        headings: Vec<(usize, &'static str)>,
        place: usize,
        subject: Subject,
    },
}

pub struct Running {
    pub words: String,
    pub is_cancelled: Arc<AtomicBool>,
    pub thread: JoinHandle<()>,
}

/// What a click on a part of the screen does.
#[derive(Clone, Copy)]
pub enum Click {
    Sort(Column),
    Row(usize),
    Gpu(u32),
    Tab(Tab),
    Key(char),
}

pub struct App {
    pub hosts: Vec<Host>,
    pub shown: usize,
    pub sender: Sender<Message>,
    pub selected: Option<ProcessId>,
    pub rows: TableState,
    /// The GPU whose history is drawn, where the user has chosen one.
    pub gpu: Option<u32>,
    pub sort: Column,
    pub is_reversed: bool,
    pub is_tree: bool,
    pub filter: String,
    pub is_typing: bool,
    pub detail: Option<Detail>,
    pub dialog: Option<Dialog>,
    pub running: Option<Running>,
    /// The screen shows what a recording's captions are about, until the user looks at something else.
    pub follows_captions: bool,
    /// As of the last drawing. The last lies on top.
    pub clicks: Vec<(Rect, Click)>,
}

impl App {
    pub fn new(hosts: Vec<Host>, sender: Sender<Message>) -> Self {
        Self {
            hosts,
            shown: 0,
            sender,
            selected: None,
            rows: TableState::default(),
            gpu: None,
            sort: Column::Memory,
            is_reversed: false,
            is_tree: true,
            filter: String::new(),
            is_typing: false,
            detail: None,
            dialog: None,
            running: None,
            follows_captions: true,
            clicks: Vec::new(),
        }
    }

    pub fn host(&self) -> &Host {
        &self.hosts[self.shown]
    }

    /// The one that is open, or else selected. Until the user chooses, that is the first.
    pub fn process(&self) -> Option<&Process> {
        match self.detail.as_ref().map(|detail| detail.id).or(self.selected) {
            Some(id) if self.detail.is_some() => self.host().state.processes.get(&id),
            Some(id) => self.processes().into_iter().find(|process| process.id == id),
            None => self.processes().first().copied(),
        }
    }

    /// Names go upwards, and figures downwards.
    fn compare(&self, a: &Process, b: &Process) -> Ordering {
        let figure = |process: &Process| {
            let usage = self.host().usage.get(&process.id).copied().unwrap_or_default();
            match self.sort {
                Column::Freeable => process.sum(|ledger| ledger.cached_bytes).map(|bytes| bytes as f64),
                Column::Ledger => process.sum(|ledger| ledger.in_use_bytes).map(|bytes| bytes as f64),
                Column::Cpu => usage.cpu_percent,
                Column::Ram => process.host_bytes.map(|bytes| bytes as f64),
                Column::Time => usage.age_seconds,
                Column::Idle => process.idle_since.map(|since| self.host().state.time - since),
                _ => Some(process.known_bytes() as f64),
            }
        };
        match self.sort {
            Column::Pid => a.pid.cmp(&b.pid),
            Column::User => a.user.cmp(&b.user),
            Column::Gpu => a.memory.first().map(|it| it.device).cmp(&b.memory.first().map(|it| it.device)),
            Column::Command => a.name.to_lowercase().cmp(&b.name.to_lowercase()),
            _ => figure(b).unwrap_or(-1.0).total_cmp(&figure(a).unwrap_or(-1.0)),
        }
    }

    pub fn listed(&self) -> Vec<Listed<'_>> {
        let matches = |process: &&Process| {
            let about = || {
                let gpus: String = process.memory.iter().map(|ledger| format!(" gpu{}", ledger.device)).collect();
                let (job, container) =
                    (process.job.as_ref().map_or("", |job| &job.name), process.container.as_deref().unwrap_or(""));
                format!("{} {} {} {} {job} {container}{gpus}", process.pid, process.user, process.name, process.command)
                    .to_lowercase()
            };
            self.filter.split_whitespace().all(|word| about().contains(&word.to_lowercase()))
        };
        let mut sorted: Vec<_> = self.host().state.processes.values().filter(matches).collect();
        sorted.sort_by(|a, b| if self.is_reversed { self.compare(b, a) } else { self.compare(a, b) });
        if self.is_tree {
            grouped(&sorted)
        } else {
            sorted.into_iter().map(|process| Listed::Process(process, false)).collect()
        }
    }

    pub fn processes(&self) -> Vec<&Process> {
        self.listed()
            .into_iter()
            .filter_map(|row| if let Listed::Process(process, _) = row { Some(process) } else { None })
            .collect()
    }
}
