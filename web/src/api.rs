//! Calls to the routes.

use gloo_net::http::{Method, RequestBuilder, Response};
use leptos::prelude::*;
use serde::de::DeserializeOwned;
use vramscope_protocol::problem::{Problem, Result};
use wasm_bindgen::JsCast;
use web_sys::{AbortSignal, HtmlDocument};

use crate::store::Store;

/// The token and, for when the page is served by Jupyter, the proof that it asks for beside its login cookie.
pub fn credentials(store: Store) -> impl Iterator<Item = (&'static str, String)> {
    // A header takes no other characters, and with no token at all the server says what is missing.
    let token: String = store.token.read_untracked().chars().filter(char::is_ascii_graphic).collect();
    let cookies = document().unchecked_into::<HtmlDocument>().cookie().unwrap_or_default();
    let proof = cookies.split("; ").find_map(|cookie| cookie.strip_prefix("_xsrf=")).filter(|proof| proof.is_ascii());
    let bearer = (!token.is_empty()).then(|| ("Authorization", format!("Bearer {token}")));
    bearer.into_iter().chain(proof.map(|proof| ("X-XSRFToken", proof.to_owned())))
}

pub fn lost<E>(_: E) -> Problem {
    Problem::new(503, "No connection", "The server does not answer. Check that `vramscope serve` is running.")
}

/// What an answer with that status says.
pub fn interpret<T: DeserializeOwned>(status: u16, text: &str) -> Result<T> {
    let garbled = |_| Problem::new(502, "No connection", format!("The server's answer could not be read ({status})."));
    match status {
        200..300 => serde_json::from_str(text).map_err(garbled),
        _ => Err(serde_json::from_str(text).map_err(garbled)?),
    }
}

pub async fn send(
    store: Store,
    method: Method,
    path: &str,
    body: Option<String>,
    abort: Option<&AbortSignal>,
) -> Result<Response> {
    let request = RequestBuilder::new(&store.url(path)).method(method).abort_signal(abort);
    let request = credentials(store).fold(request, |request, (name, value)| request.header(name, &value));
    request.body(body).map_err(lost)?.send().await.map_err(lost)
}

pub async fn call_until<T: DeserializeOwned>(
    store: Store,
    method: Method,
    path: &str,
    body: Option<String>,
    abort: Option<&AbortSignal>,
) -> Result<T> {
    let response = send(store, method, path, body, abort).await?;
    interpret(response.status(), &response.text().await.map_err(lost)?)
}

pub async fn call<T: DeserializeOwned>(store: Store, method: Method, path: &str, body: Option<String>) -> Result<T> {
    call_until(store, method, path, body, None).await
}

pub async fn get<T: DeserializeOwned>(store: Store, path: &str) -> Result<T> {
    call(store, Method::GET, path, None).await
}
