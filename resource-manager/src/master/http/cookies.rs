//! The cookie that holds the token of a browser that has signed in to the status page.

use crate::master::runtime::SharedState;
use crate::web;
use axum::http::{HeaderMap, header};
use firesteel_protocol::Token;

/// Browsers share cookies among all ports of a host, so the cookie's name includes the master's port.
pub fn get_cookie_name(master: &SharedState) -> String {
    format!("firesteel-{}", master.endpoint.address.port())
}

pub fn read_cookie_token(master: &SharedState, headers: &HeaderMap) -> Option<Token> {
    let mut cookies = web::get_header_text(headers, header::COOKIE.as_str())?
        .split(';')
        .filter_map(|pair| pair.trim().split_once('='));
    cookies.find(|(name, _)| *name == get_cookie_name(master)).map(|(_, value)| value.to_string().into())
}
