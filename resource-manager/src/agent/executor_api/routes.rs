//! The agent's routes: the Mesos executor API, on loopback.

use super::session::ExecutorSession;
use crate::agent::AgentState;
use crate::agent_protocol::{AgentToMaster, ProcessId};
use crate::web::{self, ApiError, Connection, ConnectionOwner, ConnectionUsage, MAX_CALL_BYTES, Peer};
use axum::Router;
use axum::extract::{ConnectInfo, DefaultBodyLimit, FromRequestParts, State};
use axum::http::{HeaderMap, StatusCode, request::Parts};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use bytes::Bytes;
use firesteel_protocol::mesos::executor::{Acknowledged, Call, Envelope, Environment, Event};
use firesteel_protocol::mesos::{Source, TaskState, TaskStatus};
use firesteel_protocol::recordio;
use std::{sync::Arc, time::Duration};

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(30 * 60);

type AgentExtractor = State<Arc<AgentState>>;

pub fn build_router(agent: Arc<AgentState>) -> Router {
    Router::new()
        .route("/health", get(async || ()))
        .route(Environment::PATH, post(handle_executor_call))
        .layer(DefaultBodyLimit::max(MAX_CALL_BYTES))
        .with_state(agent)
}

/// The process of the authenticated executor. It can be `None` only under `--no-auth`.
struct ExecutorAuth(Option<ProcessId>);

impl FromRequestParts<Arc<AgentState>> for ExecutorAuth {
    type Rejection = ApiError;

    async fn from_request_parts(request: &mut Parts, agent: &Arc<AgentState>) -> Result<Self, ApiError> {
        let token = web::extract_token(&request.headers);
        let root_pid = match (&token, request.extensions.get::<ConnectInfo<Peer>>(), agent.supervisor.lock().as_ref()) {
            (None, Some(ConnectInfo(Peer { address: peer, .. })), Some(supervisor)) if !agent.no_auth => {
                agent.socket_owners.find_root_pid(supervisor.pid, *peer, agent.registration.endpoint)
            }
            _ => None,
        };
        let processes = agent.processes.lock();
        let caller = processes.iter().find(|(_, process)| {
            process.executor.as_ref().is_some_and(|session| {
                session.environment.token == token || root_pid.is_some() && root_pid == process.pid
            })
        });
        if caller.is_none() && !agent.no_auth {
            return Err(ApiError(
                StatusCode::UNAUTHORIZED,
                "send MESOS_EXECUTOR_AUTHENTICATION_TOKEN as a Bearer token".into(),
            ));
        }
        let tenant = caller.map(|(_, process)| process.tenant.clone()).unwrap_or_default();
        let connection = request.extensions.get::<Arc<Connection>>().expect("`web::serve` adds it to every request");
        connection.admit_request(ConnectionOwner::Tenant(tenant), ConnectionUsage::Call)?;
        web::check_declared_length(&request.headers, MAX_CALL_BYTES)?;
        Ok(Self(caller.map(|(id, _)| *id)))
    }
}

async fn handle_executor_call(
    agent: AgentExtractor,
    ExecutorAuth(caller_id): ExecutorAuth,
    headers: HeaderMap,
    body: Bytes,
) -> Result<Response, ApiError> {
    let Envelope { framework_id, executor_id, call } = web::parse_mesos_call(&headers, &body)?;
    let mut processes = agent.processes.lock();
    let mut executors = processes.iter_mut().filter_map(|(id, process)| Some((*id, process.executor.as_mut()?)));
    let matching_executor = executors.find(|(id, session)| {
        let has_requested_ids =
            (&session.environment.framework_id, &session.environment.executor_id) == (&framework_id, &executor_id);
        has_requested_ids && caller_id.is_none_or(|caller_id| caller_id == *id)
    });
    let (id, session) = matching_executor
        .ok_or_else(|| ApiError::bad_request(format!("{framework_id} has no executor {executor_id} here")))?;

    match call {
        Call::Subscribe { subscribe } => {
            let events = session.subscribe();
            for update in subscribe.into_iter().flat_map(|subscribe| subscribe.unacknowledged_updates) {
                handle_status_update(&agent, id, session, update.status)?;
            }
            return Ok(web::create_event_stream(futures_util::stream::unfold(events, async |mut events| {
                let event =
                    tokio::time::timeout(HEARTBEAT_INTERVAL, events.recv()).await.unwrap_or(Some(Event::Heartbeat))?;
                Some((recordio::encode(&event), events))
            })));
        }
        _ if !session.is_subscribed() => return Err(ApiError::forbidden("subscribe first")),
        Call::Update { update } => handle_status_update(&agent, id, session, update.status)?,
        Call::Message { message } => agent.send_report(AgentToMaster::ExecutorMessage(id, message.data)),
        Call::Heartbeat => {}
    }
    Ok(StatusCode::ACCEPTED.into_response())
}

fn handle_status_update(
    agent: &AgentState,
    id: ProcessId,
    session: &mut ExecutorSession,
    status: TaskStatus,
) -> Result<(), ApiError> {
    let is_valid = status.source == Some(Source::Executor) && status.state != TaskState::Staging;
    let Some(uuid) = status.uuid.clone().filter(|uuid| is_valid && uuid.0.len() == 16) else {
        return Err(ApiError::bad_request(
            "an update needs a 16-byte uuid, SOURCE_EXECUTOR, and a state past TASK_STAGING",
        ));
    };
    session.deliver_event(Event::Acknowledged { acknowledged: Acknowledged { task_id: status.task_id.clone(), uuid } });
    agent.send_report(AgentToMaster::StatusUpdate(id, Box::new(status)));
    Ok(())
}
