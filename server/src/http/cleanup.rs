//! The route that makes room.

use axum::{Json, body::Bytes, extract::rejection::BytesRejection};
use vramscope_host::cleanup::Cleaner;
use vramscope_protocol::{
    cleanup::{Cleanup, CleanupRequest},
    problem::Problem,
};

use super::{
    App, State,
    actions::{Caller, requester},
    error::{Failure, Reply, parse},
};

/// Proxies give up on a request that takes much longer.
const MAX_WAIT_SECONDS: f64 = 300.0;
const MAX_PATTERNS: usize = 100;

/// Free GPU memory with the least harm, or with `dry_run` return the plan. `met` says whether `need_bytes` is free.
#[utoipa::path(post, path = "/cleanup", request_body = CleanupRequest, responses((status = OK, body = Cleanup), Failure))]
pub async fn cleanup(app: State, caller: Caller, body: Result<Bytes, BytesRejection>) -> Reply<Json<Cleanup>> {
    app.check_writable()?;
    let request: CleanupRequest = parse(body)?;
    if request.wait_seconds > MAX_WAIT_SECONDS || request.exclude.len() > MAX_PATTERNS {
        let limits =
            format!("A request can wait at most {MAX_WAIT_SECONDS} s, and exclude at most {MAX_PATTERNS} patterns.");
        return Err(Problem::invalid(format!("{limits} The command has no such limits.")).into());
    }
    let work = move |app: &App| {
        let _alone =
            app.cleaning.try_lock().map_err(|_| Problem::busy("A cleanup is running. Try again when it ends."))?;
        let server_idleness = |id, _| app.hub.activity(id);
        Cleaner::new(request, &app.runner, requester("a cleanup through the API", caller), &server_idleness)
            .run(|_| Ok(()))
    };
    app.0.blocking(work).await.map(Json)
}
