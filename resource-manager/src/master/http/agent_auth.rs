//! The extractors that authenticate agents.

use crate::master::runtime::SharedState;
use crate::web::{self, ApiError};
use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use firesteel_protocol::AgentId;
use std::sync::Arc;

/// An extractor that requires the join token or the administrator's token.
pub struct JoinAuth;

/// An extractor that authenticates a registered agent. An agent that was marked as lost gets 401, which makes it
/// register again.
pub struct AgentAuth(pub AgentId);

impl FromRequestParts<Arc<SharedState>> for JoinAuth {
    type Rejection = ApiError;

    async fn from_request_parts(request: &mut Parts, master: &Arc<SharedState>) -> Result<Self, ApiError> {
        master
            .read(|cluster| cluster.authenticator.authorize_join(web::extract_token(&request.headers).as_ref()))
            .map(|()| Self)
    }
}

impl FromRequestParts<Arc<SharedState>> for AgentAuth {
    type Rejection = ApiError;

    async fn from_request_parts(request: &mut Parts, master: &Arc<SharedState>) -> Result<Self, ApiError> {
        let token = web::extract_token(&request.headers);
        master
            .read(|cluster| cluster.authenticator.identify_agent(token.as_ref()))
            .map(Self)
            .ok_or_else(ApiError::unauthorized)
    }
}
