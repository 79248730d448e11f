//! `vramscope holders`.

use anyhow::Result;
use vramscope_model::{
    holder::{Holder, Part},
    host::DeviceRef,
    plan::way_out,
    text::{change, count, size},
};

use crate::{
    cli,
    output::{self, columns, say},
};

/// Without `--all`: how many holders are listed, and how many of those in full.
const LISTED: usize = 15;
const DETAILED: usize = 5;

pub fn holders(options: cli::Holders, json: bool) -> Result<()> {
    let on_cpu = options.chosen.device == Some(DeviceRef::Cpu);
    let found = super::find(options.pid)?.holders(options.chosen.device)?;
    if json {
        output::json(&found);
        return Ok(());
    }
    let hint =
        if found.holders.is_empty() && !on_cpu { " For CPU tensors and arrays, add `--device cpu`." } else { "" };
    say(format!("PID {} has {} in use.{hint}", options.pid, size(found.in_use_bytes)));
    found.incomplete.iter().for_each(|why| say(format!("The search stopped short. {why}")));

    let (listed, rest) = found.holders.split_at(found.holders.len().min(if options.all { usize::MAX } else { LISTED }));
    let mut rows = Vec::new();
    for (at, holder) in listed.iter().enumerate() {
        let is_detailed = holder.retained_bytes > 0 && (options.all || at < DETAILED);
        rows.extend((is_detailed || at == 0 || at == DETAILED).then(|| vec![String::new()]));
        rows.push(vec![size(holder.retained_bytes), title(holder)]);
        rows.extend(
            is_detailed
                .then(|| details(holder))
                .into_iter()
                .flatten()
                .map(|line| vec![String::new(), format!("  {line}")]),
        );
    }
    if !rest.is_empty() {
        let bytes = rest.iter().map(|holder| holder.retained_bytes).sum();
        rows.push(vec![size(bytes), format!("{} more, which --all lists", rest.len())]);
    }
    columns(rows, &[0]).into_iter().for_each(say);
    Ok(())
}

fn title(holder: &Holder) -> String {
    let shared = holder.reachable_bytes - holder.retained_bytes;
    let shared = (shared > 0).then(|| format!("shares {}", size(shared)));
    let growth =
        holder.growth_bytes.filter(|bytes| *bytes != 0).map(|bytes| format!("{} since the last search", change(bytes)));
    let asides: Vec<_> = shared.into_iter().chain(growth).collect();
    if asides.is_empty() { holder.path.clone() } else { format!("{}  ({})", holder.path, asides.join(", ")) }
}

fn details(holder: &Holder) -> Vec<String> {
    let shapes: Vec<_> = holder.shapes.iter().map(ToString::to_string).collect();
    let tensors =
        (holder.tensor_count > 0).then(|| format!("{}: {}", count(holder.tensor_count, "tensor"), shapes.join(", ")));
    let part = |part: &Part| format!("{} in {}", size(part.size_bytes), part.path);
    let parts = holder.parts.iter().filter(|_| holder.parts.len() > 1).take(4).map(part);
    let prevention = holder.prevention.iter().map(|line| format!("To prevent it: {line}"));
    tensors.into_iter().chain(parts).chain(holder.why.clone()).chain([way_out(holder)]).chain(prevention).collect()
}
