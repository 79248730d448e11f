//! `vramscope holders`.

use anyhow::Result;
use vramscope_analysis::{advice::FrontEnd, heap::growth::grown_since};
use vramscope_host::target::resolve;
use vramscope_protocol::{
    MIB,
    advice::{Tip, View},
    device::DeviceRef,
    ledger::{Ledger, Row},
    owner::DeviceOwners,
    text::size,
};
use vramscope_render::headline::Headline;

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

pub fn holders(options: arguments::Holders, json: bool, front_end: &FrontEnd) -> Result<()> {
    let on_cpu = options.chosen.device == Some(DeviceRef::Cpu);
    let target = super::attach::find_or_offer(options.pid, json)?;
    let mut found = target.holders(options.chosen.device.clone())?;
    if let Some(time) = options.growth {
        std::thread::sleep(time);
        found = grown_since(target.holders(options.chosen.device.clone())?, &found);
    }
    if json {
        output::json(&found);
        return Ok(());
    }
    let chosen = resolve(options.chosen.device, &target.devices)?;
    let is_chosen = |ledger: &&Ledger| chosen.as_ref().is_none_or(|it| it.names(ledger.device, &ledger.uuid));
    let ledgers: Vec<_> = target.process.memory.iter().filter(is_chosen).cloned().collect();
    if ledgers.is_empty() && !on_cpu && found.holders.is_empty() {
        let place = if chosen.is_some() { "that GPU" } else { "any GPU" };
        say(format!("The process holds nothing on {place}. For CPU tensors and arrays, add `--device cpu`."));
        return Ok(());
    }
    // NVML may list no process, as under WSL.
    let ledgers = if ledgers.is_empty() && !on_cpu { vec![Ledger::default()] } else { ledgers };
    // The ledgers were read before the search, which has the exact figure for the cache.
    Headline::of_search(&ledgers, &found).lines(front_end).into_iter().for_each(say);
    vramscope_render::holders::lines(&found, options.all).into_iter().for_each(say);
    let owners = (!on_cpu).then(|| target.owners().ok()).flatten();
    let rest: u64 = owners.into_iter().flat_map(|found| found.devices).map(|part| outside_allocators(&part)).sum();
    if rest >= WORTH_A_HINT {
        let tip = Tip::show(View::Owners, format!("shows the owners of the {} that no allocator reports.", size(rest)));
        [String::new()].into_iter().chain(front_end.sentence(&tip)).for_each(say);
    }
    Ok(())
}
