//! Keeps the WebSocket open, reconnecting by itself, and puts its records into the store.

use futures::{
    StreamExt,
    future::{AbortHandle, Abortable},
};
use gloo_net::websocket::{Message, futures::WebSocket};
use gloo_timers::future::sleep;
use leptos::{
    prelude::*,
    task::{spawn_local, spawn_local_scoped_with_cancellation},
};
use vramscope_analysis::stream::host_state::HostState;
use vramscope_protocol::{
    device::Devices,
    event::Events,
    past::PastProcesses,
    process_id::ProcessId,
    record::Record,
    timeline::{History, Point},
};

use crate::{
    api,
    charts::FITTED_SECONDS,
    route::Source,
    store::{Connection, Store, TICK, change},
};

const RETRY: std::time::Duration = std::time::Duration::from_secs(1);
/// The server sends something every second. After this many in silence, a tunnel has probably died without closing.
const SILENCE_SECONDS: f64 = 10.0;

/// History is fetched when a zoom or a pan has rested for this long.
const SETTLE: std::time::Duration = std::time::Duration::from_millis(150);

fn browser_seconds() -> f64 {
    js_sys::Date::now() / 1000.0
}

pub fn follow(store: Store) {
    let is_demo = Memo::new(move |_| store.route.read().source == Some(Source::Demo));
    let (heard, restart) = (StoredValue::new(browser_seconds()), Trigger::new());
    Effect::new(move |last: Option<(AbortHandle, bool)>| {
        restart.track();
        store.token.track();
        let (is_demo, (handle, registration)) = (is_demo.get(), AbortHandle::new_pair());
        last.iter().for_each(|(handle, _)| handle.abort());
        if last.is_some_and(|(_, was_demo)| was_demo != is_demo) {
            store.connection.set(Connection::Loading);
            store.host_state.set(HostState::default());
        }
        spawn_local(async move { _ = Abortable::new(stay_connected(store, is_demo, heard), registration).await });
        (handle, is_demo)
    });

    let tick = move || match (store.connection.get_untracked(), browser_seconds() - heard.get_value()) {
        (Connection::Live, silence) if silence > SILENCE_SECONDS => {
            lose(store, Connection::Disconnected);
            restart.notify();
        }
        (Connection::Live, silence) => store.now.set(store.host_state.read_untracked().time + silence),
        (Connection::Replay, _) => store.player.advance(store, TICK.as_secs_f64()),
        _ => {}
    };
    set_interval(tick, TICK);

    let view = Memo::new(move |_| store.route.with(|route| (route.process, route.span, route.end)));
    Effect::new(move |last: Option<Option<ProcessId>>| {
        let (process, span, end) = view.get();
        if store.connection.get() == Connection::Live && store.route.read_untracked().snapshot.is_none() {
            // With a margin on both sides, so that a pan shows something at once.
            let (span, end) = (span.unwrap_or(FITTED_SECONDS), end.unwrap_or(store.now.get_untracked()));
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

async fn stay_connected(store: Store, is_demo: bool, heard: StoredValue<f64>) {
    loop {
        if listen(store, is_demo, heard).await.is_some() {
            return;
        }
        // A WebSocket does not tell why it was refused.
        let is_locked = api::get::<Devices>(store, "devices").await.is_err_and(|problem| problem.status == 401);
        lose(store, if is_locked { Connection::Locked } else { Connection::Disconnected });
        sleep(RETRY).await;
    }
}

/// What was not seen is a gap in the timelines, and not a flat line.
fn lose(store: Store, connection: Connection) {
    if store.connection.get_untracked() == Connection::Live {
        let unknown = Point::total(store.now.get_untracked(), None);
        store.host_state.write().timelines.values_mut().for_each(|timeline| timeline.push(unknown));
    }
    change(store.connection, connection);
}

/// Returns `None` when the connection is lost, and `Some` when a recording has come whole.
async fn listen(store: Store, is_demo: bool, heard: StoredValue<f64>) -> Option<()> {
    let token = js_sys::encode_uri_component(&store.token.read_untracked());
    let url = store.url(&format!("stream?demo={is_demo}&token={token}"));
    let mut socket = WebSocket::open(&url.replacen("http", "ws", 1)).ok()?;
    let mut next = async || match socket.next().await? {
        Ok(Message::Text(text)) => Some(serde_json::from_str(&text).unwrap_or(Record::Other)),
        _ => None,
    };
    let Record::Hello(hello) = next().await? else { return None };
    if hello.recording.is_some() {
        let mut records = vec![Record::Hello(hello)];
        while let Some(record) = Some(next().await?).filter(|record| !matches!(record, Record::End)) {
            records.push(record);
        }
        store.player.load(store, records, is_demo);
        return Some(());
    }
    let mut hello = Some(hello);
    loop {
        let record = next().await?;
        heard.set_value(browser_seconds());
        store.host_state.update(|host_state| {
            // Starting from nothing gives every timeline a fresh point.
            if let Some(hello) = hello.take() {
                (host_state.hello, host_state.devices, host_state.processes) = (hello, Vec::new(), Default::default());
            }
            host_state.apply(record);
            store.now.set(host_state.time);
        });
        if store.connection.get_untracked() != Connection::Live {
            begin(store);
        }
    }
}

/// A machine with no GPU and no probe has nothing to show, so it gets the recording.
fn begin(store: Store) {
    let is_bare = store.host_state.with_untracked(|host_state| {
        let notice = &host_state.hello.notice;
        store.player.notice.set(notice.clone());
        notice.is_some() && host_state.processes.is_empty()
    });
    match is_bare && store.route.read_untracked().source.is_none() {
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
        store.host_state.update(|host_state| {
            for series in history.series {
                host_state.timelines.entry(series.subject).or_default().merge(series.points);
            }
            events.into_iter().for_each(|event| host_state.apply(Record::Event(event)));
            gone.retain(|past| host_state.exited.iter().all(|known| known.id != past.process.id));
            host_state.exited.extend(gone.into_iter().map(|past| past.process));
        });
    }
}
