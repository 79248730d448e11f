//! The page's controls for a recording: loading, playing and pausing.

use leptos::prelude::*;
use vramscope_analysis::stream::playback::Playback;
use vramscope_protocol::{Time, record::Record};

use crate::{
    route::{Route, Source},
    store::{Connection, Player, Store},
};

impl Player {
    pub fn load(self, store: Store, records: Vec<Record>, is_demo: bool) {
        let playback = Playback::new(records);
        self.range.set(playback.range);
        self.playback.set_value(playback);
        let route = store.route.get_untracked();
        self.show_linked(store, route.at, is_demo);
        let focus = store.host_state.read_untracked().hello.focus;
        if focus.is_some() && route.process.is_none() {
            store.redirect(Route { process: focus, ..route });
        }
        store.connection.set(Connection::Replay);
    }

    /// Where a link names no moment, the demo plays by itself, and a user's recording is at its end.
    fn show_linked(self, store: Store, at: Option<Time>, is_demo: bool) {
        let (start, end) = self.range.get_untracked();
        self.seek(store, at.unwrap_or(if is_demo { start } else { end }));
        self.is_playing.set(is_demo && at.is_none());
    }

    /// Keeps to the address's moment when a link is pasted, or the browser goes back.
    pub fn follow_link(self, store: Store) {
        let linked = Memo::new(move |_| store.route.read().at);
        Effect::new(move || {
            let at = linked.get();
            let is_shown = at.map_or(self.is_playing.get_untracked(), |at| {
                at == store.now.get_untracked() && !self.is_playing.get_untracked()
            });
            if store.connection.get_untracked() == Connection::Replay && !is_shown {
                self.show_linked(store, at, store.route.read_untracked().source == Some(Source::Demo));
            }
        });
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
        store.route.write().at = Some(store.now.get_untracked());
    }

    pub fn play(self, store: Store) {
        let ((start, end), now) = (self.range.get_untracked(), store.now.get_untracked());
        self.play_from(store, if now >= end { start } else { now });
    }

    pub fn play_from(self, store: Store, time: Time) {
        self.seek(store, time);
        store.route.write().at = None;
        self.is_playing.set(true);
    }
}
