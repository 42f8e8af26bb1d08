//! Routes under `/api/tenants`.

use super::{Master, parse_json_body};
use crate::master::state::{ADMINISTRATOR, Caller};
use crate::master::write_private_file;
use crate::web::ApiError;
use axum::Json;
use axum::extract::Path;
use axum::http::StatusCode;
use bytes::Bytes;
use firesteel_protocol::Token;
use firesteel_protocol::api::{TenantSettings, TenantToken};

/// Add a tenant
#[utoipa::path(
    post, path = "/api/tenants/{name}", tag = "Tenants", operation_id = "add_tenant",
    params(("name" = String, Path)), request_body = TenantSettings,
    responses((status = 201, description = "The tenant's token", body = TenantToken))
)]
pub async fn add_tenant(
    master: Master,
    caller: Caller,
    Path(name): Path<String>,
    body: Bytes,
) -> Result<(StatusCode, Json<TenantToken>), ApiError> {
    caller.require_administrator("add tenants")?;
    let settings = parse_json_body(&body)?;
    let token = master.endpoint.issue_token(&Token::random());
    master.set_tenant(&name, settings, Some(token.clone()))?;
    Ok((StatusCode::CREATED, Json(TenantToken { name, token })))
}

/// Replace a tenant's settings
#[utoipa::path(
    put, path = "/api/tenants/{name}", tag = "Tenants", operation_id = "set_tenant",
    params(("name" = String, Path)), request_body = TenantSettings,
    responses((status = 200, description = "Stored"))
)]
pub async fn update_tenant(
    master: Master,
    caller: Caller,
    Path(name): Path<String>,
    body: Bytes,
) -> Result<(), ApiError> {
    caller.require_administrator("change tenants")?;
    let settings = parse_json_body(&body)?;
    master.set_tenant(&name, settings, None)
}

/// Replace a tenant's token
#[utoipa::path(
    post, path = "/api/tenants/{name}/token", tag = "Tenants", operation_id = "new_token",
    params(("name" = String, Path)),
    responses((status = 200, description = "The new token", body = TenantToken))
)]
pub async fn rotate_token(
    master: Master,
    caller: Caller,
    Path(name): Path<String>,
) -> Result<Json<TenantToken>, ApiError> {
    caller.require_administrator("issue tokens")?;
    let token = master.endpoint.issue_token(&Token::random());
    if name == ADMINISTRATOR {
        let to_write_error =
            |error| ApiError(StatusCode::INTERNAL_SERVER_ERROR, format!("cannot write the new token: {error}"));
        write_private_file(&master.home, &master.home.token_file(), token.reveal()).map_err(to_write_error)?;
        master.apply_event(|cluster| cluster.authenticator.set_administrator_token(&token));
    } else {
        master.commit_proposal(|cluster| cluster.propose_token(&name, Some(&token)))?;
    }
    Ok(Json(TenantToken { name, token }))
}

/// Revoke a tenant's token
#[utoipa::path(
    delete, path = "/api/tenants/{name}/token", tag = "Tenants", operation_id = "revoke_token",
    params(("name" = String, Path)),
    responses((status = 200, description = "Revoked"))
)]
pub async fn revoke_token(master: Master, caller: Caller, Path(name): Path<String>) -> Result<(), ApiError> {
    caller.require_administrator("revoke tokens")?;
    if name == ADMINISTRATOR {
        return Err(ApiError::bad_request(
            "the administrator always has a token; replace it with `firesteel tenant token admin`",
        ));
    }
    master.commit_proposal(|cluster| cluster.propose_token(&name, None))
}
