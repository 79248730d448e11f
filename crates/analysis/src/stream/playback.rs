//! Plays a recording into a `HostState`, by the same `apply` as the live stream.

use vramscope_protocol::{
    Time,
    process::Process,
    process_id::ProcessId,
    record::{Change, Record, State},
};

use super::host_state::HostState;

#[derive(Default)]
pub struct Playback {
    records: Vec<Record>,
    applied: usize,
    /// The recording's first and last moment.
    pub range: (Time, Time),
}

impl Playback {
    pub fn new(records: Vec<Record>) -> Self {
        let times = || records.iter().filter_map(Record::time);
        let start = times().next().unwrap_or(0.0);
        Self { range: (start, times().fold(start, f64::max)), records, applied: 0 }
    }

    /// The first moment at which that process is listed, and how.
    pub fn first_seen(&self, id: ProcessId) -> Option<(Time, &Process)> {
        self.records.iter().find_map(|record| match record {
            Record::State(State { time, processes, .. }) | Record::Change(Change { time, processes, .. }) => {
                Some((*time, processes.iter().find(|process| process.id == id)?))
            }
            _ => None,
        })
    }

    /// Brings `state` to that moment, or to the nearest one that was recorded, which it returns.
    pub fn seek(&mut self, state: &mut HostState, time: Time) -> Time {
        let time = time.clamp(self.range.0, self.range.1);
        if self.applied == 0 || time < state.time {
            *state = HostState::default();
            self.applied = 0;
        }
        while let Some(record) =
            self.records.get(self.applied).filter(|record| record.time().is_none_or(|at| at <= time))
        {
            state.apply(record.clone());
            self.applied += 1;
        }
        time
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_seeks_both_ways_and_stops_at_the_ends() {
        let mut playback =
            Playback::new([1.0, 2.0, 3.0].map(|time| Record::State(State { time, ..State::default() })).into());
        let mut state = HostState::default();
        let seen = [2.5, 9.0, 0.0].map(|time| (playback.seek(&mut state, time), state.time));
        assert_eq!(seen, [(2.5, 2.0), (3.0, 3.0), (1.0, 1.0)]);
    }
}
