//! The channels on which requests wait for an app, or for the end of recovery.

use super::stdin_relay::StdinRelay;
use super::{Runtime, SharedState};
use crate::web::ApiError;
use firesteel_protocol::AppId;
use tokio::sync::watch;

/// The channels of one app. They are created on first use, and dropped when the app is removed.
#[derive(Default)]
pub struct AppChannels {
    /// Notified after each commit of the app's record.
    pub committed: watch::Sender<()>,
    pub stdin: watch::Sender<StdinRelay>,
}

impl Runtime {
    /// Fails with 404 if there is no app `id`.
    pub fn get_app_channels(&mut self, id: &AppId) -> Result<&AppChannels, ApiError> {
        self.state.get_app(id)?;
        Ok(self.app_channels.entry(id.clone()).or_default())
    }
}

impl SharedState {
    /// Waits until the end of app `id` has committed.
    pub async fn wait_until_ended(&self, id: &AppId) -> Result<(), ApiError> {
        let mut commits = self.lock().get_app_channels(id)?.committed.subscribe();
        while !self.read(|state| state.get_app(id).map(|app| app.committed.state.has_ended()))? {
            let _ = commits.changed().await;
        }
        Ok(())
    }

    /// Waits until the agents of the previous master have reregistered or timed out.
    pub async fn wait_until_recovered(&self) {
        let receiver = self.lock().recovery_finished.as_ref().map(watch::Sender::subscribe);
        if let Some(mut receiver) = receiver {
            let _ = receiver.changed().await;
        }
    }
}
