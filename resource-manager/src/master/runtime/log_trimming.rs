//! Trims the logs of ended apps when the master's disk is nearly full.

use super::SharedState;
use crate::master::state::MasterState;
use std::{sync::Arc, time::Duration};

const DISK_CHECK_INTERVAL: Duration = Duration::from_secs(2);
/// The bytes retained at the end of a log that is trimmed to free disk space.
const TRIMMED_LOG_BYTES: u64 = 64 << 10;

impl SharedState {
    pub(super) async fn monitor_log_disk(self: Arc<Self>) {
        loop {
            tokio::time::sleep(DISK_CHECK_INTERVAL).await;
            if self.logs.is_disk_nearly_full() {
                let shared = self.clone();
                let _ = tokio::task::spawn_blocking(move || shared.trim_ended_logs(shared.logs.measure_excess_bytes()))
                    .await;
            }
        }
    }

    /// Tries to free `excess_bytes` by trimming the logs of ended apps, oldest first.
    pub(super) fn trim_ended_logs(&self, mut excess_bytes: u64) {
        for (app, processes) in self.read(MasterState::list_ended_logs) {
            if excess_bytes == 0 {
                return;
            }
            let mut large_logs = Vec::new();
            for process in processes {
                let used_bytes = self.logs.measure_process_bytes(&app, process);
                if used_bytes > 4 * TRIMMED_LOG_BYTES {
                    excess_bytes = excess_bytes.saturating_sub(used_bytes);
                    large_logs.push(process);
                }
            }
            if large_logs.is_empty() {
                continue;
            }
            // The new size is applied and committed first, because a master with the old one serves the hole as zeros.
            // The logs are trimmed even if that commit fails, because its retry needs the space that this frees.
            self.apply_event(|state| {
                for process in &large_logs {
                    state.limit_log_size(&app, *process, TRIMMED_LOG_BYTES);
                }
            });
            tracing::warn!(%app, "the disk is nearly full, so only the end of this app's logs is kept");
            for process in large_logs {
                self.logs.trim_process(&app, process, TRIMMED_LOG_BYTES);
            }
        }
    }
}
