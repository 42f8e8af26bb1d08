//! Connected agents, and the processes that the master runs on them.

use super::MasterState;
use super::agent_records::Departure;
use super::draining::DrainState;
use super::outbox::{Dependency, Effect, Outbox, StreamId};
use super::reachability::Reachability;
use super::tenants::ISOLATION_HINT;
use crate::agent_protocol::{
    AgentRegistered, AgentToMaster, LaunchSpec, MasterToAgent, PING_INTERVAL, ProcessId, ProcessInfo, ProcessKind,
    RegisterAgent, Registration, TerminationReason,
};
use crate::allocator::{Allocation, AllocationOwner};
use crate::web::ApiError;
use firesteel_protocol::mesos::CommandInfo;
use firesteel_protocol::mesos::scheduler::{Event, Failure, Message};
use firesteel_protocol::{AgentId, Resources, Size};
use std::time::{Duration, Instant};

/// With this limit, an unresponsive agent is marked as lost within 8 s.
const MAX_MISSED_HEARTBEATS: u32 = 7;

pub struct Agent {
    pub registration: Registration,
    pub draining: Option<DrainState>,
    pub reachability: Reachability,
    /// Whether the agent has reported that it is exiting.
    pub is_exiting: bool,
    /// The number of consecutive checks without a message from the agent.
    missed_heartbeats: u32,
    /// The fingerprint of the token that is valid until the agent disconnects.
    session_fingerprint: String,
    stream: StreamId,
}

impl Agent {
    /// Whether the agent has missed several heartbeats. One missed check is normal, because it can fall between two
    /// heartbeats.
    pub fn is_silent(&self) -> bool {
        self.missed_heartbeats > 2
    }

    /// Returns the departure to record if the agent has reported that it is exiting, and `None` otherwise.
    pub fn get_confirmed_departure(&self, left_at: f64) -> Option<Departure> {
        let is_drained = self.draining.as_ref().is_some_and(|draining| draining.is_shutdown_requested);
        self.is_exiting
            .then(|| Departure::stopped(if is_drained { "it was drained" } else { "it was shut down" }, left_at))
    }

    /// Queues `message`, which is sent once the writes of `dependency` have committed.
    pub fn send(&self, outbox: &mut Outbox, dependency: Dependency, message: MasterToAgent) {
        outbox.push(dependency, Effect::SendToAgent(self.stream, message));
    }
}

pub struct Process {
    pub holder: AllocationOwner,
    /// The allocations to release when the process exits, excluding those of its live tasks.
    pub allocations: Vec<Allocation>,
    pub kind: ProcessKind,
    pub pid: Option<u32>,
    /// Why the master is killing the process. This is reported instead of its exit status.
    pub kill_reason: Option<TerminationReason>,
}

impl MasterState {
    /// Registers a new or returning agent, whose messages go to `stream`.
    pub fn register_agent(&mut self, request: RegisterAgent, stream: StreamId) -> Result<(), ApiError> {
        let RegisterAgent { registration, snapshot, .. } = request;
        let id = registration.id.clone();
        if self.is_agent_gone(&id) {
            return Err(ApiError::forbidden(format!("{id} was drained and marked as gone")));
        }
        if self.needs_isolation() && !registration.enforcement.isolates_tenants() {
            return Err(ApiError::forbidden(format!(
                "this cluster has tenants, which the agent cannot isolate; {ISOLATION_HINT}"
            )));
        }
        // The agent may have detected its broken connection before the master did.
        self.remove_agent(&id, Departure::lost("it connected again", self.unix_seconds));
        let draining = self.record_registration(&registration).map(|drain| self.create_drain_state(drain));
        tracing::info!(agent = %id, host = registration.hostname, resources = %registration.resources, "agent joined");
        let token = self.random.generate_token(self.config.certificate_pin.as_deref());
        self.authenticator.add_agent_token(&token, id.clone());
        self.allocator.add_agent(id.clone(), registration.resources);
        if registration.job.is_some() {
            self.allocator.mark_transient(&id);
        }
        let agent = Agent {
            reachability: Reachability::new(&registration, self.now),
            registration,
            draining,
            is_exiting: false,
            missed_heartbeats: 0,
            session_fingerprint: token.compute_fingerprint(),
            stream,
        };
        agent.send(
            &mut self.outbox,
            Dependency::None,
            MasterToAgent::Registered(AgentRegistered {
                no_auth: self.authenticator.no_auth,
                token,
                master_state_directory: self.config.state_directory.clone(),
                state_directory_identity: self.config.state_directory_identity.clone(),
            }),
        );
        for (tenant, group) in self.groups.iter().filter(|_| !snapshot.apps.is_empty()) {
            agent.send(
                &mut self.outbox,
                Dependency::None,
                MasterToAgent::SetTenantWeight(tenant.clone(), group.settings.weight.unwrap_or(1.0)),
            );
        }
        self.agents.insert(id.clone(), agent);
        self.check_new_address(&id);
        self.update_schedulability(&id);
        self.recover_processes(&id, snapshot);
        Ok(())
    }

