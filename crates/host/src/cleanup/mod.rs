//! `cleanup`: plans on each GPU, takes the plan of least harm, and checks again before each of its steps.

mod attaching;
mod candidates;
mod steps;
mod visible;

use std::{
    collections::{HashMap, HashSet},
    thread,
    time::{Duration, Instant},
};

pub use candidates::ServerIdleness;
use candidates::{IdleCheck, is_chosen, is_rank, protection};
pub use visible::VisibleDevices;
use vramscope_analysis::{
    actions::ActionInfo,
    plans::cleanup::{choose, harm},
};
use vramscope_protocol::{
    Time,
    action::Trigger,
    action_kind::ActionKind,
    cleanup::{Cleanup, CleanupRequest, CleanupStep, DEFAULT_IDLE_SECONDS, Spared},
    device::Device,
    ledger::Ledger,
    problem::{Problem, Result},
    process::{Process, ProcessKind},
    process_id::ProcessId,
    text::size,
};

use crate::{
    monitor::{Monitor, Sample},
    runner::{ActionRunner, Requester},
    target::resolve,
};

/// How long a sample waits for a probe.
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);
/// While it waits for room, it looks this often, and plans anew this often. A plan searches idle processes.
const POLL_PERIOD: Duration = Duration::from_millis(500);
const PLAN_PERIOD: Duration = Duration::from_secs(10);
/// In a long wait, steps that were tried may be tried again after this.
const RETRY_PERIOD: Duration = Duration::from_secs(300);

type Attempt = (ProcessId, ActionKind);
/// Or why the process is left alone.
type Allowed<T> = std::result::Result<T, String>;

pub struct Cleaner<'a> {
    request: CleanupRequest,
    runner: &'a ActionRunner,
    requester: Requester,
    server_idleness: ServerIdleness<'a>,
    monitor: Monitor,
    visible: Option<VisibleDevices>,
    /// Set for a rescue, which empties only the caches of processes that have been idle for so long.
    cache_idle_seconds: Option<f64>,
    /// Whether the user lets it attach to the plan's kernels.
    may_attach: &'a dyn Fn(&Cleanup) -> bool,
    /// The kernels that have been offered a probe. One that got it may have an earlier idle time, and when it got it.
    attached: HashMap<ProcessId, Option<(Time, Instant)>>,
    attach_notes: Vec<String>,
    /// The dry run of each step that was offered, by GPU. The step touches nothing that was not on its list.
    plans: HashMap<(Attempt, Option<String>), String>,
    /// No step is tried twice, or a cache that is refilled at once would keep it on the first rung for ever.
    tried: HashSet<Attempt>,
}

fn bytes_on(process: &Process, device: Option<&Device>, figure: fn(&Ledger) -> Option<u64>) -> u64 {
    process
        .memory
        .iter()
        .filter(|ledger| device.is_none_or(|device| device.uuid == ledger.uuid))
        .filter_map(figure)
        .sum()
}

impl<'a> Cleaner<'a> {
    pub fn new(
        request: CleanupRequest,
        runner: &'a ActionRunner,
        requester: Requester,
        server_idleness: ServerIdleness<'a>,
    ) -> Self {
        Self {
            request,
            runner,
            requester,
            server_idleness,
            monitor: Monitor::default(),
            visible: None,
            cache_idle_seconds: None,
            may_attach: &|_| true,
            attached: HashMap::default(),
            attach_notes: Vec::new(),
            plans: HashMap::default(),
            tried: HashSet::default(),
        }
    }

    /// A need then counts as met only on one of these, unless the request names a device.
    pub fn among(self, visible: Option<VisibleDevices>) -> Self {
        let applies = self.request.need_bytes.is_some() && self.request.device.is_none();
        Self { visible: visible.filter(|_| applies), ..self }
    }

    pub fn asking_to_attach(self, may_attach: &'a dyn Fn(&Cleanup) -> bool) -> Self {
        Self { may_attach, ..self }
    }

    /// Nobody has looked at a rescue's plan. So it touches no busy process and no rank, parks only what wakes by itself,
    /// and does nothing unless that would meet the need.
    pub fn for_rescue(mut self, cache_idle_seconds: f64) -> Self {
        self.monitor.only = Some(self.request.pids.clone());
        let requester = self.requester.triggered_by(Trigger::Rescue);
        Self { cache_idle_seconds: Some(cache_idle_seconds), requester, ..self }
    }

