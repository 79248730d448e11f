//! The page's controls for a recording: loading, playing and pausing.

use leptos::prelude::*;
use vramscope_analysis::stream::playback::Playback;
use vramscope_protocol::{Time, record::Record};

use crate::store::{Connection, Player, Store};

/// The demo starts this far in, so that its first picture has something in it.
const DEMO_START: f64 = 0.3;

impl Player {
    /// The demo plays by itself. A user's recording opens at its end, with all of its timeline in view.
    pub fn load(self, store: Store, records: Vec<Record>, is_demo: bool) {
        let playback = Playback::new(records);
        let (start, end) = playback.range;
        self.range.set(playback.range);
        self.playback.set_value(playback);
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

    fn seek(self, store: Store, time: Time) {
        let reached = self.playback.write_value().seek(&mut store.host_state.write(), time);
        store.now.set(reached);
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
