//! The status page. Each view is rendered on the server with `maud`, which escapes every value. The page's only script,
//! `page.js`, fetches the same URL twice a second and patches the differences into the DOM.

mod app;
mod components;
mod dag;
mod job_tables;
mod layout;
mod listings;
mod log;
mod overview;
mod request;
mod shares;
mod sign_in;
mod timeline;

use super::http::Master;
use super::runtime::{Runtime, SharedState};
use axum::Router;
use axum::routing::{MethodRouter, get, post};
use maud::Html;
use request::PageRequest;
use std::sync::Arc;

pub(super) fn build_router() -> Router<Arc<SharedState>> {
    Router::new()
        .route("/", create_view_route("Cluster", overview::render_overview))
        .route("/apps", create_view_route("Apps", listings::render_apps_view))
        .route("/offers", create_view_route("Offers", listings::render_offers_view))
        .route("/tasks", create_view_route("Tasks", listings::render_tasks_view))
        .route("/agents", create_view_route("Agents", listings::render_agents_view))
        .route("/apps/{id}", get(app::show_app))
        .route("/apps/{id}/kill", post(app::kill_app))
        .route("/sign-out", post(sign_in::sign_out))
}

fn create_view_route(
    title: &'static str,
    render_content: fn(&Runtime, &PageRequest) -> Html,
) -> MethodRouter<Arc<SharedState>> {
    get(async move |master: Master, page_request: PageRequest| {
        let content = render_content(&master.lock(), &page_request);
        layout::render_page(&page_request, title, content)
    })
}
