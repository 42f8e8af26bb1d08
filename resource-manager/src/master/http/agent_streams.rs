//! Routes for the data that agents send continuously: heartbeats and logs. Every frame of a request body counts as a
//! heartbeat.

use super::Master;
use super::agent_auth::AgentAuth;
use super::body_limits::BodyLimit;
use crate::agent_protocol::ProcessId;
use crate::logs;
use crate::web::ApiError;
use axum::body::{Body, BodyDataStream};
use axum::extract::{Path, Request};
use axum::http::StatusCode;
use bytes::Bytes;
use firesteel_protocol::{AgentId, AppId, api::LogStream};
use futures_util::TryStreamExt;

async fn read_frame(master: &Master, agent: &AgentId, frames: &mut BodyDataStream) -> Result<Option<Bytes>, ApiError> {
    let frame = frames.try_next().await.map_err(ApiError::bad_request)?;
    master.lock().state.record_heartbeat(agent)?;
    Ok(frame)
}

/// Reads the body of `request`, up to the limit of its route. Each frame counts as a heartbeat of `agent`, so a slow
/// upload does not get it marked as lost.
pub async fn read_body(master: &Master, agent: &AgentId, request: Request) -> Result<Vec<u8>, ApiError> {
    let &BodyLimit(limit_bytes) = request.extensions().get().expect("`admit_request` sets the limit of every request");
    let mut frames = request.into_body().into_data_stream();
    let mut bytes = Vec::new();
    while let Some(frame) = read_frame(master, agent, &mut frames).await? {
        bytes.extend_from_slice(&frame);
        if bytes.len() > limit_bytes {
            return Err(ApiError(StatusCode::PAYLOAD_TOO_LARGE, format!("the body exceeds {limit_bytes} bytes")));
        }
    }
    Ok(bytes)
}

/// Send heartbeats, as an agent
#[utoipa::path(
    post, path = "/api/agents/heartbeats", tag = "Internal", operation_id = "agent_heartbeats",
    request_body(content_type = "application/octet-stream"),
    responses((status = 200, description = "The body has ended"))
)]
pub async fn receive_heartbeats(master: Master, AgentAuth(agent): AgentAuth, body: Body) -> Result<(), ApiError> {
    let mut frames = body.into_data_stream();
    while read_frame(&master, &agent, &mut frames).await?.is_some() {}
    Ok(())
}

/// Upload a chunk of a log, as an agent
#[utoipa::path(
    post, path = "/api/output/{app}/{process}/{stream}/{start}", tag = "Internal", operation_id = "agent_output",
    params(("app" = String, Path), ("process" = u64, Path), ("stream" = LogStream, Path), ("start" = u64, Path)),
    request_body(content_type = "application/octet-stream"),
    responses((status = 200, description = "Stored"))
)]
pub async fn receive_output(
    master: Master,
    AgentAuth(agent): AgentAuth,
    Path((app, process, stream, start)): Path<(AppId, ProcessId, LogStream, u64)>,
    request: Request,
) -> Result<(), ApiError> {
    let bytes = read_body(&master, &agent, request).await?;
    let (file, keep_bytes) = master.read(|cluster| {
        let mut logs = cluster.apps.get(&app).into_iter().flat_map(|app| app.iter_logs());
        let log = logs.find(|log| log.process == process && log.agent == agent);
        let log =
            log.ok_or_else(|| ApiError::not_found(format!("{app} has no log of process {} on {agent}", process.0)))?;
        Ok((master.logs.get_log_path(&app, process, stream), log.keep_bytes))
    })?;
    logs::write_chunk(file, start, bytes.into(), keep_bytes)
        .await
        .map_err(|error| ApiError::storage_failure(error.into()))
}
