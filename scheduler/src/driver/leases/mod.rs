//! The app's Mesos framework scheduler. It accepts offers as leases, and releases the leases that the app does not use.
//!
//! A lease is a Mesos task that belongs to the app's only executor on an agent. A CPU lease holds one core and its
//! working memory, and a memory lease holds storage memory for the executor's blocks. Like the DAG scheduler, this
//! module reads no clock or socket.

mod executor_failures;
mod executor_leases;
#[cfg(test)]
mod tests;

use crate::dag::Demand;
use executor_leases::ExecutorLeases;
use firesteel_executor::messages::{ExecutorId, FromExecutor};
use firesteel_protocol::config::Config;
use firesteel_protocol::leases::{CPU_LEASE, EXECUTOR_OVERHEAD, MEMORY_LEASE};
use firesteel_protocol::mesos::scheduler::{Call, Event, InverseOffer, InverseOfferIds, Offer, Shutdown};
use firesteel_protocol::mesos::{CommandInfo, DurationInfo, ExecutorInfo, TaskInfo};
use firesteel_protocol::{AgentId, Cpus, Resources, Size, TaskId};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

/// An increased request is sent immediately, and a decreased one at most once in this interval.
const MIN_REQUEST_INTERVAL: Duration = Duration::from_millis(50);

pub(super) enum LeaseEffect {
    Call(Call),
    ExecutorLost { id: ExecutorId, cause: String },
    ExecutorDecommissioning(ExecutorId),
    ExecutorStartFailed(String),
}

/// The leases that the app needs in addition to those that it holds.
#[derive(Clone, Default, PartialEq)]
struct ResourceRequest {
    /// Core counts by agent. The key `None` means any agent.
    cpu_leases: BTreeMap<Option<AgentId>, usize>,
    memory_leases: BTreeMap<AgentId, usize>,
}

pub(super) struct LeaseManager {
    /// The effects that the driver's thread must apply, in order.
    pub effects: VecDeque<LeaseEffect>,
    pub config: Config,
    command: CommandInfo,
    executors: BTreeMap<AgentId, ExecutorLeases>,
    /// The request that the master has. `None` if it must be sent again, for example after a launch has changed it.
    last_request: Option<ResourceRequest>,
    next_request_at: Option<Instant>,
    last_executor_id: u64,
    last_lease_id: u64,
    /// The executors that have not reported a slot yet. `failed_start_count` counts their consecutive failures.
    starting_executors: BTreeSet<ExecutorId>,
    failed_start_count: u32,
    last_exit_reason: Option<String>,
    /// The SHUTDOWN calls whose executors are not yet known to have exited.
    pending_shutdowns: Vec<Shutdown>,
    /// The agents whose offers are declined, with the end of each exclusion, which is set at the agent's next offer.
    excluded_agents: BTreeMap<AgentId, Option<Instant>>,
    next_heartbeat_check: Option<Instant>,
    is_master_disconnected: bool,
}

impl LeaseManager {
    /// `command` starts an executor.
    pub fn new(command: CommandInfo) -> Self {
        Self {
            effects: VecDeque::new(),
            config: Config::DEFAULT,
            command,
            executors: BTreeMap::new(),
            last_request: None,
            next_request_at: None,
            last_executor_id: 0,
            last_lease_id: 0,
            starting_executors: BTreeSet::new(),
            failed_start_count: 0,
            last_exit_reason: None,
            pending_shutdowns: Vec::new(),
            excluded_agents: BTreeMap::new(),
            next_heartbeat_check: None,
            is_master_disconnected: false,
        }
    }

    pub fn handle_event(&mut self, now: Instant, event: Event, demand: &Demand) {
        match event {
            Event::Offers { offers } => {
                offers.offers.into_iter().for_each(|offer| self.handle_offer(now, offer, demand))
            }
            Event::InverseOffers { inverse_offers } => {
                inverse_offers.inverse_offers.into_iter().for_each(|offer| self.handle_inverse_offer(offer))
            }
            Event::Update { update } => self.handle_status_update(update.status),
            // Forces a new request. Any call shows the master that this driver is alive, even if the driver's own agent
            // has failed.
            Event::Failure { failure } => {
                self.last_request = None;
                self.handle_failure(&failure);
                let has_ended = |shutdown: &Shutdown| {
                    shutdown.agent_id == failure.agent_id
                        && failure.executor_id.as_ref().is_none_or(|id| *id == shutdown.executor_id)
                };
                self.pending_shutdowns.retain(|shutdown| !has_ended(shutdown));
            }
            Event::Heartbeat => self.last_request = None,
            _ => {}
        }
    }

    /// Registers executor `id`, which has connected, and returns its host. Returns `None` for an unexpected executor.
    pub fn register_executor(&mut self, id: ExecutorId) -> Option<String> {
        let executor_leases = self.get_executor_mut(id)?;
        // A lease that is launched just as its executor dies makes the agent start a second process with the same id.
        if std::mem::replace(&mut executor_leases.is_connected, true) {
            self.mark_executor_lost(id);
            return None;
        }
        executor_leases.missed_heartbeats = 0;
        Some(executor_leases.host.clone())
    }

