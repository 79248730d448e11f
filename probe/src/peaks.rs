//! Has the program record a step, and turns the log into a peak.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use vramscope_analysis::peaks::{self, Room, check_request, failure::FailedStep, log::Log};
use vramscope_protocol::{
    device::DeviceRef,
    ledger::Ledger,
    lines::Stacks,
    peak::{Peak, PeakRequest},
    problem::{Problem, Result},
    pytorch::DEFAULT_LARGE_SEGMENT,
    text::span,
};

use crate::{Probe, SafePoints, engine::Engine, peak_state::Recording, program::Program};

/// A watcher asks far more often. One that has not for this long has gone, and the program is left in peace.
const WATCHER_TIMEOUT: Duration = Duration::from_secs(3);
/// Kept free for the kernels that libraries load for other sizes.
const CODE_BYTES: u64 = 128 << 20;
const HAS_HISTORY: &str = "\
    The program records its own memory history. vramscope did not change that history, and does not need it to \
    record a step.";
const HIDES_LIMIT: &str = "\
    This PyTorch does not report its memory fraction. If the program set one, the largest batch is smaller.";

/// What PyTorch could reserve on a GPU: what it has, and what is free, up to its own limit.
pub(crate) fn room(engine: &Engine, program: &dyn Program, ledger: &Ledger) -> Option<Room> {
    let gpu = engine.reader.gpus.iter().find(|gpu| gpu.uuid == ledger.uuid)?;
    let free = engine.loaded_nvml()?.cards().iter().find(|card| card.device.uuid == ledger.uuid)?.device.free_bytes?;
    let own = ledger.libraries.iter().find(|share| share.library == "pytorch")?.reserved_bytes();
    let limit_bytes = program.allocator_limit(gpu).unwrap_or(u64::MAX).min(own + free.saturating_sub(CODE_BYTES));
    let fragments = !engine.reader.segments(gpu).iter().any(|it| it.library == "pytorch" && it.page_bytes.is_some());
    let setting = program.conditions(std::slice::from_ref(gpu), false).ok()?.large_segment_bytes;
    Some(Room { limit_bytes, fragments, large_segment_bytes: setting.unwrap_or(DEFAULT_LARGE_SEGMENT) })
}

impl Probe {
    fn open_recording(&self, request: PeakRequest, is_watchers: bool) -> Result<Option<bool>> {
        let wait = Duration::from_secs_f64(check_request(&request)?);
        let is_on_cpu = request.device.as_ref().map(|device| *device == DeviceRef::Cpu);
        let peaks = &mut self.state().peaks;
        if peaks.recording.is_some() {
            return Err(Problem::refused("A step is already being recorded. Wait for that recording to finish."));
        }
        peaks.failure = None;
        peaks.recording =
            Some(Recording { request, deadline: is_watchers.then(|| Instant::now() + wait), asked: Instant::now() });
        Ok(is_on_cpu)
    }

    /// `None` unless this is a JAX program.
    pub fn analyse_compiled(&self, request: &PeakRequest) -> Result<Option<Peak>> {
        check_request(request)?;
        let found = self.with_engine(|engine, program| {
            let Some(functions) = program.compiled_functions()? else { return Ok(None) };
            let ledgers = engine.ledgers(program);
            let ledger_of = |ordinal: Option<u32>| {
                let gpu = engine.reader.gpus.iter().find(|gpu| Some(gpu.ordinal) == ordinal)?;
                ledgers.iter().find(|ledger| ledger.uuid == gpu.uuid)
            };
            let is_wanted = |ordinal: &Option<u32>| match (&request.device, ledger_of(*ordinal)) {
                (None, _) => true,
                (Some(device), Some(ledger)) => device.names(ledger.device, &ledger.uuid),
                (Some(device), None) => *device == DeviceRef::Cpu && ordinal.is_none(),
            };
            let chosen = functions.iter().map(|(_, ordinal)| *ordinal).find(is_wanted);
            let own = functions.into_iter().filter(|(_, ordinal)| Some(*ordinal) == chosen);
            let peak = peaks::describe_compiled(own.map(|(function, _)| function).collect())?;
            Ok(Some(placed(peak, chosen.and_then(ledger_of))))
        })?;
        if let Some(peak) = &found {
            let peaks = &mut self.state().peaks;
            (peaks.failure, peaks.last) = (None, Some((peak.clone(), None)));
        }
        Ok(found)
    }

    pub(crate) fn await_step(&self, request: PeakRequest) -> Result<()> {
        if self.analyse_compiled(&request)?.is_some() { Ok(()) } else { self.record_next_step(request) }
    }

    pub(crate) fn record_next_step(&self, request: PeakRequest) -> Result<()> {
        let is_on_cpu = self.open_recording(request, true)?;
        let begun = self.with_engine(|_, program| program.await_step(is_on_cpu));
        let peaks = &mut self.state().peaks;
        peaks.recording.take_if(|_| begun.is_err());
        peaks.recording.iter_mut().for_each(|recording| recording.asked = Instant::now());
        begun
    }

    /// For a step that the program marks itself. Returns whether it is on the CPU, if the request says.
    pub fn begin_peak(&self, request: PeakRequest) -> Result<Option<bool>> {
        self.open_recording(request, false)
    }

