//! Reads and searches. `planning` makes an action's plan, and `execute` carries it out.

mod context;
mod execute;
mod growth;
mod owners;
mod planning;
mod sharing;
mod spilling;
mod swapping;

use std::collections::HashMap;

pub use context::{INTERRUPT_TIMEOUT, RunContext};
pub use execute::Settling;
use vramscope_analysis::{
    actions::{self, ActionInfo, Offered, Timing},
    advice::recommend,
    heap::{self, LiveBlock, Roots, SearchResult},
    ledger::{join_ledger, lines::by_line},
    offers,
    plans::{Conditions, MemoryState, Moment},
};
use vramscope_gpu::{Gpu, Sampler, loaded_driver, open_sampler};
use vramscope_protocol::{
    action_kind::ActionKind,
    device::DeviceRef,
    holder::{Holder, HolderKind, Holders},
    ledger::{Ledger, Reading, Share},
    map::{Block, BlockState, Segment},
    problem::{Problem, Result},
};

use crate::{
    owners::{OwnerReader, stacks},
    program::{Activity, Program, Releases, SearchQuery, Searched, Shown, Storages},
    reader::{Effort, Reader},
    recent::RecentHistory,
    swap::Swapped,
};

/// The chosen devices as they are now, with what the search was asked to keep.
struct Survey {
    scope: Scope,
    now: MemoryState,
    shown: Option<Shown>,
    releases: Option<Releases>,
    storages: Storages,
}

/// The chosen GPUs. `None` is the `cpu` device.
type Scope = Option<Vec<Gpu>>;

#[derive(Default)]
pub struct Engine {
    pub reader: Reader,
    pub recent: RecentHistory,
    pub growth: growth::GrowthWatch,
    pub owner_reader: OwnerReader,
    /// Loaded by the first action, since it costs RAM that a probe which is only watched has no use for.
    nvml: Option<Option<Box<dyn Sampler>>>,
    /// Each holder's blocks at the last search of a device.
    last_holders: HashMap<Option<DeviceRef>, Vec<Holder>>,
    /// See `MemoryState`.
    uncleared_bytes: u64,
    release_pace: swapping::ReleasePace,
    unspill_pace: spilling::UnspillPace,
}

impl Engine {
    fn nvml(&mut self) -> Option<&dyn Sampler> {
        let sampler = self.nvml.get_or_insert_with(|| open_sampler().ok()).as_deref_mut()?;
        sampler.read_memory();
        Some(sampler)
    }

    /// As it was last read.
    pub fn loaded_nvml(&self) -> Option<&dyn Sampler> {
        self.nvml.as_ref()?.as_deref()
    }

    /// This process's ledgers, with no watcher.
    pub fn ledgers(&mut self, program: &dyn Program) -> Vec<Ledger> {
        let Some(nvml) = loaded_driver().and_then(|_| self.nvml()) else {
            let readings = self.reader.read(program, Effort::Exact);
            return readings.iter().map(|r| join_ledger(r.ordinal, &r.uuid, None, Some(r))).collect();
        };
        let indexes: HashMap<_, _> = nvml.cards().iter().map(|c| (c.device.uuid.clone(), c.device.device)).collect();
        self.reader.totals =
            nvml.usage_of(std::process::id()).map(|(device, bytes)| (device.uuid.clone(), bytes)).collect();
        let readings = self.reader.read(program, Effort::Exact);
        let ledger =
            |reading: &Reading| self.reader.ledger(*indexes.get(&reading.uuid).unwrap_or(&reading.ordinal), reading);
        readings.iter().map(ledger).collect()
    }

    /// Reads the chosen devices exactly.
    fn read(&mut self, program: &dyn Program, device: Option<&DeviceRef>) -> Result<(Scope, Vec<Share>)> {
        let uuid = match device {
            Some(DeviceRef::Cpu) => return Ok((None, Vec::new())),
            Some(DeviceRef::Uuid(uuid)) => uuid.clone(),
            Some(DeviceRef::Index(index)) => {
                let card = self.nvml().and_then(|nvml| nvml.cards().iter().find(|card| card.device.device == *index));
                let missing =
                    || Problem::not_found(format!("There is no GPU {index}. `vramscope ps` shows the devices."));
                card.ok_or_else(missing)?.device.uuid.clone()
            }
            None => String::new(),
        };
        let readings = self.reader.read(program, Effort::Exact);
        let shares =
            readings.into_iter().filter(|reading| reading.uuid.starts_with(&uuid)).flat_map(|r| r.shares).collect();
        Ok((Some(self.reader.gpus.iter().filter(|gpu| gpu.uuid.starts_with(&uuid)).cloned().collect()), shares))
    }

