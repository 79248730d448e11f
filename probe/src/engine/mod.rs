//! Searches, and plans actions. `execute` carries them out.

mod execute;
mod moment;
mod owners;
mod sharing;

use std::collections::HashMap;

pub use execute::Settling;
pub use moment::{Moment, RunContext};
use vramscope_analysis::{
    actions::{self, ActionInfo, Offered, plan_action},
    heap::{LiveBlock, Roots, SearchResult, growth},
    ledger::{join_ledger, lines::by_line},
    plans::{self, Conditions, MemoryState, Task},
};
use vramscope_gpu::{Gpu, Sampler, loaded_driver, open_sampler};
use vramscope_protocol::{
    action::{Action, ActionRequest, StepKind},
    action_kind::ActionKind,
    device::DeviceRef,
    holder::{Holder, HolderKind, Holders, Offer},
    ledger::{Ledger, Reading, Share},
    map::{BlockState, Segment},
    problem::{Problem, Result},
};

use crate::{
    owners::{OwnerReader, stacks},
    program::{Named, Program, SearchQuery, Shown},
    reader::{Effort, Reader},
    recent::RecentHistory,
    state::Agreement,
};

/// The chosen GPUs. `None` is the `cpu` device.
type Scope = Option<Vec<Gpu>>;

#[derive(Default)]
pub struct Engine {
    pub reader: Reader,
    pub recent: RecentHistory,
    pub owner_reader: OwnerReader,
    /// Loaded by the first action, since it costs RAM that a probe which is only watched has no use for.
    nvml: Option<Option<Box<dyn Sampler>>>,
    /// Each holder's blocks at the last search of a device.
    last_holders: HashMap<Option<DeviceRef>, Vec<Holder>>,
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

    /// With a `query`, it also searches, and returns what that search was asked to remember.
    fn memory_state(
        &mut self,
        program: &dyn Program,
        device: Option<&DeviceRef>,
        query: Option<SearchQuery>,
    ) -> Result<(Scope, MemoryState, Option<Shown>)> {
        let (scope, shares) = self.read(program, device)?;
        let gpus = scope.as_deref().unwrap_or_default();
        let mut now = MemoryState {
            segments: gpus.iter().map(|gpu| self.reader.segments(gpu)).collect(),
            cached_bytes: shares.iter().map(|share| share.cached_bytes).sum(),
            unknown: gpus.iter().find_map(|gpu| self.reader.unknown(gpu)),
            conditions: program.conditions(gpus, query.is_some())?,
            ..MemoryState::default()
        };
        let excesses = gpus.iter().filter_map(|gpu| self.reader.excess(gpu));
        now.conditions
            .cache_doubts
            .extend(excesses.map(|excess| format!("{} NVML may see less freed.", excess.reason)));
        let (mut shown, in_use_bytes) = (None, shares.iter().map(|share| share.in_use_bytes).sum::<u64>());
        if let Some(query) = query {
            add_drivers_conditions(&mut now.conditions, gpus);
            for resource in &mut now.conditions.resources {
                resource.is_in_use &= query.interrupts_main_thread;
            }
            (now.search, shown) = program.search(&SearchQuery {
                ordinals: ordinals(&scope),
                resources: now.conditions.resources.clone(),
                live: now.segments.iter().flatten().flat_map(|segment| live_blocks(segment, &now.conditions)).collect(),
                in_use_bytes: in_use_bytes.saturating_sub(gpus.iter().map(|gpu| self.reader.counted_twice(gpu)).sum()),
                ..query
            })?;
        }
        Ok((scope, now, shown))
    }

    pub fn holders(
        &mut self,
        program: &dyn Program,
        device: Option<DeviceRef>,
        context: RunContext,
    ) -> Result<Holders> {
        let query = SearchQuery { wants_remedies: true, ..context.query() };
        let (scope, now, _) = self.memory_state(program, device.as_ref(), Some(query))?;
        let offer = |action| {
            let mut plan = plan_action(action, &Roots::default(), &|_| true, &now).ok()?;
            let context = context.for_action(action);
            context.restrict(&mut plan, &now);
            now.unknown.is_none().then(|| Offer {
                action,
                predicted_bytes: plan.predicted_bytes(),
                may_free_more: false,
            })
        };
        let offered = |place| {
            ActionKind::ALL.into_iter().filter(move |action| action.in_probe().is_some_and(|it| it.offered == place))
        };
        let on_gpu = offered(Offered::OnGpus).filter(|_| scope.is_some());
        let offers = on_gpu.chain(offered(Offered::OnEveryDevice)).filter_map(offer).collect();

        let mut holders = self.ranked(&now);
        if let Some(before) = self.last_holders.insert(device, growth::baseline(&holders)) {
            growth::set_growth(&mut holders, &before);
        }
        let in_use_bytes = holders.iter().map(|holder| holder.retained_bytes - holder.outside_bytes).sum();
        let seconds = now.search.seconds;
        let lines = by_line(now.segments.iter().flatten());
        Ok(Holders {
            time: vramscope_system::now(),
            in_use_bytes,
            holders,
            offers,
            recommended: None,
            lines,
            incomplete: now.search.incomplete,
            seconds,
        })
    }

