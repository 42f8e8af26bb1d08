//! The lifecycle of an app's driver: queued, started, unreachable with its agent, exited, and possibly retried.

use super::MasterState;
use super::apps::{DriverState, LogLocation};
use crate::agent_protocol::{MasterToAgent, ProcessId, ProcessKind, TerminationReason};
use crate::allocator::{Allocation, DEFAULT_DRIVER_RESOURCES, UNLIMITED};
use crate::config::MIN_APP_RESOURCES;
use firesteel_protocol::api::AppState;
use firesteel_protocol::mesos::Variable;
use firesteel_protocol::{APP_ID_VARIABLE, APP_NAME_VARIABLE, AgentId, AppId, MASTER_VARIABLE, TOKEN_VARIABLE};
use std::time::{Duration, Instant};

/// How long the master waits for a driver whose agent is lost. Either that agent must reregister, or the driver must
/// call the master itself.
const DRIVER_UNREACHABLE_TIMEOUT: Duration = Duration::from_secs(3);
/// How long each call extends an unreachable driver's deadline. An RDD driver calls at least once per heartbeat
/// interval, and this covers two intervals.
const DRIVER_HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(12);
/// How many times an RDD app's driver is restarted after a drain without using one of its retries.
const MAX_DRAIN_RESTARTS: usize = 3;

impl MasterState {
    pub(super) fn queue_driver(&mut self, id: &AppId) {
        let app = self.apps.get_mut(id).expect("the caller checked that the app exists");
        let resources = app.program.as_ref().expect("a live app with a driver has its program").resources;
        let client = self.allocator.add_driver(&app.tenant, id.clone(), resources);
        app.state = AppState::Queued;
        app.driver = DriverState::Queued(client);
        self.allocator.set_driver_paused(client, self.must_pause_drivers(&self.apps[id].tenant));
    }

    fn must_pause_drivers(&self, tenant: &str) -> bool {
        self.pending_writes.error.is_some() || self.is_revoked(tenant)
    }

    /// Pauses or resumes each queued driver, after a commit has failed or recovered, or a tenant's token has changed.
    pub(super) fn update_paused_drivers(&mut self) {
        for app in self.apps.values() {
            if let DriverState::Queued(client) = app.driver {
                self.allocator.set_driver_paused(client, self.must_pause_drivers(&app.tenant));
            }
        }
    }

    pub(super) fn start_driver(&mut self, allocation: Allocation) {
        let holder = allocation.owner.clone();
        let token = self.random.generate_token(self.config.certificate_pin.as_deref());
        let id = &holder.identity.app.clone();
        let agent = holder.agent.clone();
        let mut command = self.apps[id].program.as_ref().expect("a queued app has its program").command.clone();
        let driver_variables = [
            (MASTER_VARIABLE, self.agents[&agent].registration.master_url.trim_start_matches("http://").into()),
            (TOKEN_VARIABLE, token.reveal().into()),
            (APP_ID_VARIABLE, id.to_string()),
            (APP_NAME_VARIABLE, self.apps[id].name.clone()),
        ];
        if let Some(environment) = &mut command.environment {
            environment.variables.extend(driver_variables.map(|(name, value)| Variable::new(name, value)));
        }

        let process = self.start_process(holder, vec![allocation], ProcessKind::Driver, command);
        let log_location = self.create_log_location(agent, process);
        let app = self.get_app_mut(id);
        app.state = AppState::Running;
        app.driver = DriverState::Started(process);
        app.token_fingerprint = Some(token.compute_fingerprint());
        app.attempts.push(log_location);
        self.register_driver_token(id);
        self.update_replaceability(id);
        self.persist_now(id);
    }

    /// If the driver of app `id` has retries left, tells its agent whether to suspend it on losing contact with the
    /// master. An RDD app's driver is not suspended: it is not replaced while it can reach the master itself, and it
    /// exits once it has been replaced.
    pub(super) fn update_replaceability(&mut self, id: &AppId) {
        let app = &self.apps[id];
        if let DriverState::Started(process) = app.driver
            && app.program.as_ref().is_some_and(|program| program.retries > 0)
        {
            let is_replaceable = !app.frameworks.iter().any(|info| info.holds_leases());
            self.send_to_process_agent(process, MasterToAgent::SetReplaceable(process, is_replaceable));
        }
    }

    pub(super) fn create_log_location(&self, agent: AgentId, process: ProcessId) -> LogLocation {
        let keep_bytes = self.agents[&agent].registration.max_log_size.0.min(self.config.max_log_bytes);
        LogLocation { agent, process, keep_bytes, expected_lengths: None }
    }

    /// Registers the token of app `id`'s driver, so that the driver can authenticate with it.
    pub(super) fn register_driver_token(&mut self, id: &AppId) {
        let app = &self.apps[id];
        if let (Some(fingerprint), Some(program)) = (app.token_fingerprint.clone(), &app.program) {
            let is_restricted = program.tenant_token_fingerprint != self.get_token_fingerprint(&app.tenant);
            self.authenticator.add_driver_token(fingerprint, &app.tenant, id.clone(), is_restricted);
        }
    }

