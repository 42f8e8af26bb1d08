//! Explains why an app failed, from its driver's stderr and its job history.

use super::Runtime;
use crate::master::state::Caller;
use crate::web::ApiError;
use firesteel_protocol::AppId;
use firesteel_protocol::api::{self, AppState};

/// Returns the start of a job's `error`, short enough to appear untruncated in the summary of stderr.
fn extract_error_prefix(error: &str) -> String {
    let prefix = String::from_iter(error.lines().next().unwrap_or_default().chars().take(200));
    prefix.trim().into()
}

impl Runtime {
    /// Describes app `id`. If `caller` owns the app, the result includes its command and the cause of its failure.
    pub fn describe_app_in_detail(&mut self, caller: &Caller, id: &AppId) -> Result<api::App, ApiError> {
        let mut description = self.state.describe_app(caller, id)?;
        if description.state == AppState::Failed
            && let Ok(app) = self.state.get_authorized_app(caller, id)
        {
            let stderr_summary = app.stderr_summary.clone();
            let is_history_loaded = self.load_app_history(caller, id).is_ok();
            let activity = self.app_histories.get_latest_activity(id).filter(|_| is_history_loaded);
            let error = activity.and_then(|activity| activity.get_last_error());
            // A job's error is not the cause if the app was killed externally. It may not be the cause of a normal exit
            // either, so stderr is shown too if it does not mention that error.
            description.cause =
                match (error.filter(|_| description.exit_code.is_some_and(|code| code < 128)), stderr_summary) {
                    (Some(error), Some(summary)) if !summary.contains(&extract_error_prefix(error)) => {
                        Some(format!("Its stderr ends:\n{summary}\nIts last job failed: {error}"))
                    }
                    // The driver panicked on the job's error, so its stderr has the locations of both.
                    (_, Some(summary)) if summary.lines().any(|line| line.starts_with("thread '")) => Some(summary),
                    (error, summary) => error.map(String::from).or(summary),
                };
        }
        Ok(description)
    }
}
