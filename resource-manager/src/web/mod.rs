//! The code that the HTTP servers of the master and the agent share.

mod connection_table;
mod connections;

pub use connection_table::{ConnectionOwner, ConnectionUsage};
pub use connections::{Connection, Peer};

use crate::logs;
use anyhow::Context;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json, Router};
use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use firesteel_protocol::{Size, Token, api::ErrorBody};
use futures_util::Stream;
use serde::de::DeserializeOwned;
use serde_json::Value;
use std::{convert::Infallible, io};
use std::{net::IpAddr, sync::Arc};
use tokio::net::TcpListener;

/// The size limit of a Mesos call. It is large because frameworks send code and results inside calls.
pub const MAX_CALL_BYTES: usize = 128 << 20;

/// An error response, with its status code and message.
#[derive(Debug)]
pub struct ApiError(pub StatusCode, pub String);

impl ApiError {
    pub fn bad_request(message: impl ToString) -> Self {
        Self(StatusCode::BAD_REQUEST, message.to_string())
    }

    pub fn forbidden(message: impl ToString) -> Self {
        Self(StatusCode::FORBIDDEN, message.to_string())
    }

    pub fn not_found(message: impl ToString) -> Self {
        Self(StatusCode::NOT_FOUND, message.to_string())
    }

    /// Returns 507, or 500 if `error` is an I/O error that free space would not resolve.
    pub fn storage_failure(error: anyhow::Error) -> Self {
        if error.downcast_ref().is_some_and(|io_error| !logs::is_disk_full(io_error)) {
            let message = format!("nothing changed: {error:#}; check the master's state directory");
            return Self(StatusCode::INTERNAL_SERVER_ERROR, message);
        }
        Self(
            StatusCode::INSUFFICIENT_STORAGE,
            format!("nothing changed: {error:#}; free some space on the master's disk"),
        )
    }

    pub fn unauthorized() -> Self {
        let hint = "send the token that `firesteel token` prints, as `Authorization: Bearer TOKEN`; \
                      in a browser, open /?token=TOKEN";
        Self(StatusCode::UNAUTHORIZED, hint.into())
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let challenge = (self.0 == StatusCode::UNAUTHORIZED).then_some([(header::WWW_AUTHENTICATE, "Bearer")]);
        (self.0, challenge, Json(ErrorBody { error: self.1 })).into_response()
    }
}

pub async fn bind_listener(address: IpAddr, port: u16) -> anyhow::Result<TcpListener> {
    match TcpListener::bind((address, port)).await {
        Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
            anyhow::bail!("port {port} is in use; stop what is listening there, or choose another with --port")
        }
        Err(error) if error.kind() == io::ErrorKind::AddrNotAvailable => {
            anyhow::bail!(
                "this host has no address {address}; give one of its own with --bind, and the other with --advertise"
            )
        }
        result => result.with_context(|| format!("cannot listen on port {port}; choose another with --port")),
    }
}

/// Serves `routes` on `listener`. If `tls` is set, only loopback clients may use plain HTTP.
pub async fn serve_routes(
    listener: TcpListener,
    tls: Option<Arc<rustls::ServerConfig>>,
    routes: Router,
    no_auth: bool,
) {
    let routes = routes
        .layer(middleware::from_fn_with_state(no_auth, reject_cross_origin_requests))
        .layer(middleware::from_fn(convert_rejections_to_json));
    connections::accept_connections(listener, tls.map(Into::into), routes).await;
}

/// Rejects a request whose `Content-Length` exceeds `limit_bytes`, before its body is read.
pub fn check_declared_length(headers: &HeaderMap, limit_bytes: usize) -> Result<(), ApiError> {
    let declared_length =
        get_header_text(headers, header::CONTENT_LENGTH.as_str()).and_then(|length| length.parse::<u64>().ok());
    let Some(length) = declared_length.filter(|length| *length > limit_bytes as u64) else { return Ok(()) };
    let limit = Size(limit_bytes as u64);
    let hint = "put large data on s3:// or a shared disk, and pass its path";
    Err(ApiError(
        StatusCode::PAYLOAD_TOO_LARGE,
        format!("the body has {length} bytes, and the limit is {limit}; {hint}"),
    ))
}

