//! Plays a recording into the store, by the same `HostState::apply` as the live stream.

use leptos::prelude::*;
use vramscope_analysis::stream::host_state::HostState;
use vramscope_protocol::{Time, record::Record};

use crate::store::{Connection, Store};

/// The demo starts this far in, so that its first picture has something in it.
const DEMO_START: f64 = 0.3;

#[derive(Clone, Copy, Default)]
pub struct Player {
    records: StoredValue<Vec<Record>>,
    applied: StoredValue<usize>,
    /// The recording's first and last moment.
    pub range: RwSignal<(Time, Time)>,
    pub is_playing: RwSignal<bool>,
    /// Why the demo is shown, and not this machine.
    pub notice: RwSignal<Option<String>>,
}

impl Player {
    /// The demo plays by itself. A user's recording opens at its end, with all of its timeline in view.
    pub fn load(self, store: Store, records: Vec<Record>, is_demo: bool) {
        let times = || records.iter().filter_map(Record::time);
        let (start, end) = (times().next().unwrap_or(0.0), times().fold(0.0, f64::max));
        self.range.set((start, end.max(start)));
        self.records.set_value(records);
        self.rewind(store);
        let linked = store.route.read_untracked().at;
        self.seek(store, linked.unwrap_or(if is_demo { start + DEMO_START * (end - start) } else { end }));
        if let (Some(focus), None) =
            (store.host_state.read_untracked().hello.focus, store.route.get_untracked().process)
        {
            store.route.write().process = Some(focus);
            // At once, or a link to the host would not differ from the address.
            let _ = window().location().replace(&store.route.read_untracked().href());
        }
        self.is_playing.set(is_demo && linked.is_none());
        store.connection.set(Connection::Replay);
    }

    fn rewind(self, store: Store) {
        self.applied.set_value(0);
        store.host_state.set(HostState::default());
    }

    fn seek(self, store: Store, time: Time) {
        let (start, end) = self.range.get_untracked();
        let time = time.clamp(start, end);
        if time < store.host_state.read_untracked().time {
            self.rewind(store);
        }
        let records = self.records.read_value();
        let due =
            records[self.applied.get_value()..].iter().take_while(|record| record.time().is_none_or(|at| at <= time));
        store.host_state.update(|host_state| {
            for record in due {
                host_state.apply(record.clone());
                *self.applied.write_value() += 1;
            }
        });
        store.now.set(time);
    }

    pub fn advance(self, store: Store, seconds: f64) {
        if self.is_playing.get_untracked() {
            self.seek(store, store.now.get_untracked() + seconds);
            self.is_playing.set(store.now.get_untracked() < self.range.get_untracked().1);
        }
    }

    pub fn pause_at(self, store: Store, time: Time) {
        self.is_playing.set(false);
        self.seek(store, time);
        store.route.write().at = Some(time);
    }

    pub fn play(self, store: Store) {
        let (start, end) = self.range.get_untracked();
        if store.now.get_untracked() >= end {
            self.seek(store, start);
        }
        store.route.write().at = None;
        self.is_playing.set(true);
    }
}
