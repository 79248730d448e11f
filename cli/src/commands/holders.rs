//! `vramscope holders`.

use anyhow::Result;
use vramscope_analysis::heap::growth::grown_since;
use vramscope_protocol::{MIB, device::DeviceRef, ledger::Row, owner::DeviceOwners, text::size};
use vramscope_render::holders::least_loss;

use crate::{
    arguments,
    output::{self, say},
};

/// A context with the usual libraries takes less.
const WORTH_A_HINT: u64 = 1024 * MIB;

fn outside_allocators(part: &DeviceOwners) -> u64 {
    let outside = part.owners.iter().filter(|owner| matches!(owner.row, Some(Row::Context | Row::Unclaimed)));
    outside.map(|owner| owner.size_bytes).sum()
}

pub fn holders(options: arguments::Holders, json: bool) -> Result<()> {
    let on_cpu = options.chosen.device == Some(DeviceRef::Cpu);
    let target = super::attach::find_or_offer(options.pid, json)?;
    let mut found = target.holders(options.chosen.device.clone())?;
    if let Some(time) = options.growth {
        std::thread::sleep(time);
        found = grown_since(target.holders(options.chosen.device)?, &found);
    }
    if json {
        output::json(&found);
        return Ok(());
    }
    let hint =
        if found.holders.is_empty() && !on_cpu { " For CPU tensors and arrays, add `--device cpu`." } else { "" };
    let part = least_loss(&found).map(|(sentence, _)| format!(" {sentence}")).unwrap_or_default();
    say(format!("PID {} has {} in use.{hint}{part}", options.pid, size(found.in_use_bytes)));
    vramscope_render::holders::lines(&found, options.all).into_iter().for_each(say);
    let rest: u64 =
        target.owners().into_iter().flat_map(|found| found.devices).map(|part| outside_allocators(&part)).sum();
    if !on_cpu && rest >= WORTH_A_HINT {
        say("");
        say(format!("Another {} is outside any allocator. `vramscope owners {}` names it.", size(rest), options.pid));
    }
    Ok(())
}
