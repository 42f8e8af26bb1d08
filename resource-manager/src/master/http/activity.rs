//! Routes for an RDD app's activity (jobs, stages, tasks and cached RDDs): its driver reports it, and its tenant reads
//! it.

use super::{Master, ResolvedAppId, parse_json_body};
use crate::master::state::Caller;
use crate::web::ApiError;
use axum::response::{IntoResponse, Response};
use axum::{Json, extract::Query};
use bytes::Bytes;
use firesteel_protocol::activity::{self, Activity, Report};
use serde::Deserialize;

/// Report activity, as a driver
#[utoipa::path(
    post, path = activity::PATH, tag = "Internal", operation_id = "report", request_body = Report,
    responses((status = 200, description = "The report was merged into the app's history"))
)]
pub async fn receive_report(master: Master, caller: Caller, body: Bytes) -> Result<(), ApiError> {
    let report = parse_json_body(&body)?;
    // A report does not affect allocation, so it skips the allocation cycle.
    master.lock().handle_activity_report(&caller, report, &body)
}

#[derive(Deserialize, utoipa::IntoParams)]
#[into_params(parameter_in = Query)]
pub struct ActivityOptions {
    /// Return only the totals, and the jobs and stages that have not ended.
    #[serde(default)]
    unfinished: bool,
}

/// Get an app's jobs, stages, tasks and cached RDDs
#[utoipa::path(
    get, path = "/api/apps/{id}/activity", tag = "Apps", operation_id = "activity", params(("id" = String, Path, description = "The app's id, or a prefix of it"), ActivityOptions),
    responses((status = 200, description = "What its latest driver has reported", body = Activity))
)]
pub async fn get_activity(
    master: Master,
    caller: Caller,
    options: Query<ActivityOptions>,
    ResolvedAppId(id): ResolvedAppId,
) -> Result<Response, ApiError> {
    let mut runtime = master.lock();
    let empty_activity = Activity::default();
    runtime.load_app_history(&caller, &id)?;
    let activity = runtime.app_histories.get_latest_activity(&id).unwrap_or(&empty_activity);
    Ok(if options.unfinished {
        Json(activity.clone_unfinished()).into_response()
    } else {
        Json(activity).into_response()
    })
}
