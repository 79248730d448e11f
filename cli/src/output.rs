//! Printing. Text from processes passes through `printable`, and a closed pipe is no error.

use std::io::{ErrorKind, Write, stderr, stdout};

use anyhow::{Context, Result};
use serde::Serialize;
use vramscope_analysis::advice::FrontEnd;
use vramscope_protocol::{problem::Problem, text::printable};

pub fn say(line: impl AsRef<str>) {
    let _ = writeln!(stdout(), "{}", printable(line.as_ref()));
}

/// For what is not the command's result.
pub fn remark(line: impl AsRef<str>) {
    let _ = writeln!(stderr(), "{}", printable(line.as_ref()));
}

pub fn json(value: &impl Serialize) {
    let _ = writeln!(stdout(), "{}", serde_json::to_string(value).unwrap_or_default());
}

/// For a command whose output is all that it does, so that a full disk is a failure.
pub fn whole(text: &str) -> Result<()> {
    match writeln!(stdout(), "{text}") {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written.context("Cannot write to standard output. Redirect the output elsewhere"),
    }
}

pub fn failure(error: &anyhow::Error, as_json: bool, front_end: &FrontEnd) {
    let problem = error.downcast_ref::<Problem>();
    if let Some(problem) = problem.filter(|_| as_json) {
        json(problem);
    }
    let tips = problem.map(|problem| front_end.tips(&problem.tips)).unwrap_or_default();
    remark(format!("vramscope: {error:#} {tips}").trim_end());
}
