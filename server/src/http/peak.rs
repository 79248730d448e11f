//! The routes for a step's peak.

use std::sync::Arc;

use axum::{Extension, Json, body::Bytes, extract::rejection::BytesRejection};
use vramscope_protocol::peak::{Peak, PeakRequest};

use super::{
    App, State,
    access::Right,
    error::{Failure, Reply, parse},
    reading::Id,
};

/// Record the next PyTorch step, and report what uses memory at the peak and the predicted peak after each change.
///
/// The answer comes when the step has ended. Closing the connection cancels the recording.
#[utoipa::path(
    post, path = "/processes/{id}/peak", params(("id" = String, Path)), request_body = PeakRequest,
    responses((status = OK, body = Peak), Failure)
)]
pub async fn record(app: State, id: Id, body: Result<Bytes, BytesRejection>) -> Reply<Json<Peak>> {
    app.check_writable()?;
    let request = if body.as_ref().is_ok_and(Bytes::is_empty) { PeakRequest::default() } else { parse(body)? };
    let target = app.hub.target(id?.parse()?)?;
    let connection = Arc::new(());
    let seen = Arc::downgrade(&connection);
    let record = move |app: &App| {
        target.peak(request, || seen.strong_count() > 0).inspect(|peak| app.hub.keep_peak(target.process.id, peak))
    };
    app.0.blocking(record).await.map(Json)
}

/// Show the last step that was recorded, also of a process that has exited.
#[utoipa::path(get, path = "/processes/{id}/peak", params(("id" = String, Path)), responses((status = OK, body = Peak), Failure))]
pub async fn last(app: State, right: Extension<Right>, id: Id) -> Reply<Json<Peak>> {
    right.require_full("see a peak, which contains module names")?;
    let id = id?.parse()?;
    let read = move |app: &App| {
        if let Some(recorded) = app.hub.shared().live.host_state.peaks.get(&id) {
            return Ok((**recorded).clone());
        }
        let from_probe = app.hub.target(id).and_then(|target| target.last_peak());
        from_probe.or_else(|problem| app.stored(|history| history.peak(id)).ok().flatten().ok_or(problem))
    };
    app.0.blocking(read).await.map(Json)
}
