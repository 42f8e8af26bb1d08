//! Routes that agents call, and the administrator's routes for adding and draining agents. An agent is a member of the
//! cluster while its message stream from the master is open.

use super::agent_auth::{AgentAuth, JoinAuth};
use super::agent_streams::read_body;
use super::{Master, parse_json_body};
use crate::agent_protocol::{Acknowledgement, AgentToMaster, RegisterAgent, VersionInfo};
use crate::master::state::{Caller, convert_seconds};
use crate::master::{get_join_token_path, write_private_file};
use crate::web::{self, ApiError};
use axum::extract::{Path, Request};
use axum::http::StatusCode;
use axum::{Json, response::Response};
use bytes::Bytes;
use firesteel_protocol::api::{self, Drain, Invitation};
use firesteel_protocol::{AgentId, Token, recordio};

/// Register as an agent
#[utoipa::path(
    post, path = "/api/agents", tag = "Internal", operation_id = "join",
    request_body = Object,
    responses((status = 200, description = "A stream of messages from the master"))
)]
pub async fn register_agent(master: Master, _: JoinAuth, body: Bytes) -> Result<Response, ApiError> {
    // The version is parsed first, because the other fields may differ in another version.
    #[derive(serde::Deserialize)]
    struct Envelope {
        release: VersionInfo,
    }
    parse_json_body::<Envelope>(&body)?
        .release
        .check_compatibility("agent", "master")
        .map_err(|reason| ApiError(StatusCode::CONFLICT, reason))?;
    let stream = master.register_agent(parse_json_body::<RegisterAgent>(&body)?)?;
    Ok(web::create_event_stream(futures_util::stream::unfold(stream, async |mut stream| {
        let message = stream.receiver.recv().await?;
        Some((recordio::encode(&message), stream))
    })))
}

/// Send status reports, as an agent
#[utoipa::path(
    post, path = "/api/agents/reports", tag = "Internal", operation_id = "agent_reports",
    request_body = Vec<Object>,
    responses((status = 200, description = "The reports were applied. The body lists the process exits that are not stored yet", body = Object))
)]
pub async fn receive_reports(
    master: Master,
    AgentAuth(agent): AgentAuth,
    request: Request,
) -> Result<Json<Acknowledgement>, ApiError> {
    let reports = parse_json_body::<Vec<AgentToMaster>>(&read_body(&master, &agent, request).await?)?;
    if reports.is_empty() {
        // An empty list is a heartbeat. It does not affect allocation, so it skips the allocation cycle.
        master.lock().state.record_heartbeat(&agent)?;
        return Ok(Json(Acknowledgement::default()));
    }
    let exited_process_ids = reports
        .iter()
        .filter_map(|report| if let AgentToMaster::ProcessTerminated(id, _) = report { Some(*id) } else { None });
    let mut uncommitted_processes = std::collections::BTreeSet::from_iter(exited_process_ids);
    master.apply_event(|cluster| cluster.handle_agent_reports(&agent, reports))?;
    master.read(|cluster| uncommitted_processes.retain(|id| cluster.is_driver_uncommitted(*id)));
    Ok(Json(Acknowledgement { uncommitted_processes }))
}

/// Drain an agent, which then exits
#[utoipa::path(
    post, path = "/api/agents/{id}/drain", tag = "Agents", operation_id = "drain",
    params(("id" = String, Path)), request_body = Drain,
    responses((status = 200, description = "The agent at the start of the drain", body = api::Agent))
)]
pub async fn drain_agent(
    master: Master,
    caller: Caller,
    Path(id): Path<String>,
    body: Bytes,
) -> Result<Json<api::Agent>, ApiError> {
    caller.require_administrator("drain agents")?;
    let id = AgentId(id);
    let Drain { deadline_seconds } = if body.is_empty() { Drain::default() } else { parse_json_body(&body)? };
    master.commit_proposal(|cluster| {
        let proposal = cluster.propose_drain(&id, true, convert_seconds(deadline_seconds))?;
        Ok(proposal.and_then(move |cluster, ()| Json(cluster.describe_agent(&id))))
    })
}

/// Remove the record of a lost or stopped agent
#[utoipa::path(
    delete, path = "/api/agents/{id}", tag = "Agents", operation_id = "forget_agent",
    params(("id" = String, Path)),
    responses((status = 200, description = "The agent is no longer listed"))
)]
pub async fn remove_agent_record(master: Master, caller: Caller, Path(id): Path<String>) -> Result<(), ApiError> {
    caller.require_administrator("forget agents")?;
    master.commit_proposal(|cluster| cluster.propose_agent_removal(&AgentId(id)))
}

/// Get the join token, with which agents register
#[utoipa::path(
    get, path = "/api/join-token", tag = "Agents", operation_id = "join_token",
    responses((status = 200, description = "The token, and the master's URL", body = Invitation))
)]
pub async fn get_join_token(master: Master, caller: Caller) -> Result<Json<Invitation>, ApiError> {
    caller.require_administrator("see the join token")?;
    let mut runtime = master.lock();
    Ok(Json(Invitation {
        master: master.endpoint.url(),
        cluster: runtime.registry.get_or_create_cluster_id().map_err(ApiError::storage_failure)?,
        token: runtime.state.authenticator.join_token.clone(),
    }))
}

/// Replace the join token
#[utoipa::path(
    post, path = "/api/join-token", tag = "Agents", operation_id = "new_join_token",
    responses((status = 200, description = "The new token, and the master's URL", body = Invitation))
)]
pub async fn rotate_join_token(master: Master, caller: Caller) -> Result<Json<Invitation>, ApiError> {
    caller.require_administrator("replace the join token")?;
    let token = master.endpoint.issue_token(&Token::random());
    let write_result = write_private_file(&master.home, &get_join_token_path(&master.home), token.reveal());
    write_result.map_err(|error| ApiError::storage_failure(error.into()))?;
    master.lock().state.authenticator.join_token = token;
    get_join_token(master, caller).await
}