    /// Parks that one process, with the checks of any other step.
    pub fn park_if_idle(mut self, process: ProcessId) -> Result<()> {
        self.monitor.only = Some(vec![process.pid]);
        let sample = self.sample();
        let mut found = sample.state.processes.iter().filter(|it| it.id == process && it.parked.is_none());
        if !found.any(|it| self.idleness(&sample, it, ActionKind::Park, false).is_ok()) {
            return Ok(());
        }
        let step = self.take(CleanupStep { process, action: ActionKind::Park, ..CleanupStep::default() }, None);
        step.skipped
            .map_or(Ok(()), |why| Err(Problem::refused(format!("`--park-after` did not park the process. {why}"))))
    }

    /// `approve` sees each plan before it is carried out.
    pub fn run<E: From<Problem>>(
        mut self,
        mut approve: impl FnMut(&Cleanup) -> std::result::Result<(), E>,
    ) -> std::result::Result<Cleanup, E> {
        let rungs = self.request.rungs()?;
        self.requester = self.requester.triggered_by(Trigger::Cleanup);
        if let Some(notice) = self.monitor.hello().notice {
            return Err(Problem::refused(notice).into());
        }
        let wait = Duration::from_secs_f64(self.request.wait_seconds.min(u32::MAX.into()));
        let deadline = Instant::now() + wait;
        let mut done = Vec::new();
        let mut forgotten = Instant::now();
        loop {
            let plan = self.plan(rungs)?;
            if self.request.dry_run {
                return Ok(plan);
            } else if !plan.attachable.is_empty() {
                self.attach_all(&plan);
                continue;
            }
            let is_idle_turn = plan.steps.is_empty();
            if !is_idle_turn {
                approve(&plan)?;
                for step in &plan.steps {
                    if self.is_met(plan.uuid.as_ref())? {
                        break;
                    }
                    let taken = self.take(step.clone(), plan.uuid.clone());
                    let falls_short =
                        taken.freed_bytes.unwrap_or(0) < taken.predicted_bytes - taken.predicted_bytes / 20;
                    done.push(taken);
                    // The rest of the plan may now be harm for nothing.
                    if falls_short && self.request.need_bytes.is_some() {
                        break;
                    }
                }
            }
            let is_late = is_idle_turn && Instant::now() >= deadline;
            if self.request.need_bytes.is_none() || is_late || self.is_met(None)? {
                return Ok(self.report(plan, done)?);
            }
            if is_idle_turn && forgotten.elapsed() >= RETRY_PERIOD {
                self.tried = HashSet::new();
                forgotten = Instant::now();
            }
            let next_plan = deadline.min(Instant::now() + PLAN_PERIOD);
            while is_idle_turn && Instant::now() < next_plan && !self.is_met(None)? {
                thread::sleep(POLL_PERIOD);
            }
        }
    }

    /// The chosen GPUs, as they are now.
    fn devices(&mut self) -> Result<Vec<Device>> {
        let mut devices = self.monitor.sample(Duration::ZERO).state.devices;
        if let Some(visible) = &self.visible {
            devices = visible.select(&devices)?;
        }
        let chosen = resolve(self.request.device.clone(), &devices)?;
        let is_chosen = |one: &&Device| chosen.as_ref().is_none_or(|chosen| chosen.names(one.device, &one.uuid));
        let named: Vec<u32> = devices.iter().filter(is_chosen).map(|one| one.device).collect();
        // A program gets one instance of a GPU that is split, whatever is free in the others.
        let split: Vec<u32> = devices.iter().filter_map(|one| one.parent).collect();
        devices.retain(|one| named.contains(&one.device) || one.parent.is_some_and(|parent| named.contains(&parent)));
        devices.retain(|one| !split.contains(&one.device));
        devices.retain(|one| one.free_bytes.is_some() || self.request.need_bytes.is_none());
        let blind =
            || Problem::refused("The driver does not report free memory, so `--need` cannot be checked. Leave it out.");
        if devices.is_empty() { Err(blind()) } else { Ok(devices) }
    }

