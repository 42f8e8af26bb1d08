//! Drains an agent without failing a job. RDD apps migrate their blocks off the agent, and other programs run to
//! completion.

use super::MasterState;
use super::agent_records::{AgentRecord, DrainRecord};
use super::outbox::Dependency;
use super::proposals::Proposal;
use super::records::{Table, Write};
use super::time::convert_seconds;
use crate::agent_protocol::{MasterToAgent, ProcessKind, TerminationReason};
use crate::web::ApiError;
use axum::http::StatusCode;
use firesteel_protocol::mesos::operator::DrainAgent;
use firesteel_protocol::{AgentId, OfferId, Resources};
use std::time::{Duration, Instant};

/// Inverse offers are repeated at this interval, because a framework that was disconnected, or whose executor is still
/// starting, would miss a single one.
const INVERSE_OFFER_INTERVAL: Duration = Duration::from_secs(1);
/// The timeout of a drain that has no deadline, and the upper limit on any other.
const MAX_DRAIN_TIMEOUT: Duration = Duration::from_secs(365 * 86_400);

pub struct DrainState {
    /// Whether the agent must be removed once it is empty.
    pub mark_gone: bool,
    deadline: Instant,
    next_inverse_offer_at: Instant,
    /// Whether the master has told the agent to exit. The drain is complete only once the agent confirms that.
    pub is_shutdown_requested: bool,
}

impl MasterState {
    pub(super) fn create_drain_state(&self, record: DrainRecord) -> DrainState {
        DrainState {
            mark_gone: record.mark_gone,
            deadline: self.now + convert_seconds(Some(record.deadline_at - self.unix_seconds)).unwrap_or_default(),
            next_inverse_offer_at: self.now,
            is_shutdown_requested: false,
        }
    }

    /// Merges a new request into an agent's `current` drain. The deadline can move earlier, but not later.
    fn merge_drain(&self, current: Option<DrainRecord>, mark_gone: bool, timeout: Option<Duration>) -> DrainRecord {
        let deadline_at = self.unix_seconds + timeout.unwrap_or(MAX_DRAIN_TIMEOUT).min(MAX_DRAIN_TIMEOUT).as_secs_f64();
        DrainRecord {
            mark_gone: mark_gone || current.is_some_and(|current| current.mark_gone),
            deadline_at: current.map_or(deadline_at, |current| current.deadline_at.min(deadline_at)),
        }
    }

    /// Proposes to drain agent `id`, which may be lost. Processes that still run after `timeout` are stopped.
    pub fn propose_drain(
        &self,
        id: &AgentId,
        mark_gone: bool,
        timeout: Option<Duration>,
    ) -> Result<Proposal<()>, ApiError> {
        let drain = self.merge_drain(self.find_drainable(id)?.drain, mark_gone, timeout);
        self.propose_drain_record(id, Some(drain))
    }

    /// Drains agent `id` at its own request. The agent resends the request to a restarted master, so the drain starts
    /// without waiting for a commit.
    pub(super) fn handle_drain_request(&mut self, id: &AgentId, timeout: Option<Duration>) {
        let current = self.agent_records[id].drain;
        self.apply_drain(id, Some(self.merge_drain(current, true, timeout)));
        if current.is_none() {
            self.persist_agent(id);
        }
    }

    fn find_drainable(&self, id: &AgentId) -> Result<&AgentRecord, ApiError> {
        let has_stopped =
            |record: &AgentRecord| record.departure.as_ref().is_some_and(|departure| departure.is_confirmed);
        self.agent_records.get(id).filter(|record| !has_stopped(record)).ok_or_else(|| unknown_agent_error(id))
    }

    fn propose_drain_record(&self, id: &AgentId, drain: Option<DrainRecord>) -> Result<Proposal<()>, ApiError> {
        let mut record = self.find_drainable(id)?.clone();
        record.drain = drain;
        let id = id.clone();
        Ok(Proposal::new(vec![Write::new(Table::Agents, &id.0, Some(&record))], move |state| {
            state.apply_drain(&id, drain)
        }))
    }

    fn apply_drain(&mut self, id: &AgentId, drain: Option<DrainRecord>) {
        let record = self.agent_records.get_mut(id).expect("the caller checked that the agent has a record");
        if std::mem::replace(&mut record.drain, drain).is_none() && drain.is_some() {
            tracing::info!(agent = %id, "agent is being drained");
        }
        let draining = drain.map(|drain| self.create_drain_state(drain));
        let Some(agent) = self.agents.get_mut(id) else { return };
        agent.draining = match (agent.draining.take(), draining) {
            (Some(previous), Some(DrainState { mark_gone, deadline, .. })) => {
                Some(DrainState { mark_gone, deadline, ..previous })
            }
            (_, draining) => draining,
        };
        self.update_schedulability(id);
    }