/// Converts axum's plain-text rejections, as of an unknown path or an invalid query, to the JSON form of `ApiError`.
async fn convert_rejections_to_json(request: Request, next: Next) -> Response {
    let request_line = format!("{} {}", request.method(), request.uri().path());
    let response = next.run(request).await;
    let is_plain_text = get_header_text(response.headers(), header::CONTENT_TYPE.as_str())
        .is_none_or(|content_type| content_type.starts_with("text/plain"));
    if !(response.status().is_client_error() && is_plain_text) {
        return response;
    }
    let (status, body) =
        (response.status(), axum::body::to_bytes(response.into_body(), 4096).await.unwrap_or_default());
    let message = if body.is_empty() { status.to_string() } else { String::from_utf8_lossy(&body).into() };
    ApiError(status, format!("{request_line}: {message}")).into_response()
}

/// Rejects cross-origin requests. Binding to loopback excludes other hosts, but not a page in the user's browser.
async fn reject_cross_origin_requests(
    State(no_auth): State<bool>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let host = get_header_text(request.headers(), header::HOST.as_str()).unwrap_or("localhost");
    let is_same_origin = |origin: &str| origin.split_once("://").is_some_and(|(_, origin_host)| origin_host == host);
    if !get_header_text(request.headers(), header::ORIGIN.as_str()).is_none_or(is_same_origin) {
        return Err(ApiError::forbidden("requests from other sites' pages are refused"));
    }
    // With DNS rebinding, a page resolves its own name to loopback and passes the origin check. Only a token stops
    // that, so under `no_auth` the host must be `localhost` or an IP address.
    let name = host.rsplit_once(':').map_or(host, |(name, _)| name).trim_matches(['[', ']']);
    let is_localhost_or_address = name.eq_ignore_ascii_case("localhost") || name.parse::<IpAddr>().is_ok();
    if no_auth && !is_localhost_or_address {
        return Err(ApiError::forbidden("under --no-auth, call this server as localhost or by its address"));
    }
    Ok(next.run(request).await)
}

pub fn get_header_text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

/// Returns the Bearer token in `headers`, or the password of HTTP Basic authentication.
pub fn extract_token(headers: &HeaderMap) -> Option<Token> {
    let (scheme, credentials) = get_header_text(headers, header::AUTHORIZATION.as_str())?.split_once(' ')?;
    if !scheme.eq_ignore_ascii_case("basic") {
        return Some(credentials.to_string().into());
    }
    let pair = String::from_utf8(BASE64_STANDARD.decode(credentials.trim()).ok()?).ok()?;
    Some(pair.split_once(':')?.1.to_string().into())
}

/// Parses `body` as a call to one of the Mesos APIs, in which a `null` field is treated as absent.
pub fn parse_mesos_call<T: DeserializeOwned>(headers: &HeaderMap, body: &[u8]) -> Result<T, ApiError> {
    let hint = "send Content-Type: application/json";
    let content_type =
        get_header_text(headers, header::CONTENT_TYPE.as_str()).ok_or_else(|| ApiError::bad_request(hint))?;
    if !content_type.to_ascii_lowercase().starts_with("application/json") {
        return Err(ApiError(StatusCode::UNSUPPORTED_MEDIA_TYPE, hint.into()));
    }
    let convert_error = |error| ApiError::bad_request(format!("the call is not valid: {error}"));
    if memchr::memmem::find(body, b"null").is_none() {
        return serde_json::from_slice(body).map_err(convert_error);
    }
    let mut call: Value = serde_json::from_slice(body).map_err(convert_error)?;
    drop_nulls(&mut call);
    serde_json::from_value(call).map_err(convert_error)
}

/// Recursively removes every `null` field, because Mesos treats `null` as absent.
fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => fields.retain(|_, field| {
            drop_nulls(field);
            !field.is_null()
        }),
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}

/// Returns a response that sends each of `records` immediately, as one chunk.
pub fn create_event_stream(records: impl Stream<Item = Bytes> + Send + 'static) -> Response {
    let body = Body::from_stream(futures_util::StreamExt::map(records, Ok::<_, Infallible>));
    ([(header::CONTENT_TYPE, "application/json")], Extension(connections::Subscription), body).into_response()
}