    /// On that GPU, or on any that is chosen.
    fn is_met(&mut self, uuid: Option<&String>) -> Result<bool> {
        let Some(need) = self.request.need_bytes else { return Ok(false) };
        Ok(self.devices()?.iter().any(|one| uuid.is_none_or(|uuid| *uuid == one.uuid) && one.free_bytes >= Some(need)))
    }

    fn report(&mut self, plan: Cleanup, steps: Vec<CleanupStep>) -> Result<Cleanup> {
        let need = self.request.need_bytes;
        let rank = |one: &Device| (one.free_bytes >= need, Some(&one.uuid) == plan.uuid.as_ref(), one.free_bytes);
        let devices = self.devices()?;
        let crowded_first = devices.first().filter(|first| first.free_bytes < need).map(|first| first.device);
        let best = devices.into_iter().max_by_key(rank).filter(|_| plan.uuid.is_some());
        let met = need.is_none() || best.as_ref().and_then(|best| best.free_bytes) >= need;
        let elsewhere = crowded_first.zip(best.as_ref()).map(|(first, best)| {
            format!(
                "GPU {first}, which programs use by default, has too little free memory. Start your program with \
                 CUDA_VISIBLE_DEVICES={}.",
                best.uuid
            )
        });
        Ok(Cleanup {
            dry_run: false,
            met,
            device: best.as_ref().map(|best| best.device),
            free_bytes: best.as_ref().and_then(|best| best.free_bytes),
            uuid: best.map(|best| best.uuid),
            predicted_bytes: steps.iter().map(|step| step.predicted_bytes).sum(),
            freed_bytes: Some(steps.iter().filter_map(|step| step.freed_bytes).sum()),
            notes: [
                self.attach_notes.clone(),
                if met && need.is_some() { Vec::from_iter(elsewhere) } else { plan.notes },
            ]
            .concat(),
            steps,
            ..plan
        })
    }

    /// A reading may end a probe's idleness, which only its next status tells.
    fn sample(&mut self) -> Sample {
        let [first, second] = [(); 2].map(|()| self.monitor.sample(PROBE_TIMEOUT));
        self.note_cells(&[first.events, second.events.clone()].concat());
        second
    }

    /// Since when the process has been idle or, if that is not long enough for the action, why it is left alone.
    fn idleness(&self, sample: &Sample, process: &Process, action: ActionKind, must_be_fresh: bool) -> Allowed<f64> {
        let for_cache = self.cache_idle_seconds.filter(|_| action == ActionKind::EmptyCache);
        let least_seconds = for_cache.or(self.request.idle_seconds).unwrap_or(DEFAULT_IDLE_SECONDS);
        if let Some(since) =
            self.idle_before_attaching(process).filter(|since| sample.state.time - since >= least_seconds)
        {
            return Ok(since);
        }
        let check = IdleCheck { now: sample.state.time, server_idleness: self.server_idleness, must_be_fresh };
        check.idleness(least_seconds, process)
    }

    /// Whether even the process's cache must wait until the process is idle.
    fn is_cache_guarded(&self, process: &Process) -> bool {
        self.cache_idle_seconds.is_some() || is_rank(process)
    }

    fn plan(&mut self, rungs: &[ActionKind]) -> Result<Cleanup> {
        let (devices, sample) = (self.devices()?, self.sample());
        let is_per_device = self.request.need_bytes.is_some() || self.request.device.is_some();
        let mut scopes: Vec<_> = if is_per_device { devices.iter().map(Some).collect() } else { vec![None] };
        // One that has the room already needs no plan, and then the others need none.
        let roomiest = devices.iter().max_by_key(|device| device.free_bytes);
        if self.request.need_bytes.is_some_and(|need| roomiest.and_then(|device| device.free_bytes) >= Some(need)) {
            scopes = vec![roomiest];
        }
        let plans = scopes.into_iter().map(|device| self.plan_on(&sample, device, rungs));
        let mut plan = plans.min_by_key(harm).unwrap_or_default();
        if !plan.met {
            let reach = size(plan.free_bytes.unwrap_or(0) + plan.predicted_bytes);
            plan.available_bytes = Some(plan.predicted_bytes);
            plan.steps.retain(|step| step.action == ActionKind::EmptyCache && self.cache_idle_seconds.is_none());
            plan.predicted_bytes = plan.steps.iter().map(|step| step.predicted_bytes).sum();
            let top = self.request.up_to.command();
            plan.notes.push(format!(
                "With actions up to `{top}`, at most {reach} could be free. That is not enough, so only caches are \
                 emptied."
            ));
        }
        let unknown = self.request.pids.iter().filter(|pid| sample.state.processes.iter().all(|one| one.pid != **pid));
        plan.notes.extend(
            unknown.map(|pid| format!("PID {pid} holds no GPU memory. `vramscope ps` lists the processes that do.")),
        );
        Ok(plan)
    }

