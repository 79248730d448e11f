//! The routes that only look.

use axum::{
    Extension, Json,
    extract::{
        Path, Query,
        rejection::{PathRejection, QueryRejection},
    },
    http::StatusCode,
    response::{IntoResponse, Response},
};
use serde::Deserialize;
use utoipa::IntoParams;
use vramscope_protocol::{
    device::{DeviceRef, Devices},
    holder::Holders,
    map::Map,
    owner::Owners,
    problem::Problem,
    process::{Process, Processes},
};

use super::{
    State,
    access::Right,
    error::{Failure, Reply},
};

pub type Id = Result<Path<String>, PathRejection>;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Chosen {
    /// NVML's index, a UUID or `cpu`. By default, every GPU that the process uses.
    #[param(value_type = Option<String>)]
    device: Option<DeviceRef>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct KnownMap {
    /// The `revision` of the map that you have. That map is not sent again.
    known: Option<u64>,
}

fn unrecorded(what: &str) -> Problem {
    Problem::not_found(format!(
        "The recording has no {what} of that process. Record the process with a probe, and with --holders."
    ))
}

/// List the GPUs.
#[utoipa::path(get, path = "/devices", responses((status = OK, body = Devices), Failure))]
pub async fn devices(app: State) -> Json<Devices> {
    let host_state = &app.hub.shared().live.host_state;
    Json(Devices { devices: host_state.devices.clone(), notice: host_state.hello.notice.clone() })
}

/// List the processes that hold GPU memory or have a probe.
#[utoipa::path(get, path = "/processes", responses((status = OK, body = Processes), Failure))]
pub async fn processes(app: State) -> Json<Processes> {
    Json(Processes { processes: app.hub.shared().live.host_state.state().processes })
}

/// Show one process.
#[utoipa::path(get, path = "/processes/{id}", params(("id" = String, Path)), responses((status = OK, body = Process), Failure))]
pub async fn process(app: State, id: Id) -> Reply<Json<Process>> {
    Ok(Json(app.hub.target(id?.parse()?)?.process))
}

/// Search a process for what holds its memory.
///
/// The search holds the process's GIL while it runs, so do not poll this.
#[utoipa::path(get, path = "/processes/{id}/holders", params(("id" = String, Path), Chosen), responses((status = OK, body = Holders), Failure))]
pub async fn holders(
    app: State,
    right: Extension<Right>,
    id: Id,
    chosen: Result<Query<Chosen>, QueryRejection>,
) -> Reply<Json<Holders>> {
    right.require_full("see holders, which contain variable names")?;
    let (id, device) = (id?.parse()?, chosen?.0.device);
    if app.hub.replay.is_some() {
        return Ok(Json(
            app.hub.shared().live.host_state.holders.get(&id).cloned().ok_or_else(|| unrecorded("holders"))?,
        ));
    }
    let target = app.hub.target(id)?;
    app.0.blocking(move |_| target.holders(device)).await.map(Json)
}

/// Show the library or purpose for which the driver allocated each byte of a process's memory.
#[utoipa::path(get, path = "/processes/{id}/owners", params(("id" = String, Path)), responses((status = OK, body = Owners), Failure))]
pub async fn owners(app: State, id: Id) -> Reply<Json<Owners>> {
    let id = id?.parse()?;
    if app.hub.replay.is_some() {
        return Ok(Json(
            app.hub.shared().live.host_state.owners.get(&id).cloned().ok_or_else(|| unrecorded("owners"))?,
        ));
    }
    let target = app.hub.target(id)?;
    app.0.blocking(move |_| target.owners()).await.map(Json)
}

/// Show a process's segments and blocks.
#[utoipa::path(get, path = "/processes/{id}/map", params(("id" = String, Path), KnownMap), responses((status = OK, body = Map), (status = NO_CONTENT, description = "The known revision is still the latest"), Failure))]
pub async fn map(app: State, id: Id, query: Result<Query<KnownMap>, QueryRejection>) -> Reply<Response> {
    let (id, known) = (id?.parse()?, query?.0.known);
    if app.hub.replay.is_some() {
        let recorded = app.hub.shared().live.host_state.maps.get(&id).cloned().ok_or_else(|| unrecorded("map"))?;
        return Ok(Json(recorded).into_response());
    }
    let target = app.hub.target(id)?;
    let map = app.0.blocking(move |_| target.map_unless(known)).await?;
    Ok(map.map_or(StatusCode::NO_CONTENT.into_response(), |map| Json(map).into_response()))
}
