//! Tests of the state machine, on a harness with one agent, a simulated clock and a disk in memory.

mod agents;
mod apps;
mod commits;
mod frameworks;

use super::*;
use crate::agent::ProcessRegistry;
use crate::agent_protocol::{
    AgentSnapshot, AgentToMaster, LaunchSpec, MasterToAgent, RegisterAgent, Registration, TerminationReason,
    VersionInfo,
};
use crate::web::ApiError;
use firesteel_protocol::api::{AppState, Submission};
use firesteel_protocol::enforcement::{Enforcement, IsolationMode};
use firesteel_protocol::mesos::scheduler::{Call, Event, Offer, Subscribe};
use firesteel_protocol::mesos::{CommandInfo, TaskInfo, TaskState, TaskStatus};
use firesteel_protocol::{Cpus, Resources, Size};
use std::{net::Ipv4Addr, time::Duration};

const AGENT: &str = "agent-1";
const SECOND: Duration = Duration::from_secs(1);

/// Returns the registration of an agent with one core.
pub fn create_registration(id: &str, snapshot: AgentSnapshot) -> RegisterAgent {
    let registration = Registration {
        id: id.into(),
        hostname: "host".into(),
        endpoint: (Ipv4Addr::LOCALHOST, 0).into(),
        advertise: Ipv4Addr::LOCALHOST.into(),
        address_error: None,
        master_url: String::new(),
        resources: Resources::new(1, 1024),
        max_log_size: Size(1 << 30),
        enforcement: Enforcement { isolation: IsolationMode::Users, ..Enforcement::default() },
        job: None,
    };
    RegisterAgent { release: VersionInfo::current(), registration, snapshot }
}

/// Returns a submission that requests one core.
pub fn create_submission(retries: u32) -> Submission {
    Submission { command: vec!["program".into()], cpus: Some(Cpus(1000)), retries, ..Submission::default() }
}

fn restore_state(now: Timestamp, records: &StoredRecords, seed: u8) -> MasterState {
    let config = StateConfig {
        address: (Ipv4Addr::LOCALHOST, 0).into(),
        certificate_pin: None,
        no_auth: false,
        state_directory: PathBuf::new(),
        state_directory_identity: None,
        max_log_bytes: u64::MAX,
    };
    let secrets = Secrets {
        administrator_token: "administrator".to_string().into(),
        join_token: "join".to_string().into(),
        seed: [seed; 32],
    };
    MasterState::restore(config, secrets, now, records).unwrap()
}

struct Harness {
    state: MasterState,
    now: Timestamp,
    records: StoredRecords,
    is_disk_full: bool,
    restart_count: u8,
    stream_count: u128,
    /// The agent sends heartbeats while this is set.
    agent_stream: Option<StreamId>,
    agent_registry: ProcessRegistry,
    /// The released effects that the test has not taken yet, by receiver.
    agent_messages: Vec<MasterToAgent>,
    framework_events: Vec<Event>,
    other_effects: Vec<Effect>,
}

impl Harness {
    /// Starts a master with a registered agent.
    fn new() -> Self {
        let now = Timestamp { instant: Instant::now(), unix_seconds: 1e9 };
        let mut harness = Self {
            state: restore_state(now, &StoredRecords::default(), 0),
            now,
            records: StoredRecords::default(),
            is_disk_full: false,
            restart_count: 0,
            stream_count: 0,
            agent_stream: None,
            agent_registry: ProcessRegistry::default(),
            agent_messages: Vec::new(),
            framework_events: Vec::new(),
            other_effects: Vec::new(),
        };
        harness.register_agent().unwrap();
        harness
    }

    /// Replaces the master with one that has only the committed writes, on a disk that has space.
    fn restart_master(&mut self) {
        self.restart_count += 1;
        self.is_disk_full = false;
        self.agent_stream = None;
        self.now = self.now + SECOND;
        self.state = restore_state(self.now, &self.records, self.restart_count);
        self.finish_event();
    }

    fn apply<R>(&mut self, event: impl FnOnce(&mut MasterState) -> R) -> R {
        let reply = self.state.apply(self.now, event);
        self.finish_event();
        reply
    }