    /// Removes agent `id`, whose `stream` has closed. Does nothing if the agent has reregistered on another stream.
    pub fn handle_agent_disconnect(&mut self, id: &AgentId, stream: StreamId) {
        let Some(agent) = self.agents.get(id).filter(|agent| agent.stream == stream) else {
            return;
        };
        let departure = agent
            .get_confirmed_departure(self.unix_seconds)
            .unwrap_or_else(|| Departure::lost("its connection to the master closed", self.unix_seconds));
        self.remove_agent(id, departure);
    }

    /// Tells the allocator whether agent `id` accepts new work, and rescinds its offers if it does not.
    pub(super) fn update_schedulability(&mut self, id: &AgentId) {
        let agent = &self.agents[id];
        let is_closed = agent.draining.is_some() || agent.is_exiting || self.is_closed_by_address(id);
        self.allocator.set_agent_closed(id, is_closed);
        if is_closed {
            self.rescind_offers(|offer| offer.owner.agent == *id);
        }
    }

    fn remove_agent(&mut self, id: &AgentId, departure: Departure) {
        if !self.agents.contains_key(id) {
            return;
        }
        tracing::info!(agent = %id, is_confirmed = departure.is_confirmed, "agent left");
        self.record_departure(id, departure);
        self.rescind_offers(|offer| offer.owner.agent == *id);
        for process in self.find_processes(|process| process.holder.agent == *id) {
            self.handle_process_exit(process, TerminationReason::AgentLost(id.to_string()));
        }
        let agent = self.agents.remove(id).expect("the agent was checked to be connected");
        self.outbox.abort_stream(agent.stream);
        self.authenticator.revoke_token(&agent.session_fingerprint);
        self.allocator.remove_agent(id);
        // The agent is removed from its live apps, so that a restarted master does not wait for it to reregister.
        let live_apps = self.apps.iter_mut().filter(|(_, app)| !app.state.has_ended());
        let affected_app_ids =
            Vec::from_iter(live_apps.filter_map(|(app_id, app)| app.agents.remove(id).then(|| app_id.clone())));
        for app in &affected_app_ids {
            self.save_framework_state(app);
        }
        for framework in self.frameworks.values() {
            let failure = Failure { agent_id: id.clone(), executor_id: None, status: None, message: None };
            framework.send(&mut self.outbox, Event::Failure { failure });
        }
    }

    /// Increments each agent's missed-heartbeat count once per heartbeat interval, and removes the agents that exceed
    /// the limit. Counting checks instead of elapsed time avoids false timeouts after the master was paused. Returns
    /// the time of the next check.
    pub(super) fn check_agent_heartbeats(&mut self) -> Option<Instant> {
        if self.now >= self.next_agent_check {
            self.next_agent_check = self.now + PING_INTERVAL;
            for agent in self.agents.values_mut() {
                agent.missed_heartbeats += 1;
            }
            let silent = self.agents.iter().filter(|(_, agent)| agent.missed_heartbeats > MAX_MISSED_HEARTBEATS);
            for id in Vec::from_iter(silent.map(|(id, _)| id.clone())) {
                self.remove_agent(&id, Departure::lost("it stopped answering", self.unix_seconds));
            }
            self.recheck_addresses();
        }
        (!self.agents.is_empty()).then_some(self.next_agent_check)
    }

    pub(super) fn find_processes(&self, predicate: impl Fn(&Process) -> bool) -> Vec<ProcessId> {
        self.processes.iter().filter(|(_, process)| predicate(process)).map(|(id, _)| *id).collect()
    }

