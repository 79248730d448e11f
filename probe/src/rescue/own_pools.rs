//! Empties the process's other pools between a library's two attempts.
//!
//! Nothing can be freed while the refused call is inside the driver. So the first attempt is held only until the worker
//! is blocked in the driver, and the worker's frees go through when that attempt returns.

use std::time::{Duration, Instant};

use vramscope_gpu::{CachingLibrary, Gpu, Refusal, loaded_driver};
use vramscope_protocol::rescue::{Rescue, RescueLevel, RescueSettings};
use vramscope_system::wait_until;

use crate::{Probe, job::Job, rescue_state::OwnPools};

/// After this, the second attempt is over, and emptying would be for nothing.
const TIMEOUT: Duration = Duration::from_millis(200);
/// A worker that has slept for so long is waiting for the driver. The GIL would have come sooner.
const ASLEEP: Duration = Duration::from_millis(12);
const POLL_PERIOD: Duration = Duration::from_millis(1);
/// The adapters whose libraries have a cache that can be emptied.
const WITH_CACHE: [&str; 4] = ["pytorch", "cupy", "numba", "rmm"];

fn adapter_name(library: CachingLibrary) -> &'static str {
    match library {
        CachingLibrary::PyTorch => "pytorch",
        CachingLibrary::CuPy => "cupy",
    }
}

fn is_asleep(thread: i32) -> bool {
    let task = procfs::process::Process::myself().and_then(|process| process.task_from_tid(thread));
    task.and_then(|task| task.stat()).is_ok_and(|stat| stat.state == 'S')
}

impl Probe {
    pub(super) fn empty_other_pools(&self, library: CachingLibrary, refusal: &Refusal, settings: RescueSettings) {
        let has_pool_cache = self.engine.try_lock().is_some_and(|engine| engine.reader.has_pool_cache());
        let mut state = self.state();
        let is_other = |name: &str| name != adapter_name(library) && WITH_CACHE.contains(&name);
        let has_other = refusal.has_other_library
            || has_pool_cache
            || state.adapters.iter().any(|adapter| is_other(&adapter.library));
        // A free from a second thread can deadlock a rank.
        if settings.rescue == RescueLevel::Off
            || !has_other
            || state.is_rank()
            || state.rescue.own_pools != OwnPools::Resting
        {
            return;
        }
        let job = Job::EmptyOtherPools(library, refusal.clone());
        if self.submit(job).is_ok() {
            state.rescue.own_pools = OwnPools::Asked(Instant::now());
        }
    }

    /// Holds a refused call until the worker can get no further. Returns whether it has finished meanwhile.
    ///
    /// Each attempt is refused more than once, and the worker may get further in between.
    pub(super) fn await_other_pools(&self) -> bool {
        if self.state().rescue.own_pools == OwnPools::Resting {
            return false;
        }
        let mut awake = Instant::now();
        wait_until(TIMEOUT, POLL_PERIOD, || {
            let now = self.state().rescue.own_pools;
            if !matches!(now, OwnPools::Emptying(worker) if is_asleep(worker)) {
                awake = Instant::now();
            }
            now == OwnPools::Resting || awake.elapsed() >= ASLEEP
        });
        self.state().rescue.own_pools == OwnPools::Resting
    }

    /// The worker's part.
    pub(crate) fn empty_pools_but(&self, library: CachingLibrary, refusal: Refusal) {
        let worker = OwnPools::Emptying(rustix::thread::gettid().as_raw_pid());
        let before = std::mem::replace(&mut self.state().rescue.own_pools, worker);
        let asked = if let OwnPools::Asked(then) = before { then } else { Instant::now() };
        let driver = loaded_driver().filter(|_| asked.elapsed() < TIMEOUT);
        let (Refusal { size_bytes: requested_bytes, uuid, context, .. }, mut own_bytes) = (refusal, 0);
        if let Some((driver, context)) = driver.zip(context) {
            // Only the first call that blocks is sure to come before the second attempt, so that call must be a free.
            driver.with_context(context, &mut |ordinal| {
                log::debug!("emptying the other pools of GPU {ordinal}");
                let gpu = Gpu { ordinal, uuid: String::new(), has_context: true };
                let before = self.engine.try_lock().map_or(0, |engine| engine.reader.pool_bytes(ordinal));
                own_bytes = self.program.empty_other_pools(&gpu, adapter_name(library));
                let mut pools = driver.device_pools(&gpu);
                pools.dedup();
                pools.iter().for_each(|pool| driver.trim(*pool));
                own_bytes += before.saturating_sub(pools.iter().filter_map(|it| Some(driver.pool_bytes(*it)?.0)).sum());
            });
        }
        log::debug!("the other pools gave back {own_bytes} bytes");
        let rescue = &mut self.state().rescue;
        rescue.own_pools = OwnPools::Resting;
        if own_bytes > 0 && rescue.failed < Some(asked) {
            let earlier = rescue.unconfirmed.take().map_or(0, |(_, earlier)| earlier.own_bytes);
            let seconds = asked.elapsed().as_secs_f64();
            let made = Rescue { uuid, requested_bytes, seconds, own_bytes: own_bytes + earlier, ..Rescue::default() };
            rescue.unconfirmed = Some((Instant::now(), made));
        }
    }
}
