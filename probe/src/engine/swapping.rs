//! The engine's part in `swap`: its conditions, its steps, and the later release of host RAM.

use std::time::{Duration, Instant};

use vramscope_analysis::plans::{MemoryState, Task};
use vramscope_gpu::{Gpu, loaded_driver, loaded_mapper};
use vramscope_protocol::{
    action::StepKind,
    problem::{Problem, Result},
};

use super::Engine;
use crate::{
    program::{Program, Storages},
    swap::{self, Device, Swapped},
};

/// Each attempt at a standstill: for how many milliseconds it may hold up the threads that have stopped, and whether a rank
/// first goes on to the end of an optimizer's step. Anywhere else, its GPU may be waiting for what it has yet to send.
pub(super) const ATTEMPTS: [(u64, bool); 6] =
    [(250, false), (1000, true), (1000, false), (4000, true), (2000, false), (12_000, true)];
/// The program runs this long between two attempts, so that it can finish what was in the way.
const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// How often the worker looks for swapped memory that the program has freed.
const RELEASE_PERIOD: Duration = Duration::from_millis(500);
/// After it has stopped the program to release memory, it leaves the program alone for so many times as long.
const REST_PER_PAUSE: u32 = 100;
const MAX_REST: Duration = Duration::from_secs(60);

const SPILLED: &str = "The process has spilled memory. Try again when that is back on the GPU.";

/// The program's threads go on when this is dropped.
pub struct Standstill<'a>(&'a dyn Program);

impl Drop for Standstill<'_> {
    fn drop(&mut self) {
        self.0.resume_threads();
    }
}

#[derive(Default)]
pub struct ReleasePace {
    due: Option<Instant>,
    failures: usize,
}

