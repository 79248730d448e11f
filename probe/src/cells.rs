//! The start and the end of a notebook's cell, and of a phase that the program names.

use std::time::Duration;

use vramscope_analysis::ledger::cell::{Gauges, Meter};
use vramscope_gpu::loaded_driver;
use vramscope_protocol::{Time, event::EventKind, text::clip};

use crate::Probe;

/// How long a cell may be held up by the worker's reading. Past it, the cell goes without figures.
const ENGINE_TIMEOUT: Duration = Duration::from_millis(200);
const MAX_OPEN_PHASES: usize = 64;
const MAX_TEXT: usize = 80;

impl Probe {
    fn gauges(&self) -> Option<Gauges> {
        if loaded_driver().is_none() {
            return Some(Gauges::new());
        }
        self.try_engine(Some(ENGINE_TIMEOUT), |engine, program| Ok(engine.reader.recount(program))).ok()
    }

    pub fn cell_started(&self) {
        self.state().cells_started += 1;
        self.state().rescue.forget_failures();
        let meter = self.gauges().map(Meter::new);
        self.state().cell = meter;
    }

    /// Returns the number by which it is ended.
    pub fn phase_started(&self) -> u64 {
        let meter = self.gauges().map(Meter::new);
        let mut state = self.state();
        state.phases_started += 1;
        let number = state.phases_started;
        // One that is never ended must not stay for ever.
        if state.phases.len() == MAX_OPEN_PHASES {
            state.phases.pop_first();
        }
        state.phases.extend(meter.map(|meter| (number, meter)));
        number
    }

    pub fn phase_ended(&self, number: u64, name: &str, start: Time) {
        let meter = self.state().phases.remove(&number);
        let memory = meter.and_then(|meter| Some(meter.finish(&self.gauges()?))).unwrap_or_default();
        self.state().note(EventKind::Phase { name: clip(name, MAX_TEXT), start, memory });
    }

    /// `error` is the name of the exception that ended it.
    pub fn cell_ended(&self, count: Option<u64>, start: Time, id: Option<&str>, error: Option<&str>) {
        let meter = self.state().cell.take();
        let memory = meter.and_then(|meter| Some(meter.finish(&self.gauges()?))).unwrap_or_default();
        // A cell that caught an out-of-memory error has come to a safe point.
        self.complete_oom_report();
        let mut state = self.state();
        state.idle.observe(true);
        state.note(EventKind::Cell { count, start, id: id.map(|id| clip(id, MAX_TEXT)), memory });
        if let Some(name) = error {
            state.note(EventKind::Error { name: clip(name, MAX_TEXT) });
        }
    }
}
