//! The routes that act.

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use axum::{
    Extension, Json,
    body::Bytes,
    extract::{ConnectInfo, rejection::BytesRejection},
    http::StatusCode,
};
use vramscope_analysis::actions::ActionInfo;
use vramscope_host::{
    runner::{Requester, Unfinished},
    target::Target,
};
use vramscope_protocol::{
    action::{Action, ActionRequest},
    problem::{Problem, Result},
    process_id::ProcessId,
};

use super::{
    App, State,
    access::Right,
    error::{Failure, Reply, parse},
    reading::Id,
};

/// An action that runs for longer than this answers 202 as well.
const ACTION_TIMEOUT: Duration = Duration::from_secs(20);

pub type Caller = ConnectInfo<SocketAddr>;

pub fn requester(way: &str, caller: Caller) -> Requester {
    Requester::new(&format!("{way} from {}", caller.ip()))
}

impl App {
    pub(super) fn check_writable(&self) -> Result<()> {
        match (&self.hub.replay, self.hub.shared().live.host_state.hello.read_only) {
            (Some(_), _) => {
                Err(Problem::forbidden("This is a recording. Run `vramscope serve` to act on live processes."))
            }
            (None, true) => Err(Problem::forbidden(
                "This server is read-only. Start the server without --read-only, or use the command line.",
            )),
            (None, false) => Ok(()),
        }
    }

    /// An action's id starts with its process's, so it can be followed after the server has restarted.
    fn target_of(&self, action: &str) -> Result<Target> {
        let process = action.rsplit_once('-').and_then(|(process, _)| process.parse::<ProcessId>().ok());
        let unknown =
            || Problem::not_found("There is no such action. Use the `id` from the response that started the action.");
        self.hub.target(process.ok_or_else(unknown)?)
    }

    /// A probe has only its latest reports, and ends with its process. So the log is asked first.
    fn report(&self, id: &str) -> Result<Action> {
        if let Some(report) = self.runner.reports.find(id).or_else(|| self.history.report(id).ok()?) {
            return Ok(report);
        }
        self.target_of(id)?.action(id).inspect(|report| self.keep(report))
    }

    /// A log that cannot be written must not keep a report from its asker.
    fn keep(&self, report: &Action) {
        if report.state.is_over() && !report.dry_run {
            let _ = self.history.keep_report(report);
        }
    }
}

/// Run an action, or with `dry_run` show what it would free and what would be lost.
#[utoipa::path(
    post,
    path = "/processes/{id}/actions",
    params(("id" = String, Path)),
    request_body = ActionRequest,
    responses((status = OK, body = Action), (status = ACCEPTED, body = Action, description = "The action is waiting"), Failure)
)]
pub async fn start(
    app: State,
    caller: Caller,
    id: Id,
    body: std::result::Result<Bytes, BytesRejection>,
) -> Reply<(StatusCode, Json<Action>)> {
    app.check_writable()?;
    let request: ActionRequest = parse(body)?;
    let target = app.hub.target(id?.parse()?)?;
    let work = move |app: &App| {
        let deadline = Instant::now() + ACTION_TIMEOUT;
        let go_on = |action: &Action| action.waiting_for.is_none() && Instant::now() < deadline;
        app.runner.perform(&target, request, &requester("the page or the API", caller), go_on, Unfinished::Stays)
    };
    let action = app.0.blocking(work).await?;
    tracing::info!(
        id = action.id,
        action = action.action.command(),
        dry_run = action.dry_run,
        freed_bytes = action.freed_bytes
    );
    Ok((if action.state.is_over() { StatusCode::OK } else { StatusCode::ACCEPTED }, Json(action)))
}

/// Show an action's report: while it waits, or at any time after. The log has each action's `id`.
#[utoipa::path(get, path = "/actions/{id}", params(("id" = String, Path)), responses((status = OK, body = Action), Failure))]
pub async fn follow(app: State, right: Extension<Right>, id: Id) -> Reply<Json<Action>> {
    right.require_full("see an action's report, which contains variable names")?;
    let id = id?.0;
    app.0.blocking(move |app| app.report(&id)).await.map(Json)
}

/// Cancel an action that is waiting.
#[utoipa::path(delete, path = "/actions/{id}", params(("id" = String, Path)), responses((status = OK, body = Action), Failure))]
pub async fn cancel(app: State, id: Id) -> Reply<Json<Action>> {
    app.check_writable()?;
    let id = id?.0;
    app.0.blocking(move |app| app.target_of(&id)?.cancel(&id).inspect(|report| app.keep(report))).await.map(Json)
}
