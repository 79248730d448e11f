//! The worker thread: it answers what needs the GIL or the driver, and takes actions on.

use std::{
    cell::Cell,
    collections::BTreeMap,
    fs,
    sync::mpsc::{Receiver, RecvTimeoutError, Sender},
    time::{Duration, Instant},
};

use base64::prelude::{BASE64_STANDARD, Engine as _};
use vramscope_gpu::Gpu;
use vramscope_protocol::{
    ledger::HighWater,
    problem::{Problem, Result},
    text::size,
    wire::{MAX_SNAPSHOT_BYTES, Reply, Request},
};
use vramscope_system::rundir;

use crate::{
    Moment, Probe, ProbeState, Program, SafePoints,
    actions::Caller,
    engine::Engine,
    first_step::FirstStep,
    job::{Answer, Job, encode},
    reader::Effort,
    spill,
};

/// A shell starts with its program, so the looks for one thin out: the time between them is a tenth of the probe's age.
const SHELL_PERIODS: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(20));
/// While an action waits for its moment, the main thread is asked again this often.
const ATTEND_PERIOD: Duration = Duration::from_millis(10);
/// A recorder that has not read for this long has gone.
const RECORDER_TIMEOUT: Duration = Duration::from_secs(30);
const AWAIT_LIBRARY_PERIOD: Duration = Duration::from_millis(50);
/// A floor takes several samples in each of the trend's shortest spans.
const GROWTH_PERIOD: Duration = Duration::from_millis(200);
const NO_GPU_PERIOD: Duration = Duration::from_secs(2);

impl Probe {
    pub(crate) fn work(&self, inbox: &Receiver<Job>, outbox: &Sender<Answer>) {
        self.state().idle.exclude_this_thread();
        let mut watches_optimizers = false;
        let mut next_sample = Instant::now();
        let first_step = Cell::new(FirstStep::if_wanted());
        let next = || loop {
            let is_attending =
                self.catch_fault(|| Ok(self.attend(&mut watches_optimizers) | self.attend_peak())) == Ok(true);
            let timers = [self.sample_growth(&mut next_sample), self.release_swapped(), self.unspill()];
            let until_sample = timers.into_iter().flatten().min();
            let awaits_library = !is_attending && self.program.awaits_library();
            let pending = first_step.take().and_then(|it| self.catch_fault(|| Ok(it.attend(self))).ok()?);
            let is_polling = awaits_library || pending.is_some();
            first_step.set(pending);
            let periods = [is_attending.then_some(ATTEND_PERIOD), is_polling.then_some(AWAIT_LIBRARY_PERIOD)];
            let Some(period) = periods.into_iter().flatten().next().or(until_sample) else { return inbox.recv().ok() };
            match inbox.recv_timeout(period) {
                Err(RecvTimeoutError::Timeout) if awaits_library => {
                    _ = self.with_engine(|engine, program| Ok(engine.reader.recount(program)))
                }
                Err(RecvTimeoutError::Timeout) => {}
                job => return job.ok(),
            }
        };
        let (started, mut looked) = (Instant::now(), Instant::now());
        for job in std::iter::from_fn(next).take_while(|_| !self.is_stopping()) {
            // Each look takes the GIL from the program, so most of what an open page asks for does without.
            let is_routine = matches!(
                job,
                Job::Answer(_, Request::Read { is_first: false, .. } | Request::Map { .. } | Request::Owners { .. })
                    | Job::EmptyOtherPools(..)
            );
            let is_due =
                !is_routine || looked.elapsed() >= (started.elapsed() / 10).clamp(SHELL_PERIODS.0, SHELL_PERIODS.1);
            if is_due && self.state().safe_points != SafePoints::BetweenCells {
                looked = Instant::now();
                self.program.notice_shell();
            }
            match job {
                Job::Stop => break,
                Job::Attend => {}
                Job::Tidy => self.program.notice_shell(),
                Job::Act(id) => {
                    let _ = self.catch_fault(|| {
                        self.dispatch(&id);
                        Ok(())
                    });
                }
                Job::EmptyOtherPools(library, refusal) => {
                    let _ = self.catch_fault(|| {
                        self.empty_pools_but(library, refusal);
                        Ok(())
                    });
                }
                Job::Count => {
                    let _ = self.with_engine(|engine, program| {
                        self.count(engine, program);
                        Ok(())
                    });
                }
                Job::Answer(watcher, request) => {
                    _ = outbox.send((watcher, encode(self.catch_fault(|| self.answer(request)))))
                }
            }
        }
        first_step.take().into_iter().for_each(|it| it.finish(self));
        self.leave_last_peaks();
    }

    /// Takes a sample if one is due. Returns the time until the next, unless the probe is quiet.
    fn sample_growth(&self, due: &mut Instant) -> Option<Duration> {
        let voice = self.voice.as_ref().filter(|_| !self.is_stopping())?;
        if Instant::now() >= *due {
            let sampled =
                self.with_engine(|engine, program| Ok((engine.watch_growth(program), engine.reader.gpus.len())));
            let (warnings, gpu_count) = sampled.unwrap_or_default();
            warnings.iter().for_each(|line| voice.say(line));
            *due = Instant::now() + if gpu_count > 0 { GROWTH_PERIOD } else { NO_GPU_PERIOD };
        }
        Some(due.saturating_duration_since(Instant::now()))
    }

