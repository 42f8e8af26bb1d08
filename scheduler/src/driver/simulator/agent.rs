//! A model of an agent, around the real process registry. It runs only executors.

use super::master_host::{Peer, RETRY_INTERVAL};
use super::{AgentNumber, Connection, ProcessId, Simulation, SimulationEvent};
use firesteel_executor::messages::ExecutorId;
use firesteel_protocol::enforcement::{Enforcement, IsolationMode};
use firesteel_protocol::mesos::{Blob, Source, TaskState, TaskStatus, executor};
use firesteel_protocol::{AgentId, Resources, Size, TaskId};
use firesteel_resource_manager::agent::ProcessRegistry;
use firesteel_resource_manager::agent_protocol::{
    self, AgentSnapshot, AgentToMaster, LaunchSpec, MasterToAgent, PING_INTERVAL, ProcessInfo, ProcessKind,
    RegisterAgent, Registration, TerminationReason, VersionInfo,
};
use firesteel_resource_manager::master::state::StreamId;
use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

/// The time until a crashed or drained agent is replaced, and the minimum duration of a partition.
const OUTAGE_DURATION: Duration = Duration::from_secs(3);
const SHUTDOWN_GRACE_PERIOD: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Agent {
    total: Resources,
    /// The stream that the agent considers open.
    stream: Option<StreamId>,
    partitioned_until: Option<Instant>,
    registry: ProcessRegistry,
    executors: BTreeMap<agent_protocol::ProcessId, ProcessId>,
    unacknowledged_reports: Vec<AgentToMaster>,
    is_batch_in_flight: bool,
}

fn to_agent_id(number: AgentNumber) -> AgentId {
    AgentId(format!("agent-{number}"))
}

impl Simulation {
    pub(super) fn start_agent(&mut self, total: Resources) {
        self.agent_count += 1;
        self.agents.insert(self.agent_count, Agent { total, ..Agent::default() });
        self.register_agent(self.agent_count);
        self.schedule_within(PING_INTERVAL, SimulationEvent::AgentHeartbeat(self.agent_count));
    }

    pub(super) fn register_agent(&mut self, number: AgentNumber) {
        let Some(agent) = self.agents.get_mut(&number).filter(|agent| agent.stream.is_none()) else { return };
        if self.master.state.is_none() || agent.partitioned_until.is_some_and(|until| self.now < until) {
            return self.schedule_after(RETRY_INTERVAL, SimulationEvent::RegisterAgent(number));
        }
        let registration = Registration {
            id: to_agent_id(number),
            hostname: format!("host-{number}"),
            endpoint: (Ipv4Addr::LOCALHOST, 0).into(),
            advertise: Ipv4Addr::LOCALHOST.into(),
            address_error: None,
            master_url: String::new(),
            resources: agent.total,
            max_log_size: Size(0),
            enforcement: Enforcement { isolation: IsolationMode::Users, ..Enforcement::default() },
            job: None,
        };
        let mut snapshot = AgentSnapshot::default();
        agent.registry.fill_snapshot(&mut snapshot);
        snapshot.apps = snapshot.processes.iter().map(|process| process.app.clone()).collect();
        let request = RegisterAgent { release: VersionInfo::current(), registration, snapshot };
        let stream = self.master.open_stream(Peer::Agent(number));
        agent.stream = Some(stream);
        match self.apply_master_event(|state| state.register_agent(request, stream)) {
            Ok(()) => self.send_reports(number),
            // The agent has confirmed its shutdown, but did not receive the acknowledgement.
            Err(_) => self.replace_agent(number),
        }
    }

    pub(super) fn is_agent_stream(&self, number: AgentNumber, stream: StreamId) -> bool {
        self.agents.get(&number).is_some_and(|agent| agent.stream == Some(stream))
    }

    /// Drops the agent's stream with the messages in transit, and registers the agent again.
    pub(super) fn reconnect_agent(&mut self, number: AgentNumber) {
        let agent = self.agents.get_mut(&number).expect("the agent is running");
        if agent.stream.take().is_some() {
            agent.is_batch_in_flight = false;
            agent.unacknowledged_reports.retain(|report| !matches!(report, AgentToMaster::ShuttingDown));
            self.schedule_within(RETRY_INTERVAL, SimulationEvent::RegisterAgent(number));
        }
    }

