//! Loads the probe into a running process: by a request if it is an idle Jupyter kernel, and otherwise with `ptrace`.

#[cfg(target_arch = "x86_64")]
mod by_tracing;
mod jupyter;

use std::process::{Command, Stdio};

use vramscope_protocol::{
    problem::{Problem, Result},
    process::{Process, ProcessKind},
};

use crate::{package, services::refuse_service};

#[cfg(not(target_arch = "x86_64"))]
mod by_tracing {
    use super::*;

    pub fn load_probe(_: &Process, _: &str, _: &dyn Fn(&str)) -> Result<()> {
        Err(Problem::refused(
            "On this architecture, only an idle kernel can be attached to. Start the program with `vramscope run -- \
             COMMAND`.",
        ))
    }
}

/// `on_wait` is told what it waits for, if that takes long. Unless it `may_trace`, only a kernel can be attached to.
///
/// Signals are held back from the calling thread for a moment, and no other thread may wait for children meanwhile.
pub fn load_probe(process: &Process, may_trace: bool, on_wait: &dyn Fn(&str)) -> Result<()> {
    if process.parked.is_some() && process.kind != ProcessKind::Notebook {
        return Err(Problem::refused(format!("PID {0} is parked. Run `vramscope wake {0}` first.", process.pid)));
    }
    refuse_service(process.pid)?;
    let package = package::folder().map_err(|error| Problem::refused(error.to_string()))?;
    let trace = || match may_trace {
        true => by_tracing::load_probe(process, &package, on_wait),
        false => Err(Problem::refused(
            "Only an idle Jupyter kernel can be attached to without tracing. Leave out --no-trace.",
        )),
    };
    if process.kind != ProcessKind::Notebook {
        return trace();
    }
    let on_busy = || trace().inspect_err(|_| on_wait("Waiting for the running cell to finish.")).is_ok();
    jupyter::load_probe(process, &package, on_busy)
        .or_else(|error| trace().map_err(|problem| Problem { detail: format!("{problem} {error:#}"), ..problem }))
}

/// Runs `vramscope attach` as a child, for a caller that has threads and children of its own.
pub fn command(pid: u32) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.args(["--json", "attach", &pid.to_string()]).stdin(Stdio::null()).stderr(Stdio::null());
    command
}

/// Runs `command`, and gives the process as it is then.
pub fn in_child(pid: u32) -> Result<Process> {
    let output = command(pid).output().map(|output| output.stdout).unwrap_or_default();
    match serde_json::from_slice::<Problem>(&output) {
        Ok(problem) => Err(problem),
        Err(_) => serde_json::from_slice(&output).map_err(|_| {
            Problem::refused(format!("Attaching did not finish. Run `vramscope attach {pid}` to see why."))
        }),
    }
}
