//! Relays an app's stdin from its submitter to its driver's agent, one chunk at a time.
//!
//! The master does not store the input. The submitter retains each chunk until the agent has acknowledged it, and both
//! retry their requests after a restart of the master.

use super::agent_auth::AgentAuth;
use super::{Master, ResolvedAppId};
use crate::agent_protocol::{ProcessId, StdinSource, TerminationReason};
use crate::master::runtime::StdinRelay;
use crate::master::state::Caller;
use crate::web::ApiError;
use axum::Json;
use axum::extract::{Path, Query};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use firesteel_protocol::AppId;
use firesteel_protocol::api::{StdinChunk, StdinPosition};
use std::{mem::DropGuard, time::Duration};
use tokio::{sync::watch, time::timeout};

/// A driver that has read a part of its stdin is killed if the submitter makes no request for this long.
const SUBMITTER_TIMEOUT: Duration = Duration::from_secs(600);

/// Send a chunk of an app's stdin
#[utoipa::path(
    put, path = "/api/apps/{id}/stdin", tag = "Apps", operation_id = "stdin",
    params(("id" = String, Path, description = "The app's id, or a prefix of it"), StdinChunk),
    request_body(content_type = "application/octet-stream"),
    responses((status = 200, description = "The position to send next, once the chunk is written to the driver's stdin", body = StdinPosition))
)]
pub async fn put_chunk(
    master: Master,
    caller: Caller,
    Query(StdinChunk { attempt, offset, end }): Query<StdinChunk>,
    ResolvedAppId(id): ResolvedAppId,
    bytes: Bytes,
) -> Result<Json<StdinPosition>, ApiError> {
    master.read(|cluster| cluster.get_authorized_app(&caller, &id).map(drop))?;
    let (relay, mut app_changes) =
        master.lock().get_app_channels(&id).map(|channels| (channels.stdin.clone(), channels.committed.subscribe()))?;
    let start = StdinPosition { attempt: attempt.unwrap_or(1), offset };
    let next_position = StdinPosition { offset: offset.saturating_add(bytes.len() as u64), ..start };
    let mut relay_changes = relay.subscribe();
    let mut chunk_guard = None;
    loop {
        let current_attempt = get_current_attempt(&master, &id)?;
        if current_attempt != start.attempt {
            return Ok(Json(StdinPosition { attempt: current_attempt, offset: 0 }));
        }
        let acknowledged_offset = relay_changes.borrow_and_update().get_acknowledged_offset(start.attempt);
        if let Some(expected) = acknowledged_offset.filter(|expected| *expected < offset) {
            let message =
                format!("the chunk starts at offset {offset}, but {id} has {expected} bytes; send from there");
            return Err(ApiError(StatusCode::CONFLICT, message));
        }
        if chunk_guard.is_none() {
            chunk_guard = Some(publish_chunk(&relay, start, bytes.clone(), end.then_some(next_position.offset)));
        }
        if bytes.is_empty() || acknowledged_offset >= Some(next_position.offset) {
            return Ok(Json(next_position));
        }
        tokio::select! {
            _ = relay_changes.changed() => {}
            _ = app_changes.changed() => {}
        }
    }
}

/// Makes `bytes` available to the agent until the returned guard is dropped.
fn publish_chunk(
    relay: &watch::Sender<StdinRelay>,
    start: StdinPosition,
    bytes: Bytes,
    total_bytes: Option<u64>,
) -> DropGuard<(), impl FnOnce(())> {
    // A retried request may overlap the original one, so a guard removes the chunk only if that is its own buffer.
    let address = bytes.as_ptr().addr();
    relay.send_modify(|relay| {
        relay.total_bytes = total_bytes.or(relay.total_bytes);
        if !bytes.is_empty() {
            relay.chunk = Some((start, bytes));
        }
    });
    DropGuard::new((), move |()| {
        relay.send_modify(|relay| drop(relay.chunk.take_if(|(_, bytes)| bytes.as_ptr().addr() == address)))
    })
}

fn get_current_attempt(master: &Master, id: &AppId) -> Result<usize, ApiError> {
    master.read(|cluster| {
        let app = cluster.get_app(id)?;
        if app.state.has_ended() {
            Err(ApiError(StatusCode::GONE, format!("{id} has ended, and reads no more input")))
        } else if app.program.as_ref().is_some_and(|program| program.stdin == Some(StdinSource::Stream)) {
            Ok(app.attempts.len().max(1))
        } else {
            Err(ApiError::bad_request(format!(
                "{id} does not read a stdin stream; submit it with \"stream_stdin\": true"
            )))
        }
    })
}

/// Wait for a chunk of a driver's stdin, as an agent
#[utoipa::path(
    get, path = "/api/input/{app}/{process}/{offset}", tag = "Internal", operation_id = "agent_input",
    params(("app" = String, Path), ("process" = u64, Path), ("offset" = u64, Path)),
    responses(
        (status = 200, description = "The bytes from that offset", content_type = "application/octet-stream"),
        (status = 204, description = "The input ends at that offset")
    )
)]
pub async fn get_chunk(
    master: Master,
    AgentAuth(agent): AgentAuth,
    Path((id, process, offset)): Path<(AppId, ProcessId, u64)>,
) -> Result<Response, ApiError> {
    let attempt = master.read(|cluster| {
        let app = cluster.get_app(&id)?;
        let latest_attempt = app
            .attempts
            .last()
            .filter(|latest_attempt| latest_attempt.process == process && latest_attempt.agent == agent);
        latest_attempt.ok_or_else(|| {
            ApiError::not_found(format!("process {} on {agent} is not the latest driver of {id}", process.0))
        })?;
        Ok(app.attempts.len())
    })?;
    let relay = master.lock().get_app_channels(&id)?.stdin.clone();
    let requested = StdinPosition { attempt, offset };
    relay.send_modify(|relay| relay.acknowledged = relay.acknowledged.max(Some(requested)));
    let mut changes = relay.subscribe();
    loop {
        {
            let relay = changes.borrow_and_update();
            if let Some(bytes) = relay.get_bytes_at(requested) {
                return Ok(bytes.into_response());
            } else if relay.total_bytes.is_some_and(|total| total <= offset) {
                return Ok(StatusCode::NO_CONTENT.into_response());
            }
        }
        // The driver is killed instead of being sent end-of-file, which would make truncated input look complete.
        if timeout(SUBMITTER_TIMEOUT, changes.changed()).await.is_err() && offset > 0 {
            let reason = format!("its submitter has sent nothing for 10 minutes, after {offset} bytes");
            master.apply_event(|cluster| cluster.kill_process(process, TerminationReason::StdinLost(reason), None));
        }
    }
}
