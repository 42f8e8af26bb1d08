//! The master's state machine. It reads no clock, file, socket or unseeded random source, and iterates in a fixed
//! order, so the same seed, records and events always give the same writes and effects.
//!
//! The caller performs these steps for each event, and applies no other event in between:
//!
//! 1. It applies the event with [`MasterState::apply`]. A request that must change nothing unless it can be stored is a
//!    [`Proposal`] instead, whose writes the caller commits first.
//! 2. It commits each [`Transaction`] that [`MasterState::poll_transaction`] returns, and reports the result.
//! 3. It executes the [`Effect`]s that [`MasterState::poll_effects`] returns. Those are only the effects whose writes
//!    have committed.
//!
//! At [`MasterState::get_next_deadline`] it applies an empty event. Each submodule adds the methods for one kind of
//! event. The `pub` methods are events and queries, and the `pub(super)` methods are their steps.

mod agent_records;
mod agents;
mod allocation;
mod apps;
mod authentication;
mod commits;
mod draining;
mod drivers;
mod executor_logs;
mod frameworks;
mod history;
mod launch;
mod listings;
mod log_retention;
mod mesos_state;
mod operator;
mod outbox;
mod pools;
mod proposals;
mod random;
mod reachability;
mod records;
mod recovery;
mod roles;
mod share_history;
mod status_updates;
mod submission;
mod tasks;
mod tenants;
#[cfg(test)]
pub(super) mod tests;
mod time;
mod uploads;
mod wait_reasons;

pub use agent_records::AgentRecord;
pub use apps::{App, DriverState, LogLocation};
pub use authentication::{ADMINISTRATOR, Caller};
pub use commits::Transaction;
pub use frameworks::HEARTBEAT_INTERVAL;
pub use outbox::{Effect, StreamId};
pub use proposals::Proposal;
pub use records::{StoredRecords, Table, Write};
pub use share_history::{RETENTION_SECONDS, SAMPLE_INTERVAL, SharePoint};
pub use submission::MAX_FILES;
pub use tenants::{Group, TenantRequest};
pub use time::{Timestamp, convert_seconds};
pub use uploads::UploadOwner;

use crate::agent_protocol::ProcessId;
use crate::allocator::Allocator;
use agents::{Agent, Process};
use authentication::Authenticator;
use commits::PendingWrites;
use firesteel_protocol::mesos::FrameworkInfo;
use firesteel_protocol::{AgentId, AppId, FrameworkId, Token, api};
use frameworks::Framework;
use history::{BoundedHistory, Counters, InverseOfferRecord};
use outbox::Outbox;
use pools::PoolReport;
use random::RandomSource;
use recovery::RecoveringAgents;
use share_history::ShareHistory;
use std::collections::{BTreeMap, BTreeSet};
use std::{net::SocketAddr, path::PathBuf, time::Instant};
use tasks::TaskRecord;

/// The settings of a master, and the facts about its host that the state machine cannot read itself.
pub struct StateConfig {
    /// The advertised address.
    pub address: SocketAddr,
    /// The pin of the master's public key, if it has a certificate.
    pub certificate_pin: Option<String>,
    pub no_auth: bool,
    pub state_directory: PathBuf,
    pub state_directory_identity: Option<String>,
    /// The maximum number of bytes that the master's disk retains of one log.
    pub max_log_bytes: u64,
}

/// The secrets that a master starts with.
pub struct Secrets {
    pub administrator_token: Token,
    pub join_token: Token,
    /// The seed of all ids and tokens that the state machine generates. It must differ for each start.
    pub seed: [u8; 32],
}

