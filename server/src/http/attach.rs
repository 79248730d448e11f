//! The route that gives a process a probe.

use axum::Json;
use vramscope_protocol::process::Process;

use super::{
    State,
    error::{Failure, Reply},
    reading::Id,
};

/// Load a probe into a running process, as `vramscope attach` does.
#[utoipa::path(post, path = "/processes/{id}/attach", params(("id" = String, Path)), responses((status = OK, body = Process), Failure))]
pub async fn attach(app: State, id: Id) -> Reply<Json<Process>> {
    app.check_writable()?;
    let target = app.hub.target(id?.parse()?)?;
    target.check_permission()?;
    tracing::info!(process = %target.process.id, "attach");
    app.0.blocking(move |_| vramscope_host::attach::in_child(target.process.pid)).await.map(Json)
}