    /// With a `query`, it also searches.
    fn survey(
        &mut self,
        program: &dyn Program,
        device: Option<&DeviceRef>,
        context: RunContext,
        query: Option<SearchQuery>,
    ) -> Result<Survey> {
        let (scope, shares) = self.read(program, device)?;
        let gpus = scope.as_deref().unwrap_or_default();
        let mut now = MemoryState {
            segments: gpus.iter().map(|gpu| self.reader.segments(gpu)).collect(),
            cached_bytes: shares.iter().map(|share| share.cached_bytes).sum(),
            unknown: gpus.iter().find_map(|gpu| self.reader.unknown(gpu)),
            conditions: program.conditions(gpus, query.is_some())?,
            uncleared_bytes: self.uncleared_bytes,
            ..MemoryState::default()
        };
        let excesses = gpus.iter().filter_map(|gpu| self.reader.excess(gpu));
        now.conditions
            .cache_doubts
            .extend(excesses.map(|excess| format!("{} NVML may show less memory freed.", excess.reason)));
        let in_use_bytes = shares.iter().map(|share| share.in_use_bytes).sum::<u64>();
        let mut searched = Searched::from(SearchResult::default());
        if let Some(query) = query {
            add_drivers_conditions(&mut now.conditions, gpus);
            self.reader.swaps.update();
            self.add_swap_conditions(program, gpus, &mut now);
            let swapped =
                gpus.iter().filter_map(|gpu| self.reader.swaps.on(gpu.ordinal)).flat_map(Swapped::live_blocks);
            let on_gpus = now.segments.iter().flatten().flat_map(|segment| live_blocks(segment, &now.conditions));
            let spilled = gpus.iter().flat_map(|gpu| self.reader.spilled_blocks(gpu));
            let live = on_gpus.chain(swapped).chain(spilled).collect();
            for resource in &mut now.conditions.resources {
                resource.is_in_use &= query.activity == Activity::Interrupted;
            }
            searched = program.search(&SearchQuery {
                ordinals: ordinals(&scope),
                resources: now.conditions.resources.clone(),
                live,
                in_use_bytes: in_use_bytes.saturating_sub(gpus.iter().map(|gpu| self.reader.counted_twice(gpu)).sum()),
                ..query
            })?;
        }
        let Searched { result, shown, releases, storages } = searched;
        now.is_running = context.is_running || result.other_thread.is_some();
        now.search = result;
        Ok(Survey { scope, now, shown, releases, storages })
    }

    /// Searches, and works out what `reclaim` would bring about.
    fn survey_for_reclaim(
        &mut self,
        program: &dyn Program,
        device: Option<&DeviceRef>,
        context: RunContext,
        wants_remedies: bool,
    ) -> Result<Survey> {
        let concerned = |search: &SearchResult| actions::concerned(ActionKind::Reclaim, Roots::default(), search);
        let query = SearchQuery { wants_remedies, concerned: Some(&concerned), ..context.query() };
        self.survey(program, device, context, Some(query))
    }