/// The state of the cluster. Code outside this module reads its public fields, and changes it through its methods.
pub struct MasterState {
    config: StateConfig,
    started_at: Instant,
    /// The time of the event or query in progress. `unix_seconds` is the same time on the system clock.
    now: Instant,
    unix_seconds: f64,
    next_cycle_at: Option<Instant>,
    next_agent_check: Instant,
    random: RandomSource,
    pending_writes: PendingWrites,
    outbox: Outbox,
    recovering_agents: Option<RecoveringAgents>,
    upload_owners: BTreeSet<UploadOwner>,
    groups: BTreeMap<String, Group>,
    pools: BTreeMap<String, PoolReport>,
    /// The apps whose drivers may be unreachable. This is a superset, which each timeout check prunes.
    unreachable_driver_apps: BTreeSet<AppId>,
    last_process_id: u64,
    ended_apps: BoundedHistory<AppId>,
    ended_frameworks: BoundedHistory<FrameworkInfo>,
    ended_tasks: BoundedHistory<TaskRecord>,
    pub authenticator: Authenticator,
    pub allocator: Allocator,
    pub agents: BTreeMap<AgentId, Agent>,
    /// The records of both connected and departed agents.
    pub agent_records: BTreeMap<AgentId, AgentRecord>,
    pub apps: BTreeMap<AppId, App>,
    pub frameworks: BTreeMap<FrameworkId, Framework>,
    pub processes: BTreeMap<ProcessId, Process>,
    pub counters: Counters,
    pub share_history: ShareHistory,
    pub inverse_offers: BoundedHistory<InverseOfferRecord>,
    pub ended_offers: BoundedHistory<api::Offer>,
}

impl MasterState {
    /// Starts a master at time `now` from `records`, the committed writes of its predecessors. This counts as an event.
    /// Fails if a record cannot be parsed.
    pub fn restore(
        config: StateConfig,
        secrets: Secrets,
        now: Timestamp,
        records: &StoredRecords,
    ) -> serde_json::Result<Self> {
        let mut state = Self {
            authenticator: Authenticator::new(&secrets.administrator_token, secrets.join_token, config.no_auth),
            config,
            started_at: now.instant,
            now: now.instant,
            unix_seconds: now.unix_seconds,
            next_cycle_at: None,
            next_agent_check: now.instant,
            random: RandomSource::from_seed(secrets.seed),
            pending_writes: PendingWrites::default(),
            outbox: Outbox::default(),
            recovering_agents: None,
            upload_owners: BTreeSet::new(),
            groups: BTreeMap::new(),
            pools: BTreeMap::new(),
            unreachable_driver_apps: BTreeSet::new(),
            last_process_id: 0,
            ended_apps: BoundedHistory::default(),
            ended_frameworks: BoundedHistory::default(),
            ended_tasks: BoundedHistory::default(),
            allocator: Allocator::default(),
            agents: BTreeMap::new(),
            agent_records: BTreeMap::new(),
            apps: BTreeMap::new(),
            frameworks: BTreeMap::new(),
            processes: BTreeMap::new(),
            counters: Counters::default(),
            share_history: ShareHistory::default(),
            inverse_offers: BoundedHistory::default(),
            ended_offers: BoundedHistory::default(),
        };
        state.apply(now, |state| state.restore_records(records))?;
        Ok(state)
    }

    /// Sets the time for the queries and proposals that follow.
    pub fn set_time(&mut self, now: Timestamp) {
        self.now = now.instant;
        self.unix_seconds = now.unix_seconds;
    }

    /// Applies `event` at time `now`, runs an allocation cycle, and returns the event's reply.
    pub fn apply<R>(&mut self, now: Timestamp, event: impl FnOnce(&mut Self) -> R) -> R {
        self.set_time(now);
        let reply = event(self);
        self.run_allocation_cycle();
        reply
    }

    /// Removes and returns the effects whose writes have committed, in the order in which they must be executed.
    pub fn poll_effects(&mut self) -> Vec<Effect> {
        self.outbox.take_ready(&self.pending_writes.blocking_apps)
    }

    /// Returns when the next timer expires or the next commit is due.
    pub fn get_next_deadline(&self) -> Option<Instant> {
        self.next_cycle_at.into_iter().chain(self.pending_writes.due_at).min()
    }
}