    pub fn handle_executor_message(&mut self, id: ExecutorId, message: &FromExecutor) {
        if let Some(executor_leases) = self.get_executor_mut(id) {
            executor_leases.missed_heartbeats = 0;
        }
        match message {
            FromExecutor::SlotCount(1..) if self.starting_executors.remove(&id) => self.failed_start_count = 0,
            FromExecutor::MemoryDemand(bytes) => {
                self.get_executor_mut(id).into_iter().for_each(|executor_leases| {
                    executor_leases.memory_demand = Resources::from_amounts(Cpus(0), Size(*bytes))
                });
            }
            _ => {}
        }
    }

    /// Releases unused leases and executors, and sends a new request if `demand` has changed. Returns when to call
    /// again.
    pub fn update_leases(
        &mut self,
        now: Instant,
        demand: &Demand,
        holds_blocks: impl Fn(ExecutorId) -> bool,
    ) -> Option<Instant> {
        let heartbeat_deadline = self.check_heartbeats(now);
        if self.is_master_disconnected {
            // Without a master, a released core could not be leased again.
            return heartbeat_deadline;
        }
        let (mut released_leases, mut idle_executors, mut deadlines) =
            (Vec::new(), Vec::new(), Vec::from_iter(heartbeat_deadline));
        for executor_leases in self.executors.values_mut().filter(|executor_leases| executor_leases.is_connected) {
            if demand.decommissioning.contains(&executor_leases.executor) {
                // A draining agent offers no cores again, so they are released only once another executor can run the
                // tasks.
                if demand.decommissioning.len() < demand.by_executor.len()
                    && !demand.finishing_side_effects.contains(&executor_leases.executor)
                {
                    released_leases.append(&mut executor_leases.cpu_leases);
                }
                continue;
            }
            released_leases.extend(executor_leases.take_unused_leases(now, demand, &self.config));
            deadlines.extend(executor_leases.get_release_deadline());

            let since = executor_leases.cpu_leases.is_empty().then(|| executor_leases.idle_since.unwrap_or(now));
            let has_idle_timeout_expired = since.is_some_and(|since| now >= since + self.config.executor_idle_timeout);
            if has_idle_timeout_expired
                && executor_leases.get_core_demand(demand) == 0
                && !holds_blocks(executor_leases.executor)
            {
                idle_executors.push(executor_leases.executor);
            }
            executor_leases.idle_since = if has_idle_timeout_expired { Some(now) } else { since };
            deadlines.extend(executor_leases.idle_since.map(|since| since + self.config.executor_idle_timeout));
        }
        released_leases.into_iter().for_each(|lease| self.send_call(Call::kill(lease)));
        idle_executors.into_iter().for_each(|executor| self.shut_down_executor(executor));
        deadlines.extend(self.send_request_if_changed(now, demand));
        deadlines.into_iter().min()
    }

    fn send_request_if_changed(&mut self, now: Instant, demand: &Demand) -> Option<Instant> {
        let new_request = self.compute_request(demand);
        match (&self.last_request, self.next_request_at) {
            (Some(last_request), _) if *last_request == new_request => return None,
            (Some(last_request), Some(next_request_at))
                if now < next_request_at && last_request.contains(&new_request) =>
            {
                return Some(next_request_at);
            }
            _ => {}
        }
        let sum_resources = |agent, lease_size: Resources, count| (agent, std::iter::repeat_n(lease_size, count).sum());
        // Each core includes the executor overhead, because it may be allocated on an agent without an executor.
        let cpu_requests = new_request
            .cpu_leases
            .iter()
            .map(|(agent, count)| sum_resources(agent.clone(), CPU_LEASE + EXECUTOR_OVERHEAD, *count));
        let memory_requests = new_request
            .memory_leases
            .iter()
            .map(|(agent, count)| sum_resources(Some(agent.clone()), MEMORY_LEASE, *count));
        self.send_call(Call::request(cpu_requests.chain(memory_requests)));
        (self.last_request, self.next_request_at) = (Some(new_request), Some(now + MIN_REQUEST_INTERVAL));
        None
    }

    fn compute_request(&self, demand: &Demand) -> ResourceRequest {
        let (mut request, mut unconstrained_core_count) = (ResourceRequest::default(), demand.any_executor);
        for (agent, holding) in self
            .executors
            .iter()
            .filter(|(_, executor_leases)| !demand.decommissioning.contains(&executor_leases.executor))
        {
            // The cores of an executor that has not connected within the heartbeat timeout do not satisfy any demand.
            if !holding.has_timed_out(&self.config) {
                unconstrained_core_count = unconstrained_core_count
                    .saturating_sub(holding.cpu_leases.len().saturating_sub(holding.get_core_demand(demand)));
            }
            request
                .cpu_leases
                .insert(Some(agent.clone()), holding.get_core_demand(demand).saturating_sub(holding.cpu_leases.len()));
            let memory_deficit = holding.compute_memory_demand(&self.config) - holding.get_allocated_memory();
            request
                .memory_leases
                .insert(agent.clone(), memory_deficit.memory_millis.div_ceil(MEMORY_LEASE.memory_millis) as usize);
        }
        request.cpu_leases.insert(None, unconstrained_core_count);
        request.cpu_leases.retain(|_, count| *count > 0);
        request.memory_leases.retain(|_, count| *count > 0);
        request
    }