    /// Proposes Mesos's DRAIN_AGENT call, which also immediately kills the tasks of frameworks that do not hold leases.
    pub fn propose_mesos_drain(&self, call: DrainAgent) -> Result<Proposal<()>, ApiError> {
        let mark_gone = call.mark_gone == Some(true);
        let timeout = convert_seconds(call.max_grace_period.and_then(|period| period.seconds));
        // `max_grace_period` can only shorten the default grace period, which is a few seconds.
        let grace = timeout.filter(|grace| grace.as_secs() < 3);
        let agent = call.agent_id;
        Ok(self.propose_drain(&agent, mark_gone, timeout)?.and_then(move |state, ()| {
            for id in state.find_processes(|process| process.holder.agent == agent) {
                if state.holds_leases(state.processes[&id].holder.get_framework_id()) == Some(false) {
                    state.kill_process(id, TerminationReason::Drained { mark_gone }, grace);
                }
            }
        }))
    }

    /// Proposes to cancel the drain of agent `id`.
    pub fn propose_reactivation(&self, id: &AgentId) -> Result<Proposal<()>, ApiError> {
        if self
            .agents
            .get(id)
            .and_then(|agent| agent.draining.as_ref())
            .is_some_and(|draining| draining.is_shutdown_requested)
        {
            let message = format!("{id} has been ordered to exit; start another with `firesteel agent`");
            return Err(ApiError(StatusCode::CONFLICT, message));
        }
        self.propose_drain_record(id, None)
    }

    /// Proposes to remove the record of agent `id`, which has left, together with its drain.
    pub fn propose_agent_removal(&self, id: &AgentId) -> Result<Proposal<()>, ApiError> {
        if self.agents.contains_key(id) {
            return Err(ApiError(StatusCode::CONFLICT, format!("{id} is connected; remove it with `firesteel drain`")));
        }
        if !self.agent_records.contains_key(id) {
            return Err(ApiError::not_found(format!("there is no agent {id}; `firesteel agents --all` lists them")));
        }
        let id = id.clone();
        Ok(Proposal::new(vec![Write::new(Table::Agents, &id.0, None::<&AgentRecord>)], move |state| {
            state.agent_records.remove(&id);
        }))
    }

    fn holds_leases(&self, framework: Option<&firesteel_protocol::FrameworkId>) -> Option<bool> {
        Some(self.frameworks.get(framework?)?.info.holds_leases())
    }

    /// Whether `agent` has no processes, and every status update from it has been acknowledged.
    pub(super) fn is_agent_empty(&self, agent: &AgentId) -> bool {
        let mut tasks = self.frameworks.values().flat_map(|framework| framework.tasks.values());
        !self.processes.values().any(|process| process.holder.agent == *agent)
            && !tasks.any(|task| task.allocation.owner.agent == *agent)
    }

    /// Tells each empty agent with `mark_gone` to exit, and advances the other drains. Returns when to check again.
    pub(super) fn check_drain_progress(&mut self) -> Option<Instant> {
        let mut deadlines = Vec::new();
        for id in Vec::from_iter(
            self.agents.iter().filter(|(_, candidate)| candidate.draining.is_some()).map(|(id, _)| id.clone()),
        ) {
            let is_empty = self.is_agent_empty(&id);
            let agent = self.agents.get_mut(&id).expect("the id was just listed");
            let draining = agent.draining.as_mut().expect("only draining agents were listed");
            let mark_gone = draining.mark_gone;
            let deadline = draining.deadline;
            let is_due = draining.next_inverse_offer_at <= self.now;
            if is_due {
                draining.next_inverse_offer_at = self.now + INVERSE_OFFER_INTERVAL;
            }
            deadlines.extend((!is_empty).then_some(draining.next_inverse_offer_at));
            if is_empty && mark_gone {
                if !std::mem::replace(&mut draining.is_shutdown_requested, true) {
                    // The agent must not exit before its drivers' exits have committed, because it may have to report
                    // them again.
                    agent.send(&mut self.outbox, Dependency::AllApps, MasterToAgent::Shutdown);
                }
            } else if is_due {
                self.advance_drain(&id, mark_gone, deadline.saturating_duration_since(self.now));
            }
        }
        deadlines.into_iter().min()
    }

    fn advance_drain(&mut self, agent: &AgentId, mark_gone: bool, remaining_time: Duration) {
        for id in self.find_processes(|process| process.holder.agent == *agent && process.kill_reason.is_none()) {
            let process = &self.processes[&id];
            let kill_reason = TerminationReason::Drained { mark_gone };
            let has_no_task = || {
                self.get_process_resources(&id)
                    == process.allocations.iter().map(|allocation| allocation.resources).sum()
            };
            match (&process.kind, self.holds_leases(process.holder.get_framework_id())) {
                _ if remaining_time.is_zero() => self.kill_process(id, kill_reason, None),
                (ProcessKind::Executor(_), Some(true)) => {
                    let holder = process.holder.clone();
                    self.send_inverse_offer(
                        OfferId(format!("drain-{agent}")),
                        &holder,
                        Resources::NONE,
                        remaining_time,
                    );
                }
                (ProcessKind::Executor(_), _) if has_no_task() => self.kill_process(id, kill_reason, None),
                _ => {}
            }
        }
    }
}

fn unknown_agent_error(id: &AgentId) -> ApiError {
    ApiError::bad_request(format!("there is no agent {id}; `firesteel agents` lists them"))
}
