//! Has the program record a step, and turns the log into a peak.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use vramscope_analysis::peaks::{self, Room, check_request, failure, log::Log};
use vramscope_protocol::{
    advice::Tip,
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

    pub(crate) fn await_step(&self, request: PeakRequest) -> Result<()> {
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

    /// What was alive when a request of PyTorch's failed, and what would have fitted.
    pub(crate) fn account_for_failure(
        &self,
        engine: &Engine,
        program: &dyn Program,
        ledger: &Ledger,
        in_use: u64,
        requested: u64,
    ) -> Option<([u64; 3], Tip)> {
        let gpu = engine.reader.gpus.iter().find(|gpu| gpu.uuid == ledger.uuid)?;
        let parts = program.weights_and_state(gpu).filter(|[parameters, ..]| *parameters > 0)?;
        let step = self
            .state()
            .peaks
            .last
            .as_ref()
            .filter(|(peak, _)| peak.uuid.as_ref() == Some(&gpu.uuid))
            .map(|(_, it)| it.clone());
        let change = step
            .zip(room(engine, program, ledger))
            .map(|(step, room)| failure::smallest_change(&step, in_use, parts[2], requested, room));
        Some((parts, change.map_or_else(failure::how_to_record, Tip::say)))
    }
}

fn describe(
    engine: &mut Engine,
    program: &dyn Program,
    mut log: Log,
    request: &PeakRequest,
) -> Result<(Peak, Arc<peaks::RecordedStep>)> {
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
        found.ok_or_else(|| {
            Problem::not_found(format!("This process holds nothing on GPU {device}. Leave the device out."))
        })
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
    let mut peak = peaks::describe(&step, ledger.and_then(|ledger| room(engine, program, ledger)).or_else(on_cpu));
    (peak.time, peak.device, peak.uuid) =
        (vramscope_system::now(), ledger.map(|it| it.device), ledger.map(|it| it.uuid.clone()));
    peak.notes.extend((engine.reader.stacks() == Some(Stacks::Program)).then(|| HAS_HISTORY.into()));
    if let Some(file) = std::env::var_os("VRAMSCOPE_STEP_LOG") {
        let _ = std::fs::write(file, serde_json::to_vec(&log).unwrap_or_default());
    }
    Ok((peak, Arc::new(step)))
}
