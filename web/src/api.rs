//! Calls to the routes.

use futures::channel::oneshot;
use gloo_net::http::{Method, RequestBuilder, Response};
use leptos::prelude::*;
use serde::de::DeserializeOwned;
use vramscope_protocol::problem::{Problem, Result};
use wasm_bindgen::prelude::*;
use web_sys::{AbortSignal, HtmlDocument, ProgressEvent, XmlHttpRequest};

use crate::store::{Connection, Store};

/// The token and, for when the page is served by Jupyter, the proof that it asks for beside its login cookie.
fn credentials(store: Store) -> impl Iterator<Item = (&'static str, String)> {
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
pub fn interpret<T: DeserializeOwned>(store: Store, status: u16, text: &str) -> Result<T> {
    // A replay has no open stream that would notice that the server has restarted with another token.
    if status == 401 && store.connection.get_untracked() == Connection::Replay {
        store.connection.set(Connection::Locked);
    }
    let garbled = |_| Problem::new(502, "No connection", format!("The server's answer could not be read ({status})."));
    match status {
        204 => serde_json::from_value(serde_json::Value::Null).map_err(garbled),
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
    interpret(store, response.status(), &response.text().await.map_err(lost)?)
}

pub async fn call<T: DeserializeOwned>(store: Store, method: Method, path: &str, body: Option<String>) -> Result<T> {
    call_until(store, method, path, body, None).await
}

pub async fn get<T: DeserializeOwned>(store: Store, path: &str) -> Result<T> {
    call(store, Method::GET, path, None).await
}

/// `fetch` tells no progress. The server reads an upload as it comes, so the upload's progress is the reading's.
pub async fn upload<T: DeserializeOwned>(
    store: Store,
    (route, name): (&str, &str),
    send: impl FnOnce(&XmlHttpRequest) -> std::result::Result<(), JsValue>,
    progress: impl Fn(f64) + 'static,
) -> Result<T> {
    let request = XmlHttpRequest::new().map_err(lost)?;
    let (sender, ended) = oneshot::channel();
    request.open("POST", &store.url(&format!("{route}?name={}", js_sys::encode_uri_component(name)))).map_err(lost)?;
    credentials(store).try_for_each(|(name, value)| request.set_request_header(name, &value)).map_err(lost)?;
    let moved =
        Closure::<dyn Fn(_)>::new(move |event: ProgressEvent| progress(event.loaded() / event.total().max(1.0)));
    request.upload().map_err(lost)?.set_onprogress(Some(moved.into_js_value().unchecked_ref()));
    request.set_onloadend(Some(Closure::once_into_js(move || _ = sender.send(())).unchecked_ref()));
    send(&request).map_err(lost)?;
    ended.await.map_err(lost)?;
    let cut = "could not be sent. Check that the server is running, and that no program is still writing to it.";
    let status = request.status().ok().filter(|status| *status != 0);
    let status = status.ok_or_else(|| Problem::new(503, "No connection", format!("{name} {cut}")))?;
    interpret(store, status, &request.response_text().map_err(lost)?.unwrap_or_default())
}
