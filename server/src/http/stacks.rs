//! The switch for recording stacks.

use axum::{Json, body::Bytes, extract::rejection::BytesRejection};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use vramscope_protocol::lines::{STACKS_COST, Stacks};

use super::{
    State,
    error::{Failure, Reply, parse},
    reading::Id,
};

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct StacksRequest {
    enabled: bool,
}

#[derive(Serialize, ToSchema)]
pub struct StacksReply {
    /// Null until PyTorch has allocated. The switch then takes effect.
    stacks: Option<Stacks>,
    cost: &'static str,
}

/// Start or stop recording which line allocates each of PyTorch's blocks.
#[utoipa::path(
    post,
    path = "/processes/{id}/stacks",
    params(("id" = String, Path)),
    request_body = StacksRequest,
    responses((status = OK, body = StacksReply), Failure)
)]
pub async fn switch(app: State, id: Id, body: Result<Bytes, BytesRejection>) -> Reply<Json<StacksReply>> {
    app.check_writable()?;
    let StacksRequest { enabled } = parse(body)?;
    let target = app.hub.target(id?.parse()?)?;
    let stacks = app.0.blocking(move |_| target.record_stacks(enabled)).await?;
    Ok(Json(StacksReply { stacks, cost: STACKS_COST }))
}
