//! What the view needs from this host, a server or a recording, and what their threads tell it.

use ratatui::crossterm::event::Event;
use rustix::process::Signal;
use vramscope_protocol::{
    action::{Action, ActionRequest},
    device::DeviceRef,
    holder::Holders,
    map::Map,
    owner::Owners,
    peak::Peak,
    problem::Result,
    process_id::ProcessId,
    record::Record,
};

/// Each call may take long, so it is made on a thread of its own.
pub trait Source: Send + Sync {
    fn holders(&self, id: ProcessId, device: Option<DeviceRef>) -> Result<Holders>;
    fn owners(&self, id: ProcessId) -> Result<Owners>;
    fn map(&self, id: ProcessId) -> Result<Map>;
    fn peak(&self, id: ProcessId, go_on: &dyn Fn() -> bool) -> Result<Peak>;
    fn last_peak(&self, id: ProcessId) -> Result<Peak>;
    fn attach(&self, id: ProcessId) -> Result<()>;
    /// One that waits is cancelled when `go_on` says no.
    fn act(&self, id: ProcessId, request: ActionRequest, go_on: &dyn Fn(&Action) -> bool) -> Result<Action>;
    fn signal(&self, id: ProcessId, signal: Signal) -> Result<()>;
}

/// What is asked of one process.
pub enum Answer {
    Holders(Result<Holders>),
    Owners(Result<Owners>),
    Map(Result<Map>),
    Peak(Result<Box<Peak>>),
    /// A step that the program or another command has recorded.
    LastPeak(Result<Box<Peak>>),
    /// A dry run, with the request that would carry it out.
    Plan(Box<Action>, ActionRequest),
    Report(Box<Action>),
    Progress(String),
    Done(Result<String>),
}

/// A number is a host's place in the list.
pub enum Message {
    /// Records, of which there may be none, come once in each interval.
    Sample(usize, Vec<Record>),
    Lost(usize, &'static str),
    Answer(usize, ProcessId, Answer),
    Input(Event),
    Quit,
}
