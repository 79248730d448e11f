//! Gives the record stream a WebSocket to run on, and puts what comes into the store.

use std::time::Duration;

use futures::{
    StreamExt,
    future::{AbortHandle, Abortable, Either, pending, select},
};
use gloo_net::websocket::{Message, futures::WebSocket};
use gloo_timers::future::sleep;
use leptos::{
    prelude::*,
    task::{spawn_local, spawn_local_scoped_with_cancellation},
};
use vramscope_analysis::stream::{
    follow::{self, Interruption, StreamUpdate, Transport},
    host_state::HostState,
};
use vramscope_protocol::{
    device::Devices, event::Events, past::PastProcesses, process_id::ProcessId, timeline::History,
};

use crate::{
    api,
    route::{FITTED_SECONDS, Source},
    store::{Connection, Store, TICK, change},
};

/// History is fetched when a zoom or a pan has rested for this long.
const SETTLE: Duration = Duration::from_millis(150);

fn browser_seconds() -> f64 {
    js_sys::Date::now() / 1000.0
}

pub fn follow(store: Store) {
    let is_demo = Memo::new(move |_| store.route.read().source == Some(Source::Demo));
    let heard = StoredValue::new(browser_seconds());
    Effect::new(move |last: Option<(AbortHandle, bool)>| {
        store.token.track();
        let (is_demo, (handle, registration)) = (is_demo.get(), AbortHandle::new_pair());
        if let Some((handle, _)) = &last {
            handle.abort();
        }
        if last.is_some_and(|(_, was_demo)| was_demo != is_demo) {
            store.connection.set(Connection::Loading);
            store.host_state.set(HostState::default());
        }
        let following = async move {
            follow::follow(&Browser { store, is_demo }, |update| show(store, is_demo, heard, update)).await
        };
        spawn_local(async move { _ = Abortable::new(following, registration).await });
        (handle, is_demo)
    });

    store.player.follow_link(store);

    let tick = move || match (store.connection.get_untracked(), browser_seconds() - heard.get_value()) {
        (Connection::Live, silence) => store.now.set(store.host_state.read_untracked().time + silence),
        (Connection::Replay, _) => store.player.advance(store, TICK.as_secs_f64()),
        _ => {}
    };
    set_interval(tick, TICK);

    let view =
        Memo::new(move |_| store.route.with(|route| (route.process, route.span, route.end, route.snapshot.is_some())));
    Effect::new(move |last: Option<Option<ProcessId>>| {
        let (process, span, end, is_snapshot) = view.get();
        if store.connection.get() == Connection::Live && !is_snapshot {
            // With a margin on both sides, so that a pan shows something at once.
            let span = span.unwrap_or(FITTED_SECONDS);
            let end = end.unwrap_or(store.now.get_untracked());
            let whose = process.map_or(String::new(), |id| format!("&process={id}"));
            let query = format!("?since={}&until={}{whose}", end - 1.25 * span, end + 0.25 * span);
            spawn_local_scoped_with_cancellation(async move {
                if last == Some(process) {
                    sleep(SETTLE).await;
                }
                catch_up(store, process, query).await;
            });
        }
        process
    });
}

struct Browser {
    store: Store,
    is_demo: bool,
}

impl Transport for Browser {
    type Socket = WebSocket;

    async fn connect(&self) -> Option<WebSocket> {
        let token = js_sys::encode_uri_component(&self.store.token.read_untracked());
        let url = self.store.url(&format!("stream?demo={}&token={token}", self.is_demo));
        WebSocket::open(&url.replacen("http", "ws", 1)).ok()
    }

    async fn receive(&self, socket: &mut WebSocket, timeout: Option<Duration>) -> Result<String, Interruption> {
        let deadline = timeout.map_or(Either::Right(pending()), |timeout| Either::Left(sleep(timeout)));
        match select(socket.next(), deadline).await {
            Either::Left((Some(Ok(Message::Text(text))), _)) => Ok(text),
            Either::Left(_) => Err(Interruption::Closed),
            Either::Right(_) => Err(Interruption::TimedOut),
        }
    }

    async fn is_token_refused(&self) -> bool {
        api::get::<Devices>(self.store, "devices").await.is_err_and(|problem| problem.status == 401)
    }

    async fn sleep(&self, duration: Duration) {
        sleep(duration).await;
    }
}

/// `heard` is when the last record came, by the browser's clock.
fn show(store: Store, is_demo: bool, heard: StoredValue<f64>, update: StreamUpdate) {
    let (hello, record) = match update {
        StreamUpdate::Connected { hello, first } => (Some(*hello), first),
        StreamUpdate::Record(record) => (None, record),
        StreamUpdate::Recording(records) => {
            // Only the full token is given a user's recording, but either token gets the demo.
            store.remember_token(is_demo);
            return store.player.load(store, records, is_demo);
        }
        StreamUpdate::Unreachable => return lose(store, Connection::Disconnected),
        StreamUpdate::TokenRefused if store.try_look_token() => return,
        StreamUpdate::TokenRefused => return lose(store, Connection::Locked),
    };
    heard.set_value(browser_seconds());
    store.host_state.update(|host_state| {
        if let Some(hello) = hello {
            store.remember_token(hello.is_look_only);
            host_state.reconnect(hello);
        }
        host_state.apply(record);
        store.now.set(host_state.time);
    });
    if store.connection.get_untracked() != Connection::Live {
        begin(store);
    }
}

fn lose(store: Store, connection: Connection) {
    if store.connection.get_untracked() == Connection::Live {
        store.host_state.write().mark_gap(store.now.get_untracked());
    }
    change(store.connection, connection);
}

/// A machine with no GPU and no probe has nothing to show, so it gets the recording. A link to a process is about this
/// machine, whose history may have the process.
fn begin(store: Store) {
    let is_bare = store.host_state.with_untracked(|host_state| {
        let notice = &host_state.hello.notice;
        store.player.notice.set(notice.clone());
        notice.is_some() && host_state.processes.is_empty()
    });
    match is_bare && store.route.with_untracked(|route| route.source.is_none() && route.process.is_none()) {
        true => store.route.write().source = Some(Source::Demo),
        false => store.connection.set(Connection::Live),
    }
}

/// Fetches what happened before this page was listening.
async fn catch_up(store: Store, process: Option<ProcessId>, query: String) {
    let history = api::get::<History>(store, &format!("history{query}")).await;
    let (mut events, mut gone) = (Vec::new(), Vec::new());
    if let Some(id) = process {
        events.extend(
            api::get::<Events>(store, &format!("events?process={id}")).await.into_iter().flat_map(|found| found.events),
        );
        if !store.host_state.read_untracked().processes.contains_key(&id) {
            gone = api::get::<PastProcesses>(store, &format!("history/processes?process={id}"))
                .await
                .unwrap_or_default()
                .processes;
        }
    }
    if let (Ok(history), Connection::Live) = (history, store.connection.get_untracked()) {
        store.host_state.write().add_history(history.series, events, gone);
    }
}