    /// Crashes the agent, or partitions it from the master. The master detects that either immediately, because the
    /// stream closes, or by the heartbeat timeout.
    pub(super) fn lose_agent(&mut self, number: AgentNumber) {
        if self.random.bool() {
            self.close_agent_stream(number);
        }
        if self.random.bool() {
            return self.replace_agent(number);
        }
        let duration = OUTAGE_DURATION * self.random.u32(1..=3);
        self.agents.get_mut(&number).expect("the agent is running").partitioned_until = Some(self.now + duration);
        self.reconnect_agent(number);
    }

    fn close_agent_stream(&mut self, number: AgentNumber) {
        if let Some(stream) = self.agents[&number].stream
            && self.master.streams.remove(&stream).is_some()
        {
            self.apply_master_event(|state| state.handle_agent_disconnect(&to_agent_id(number), stream));
        }
    }

    /// Ends the agent, and later starts one of the same size. Its executors may outlive it for a while.
    fn replace_agent(&mut self, number: AgentNumber) {
        let agent = self.agents.remove(&number).expect("the agent is running");
        for id in agent.executors.into_values() {
            self.schedule_within(OUTAGE_DURATION, SimulationEvent::Kill(id));
        }
        self.schedule_after(OUTAGE_DURATION, SimulationEvent::StartAgent(agent.total));
    }

    /// Requests a drain as the administrator, and retries until the master has stored it or the agent has exited.
    pub(super) fn drain_agent(&mut self, number: AgentNumber, timeout: Duration) {
        let reply = self.commit_proposal(|state| state.propose_drain(&to_agent_id(number), true, Some(timeout)).ok());
        if reply.is_none() && self.agents.contains_key(&number) {
            self.schedule_after(RETRY_INTERVAL, SimulationEvent::Drain(number, timeout));
        }
    }

    pub(super) fn send_agent_heartbeat(&mut self, number: AgentNumber) {
        let Some(agent) = self.agents.get(&number) else { return };
        if agent.stream.is_some_and(|stream| self.master.streams.contains_key(&stream)) {
            let state = self.master.state.as_mut().expect("a master with a stream is up");
            state.record_heartbeat(&to_agent_id(number)).expect("an agent with a stream is registered");
        }
        self.schedule_after(PING_INTERVAL, SimulationEvent::AgentHeartbeat(number));
    }

    pub(super) fn deliver_agent_message(&mut self, number: AgentNumber, stream: StreamId, message: MasterToAgent) {
        let Some(agent) = self.agents.get_mut(&number).filter(|agent| agent.stream == Some(stream)) else { return };
        agent.registry.record_message(&message);
        match message {
            MasterToAgent::LaunchProcess(launch) => self.launch_executor(number, *launch),
            MasterToAgent::LaunchTask(process, task, _) if let Some(&id) = agent.executors.get(&process) => {
                self.open_lease(id, task.id, task.resources)
            }
            MasterToAgent::DeliverEvent(process, executor::Event::Kill { kill })
                if let Some(&id) = agent.executors.get(&process) =>
            {
                self.close_lease(id, kill.task_id)
            }
            MasterToAgent::StopProcess(process, grace_period) => {
                let event = SimulationEvent::StopProcess(number, process);
                self.schedule_within(grace_period.unwrap_or(SHUTDOWN_GRACE_PERIOD), event);
            }
            MasterToAgent::Shutdown => self.queue_report(number, AgentToMaster::ShuttingDown),
            _ => {}
        }
    }

    fn launch_executor(&mut self, number: AgentNumber, launch: LaunchSpec) {
        let ProcessInfo { kind: ProcessKind::Executor(info), framework: Some((framework, _)) } = launch.process_info
        else {
            panic!("the master has launched a process that is not an executor");
        };
        let id = (framework.name.parse().unwrap(), ExecutorId(info.executor_id.0.parse().unwrap()));
        // A driver that has subscribed as a new framework may reuse the id of an executor that is being stopped.
        self.kill_process(id);
        self.agents.get_mut(&number).expect("the agent is running").executors.insert(launch.process, id);
        self.start_executor(id);
    }