    fn plan_on(&mut self, sample: &Sample, device: Option<&Device>, rungs: &[ActionKind]) -> Cleanup {
        let need_bytes = self.request.need_bytes;
        let free_bytes = device.and_then(|device| device.free_bytes);
        let missing = need_bytes.map_or(u64::MAX, |need| need.saturating_sub(free_bytes.unwrap_or(0)));
        let holds = |process: &&Process| bytes_on(process, device, |ledger| Some(ledger.known_bytes())) > 0;
        let (mut spared, mut ranked) = (Vec::<Spared>::new(), Vec::new());
        let mut spare = |process: &Process, reason: String| {
            let one = Spared { pid: process.pid, name: process.name.clone(), reason };
            if !spared.contains(&one) {
                spared.push(one);
            }
        };
        for process in sample.state.processes.iter().filter(holds).filter(|process| is_chosen(&self.request, process)) {
            let in_job = || {
                (self.cache_idle_seconds.is_some() && is_rank(process))
                    .then(|| "The process is a rank of a job.".into())
            };
            match protection(&self.request, process).or_else(in_job) {
                Some(reason) if missing > 0 => spare(process, reason),
                Some(_) => {}
                None => ranked.push((self.idleness(sample, process, ActionKind::EmptyCache, false), process)),
            }
        }
        ranked.sort_by_key(|(since, _)| since.as_ref().map_or(u64::MAX, |since| *since as u64));
        let offers = |action: ActionKind| {
            let offer = |(since, process): &(Allowed<f64>, &Process)| {
                let is_cache = action == ActionKind::EmptyCache;
                let since = if is_cache { since.clone() } else { self.idleness(sample, process, action, false) };
                let wakes_itself = process.attached || process.kind == ProcessKind::Notebook;
                let predicted = match since {
                    _ if self.tried.contains(&(process.id, action)) => Ok(0),
                    Err(reason) if is_rank(process) => {
                        Err(format!("{reason} It is a rank of a job, and freeing its memory could hang the job."))
                    }
                    Err(reason) if !is_cache || self.cache_idle_seconds.is_some() => Err(reason),
                    _ if is_cache => Ok(bytes_on(process, device, |ledger| ledger.cached_bytes)),
                    _ if self.cache_idle_seconds.is_some() && !wakes_itself => {
                        Err("The process has no probe, so it could not wake by itself.".into())
                    }
                    _ => self.predict(sample, process, action, device),
                };
                let predicted_bytes = predicted.map_err(|reason| spare(process, reason)).ok()?;
                let Process { id, pid, name, user, .. } = (*process).clone();
                Some(CleanupStep { process: id, pid, name, user, action, predicted_bytes, ..CleanupStep::default() })
            };
            ranked.iter().filter_map(offer).collect()
        };
        let steps = choose(missing, rungs, offers);
        // A kernel's cache could make a stronger step needless.
        let by_caches: u64 =
            steps.iter().filter(|it| it.action == ActionKind::EmptyCache).map(|it| it.predicted_bytes).sum();
        let bare =
            ranked.iter().filter(|_| by_caches < missing).filter_map(|(_, process)| self.offer_to_attach(process));
        let attachable: Vec<_> = bare.collect();
        spared.retain(|one| attachable.iter().all(|kernel| kernel.pid != one.pid));
        let predicted_bytes = steps.iter().map(|step| step.predicted_bytes).sum();
        Cleanup {
            dry_run: true,
            need_bytes,
            met: need_bytes.is_none() || predicted_bytes >= missing,
            device: device.map(|device| device.device),
            uuid: device.map(|device| device.uuid.clone()),
            free_bytes,
            predicted_bytes,
            steps,
            spared,
            attachable,
            ..Cleanup::default()
        }
    }
}
