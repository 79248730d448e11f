//! Tells of rescues: on the timeline at once, and on standard error and in the log a little later, several together.

use std::time::{Duration, Instant};

use vramscope_protocol::{
    action::Trigger,
    event::EventKind,
    rescue::{HelperTask, Rescue},
};
use vramscope_render::{event::EventText, rescue::summary};

use crate::{Probe, SafePoints, job::Job, spill};

/// One request of a library is often many of the driver's, so a line waits until none has come for this long.
const QUIET: Duration = Duration::from_secs(1);
/// There is at most one line in this time.
const LINE_PERIOD: Duration = Duration::from_secs(60);
const LOG_TIMEOUT: Duration = Duration::from_secs(2);
/// So many fit in a command's argument.
const MAX_LOGGED_AT_ONCE: usize = 2000;

impl Probe {
    pub(super) fn record(&self, mut rescue: Rescue) {
        let (mut state, now) = (self.state(), Instant::now());
        // The ledger's UUID has a prefix.
        rescue.uuid = rescue.uuid.map(|uuid| if uuid.starts_with(['G', 'M']) { uuid } else { format!("GPU-{uuid}") });
        state.note(EventKind::Rescue { rescue: rescue.clone().into() });
        let own = &mut state.rescue;
        own.count += 1;
        own.unlogged.push((vramscope_system::now(), rescue.freed_bytes()));
        own.untold.push(rescue);
        own.untold_times = Some((own.untold_times.map_or(now, |(first, _)| first), now));
    }

    /// Called inside PyTorch's allocator, each time that it has spilled.
    pub(super) fn notice_spill(&self) {
        if spill::is_new() {
            let _ = self.submit(Job::Attend);
        }
    }

    /// Records what has turned out to be a rescue. With `is_final`, it waits for nothing more.
    fn collect(&self, is_final: bool) {
        let is_due = |since: Instant| is_final || since.elapsed() >= QUIET;
        let confirmed = self.state().rescue.unconfirmed.take_if(|(since, _)| is_due(*since));
        confirmed
            .map(|(_, rescue)| rescue)
            .into_iter()
            .chain(spill::take_rescues(is_due))
            .for_each(|it| self.record(it));
    }

    /// The line on all rescues that the user has not been told of, for the end of a cell or of the program.
    pub fn take_rescue_line(&self) -> Option<String> {
        self.collect(true);
        self.take_line()
    }

    fn take_line(&self) -> Option<String> {
        let rescue = &mut self.state().rescue;
        rescue.untold_times.take()?;
        rescue.told = Some(Instant::now());
        Some(summary(&std::mem::take(&mut rescue.untold)))
    }

    pub(super) fn report_what_is_due(&self) {
        self.collect(false);
        let mut state = self.state();
        let is_kernel = state.safe_points == SafePoints::BetweenCells;
        let is_allowed = state.rescue.told.is_none_or(|told| told.elapsed() >= LINE_PERIOD);
        // A kernel's line goes under its cell, unless that cell runs for long.
        let is_due = state.rescue.untold_times.is_some_and(|(first, last)| {
            first.elapsed() >= LINE_PERIOD || (!is_kernel && is_allowed && last.elapsed() >= QUIET)
        });
        let is_by_rescue = |what: &EventKind| matches!(what, EventKind::Action { asked: Some(asked), .. } if asked.trigger == Some(Trigger::Rescue));
        let mut lines = Vec::new();
        state.announcements.retain(|(_, what)| {
            let is_told_now = !is_kernel && is_by_rescue(what);
            lines.extend(what.announcement().filter(|_| is_told_now));
            !is_told_now
        });
        drop(state);
        let own = is_due.then(|| self.take_line()).flatten();
        lines.into_iter().chain(own).chain(spill::take_warning()).for_each(|line| self.tell(&line));
        self.log_rescues();
    }

    fn log_rescues(&self) {
        let unlogged = std::mem::take(&mut self.state().rescue.unlogged);
        for some in unlogged.chunks(MAX_LOGGED_AT_ONCE) {
            let started = Instant::now();
            self.run_helper(
                HelperTask::Log(some.into()),
                || started.elapsed() < LOG_TIMEOUT,
                |line| log::warn!("{line}"),
            );
        }
    }

    pub(crate) fn report_at_exit(&self) {
        self.take_rescue_line().inspect(|line| self.tell(line));
        self.log_rescues();
    }
}
