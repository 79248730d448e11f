//! Out-of-memory errors: which of them are looked into, and the verdict. `evidence` writes the file.
//!
//! A program may catch such errors in a loop. So each one that is looked into doubles the pause before the next.

use std::time::{Duration, Instant};

use vramscope_analysis::{
    advice::advice_of,
    findings::oom::{Figures, message},
};
use vramscope_protocol::{
    MIB,
    action_kind::ActionKind,
    advice::Tip,
    device::DeviceRef,
    event::EventKind,
    finding::{Cause, Finding},
    holder::Holders,
    ledger::{Ledger, Share},
    problem::Result,
    process::Process,
    record::State,
    text::size,
};

use crate::{Probe, engine::Engine, evidence, oom_state::OomReport, program::Program};

const FIRST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(600);
/// The pause is also at least this many times what the last look took.
const PAUSE_PER_COST: u32 = 100;
/// How long the failing thread waits for the worker.
const ENGINE_TIMEOUT: Duration = Duration::from_millis(500);
/// A process keeps its first file and its latest, so many in all.
const MAX_FILES: usize = 5;

/// A verdict, and what holds the memory.
pub struct Explanation {
    pub finding: Finding,
    pub holders: Option<Holders>,
}

impl Explanation {
    /// Nothing can be done for a program that is ending.
    pub fn remarks(&self, goes_on: bool) -> Vec<Tip> {
        let Some(found) = &self.holders else { return Vec::new() };
        let large =
            found.holders.iter().take(3).filter(|holder| holder.retained_bytes >= (found.in_use_bytes / 20).max(MIB));
        let named: Vec<_> =
            large.map(|holder| format!("`{}` ({})", holder.path, size(holder.retained_bytes))).collect();
        let held = named.first().map(|_| Tip::say(format!("Held by {}.", named.join(", "))));
        let reclaim = found.offer(ActionKind::Reclaim).filter(|bytes| *bytes >= 32 * MIB && goes_on);
        let reclaim = reclaim.map(|bytes| {
            Tip::act(ActionKind::Reclaim, format!("frees {} now, without losing a variable.", size(bytes)))
        });
        held.into_iter().chain(reclaim).collect()
    }
}

impl Probe {
    /// Counts an error that the program may yet catch, and says whether to look into it. It costs next to nothing.
    pub fn oom_is_due(&self) -> bool {
        let oom = &mut self.state().oom;
        oom.is_latest = false;
        let now = Instant::now();
        let pause = match oom.pause {
            Some((until, _)) if now < until => return false,
            Some((until, pause)) if now < until + LONGEST_PAUSE => (2 * pause).min(LONGEST_PAUSE),
            _ => FIRST_PAUSE,
        };
        oom.pause = Some((now + pause, pause));
        true
    }

    /// Keeps the evidence, on the thread that failed. `told` is what the library said, and its device is CUDA's number.
    pub fn failed(&self, told: Figures, line: Option<String>) {
        let started = Instant::now();
        let report =
            self.try_engine(Some(ENGINE_TIMEOUT), |engine, program| self.investigate(engine, program, told, line));
        match &report {
            Ok(report) => log::warn!("out of memory: {}", report.finding.summary),
            Err(problem) => log::warn!("out of memory, and no evidence was kept: {problem}"),
        }
        let oom = &mut self.state().oom;
        oom.is_latest = report.is_ok();
        oom.report = report.ok();
        if let Some((until, _)) = &mut oom.pause {
            *until = (*until).max(started + PAUSE_PER_COST * started.elapsed());
        }
    }

    /// For an error that ended a cell or the program. `None` if it is not about GPU memory. Main thread only.
    pub fn explain_error(&self, message: &str, line: Option<String>) -> Option<Explanation> {
        let told = message::figures(message)?;
        let is_known = {
            let state = self.state();
            let is_same = |report: &OomReport| {
                let sizes = report.finding.requested_bytes.zip(told.requested);
                report.cells_started == state.cells_started
                    && sizes.is_some_and(|(exact, said)| exact.abs_diff(said) <= exact / 100)
            };
            state.oom.is_latest && state.oom.report.as_ref().is_some_and(is_same)
        };
        if !is_known {
            self.failed(told.clone(), line);
        }
        Some(self.complete_oom_report().unwrap_or_else(|| Explanation { finding: told.judge(), holders: None }))
    }

    /// Adds the holders to the last evidence. Main thread only.
    pub(crate) fn complete_oom_report(&self) -> Option<Explanation> {
        let OomReport { finding, file, .. } = self.state().oom.report.take()?;
        let holders = finding.uuid.clone().and_then(|uuid| self.holders(Some(DeviceRef::Uuid(uuid)), true).ok());
        if let (Some(file), Some(holders)) = (file, &holders) {
            let process = self.state().process;
            let _ = evidence::add_holders(&file, process, holders);
        }
        Some(Explanation { finding, holders })
    }

