//! Snapshots: those that the server has open, and saving a live process as one.
//!
//! The trace stays here, and the page asks for what it can show. So a frame costs the same whatever the file's size.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Instant,
};

use axum::{
    Extension, Json,
    body::Body,
    extract::{Query, rejection::QueryRejection},
    http::header,
    response::IntoResponse,
};
use serde::Deserialize;
use tokio_util::io::{StreamReader, SyncIoBridge};
use utoipa::IntoParams;
use vramscope_analysis::snapshot::Trace;
use vramscope_protocol::{
    Time,
    problem::{Problem, Result},
    report::{Moment, OpenSnapshot, OpenSnapshots, OpenedFile},
    timeline::Timeline,
};
use vramscope_store::files::{self, Analysed, Contents};

use super::{
    State,
    access::Right,
    error::{Failure, Reply},
    reading::Id,
    upload::{Named, chunks, take_turn},
};

/// Each takes about as much RAM as its file has bytes. The one that has gone unused for longest is closed.
const MAX_OPEN: usize = 4;
const MAX_COLUMNS: u32 = 4000;

struct Entry {
    id: u32,
    snapshot: Arc<Analysed>,
    last_used: Instant,
}

impl Entry {
    fn describe(&self) -> OpenSnapshot {
        OpenSnapshot { id: self.id, checksum: self.snapshot.checksum.clone(), report: self.snapshot.report.clone() }
    }
}

/// Latest first.
#[derive(Default)]
pub struct SnapshotStore(Mutex<VecDeque<Entry>>);

impl SnapshotStore {
    fn open(&self) -> MutexGuard<'_, VecDeque<Entry>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A file that is open already keeps its id, and closes no other.
    pub fn add(&self, snapshot: Analysed) -> OpenSnapshot {
        let mut open = self.open();
        let is_same =
            |other: &Analysed| other.checksum == snapshot.checksum && other.report.name == snapshot.report.name;
        let again = open.iter().position(|entry| is_same(&entry.snapshot)).and_then(|at| open.remove(at));
        let id = again.map_or_else(|| open.iter().map(|entry| entry.id + 1).max().unwrap_or(1), |entry| entry.id);
        if let Some(unused) = (0..open.len()).min_by_key(|at| open[*at].last_used).filter(|_| open.len() == MAX_OPEN) {
            open.remove(unused);
        }
        open.push_front(Entry { id, snapshot: snapshot.into(), last_used: Instant::now() });
        open[0].describe()
    }

    /// `key` is its id or its checksum.
    fn with_trace<T>(&self, key: &str, device: Option<u32>, read: impl FnOnce(&Trace) -> T) -> Result<T> {
        let closed = || {
            Problem::not_found(format!(
                "That snapshot is not open. The server keeps only the last {MAX_OPEN}. Open the file again."
            ))
        };
        let snapshot = {
            let mut open = self.open();
            let named = open.iter_mut().find(|entry| entry.snapshot.checksum == key || key.parse() == Ok(entry.id));
            let entry = named.ok_or_else(closed)?;
            entry.last_used = Instant::now();
            entry.snapshot.clone()
        };
        let trace = snapshot.traces.iter().find(|trace| device.is_none_or(|device| device == trace.device));
        trace.map(read).ok_or_else(|| {
            Problem::not_found("The snapshot has no such GPU. Use a `device` from the snapshot's report.")
        })
    }
}

type Asked<T> = std::result::Result<Query<T>, QueryRejection>;

/// List the snapshots that are open, latest first, each with its report.
#[utoipa::path(get, path = "/snapshots", responses((status = OK, body = OpenSnapshots), Failure))]
pub async fn list(app: State, right: Extension<Right>) -> Reply<Json<OpenSnapshots>> {
    right.require_full("see snapshots")?;
    Ok(Json(OpenSnapshots { snapshots: app.snapshots.open().iter().map(Entry::describe).collect() }))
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
    match open_file(app, named, body).await?.0 {
        OpenedFile::Snapshot(opened) => Ok(Json(opened)),
        OpenedFile::Log(_) => Err(Problem::invalid("The file is a log, not a snapshot. Send it to /files.").into()),
    }
}

/// Open a snapshot, or explain the out-of-memory error in a log. The body is the file: plain, gzipped or in xz.
#[utoipa::path(
    post,
    path = "/files",
    params(Named),
    request_body(content = String, content_type = "application/octet-stream"),
    responses((status = OK, body = OpenedFile), Failure)
)]
pub async fn open_file(app: State, named: Asked<Named>, body: Body) -> Reply<Json<OpenedFile>> {
    let (name, permit) = (named?.name_or("The file"), take_turn()?);
    let mut source = SyncIoBridge::new(StreamReader::new(chunks(body)));
    let read = move |app: &super::App| {
        let contents = files::read(&name, &mut source);
        drop(permit);
        // A browser reads no answer before it has sent the whole file.
        let mut rest = source.into_inner();
        tokio::spawn(async move { tokio::io::copy(&mut rest, &mut tokio::io::sink()).await });
        match contents.map_err(|error| Problem::invalid(format!("{name} {error:#}")))? {
            Contents::Snapshot(snapshot) => Ok(OpenedFile::Snapshot(app.snapshots.add(snapshot))),
            Contents::Log(finding, _) => Ok(OpenedFile::Log(finding)),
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
    /// In seconds since the first event, like `until`.
    since: Option<Time>,
    until: Option<Time>,
    /// Each interval gets its lowest, highest and last value. The default is 1,000, and the limit 4,000.
    columns: Option<u32>,
}

/// Show a snapshot's memory over time.
#[utoipa::path(get, path = "/snapshots/{id}/timeline", params(("id" = String, Path, description = "The snapshot's id or checksum"), Stretch), responses((status = OK, body = Timeline), Failure))]
pub async fn timeline(app: State, right: Extension<Right>, id: Id, stretch: Asked<Stretch>) -> Reply<Json<Timeline>> {
    right.require_full("see snapshots")?;
    let (id, Stretch { device, since, until, columns }) = (id?.0, stretch?.0);
    let read = move |trace: &Trace| {
        let until = until.unwrap_or(trace.figures(trace.event_count()).time);
        Timeline(trace.timeline(since.unwrap_or(0.0), until, columns.unwrap_or(1000).clamp(1, MAX_COLUMNS)))
    };
    app.0.blocking(move |app| app.snapshots.with_trace(&id, device, read)).await.map(Json)
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct When {
    device: Option<u32>,
    /// By default, the last.
    event: Option<u32>,
    /// Instead of an event: seconds since the first event.
    time: Option<Time>,
}

/// Show a snapshot's map and lines just after one event.
#[utoipa::path(get, path = "/snapshots/{id}/moment", params(("id" = String, Path, description = "The snapshot's id or checksum"), When), responses((status = OK, body = Moment), Failure))]
pub async fn moment(app: State, right: Extension<Right>, id: Id, when: Asked<When>) -> Reply<Json<Moment>> {
    right.require_full("see snapshots")?;
    let (id, When { device, event, time }) = (id?.0, when?.0);
    let read = move |trace: &Trace| trace.moment(event.or(time.map(|time| trace.event_at(time))).unwrap_or(u32::MAX));
    app.0.blocking(move |app| app.snapshots.with_trace(&id, device, read)).await.map(Json)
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
    let target = app.hub.target(id?.parse()?)?;
    let name = format!("attachment; filename=snapshot-{}.pickle", target.process.pid);
    Ok(([(header::CONTENT_DISPOSITION, name)], app.0.blocking(move |_| target.snapshot()).await?))
}
