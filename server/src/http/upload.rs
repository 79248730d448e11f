//! What every upload shares: a limit on how many are read at once, and on how long one may stall.

use std::{io, time::Duration};

use axum::body::{Body, Bytes};
use futures_util::{Stream, StreamExt, stream};
use serde::Deserialize;
use tokio::sync::{Semaphore, SemaphorePermit};
use utoipa::IntoParams;
use vramscope_protocol::{
    problem::{Problem, Result},
    text::clip,
};

/// An upload that sends nothing for this long is given up.
const STALL: Duration = Duration::from_secs(30);
static READING: Semaphore = Semaphore::const_new(2);

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Named {
    name: Option<String>,
}

impl Named {
    pub fn name_or(&self, default: &str) -> String {
        clip(self.name.as_deref().unwrap_or(default), 200)
    }
}

pub fn take_turn() -> Result<SemaphorePermit<'static>> {
    READING.try_acquire().map_err(|_| Problem::busy("Two snapshots are being read already. Try again shortly."))
}

pub fn chunks(body: Body) -> impl Stream<Item = io::Result<Bytes>> + Send + Unpin {
    let chunks = stream::unfold(body.into_data_stream(), async |mut chunks| {
        let next = tokio::time::timeout(STALL, chunks.next()).await.map_err(io::Error::from).transpose()?;
        Some((next.and_then(|chunk| chunk.map_err(io::Error::other)), chunks))
    });
    Box::pin(chunks.fuse())
}
