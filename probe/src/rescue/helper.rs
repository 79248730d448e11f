//! Starts the `vramscope` command as a helper process, and reads what it prints.

use std::{
    env,
    ffi::OsString,
    io::{ErrorKind, Read},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use vramscope_gpu::INJECTION_VARIABLE;
use vramscope_protocol::rescue::{HelperRequest, HelperTask};

use crate::Probe;

const POLL_PERIOD: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };

/// It is in `bin`, in the nearest folder above the probe's library that has one, or else on PATH.
pub fn find_command() -> Option<PathBuf> {
    let library = vramscope_gpu::locate(find_command as *const () as usize)?.file;
    let library = std::path::absolute(library).ok()?;
    let on_path = env::var_os("PATH").unwrap_or_default();
    let folders = library.ancestors().map(|folder| folder.join("bin")).chain(env::split_paths(&on_path));
    folders.map(|folder| folder.join("vramscope")).find(|path| path.is_absolute() && Path::is_file(path))
}

impl Probe {
    pub(super) fn helper_words(&self, task: HelperTask) -> Option<Vec<OsString>> {
        let state = self.state();
        let request = HelperRequest { process: state.process, settings: state.rescue.settings, task };
        let command = state.rescue.command.clone()?;
        Some(vec![command.into(), "rescue-helper".into(), serde_json::to_string(&request).ok()?.into()])
    }

    /// Returns when the helper has ended, or has been killed because `go_on` said no.
    pub(super) fn run_helper(&self, task: HelperTask, mut go_on: impl FnMut() -> bool, mut on_line: impl FnMut(&str)) {
        let Some(words) = self.helper_words(task) else { return };
        let mut command = Command::new(&words[0]);
        // In a group of its own, a Ctrl-C for the program does not reach it.
        command.args(&words[1..]).process_group(0).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
        command.env_remove(INJECTION_VARIABLE).env_remove("LD_PRELOAD");
        command.envs(self.path.parent().map(|folder| (vramscope_system::rundir::VARIABLE, folder)));
        let Ok(mut child) = command.spawn().inspect_err(|error| log::warn!("no helper was started: {error}")) else {
            return;
        };
        let (mut output, mut text) = (child.stdout.take(), Vec::new());
        let mut has_ended = false;
        while let Some(pipe) = output.as_mut().filter(|_| go_on()) {
            if poll(&mut [PollFd::new(&*pipe, PollFlags::IN)], Some(&POLL_PERIOD)) != Ok(1) {
                // A child that the program has just forked would keep the pipe open.
                if std::mem::replace(&mut has_ended, !matches!(child.try_wait(), Ok(None))) {
                    break;
                }
                continue;
            }
            let mut chunk = [0; 4096];
            match pipe.read(&mut chunk) {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Ok(0) | Err(_) => break,
                Ok(length) => text.extend(&chunk[..length]),
            }
            while let Some(end) = text.iter().position(|byte| *byte == b'\n') {
                on_line(String::from_utf8_lossy(&text.drain(..=end).collect::<Vec<_>>()).trim_end());
            }
        }
        // If the program has reaped the helper, its PID may be another process's by now.
        if matches!(child.try_wait(), Ok(None)) && child.kill().is_ok() {
            let _ = child.wait();
        }
    }
}
