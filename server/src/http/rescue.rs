//! A process's rescue settings.

use axum::{Json, body::Bytes, extract::rejection::BytesRejection};
use vramscope_protocol::rescue::{RescueChange, RescueStatus};

use super::{
    State,
    error::{Failure, Reply, parse},
    reading::Id,
};

/// Change what happens when the driver refuses the process memory. The process's `rescue` has the present settings.
#[utoipa::path(
    post,
    path = "/processes/{id}/rescue",
    params(("id" = String, Path)),
    request_body = RescueChange,
    responses((status = OK, body = RescueStatus), Failure)
)]
pub async fn change(app: State, id: Id, body: Result<Bytes, BytesRejection>) -> Reply<Json<RescueStatus>> {
    app.check_writable()?;
    let change: RescueChange = parse(body)?;
    let target = app.hub.target(id?.parse()?)?;
    app.0.blocking(move |_| target.change_rescue(change)).await.map(Json)
}
