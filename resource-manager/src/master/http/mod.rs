//! The master's HTTP routes. Each handler parses its request, applies one event to the master's state, and responds.

mod activity;
mod admission;
mod agent_auth;
mod agent_streams;
mod agents;
mod apps;
mod body_limits;
pub(super) mod cookies;
mod drivers;
mod listings;
pub(super) mod logs;
mod openapi;
mod operator;
mod pools;
mod scheduler;
mod stdin;
mod tenants;

use super::runtime::{METRICS_CONTENT_TYPE, SharedState};
use super::state::Caller;
use crate::agent_protocol::VersionInfo;
use crate::web::{self, ApiError};
use axum::extract::{FromRequestParts, RawPathParams, State};
use axum::http::{header, request::Parts};
use axum::routing::post;
use axum::{Json, Router, response::IntoResponse};
use firesteel_protocol::api::Version;
use firesteel_protocol::{AppId, mesos};
use serde::de::DeserializeOwned;
use std::sync::Arc;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

pub(super) type Master = State<Arc<SharedState>>;

/// Combines the API's routes with `page_routes`, and applies admission control to both.
pub(super) fn build_router(shared: Arc<SharedState>, page_routes: Router<Arc<SharedState>>) -> Router {
    Router::from(build_api_router())
        .nest("/master", build_mesos_router().into())
        .merge(page_routes)
        .layer(axum::middleware::from_fn_with_state(shared.clone(), admission::admit_request))
        .with_state(shared)
}

/// Builds the API routes together with their OpenAPI description, so that the two cannot diverge.
fn build_api_router() -> OpenApiRouter<Arc<SharedState>> {
    OpenApiRouter::new()
        .routes(routes!(get_version))
        .routes(routes!(get_prometheus_metrics))
        .routes(routes!(openapi::get_document))
        .routes(routes!(listings::apps, apps::submit_app))
        .routes(routes!(apps::get_app, apps::kill_app))
        .routes(routes!(drivers::receive_heartbeat))
        .routes(routes!(activity::get_activity))
        .routes(routes!(activity::receive_report))
        .routes(routes!(logs::get_log))
        .routes(routes!(stdin::put_chunk))
        .routes(routes!(apps::has_program, apps::download_program, apps::upload_program))
        .routes(routes!(listings::agents, agents::register_agent))
        .routes(routes!(agents::receive_reports))
        .routes(routes!(agent_streams::receive_heartbeats))
        .routes(routes!(agent_streams::receive_output))
        .routes(routes!(stdin::get_chunk))
        .routes(routes!(agents::drain_agent))
        .routes(routes!(agents::remove_agent_record))
        .routes(routes!(agents::get_join_token, agents::rotate_join_token))
        .routes(routes!(pools::list_pools, pools::receive_pool_report))
        .routes(routes!(pools::remove_pool))
        .routes(routes!(listings::executors))
        .routes(routes!(listings::offers))
        .routes(routes!(listings::tasks))
        .routes(routes!(listings::tenants))
        .routes(routes!(tenants::add_tenant, tenants::update_tenant))
        .routes(routes!(tenants::rotate_token, tenants::revoke_token))
        .routes(routes!(operator::get_metrics_snapshot))
        .merge(build_mesos_router())
}

fn build_mesos_router() -> OpenApiRouter<Arc<SharedState>> {
    OpenApiRouter::new()
        .routes(routes!(check_health))
        .routes(routes!(operator::redirect_to_leader))
        .routes(routes!(operator::get_state))
        .routes(routes!(operator::handle_call))
        .routes(routes!(scheduler::handle_call))
        .route("/api/v1/", post(operator::handle_call))
        .route("/api/v1/operator", post(operator::handle_call))
}

/// Check that the master responds
#[utoipa::path(
    get, path = "/health", tag = "Master", operation_id = "health", security(()),
    responses((status = 200, description = "The master is running"))
)]
async fn check_health() {}

/// Get the versions of Firesteel and of the Mesos API that it serves
#[utoipa::path(
    get, path = "/version", tag = "Master", operation_id = "version", security(()),
    responses((status = 200, description = "The versions", body = Version))
)]
async fn get_version(master: Master) -> Json<Version> {
    let VersionInfo { firesteel_version, daemon_protocol } = VersionInfo::current();
    let host = master.endpoint.host();
    Json(Version { version: mesos::API_VERSION.into(), firesteel_version, daemon_protocol, host })
}

/// Get metrics for Prometheus
#[utoipa::path(
    get, path = "/metrics", tag = "Master", operation_id = "prometheus",
    responses((status = 200, description = "OpenMetrics text", body = String, content_type = "application/openmetrics-text"))
)]
async fn get_prometheus_metrics(master: Master, _: Caller) -> impl IntoResponse {
    ([(header::CONTENT_TYPE, METRICS_CONTENT_TYPE)], master.lock().encode_prometheus_metrics())
}

/// A handler that takes a `Caller` runs only if the request has a valid token.
impl FromRequestParts<Arc<SharedState>> for Caller {
    type Rejection = ApiError;

    async fn from_request_parts(request: &mut Parts, master: &Arc<SharedState>) -> Result<Self, ApiError> {
        // A browser sends its cookie automatically, so the cookie authenticates only read-only methods.
        let read_cookie = || cookies::read_cookie_token(master, &request.headers).filter(|_| request.method.is_safe());
        let caller = match web::extract_token(&request.headers) {
            Some(token) => master.read(|cluster| cluster.authenticator.identify_caller(Some(&token))),
            None => {
                let token = read_cookie();
                master.read(|cluster| cluster.authenticator.identify_user(token.as_ref()))
            }
        };
        let caller = caller.ok_or_else(ApiError::unauthorized)?;
        if !drivers::is_scheduling_path(request.uri.path()) && master.read(|cluster| cluster.is_revoked(&caller.tenant))
        {
            caller.require_unrestricted()?;
        }
        Ok(caller)
    }
}

/// An extractor that resolves the path's `{id}`, which is an app's id or a prefix of it.
pub(super) struct ResolvedAppId(pub AppId);

impl FromRequestParts<Arc<SharedState>> for ResolvedAppId {
    type Rejection = ApiError;

    async fn from_request_parts(request: &mut Parts, master: &Arc<SharedState>) -> Result<Self, ApiError> {
        let parameters = RawPathParams::from_request_parts(request, master).await.map_err(ApiError::bad_request)?;
        let (_, id_prefix) = parameters.iter().find(|(name, _)| *name == "id").expect("the route has an id");
        master.read(|cluster| cluster.resolve_app_id(id_prefix)).map(Self)
    }
}

/// Parses `body` as JSON regardless of the content type, because `curl -d` does not declare JSON.
fn parse_json_body<T: DeserializeOwned>(body: &[u8]) -> Result<T, ApiError> {
    serde_json::from_slice(body).map_err(|error| ApiError::bad_request(format!("the JSON body is not valid: {error}")))
}
