//! Runs the real master state machine, with a disk in memory and simulated streams and timers.

use super::{AgentNumber, AppId, Connection, Simulation, SimulationEvent};
use firesteel_protocol::api::TenantSettings;
use firesteel_protocol::{Resources, Token};
use firesteel_resource_manager::agent_protocol::MasterToAgent;
use firesteel_resource_manager::master::state::{
    Effect, MasterState, Proposal, Secrets, StateConfig, StoredRecords, StreamId, TenantRequest, Timestamp, Write,
};
use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

/// The system time at the start of each simulation.
const START_UNIX_SECONDS: f64 = 1e9;
const TENANT_COUNT: usize = 2;
/// How long agents and drivers wait before they retry a request to the master.
pub const RETRY_INTERVAL: Duration = Duration::from_millis(200);

/// The receiver of a stream.
#[derive(Clone, Copy, Debug)]
pub enum Peer {
    Agent(AgentNumber),
    Driver(AppId),
}

#[derive(Default)]
pub struct MasterHost {
    /// `None` while the master is down.
    pub state: Option<MasterState>,
    /// The streams that the master considers open.
    pub streams: BTreeMap<StreamId, Peer>,
    disk: Disk,
    stream_count: u128,
    wakes_at: Option<Instant>,
}

/// The only part of the master that survives a crash.
#[derive(Default)]
struct Disk {
    records: StoredRecords,
    full_until: Option<Instant>,
}

impl Disk {
    fn commit(&mut self, now: Instant, writes: &[Write]) -> Result<(), String> {
        if self.full_until.is_some_and(|full_until| now < full_until) {
            return Err("the disk is full".into());
        }
        for write in writes {
            self.records.apply_write(write.clone());
        }
        Ok(())
    }
}

impl MasterHost {
    pub fn open_stream(&mut self, peer: Peer) -> StreamId {
        self.stream_count += 1;
        self.streams.insert(StreamId(self.stream_count), peer);
        StreamId(self.stream_count)
    }

    /// Whether the master is up, and has released every allocation.
    pub fn is_idle(&self) -> bool {
        self.state.as_ref().is_some_and(|state| state.processes.is_empty() && state.allocator.app_usage().is_empty())
    }
}

pub fn get_tenant_token(app: AppId) -> Token {
    Token::from(format!("token-{}", app % TENANT_COUNT))
}

fn check_allocator(state: &MasterState) {
    for (agent, pool) in state.allocator.agents() {
        let processes = state.processes.iter().filter(|(_, process)| process.holder.agent == *agent);
        let used: Resources = processes.map(|(id, _)| state.get_process_resources(id)).sum();
        let offers = state.allocator.offers().values().filter(|offer| offer.owner.agent == *agent);
        assert_eq!((pool.used, pool.offered), (used, offers.map(|offer| offer.resources).sum()));
        assert!(pool.total.contains(pool.used + pool.offered), "{agent} has allocated a resource twice");
    }
}

impl Simulation {
    pub(super) fn get_timestamp(&self) -> Timestamp {
        Timestamp { instant: self.start, unix_seconds: START_UNIX_SECONDS } + (self.now - self.start)
    }

    /// Starts a master from the committed writes of its predecessors.
    pub(super) fn start_master(&mut self) {
        let config = StateConfig {
            address: (Ipv4Addr::LOCALHOST, 0).into(),
            certificate_pin: None,
            no_auth: false,
            state_directory: Default::default(),
            state_directory_identity: None,
            max_log_bytes: u64::MAX,
        };
        let secrets = Secrets {
            administrator_token: Token::from("administrator".to_string()),
            join_token: Token::from("join".to_string()),
            seed: std::array::from_fn(|_| self.random.u8(..)),
        };
        let state = MasterState::restore(config, secrets, self.get_timestamp(), &self.master.disk.records);
        self.master.state = Some(state.expect("the master can read its own writes"));
        self.finish_master_event();
    }

    pub(super) fn add_tenants(&mut self) {
        for index in 0..TENANT_COUNT {
            let request = TenantRequest {
                name: format!("tenant-{index}"),
                settings: TenantSettings::default(),
                token: Some(get_tenant_token(index)),
                can_host_isolate: true,
            };
            self.commit_proposal(|state| state.propose_tenant(request).ok()).expect("the tenant is valid");
        }
    }