impl Engine {
    pub(super) fn try_standstill<'a>(
        &self,
        program: &'a dyn Program,
        attempt: usize,
        is_rank: bool,
    ) -> Result<Standstill<'a>> {
        let (milliseconds, wants_step_end) = ATTEMPTS[attempt];
        let (timeout, awaits_step_end) = (Duration::from_millis(milliseconds), wants_step_end && is_rank);
        let gpus = loaded_driver().map(|driver| driver.gpus()).unwrap_or_default();
        let standstill = Standstill(program);
        program
            .stop_threads(gpus.into_iter().filter(|gpu| gpu.has_context).collect(), timeout, awaits_step_end)
            .map(|()| standstill)
    }

    /// Waits for a moment at which no thread and no kernel uses a tensor, and keeps the program there. Host RAM that the
    /// program has freed goes back in the same pause.
    pub fn standstill<'a>(&mut self, program: &'a dyn Program, is_rank: bool) -> Result<Standstill<'a>> {
        let gpus = self.gpus_with_memory_to_release();
        let standstill = self.insist_on_standstill(program, is_rank)?;
        self.release_on(program, &gpus).map(|()| standstill)
    }

    fn gpus_with_memory_to_release(&mut self) -> Vec<Gpu> {
        self.reader.swaps.update();
        let has_some = |gpu: &Gpu| self.reader.swaps.on(gpu.ordinal).is_some_and(Swapped::has_memory_to_release);
        self.reader.gpus.iter().filter(|gpu| has_some(gpu)).cloned().collect()
    }

    fn release_on(&mut self, program: &dyn Program, gpus: &[Gpu]) -> Result<()> {
        gpus.iter().try_for_each(|gpu| self.on_device(gpu, |swapped, device| swapped.release(program, device)))
    }

    fn insist_on_standstill<'a>(&self, program: &'a dyn Program, is_rank: bool) -> Result<Standstill<'a>> {
        let last = ATTEMPTS.len() - 1;
        for attempt in 0..last {
            match self.try_standstill(program, attempt, is_rank) {
                Err(problem) if problem.is_busy() => std::thread::sleep(RETRY_PAUSE),
                outcome => return outcome,
            }
        }
        let refuse = |problem: Problem| Problem::refused(format!("Nothing was moved. {}", problem.detail));
        self.try_standstill(program, last, is_rank).map_err(refuse)
    }

    pub(super) fn on_device<T>(
        &mut self,
        gpu: &Gpu,
        work: impl FnOnce(&mut Swapped, Device) -> Result<T>,
    ) -> Result<T> {
        let (Some(driver), Some(mapper)) = (loaded_driver(), loaded_mapper()) else {
            return Err(Problem::refused("The process has not started CUDA."));
        };
        let (counters, mut work) = (self.reader.counters_address(gpu), Some(work));
        let swapped = self.reader.swaps.on_mut(gpu.ordinal);
        let outcome =
            driver.bound(gpu, |gpu| work.take().expect("it runs once")(swapped, Device { mapper, gpu, counters }));
        swapped.allow_parking_if_empty();
        outcome
    }

    pub(super) fn add_swap_conditions(&mut self, program: &dyn Program, gpus: &[Gpu], now: &mut MemoryState) {
        let MemoryState { conditions, segments, .. } = now;
        for (gpu, segments) in gpus.iter().zip(segments).filter(|(gpu, _)| gpu.has_context) {
            let _ = self.on_device(gpu, |swapped, device| {
                let obstacle = device.mapper.host_obstacle(gpu).or(swapped.is_unable().then_some(swap::UNABLE));
                let obstacle = obstacle.or((crate::spill::total_bytes() > 0).then_some(SPILLED));
                conditions.no_swap = conditions.no_swap.take().or(obstacle.map(Into::into));
                conditions
                    .swapped_in_place
                    .extend(swapped.addresses_kept().map(|at| (at, swapped.pages_of(at).collect())));
                let expandable = segments.iter().filter(|segment| segment.library == "pytorch" && obstacle.is_none());
                let known =
                    expandable.filter(|it| it.page_bytes.and_then(|page| device.table_of(it.address, page)).is_some());
                conditions.remappable.extend(known.map(|segment| segment.address));
                Ok(())
            });
            conditions.has_memory_fraction |=
                !conditions.remappable.is_empty() && program.allocator_limit(gpu).is_some();
        }
    }

    /// Refuses a plan for which the side that it moves to has no room, as far as that is known beforehand.
    pub(super) fn check_room(
        &mut self,
        gpus: &[Gpu],
        now: &MemoryState,
        tasks: &[Task],
        restored_bytes: u64,
    ) -> Result<()> {
        let swaps = tasks.iter().filter(|task| task.step.step == StepKind::Swap);
        swap::check_host_ram(&swaps.flat_map(|task| &task.moves).collect::<Vec<_>>())?;
        if restored_bytes == 0 {
            return Ok(());
        }
        let unused: u64 = now.segments.iter().flatten().map(|segment| segment.size_bytes - segment.live_bytes()).sum();
        let free = |gpu| self.on_device(gpu, |_, device| Ok(device.mapper.free_bytes())).ok().flatten();
        let free: Option<u64> = gpus.iter().filter(|gpu| gpu.has_context).map(free).sum();
        if free.is_some_and(|free| restored_bytes > free + unused) {
            Err(swap::no_room(restored_bytes))
        } else {
            Ok(())
        }
    }

    /// Does a step of `swap` or `swap --back`. The program must be at a standstill.
    pub(super) fn move_memory(
        &mut self,
        program: &dyn Program,
        gpus: &[Gpu],
        task: &Task,
        storages: &mut Storages,
    ) -> Result<()> {
        for (place, gpu) in gpus.iter().enumerate().filter(|(_, gpu)| gpu.has_context) {
            let moves: Vec<_> = task.moves.iter().filter(|one| one.device == place).collect();
            self.on_device(gpu, |swapped, device| {
                let empty_cache = || program.perform_on(gpu, StepKind::EmptyCache);
                if task.step.step == StepKind::SwapBack {
                    empty_cache()?;
                    swapped.move_back(program, device, &task.addresses, storages)?;
                    // Freed blocks may have shared host RAM with those that have left.
                    return swapped.release(program, device);
                } else if moves.is_empty() {
                    return Ok(());
                }
                let moved = swapped.move_out(program, device, &moves, storages);
                let addresses = moved.and_then(|addresses| empty_cache().map(|()| addresses))?;
                if task.step.step == StepKind::Swap {
                    return Ok(());
                }
                swapped.move_back(program, device, &addresses, storages)
            })?;
        }
        Ok(())
    }

    /// Gives back the host RAM of swapped tensors that the program has freed. Returns when to call it again, if ever.
    pub fn release_swapped(&mut self, program: &dyn Program, is_rank: bool) -> Option<Duration> {
        if self.reader.swaps.is_empty() {
            return None;
        }
        let started = Instant::now();
        if let Some(due) = self.release_pace.due.filter(|due| *due > started) {
            return Some(due - started);
        }
        let gpus = self.gpus_with_memory_to_release();
        if !gpus.is_empty() {
            // Nobody has asked for this, so it does without the longest attempt.
            let attempt = self.release_pace.failures % (ATTEMPTS.len() - 1);
            let outcome =
                self.try_standstill(program, attempt, is_rank).and_then(|_standstill| self.release_on(program, &gpus));
            self.release_pace.failures = if outcome.is_ok() { 0 } else { self.release_pace.failures + 1 };
            outcome.unwrap_or_else(|problem| log::info!("swapped memory is not released yet: {problem}"));
            self.reader.recount(program);
        }
        let rest = (REST_PER_PAUSE * started.elapsed()).clamp(RELEASE_PERIOD, MAX_REST);
        self.release_pace.due = Some(Instant::now() + rest);
        Some(rest)
    }
}
