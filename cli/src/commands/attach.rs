//! `vramscope attach`.

use anyhow::{Result, bail};
use vramscope_host::jupyter;

use crate::output::{self, remark, say};

pub fn attach(pid: u32, as_json: bool) -> Result<()> {
    let mut target = super::find(pid)?;
    let was_attached = target.process.attached;
    if !was_attached {
        target.check_permission()?;
        jupyter::load_probe(&target.process, || remark("Waiting for the running cell to finish."))?;
        target = super::find(pid)?;
        if !target.process.attached {
            bail!(
                "The kernel has a probe, but in another run directory. Give vramscope the kernel's VRAMSCOPE_RUN_DIR."
            );
        }
    }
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