    fn handle_offer(&mut self, now: Instant, offer: Offer, demand: &Demand) {
        if let Some(decline_call) = self.decline_if_excluded(now, &offer) {
            return self.send_call(decline_call);
        }
        let request = self.compute_request(demand);
        let requested_core_count =
            [Some(offer.agent_id.clone()), None].iter().filter_map(|agent_id| request.cpu_leases.get(agent_id)).sum();
        let mut remaining = Resources::from_mesos(&offer.resources).unwrap_or_default();
        let executor_overhead =
            if self.executors.contains_key(&offer.agent_id) { Resources::NONE } else { EXECUTOR_OVERHEAD };

        let mut leases = Vec::new();
        if remaining.cpu_millis == 0 && request.memory_leases.contains_key(&offer.agent_id) {
            // Memory is split into several leases, so that a part of it can be released.
            while remaining != Resources::NONE {
                leases.push(MEMORY_LEASE.capped_at(remaining));
                remaining -= MEMORY_LEASE;
            }
        } else if remaining.contains(executor_overhead) {
            remaining -= executor_overhead;
            while leases.len() < requested_core_count && remaining.cpu_millis >= CPU_LEASE.cpu_millis {
                // A task never waits for working memory: the core is leased with whatever memory the offer has.
                leases.push(CPU_LEASE.capped_at(remaining));
                remaining -= CPU_LEASE;
            }
        }

        if leases.is_empty() {
            self.next_request_at = Some(now);
        } else {
            self.last_request = None;
        }
        let tasks = leases.into_iter().map(|resources| self.create_lease(&offer, resources)).collect();
        self.send_call(Call::launch(offer.id, tasks));
    }

    fn create_lease(&mut self, offer: &Offer, resources: Resources) -> TaskInfo {
        let executor_leases = self.executors.entry(offer.agent_id.clone()).or_insert_with(|| {
            self.last_executor_id += 1;
            self.starting_executors.insert(ExecutorId(self.last_executor_id));
            ExecutorLeases::new(ExecutorId(self.last_executor_id), offer.hostname.clone())
        });
        self.last_lease_id += 1;
        let task_id = TaskId(format!("lease-{}", self.last_lease_id));
        tracing::debug!(executor_id = executor_leases.executor.0, lease_id = task_id.0, %resources, "lease launched");
        let name = if resources.cpu_millis > 0 {
            executor_leases.cpu_leases.push(task_id.clone());
            "core"
        } else {
            executor_leases.memory_leases.push((task_id.clone(), resources));
            "memory"
        };
        let executor = ExecutorInfo {
            // The executor has no state to save, and a stopped process would otherwise hold its cores for several more
            // seconds.
            shutdown_grace_period: Some(DurationInfo { nanoseconds: 500_000_000 }),
            ..ExecutorInfo::new(to_mesos_id(executor_leases.executor), self.command.clone(), EXECUTOR_OVERHEAD)
        };
        TaskInfo { executor: Some(executor), ..TaskInfo::new(name, task_id, offer.agent_id.clone(), resources) }
    }

    fn handle_inverse_offer(&mut self, InverseOffer { id, agent_id, resources, .. }: InverseOffer) {
        let requested = Resources::from_mesos(&resources).unwrap_or_default();
        tracing::info!(%agent_id, resources = %requested, "inverse offer received");
        match self.executors.get_mut(&agent_id) {
            Some(executor_leases) if requested != Resources::NONE => executor_leases
                .take_revoked_leases(requested)
                .into_iter()
                .for_each(|lease| self.send_call(Call::kill(lease))),
            // An inverse offer without resources revokes the whole agent.
            Some(&mut ExecutorLeases { executor, is_connected: true, .. }) => {
                self.effects.push_back(LeaseEffect::ExecutorDecommissioning(executor))
            }
            Some(&mut ExecutorLeases { executor, .. }) => self.shut_down_executor(executor),
            None => {}
        }
        self.send_call(Call::AcceptInverseOffers {
            accept_inverse_offers: InverseOfferIds { inverse_offer_ids: vec![id] },
        });
    }

    fn get_executor_mut(&mut self, id: ExecutorId) -> Option<&mut ExecutorLeases> {
        self.executors.values_mut().find(|executor_leases| executor_leases.executor == id)
    }

    fn send_call(&mut self, call: Call) {
        self.effects.push_back(LeaseEffect::Call(call));
    }
}

impl ResourceRequest {
    fn contains(&self, other: &Self) -> bool {
        other.cpu_leases.iter().all(|(agent, count)| self.cpu_leases.get(agent) >= Some(count))
            && other.memory_leases.iter().all(|(agent, count)| self.memory_leases.get(agent) >= Some(count))
    }
}

fn to_mesos_id(executor: ExecutorId) -> firesteel_protocol::ExecutorId {
    firesteel_protocol::ExecutorId(executor.to_string())
}