    /// Starts a process on an agent. The allocator must already have recorded `allocations`.
    pub(super) fn start_process(
        &mut self,
        holder: AllocationOwner,
        allocations: Vec<Allocation>,
        role: ProcessKind,
        mut command: CommandInfo,
    ) -> ProcessId {
        self.last_process_id += 1;
        let id = ProcessId(self.last_process_id);
        let app_id = holder.identity.app.clone();
        let framework =
            holder.identity.framework.as_ref().map(|(id, role)| (self.frameworks[id].info.clone(), role.clone()));
        let log_location = self.create_log_location(holder.agent.clone(), id);
        let app = self.get_app_mut(&app_id);
        // Every process of an app gets exactly the files that were submitted with the app.
        command.files = app.program.as_ref().map(|program| program.command.files.clone()).unwrap_or_default();
        command.umask = command.umask.or(app.program.as_ref().and_then(|program| program.command.umask));
        let stdin = app
            .program
            .as_ref()
            .filter(|_| matches!(role, ProcessKind::Driver))
            .and_then(|program| program.stdin.clone());
        let keep_log_bytes = log_location.keep_bytes;
        let mut has_app_changed = app.agents.insert(holder.agent.clone());
        has_app_changed |= command.program.as_ref().is_some_and(|hash| app.uploads.insert(hash.to_string()));
        if let ProcessKind::Executor(info) = &role {
            app.add_executor_log(&info.executor_id, log_location);
            has_app_changed = true;
        }
        let memory_limit = app.memory_limit;
        let tenant = app.tenant.clone();
        if has_app_changed {
            self.save_framework_state(&app_id);
        }
        let tenant = self.build_tenant_info(&tenant);
        let process_info = ProcessInfo { kind: role.clone(), framework };
        let launch =
            LaunchSpec { process: id, app: app_id, tenant, memory_limit, command, stdin, keep_log_bytes, process_info };
        self.processes.insert(id, Process { holder, allocations, kind: role, pid: None, kill_reason: None });
        self.send_to_process_agent(id, MasterToAgent::LaunchProcess(Box::new(launch)));
        id
    }

    /// Sends `message` to the agent of `process`, unless that process has exited.
    pub(super) fn send_to_process_agent(&mut self, process: ProcessId, message: MasterToAgent) {
        if let Some(process) = self.processes.get(&process) {
            self.agents[&process.holder.agent].send(
                &mut self.outbox,
                Dependency::App(process.holder.identity.app.clone()),
                message,
            );
        }
    }

    /// Kills process `id` with the grace period `grace`, and records `reason` unless it already has a kill reason.
    pub fn kill_process(&mut self, id: ProcessId, reason: TerminationReason, grace: Option<Duration>) {
        if let Some(process) = self.processes.get_mut(&id) {
            process.kill_reason.get_or_insert(reason);
            self.send_to_process_agent(id, MasterToAgent::StopProcess(id, grace));
        }
    }

    /// Returns the resources allocated to process `id` and to its live tasks.
    pub fn get_process_resources(&self, id: &ProcessId) -> Resources {
        let process = &self.processes[id];
        let framework = process.holder.get_framework_id().and_then(|framework| self.frameworks.get(framework));
        let tasks = framework.iter().flat_map(|framework| framework.tasks.values());
        let task_allocations =
            tasks.filter(|task| task.process == *id && !task.state.is_terminal()).map(|task| &task.allocation);
        task_allocations.chain(&process.allocations).map(|allocation| allocation.resources).sum()
    }

    /// Records that agent `id` is alive. This causes no write or effect, so it needs no allocation cycle.
    pub fn record_heartbeat(&mut self, id: &AgentId) -> Result<(), ApiError> {
        self.agents.get_mut(id).ok_or_else(ApiError::unauthorized)?.missed_heartbeats = 0;
        Ok(())
    }

    /// Applies the `reports` of agent `id`, which also count as a heartbeat.
    pub fn handle_agent_reports(&mut self, id: &AgentId, reports: Vec<AgentToMaster>) -> Result<(), ApiError> {
        self.record_heartbeat(id)?;
        for report in reports {
            self.handle_agent_report(id, report);
        }
        Ok(())
    }

