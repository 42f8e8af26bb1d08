//! Authenticates status page requests, and signs browsers in and out.

use super::layout;
use super::request::{PageRequest, QUERY_FIELD};
use crate::master::http::Master;
use crate::master::http::cookies::{get_cookie_name, read_cookie_token};
use crate::master::runtime::SharedState;
use crate::web;
use axum::extract::{ConnectInfo, FromRequestParts};
use axum::http::{Extensions, header, request::Parts};
use axum::response::{IntoResponse, Redirect, Response};
use firesteel_protocol::{Token, api};
use std::{collections::BTreeMap, sync::Arc};

/// The script sends this header when it refreshes, and the response then omits the style sheet and the script.
const REFRESH_HEADER: &str = "firesteel-refresh";

impl FromRequestParts<Arc<SharedState>> for PageRequest {
    type Rejection = Response;

    async fn from_request_parts(request: &mut Parts, master: &Arc<SharedState>) -> Result<Self, Response> {
        let identify = |token: Option<&Token>| master.read(|cluster| cluster.authenticator.identify_user(token));
        let mut query: BTreeMap<String, String> =
            serde_urlencoded::from_str(request.uri.query().unwrap_or_default()).unwrap_or_default();
        let query_token = query.remove("token").map(Token::from);
        let is_refresh = request.headers.contains_key(REFRESH_HEADER);
        let has_query_token = query_token.is_some();
        if let Some(view_query) = query.remove(QUERY_FIELD) {
            query = serde_urlencoded::from_str(&view_query).unwrap_or_default();
        }
        let is_valid_cookie_value =
            |token: &Token| token.reveal().bytes().all(|byte| byte.is_ascii_graphic() && byte != b';');
        let sign_in_token = query_token.filter(|token| is_valid_cookie_value(token) && identify(Some(token)).is_some());
        // Browsers send `Origin` with a form, and `web::serve` has already rejected every other origin than the
        // master's.
        let is_cookie_allowed = request.method.is_safe() || request.headers.contains_key(header::ORIGIN);
        let cookie = || read_cookie_token(master, &request.headers).filter(|_| is_cookie_allowed);
        let token = sign_in_token.clone().or_else(|| web::extract_token(&request.headers)).or_else(cookie);
        let caller = identify(token.as_ref()).filter(|_| sign_in_token.is_some() || !has_query_token);
        let caller = caller
            .ok_or_else(|| layout::render_sign_in_page(request.uri.path(), &query, has_query_token, is_refresh))?;
        let can_sign_out = !master.read(|cluster| cluster.authenticator.no_auth);
        let page_request = Self {
            caller,
            path: request.uri.path().into(),
            query,
            is_refresh,
            can_sign_out,
            now: api::now(),
            master_address: master.endpoint.local_address(),
        };
        let Some(token) = sign_in_token else { return Ok(page_request) };
        let cookie = format_cookie(master, &request.extensions, token.reveal());
        Err(([(header::SET_COOKIE, cookie)], Redirect::to(&page_request.build_url(&[]))).into_response())
    }
}

fn format_cookie(master: &SharedState, extensions: &Extensions, value: &str) -> String {
    let is_encrypted = extensions.get::<ConnectInfo<web::Peer>>().is_some_and(|peer| peer.is_encrypted);
    let secure = if is_encrypted { "; Secure" } else { "" };
    format!("{}={value}; Path=/; HttpOnly; SameSite=Strict{secure}", get_cookie_name(master))
}

/// Deletes the cookie. It needs no valid token, so that a revoked one can be removed too.
pub async fn sign_out(master: Master, extensions: Extensions) -> impl IntoResponse {
    let cookie = format!("{}; Max-Age=0", format_cookie(&master, &extensions, ""));
    ([(header::SET_COOKIE, cookie)], Redirect::to("/"))
}