    /// Discards the master's state, and the messages in transit to and from it.
    pub(super) fn crash_master(&mut self) {
        if self.master.state.take().is_none() {
            return;
        }
        self.master.streams.clear();
        for app in Vec::from_iter(self.apps.keys().copied()) {
            self.break_subscription(app);
        }
        for agent in Vec::from_iter(self.agents.keys().copied()) {
            self.reconnect_agent(agent);
        }
        self.schedule_within(Duration::from_secs(5), SimulationEvent::StartMaster);
    }

    pub(super) fn fill_disk(&mut self, duration: Duration) {
        self.master.disk.full_until = Some(self.now + duration);
    }

    /// Applies `event` to the master, which must be up.
    pub(super) fn apply_master_event<R>(&mut self, event: impl FnOnce(&mut MasterState) -> R) -> R {
        let now = self.get_timestamp();
        let reply = self.master.state.as_mut().expect("the master is up").apply(now, event);
        self.finish_master_event();
        reply
    }

    /// Commits and applies the result of `propose`. Returns `None` if the master is down or the commit fails.
    pub(super) fn commit_proposal<R: 'static>(
        &mut self,
        propose: impl FnOnce(&mut MasterState) -> Option<Proposal<R>>,
    ) -> Option<R> {
        let now = self.get_timestamp();
        let state = self.master.state.as_mut()?;
        state.set_time(now);
        let proposal = propose(state)?;
        if !proposal.writes().is_empty() {
            self.master.disk.commit(self.now, proposal.writes()).ok()?;
        }
        let reply = state.apply_proposal(now, proposal);
        self.finish_master_event();
        Some(reply)
    }

    pub(super) fn wake_master(&mut self) {
        if self.master.wakes_at.take_if(|due| *due <= self.now).is_some() && self.master.state.is_some() {
            self.apply_master_event(|_| {});
        }
    }

    fn finish_master_event(&mut self) {
        let state = self.master.state.as_mut().expect("the master is up");
        while let Some(transaction) = state.poll_transaction() {
            let result = self.master.disk.commit(self.now, transaction.writes());
            transaction.finish(result);
        }
        check_allocator(state);
        let effects = state.poll_effects();
        if let Some(due) = state.get_next_deadline()
            && self.master.wakes_at.is_none_or(|planned| due < planned)
        {
            self.master.wakes_at = Some(due);
            self.schedule_at(due, SimulationEvent::WakeMaster);
        }
        for effect in effects {
            self.execute_effect(effect);
        }
    }

    fn execute_effect(&mut self, effect: Effect) {
        match effect {
            Effect::SendToAgent(stream, message) => {
                self.has_failure |= self.is_forced_stop(&message);
                if let Some(&Peer::Agent(agent)) = self.master.streams.get(&stream) {
                    self.send(Connection::ToAgent(agent), SimulationEvent::ToAgent(agent, stream, Box::new(message)));
                }
            }
            Effect::SendToFramework(stream, event) => self.send_framework_event(stream, event),
            Effect::CloseStream(stream) => {
                if let Some(peer) = self.master.streams.remove(&stream) {
                    let connection = match peer {
                        Peer::Agent(agent) => Connection::ToAgent(agent),
                        Peer::Driver(app) => Connection::FromMaster(app),
                    };
                    self.send(connection, SimulationEvent::StreamEnds(peer, stream));
                }
            }
            // The simulation has no logs, histories or waiting requests.
            Effect::AppCommitted(_)
            | Effect::AppRemoved(_)
            | Effect::FrameworkRemoved(..)
            | Effect::DeleteProcessLogs(..)
            | Effect::RecoveryFinished => {}
        }
    }

    /// Whether `message` kills an executor that its driver has not shut down, because an inverse offer or a drain has
    /// timed out, or because a restarted master has no record of the executor's agent.
    fn is_forced_stop(&self, message: &MasterToAgent) -> bool {
        let MasterToAgent::StopProcess(id, grace_period) = message else { return false };
        let process = self.master.state.as_ref().and_then(|state| state.processes.get(id));
        *grace_period == Some(Duration::ZERO) || process.is_some_and(|process| process.kill_reason.is_some())
    }

    /// Handles the end of `stream` at its receiver, after the master has closed it.
    pub(super) fn handle_stream_end(&mut self, peer: Peer, stream: StreamId) {
        match peer {
            Peer::Agent(agent) if self.is_agent_stream(agent, stream) => self.reconnect_agent(agent),
            Peer::Driver(app) if self.is_driver_stream(app, stream) => self.break_subscription(app),
            _ => {}
        }
    }
}
