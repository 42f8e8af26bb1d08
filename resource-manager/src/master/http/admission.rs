//! Middleware that runs before every handler. It counts the connection against the limit of the token's owner, and
//! rejects an oversized body without reading it.

use super::Master;
use super::body_limits::{BodyLimit, apply_body_limit};
use super::cookies::read_cookie_token;
use crate::web::{self, ApiError, Connection, ConnectionOwner, ConnectionUsage, Peer};
use axum::Extension;
use axum::extract::{ConnectInfo, Request};
use axum::{middleware::Next, response::Response};
use std::sync::Arc;

pub async fn admit_request(
    master: Master,
    ConnectInfo(peer): ConnectInfo<Peer>,
    Extension(connection): Extension<Arc<Connection>>,
    mut request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let BodyLimit(limit_bytes) = apply_body_limit(&mut request);
    if let Some(owner) = identify_owner(&master, peer, &request) {
        connection.admit_request(owner, classify_usage(&request))?;
        web::check_declared_length(request.headers(), limit_bytes)?;
    }
    Ok(next.run(request).await)
}

fn identify_owner(master: &Master, peer: Peer, request: &Request) -> Option<ConnectionOwner> {
    let token = web::extract_token(request.headers()).or_else(|| read_cookie_token(master, request.headers()));
    master.read(|cluster| {
        let is_joining = request.uri().path() == "/api/agents" && !request.method().is_safe();
        if let Some(agent) = cluster.authenticator.identify_agent(token.as_ref()) {
            Some(ConnectionOwner::Agent(agent.to_string()))
        } else if is_joining && cluster.authenticator.authorize_join(token.as_ref()).is_ok() {
            Some(ConnectionOwner::Agent(peer.address.ip().to_string()))
        } else {
            cluster.authenticator.identify_caller(token.as_ref()).map(|caller| ConnectionOwner::Tenant(caller.tenant))
        }
    })
}

fn classify_usage(request: &Request) -> ConnectionUsage {
    let path = request.uri().path();
    let mut parameters = request.uri().query().unwrap_or_default().split('&');
    let is_stdin = path.ends_with("/stdin") || path.starts_with("/api/input/");
    if is_stdin || parameters.any(|parameter| ["follow=true", "wait=true"].contains(&parameter)) {
        ConnectionUsage::Follow(path.into())
    } else {
        ConnectionUsage::Call
    }
}
