//! `vramscope attach`, and the offer of it that other commands make.

use std::io::{IsTerminal, stderr, stdin};

use anyhow::Result;
use vramscope_host::{attach::load_probe, target::Target};
use vramscope_protocol::problem::Problem;

use crate::output::{self, remark, say};

pub fn attach(pid: u32, may_trace: bool, as_json: bool) -> Result<()> {
    let found = super::find(pid)?;
    let was_attached = found.socket.is_some();
    if was_attached {
        // It fails if the probe is of no use.
        found.status()?;
    }
    let target = if was_attached { found } else { give_probe(&found, may_trace)? };
    match as_json {
        true => output::json(&target.process),
        false => say(format!(
            "PID {pid} ({}) has a probe{}.",
            target.process.name,
            if was_attached { " already" } else { " now" }
        )),
    }
    Ok(())
}

fn give_probe(target: &Target, may_trace: bool) -> Result<Target> {
    target.check_permission()?;
    load_probe(&target.process, may_trace, &|text| remark(text))?;
    let attached = super::find(target.process.pid)?;
    if !vramscope_system::is_alive(target.process.id) {
        return Err(Problem::not_found(format!("PID {} has exited.", target.process.pid)).into());
    }
    let elsewhere = "The process has a probe, but in another run directory. Set VRAMSCOPE_RUN_DIR to the value that \
                     the process uses.";
    if attached.process.attached { Ok(attached) } else { Err(Problem::refused(elsewhere).into()) }
}

/// If the process has no probe and someone is at the terminal, they are asked whether to attach. `--yes` is no answer.
pub fn find_or_offer(pid: u32, as_json: bool) -> Result<Target> {
    let target = super::find(pid)?;
    let process = &target.process;
    let can_ask = !as_json && stdin().is_terminal() && stderr().is_terminal();
    if process.lacks_probe()
        && process.permitted
        && process.parked.is_none()
        && can_ask
        && super::ask(&format!("PID {pid} has no probe. Attach to it now?"))?
    {
        return give_probe(&target, true);
    }
    Ok(target)
}
