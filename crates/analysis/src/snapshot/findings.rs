//! A trace's findings: its out-of-memory errors, each with a verdict, and then its leaks.

use vramscope_protocol::{MIB, finding::Finding, text::size};

use super::{Move, leaks::Leak, trace::Trace};
use crate::findings::oom::Figures;

/// A program that catches errors in a loop may have more. The last ones are given.
const MAX_FAILURES: usize = 1000;

impl Trace {
    pub(super) fn finding_at(&self, event: u32) -> Finding {
        let time = self.start_time.map(|start| start + self.figures(event).time);
        Finding { time, event: Some(event), device: Some(self.device), ..Finding::default() }
    }

    fn failure(&self, event: u32, leak: Option<&Leak>) -> Finding {
        let (step, before) = (&self.steps[event as usize - 1], self.figures(event - 1));
        let (requested, free, reserved) = (step.size_bytes, step.address, before.height());
        // With room on the device, it was a limit that refused, and that lies just above what was reserved.
        let is_limited = free >= requested + 64 * MIB && requested <= reserved;
        let figures = Figures {
            library: Some("pytorch".into()),
            requested: Some(requested),
            free: Some(free),
            limit: is_limited.then_some(reserved),
            in_use: before.in_use_bytes,
            reserved: Some(reserved),
            leak: leak.filter(|leak| leak.size_bytes >= reserved / 4).map(|leak| leak.finding.clone()),
            is_first_hand: true,
            ..Figures::default()
        };
        let Finding { kind, summary, advice, cause, requested_bytes, .. } = figures.judge();
        let rest = match is_limited {
            true => format!("The GPU had {} free, so a memory limit caused the error.", size(free)),
            false => "A snapshot does not say what other processes held.".into(),
        };
        let summary = format!("{summary} {rest}");
        let line = self.line(step.line).map(Into::into);
        Finding { kind, summary, advice, cause, requested_bytes, line, ..self.finding_at(event) }
    }

    pub fn findings(&self) -> Vec<Finding> {
        let is_failure = |event: &u32| self.step(*event).is_some_and(|step| step.kind == Move::Oom);
        let failures: Vec<_> = (1..=self.event_count()).rev().filter(is_failure).take(MAX_FAILURES).collect();
        // An error unwinds the program, which may free a leak before the snapshot is taken.
        let mut moments = [self.event_count()].into_iter().chain(failures.first().copied());
        let leaks = moments.find_map(|end| Some(self.leaks(end)).filter(|leaks| !leaks.is_empty())).unwrap_or_default();
        let failures = failures.iter().rev().map(|event| self.failure(*event, leaks.first()));
        failures.chain(leaks.iter().map(|leak| leak.finding.clone())).collect()
    }
}
