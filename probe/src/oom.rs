//! Out-of-memory errors: reads the figures at the moment of the error, for the analysis crate's `findings::oom` to judge.
//! `evidence` writes the file.

use std::time::{Duration, Instant};

use vramscope_analysis::findings::oom::{
    Figures, collection,
    live::{failing_ledger, is_same_request, with_ledger, with_peak},
    message,
    refused::with_request,
    situation::Situation,
};
use vramscope_analysis::peaks::log::Form;
use vramscope_gpu::loaded_driver;
use vramscope_protocol::{
    device::DeviceRef,
    event::EventKind,
    finding::{Cause, Finding},
    holder::Holders,
    problem::Result,
};

use crate::{Probe, engine::Engine, evidence, oom_state::OomReport, program::Program};

/// How long the failing thread waits for the worker.
const ENGINE_TIMEOUT: Duration = Duration::from_millis(500);

/// A verdict, what holds the memory, and the figures that were judged.
pub struct Explanation {
    pub finding: Finding,
    pub holders: Option<Holders>,
    pub figures: Figures,
}

impl Probe {
    /// Counts an error that the program may yet catch, and says whether to look into it. It costs next to nothing.
    pub fn oom_is_due(&self) -> bool {
        let oom = &mut self.state().oom;
        (oom.is_latest, oom.count) = (false, oom.count + 1);
        oom.backoff.is_due(Instant::now())
    }

    /// Keeps the evidence, on the thread that failed. `told` is what the library said, and its device is CUDA's number.
    pub fn failed(&self, told: Figures, line: Option<String>) {
        let (started, last_refusal) = (Instant::now(), self.state().rescue.last_refusal.clone());
        let told = last_refusal.into_iter().fold(Figures { has_probe: true, ..told }, |told, last| last.add_to(told));
        let report =
            self.try_engine(Some(ENGINE_TIMEOUT), |engine, program| self.investigate(engine, program, told, line));
        match &report {
            Ok(report) => log::warn!("out of memory: {}", report.finding.summary),
            Err(problem) => log::warn!("out of memory, and no evidence was kept: {problem}"),
        }
        let oom = &mut self.state().oom;
        oom.is_latest = report.is_ok();
        oom.report = report.ok();
        oom.backoff.charge(started, started.elapsed());
    }

    /// For an error that ended a cell or the program. `None` if it is not about GPU memory. Main thread only.
    pub fn explain_error(
        &self,
        message: &str,
        line: Option<String>,
        situation: Situation,
        input: Option<Form>,
    ) -> Option<Explanation> {
        let told = Figures { situation, input, ..message::figures(message)? };
        let is_known = {
            let state = self.state();
            let is_same = |report: &OomReport| {
                report.cells_started == state.cells_started && is_same_request(&report.finding, &told)
            };
            state.oom.is_latest && state.oom.report.as_ref().is_some_and(is_same)
        };
        if !is_known {
            self.failed(told.clone(), line);
        } else if let Some(report) = self.state().oom.report.as_mut() {
            // A backward pass fails on a thread that has none of the program's frames.
            report.figures.situation = if situation.work.is_some() { situation } else { report.figures.situation };
            report.figures.input = report.figures.input.take().or(told.input.clone());
        }
        Some(self.complete_oom_report().unwrap_or_else(|| Explanation {
            finding: told.judge(),
            holders: None,
            figures: told,
        }))
    }

    /// At the program's end: how many errors it went on after, and the last verdict. Main thread only.
    pub fn explain_caught(&self) -> Option<(u64, Explanation)> {
        let count = Some(self.state().oom.count).filter(|count| *count > 0 && self.voice.is_some())?;
        let earlier =
            || self.state().oom.last.clone().map(|(finding, figures)| Explanation { finding, holders: None, figures });
        Some((count, self.complete_oom_report().or_else(earlier)?))
    }

    /// Adds the holders to the last evidence, and judges the error again with them. Main thread only.
    pub(crate) fn complete_oom_report(&self) -> Option<Explanation> {
        let mut report = self.state().oom.report.take()?;
        let first = report.finding.clone();
        let holders = first.uuid.clone().and_then(|uuid| self.holders(Some(DeviceRef::Uuid(uuid)), true).ok());
        let found = holders.as_ref().zip(report.figures.in_use);
        report.figures.collection = found.and_then(|(holders, in_use)| collection::find(holders, in_use));
        report.judge();
        let revised = Some(&report.finding).filter(|finding| **finding != first);
        let process = self.state().process;
        if let Some(file) = &report.file {
            let _ = evidence::complete(file, process, holders.as_ref(), revised);
        }
        let mut state = self.state();
        if let Some(finding) = revised {
            state.note(EventKind::Finding { finding: finding.clone().into() });
        }
        state.oom.last = Some((report.finding.clone(), report.figures.clone()));
        Some(Explanation { finding: report.finding, holders, figures: report.figures })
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
        let mut state = evidence::state(engine, program, id, name);
        let uuid_of =
            |ordinal| engine.reader.gpus.iter().find(|gpu| Some(gpu.ordinal) == ordinal).map(|gpu| gpu.uuid.clone());
        let uuid = uuid_of(told.device).or_else(|| {
            let refused = told.refused.as_ref()?;
            let visible: Vec<_> = loaded_driver()?.gpus().into_iter().map(|gpu| gpu.uuid).collect();
            refused.locate(&mut state, &visible)
        });
        let ledger = failing_ledger(&state, uuid.as_deref());
        let mut figures = told;
        if let Some(ledger) = ledger {
            figures = with_request(with_ledger(figures, ledger, &state));
            figures.limit = figures.limit.or_else(|| engine.reader.limit(&ledger.uuid, figures.library.as_deref()?));
            let gauges = engine.reader.gauges();
            let peak = figures.library.as_ref().and_then(|library| gauges.get(&ledger.uuid)?.get(library)?.peak_bytes);
            figures = with_peak(figures, peak);
            figures.leak =
                leaks.into_iter().chain(engine.growth.leaks()).find(|leak| leak.uuid.as_ref() == Some(&ledger.uuid));
        }
        let is_step = figures.judge().cause == Some(Cause::LiveData) && figures.library.as_deref() == Some("pytorch");
        let step = ledger.filter(|_| is_step).and_then(|ledger| self.failed_step(engine, program, ledger));
        let finding =
            Finding { time: Some(state.time), uuid: ledger.map(|l| l.uuid.clone()), line, ..Finding::default() };
        let mut report = OomReport { finding, figures, step, file: None, cells_started: 0 };
        report.judge();
        let finding = &mut report.finding;
        let file = evidence::place(id, state.time);
        finding.evidence = file.as_ref().map(|file| file.display().to_string());
        let events = self.state().status(0).events;
        let owners = engine.owners(program, &[]);
        let file = file.filter(|file| evidence::write(file, finding, state, engine, events, owners).is_ok());
        finding.evidence.take_if(|_| file.is_none());

        let mut state = self.state();
        state.note(EventKind::Finding { finding: finding.clone().into() });
        let surplus = file.clone().and_then(|file| state.oom.add_file(file));
        let cells_started = state.cells_started;
        drop(state);
        if let Some(file) = surplus {
            let _ = std::fs::remove_file(file);
        }
        Ok(OomReport { file, cells_started, ..report })
    }
}