    pub(super) fn stop_process(&mut self, number: AgentNumber, process: agent_protocol::ProcessId) {
        if let Some(&id) = self.agents.get(&number).and_then(|agent| agent.executors.get(&process)) {
            self.kill_process(id);
        }
    }

    /// Returns the agent of executor `id` and the master's id for that process, unless the agent has crashed.
    fn find_agent_process(&self, id: ProcessId) -> Option<(AgentNumber, agent_protocol::ProcessId)> {
        self.agents.iter().find_map(|(number, agent)| {
            let (process, _) = agent.executors.iter().find(|(_, executor)| **executor == id)?;
            Some((*number, *process))
        })
    }

    /// Whether the master has executor `id`, and can send messages to its agent.
    pub(super) fn can_master_reach(&self, id: ProcessId) -> bool {
        let Some((number, process)) = self.find_agent_process(id) else { return false };
        self.agents[&number].stream.is_some()
            && self.master.state.as_ref().is_some_and(|state| state.processes.contains_key(&process))
    }

    pub(super) fn report_executor_exit(&mut self, id: ProcessId) {
        let Some((number, process)) = self.find_agent_process(id) else { return };
        self.agents.get_mut(&number).expect("the agent was found above").executors.remove(&process);
        let reason = TerminationReason::Exited { wait_status: 9, stderr_excerpt: String::new() };
        self.queue_report(number, AgentToMaster::ProcessTerminated(process, reason));
    }

    pub(super) fn report_lease_state(&mut self, id: ProcessId, lease: TaskId, state: TaskState) {
        let Some((number, process)) = self.find_agent_process(id) else { return };
        let status = TaskStatus {
            uuid: Some(Blob(self.random.u128(..).to_le_bytes().into())),
            ..TaskStatus::with_timestamp(lease, state, Source::Executor, self.get_timestamp().unix_seconds)
        };
        self.queue_report(number, AgentToMaster::StatusUpdate(process, Box::new(status)));
    }

    fn queue_report(&mut self, number: AgentNumber, report: AgentToMaster) {
        self.agents.get_mut(&number).expect("the agent is running").unacknowledged_reports.push(report);
        self.send_reports(number);
    }

    /// Sends all unacknowledged reports as one batch, unless another batch is in flight.
    fn send_reports(&mut self, number: AgentNumber) {
        let agent = self.agents.get_mut(&number).expect("the agent is running");
        if let Some(stream) = agent.stream
            && !agent.is_batch_in_flight
            && !agent.unacknowledged_reports.is_empty()
        {
            agent.is_batch_in_flight = true;
            let batch = agent.unacknowledged_reports.clone();
            self.send(Connection::FromAgent(number), SimulationEvent::FromAgent(number, stream, batch));
        }
    }

    pub(super) fn deliver_reports(&mut self, number: AgentNumber, stream: StreamId, reports: Vec<AgentToMaster>) {
        if self.is_agent_stream(number, stream) && self.master.streams.contains_key(&stream) {
            let acknowledgement = SimulationEvent::ReportsAcknowledged(number, stream, reports.len());
            let result = self.apply_master_event(|state| state.handle_agent_reports(&to_agent_id(number), reports));
            result.expect("an agent with a stream is registered");
            self.send(Connection::ToAgent(number), acknowledgement);
        }
    }

    pub(super) fn acknowledge_reports(&mut self, number: AgentNumber, stream: StreamId, report_count: usize) {
        let Some(agent) = self.agents.get_mut(&number).filter(|agent| agent.stream == Some(stream)) else { return };
        agent.is_batch_in_flight = false;
        let mut is_exiting = false;
        for report in agent.unacknowledged_reports.drain(..report_count) {
            agent.registry.record_acknowledged_report(&report);
            is_exiting |= matches!(report, AgentToMaster::ShuttingDown);
        }
        if is_exiting {
            self.close_agent_stream(number);
            self.replace_agent(number);
        } else {
            self.send_reports(number);
        }
    }
}