    /// Shrinks the allocation of app `id`'s driver to the minimum, once the app is known to hold leases. Otherwise its
    /// own executors would wait for the resources that the driver holds. The submitted request becomes the app's limit.
    pub(super) fn shrink_driver(&mut self, id: &AppId) {
        self.get_app_mut(id).holds_leases = true;
        let app = &self.apps[id];
        let DriverState::Started(process) = app.driver else { return };
        let Some(allocation) = self.processes.get_mut(&process).and_then(|process| process.allocations.first_mut())
        else {
            return;
        };
        let requested = std::mem::replace(&mut allocation.resources, DEFAULT_DRIVER_RESOURCES);
        if requested == DEFAULT_DRIVER_RESOURCES {
            return;
        }
        self.allocator
            .release_allocation(&Allocation { resources: requested - DEFAULT_DRIVER_RESOURCES, ..allocation.clone() });
        let mut limit = UNLIMITED;
        if requested.cpu_millis > 0 {
            limit.cpu_millis = requested.cpu_millis.max(MIN_APP_RESOURCES.cpu_millis);
        }
        if app.memory_limit.is_some() {
            limit.memory_millis = requested.memory_millis.max(MIN_APP_RESOURCES.memory_millis);
        }
        self.allocator.set_app_limit(allocation.owner.client, limit);
    }

    pub(super) fn handle_driver_termination(&mut self, id: &AppId, reason: &TerminationReason) {
        if let TerminationReason::AgentLost(_) = reason {
            self.mark_driver_unreachable(id, self.now + DRIVER_UNREACHABLE_TIMEOUT);
        } else {
            self.retry_or_end_app(id, reason);
        }
    }

    pub(super) fn mark_driver_unreachable(&mut self, id: &AppId, deadline: Instant) {
        self.get_app_mut(id).driver = DriverState::Unreachable { deadline };
        self.unreachable_driver_apps.insert(id.clone());
    }

    /// Extends the deadline of app `id`'s driver if it is marked as unreachable. A call from the app shows that the
    /// driver is running, even though its agent is lost.
    pub fn extend_driver_deadline(&mut self, id: &AppId) {
        if let Some(DriverState::Unreachable { deadline }) = self.apps.get_mut(id).map(|app| &mut app.driver) {
            *deadline = self.now + DRIVER_HEARTBEAT_TIMEOUT;
        }
    }

    /// Marks as lost each driver that has been unreachable past its deadline. Returns the next deadline.
    pub(super) fn check_driver_timeouts(&mut self) -> Option<Instant> {
        let unreachable_drivers =
            self.unreachable_driver_apps.iter().filter_map(|id| match self.apps.get(id)?.driver {
                DriverState::Unreachable { deadline } => Some((id.clone(), deadline)),
                _ => None,
            });
        let (expired, waiting): (Vec<_>, Vec<_>) = unreachable_drivers.partition(|(_, deadline)| *deadline <= self.now);
        for (id, _) in expired {
            let agent = self.apps[&id].attempts.last().expect("an unreachable driver has an attempt").agent.to_string();
            self.retry_or_end_app(&id, &TerminationReason::AgentLost(agent));
        }
        let next_deadline = waiting.iter().map(|(_, deadline)| *deadline).min();
        self.unreachable_driver_apps = waiting.into_iter().map(|(id, _)| id).collect();
        next_deadline
    }

    fn retry_or_end_app(&mut self, id: &AppId, reason: &TerminationReason) {
        let app = self.get_app_mut(id);
        let exit_code = reason.get_exit_code();
        // A drain restarts an RDD app without using a retry. The count is limited, so that an app that runs for longer
        // than every agent's time limit still ends.
        let may_restart_after_drain = app.holds_leases && app.attempts.len() <= MAX_DRAIN_RESTARTS;
        let is_drain_restart = may_restart_after_drain && matches!(reason, TerminationReason::Drained { .. });
        // A retry would exceed the same memory limit, or lack the same stdin.
        let may_retry = exit_code != Some(0)
            && !app.is_killed
            && !matches!(reason, TerminationReason::OutOfMemory(_) | TerminationReason::StdinLost(_));
        match app.program.as_mut().filter(|program| may_retry && (is_drain_restart || program.retries > 0)) {
            Some(program) => {
                program.retries -= u32::from(!is_drain_restart);
                app.retry_reason = Some(reason.to_string());
                tracing::info!(app = %id, reason = %reason, "restarting the driver");
                self.restart_driver(id);
            }
            None => {
                if let TerminationReason::Exited { stderr_excerpt: last_stderr, .. } = reason {
                    app.stderr_summary = Some(last_stderr.clone()).filter(|summary| !summary.is_empty());
                }
                self.end_app(id, exit_code, (exit_code != Some(0)).then(|| reason.to_string()));
            }
        }
    }

    /// Queues a new driver for app `id`, whose previous driver is gone. If the app was killed, ends it instead.
    pub(super) fn restart_driver(&mut self, id: &AppId) {
        if self.apps[id].is_killed {
            return self.end_app(id, None, None);
        }
        self.clean_up_driver(id, &format!("{id} is being restarted"));
        self.queue_driver(id);
        self.persist_now(id);
    }

    /// Revokes the token of app `id`'s driver, and removes its frameworks and their processes. Each framework is sent
    /// `error_message`.
    pub(super) fn clean_up_driver(&mut self, id: &AppId, error_message: &str) {
        let app = self.get_app_mut(id);
        app.driver = DriverState::None;
        let frameworks = Vec::from_iter(app.framework_ids().cloned());
        if let Some(fingerprint) = app.token_fingerprint.take() {
            self.authenticator.revoke_token(&fingerprint);
        }
        for framework in &frameworks {
            self.remove_framework(framework, Some(error_message));
        }
    }
}
