//! Snapshots: those that the server has open, and saving a live process as one.
//!
//! The trace stays here, and the page asks for what it can show. So a frame costs the same whatever the file's size.

use std::{
    collections::VecDeque,
    io,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use axum::{
    Extension, Json,
    body::Body,
    extract::{
        Path, Query,
        rejection::{PathRejection, QueryRejection},
    },
    http::header,
    response::IntoResponse,
};
use futures_util::{StreamExt, stream};
use serde::Deserialize;
use tokio::sync::Semaphore;
use tokio_util::io::{StreamReader, SyncIoBridge};
use utoipa::IntoParams;
use vramscope_analysis::snapshot::Trace;
use vramscope_protocol::{
    Time,
    problem::{Problem, Result},
    report::{Moment, OpenSnapshot, OpenSnapshots},
    text::clip,
    timeline::Timeline,
};

use super::{
    State,
    access::Right,
    error::{Failure, Reply},
    reading::Id,
};
use crate::files::{self, Analysed, Contents};

/// Each takes about as much RAM as its file has bytes. The oldest is closed.
const MAX_OPEN: usize = 4;
const MAX_COLUMNS: u32 = 4000;
/// An upload that sends nothing for this long is given up.
const STALL: Duration = Duration::from_secs(30);
static READING: Semaphore = Semaphore::const_new(2);

#[derive(Default)]
pub struct SnapshotStore(Mutex<VecDeque<(u32, Arc<Analysed>)>>);

impl SnapshotStore {
    fn open(&self) -> MutexGuard<'_, VecDeque<(u32, Arc<Analysed>)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn add(&self, snapshot: Analysed) -> OpenSnapshot {
        let (mut open, report) = (self.open(), snapshot.report.clone());
        let id = open.front().map_or(1, |(latest, _)| latest + 1);
        open.push_front((id, snapshot.into()));
        open.truncate(MAX_OPEN);
        OpenSnapshot { id, report }
    }

    fn with_trace<T>(&self, id: u32, device: Option<u32>, read: impl FnOnce(&Trace) -> T) -> Result<T> {
        let closed = || {
            Problem::not_found(format!(
                "That snapshot is not open. The server keeps the last {MAX_OPEN}: open it again."
            ))
        };
        let snapshot = self.open().iter().find(|(other, _)| *other == id).ok_or_else(closed)?.1.clone();
        let trace = snapshot.traces.iter().find(|trace| device.is_none_or(|device| device == trace.device));
        trace
            .map(read)
            .ok_or_else(|| Problem::not_found("The snapshot has no such GPU. Take a `device` from its report."))
    }
}

type Asked<T> = std::result::Result<Query<T>, QueryRejection>;
type Number = std::result::Result<Path<u32>, PathRejection>;

