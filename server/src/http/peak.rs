//! The routes for a step's peak.

use std::sync::Arc;

use axum::{Extension, Json, body::Bytes, extract::rejection::BytesRejection};
use vramscope_protocol::peak::{Peak, PeakRequest};

use super::{
    State,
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
    app.0.blocking(move |_| target.peak(request, || seen.strong_count() > 0)).await.map(Json)
}

/// Show the last step that was recorded.
#[utoipa::path(get, path = "/processes/{id}/peak", params(("id" = String, Path)), responses((status = OK, body = Peak), Failure))]
pub async fn last(app: State, right: Extension<Right>, id: Id) -> Reply<Json<Peak>> {
    right.require_full("see a peak, which contains module names")?;
    let target = app.hub.target(id?.parse()?)?;
    app.0.blocking(move |_| target.last_peak()).await.map(Json)
}
