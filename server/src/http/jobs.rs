//! A job's folder that is sent as a form. The files are read as they come, and none is written to disk.

use std::{
    collections::HashMap,
    io,
    sync::{MutexGuard, PoisonError},
};

use axum::{
    Extension, Json,
    body::Body,
    extract::{Query, rejection::QueryRejection},
    http::{HeaderMap, header},
};
use futures_util::{StreamExt, TryStreamExt, stream};
use multer::Multipart;
use sha2::{Digest, Sha256};
use tokio::{runtime::Handle, task::yield_now};
use tokio_util::io::{StreamReader, SyncIoBridge};
use vramscope_analysis::ranks::folder::{MAX_FILES, too_many_files};
use vramscope_protocol::{
    problem::{Problem, Result},
    ranks::OpenJob,
};
use vramscope_store::job;

use super::{
    App, State,
    access::Right,
    error::{Failure, Reply},
    upload::{Named, chunks, take_turn},
};

const HOW: &str = "Send the files as multipart/form-data, each with its path as the filename.";

fn kept(app: &App) -> MutexGuard<'_, Option<OpenJob>> {
    app.job.lock().unwrap_or_else(PoisonError::into_inner)
}

/// multer 3.1 calls a form incomplete if the first boundary and the body's end come in one poll, after an empty one. So
/// the end is held back for a poll.
fn form(body: Body, boundary: String) -> Multipart<'static> {
    let pause = stream::once(yield_now()).flat_map(|()| stream::empty());
    Multipart::new(chunks(body).chain(pause), boundary)
}

fn read(name: String, mut form: Multipart<'static>) -> Result<OpenJob> {
    let damaged = |error| Problem::invalid(format!("The upload could not be read: {error}. {HOW}"));
    let mut files = Vec::new();
    while let Some(field) = Handle::current().block_on(form.next_field()).map_err(damaged)? {
        if files.len() == MAX_FILES {
            return Err(Problem::invalid(too_many_files()));
        }
        let path = field.file_name().ok_or_else(|| Problem::invalid(format!("A part has no filename. {HOW}")))?;
        // A form escapes these three characters, and no others.
        let path = path.replace("%22", "\"").replace("%0A", "\n").replace("%0D", "\r");
        files
            .push(job::read(path, false, || Ok(SyncIoBridge::new(StreamReader::new(field.map_err(io::Error::other))))));
    }
    let checksums: HashMap<_, _> =
        files.iter().filter_map(|it| Some((it.path.clone(), it.checksum.clone()?))).collect();
    let mut report = job::report(&name, files, Vec::new()).map_err(|error| Problem::invalid(error.to_string()))?;
    for rank in &mut report.ranks {
        rank.snapshot = rank.snapshot_file.as_ref().and_then(|path| checksums.get(path)).cloned();
    }
    let checksum = hex::encode(&Sha256::digest(serde_json::to_vec(&report).unwrap_or_default())[..8]);
    Ok(OpenJob { name, checksum, report })
}

/// Compare the ranks of a job. The body has up to 20,000 files, each with its path as the filename.
#[utoipa::path(
    post,
    path = "/job",
    params(Named),
    request_body(content = String, content_type = "multipart/form-data"),
    responses((status = OK, body = OpenJob), Failure)
)]
pub async fn upload(
    app: State,
    named: std::result::Result<Query<Named>, QueryRejection>,
    headers: HeaderMap,
    body: Body,
) -> Reply<Json<OpenJob>> {
    let (name, permit) = (named?.name_or("The folder"), take_turn()?);
    let content_type = headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok()).unwrap_or_default();
    let boundary = multer::parse_boundary(content_type).map_err(|_| Problem::invalid(HOW))?;
    let work = move |app: &App| {
        let opened = read(name, form(body, boundary));
        drop(permit);
        opened.inspect(|opened| *kept(app) = Some(opened.clone()))
    };
    app.0.blocking(work).await.map(Json)
}

/// Show the job that was sent last.
#[utoipa::path(get, path = "/job", responses((status = OK, body = OpenJob), Failure))]
pub async fn last(app: State, right: Extension<Right>) -> Reply<Json<OpenJob>> {
    right.require_full("see a job's files")?;
    Ok(Json(kept(&app).clone().ok_or_else(|| Problem::not_found("No job is open. Send a job's files first."))?))
}

#[cfg(test)]
mod tests {
    use super::*;

    const FORM: &[u8] =
        b"--b\r\nContent-Disposition: form-data; name=\"file\"; filename=\"a.log\"\r\n\r\ntext\r\n--b--\r\n";

    /// The first file's text, where `rest` and the body's end come one poll after `start`.
    async fn first_file(start: &'static [u8], rest: &'static [u8]) -> multer::Result<String> {
        let late = stream::once(async move { (yield_now().await, rest).1 });
        let body = Body::from_stream(stream::iter([start]).chain(late).map(io::Result::Ok));
        form(body, "b".into()).next_field().await?.expect("the form has a file").text().await
    }

    #[tokio::test]
    async fn a_form_is_read_wherever_it_pauses() {
        for (start, rest) in (0..=FORM.len()).map(|at| FORM.split_at(at)) {
            assert_eq!(first_file(start, rest).await, Ok("text".into()), "after {} bytes", start.len());
        }
    }

    #[tokio::test]
    async fn a_body_with_no_boundary_is_refused() {
        assert_eq!(first_file(b"", b"text").await, Err(multer::Error::IncompleteStream));
    }
}
