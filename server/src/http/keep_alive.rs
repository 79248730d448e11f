//! A connection is closed after a request whose body was not read, as when it is refused. The answer has to say so, or the
//! client sends its next request on that connection, and loses it.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::Poll,
};

use axum::{
    body::{Body, HttpBody},
    extract::Request,
    http::{HeaderValue, header},
    middleware::Next,
    response::Response,
};
use futures_util::{StreamExt, stream};

pub async fn announce_close(request: Request, next: Next) -> Response {
    if request.body().is_end_stream() {
        return next.run(request).await;
    }
    let is_read = Arc::new(AtomicBool::new(false));
    let at_end = is_read.clone();
    let end = stream::poll_fn(move |_| {
        at_end.store(true, Relaxed);
        Poll::Ready(None)
    });
    let mut response = next.run(request.map(|body| Body::from_stream(body.into_data_stream().chain(end)))).await;
    if !is_read.load(Relaxed) {
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    response
}
