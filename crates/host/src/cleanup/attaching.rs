//! Gives probes to idle kernels, since nothing can be freed in a kernel that has none.

use std::{
    process::Stdio,
    time::{Duration, Instant},
};

use vramscope_analysis::idle::Activity;
use vramscope_protocol::{
    Time,
    cleanup::{Attachable, Cleanup},
    event::{Event, EventKind},
    process::{Process, ProcessKind},
};
use vramscope_system::wait_until;

use super::{Allowed, Cleaner, candidates::busy_ones};

const ATTACH_TIMEOUT: Duration = Duration::from_secs(10);
/// Attaching counts as work. For this long, what a server saw before stands in for the new probe's word.
const CARRY_OVER: Duration = Duration::from_secs(60);

/// Through the kernel's own connection, as nobody has asked for it to be traced.
pub fn attach(pid: u32) -> Allowed<()> {
    let mut command = crate::attach::command(pid);
    command.arg("--no-trace").stdout(Stdio::null());
    let mut child = command.spawn().map_err(|error| error.to_string())?;
    wait_until(ATTACH_TIMEOUT, Duration::from_millis(20), || !child.try_wait().is_ok_and(|status| status.is_none()));
    let _ = child.kill();
    let failed = || format!("No probe could be loaded. Run `vramscope attach {pid}` to see why.");
    if child.wait().is_ok_and(|status| status.success()) { Ok(()) } else { Err(failed()) }
}

impl Cleaner<'_> {
    pub(super) fn offer_to_attach(&self, process: &Process) -> Option<Attachable> {
        let is_bare = process.kind == ProcessKind::Notebook && process.lacks_probe() && process.parked.is_none();
        let is_new = self.cache_idle_seconds.is_none() && !self.attached.contains_key(&process.id);
        let is_offered = is_bare && is_new && (self.server_idleness)(process.id, false) != Activity::Busy;
        is_offered.then(|| Attachable { process: process.id, pid: process.pid, name: process.name.clone() })
    }

    /// Attaches to the plan's kernels that use no CPU, if the user agrees. None of them is offered again.
    pub(super) fn attach_all(&mut self, plan: &Cleanup) {
        let kernels: Vec<_> = plan.attachable.iter().map(|kernel| kernel.process).collect();
        let left_alone = if (self.may_attach)(plan) { busy_ones(&kernels) } else { kernels.clone() };
        for id in kernels {
            let idle_since = (self.server_idleness)(id, false).idle_since();
            let outcome = (!left_alone.contains(&id)).then(|| attach(id.pid));
            self.attach_notes.extend(outcome.as_ref().map(|outcome| match outcome {
                Ok(()) => format!("PID {} had no probe, and has one now.", id.pid),
                Err(why) => format!("PID {}: {why}", id.pid),
            }));
            self.attached.insert(id, outcome.and_then(Result::ok).and(idle_since).map(|since| (since, Instant::now())));
        }
    }

    /// Since when a kernel was idle before this cleanup attached to it, if it has run no cell since.
    pub(super) fn idle_before_attaching(&self, process: &Process) -> Option<Time> {
        let (since, attached) = (*self.attached.get(&process.id)?)?;
        (attached.elapsed() < CARRY_OVER && process.cell_running != Some(true)).then_some(since)
    }

    pub(super) fn note_cells(&mut self, events: &[Event]) {
        for event in events.iter().filter(|event| matches!(event.what, EventKind::Cell { .. })) {
            self.attached.entry(event.process).and_modify(|idleness| *idleness = None);
        }
    }
}