    pub fn holders(
        &mut self,
        program: &dyn Program,
        device: Option<DeviceRef>,
        context: RunContext,
    ) -> Result<Holders> {
        let Survey { scope, now, .. } = self.survey_for_reclaim(program, device.as_ref(), context, true)?;
        if let Some(context) = blocked(program, &now, context) {
            return self.holders(program, device, context);
        }
        let offer = |action| offers::offer(action, &now, context.for_action(action).moment);
        let offered = |place| {
            ActionKind::ALL.into_iter().filter(move |action| action.in_probe().is_some_and(|it| it.offered == place))
        };
        let on_gpu = offered(Offered::OnGpus).filter(|_| scope.is_some());
        let offers = on_gpu.chain(offered(Offered::OnEveryDevice)).filter_map(offer).collect();

        let may_hang_ranks = context.may_hang_ranks(ActionKind::EmptyCache, &scope);
        let mut holders = self.ranked(&now, context.moment, may_hang_ranks);
        if let Some(before) = self.last_holders.insert(device, heap::growth::baseline(&holders)) {
            heap::growth::set_growth(&mut holders, &before);
        }
        let in_use_bytes = holders.iter().map(|holder| holder.retained_bytes - holder.outside_bytes).sum();
        let seconds = now.search.seconds;
        let lines = by_line(now.segments.iter().flatten());
        let found = Holders {
            time: vramscope_system::now(),
            in_use_bytes,
            holders,
            offers,
            recommended: None,
            may_hang_ranks,
            lines,
            incomplete: now.search.incomplete,
            seconds,
        };
        Ok(Holders { recommended: recommend(found.offer(ActionKind::EmptyCache).unwrap_or(0), Some(&found)), ..found })
    }

    /// The holders, largest first, with their safe actions and what they share with other processes.
    fn ranked(&mut self, now: &MemoryState, moment: Moment, may_hang_ranks: bool) -> Vec<Holder> {
        let (mut holders, own) = (now.search.ranked(), std::process::id());
        offers::advise(&mut holders, now, moment);
        for holder in holders.iter_mut().filter(|_| may_hang_ranks) {
            holder.best_remedy.take_if(|remedy| remedy.action.timing() != Timing::Standstill);
        }
        let senders = if now.segments.is_empty() { Vec::new() } else { sharing::senders() };
        if senders.contains(&own) {
            let receivers = self.nvml().map(sharing::receivers).unwrap_or_default();
            sharing::mark_sent(&mut holders, &receivers, &now.conditions.shared_ranges);
        }
        if senders.iter().any(|sender| *sender != own) {
            sharing::mark_received(&mut holders, now);
        }
        holders
    }
}

/// The circumstances off the main thread, if that thread is blocked now and `reclaim` would free less for it.
fn blocked(program: &dyn Program, now: &MemoryState, context: RunContext) -> Option<RunContext> {
    let matters = context.moment == Moment::Interrupted && offers::depends_on_main_thread(now);
    (matters && !program.main_thread_answers(INTERRUPT_TIMEOUT))
        .then_some(RunContext { moment: Moment::Blocked, ..context })
}

fn add_drivers_conditions(conditions: &mut Conditions, gpus: &[Gpu]) {
    let Some(driver) = loaded_driver() else { return };
    let with_context = || gpus.iter().filter(|gpu| gpu.has_context);
    conditions.graph_bytes = with_context().filter_map(|gpu| driver.bound(gpu, |gpu| driver.graph_bytes(gpu))).sum();
    let grown: Vec<_> = with_context().filter_map(|gpu| stacks::growth(gpu, conditions.graphs)).collect();
    conditions.stack_bytes = grown.iter().filter(|growth| growth.doubt.is_none()).map(|growth| growth.size_bytes).sum();
    conditions.resources.extend(stacks::resource(&grown));
    conditions.shared_ranges = OwnerReader::shared_ranges();
}

fn ordinals(scope: &Scope) -> Option<Vec<u32>> {
    scope.as_ref().map(|gpus| gpus.iter().map(|gpu| gpu.ordinal).collect())
}

fn live_blocks<'a>(segment: &'a Segment, conditions: &'a Conditions) -> impl Iterator<Item = LiveBlock> + 'a {
    let placed = segment.blocks.iter().filter(|block| block.state == BlockState::InUse && segment.address != 0);
    placed.map(|block| {
        let otherwise = if conditions.orphans.binary_search(&block.address).is_ok() {
            HolderKind::Orphan
        } else if conditions.shared_ranges.iter().any(|(start, end)| (*start..*end).contains(&block.address)) {
            HolderKind::Shared
        } else if conditions.workspace_sizes.contains(&block.size_bytes) {
            HolderKind::Workspace
        } else {
            HolderKind::NoObject
        };
        let Block { address, size_bytes, .. } = *block;
        LiveBlock { address, size_bytes, library: segment.library.clone(), otherwise, swapped_bytes: 0 }
    })
}
