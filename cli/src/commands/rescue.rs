//! `vramscope rescue`, and the helper process that a probe starts.

use anyhow::Result;
use vramscope_protocol::rescue::RescueChange;

use crate::output::{self, say};

pub fn rescue(pid: u32, change: RescueChange, json: bool) -> Result<()> {
    let status = super::attach::find_or_offer(pid, json)?.change_rescue(change)?;
    match json {
        true => output::json(&status),
        false => vramscope_render::rescue::lines(&status, vramscope_system::now()).into_iter().for_each(say),
    }
    Ok(())
}

/// Its standard output goes to the probe, and its errors too.
pub fn helper(request: &str) -> Result<()> {
    vramscope_system::shed_inheritance();
    if let Err(problem) = vramscope_host::rescue::help(serde_json::from_str(request)?, &|line| say(line)) {
        say(problem.detail);
    }
    Ok(())
}