    /// Applies one `report`. It may refer to a process that the master removed while the agent was unreachable.
    fn handle_agent_report(&mut self, agent: &AgentId, report: AgentToMaster) {
        let is_on_other_agent = |id| self.processes.get(id).is_some_and(|process| process.holder.agent != *agent);
        match report {
            AgentToMaster::ProcessStarted(ref id, _)
            | AgentToMaster::ProcessTerminated(ref id, _)
            | AgentToMaster::StatusUpdate(ref id, _)
            | AgentToMaster::ExecutorMessage(ref id, _)
            | AgentToMaster::MemoryLimitExceeded(ref id, _)
                if is_on_other_agent(id) => {}
            AgentToMaster::ProcessStarted(id, pid) => self.handle_process_start(id, pid),
            AgentToMaster::LogLengths(app, id, lengths) => self.record_log_lengths(agent, &app, id, lengths),
            AgentToMaster::ProcessTerminated(id, reason) => self.handle_process_exit(id, reason),
            AgentToMaster::StatusUpdate(id, status) => {
                if let Some(holder) = self.processes.get(&id).map(|process| process.holder.clone()) {
                    self.handle_executor_update(id, &holder, *status);
                }
            }
            AgentToMaster::ExecutorMessage(id, data) => {
                if let Some(Process { holder, kind: ProcessKind::Executor(info), .. }) = self.processes.get(&id) {
                    let message =
                        Message { agent_id: holder.agent.clone(), executor_id: info.executor_id.clone(), data };
                    let holder = holder.clone();
                    self.send_to_framework(&holder, Event::Message { message });
                }
            }
            AgentToMaster::MemoryLimitExceeded(id, used) => self.enforce_memory_limit(id, used),
            AgentToMaster::MemoryExhausted(usage) => self.handle_memory_exhaustion(usage),
            AgentToMaster::RequestDrain(timeout) => self.handle_drain_request(agent, timeout),
            AgentToMaster::ProbePort(port) => self.handle_probe_port(agent, port),
            AgentToMaster::ProbeResult(id, error) => self.handle_probe_result(&id, error),
            AgentToMaster::ShuttingDown => {
                self.agents.get_mut(agent).expect("a reporting agent is connected").is_exiting = true;
                self.update_schedulability(agent);
            }
        }
    }

    /// Kills the app of process `id`, whose memory usage `used` exceeds its limit. If the process is an executor of an
    /// RDD app, only that executor is killed, and the app retries its tasks.
    fn enforce_memory_limit(&mut self, id: ProcessId, used: Size) {
        let Some(process) = self.processes.get(&id) else { return };
        let app_id = &process.holder.identity.app;
        let Some(app) = self.apps.get(app_id) else { return };
        let limit = app.memory_limit.unwrap_or_default();
        let kill_reason =
            TerminationReason::OutOfMemory(format!("it used {used}, and its limit is {limit}; raise --mem"));
        let process_ids = match process.kind {
            ProcessKind::Executor(_) if app.holds_leases => vec![id],
            _ => self.find_processes(|process| process.holder.identity.app == *app_id),
        };
        for id in process_ids {
            self.kill_process(id, kill_reason.clone(), Some(Duration::ZERO));
        }
    }

    /// Handles an agent that is out of memory, by killing the process whose `usage` exceeds its allocation by the most.
    fn handle_memory_exhaustion(&mut self, usage: Vec<(ProcessId, Size)>) {
        let known_usage = usage.into_iter().filter(|(id, _)| self.processes.contains_key(id));
        let candidates = known_usage.map(|(id, used)| (id, used, self.get_process_resources(&id).memory()));
        if let Some((id, used, held)) =
            candidates.filter(|(_, used, held)| used.0 > held.0).max_by_key(|(_, used, held)| used.0 - held.0)
        {
            let limit = self.agents[&self.processes[&id].holder.agent].registration.resources.memory();
            let message = format!(
                "it used {used} and held {held} when its agent passed its limit of {limit}; ask for more with --mem"
            );
            self.kill_process(id, TerminationReason::OutOfMemory(message), Some(Duration::ZERO));
        }
    }

    fn handle_process_start(&mut self, id: ProcessId, pid: u32) {
        let Some(process) = self.processes.get_mut(&id) else { return };
        process.pid = Some(pid);
        if let ProcessKind::Command(task) = &process.kind {
            let holder = process.holder.clone();
            let task = task.clone();
            self.handle_command_start(&holder, task);
        }
    }

    fn handle_process_exit(&mut self, id: ProcessId, reason: TerminationReason) {
        let Some(Process { holder, allocations, kind, kill_reason, .. }) = self.processes.remove(&id) else { return };
        let reason = &kill_reason.filter(|_| !matches!(reason, TerminationReason::AgentLost(_))).unwrap_or(reason);
        for allocation in &allocations {
            match kind {
                ProcessKind::Driver => self.allocator.release_driver(allocation),
                _ => self.allocator.release_allocation(allocation),
            }
        }
        match kind {
            ProcessKind::Driver => self.handle_driver_termination(&holder.identity.app, reason),
            ProcessKind::Command(task) => self.handle_command_exit(&holder, task, reason),
            ProcessKind::Executor(info) => {
                self.handle_executor_exit(id, &holder, info.executor_id, reason);
                self.prune_executor_logs(&holder.identity.app);
            }
        }
    }
}