    fn commit_proposal<R: 'static>(
        &mut self,
        propose: impl FnOnce(&mut MasterState) -> Result<Proposal<R>, ApiError>,
    ) -> R {
        let proposal = propose(&mut self.state).unwrap();
        for write in proposal.writes() {
            self.records.apply_write(write.clone());
        }
        let reply = self.state.apply_proposal(self.now, proposal);
        self.finish_event();
        reply
    }

    fn finish_event(&mut self) {
        while let Some(transaction) = self.state.poll_transaction() {
            if self.is_disk_full {
                transaction.finish(Err("the disk is full".into()));
                continue;
            }
            for write in transaction.writes() {
                self.records.apply_write(write.clone());
            }
            transaction.finish(Ok(()));
        }
        for effect in self.state.poll_effects() {
            match effect {
                Effect::SendToAgent(stream, _) if Some(stream) != self.agent_stream => {}
                Effect::SendToAgent(_, message) => {
                    self.agent_registry.record_message(&message);
                    self.agent_messages.push(message);
                }
                Effect::SendToFramework(_, event) => self.framework_events.push(event),
                effect => self.other_effects.push(effect),
            }
        }
    }

    /// Advances the clock by `duration`, and applies an empty event at each deadline.
    fn advance_time(&mut self, duration: Duration) {
        let end = self.now + duration;
        while let Some(deadline) = self.state.get_next_deadline().filter(|deadline| *deadline <= end.instant) {
            self.now = self.now + (deadline - self.now.instant);
            if self.agent_stream.is_some() {
                self.state.record_heartbeat(&AGENT.into()).unwrap();
            }
            self.apply(|_| {});
        }
        self.now = end;
        self.state.set_time(end);
    }

    fn open_stream(&mut self) -> StreamId {
        self.stream_count += 1;
        StreamId(self.stream_count)
    }

    fn register_agent(&mut self) -> Result<(), ApiError> {
        let mut snapshot = AgentSnapshot::default();
        self.agent_registry.fill_snapshot(&mut snapshot);
        let stream = self.open_stream();
        self.agent_stream = Some(stream);
        self.apply(|state| state.register_agent(create_registration(AGENT, snapshot), stream))
    }

    fn disconnect_agent(&mut self) {
        let stream = self.agent_stream.take().unwrap();
        self.apply(|state| state.handle_agent_disconnect(&AGENT.into(), stream));
    }

    /// Sends `report`. As in the agent, an exit that is not stored stays in its registry.
    fn send_report(&mut self, report: AgentToMaster) {
        self.apply(|state| state.handle_agent_reports(&AGENT.into(), vec![report.clone()])).unwrap();
        if !matches!(report, AgentToMaster::ProcessTerminated(id, _) if self.state.is_driver_uncommitted(id)) {
            self.agent_registry.record_acknowledged_report(&report);
        }
    }

    fn exit_process(&mut self, id: ProcessId, exit_code: i32) {
        let reason = TerminationReason::Exited { wait_status: exit_code << 8, stderr_excerpt: String::new() };
        self.send_report(AgentToMaster::ProcessTerminated(id, reason));
    }

    fn submit_app(&mut self, retries: u32) -> AppId {
        self.commit_proposal(|state| {
            state.propose_submission(&Caller::administrator(), create_submission(retries), None)
        })
    }

    /// Submits an app, and returns it with its driver's process.
    fn start_app(&mut self, retries: u32) -> (AppId, ProcessId) {
        let id = self.submit_app(retries);
        (id, self.take_only_launch().process)
    }

    fn describe_app(&self, id: &AppId) -> api::App {
        self.state.describe_app(&Caller::administrator(), id).unwrap()
    }

    fn get_app_state(&self, id: &AppId) -> AppState {
        self.describe_app(id).state
    }

    fn take_launches(&mut self) -> Vec<LaunchSpec> {
        extract_all(&mut self.agent_messages, |message| match message {
            MasterToAgent::LaunchProcess(launch) => Some((**launch).clone()),
            _ => None,
        })
    }

    fn take_only_launch(&mut self) -> LaunchSpec {
        let [launch] = self.take_launches().try_into().expect("one process should have been launched");
        launch
    }

    fn take_stopped_processes(&mut self) -> Vec<ProcessId> {
        extract_all(&mut self.agent_messages, |message| match message {
            MasterToAgent::StopProcess(id, _) => Some(*id),
            _ => None,
        })
    }

    fn subscribe(&mut self, id: Option<FrameworkId>) -> FrameworkId {
        self.subscribe_with_info(FrameworkInfo { id, ..FrameworkInfo::default() })
    }

    fn subscribe_with_info(&mut self, framework_info: FrameworkInfo) -> FrameworkId {
        let stream = self.open_stream();
        let subscribe = Subscribe { framework_info, suppressed_roles: Vec::new() };
        self.commit_proposal(|state| state.propose_subscription(&Caller::administrator(), subscribe, stream))
    }

    fn send_call(&mut self, id: &FrameworkId, call: Call) -> Result<(), ApiError> {
        let stream = self.state.frameworks[id].stream_id();
        self.apply(|state| state.handle_scheduler_call(&Caller::administrator(), id, stream, call))
    }

    fn take_offers(&mut self) -> Vec<Offer> {
        let batches = extract_all(&mut self.framework_events, |event| match event {
            Event::Offers { offers } => Some(offers.offers.clone()),
            _ => None,
        });
        batches.concat()
    }

    fn take_updates(&mut self) -> Vec<TaskStatus> {
        extract_all(&mut self.framework_events, |event| match event {
            Event::Update { update } => Some(update.status.clone()),
            _ => None,
        })
    }

    fn take_task_states(&mut self) -> Vec<TaskState> {
        self.take_updates().iter().map(|status| status.state).collect()
    }

    /// Launches the command task `task`, with half a core, on the framework's latest offer.
    fn launch_command(&mut self, framework: &FrameworkId) {
        let offer = self.take_offers().pop().unwrap();
        let resources = Resources { cpu_millis: 500, ..Resources::new(0, 32) };
        let task = TaskInfo {
            command: Some(CommandInfo::without_shell("program".into(), Vec::new(), [])),
            ..TaskInfo::new("task", "task".into(), offer.agent_id, resources)
        };
        self.send_call(framework, Call::launch(offer.id, vec![task])).unwrap();
    }
}

/// Removes the `items` that `convert` accepts, and returns its results.
fn extract_all<T, R>(items: &mut Vec<T>, convert: impl Fn(&T) -> Option<R>) -> Vec<R> {
    items.extract_if(.., |item| convert(item).is_some()).filter_map(|item| convert(&item)).collect()
}
