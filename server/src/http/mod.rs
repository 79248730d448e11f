//! The HTTP server: the API, its stream, and the page.

pub mod access;
mod actions;
mod assets;
mod attach;
mod cleanup;
mod error;
mod jobs;
mod keep_alive;
mod metrics;
mod past;
mod peak;
mod reading;
mod rescue;
pub mod snapshots;
mod stacks;
mod stream;
mod upload;

use std::{
    net::SocketAddr,
    sync::{Arc, Mutex},
};

use access::Access;
use axum::{Json, Router, extract::DefaultBodyLimit, middleware, routing::get, serve::ListenerExt};
use error::{Failure, Reply};
use snapshots::SnapshotStore;
use tokio::sync::Semaphore;
use tower_http::compression::{CompressionLayer, CompressionLevel};
use utoipa::{
    OpenApi,
    openapi::security::{Http, HttpAuthScheme, SecurityScheme},
};
use utoipa_axum::{router::OpenApiRouter, routes};
use vramscope_host::runner::ActionRunner;
use vramscope_protocol::{
    problem::{Problem, Result},
    ranks::OpenJob,
    record::Record,
    wire::MAX_REQUEST_BYTES,
};
use vramscope_store::history::History;

use crate::hub::Hub;

/// Requests that may wait on probes at once. Each takes a thread.
const MAX_PENDING: usize = 32;
const MAX_VIEWERS: usize = 512;

pub struct App {
    hub: Arc<Hub>,
    access: Access,
    runner: ActionRunner,
    history: History,
    snapshots: SnapshotStore,
    job: Mutex<Option<OpenJob>>,
    /// Held by the one cleanup that may run.
    cleaning: Mutex<()>,
    pending: Arc<Semaphore>,
    viewers: Arc<Semaphore>,
}

type State = axum::extract::State<Arc<App>>;

impl App {
    /// Runs work that waits on a probe, off the threads that serve.
    async fn blocking<T: Send + 'static>(
        self: Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Reply<T> {
        let full =
            |_| Problem::busy(format!("{MAX_PENDING} requests are waiting on probes already. Try again shortly."));
        let permit = self.pending.clone().try_acquire_owned().map_err(full)?;
        let done = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            work(&self)
        })
        .await;
        Ok(done.map_err(|error| Problem::new(500, "Internal error", format!("{error}. Please report it.")))??)
    }
}

#[derive(OpenApi)]
#[openapi(
    info(title = "vramscope", description = "Sizes are integer bytes. Times are seconds since the epoch. Null is unknown."),
    security(("token" = [])),
    components(schemas(Problem, Record))
)]
struct Document;

pub fn router(hub: Arc<Hub>, history: History, snapshots: SnapshotStore, access: Access) -> Router {
    let pending = Arc::new(Semaphore::new(MAX_PENDING));
    let viewers = Arc::new(Semaphore::new(MAX_VIEWERS));
    let app = Arc::new(App {
        hub,
        access,
        snapshots,
        job: Mutex::default(),
        runner: ActionRunner::new(history.clone()),
        history,
        cleaning: Mutex::default(),
        pending,
        viewers,
    });
    let api = OpenApiRouter::new()
        .routes(routes!(reading::devices))
        .routes(routes!(reading::processes))
        .routes(routes!(reading::process))
        .routes(routes!(reading::holders))
        .routes(routes!(reading::owners))
        .routes(routes!(peak::record, peak::last))
        .routes(routes!(reading::map))
        .routes(routes!(past::history))
        .routes(routes!(past::processes))
        .routes(routes!(past::events))
        .routes(routes!(past::log))
        .routes(routes!(cleanup::cleanup))
        .routes(routes!(actions::start))
        .routes(routes!(actions::follow, actions::cancel))
        .routes(routes!(attach::attach))
        .routes(routes!(stacks::switch))
        .routes(routes!(rescue::change))
        .routes(routes!(snapshots::list, snapshots::upload))
        .routes(routes!(snapshots::open_file))
        .routes(routes!(jobs::upload, jobs::last))
        .routes(routes!(snapshots::timeline))
        .routes(routes!(snapshots::moment))
        .routes(routes!(snapshots::save))
        .routes(routes!(stream::recording_file))
        .routes(routes!(stream::stream));
    let (api, mut document) = OpenApiRouter::with_openapi(Document::openapi()).nest("/api/v1", api).split_for_parts();
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme("token", bearer);

    let wrong_method = || async {
        Failure(Problem::new(
            405,
            "Method not allowed",
            "This route needs another HTTP method. See /api/v1/openapi.json.",
        ))
    };
    api.route("/api/v1/openapi.json", get(move || async { Json(document) }))
        .route("/metrics", get(metrics::metrics))
        .route_layer(middleware::from_fn_with_state(app.clone(), access::require_token))
        .route("/healthz", get(|| async { "ok\n" }))
        .method_not_allowed_fallback(wrong_method)
        .fallback(assets::serve)
        .layer(DefaultBodyLimit::max(MAX_REQUEST_BYTES))
        .layer(CompressionLayer::new().quality(CompressionLevel::Precise(4)))
        .layer(middleware::from_fn_with_state(app.clone(), access::require_own_site))
        .layer(middleware::from_fn(keep_alive::announce_close))
        .with_state(app)
}

/// Serves on the calling thread, until the process ends.
pub fn serve(listener: std::net::TcpListener, router: Router) -> std::io::Result<()> {
    listener.set_nonblocking(true)?;
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let listener = tokio::net::TcpListener::from_std(listener)?.tap_io(|stream| _ = stream.set_nodelay(true));
        axum::serve(listener, router.into_make_service_with_connect_info::<SocketAddr>()).await
    })
}
