//! `POST /api/v1/scheduler`: the Mesos scheduler API.

use super::Master;
use crate::master::state::{Caller, HEARTBEAT_INTERVAL, StreamId};
use crate::web::{self, ApiError};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use firesteel_protocol::mesos::scheduler::{self, Call, Envelope, Event, STREAM_ID_HEADER, Subscribe};
use firesteel_protocol::mesos::validation::validate_operation;
use firesteel_protocol::recordio;
use futures_util::StreamExt;
use uuid::Uuid;

/// The Mesos scheduler API
#[utoipa::path(
    post, path = scheduler::PATH, tag = "Mesos", operation_id = "scheduler",
    request_body = Object,
    responses((status = 200, description = "For SUBSCRIBE, a stream of events"), (status = 202, description = "Accepted"))
)]
pub async fn handle_call(
    master: Master,
    caller: Caller,
    headers: HeaderMap,
    body: Bytes,
) -> Result<Response, ApiError> {
    let Envelope { call, framework_id } = web::parse_mesos_call(&headers, &body)?;
    let stream_id = web::get_header_text(&headers, STREAM_ID_HEADER);
    if let Call::Accept { accept } = &call {
        accept.operations.iter().try_for_each(validate_operation).map_err(ApiError::bad_request)?;
    }
    let Call::Subscribe { subscribe } = call else {
        let id = framework_id.ok_or_else(|| ApiError::bad_request("the call has no framework_id"))?;
        let status = if matches!(call, Call::UpdateFramework { .. }) { StatusCode::OK } else { StatusCode::ACCEPTED };
        let requires_commit = matches!(call, Call::UpdateFramework { .. } | Call::Teardown);
        let app = master.read(|cluster| Some(cluster.frameworks.get(&id).filter(|_| requires_commit)?.app.clone()));
        let stream = stream_id.and_then(|text| Uuid::try_parse(text).ok()).map(|uuid| StreamId(uuid.as_u128()));
        master.apply_event(|cluster| cluster.handle_scheduler_call(&caller, &id, stream, call))?;
        if let Some(app) = app {
            master.read(|cluster| cluster.require_committed(&app))?;
        }
        return Ok(status.into_response());
    };

    if framework_id != subscribe.framework_info.id {
        return Err(ApiError::bad_request("framework_id and framework_info.id must be the same, or both absent"));
    }
    let accepts_json = |accept: &str| {
        ["application/json", "application/*", "*/*"].iter().any(|media_type| accept.contains(media_type))
    };
    if !web::get_header_text(&headers, header::ACCEPT.as_str()).is_none_or(accepts_json) {
        return Err(ApiError(
            StatusCode::NOT_ACCEPTABLE,
            "events are sent as application/json; allow that in the Accept header".into(),
        ));
    }
    if stream_id.is_some() {
        return Err(ApiError::bad_request("SUBSCRIBE must not carry a Mesos-Stream-Id"));
    }
    // A framework that resubscribes after a master restart will reconcile its tasks, which are unknown until their
    // agents have reregistered.
    if framework_id.is_some() {
        master.wait_until_recovered().await;
    }
    Ok(open_stream(master, &caller, *subscribe).await)
}

async fn open_stream(master: Master, caller: &Caller, subscribe: Subscribe) -> Response {
    let holds_leases = subscribe.framework_info.holds_leases();
    let mut stream = master.subscribe_framework(caller, subscribe);
    let header = [(STREAM_ID_HEADER, Uuid::from_u128(stream.id.0).to_string())];
    // SUBSCRIBED may be waiting for a commit, and it must be the first event, before any heartbeat.
    let first_record = stream.receiver.recv().await.map(|event| recordio::encode(&event));
    let records = futures_util::stream::unfold((stream, false), move |(mut stream, in_burst)| async move {
        let events = &mut stream.receiver;
        // Some clients process an event only when the next one arrives, so each burst of events ends with a
        // heartbeat.
        let event = if in_burst && events.is_empty() && !events.is_closed() {
            Event::Heartbeat
        } else {
            tokio::time::timeout(HEARTBEAT_INTERVAL, events.recv()).await.unwrap_or(Some(Event::Heartbeat))?
        };
        Some((recordio::encode(&event), (stream, !holds_leases && event != Event::Heartbeat)))
    });
    (header, web::create_event_stream(futures_util::stream::iter(first_record).chain(records))).into_response()
}
