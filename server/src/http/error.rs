//! Every error leaves as `application/problem+json`, those of axum's extractors too.

use std::collections::BTreeMap;

use axum::{
    Json,
    body::Bytes,
    extract::{
        rejection::{BytesRejection, PathRejection, QueryRejection},
        ws::rejection::WebSocketUpgradeRejection,
    },
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use serde::de::DeserializeOwned;
use utoipa::openapi::{self, Content, Ref, RefOr, ResponseBuilder};
use vramscope_protocol::{problem::Problem, text::clip, wire::MAX_REQUEST_BYTES};

const MEDIA_TYPE: &str = "application/problem+json";

pub struct Failure(pub Problem);

pub type Reply<T> = Result<T, Failure>;

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.0.status).ok().filter(|status| status.as_u16() >= 400);
        let challenge = (status == Some(StatusCode::UNAUTHORIZED)).then_some([(header::WWW_AUTHENTICATE, "Bearer")]);
        (status.unwrap_or(StatusCode::CONFLICT), challenge, [(header::CONTENT_TYPE, MEDIA_TYPE)], Json(self.0))
            .into_response()
    }
}

impl utoipa::IntoResponses for Failure {
    fn responses() -> BTreeMap<String, RefOr<openapi::Response>> {
        let body = Content::new(Some(Ref::from_schema_name("Problem")));
        BTreeMap::from([(
            "4XX".into(),
            ResponseBuilder::new().description("The cause and the fix").content(MEDIA_TYPE, body).into(),
        )])
    }
}

impl From<Problem> for Failure {
    fn from(problem: Problem) -> Self {
        Self(problem)
    }
}

impl From<BytesRejection> for Failure {
    fn from(rejection: BytesRejection) -> Self {
        let detail = format!("{}. A request can have at most {MAX_REQUEST_BYTES} bytes.", rejection.body_text());
        Self(Problem::new(rejection.status().as_u16(), "Invalid request", detail))
    }
}

fn malformed(cause: impl ToString) -> Failure {
    Failure(Problem::invalid(format!(
        "{}. See /api/v1/openapi.json.",
        clip(cause.to_string().trim_end_matches('.'), 400)
    )))
}

/// A JSON body, whatever type the request says that it has: `curl -d` calls it a form.
pub fn parse<T: DeserializeOwned>(body: Result<Bytes, BytesRejection>) -> Reply<T> {
    serde_json::from_slice(&body?)
        .map_err(|error| malformed(format!("The request body is not valid for this route: {error}")))
}

macro_rules! malformed_from {
    ($($rejection:ty),*) => {$(
        impl From<$rejection> for Failure {
            fn from(rejection: $rejection) -> Self {
                malformed(rejection.body_text())
            }
        }
    )*};
}

malformed_from!(PathRejection, QueryRejection, WebSocketUpgradeRejection);
