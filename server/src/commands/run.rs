//! `vramscope run`. It becomes the command, so the PID, the signals and the exit status are the command's own.

use std::{
    env,
    ffi::OsString,
    io::ErrorKind,
    os::unix::process::CommandExt,
    process::{self, Command},
};

use anyhow::{Context, Result};

use crate::{output::remark, package};

pub fn run(command: &[OsString]) -> Result<()> {
    let site = format!("{}/_site", package::folder()?);
    let before = env::var_os("PYTHONPATH").filter(|paths| !paths.is_empty());
    let paths = env::join_paths([site.into()].into_iter().chain(before.iter().flat_map(env::split_paths)))
        .context("vramscope is installed under a path that PYTHONPATH cannot hold. Install it elsewhere")?;
    let error = Command::new(&command[0]).args(&command[1..]).env("PYTHONPATH", paths).exec();
    remark(format!(
        "vramscope: Cannot run {:?}: {error}. Give the command as you would without vramscope.",
        command[0]
    ));
    // A shell's statuses for the same two failures.
    process::exit(if error.kind() == ErrorKind::NotFound { 127 } else { 126 })
}