    /// Returns the time until the next look, if anything is swapped.
    fn release_swapped(&self) -> Option<Duration> {
        // The program's own call may have the engine for long.
        let Some(is_empty) = self.engine.try_lock().map(|engine| engine.reader.swaps.is_empty()) else {
            return Some(NO_GPU_PERIOD);
        };
        if is_empty || self.is_stopping() {
            return None;
        }
        let is_rank = self.context(Caller::Watcher, Moment::Standstill).is_running_rank;
        self.with_engine(|engine, program| Ok(engine.release_swapped(program, is_rank))).unwrap_or(Some(NO_GPU_PERIOD))
    }

    /// Returns the time until the next look, if anything is spilled.
    fn unspill(&self) -> Option<Duration> {
        if self.is_stopping() || spill::total_bytes() == 0 {
            return None;
        }
        let is_rank = self.context(Caller::Watcher, Moment::Standstill).is_running_rank;
        let work = |engine: &mut Engine, program: &dyn Program| Ok(engine.unspill(program, is_rank));
        self.try_engine(Some(ATTEND_PERIOD), work).unwrap_or(Some(GROWTH_PERIOD))
    }

    /// By UUID.
    fn high_water(&self, engine: &mut Engine) -> BTreeMap<String, HighWater> {
        let before_reset = self.state().peaks_before_reset.clone();
        let gpus = engine.reader.gpus.clone();
        let mark = |gpu: Gpu| {
            let mark = engine.reader.high_water(&gpu, before_reset.get(&gpu.ordinal).copied().unwrap_or(0))?;
            Some((gpu.uuid, mark))
        };
        gpus.into_iter().filter_map(mark).collect()
    }

    /// The program's last moments come after the recorder's last reading. The recorder takes the file.
    fn leave_last_peaks(&self) {
        let is_recorded = self.state().recorded.is_some_and(|then| then.elapsed() < RECORDER_TIMEOUT);
        if is_recorded && !self.note.exists() {
            let _ = self.with_engine(|engine, program| {
                engine.reader.recount(program);
                let marks = self.high_water(engine);
                let _ = fs::write(rundir::last_peaks(&self.path), serde_json::to_string(&marks).unwrap_or_default());
                Ok(())
            });
        }
    }

    fn answer(&self, request: Request) -> Result<Reply> {
        let idle = self.context(Caller::Watcher, Moment::Chosen).is_idle_kernel;
        let effort = if idle { Effort::Idle } else { Effort::Routine };
        match request {
            Request::Read { totals, is_first, leaks, wants_owners, is_recording } => {
                self.with_engine(|engine, program| {
                    engine.reader.totals = totals;
                    let mut readings = engine.reader.read(program, if is_first { Effort::Fresh } else { effort });
                    engine.recent.follow(&engine.reader, &mut readings);
                    if is_recording {
                        self.state().recorded = Some(Instant::now());
                        let marks = self.high_water(engine);
                        readings.iter_mut().for_each(|reading| reading.high_water = marks.get(&reading.uuid).copied());
                    }
                    let owners = wants_owners.then(|| engine.routine_owners(program, &readings));
                    self.note_counts(engine);
                    let mut state = self.state();
                    let ProbeState { cell, phases, .. } = &mut *state;
                    for meter in cell.iter_mut().chain(phases.values_mut()) {
                        meter.sample(&engine.reader.gauges());
                    }
                    state.stacks = engine.reader.stacks();
                    if !leaks.is_empty() {
                        state.leaks = Some((Instant::now(), leaks));
                    }
                    Ok(Reply::Readings(readings, owners.flatten()))
                })
            }
            Request::Map { known } => self.with_engine(|engine, program| {
                engine.reader.read(program, effort);
                // Copying and encoding a large map takes tens of milliseconds of the program's CPU time.
                let is_known = known.is_some() && known == engine.reader.map_revision();
                Ok(Reply::Map((!is_known).then(|| engine.reader.map())))
            }),
            Request::Owners { totals } => {
                self.with_engine(|engine, program| Ok(Reply::Owners(engine.owners(program, &totals))))
            }
            Request::Peak { request } => self.await_step(request).map(|()| Reply::Peak(None)),
            Request::Snapshot => self.with_engine(|_, program| match program.snapshot()? {
                Some(pickled) if pickled.len() <= MAX_SNAPSHOT_BYTES => {
                    Ok(Reply::Snapshot(BASE64_STANDARD.encode(pickled)))
                }
                Some(_) => Err(Problem::refused(
                    "The snapshot is too large to send. Call _dump_snapshot(FILE) in the program.",
                )),
                None => Err(Problem::refused(
                    "The process has no GPU memory in PyTorch's own allocator. Use `vramscope record`.",
                )),
            }),
            Request::Holders { device } => {
                let context = self.context(Caller::Watcher, self.expected_moment());
                let found = self.with_engine(|engine, program| engine.holders(program, device, context))?;
                log::info!("a search took {:.3} s, and found {} in use", found.seconds, size(found.in_use_bytes));
                Ok(Reply::Holders(found))
            }
            Request::Stacks { enabled } => self.with_engine(|engine, program| {
                program.record_stacks(enabled)?;
                engine.reader.recount(program);
                let mut state = self.state();
                state.stacks = engine.reader.stacks();
                Ok(Reply::Status(state.status(u64::MAX)))
            }),
            _ => Err(Problem::invalid("The socket thread answers that.")),
        }
    }
}
