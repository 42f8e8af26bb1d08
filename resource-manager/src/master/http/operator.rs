//! The Mesos v1 operator API, and Mesos's older endpoints `/state`, `/metrics/snapshot` and `/redirect`.

use super::Master;
use crate::master::state::{Caller, MasterState, Proposal};
use crate::web::{self, ApiError};
use axum::Json;
use axum::http::HeaderMap;
use axum::response::{IntoResponse, Redirect, Response};
use bytes::Bytes;
use firesteel_protocol::mesos::{API_VERSION, operator::Call};
use serde_json::{Value, json};

/// The Mesos operator API
#[utoipa::path(
    post, path = "/api/v1", tag = "Mesos", operation_id = "operator",
    request_body = Object,
    responses((status = 200, description = "As in Mesos", body = Object))
)]
pub async fn handle_call(
    master: Master,
    caller: Caller,
    headers: HeaderMap,
    body: Bytes,
) -> Result<Response, ApiError> {
    let respond_to_query = |name: &str, describe: fn(&MasterState) -> Value| {
        Ok(Json(json!({"type": name.to_uppercase(), name: master.read(describe)})).into_response())
    };
    let apply_change = |propose: &dyn Fn(&MasterState) -> Result<Proposal<()>, ApiError>| {
        caller.require_administrator("change the cluster")?;
        master.commit_proposal(|cluster| propose(cluster)).map(IntoResponse::into_response)
    };
    match web::parse_mesos_call(&headers, &body)? {
        Call::GetHealth => respond_to_query("get_health", |_| json!({"healthy": true})),
        Call::GetVersion => respond_to_query("get_version", |_| json!({"version_info": {"version": API_VERSION}})),
        Call::GetAgents => respond_to_query("get_agents", MasterState::get_agents),
        Call::GetFrameworks => respond_to_query("get_frameworks", MasterState::get_frameworks),
        Call::GetTasks => respond_to_query("get_tasks", MasterState::get_tasks),
        Call::GetExecutors => respond_to_query("get_executors", MasterState::get_executors),
        Call::GetWeights => respond_to_query("get_weights", MasterState::get_weights),
        Call::GetState => respond_to_query("get_state", |cluster| {
            json!({
                "get_agents": cluster.get_agents(), "get_frameworks": cluster.get_frameworks(),
                "get_tasks": cluster.get_tasks(), "get_executors": cluster.get_executors(),
            })
        }),
        Call::UpdateWeights { update_weights } => {
            apply_change(&|cluster| cluster.propose_weights(update_weights.weight_infos.clone()))
        }
        Call::UpdateQuota { update_quota } => apply_change(&|cluster| cluster.propose_quota(update_quota.clone())),
        Call::DrainAgent { drain_agent } => apply_change(&|cluster| cluster.propose_mesos_drain(drain_agent.clone())),
        Call::ReactivateAgent { reactivate_agent } => {
            apply_change(&|cluster| cluster.propose_reactivation(&reactivate_agent.agent_id))
        }
    }
}

/// Get Mesos's state summary
#[utoipa::path(
    get, path = "/state", tag = "Mesos", operation_id = "state",
    responses((status = 200, description = "As in Mesos", body = Object))
)]
pub async fn get_state(master: Master, _: Caller) -> Json<Value> {
    Json(master.read(MasterState::get_legacy_state))
}

/// Get Mesos's metrics snapshot
#[utoipa::path(
    get, path = "/metrics/snapshot", tag = "Mesos", operation_id = "metrics_snapshot",
    responses((status = 200, description = "As in Mesos", body = Object))
)]
pub async fn get_metrics_snapshot(master: Master, _: Caller) -> Json<Value> {
    Json(master.read(MasterState::get_metrics_snapshot).into())
}

/// Redirect to the leading master, which is always this one
#[utoipa::path(
    get, path = "/redirect", tag = "Mesos", operation_id = "redirect",
    responses((status = 307, description = "To this master"))
)]
pub async fn redirect_to_leader(master: Master, _: Caller) -> Redirect {
    Redirect::temporary(&format!("//{}", master.endpoint.address))
}
