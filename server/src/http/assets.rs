//! The page's files, which are in the binary. They hold no data, so they need no token.

use axum::{
    http::{HeaderMap, Method, StatusCode, Uri, header},
    response::{IntoResponse, Response},
};
use rust_embed::Embed;
use vramscope_protocol::{problem::Problem, text::clip};

use super::error::Reply;

#[derive(Embed)]
#[folder = "../web/dist"]
#[allow_missing = true]
struct Page;

pub async fn serve(method: Method, uri: Uri, headers: HeaderMap) -> Reply<Response> {
    let name = Some(uri.path().trim_start_matches('/')).filter(|name| !name.is_empty()).unwrap_or("index.html");
    let missing =
        || Problem::not_found(format!("There is no {method} {}. See /api/v1/openapi.json.", clip(uri.path(), 100)));
    let packed = Page::get(&format!("{name}.gz"));
    let is_packed = packed.is_some();
    let file = packed
        .or_else(|| Page::get(name))
        .filter(|_| [Method::GET, Method::HEAD].contains(&method))
        .ok_or_else(missing)?;
    let tag = format!("W/\"{}\"", hex::encode(&file.metadata.sha256_hash()[..12]));
    if headers.get(header::IF_NONE_MATCH).is_some_and(|known| *known == tag) {
        return Ok(StatusCode::NOT_MODIFIED.into_response());
    }
    // Only the wasm is packed, and whatever can run that takes gzip.
    let (kind, encoding) = match is_packed {
        true => ("application/wasm", Some([(header::CONTENT_ENCODING, "gzip")])),
        false => (file.metadata.mimetype(), None),
    };
    Ok(([(header::CONTENT_TYPE, kind.to_owned()), (header::ETAG, tag)], encoding, file.data).into_response())
}