    /// The holders, largest first, with what they share with other processes.
    fn ranked(&mut self, now: &MemoryState) -> Vec<Holder> {
        let (mut holders, own) = (now.search.ranked(), std::process::id());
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

    /// Plans the request into `report`, and returns what the plan lists.
    pub fn plan(
        &mut self,
        program: &dyn Program,
        request: &ActionRequest,
        agreement: Option<&Agreement>,
        context: RunContext,
        report: &mut Action,
    ) -> Result<(Planned, Agreement)> {
        let concerned = |search: &SearchResult| {
            let named = request.holders.iter().flat_map(|typed| search.named(typed)).flatten();
            actions::concerned(request.action, named.collect(), search)
        };
        let query = request.action.needs_main_thread().then(|| SearchQuery {
            shown: agreement.and_then(|agreement| agreement.shown.clone()),
            remember: agreement.is_none().then_some(&concerned),
            named: Some(Named { action: request.action, texts: &request.holders }),
            wants_remedies: context.interrupts_main_thread,
            ..context.query()
        });
        let (scope, now, shown) = self.memory_state(program, request.device.as_ref(), query)?;
        let search = &now.search;
        let elsewhere = scope.as_ref().is_some_and(Vec::is_empty).then(|| {
            let place = if request.device.is_some() { "that GPU" } else { "any GPU" };
            format!("It holds nothing on {place}. For CPU tensors and arrays, choose the device `cpu`.")
        });
        let mut named = Roots::default();
        for typed in &request.holders {
            match search.named(typed) {
                Ok(roots) => named.extend(roots),
                // It was there when the question was asked, and has gone by itself.
                Err(problem) if agreement.is_some() && problem.is_not_found() => {}
                Err(problem) => return Err(elsewhere.map_or(problem, Problem::not_found)),
            }
        }
        let agreed = |root: usize| {
            agreement.filter(|_| context.moment != Moment::Aside).is_none_or(|agreement| {
                agreement.listed.contains(&search.holders[root].id) && !search.bindings[root].is_changed
            })
        };
        let mut plan = plan_action(request.action, &named, &agreed, &now)?;
        context.restrict(&mut plan, &now);
        if context.moment != Moment::Aside
            && agreement.is_some_and(|agreement| !agreement.listed.contains(plans::POINTERS))
        {
            let moves =
                plan.tasks.iter_mut().filter(|task| task.step.step == StepKind::Compact && task.step.skipped.is_none());
            for task in moves {
                task.step.skipped = Some("Nothing was to move when the question was asked. Ask again.".into())
            }
            plan.losses.retain(|loss| loss.id != plans::POINTERS);
        }
        if let Some(agreement) = agreement {
            plan.keep_predictions(&agreement.steps, search);
        }
        let agreement = Agreement {
            listed: plan.losses.iter().map(|loss| loss.id.clone()).collect(),
            shown: shown.or_else(|| agreement?.shown.clone()),
            steps: plan.tasks.iter().map(|task| task.step.clone()).collect(),
            predicted_bytes: agreement.map_or(plan.predicted_bytes(), |agreement| agreement.predicted_bytes),
        };
        report.predicted_bytes = Some(agreement.predicted_bytes);
        report.steps = agreement.steps.clone();
        report.losses = plan.losses;
        report.notes = plan.notes;
        report.notes.extend(elsewhere);
        let in_use_bytes = search.incomplete.is_none().then(|| search.in_use_bytes());
        Ok((Planned { scope, tasks: plan.tasks, in_use_bytes, shown: agreement.shown.clone() }, agreement))
    }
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

pub struct Planned {
    scope: Scope,
    tasks: Vec<Task>,
    /// Unknown after a search that stopped short.
    in_use_bytes: Option<u64>,
    shown: Option<Shown>,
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
        LiveBlock { address: block.address, size_bytes: block.size_bytes, library: segment.library.clone(), otherwise }
    })
}
