//! `vramscope owners`.

use anyhow::Result;
use vramscope_host::target::resolve;
use vramscope_protocol::{device::DeviceRef, problem::Problem};

use crate::{
    arguments,
    output::{self, say},
};

pub fn owners(options: arguments::Owners, json: bool) -> Result<()> {
    if options.device == Some(DeviceRef::Cpu) {
        return Err(Problem::invalid("Only a GPU's memory has owners. For `cpu`, use `vramscope holders`.").into());
    }
    let target = super::attach::find_or_offer(options.pid, json)?;
    let chosen = resolve(options.device, &target.devices)?;
    let mut found = target.owners()?;
    found.devices.retain(|part| chosen.as_ref().is_none_or(|chosen| chosen.names(part.device, &part.uuid)));
    match json {
        true => output::json(&found),
        false => vramscope_render::owners::lines(&found, options.all).into_iter().for_each(say),
    }
    Ok(())
}
