//! Routes that a driver may call with its own token.

use super::Master;
use crate::web::{self, ApiError};
use axum::extract::Path;
use axum::http::HeaderMap;
use firesteel_protocol::{AppId, activity, mesos::scheduler};

/// Whether a driver needs `path` to keep running jobs. These paths stay open to it after its tenant's token is revoked.
pub fn is_scheduling_path(path: &str) -> bool {
    path == scheduler::PATH || path == activity::PATH || path.starts_with("/api/programs/")
}

/// Confirm that a driver has not been replaced
#[utoipa::path(
    post, path = "/api/apps/{id}/heartbeat", tag = "Internal", operation_id = "driver_heartbeat",
    params(("id" = String, Path)),
    responses((status = 200, description = "The driver's token is still valid, and the master will not mark it as lost for 12 s"))
)]
pub async fn receive_heartbeat(master: Master, Path(id): Path<AppId>, headers: HeaderMap) -> Result<(), ApiError> {
    let token = web::extract_token(&headers);
    master.apply_event(|cluster| match token.as_ref().and_then(|token| cluster.authenticator.find_token_owner(token)) {
        Some(caller) => {
            if caller.app.as_ref() == Some(&id) {
                cluster.extend_driver_deadline(&id);
            }
            Ok(())
        }
        // Under `--no-auth`, only an unknown token together with a known app identifies a replaced driver.
        None if cluster.authenticator.no_auth && (token.is_none() || !cluster.apps.contains_key(&id)) => Ok(()),
        None => Err(ApiError::unauthorized()),
    })
}
