//! The engine's part in spilling: it sees when the spike is over, and then gives the host RAM up.

use std::time::{Duration, Instant};

use vramscope_gpu::{Gpu, loaded_driver};
use vramscope_protocol::{action::StepKind, problem::Result};

use super::{Engine, swapping::ATTEMPTS};
use crate::{program::Program, spill};

const POLL_PERIOD: Duration = Duration::from_millis(30);
/// A program that has just spilled is probably still on its way up.
const CALM: Duration = Duration::from_millis(50);
/// After a try that left something on the host, the program is left alone for so many times as long as the try took.
const REST_PER_PAUSE: u32 = 10;
const REST: (Duration, Duration) = (Duration::from_millis(200), Duration::from_secs(30));

#[derive(Default)]
pub struct UnspillPace {
    due: Option<Instant>,
    /// In a row: tries that found no standstill, and tries that left something on the host.
    failures: usize,
    partial: u32,
}

impl Engine {
    /// Whether at least half of what the device has spilled could leave the host, once the cache is empty.
    fn has_room(&mut self, program: &dyn Program, gpu: &Gpu) -> bool {
        let (spilled, _) = spill::bytes_on(gpu.ordinal);
        let room = |_: &mut _, device: crate::swap::Device| {
            let usage =
                program.usage(device.gpu).into_iter().find(|it| it.library == "pytorch" && it.unknown.is_none());
            let figures = usage.zip(device.mapper.free_bytes());
            Ok(figures.map(|(usage, free)| usage.reserved_bytes.saturating_sub(usage.in_use_bytes) + free))
        };
        spilled > 0
            && self.on_device(gpu, room).ok().flatten().is_some_and(|room| room >= spilled / 2 + spill::HEADROOM_BYTES)
    }

    fn unspill_on(&mut self, program: &dyn Program, gpu: &Gpu, is_still: bool) -> Result<()> {
        self.on_device(gpu, |_, device| {
            program.perform_on(device.gpu, StepKind::EmptyCache)?;
            if !is_still || spill::bytes_on(gpu.ordinal).0 == 0 {
                return Ok(());
            }
            program.while_still(&mut || {
                // SAFETY: the program stands still.
                unsafe { spill::move_back(device) };
                Ok(())
            })
        })
    }

    /// Frees the spilled memory that is no longer in use, and moves the rest to the GPU. Returns when to call it again.
    pub fn unspill(&mut self, program: &dyn Program, is_rank: bool) -> Option<Duration> {
        let Some(last_spill) = spill::last_spill() else {
            self.unspill_pace = UnspillPace::default();
            return None;
        };
        let started = Instant::now();
        if self.unspill_pace.due.is_some_and(|due| due > started) || last_spill.elapsed() < CALM {
            return Some(POLL_PERIOD);
        }
        let gpus = loaded_driver().map(|driver| driver.gpus()).unwrap_or_default();
        let gpus: Vec<_> = gpus.into_iter().filter(|gpu| self.has_room(program, gpu)).collect();
        if gpus.is_empty() {
            // Each look takes the GIL, and a model that does not fit stays spilled for good.
            return Some((last_spill.elapsed() / 20).clamp(POLL_PERIOD, Duration::from_secs(1)));
        }
        // Pages are found through PyTorch's counters.
        self.reader.recount(program);
        // A rank's first attempt is one that waits for the end of its step.
        let attempt = (self.unspill_pace.failures + usize::from(is_rank)) % (ATTEMPTS.len() - 1);
        let outcome = match self.try_standstill(program, attempt, is_rank) {
            Ok(_standstill) => gpus.iter().try_for_each(|gpu| self.unspill_on(program, gpu, true)),
            Err(problem) if problem.is_busy() || is_rank => {
                self.unspill_pace.failures += 1;
                log::info!("spilled memory is not moved yet: {problem}");
                return Some(if self.unspill_pace.failures < ATTEMPTS.len() { POLL_PERIOD } else { REST.1 });
            }
            // The program cannot be stopped, so only what it has freed can go.
            Err(_) => gpus.iter().try_for_each(|gpu| self.unspill_on(program, gpu, false)),
        };
        outcome.unwrap_or_else(|problem| log::info!("spilled memory was not given up: {problem}"));
        let partial = self.unspill_pace.partial + 1;
        let rest = (REST_PER_PAUSE * started.elapsed()).max(REST.0 * partial).min(REST.1);
        let is_left = spill::total_bytes() > 0;
        self.unspill_pace = UnspillPace { due: is_left.then(|| Instant::now() + rest), failures: 0, partial };
        Some(POLL_PERIOD)
    }
}
