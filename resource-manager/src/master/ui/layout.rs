//! The layout that all views share: the HTML document, the navigation bar, and the sign-in form.

use super::request::{PageRequest, QUERY_FIELD};
use crate::web::ApiError;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use maud::{DOCTYPE, Html, html};
use std::collections::BTreeMap;

const SECTIONS: [(&str, &str); 5] =
    [("Cluster", "/"), ("Apps", "/apps"), ("Offers", "/offers"), ("Tasks", "/tasks"), ("Agents", "/agents")];
const LOGO_PATH: &str = "M12 1l2.6 8.4L23 12l-8.4 2.6L12 23l-2.6-8.4L1 12l8.4-2.6z";

pub fn render_page(request: &PageRequest, title: &str, content: Html) -> Response {
    let is_current_section = |path: &str| request.path.split('/').nth(1) == path.split('/').nth(1);
    let navigation_bar = html! {
        nav aria-label="Sections" {
            @for (name, path) in SECTIONS { a href=(path) aria-current=[is_current_section(path).then_some("page")] { (name) } }
        }
        div.row {
            span.tenant title="Signed in as" { (request.caller.tenant) }
            @if request.can_sign_out { form #sign-out method="post" action="/sign-out" { button { "Sign out" } } }
        }
    };
    render_document(title, navigation_bar, content, request.is_refresh)
}

pub fn render_error_page(request: &PageRequest, ApiError(status, message): ApiError) -> Response {
    let title = status.canonical_reason().unwrap_or_default();
    let content =
        html! { section.card.standalone { h1 { (title) } p { (message) } p { a href="/apps" { "See all apps" } } } };
    (status, render_page(request, title, content)).into_response()
}

/// Renders the sign-in form. After a successful sign-in the browser is redirected to `path` with `query`.
pub fn render_sign_in_page(
    path: &str,
    query: &BTreeMap<String, String>,
    is_token_rejected: bool,
    is_refresh: bool,
) -> Response {
    let view_query = serde_urlencoded::to_string(query).expect("a map of strings is a valid query");
    let form = html! {
        form.card.standalone #sign-in action=(path.strip_suffix("/kill").unwrap_or(path)) {
            input type="hidden" name=(QUERY_FIELD) value=(view_query);
            h1 { "Sign in" }
            p { "Open the link that " code { "firesteel ui" } " prints, or paste a token here." }
            @if is_token_rejected { p.error-text role="alert" { "This cluster does not know that token as a tenant's or the administrator's." } }
            div.row {
                input name="token" type="password" aria-label="Token" placeholder="Token" required autofocus;
                button.primary { "Sign in" }
            }
        }
    };
    (StatusCode::UNAUTHORIZED, render_document("Sign in", html! {}, form, is_refresh)).into_response()
}

fn render_document(title: &str, navigation_bar: Html, content: Html, is_refresh: bool) -> Response {
    let nonce = uuid::Uuid::new_v4().simple().to_string();
    let icon = format!(
        "data:image/svg+xml,<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 24 24'><path fill='%23e8590c' d='{LOGO_PATH}'/></svg>"
    );
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                title { (title) " · Firesteel" }
                @if !is_refresh {
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    link rel="icon" href=(icon);
                    style { (Html::from_already_escaped_const(include_str!("page.css"))) }
                    script nonce=(nonce) { (Html::from_already_escaped_const(include_str!("page.js"))) }
                }
            }
            body {
                a.skip href="#view" { "Skip to the content" }
                header { div.bar {
                    a.brand href="/" { svg viewBox="0 0 24 24" aria-hidden="true" { path d=(LOGO_PATH) {} } "Firesteel" }
                    div #sections { (navigation_bar) }
                    span #offline role="status" hidden { "The master is not answering" }
                    button #theme type="button" title="Switch between light and dark" aria-label="Switch between light and dark" {}
                } }
                main #view tabindex="-1" { (content) }
            }
        }
    };
    let content_security_policy = format!(
        "default-src 'none'; style-src 'unsafe-inline'; script-src 'nonce-{nonce}'; img-src data:; connect-src 'self'; \
         form-action 'self'; frame-ancestors 'none'"
    );
    ([(header::CONTENT_SECURITY_POLICY, content_security_policy), (header::CACHE_CONTROL, "no-store".into())], page)
        .into_response()
}
