//! `vramscope owners`.

use anyhow::Result;
use vramscope_analysis::{
    advice::FrontEnd,
    owners::{check_device, on_device},
};
use vramscope_host::target::resolve;

use crate::{
    arguments,
    output::{self, say},
};

pub fn owners(options: arguments::Owners, json: bool, front_end: &FrontEnd) -> Result<()> {
    // Before it offers to attach, which could not help.
    check_device(options.device.as_ref())?;
    let target = super::attach::find_or_offer(options.pid, json)?;
    let chosen = resolve(options.device, &target.devices)?;
    let found = on_device(target.owners()?, chosen.as_ref())?;
    match json {
        true => output::json(&found),
        false => vramscope_render::owners::lines(&found, options.all, front_end).into_iter().for_each(say),
    }
    Ok(())
}