    fn investigate(
        &self,
        engine: &mut Engine,
        program: &dyn Program,
        told: Figures,
        line: Option<String>,
    ) -> Result<OomReport> {
        let (id, name, leaks) = {
            let state = self.state();
            (state.process, state.name.clone(), state.leaks())
        };
        let state = evidence::state(engine, program, id, name);
        let uuid_of =
            |ordinal| engine.reader.gpus.iter().find(|gpu| Some(gpu.ordinal) == ordinal).map(|gpu| gpu.uuid.clone());
        let free = |ledger: &&Ledger| {
            state.devices.iter().find(|device| device.uuid == ledger.uuid).and_then(|d| d.free_bytes)
        };
        let named = uuid_of(told.device);
        // Where the library does not say, it is the fullest of the process's GPUs.
        let ledger = state.processes[0].memory.iter().min_by_key(|l| (Some(&l.uuid) != named.as_ref(), free(l)));
        let mut figures = told;
        if let Some(ledger) = ledger {
            figures = with_ledger(figures, ledger, &state);
            figures.limit = figures.limit.or_else(|| engine.reader.limit(&ledger.uuid, figures.library.as_deref()?));
            figures.leak = leaks.into_iter().find(|leak| leak.uuid.as_ref() == Some(&ledger.uuid));
        }
        let mut finding =
            Finding { time: Some(state.time), uuid: ledger.map(|l| l.uuid.clone()), line, ..figures.judge() };
        if let Some(((ledger, in_use), requested)) = ledger.zip(figures.in_use).zip(figures.requested)
            && finding.cause == Some(Cause::LiveData)
            && figures.library.as_deref() == Some("pytorch")
            && let Some((parts, change)) = self.account_for_failure(engine, program, ledger, in_use, requested)
        {
            finding.summary = format!("{} {parts}", finding.summary);
            finding.advice = advice_of(finding.advice.to_tips().into_iter().chain([change]));
        }
        let file = evidence::place(id, state.time);
        finding.evidence = file.as_ref().map(|file| file.display().to_string());
        let events = self.state().status(0).events;
        let owners = engine.owners(program, &[]);
        let file = file.filter(|file| evidence::write(file, &finding, state, engine, events, owners).is_ok());
        finding.evidence.take_if(|_| file.is_none());

        let mut state = self.state();
        state.note(EventKind::Finding { finding: finding.clone().into() });
        state.oom.files.extend(file.clone());
        let surplus = (state.oom.files.len() > MAX_FILES).then(|| state.oom.files.remove(1)).flatten();
        let cells_started = state.cells_started;
        drop(state);
        if let Some(file) = surplus {
            let _ = std::fs::remove_file(file);
        }
        Ok(OomReport { finding, file, cells_started })
    }
}

/// What the library said of the moment itself comes first. The ledger is from just after it.
fn with_ledger(told: Figures, ledger: &Ledger, state: &State) -> Figures {
    let device = state.devices.iter().find(|device| device.uuid == ledger.uuid).cloned().unwrap_or_default();
    let largest =
        || ledger.libraries.iter().max_by_key(|share| share.reserved_bytes()).map(|share| share.library.clone());
    let library = told.library.clone().or_else(largest);
    let (own, others): (Vec<&Share>, Vec<_>) =
        ledger.libraries.iter().partition(|share| Some(&share.library) == library.as_ref());
    let kept = |share: &&Share| share.cached_bytes + if share.note.is_some() { share.stranded_bytes } else { 0 };
    let remedy = |share: &Share| {
        share.note.clone().map_or(Tip::act(ActionKind::EmptyCache, "returns it to the driver."), Tip::say)
    };
    let held = |process: &Process| process.memory.iter().find(|other| other.uuid == ledger.uuid)?.total_bytes;
    let neighbours =
        state.processes[1..].iter().filter_map(|p| Some((format!("{} (PID {}, {})", p.name, p.pid, p.user), held(p)?)));
    let capacity = told.capacity.or(device.capacity());
    let is_counted = told.in_use.is_some() && told.reserved.is_some();
    let own = own.first().copied().cloned().unwrap_or_default();
    Figures {
        device: Some(ledger.device),
        capacity,
        free: told.free.or(device.free_bytes),
        limit: told.limit.filter(|limit| capacity.is_none_or(|capacity| *limit < capacity - capacity / 100)),
        in_use: if is_counted { told.in_use } else { Some(own.in_use_bytes) },
        reserved: if is_counted { told.reserved } else { Some(own.reserved_bytes()) },
        own: told.own.or(ledger.total_bytes),
        neighbour: neighbours.max_by_key(|(_, bytes)| *bytes),
        kept_elsewhere: others
            .iter()
            .copied()
            .max_by_key(kept)
            .map(|most| (others.iter().map(kept).sum(), remedy(most))),
        is_first_hand: true,
        library,
        ..told
    }
}
