//! Calls to the routes.

use gloo_net::http::{Method, RequestBuilder};
use leptos::prelude::*;
use serde::de::DeserializeOwned;
use vramscope_model::problem::{Problem, Result};

use crate::store::Store;

pub async fn call<T: DeserializeOwned>(store: Store, method: Method, path: &str, body: Option<String>) -> Result<T> {
    let lost =
        |_| Problem::new(503, "No connection", "The server does not answer. Check that `vramscope serve` is running.");
    // A header takes no other characters, and with none at all the server says what is missing.
    let token: String = store.token.read_untracked().chars().filter(char::is_ascii_graphic).collect();
    let request = RequestBuilder::new(&format!("api/v1/{path}"))
        .method(method)
        .header("Authorization", &format!("Bearer {token}"));
    let response = request.body(body).map_err(lost)?.send().await.map_err(lost)?;
    let text = response.text().await.map_err(lost)?;
    let garbled =
        |_| Problem::new(502, "No connection", format!("The server's answer made no sense ({}).", response.status()));
    match response.ok() {
        true => serde_json::from_str(&text).map_err(garbled),
        false => Err(serde_json::from_str(&text).map_err(garbled)?),
    }
}

pub async fn get<T: DeserializeOwned>(store: Store, path: &str) -> Result<T> {
    call(store, Method::GET, path, None).await
}
