//! The WebSocket: a hello, a full state, then changes. Each viewer has its own task, so a slow one holds up nobody.

use std::time::Duration;

use axum::{
    Extension, Json,
    extract::{
        Query,
        rejection::QueryRejection,
        ws::{Message, Utf8Bytes, WebSocket, WebSocketUpgrade, rejection::WebSocketUpgradeRejection},
    },
    response::Response,
};
use serde::Deserialize;
use tokio::sync::broadcast::error::RecvError;
use utoipa::IntoParams;
use vramscope_protocol::{
    problem::Problem,
    record::{Record, RecordingFile},
};
use vramscope_store::recording;

use super::{
    MAX_VIEWERS, State,
    access::Right,
    error::{Failure, Reply},
};
use crate::hub::Hub;

/// A viewer that takes nothing for this long is cut off.
const STALL: Duration = Duration::from_secs(60);
/// Viewers have nothing to say.
const MAX_INCOMING_BYTES: usize = 4096;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Source {
    /// Send the built-in recording, and nothing live.
    #[serde(default)]
    demo: bool,
}

/// Stream records over a WebSocket, one `Record` a message.
///
/// A browser may pass the token as the query parameter `token`.
#[utoipa::path(get, path = "/stream", params(Source), responses((status = SWITCHING_PROTOCOLS, description = "A WebSocket"), Failure))]
pub async fn stream(
    app: State,
    Extension(right): Extension<Right>,
    source: Result<Query<Source>, QueryRejection>,
    upgrade: Result<WebSocketUpgrade, WebSocketUpgradeRejection>,
) -> Reply<Response> {
    let upgrade = upgrade?
        .max_message_size(MAX_INCOMING_BYTES)
        .max_frame_size(MAX_INCOMING_BYTES)
        .read_buffer_size(MAX_INCOMING_BYTES);
    let full = |_| Problem::busy(format!("{MAX_VIEWERS} viewers are connected already. Close one."));
    let permit = app.viewers.clone().try_acquire_owned().map_err(full)?;
    let hub = match source?.demo {
        false if app.hub.replay.is_some() => right.require_full("see a recording").map(|()| app.hub.clone())?,
        true => {
            Hub::replay(recording::demo().map_err(|error| Problem::not_found(format!("The demo {error}")))?.records)
        }
        false => app.hub.clone(),
    };
    Ok(upgrade.on_upgrade(move |socket| async move {
        feed(socket, &hub, right).await;
        drop(permit);
    }))
}

/// Say whether the recording that `vramscope open` shows is complete.
#[utoipa::path(get, path = "/recording", responses((status = OK, body = RecordingFile), Failure))]
pub async fn recording_file(app: State) -> Reply<Json<RecordingFile>> {
    let none =
        || Problem::not_found("This server shows no recording. `vramscope open FILE` starts a server that does.");
    Ok(Json(app.hub.shared().recording_file.ok_or_else(none)?))
}

async fn send(socket: &mut WebSocket, text: impl Into<Utf8Bytes>) -> Option<()> {
    tokio::time::timeout(STALL, socket.send(Message::Text(text.into()))).await.ok()?.ok()
}

/// Returns when the viewer has gone.
async fn feed(mut socket: WebSocket, hub: &Hub, right: Right) -> Option<()> {
    if let Some(replay) = &hub.replay {
        for text in replay {
            send(&mut socket, text.clone()).await?;
        }
        while socket.recv().await?.is_ok() {}
        return None;
    }
    let mut hello = hub.shared().live.host_state.hello.clone();
    hello.is_look_only = right == Right::Look;
    hello.read_only |= hello.is_look_only;
    send(&mut socket, Record::Hello(hello).to_json()).await?;
    loop {
        let (state, mut records) = hub.subscribe();
        send(&mut socket, state).await?;
        let missed = loop {
            tokio::select! {
                incoming = socket.recv() => drop(incoming?.ok()?),
                record = records.recv() => match record {
                    Ok(text) => send(&mut socket, text).await?,
                    Err(RecvError::Lagged(count)) => break count + records.len() as u64,
                    Err(RecvError::Closed) => return None,
                },
            }
        };
        send(&mut socket, Record::Dropped { count: missed }.to_json()).await?;
    }
}
