//! `vramscope owners`.

use anyhow::Result;
use vramscope_analysis::advice::FrontEnd;
use vramscope_host::target::resolve;
use vramscope_protocol::{
    advice::{Tip, View},
    device::DeviceRef,
    problem::Problem,
};

use crate::{
    arguments,
    output::{self, say},
};

pub fn owners(options: arguments::Owners, json: bool, front_end: &FrontEnd) -> Result<()> {
    if options.device == Some(DeviceRef::Cpu) {
        let instead = Tip::show(View::Holders, "shows what holds the arrays on the CPU.");
        return Err(Problem::invalid("Only GPU memory has owners.").with_tip(instead).into());
    }
    let target = super::attach::find_or_offer(options.pid, json)?;
    let chosen = resolve(options.device, &target.devices)?;
    let mut found = target.owners()?;
    found.devices.retain(|part| chosen.as_ref().is_none_or(|chosen| chosen.names(part.device, &part.uuid)));
    match json {
        true => output::json(&found),
        false => vramscope_render::owners::lines(&found, options.all, front_end).into_iter().for_each(say),
    }
    Ok(())
}
