//! The route that gives a process a probe.

use axum::Json;
use vramscope_protocol::{problem::Problem, process::Process};

use super::{
    State,
    error::{Failure, Reply},
    reading::Id,
};

/// Load a probe into a running process, as `vramscope attach` does.
#[utoipa::path(post, path = "/processes/{id}/attach", params(("id" = String, Path)), responses((status = OK, body = Process), Failure))]
pub async fn attach(app: State, id: Id) -> Reply<Json<Process>> {
    app.check_writable()?;
    let target = app.hub.live().target(id?.parse()?)?;
    target.check_permission()?;
    tracing::info!(process = %target.process.id, "attach");
    let work = move |_: &_| {
        let output = vramscope_host::attach::command(target.process.pid)
            .output()
            .map(|output| output.stdout)
            .unwrap_or_default();
        let unfinished = || Problem::refused("Attaching did not finish. `vramscope attach` says why.");
        match serde_json::from_slice::<Problem>(&output) {
            Ok(problem) => Err(problem),
            Err(_) => serde_json::from_slice(&output).map_err(|_| unfinished()),
        }
    };
    app.0.blocking(work).await.map(Json)
}
