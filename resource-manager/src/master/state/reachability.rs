//! Checks whether each agent is reachable at its advertised address.
//!
//! Only the agents' hosts need to reach each other, so the master makes no connection itself. It tells the agent to
//! probe its own address, and then tells an agent with a different address to probe it. A failed check is retried with
//! a different peer each time.

use super::MasterState;
use super::outbox::Dependency;
use crate::agent_protocol::{MasterToAgent, ProbePort, Registration};
use firesteel_protocol::AgentId;
use std::time::{Duration, Instant};

/// This exceeds the maximum duration of one check.
const RECHECK_INTERVAL: Duration = Duration::from_secs(8);

#[derive(PartialEq)]
enum PeerCheck {
    /// No other host has probed the agent yet.
    Unknown,
    /// The first check after registration is in progress, and the agent accepts no work until it ends.
    Pending,
    Passed,
    Failed(String),
}

pub struct Reachability {
    /// Why the agent cannot connect to its own advertised address.
    local_error: Option<String>,
    peer_check: PeerCheck,
    check_count: usize,
    next_check_at: Instant,
}

impl Reachability {
    pub fn new(registration: &Registration, now: Instant) -> Self {
        Self {
            local_error: registration.address_error.clone(),
            peer_check: PeerCheck::Unknown,
            check_count: 0,
            next_check_at: now + RECHECK_INTERVAL,
        }
    }

    pub fn get_error(&self) -> Option<&str> {
        match (&self.local_error, &self.peer_check) {
            (Some(error), _) | (None, PeerCheck::Failed(error)) => Some(error),
            _ => None,
        }
    }
}

impl MasterState {
    /// Whether agent `id` must accept no work because its address is unverified or unreachable. If no agent has passed
    /// a peer check, the fault is in the network, and closing all agents would only block the programs that need no
    /// connections.
    pub(super) fn is_closed_by_address(&self, id: &AgentId) -> bool {
        let reachability = &self.agents[id].reachability;
        reachability.local_error.is_some()
            || match reachability.peer_check {
                PeerCheck::Unknown | PeerCheck::Passed => false,
                PeerCheck::Pending => true,
                PeerCheck::Failed(_) => {
                    self.agents.values().any(|agent| agent.reachability.peer_check == PeerCheck::Passed)
                }
            }
    }

    /// Chooses a responsive agent whose address differs from that of agent `id`. Successive checks rotate through the
    /// candidates.
    fn choose_peer(&self, id: &AgentId) -> Option<AgentId> {
        let target = &self.agents[id];
        if target.registration.advertise.is_loopback() {
            return None;
        }
        let other_agents =
            self.agents.iter().filter(|(_, agent)| agent.registration.advertise != target.registration.advertise);
        let peers =
            Vec::from_iter(other_agents.filter(|(_, agent)| !agent.is_silent() && !agent.is_exiting).map(|(id, _)| id));
        Some(peers[target.reachability.check_count.checked_rem(peers.len())?].clone())
    }

    /// Starts the check of the newly registered agent `id`, and of its peer if no agent has checked that peer yet.
    pub(super) fn check_new_address(&mut self, id: &AgentId) {
        if let Some(error) = self.agents[id].reachability.get_error() {
            tracing::warn!(agent = %id, "agent is unreachable: {error}");
        }
        let Some(peer) = self.choose_peer(id) else { return };
        self.get_reachability_mut(id).peer_check = PeerCheck::Pending;
        self.start_check(id);
        if self.agents[&peer].reachability.peer_check == PeerCheck::Unknown {
            self.start_check(&peer);
        }
    }

    /// Retries the checks that have failed, or that had no peer.
    pub(super) fn recheck_addresses(&mut self) {
        let due = self.agents.iter().filter(|(_, agent)| agent.reachability.next_check_at <= self.now);
        let unverified = due.filter(|(_, agent)| agent.reachability.peer_check != PeerCheck::Passed);
        for id in Vec::from_iter(unverified.map(|(id, _)| id.clone())) {
            self.end_pending_check(&id);
            if self.agents[&id].reachability.get_error().is_some() || self.choose_peer(&id).is_some() {
                self.start_check(&id);
            }
            self.get_reachability_mut(&id).next_check_at = self.now + RECHECK_INTERVAL;
        }
    }

    fn start_check(&mut self, id: &AgentId) {
        self.get_reachability_mut(id).check_count += 1;
        self.get_reachability_mut(id).next_check_at = self.now + RECHECK_INTERVAL;
        self.agents[id].send(&mut self.outbox, Dependency::None, MasterToAgent::OpenProbePort);
    }

    /// Abandons the first check of agent `id`, if that is in progress.
    fn end_pending_check(&mut self, id: &AgentId) {
        let peer_check = &mut self.get_reachability_mut(id).peer_check;
        if *peer_check == PeerCheck::Pending {
            *peer_check = PeerCheck::Unknown;
        }
        self.update_schedulability(id);
    }

    pub(super) fn handle_probe_port(&mut self, id: &AgentId, port: ProbePort) {
        match port {
            ProbePort::NoFreePort => {}
            ProbePort::Unreachable(error) => self.get_reachability_mut(id).local_error = Some(error),
            ProbePort::Open(target) => {
                self.get_reachability_mut(id).local_error = None;
                if let Some(peer) = self.choose_peer(id) {
                    return self.agents[&peer].send(
                        &mut self.outbox,
                        Dependency::None,
                        MasterToAgent::ProbePeer(id.clone(), target),
                    );
                }
                self.get_reachability_mut(id).peer_check = PeerCheck::Unknown;
            }
        }
        self.end_pending_check(id);
    }

    /// Records the result of a peer's probe of agent `id`, which may have disconnected since.
    pub(super) fn handle_probe_result(&mut self, id: &AgentId, error: Option<String>) {
        let Some(agent) = self.agents.get_mut(id) else { return };
        if let (Some(error), None) = (&error, agent.reachability.get_error()) {
            tracing::warn!(agent = %id, "agent is unreachable: {error}");
        }
        agent.reachability.peer_check = error.map_or(PeerCheck::Passed, PeerCheck::Failed);
        let affected =
            self.agents.iter().filter(|(other, agent)| *other == id || agent.reachability.get_error().is_some());
        for affected_id in Vec::from_iter(affected.map(|(id, _)| id.clone())) {
            self.update_schedulability(&affected_id);
        }
    }

    fn get_reachability_mut(&mut self, id: &AgentId) -> &mut Reachability {
        &mut self.agents.get_mut(id).expect("the caller checked that the agent is connected").reachability
    }
}
