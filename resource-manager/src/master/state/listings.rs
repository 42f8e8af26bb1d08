//! Listings of the cluster. Every caller may read them, so they show resource usage but no arguments, environment
//! variables or output.

use super::MasterState;
use super::apps::App;
use super::authentication::Caller;
use super::tasks::TaskRecord;
use super::wait_reasons::WaitReasons;
use crate::agent_protocol::ProcessKind;
use crate::allocator::Offer;
use crate::web::ApiError;
use firesteel_protocol::api::{self, AgentState, OfferState};
use firesteel_protocol::{AgentId, AppId, OfferId};

impl MasterState {
    /// Describes app `id`. If `caller` owns the app, the result includes its command.
    pub fn describe_app(&self, caller: &Caller, id: &AppId) -> Result<api::App, ApiError> {
        let description = self.describe_app_publicly(id, self.get_app(id)?, &mut WaitReasons::new(self));
        let command = self.get_authorized_app(caller, id).ok().and_then(|app| app.command_line.clone());
        Ok(api::App { command, ..description })
    }

    pub(super) fn describe_offer(&self, id: &OfferId, offer: &Offer, state: OfferState) -> api::Offer {
        let held_seconds = (self.now - offer.created_at).as_secs_f64();
        api::Offer {
            id: id.to_string(),
            app: offer.owner.identity.app.clone(),
            agent: offer.owner.agent.to_string(),
            state,
            resources: offer.resources,
            made_at: self.unix_seconds - held_seconds,
            held_seconds,
        }
    }

    fn describe_app_publicly(&self, id: &AppId, app: &App, wait_reasons: &mut WaitReasons) -> api::App {
        let status = app.committed.clone();
        api::App {
            id: id.clone(),
            name: app.name.clone(),
            tenant: app.tenant.clone(),
            state: status.state,
            exit_code: status.exit_code,
            reason: status.reason.or_else(|| wait_reasons.get_wait_reason(id, app)),
            attempts: status.attempt_count,
            retry_reason: status.retry_reason,
            allocated: self.allocator.get_app_usage(id),
            submitted_at: app.submitted_at,
            ended_at: status.ended_at,
            command: None,
            cause: None,
        }
    }

    pub fn list_apps(&self) -> Vec<api::App> {
        let mut wait_reasons = WaitReasons::new(self);
        let mut apps =
            Vec::from_iter(self.apps.iter().map(|(id, app)| self.describe_app_publicly(id, app, &mut wait_reasons)));
        apps.sort_by(|a, b| a.submitted_at.total_cmp(&b.submitted_at));
        apps
    }

    pub fn list_agents(&self) -> Vec<api::Agent> {
        self.agents.keys().map(|id| self.describe_agent(id)).collect()
    }

    /// Lists the connected agents, followed by the lost and stopped ones.
    pub fn list_all_agents(&self) -> Vec<api::Agent> {
        self.list_agents().into_iter().chain(self.list_departed_agents()).collect()
    }

    /// Describes a connected or departed agent.
    pub fn describe_agent(&self, id: &AgentId) -> api::Agent {
        let recorded = self.agent_records[id].describe(id);
        let Some(agent) = self.agents.get(id) else { return recorded };
        let pool = &self.allocator.agents()[id];
        let draining = recorded.draining || agent.is_exiting;
        let reason = agent.reachability.get_error().map(String::from);
        let state = if agent.is_silent() {
            AgentState::Silent
        } else if draining {
            AgentState::Draining
        } else if reason.is_some() {
            AgentState::Unreachable
        } else {
            AgentState::Healthy
        };
        let enforcement = Some(agent.registration.enforcement);
        api::Agent { state, draining, reason, enforcement, used: pool.used, offered: pool.offered, ..recorded }
    }

    pub fn compute_capacity(&self) -> api::Capacity {
        api::Capacity::from_agents(&self.list_agents())
    }

    pub fn list_executors(&self) -> Vec<api::Executor> {
        let describe = |(id, process): (_, &super::agents::Process)| {
            let ProcessKind::Executor(info) = &process.kind else { return None };
            let app = process.holder.identity.app.clone();
            let agent = process.holder.agent.to_string();
            Some(api::Executor {
                id: info.executor_id.to_string(),
                app,
                agent,
                pid: process.pid?,
                allocated: self.get_process_resources(id),
            })
        };
        self.processes.iter().filter_map(describe).collect()
    }

    /// Lists the outstanding offers, preceded by the recently ended ones if `include_ended` is set.
    pub fn list_offers(&self, include_ended: bool) -> Vec<api::Offer> {
        let outstanding = self
            .allocator
            .offers()
            .iter()
            .map(|(id, outstanding)| self.describe_offer(id, outstanding, OfferState::Outstanding));
        self.ended_offers.0.iter().filter(|_| include_ended).cloned().chain(outstanding).collect()
    }

    /// Lists the live tasks, preceded by the recently ended ones if `include_ended` is set.
    pub fn list_tasks(&self, include_ended: bool) -> Vec<api::Task> {
        let ended = self.ended_tasks.0.iter().filter(|_| include_ended).map(|record| record.listing.clone());
        ended.chain(self.iter_live_tasks().map(|record| record.listing)).collect()
    }

    pub fn iter_live_tasks(&self) -> impl Iterator<Item = TaskRecord> {
        let tasks = self.frameworks.values().flat_map(|framework| &framework.tasks);
        tasks.filter(|(_, task)| !task.state.is_terminal()).map(|(id, task)| task.to_record(id))
    }
}
