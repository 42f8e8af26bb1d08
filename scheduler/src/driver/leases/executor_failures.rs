//! Handles executor failures, heartbeat timeouts, and reconciliation after a master outage.

use super::{LeaseEffect, LeaseManager, to_mesos_id};
use firesteel_executor::leases::HEARTBEAT_INTERVAL;
use firesteel_executor::messages::ExecutorId;
use firesteel_protocol::mesos::TaskStatus;
use firesteel_protocol::mesos::scheduler::{Call, Decline, Failure, Filters, Offer, Reconcile, Shutdown, TaskRef};
use std::time::{Duration, Instant};

/// Jobs fail after this many consecutive executors die before they report their first slot.
const MAX_FAILED_STARTS: u32 = 3;
/// Long enough for most jobs to end, but finite, because the excluded agent may become the only one.
const AGENT_EXCLUSION_TIME: Duration = Duration::from_secs(300);

impl LeaseManager {
    /// Removes executor `id` as lost. The next lease on its agent starts a new executor.
    pub fn mark_executor_lost(&mut self, id: ExecutorId) {
        // The exit reason of this executor is not known yet. When failures repeat, the previous reason is likely to
        // apply.
        self.remove_executor(id, self.last_exit_reason.clone().unwrap_or_else(|| format!("executor {id} died")));
    }

    /// Shuts down executor `id` without counting that as a failed start.
    pub fn shut_down_executor(&mut self, id: ExecutorId) {
        self.starting_executors.remove(&id);
        self.remove_executor(id, format!("executor {id} was shut down"));
    }

    /// Shuts down executor `id`, and declines the offers of its agent for `AGENT_EXCLUSION_TIME`.
    pub fn exclude_agent(&mut self, id: ExecutorId) {
        if let Some((agent, leases)) = self.executors.iter().find(|(_, leases)| leases.executor == id) {
            self.excluded_agents.insert(agent.clone(), None);
            self.remove_executor(id, format!("other hosts cannot fetch from executor {id} on host {}", leases.host));
        }
    }

    /// Returns a DECLINE call for `offer` if its agent is excluded.
    pub(super) fn decline_if_excluded(&mut self, now: Instant, offer: &Offer) -> Option<Call> {
        let remaining = self
            .excluded_agents
            .get_mut(&offer.agent_id)?
            .get_or_insert(now + AGENT_EXCLUSION_TIME)
            .checked_duration_since(now)?;
        let filters = Some(Filters { refuse_seconds: Some(remaining.as_secs_f64()) });
        Some(Call::Decline { decline: Decline { offer_ids: vec![offer.id.clone()], filters } })
    }

    fn remove_executor(&mut self, id: ExecutorId, cause: String) {
        if let Some((agent_id, _)) = { self.executors.extract_if(.., |_, leases| leases.executor == id).next() } {
            let shutdown = Shutdown { agent_id, executor_id: to_mesos_id(id) };
            self.pending_shutdowns.push(shutdown.clone());
            self.send_call(Call::Shutdown { shutdown });
            self.effects.push_back(LeaseEffect::ExecutorLost { id, cause });
        }
    }

    /// Increments `missed_heartbeats` once per `HEARTBEAT_INTERVAL`, and removes the connected executors that have
    /// timed out. Counting checks instead of elapsed time avoids false timeouts after a driver pause. Returns when the
    /// next check is due.
    pub(super) fn check_heartbeats(&mut self, now: Instant) -> Option<Instant> {
        if self.next_heartbeat_check.is_none_or(|deadline| deadline <= now) {
            self.next_heartbeat_check = Some(now + HEARTBEAT_INTERVAL);
            let mut timed_out_executors = Vec::new();
            for leases in self.executors.values_mut() {
                leases.missed_heartbeats += 1;
                timed_out_executors
                    .extend((leases.is_connected && leases.has_timed_out(&self.config)).then_some(leases.executor));
            }
            timed_out_executors
                .into_iter()
                .for_each(|id| self.remove_executor(id, format!("executor {id} stopped sending heartbeats")));
        }
        self.next_heartbeat_check.filter(|_| !self.executors.is_empty())
    }

    pub fn handle_master_disconnect(&mut self) {
        tracing::warn!("disconnected from the master");
        self.is_master_disconnected = true;
    }

    /// Reconciles after a master outage, in which calls and events may have been lost: explicitly for each known lease,
    /// and then implicitly for all leases that the master has. Pending shutdowns are sent again.
    pub fn handle_master_reconnect(&mut self) {
        tracing::info!("reconnected to the master");
        (self.is_master_disconnected, self.last_request) = (false, None);
        let known_leases = self.executors.iter().flat_map(|(agent, leases)| {
            leases.list_leases().map(|lease| TaskRef { task_id: lease.clone(), agent_id: Some(agent.clone()) })
        });
        for tasks in [known_leases.collect(), Vec::new()] {
            self.send_call(Call::Reconcile { reconcile: Reconcile { tasks } });
        }
        self.pending_shutdowns.clone().into_iter().for_each(|shutdown| self.send_call(Call::Shutdown { shutdown }));
    }

    pub(super) fn handle_status_update(&mut self, status: TaskStatus) {
        if status.state.is_terminal() {
            for leases in self.executors.values_mut() {
                leases.cpu_leases.retain(|lease| *lease != status.task_id);
                leases.memory_leases.retain(|(lease, _)| *lease != status.task_id);
            }
        }
        if let Some(acknowledgement) = Call::acknowledge(&status) {
            self.send_call(acknowledgement);
        } else if status.state.is_terminal() {
            // The master itself generated this update, for example to reject a launch. An executor that the launch
            // would have started never starts.
            self.executors.retain(|_, leases| leases.is_connected || !leases.cpu_leases.is_empty());
        } else {
            self.reconcile_active_lease(status);
        }
    }

    /// Handles a lease that the master reports as active. If the lease or its executor was already released, the KILL
    /// or SHUTDOWN call was lost and is sent again.
    fn reconcile_active_lease(&mut self, TaskStatus { task_id, agent_id, executor_id, .. }: TaskStatus) {
        let Some((agent_id, executor_id)) = agent_id.zip(executor_id) else { return };
        match self.executors.get(&agent_id).filter(|leases| to_mesos_id(leases.executor) == executor_id) {
            Some(leases) if leases.list_leases().any(|lease| *lease == task_id) => {}
            Some(_) => self.send_call(Call::kill(task_id)),
            None => self.send_call(Call::Shutdown { shutdown: Shutdown { agent_id, executor_id } }),
        }
    }

    pub(super) fn handle_failure(&mut self, Failure { agent_id, executor_id, message, .. }: &Failure) {
        let cause = message.clone().unwrap_or_else(|| format!("agent {agent_id} was lost"));
        self.last_exit_reason = Some(cause.clone());
        let is_affected = |id: &ExecutorId| executor_id.as_ref().is_none_or(|failed_id| *failed_id == to_mesos_id(*id));
        if let Some(id) = self.executors.get(agent_id).map(|leases| leases.executor).filter(is_affected) {
            self.mark_executor_lost(id);
        }
        // The executor may already have been removed from `executors`, if its connection closed before this event.
        self.failed_start_count +=
            self.starting_executors.extract_if(.., |id| executor_id.is_some() && is_affected(id)).count() as u32;
        if self.failed_start_count == MAX_FAILED_STARTS {
            self.failed_start_count = 0;
            let reason =
                format!("{MAX_FAILED_STARTS} consecutive executors died before they could run a task; {cause}");
            self.effects.push_back(LeaseEffect::ExecutorStartFailed(reason));
        }
    }
}
