//! Paginated listings. A page starts after a row's sort key, so adding or removing rows does not shift it.

use super::Master;
use crate::master::state::Caller;
use crate::web::ApiError;
use axum::Json;
use axum::extract::Query;
use axum::http::{Uri, header};
use axum::response::{IntoResponse, Response};
use firesteel_protocol::api::{Agent, App, Executor, Offer, Task, Tenant};
use serde::{Deserialize, Serialize};

const MAX_ROWS: usize = 5000;

#[derive(Serialize, Deserialize, utoipa::IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Paging {
    /// Include the offers and tasks that have ended, and the agents that were lost.
    #[serde(default)]
    all: bool,
    /// The maximum number of rows on a page, up to the default of 5,000.
    #[param(minimum = 1, maximum = 5000)]
    limit: Option<usize>,
    /// The cursor at which the page starts, from the `Link` header of the previous page.
    after: Option<String>,
}

fn paginate_rows<T: Serialize>(
    uri: &Uri,
    paging: Paging,
    rows: Vec<T>,
    position: fn(&T) -> String,
) -> Result<Response, ApiError> {
    let limit = paging.limit.unwrap_or(MAX_ROWS);
    let total_count = rows.len();
    if !(1..=MAX_ROWS).contains(&limit) {
        return Err(ApiError::bad_request(format!("limit is {limit}; give 1 to {MAX_ROWS}")));
    }
    let mut rows = Vec::from_iter(rows.into_iter().map(|row| (position(&row), row)));
    rows.retain(|(position, _)| Some(position) > paging.after.as_ref());
    rows.sort_by(|(a, _), (b, _)| a.cmp(b));
    let next = rows.get(limit).map(|_| Paging { after: Some(rows[limit - 1].0.clone()), ..paging });
    let link = next.map(|next| {
        let query = serde_urlencoded::to_string(next).expect("paging parameters are scalars");
        [(header::LINK, format!("<{}?{query}>; rel=\"next\"", uri.path()))]
    });
    let rows = Vec::from_iter(rows.into_iter().take(limit).map(|(_, row)| row));
    Ok((link, [("x-total-count", total_count)], Json(rows)).into_response())
}

macro_rules! listings {
    ($($(#[$doc:meta])* $name:ident $path:literal: $row:ident = $list:expr, by $position:expr;)*) => {$(
        $(#[$doc])*
        #[utoipa::path(get, path = $path, tag = "Listings", params(Paging), responses((
            status = 200, description = "One page", body = Vec<$row>, headers(
                ("Link" = String, description = "The next page, if there is one"),
                ("X-Total-Count" = u64, description = "The number of rows on all pages"),
            ),
        )))]
        pub async fn $name(master: Master, _: Caller, uri: Uri, Query(paging): Query<Paging>) -> Result<Response, ApiError> {
            let list: fn(&crate::master::state::MasterState, bool) -> Vec<$row> = $list;
            let rows = master.read(|cluster| list(cluster, paging.all));
            paginate_rows(&uri, paging, rows, $position)
        }
    )*};
}

listings! {
    /// Apps, oldest first
    apps "/api/apps": App = |cluster, _| cluster.list_apps(), by |app| format!("{:017.6}-{}", app.submitted_at, app.id);
    /// Agents
    agents "/api/agents": Agent = |cluster, all| if all { cluster.list_all_agents() } else { cluster.list_agents() },
        by |agent| agent.id.clone();
    /// Running executors
    executors "/api/executors": Executor = |cluster, _| cluster.list_executors(),
        by |executor| format!("{}-{:0>8}-{}-{}", executor.app, executor.id, executor.agent, executor.pid);
    /// Offers, oldest first
    offers "/api/offers": Offer = |cluster, all| cluster.list_offers(all), by |offer| format!("{:0>26}", offer.id);
    /// Leases and command tasks, oldest first
    tasks "/api/tasks": Task = |cluster, all| cluster.list_tasks(all),
        by |task| format!("{:017.6}-{}-{}", task.launched_at, task.app, task.id);
    /// Tenants
    tenants "/api/tenants": Tenant = |cluster, _| cluster.list_tenants(), by |tenant| tenant.name.clone();
}
