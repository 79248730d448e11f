//! Printing. Text from processes passes through `printable`, and a closed pipe is no error.

use std::{
    io::{ErrorKind, Write, stderr, stdout},
    sync::OnceLock,
};

use anyhow::{Context, Result};
use serde::Serialize;
use vramscope_protocol::{device::DeviceRef, problem::Problem, text::printable};
use vramscope_render::advice::as_commands;

static SUBJECT: OnceLock<(u32, Option<DeviceRef>)> = OnceLock::new();

/// From now on, each hint is printed as a whole command for this process.
pub fn speak_of(pid: u32, device: Option<DeviceRef>) {
    let _ = SUBJECT.set((pid, device));
}

fn typed(line: &str) -> String {
    let line = printable(line);
    SUBJECT.get().map(|(pid, device)| as_commands(&line, *pid, device.as_ref())).unwrap_or(line)
}

pub fn say(line: impl AsRef<str>) {
    let _ = writeln!(stdout(), "{}", typed(line.as_ref()));
}

/// For what is not the command's result.
pub fn remark(line: impl AsRef<str>) {
    let _ = writeln!(stderr(), "{}", typed(line.as_ref()));
}

pub fn json(value: &impl Serialize) {
    let _ = writeln!(stdout(), "{}", serde_json::to_string(value).unwrap_or_default());
}

/// For a command whose output is all that it does, so that a full disk is a failure.
pub fn whole(text: &str) -> Result<()> {
    match writeln!(stdout(), "{text}") {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written.context("Cannot write to standard output. Send it elsewhere"),
    }
}

pub fn failure(error: &anyhow::Error, as_json: bool) {
    if let Some(problem) = error.downcast_ref::<Problem>().filter(|_| as_json) {
        json(problem);
    }
    remark(format!("vramscope: {error:#}"));
}
