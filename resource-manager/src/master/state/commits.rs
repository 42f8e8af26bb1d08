//! Collects the changed apps and agents into transactions, and retries while commits fail.
//!
//! An event changes the state in memory. Until that change has committed, the [outbox](super::outbox) holds the app's
//! messages, HTTP replies show the app's committed status, and its agent's report is not acknowledged. Other apps
//! are not affected, except that no driver starts.

use super::MasterState;
use super::outbox::{Dependency, Effect};
use super::records::{Table, Write};
use crate::agent_protocol::ProcessId;
use crate::web::ApiError;
use axum::http::StatusCode;
use firesteel_protocol::{AgentId, AppId};
use std::collections::BTreeSet;
use std::time::{Duration, Instant};

/// A change that no message depends on is delayed by this long, so that it can share a transaction with other changes.
const BATCH_DELAY: Duration = Duration::from_millis(200);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// The records that differ from what is stored.
#[derive(Default)]
pub struct PendingWrites {
    apps: BTreeSet<AppId>,
    /// The subset of `apps` whose messages wait for the commit.
    pub blocking_apps: BTreeSet<AppId>,
    agents: BTreeSet<AgentId>,
    pub due_at: Option<Instant>,
    /// The error of the last commit, if that failed.
    pub error: Option<String>,
}

/// Writes that must be committed atomically. It borrows the state, so that no event is applied before
/// [`Self::finish`].
#[must_use]
pub struct Transaction<'a> {
    state: &'a mut MasterState,
    writes: Vec<Write>,
}

impl Transaction<'_> {
    pub fn writes(&self) -> &[Write] {
        &self.writes
    }

    /// Reports the `result` of the commit. After an error, a later transaction repeats the writes.
    pub fn finish(self, result: Result<(), String>) {
        match result {
            Ok(()) => self.state.handle_commit_success(),
            Err(error) => self.state.handle_commit_failure(error),
        }
    }
}

impl MasterState {
    /// Schedules app `id` to be stored at the end of this event, and holds its messages until that has succeeded.
    pub(super) fn persist_now(&mut self, id: &AppId) {
        self.pending_writes.apps.insert(id.clone());
        self.pending_writes.blocking_apps.insert(id.clone());
        self.schedule_commit(Duration::ZERO);
    }

    /// Schedules app `id` to be stored within [`BATCH_DELAY`], without holding its messages. Use it for a change that a
    /// restarted master can recover from agents, or does not need.
    pub(super) fn persist_deferred(&mut self, id: &AppId) {
        self.pending_writes.apps.insert(id.clone());
        self.schedule_commit(BATCH_DELAY);
    }

    /// Schedules the record of agent `id` to be stored at the end of this event.
    pub(super) fn persist_agent(&mut self, id: &AgentId) {
        self.pending_writes.agents.insert(id.clone());
        self.schedule_commit(Duration::ZERO);
    }

    /// Makes the pending writes due after `delay`, unless they are due earlier.
    pub(super) fn schedule_commit(&mut self, delay: Duration) {
        let pending = &mut self.pending_writes;
        // After a failed commit, a retry is already scheduled.
        if pending.error.is_none() {
            pending.due_at = pending.due_at.into_iter().chain([self.now + delay]).min();
        }
    }

    /// Makes the pending writes due immediately, even after a failed commit.
    pub(super) fn expedite_commit(&mut self) {
        if let Some(due_at) = &mut self.pending_writes.due_at {
            *due_at = self.now;
        }
    }

    /// Returns the pending writes, if they are due.
    pub fn poll_transaction(&mut self) -> Option<Transaction<'_>> {
        let pending = &self.pending_writes;
        if pending.due_at? > self.now {
            return None;
        }
        let apps = pending.apps.iter().map(|id| Write::new(Table::Apps, &id.0, self.apps.get(id)));
        let agents = pending.agents.iter().map(|id| Write::new(Table::Agents, &id.0, self.agent_records.get(id)));
        let writes = apps.chain(agents).collect();
        Some(Transaction { state: self, writes })
    }

    fn handle_commit_success(&mut self) {
        let committed = std::mem::take(&mut self.pending_writes);
        for id in committed.apps {
            let effect = match self.apps.get_mut(&id) {
                Some(app) => {
                    app.mark_committed();
                    Effect::AppCommitted(id)
                }
                None => Effect::AppRemoved(id),
            };
            self.outbox.push(Dependency::None, effect);
        }
        if committed.error.is_some() {
            tracing::info!("the master can write its state again");
            self.update_paused_drivers();
            self.run_allocation_cycle();
        }
    }

    fn handle_commit_failure(&mut self, error: String) {
        self.pending_writes.due_at = Some(self.now + RETRY_INTERVAL);
        if self.pending_writes.error.replace(error.clone()).is_none() {
            tracing::error!("{error}; no app starts or ends until there is space on the master's disk");
            self.update_paused_drivers();
        }
    }

    /// Fails with 507 if so many messages wait for the commit of app `id` that it must not cause any more.
    pub(super) fn require_outbox_capacity(&self, id: &AppId) -> Result<(), ApiError> {
        match &self.pending_writes.error {
            Some(error) if self.outbox.is_full(&Dependency::App(id.clone())) => {
                Err(ApiError::storage_failure(anyhow::anyhow!("{error}")))
            }
            _ => Ok(()),
        }
    }

    /// Fails with 507 if a change to app `id` has not committed.
    pub fn require_committed(&self, id: &AppId) -> Result<(), ApiError> {
        if !self.pending_writes.blocking_apps.contains(id) {
            return Ok(());
        }
        let cause = self.pending_writes.error.as_deref().unwrap_or("the master is stopping");
        let message = format!(
            "the change to {id} is not stored yet: {cause}; it takes effect once there is space on the master's disk"
        );
        Err(ApiError(StatusCode::INSUFFICIENT_STORAGE, message))
    }

    /// Whether `process` is a driver of an app with an uncommitted change, which may be that driver's exit.
    pub fn is_driver_uncommitted(&self, process: ProcessId) -> bool {
        let apps = self.pending_writes.blocking_apps.iter().filter_map(|id| self.apps.get(id));
        apps.flat_map(|app| &app.attempts).any(|attempt| attempt.process == process)
    }

    /// Records the agents that are exiting, and makes all pending writes due. After committing them, the caller must
    /// not report closed streams, because that would record the loss of every framework and agent.
    pub fn begin_shutdown(&mut self) {
        self.record_exiting_agents();
        self.expedite_commit();
    }
}
