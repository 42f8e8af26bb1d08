//! The stored record of each agent: its address, its drain request, and its departure.

use super::MasterState;
use crate::agent_protocol::Registration;
use firesteel_protocol::api::{self, AgentState};
use firesteel_protocol::{AgentId, Resources};
use serde::{Deserialize, Serialize};

const MAX_DEPARTED_AGENTS: usize = 1000;
/// How long a lost or stopped agent is listed. Its record is retained for longer, so that its drain resumes if it
/// reregisters.
const DEPARTED_LISTING_SECONDS: f64 = 24.0 * 3600.0;

/// This struct is stored as JSON, so changing its fields changes the registry's format.
#[derive(Serialize, Deserialize, Clone, PartialEq)]
pub struct AgentRecord {
    hostname: String,
    address: String,
    job: Option<String>,
    total: Resources,
    pub drain: Option<DrainRecord>,
    /// `None` while the agent is connected.
    pub departure: Option<Departure>,
}

#[derive(Serialize, Deserialize, Clone, Copy, PartialEq)]
pub struct DrainRecord {
    /// Whether the agent must exit once it is empty.
    pub mark_gone: bool,
    /// When the remaining processes are stopped, in seconds since the Unix epoch.
    pub deadline_at: f64,
}

#[derive(Serialize, Deserialize, Clone, PartialEq)]
pub struct Departure {
    /// Whether the agent confirmed that it was exiting. Otherwise it is lost, and may still be running.
    pub is_confirmed: bool,
    reason: String,
    left_at: f64,
}

impl Departure {
    pub fn stopped(reason: &str, left_at: f64) -> Self {
        Self { is_confirmed: true, reason: reason.into(), left_at }
    }

    pub fn lost(reason: &str, left_at: f64) -> Self {
        Self { is_confirmed: false, ..Self::stopped(reason, left_at) }
    }
}

impl AgentRecord {
    /// Returns the API description of agent `id`, with no resources used or offered.
    pub fn describe(&self, id: &AgentId) -> api::Agent {
        let state = match &self.departure {
            Some(departure) if departure.is_confirmed => AgentState::Stopped,
            Some(_) => AgentState::Lost,
            None if self.drain.is_some() => AgentState::Draining,
            None => AgentState::Healthy,
        };
        api::Agent {
            id: id.to_string(),
            hostname: self.hostname.clone(),
            address: self.address.clone(),
            state,
            draining: self.drain.is_some() && state != AgentState::Stopped,
            reason: self.departure.as_ref().map(|departure| departure.reason.clone()),
            left_at: self.departure.as_ref().map(|departure| departure.left_at),
            job: self.job.clone(),
            enforcement: None,
            total: self.total,
            used: Resources::NONE,
            offered: Resources::NONE,
        }
    }
}

impl MasterState {
    /// Adds the stored `records`. An agent that was connected counts as lost until it reregisters.
    pub(super) fn restore_agent_records(&mut self, records: Vec<(String, AgentRecord)>) {
        for (id, mut record) in records {
            let id = AgentId(id);
            if record.departure.is_none() {
                record.departure =
                    Some(Departure::lost("it has not rejoined since the master restarted", self.unix_seconds));
                self.persist_agent(&id);
            }
            self.agent_records.insert(id, record);
        }
    }

    /// Records a registering agent. Returns its earlier drain request, if any.
    pub(super) fn record_registration(&mut self, registration: &Registration) -> Option<DrainRecord> {
        let drain = self.agent_records.get(&registration.id).and_then(|record| record.drain);
        let record = AgentRecord {
            hostname: registration.hostname.clone(),
            address: registration.get_address().to_string(),
            job: registration.job.clone(),
            total: registration.resources,
            drain,
            departure: None,
        };
        self.agent_records.insert(registration.id.clone(), record);
        self.persist_agent(&registration.id);
        drain
    }

    /// Records how agent `id` left, and removes the oldest records beyond [`MAX_DEPARTED_AGENTS`].
    pub(super) fn record_departure(&mut self, id: &AgentId, departure: Departure) {
        self.agent_records.get_mut(id).expect("a connected agent has a record").departure = Some(departure);
        self.persist_agent(id);
        let expired_ids =
            Vec::from_iter(self.list_departures().into_iter().skip(MAX_DEPARTED_AGENTS).map(|(id, _)| id));
        for expired_id in expired_ids {
            self.agent_records.remove(&expired_id);
            self.persist_agent(&expired_id);
        }
    }

    /// Records as stopped each connected agent that has reported that it is exiting. A master that stops together with
    /// its agents, as under `firesteel up`, does not see their connections close.
    pub(super) fn record_exiting_agents(&mut self) {
        let exiting = self
            .agents
            .iter()
            .filter_map(|(id, agent)| Some((id.clone(), agent.get_confirmed_departure(self.unix_seconds)?)));
        for (id, departure) in Vec::from_iter(exiting) {
            self.record_departure(&id, departure);
        }
    }

    /// Returns each departed agent with its departure time, latest first.
    fn list_departures(&self) -> Vec<(AgentId, f64)> {
        let records = self.agent_records.iter();
        let mut departures =
            Vec::from_iter(records.filter_map(|(id, record)| Some((id.clone(), record.departure.as_ref()?.left_at))));
        departures.sort_by(|(_, a), (_, b)| b.total_cmp(a));
        departures
    }

    /// Returns the agents that were lost or stopped within [`DEPARTED_LISTING_SECONDS`], latest first.
    pub(super) fn list_departed_agents(&self) -> impl Iterator<Item = api::Agent> {
        let cutoff = self.unix_seconds - DEPARTED_LISTING_SECONDS;
        let recent = self.list_departures().into_iter().take_while(move |(_, left_at)| *left_at > cutoff);
        recent.map(|(id, _)| self.agent_records[&id].describe(&id))
    }

    /// Whether agent `id` was drained with `mark_gone`, and has exited.
    pub(super) fn is_agent_gone(&self, id: &AgentId) -> bool {
        self.agent_records.get(id).is_some_and(|record| {
            record.drain.is_some_and(|drain| drain.mark_gone)
                && record.departure.as_ref().is_some_and(|departure| departure.is_confirmed)
        })
    }
}