/// List the snapshots that are open, latest first, each with its report.
#[utoipa::path(get, path = "/snapshots", responses((status = OK, body = OpenSnapshots), Failure))]
pub async fn list(app: State, right: Extension<Right>) -> Reply<Json<OpenSnapshots>> {
    right.require_full("see snapshots")?;
    let listed = |(id, one): &(u32, Arc<Analysed>)| OpenSnapshot { id: *id, report: one.report.clone() };
    Ok(Json(OpenSnapshots { snapshots: app.snapshots.open().iter().map(listed).collect() }))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Named {
    name: Option<String>,
}

/// Open a PyTorch snapshot. The body is the file: plain, gzipped or in xz, and up to 4 GiB unpacked.
#[utoipa::path(
    post,
    path = "/snapshots",
    params(Named),
    request_body(content = String, content_type = "application/octet-stream"),
    responses((status = OK, body = OpenSnapshot), Failure)
)]
pub async fn upload(app: State, named: Asked<Named>, body: Body) -> Reply<Json<OpenSnapshot>> {
    let name = clip(named?.name.as_deref().unwrap_or("The file"), 200);
    let permit =
        READING.try_acquire().map_err(|_| Problem::busy("Two snapshots are being read already. Try again shortly."))?;
    let chunks = stream::unfold(body.into_data_stream(), async |mut chunks| {
        let next = tokio::time::timeout(STALL, chunks.next()).await.map_err(io::Error::from).transpose()?;
        Some((next.and_then(|chunk| chunk.map_err(io::Error::other)), chunks))
    });
    let mut source = SyncIoBridge::new(StreamReader::new(Box::pin(chunks.fuse())));
    let read = move |app: &super::App| {
        let contents = files::read(&name, &mut source);
        drop(permit);
        // A browser reads no answer before it has sent the whole file.
        let mut rest = source.into_inner();
        tokio::spawn(async move { tokio::io::copy(&mut rest, &mut tokio::io::sink()).await });
        match contents.map_err(|error| Problem::invalid(format!("{name} {error:#}")))? {
            Contents::Snapshot(snapshot) => Ok(app.snapshots.add(snapshot)),
            Contents::Recording(_) => {
                Err(Problem::invalid(format!("{name} is a recording. Show it with `vramscope open`.")))
            }
        }
    };
    app.0.blocking(read).await.map(Json)
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Stretch {
    /// By default, the first.
    device: Option<u32>,
    /// Seconds since the first event, as is `until`.
    since: Option<Time>,
    until: Option<Time>,
    /// Each gets its least, its most and its last. The default is 1,000, and the limit 4,000.
    columns: Option<u32>,
}

/// Show a snapshot's memory over time.
#[utoipa::path(get, path = "/snapshots/{id}/timeline", params(("id" = u32, Path), Stretch), responses((status = OK, body = Timeline), Failure))]
pub async fn timeline(
    app: State,
    right: Extension<Right>,
    id: Number,
    stretch: Asked<Stretch>,
) -> Reply<Json<Timeline>> {
    right.require_full("see snapshots")?;
    let (id, Stretch { device, since, until, columns }) = (id?.0, stretch?.0);
    let read = move |trace: &Trace| {
        let until = until.unwrap_or(trace.figures(trace.event_count()).time);
        Timeline(trace.timeline(since.unwrap_or(0.0), until, columns.unwrap_or(1000).clamp(1, MAX_COLUMNS)))
    };
    app.0.blocking(move |app| app.snapshots.with_trace(id, device, read)).await.map(Json)
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct When {
    device: Option<u32>,
    /// By default, the last.
    event: Option<u32>,
    /// Instead of an event: seconds since the first.
    time: Option<Time>,
}

/// Show a snapshot's map and lines just after one event.
#[utoipa::path(get, path = "/snapshots/{id}/moment", params(("id" = u32, Path), When), responses((status = OK, body = Moment), Failure))]
pub async fn moment(app: State, right: Extension<Right>, id: Number, when: Asked<When>) -> Reply<Json<Moment>> {
    right.require_full("see snapshots")?;
    let (id, When { device, event, time }) = (id?.0, when?.0);
    let read = move |trace: &Trace| trace.moment(event.or(time.map(|time| trace.event_at(time))).unwrap_or(u32::MAX));
    app.0.blocking(move |app| app.snapshots.with_trace(id, device, read)).await.map(Json)
}

/// Save a PyTorch process as a snapshot, which PyTorch's own tools read. It pauses the process.
#[utoipa::path(
    get,
    path = "/processes/{id}/snapshot",
    params(("id" = String, Path)),
    responses((status = OK, body = String, content_type = "application/octet-stream"), Failure)
)]
pub async fn save(app: State, right: Extension<Right>, id: Id) -> Reply<impl IntoResponse> {
    right.require_full("take a snapshot")?;
    let target = app.hub.live().target(id?.parse()?)?;
    let name = format!("attachment; filename=snapshot-{}.pickle", target.process.pid);
    Ok(([(header::CONTENT_DISPOSITION, name)], app.0.blocking(move |_| target.snapshot()).await?))
}