    pub fn end_peak(&self, log: Result<Log>) -> Result<Peak> {
        let request =
            self.state().peaks.recording.as_ref().map(|recording| recording.request.clone()).unwrap_or_default();
        let described =
            log.and_then(|log| self.with_engine(|engine, program| describe(engine, program, log, &request)));
        let peaks = &mut self.state().peaks;
        peaks.recording = None;
        peaks.failure = described.as_ref().err().cloned();
        Ok(peaks.last.insert(described?).0.clone())
    }

    /// The worker's turn. True while a watcher's step is awaited.
    pub(crate) fn attend_peak(&self) -> bool {
        let Some(Recording { request, deadline: Some(deadline), asked }) = self.state().peaks.recording.clone() else {
            return false;
        };
        let is_late = Instant::now() >= deadline || asked.elapsed() >= WATCHER_TIMEOUT;
        let Some(log) = self.program.recorded_step().or_else(|| is_late.then(|| Err(self.no_step(&request)))) else {
            return true;
        };
        self.program.cancel_step();
        let _ = self.end_peak(log);
        false
    }

    fn no_step(&self, request: &PeakRequest) -> Problem {
        let state = self.state();
        let fix = match state.safe_points == SafePoints::BetweenCells && !state.cell_running {
            true => "No cell is running. Try again while a cell is training, or start a cell with `%%vram peak`.",
            false => {
                "A step calls a `torch.nn.Module` that has weights, or an optimizer, on one thread that has no profile \
                 function of its own. A training step needs two updates on that thread. Wait longer, or put \
                 `with vramscope.peak():` around the work."
            }
        };
        Problem::refused(format!(
            "The program did not complete a step in {}. {fix}",
            span(check_request(request).unwrap_or_default())
        ))
    }

    /// What was alive when a request of PyTorch's failed, and the recorded step to set it against.
    pub(crate) fn failed_step(&self, engine: &Engine, program: &dyn Program, ledger: &Ledger) -> Option<FailedStep> {
        let gpu = engine.reader.gpus.iter().find(|gpu| gpu.uuid == ledger.uuid)?;
        let weights_and_state = program.weights_and_state(gpu).filter(|[parameters, ..]| *parameters > 0)?;
        let last = self.state().peaks.last.clone().filter(|(peak, _)| peak.uuid.as_ref() == Some(&gpu.uuid));
        let recorded = last.and_then(|(_, step)| step).zip(room(engine, program, ledger));
        Some(FailedStep { weights_and_state, recorded })
    }
}

fn placed(peak: Peak, ledger: Option<&Ledger>) -> Peak {
    let (device, uuid) = ledger.map(|it| (it.device, it.uuid.clone())).unzip();
    Peak { time: vramscope_system::now(), device, uuid, ..peak }
}

fn describe(
    engine: &mut Engine,
    program: &dyn Program,
    mut log: Log,
    request: &PeakRequest,
) -> Result<(Peak, Option<Arc<peaks::RecordedStep>>)> {
    let cells = program.source_files().cells;
    for (file, _) in &mut log.functions {
        if let Some((_, number)) = cells.iter().find(|(cell, _)| cell == file) {
            *file = format!("In [{number}]");
        }
    }
    let ledgers = if log.is_on_cpu { Vec::new() } else { engine.ledgers(program) };
    let ordinal_of =
        |ledger: &Ledger| engine.reader.gpus.iter().find(|gpu| gpu.uuid == ledger.uuid).map(|gpu| gpu.ordinal);
    let chosen = |device: &DeviceRef| {
        let found = ledgers.iter().find(|ledger| device.names(ledger.device, &ledger.uuid)).and_then(ordinal_of);
        found.ok_or_else(|| device.unused())
    };
    let step = peaks::read_step(
        &log,
        request.device.as_ref().filter(|_| !log.is_on_cpu).map(chosen).transpose()?,
        request.batch,
    )?;
    let ledger = ledgers.iter().find(|ledger| ordinal_of(ledger) == step.ordinal);
    let on_cpu = || {
        let available =
            vramscope_system::host_ram::available_bytes(std::process::id(), 0.0).filter(|_| log.is_on_cpu)?;
        Some(Room {
            limit_bytes: available + step.lasting_bytes(),
            fragments: false,
            large_segment_bytes: DEFAULT_LARGE_SEGMENT,
        })
    };
    let room = ledger.and_then(|ledger| room(engine, program, ledger)).or_else(on_cpu);
    let mut peak = placed(peaks::describe(&step, room), ledger);
    let hides_limit = ledger.is_some() && peak.largest_batch.is_some() && !program.knows_allocator_limit();
    peak.notes.extend(hides_limit.then(|| HIDES_LIMIT.into()));
    peak.notes.extend((engine.reader.stacks() == Some(Stacks::Program)).then(|| HAS_HISTORY.into()));
    if let Some(file) = std::env::var_os("VRAMSCOPE_STEP_LOG") {
        let _ = std::fs::write(file, serde_json::to_vec(&log).unwrap_or_default());
    }
    Ok((peak, Some(Arc::new(step))))
}
