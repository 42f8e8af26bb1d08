//! Routes under `/api/pools`, for the agent pools of `firesteel autoscale`.

use super::{Master, parse_json_body};
use crate::config::MIN_APP_RESOURCES;
use crate::master::state::Caller;
use crate::web::ApiError;
use axum::{Json, extract::Path};
use bytes::Bytes;
use firesteel_protocol::api::{Pool, Shortfall};

/// List the pools that `firesteel autoscale` manages
#[utoipa::path(
    get, path = "/api/pools", tag = "Agents", operation_id = "pools",
    responses((status = 200, description = "All pools", body = Vec<Pool>))
)]
pub async fn list_pools(master: Master, _: Caller) -> Json<Vec<Pool>> {
    Json(master.read(|cluster| cluster.iter_live_pools().cloned().collect()))
}

/// Report a pool's status
#[utoipa::path(
    post, path = "/api/pools", tag = "Internal", operation_id = "pool_report", request_body = Pool,
    responses((status = 200, description = "How many more agents the cluster needs", body = Shortfall))
)]
pub async fn receive_pool_report(master: Master, caller: Caller, body: Bytes) -> Result<Json<Shortfall>, ApiError> {
    caller.require_administrator("manage a pool of agents")?;
    let pool: Pool = parse_json_body(&body)?;
    if !pool.job_resources.contains(MIN_APP_RESOURCES) {
        return Err(ApiError::bad_request(format!(
            "an agent with {} could run no app; give each at least {MIN_APP_RESOURCES} with --cpus and --mem",
            pool.job_resources
        )));
    }
    Ok(Json(master.lock().state.handle_pool_report(pool)))
}

/// Remove a pool
#[utoipa::path(
    delete, path = "/api/pools/{name}", tag = "Internal", operation_id = "remove_pool", params(("name" = String, Path)),
    responses((status = 200, description = "The pool is no longer listed"))
)]
pub async fn remove_pool(master: Master, caller: Caller, Path(name): Path<String>) -> Result<(), ApiError> {
    caller.require_administrator("manage a pool of agents").map(|()| master.lock().state.remove_pool(&name))
}
