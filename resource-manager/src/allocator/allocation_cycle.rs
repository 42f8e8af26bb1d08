//! One allocation cycle. It allocates free resources, lowest share first, and rescinds offers that block other clients.

use super::drf_sorter::{DrfSorter, ShareMetric};
use super::framework_demand::AllocationCandidate;
use super::{
    AgentResources, Allocation, AllocationKind, Allocator, ClientId, DEFAULT_DRIVER_RESOURCES, Decision, Demand, Offer,
    UNLIMITED,
};
use firesteel_protocol::{AgentId, OfferId, Resources};
use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

/// How long an offer may stay unanswered while another client could use its resources.
const CONTESTED_OFFER_TIMEOUT: Duration = Duration::from_millis(200);
/// Drivers may use at most an agent's memory, or their tenant's limit, divided by this value. Further drivers stay
/// queued, so that memory remains for executors.
pub(super) const DRIVER_MEMORY_DIVISOR: u64 = 4;

pub(super) fn is_below_driver_limit(driver_count: u64, capacity: Resources) -> bool {
    driver_count == 0
        || (driver_count + 1) * DEFAULT_DRIVER_RESOURCES.memory_millis <= capacity.memory_millis / DRIVER_MEMORY_DIVISOR
}

pub(super) const SHARE_METRICS: [ShareMetric; 2] = [ShareMetric::Dominant, ShareMetric::Memory];

/// Resources on one agent that are reserved for a queued driver, so that smaller requests cannot starve it.
pub(super) struct Reservation {
    pub client: ClientId,
    pub agent: AgentId,
    pub required: Resources,
    /// Whether the reservation also excludes leases. If not, leases may use the resources, since they can be revoked
    /// when the driver is able to start.
    pub excludes_leases: bool,
}

impl Allocator {
    /// Runs one allocation cycle at time `now`, and appends to `decisions`, which the caller must execute.
    pub fn allocate(&mut self, now: Instant, decisions: &mut Vec<Decision>) {
        for client in self.clients.values_mut() {
            if let Demand::Framework(framework_demand) = &mut client.demand {
                framework_demand.expire_filters(now);
            }
        }
        let next_surplus_update = self.update_usage_surplus(now);
        SHARE_METRICS.into_iter().for_each(|metric| self.allocate_free_resources(now, metric, decisions));
        if self.rescind_contested_offers(now, decisions) {
            SHARE_METRICS.into_iter().for_each(|metric| self.allocate_free_resources(now, metric, decisions));
        }
        let next_inverse_offer_deadline = self.update_inverse_offers(now, decisions);

        // An offer can become contested only through an event or a filter's expiry, and both trigger another cycle.
        let offer_expiries =
            self.offers.values().map(|offer| offer.created_at + CONTESTED_OFFER_TIMEOUT).filter(|expiry| *expiry > now);
        let filter_expiries =
            self.clients.values().filter_map(|client| client.demand.as_framework()?.get_next_filter_expiry());
        self.next_deadline =
            offer_expiries.chain(filter_expiries).chain(next_surplus_update).chain(next_inverse_offer_deadline).min();
    }

    /// Returns the clients that request resources that are allocated by `metric`.
    pub(super) fn list_waiting_clients(&self, metric: ShareMetric) -> Vec<ClientId> {
        let has_demand = |demand: &Demand| match demand {
            Demand::Driver(_) => metric == ShareMetric::Dominant,
            other => other.as_framework().is_some_and(|framework_demand| framework_demand.has_demand(metric)),
        };
        self.clients.iter().filter(|(_, client)| has_demand(&client.demand)).map(|(id, _)| *id).collect()
    }

    fn allocate_free_resources(&mut self, now: Instant, metric: ShareMetric, decisions: &mut Vec<Decision>) {
        let mut offer_ids = BTreeMap::new();
        let mut sorter = std::mem::take(&mut self.sorter);
        sorter.run_progressive_filling(&self.list_waiting_clients(metric), metric, |sorter, client| {
            let Some((agent, AllocationCandidate { request_key, resources, kind })) =
                self.select_agent(sorter, client, metric)
            else {
                self.reserve_agent(sorter, client);
                return false;
            };
            let owner = self.create_owner(client, agent);
            sorter.add_allocation(client, resources, kind);
            if owner.get_framework_id().is_none() {
                self.start_driver(sorter, Allocation { owner, resources, kind }, decisions);
                return true;
            }
            self.get_demand_mut(client).record_offered(&request_key, resources);
            self.non_revocable += if kind == AllocationKind::NonRevocable { resources } else { Resources::NONE };
            self.update_agent(&owner.agent, |agent_resources| agent_resources.offered += resources);
            let mut create_offer_id = || {
                self.offer_count += 1;
                let id = OfferId(format!("offer-{}", self.offer_count));
                decisions.push(Decision::Offer(id.clone()));
                id
            };
            // All candidates for the same request on the same agent are merged into one offer.
            let id = match &request_key {
                Some(request_key) => offer_ids
                    .entry((client, owner.agent.clone(), request_key.clone()))
                    .or_insert_with(create_offer_id)
                    .clone(),
                None => create_offer_id(),
            };
            let empty_offer = Offer { owner, resources: Resources::NONE, created_at: now, request_key, kind };
            self.offers.entry(id).or_insert(empty_offer).resources += resources;
            true
        });
        self.sorter = sorter;
        self.reservations.retain(|reservation| reservation.excludes_leases);
    }

    fn start_driver(&mut self, sorter: &DrfSorter, allocation: Allocation, decisions: &mut Vec<Decision>) {
        let client = allocation.owner.client;
        self.get_client_mut(client).demand = Demand::Ended;
        self.reservations.retain(|reservation| reservation.client != client);
        self.record_driver(sorter.get_top_level_group(client), &allocation);
        decisions.push(Decision::StartDriver(allocation));
    }

    /// Selects the agent and resources for the next allocation of client `id`. A driver prefers permanent agents, and
    /// then the most free memory. A framework prefers the agents that it requested, and then those that it already
    /// uses.
    fn select_agent(
        &self,
        sorter: &DrfSorter,
        id: ClientId,
        metric: ShareMetric,
    ) -> Option<(AgentId, AllocationCandidate)> {
        let (client, remaining_quota) = (&self.clients[&id], self.get_remaining_quota(sorter, id));
        let propose_on_agent = |agent: &AgentId| {
            let free = self.agents.get(agent)?.get_free() - self.get_reserved_resources(id, agent);
            self.propose_allocation(sorter, (id, &client.demand), metric, agent, free, remaining_quota)
                .map(|candidate| (agent.clone(), candidate))
        };
        match &client.demand {
            Demand::Framework(framework_demand) if framework_demand.has_unbounded_demand() => {
                self.agents_with_free_resources.iter().find_map(propose_on_agent)
            }
            Demand::Framework(framework_demand) => framework_demand
                .list_requested_agents()
                .chain(client.usage.keys())
                .chain(&self.agents_with_free_resources)
                .find_map(propose_on_agent),
            _ => self.agents_with_free_resources.iter().filter_map(propose_on_agent).max_by_key(|(agent, _)| {
                (!self.agents[agent].is_transient, self.agents[agent].get_free().memory_millis)
            }),
        }
    }

    /// Returns the next allocation for client `id` with `demand`, if `agent` had the resources `free`.
    pub(super) fn propose_allocation(
        &self,
        sorter: &DrfSorter,
        (id, demand): (ClientId, &Demand),
        metric: ShareMetric,
        agent: &AgentId,
        free: Resources,
        remaining_quota: Resources,
    ) -> Option<AllocationCandidate> {
        match demand {
            Demand::Driver(required) => {
                let fits = free.capped_at(remaining_quota).contains(*required)
                    && self.can_start_driver(sorter, id, &self.agents[agent]);
                fits.then_some(AllocationCandidate {
                    request_key: None,
                    resources: *required,
                    kind: AllocationKind::ProcessOverhead,
                })
            }
            Demand::Framework(framework_demand) => framework_demand.propose_allocation(
                agent,
                metric,
                free,
                remaining_quota,
                self.clients[&id].usage.contains_key(agent),
            ),
            Demand::PausedDriver(_) | Demand::Ended => None,
        }
    }

    /// Returns how much more client `id` may be allocated under its limits and, unless its demand is exempt, without
    /// using other groups' guarantees.
    pub(super) fn get_remaining_quota(&self, sorter: &DrfSorter, id: ClientId) -> Resources {
        let earlier_reservations = self.reservations.iter().take_while(|reservation| reservation.client != id);
        let tenant_reservations = earlier_reservations.filter(|reservation| {
            reservation.excludes_leases
                && sorter.get_top_level_group(reservation.client) == sorter.get_top_level_group(id)
        });
        let tenant_quota = sorter[sorter.get_top_level_group(id)].get_remaining_quota()
            - tenant_reservations.map(|reservation| reservation.required).sum();
        sorter.get_remaining_quota(id).capped_at(tenant_quota).capped_at(self.get_unguaranteed_resources(sorter, id))
    }

    pub(super) fn get_unguaranteed_resources(&self, sorter: &DrfSorter, id: ClientId) -> Resources {
        if self.groups.guaranteed.is_empty() || self.clients[&id].demand.is_exempt_from_guarantees() {
            return UNLIMITED;
        }
        let other_groups = self.groups.guaranteed.iter().filter(|group| **group != sorter.get_top_level_group(id));
        let unmet_guarantees: Resources =
            other_groups.map(|group| sorter[*group].policy.guarantee - sorter[*group].non_revocable).sum();
        sorter.total - self.non_revocable - unmet_guarantees
    }

    pub(super) fn can_start_driver(&self, sorter: &DrfSorter, id: ClientId, agent_resources: &AgentResources) -> bool {
        let is_below_limit = is_below_driver_limit;
        let top_level_group = sorter.get_top_level_group(id);
        match self.driver_counts.get(&top_level_group) {
            Some(driver_count) => {
                is_below_limit(agent_resources.driver_count, agent_resources.total)
                    && is_below_limit(*driver_count, sorter[top_level_group].policy.limit)
            }
            // A tenant's first driver gets a higher limit, so that another tenant's many apps cannot lock it out.
            None => is_below_limit(agent_resources.driver_count / 2, agent_resources.total),
        }
    }

    /// Returns the resources on `agent` that are unavailable to client `id`, because earlier drivers have reserved
    /// them.
    fn get_reserved_resources(&self, id: ClientId, agent: &AgentId) -> Resources {
        let earlier_reservations = self
            .reservations
            .iter()
            .take_while(|reservation| reservation.client != id)
            .filter(|reservation| reservation.agent == *agent);
        let applies_to_client = |reservation: &&Reservation| match &self.clients[&id].demand {
            _ if reservation.excludes_leases => true,
            // A framework waits only if the reserved driver fits next to the drivers and executors of frameworks, which
            // keep running until their tasks have run.
            Demand::Framework(framework_demand) => {
                !framework_demand.holds_leases()
                    && self.get_total_excluding_frameworks(agent).contains(reservation.required)
            }
            // A driver of the default size waits only if such drivers and their executors are all that blocks the
            // reserved driver.
            Demand::Driver(DEFAULT_DRIVER_RESOURCES) => {
                let agent_resources = &self.agents[agent];
                let default_driver_overhead = Resources {
                    cpu_millis: 0,
                    memory_millis: 2 * agent_resources.driver_count * DEFAULT_DRIVER_RESOURCES.memory_millis,
                };
                (agent_resources.total
                    - (agent_resources.used - agent_resources.get_leased() - default_driver_overhead))
                    .contains(reservation.required)
            }
            _ => true,
        };
        earlier_reservations.filter(applies_to_client).map(|reservation| reservation.required).sum()
    }

    /// Returns the total resources of `agent`, minus those of the drivers and executors of apps that run frameworks.
    fn get_total_excluding_frameworks(&self, agent: &AgentId) -> Resources {
        let (agent_resources, frameworks) =
            (&self.agents[agent], self.clients.values().filter(|client| client.demand.as_framework().is_some()));
        let apps = BTreeSet::from_iter(frameworks.map(|client| &client.identity.app));
        agent_resources.total
            - apps.into_iter().filter_map(|app| agent_resources.process_overhead.get(app).copied()).sum()
    }

    /// For the rest of this cycle, reserves the agent with the smallest deficit for the driver `client`, which is next
    /// in order but fits on no agent.
    fn reserve_agent(&mut self, sorter: &DrfSorter, client: ClientId) {
        let Demand::Driver(required) = self.clients[&client].demand else { return };
        if required == DEFAULT_DRIVER_RESOURCES
            || !self.get_remaining_quota(sorter, client).contains(required)
            || self.reservations.iter().any(|reservation| reservation.client == client)
        {
            return;
        }
        let is_unreserved = |agent: &AgentId| self.reservations.iter().all(|reservation| reservation.agent != *agent);
        let candidates = self.agents.iter().filter(|(agent, agent_resources)| {
            !agent_resources.is_closed && agent_resources.total.contains(required) && is_unreserved(agent)
        });
        if let Some((agent, _)) = candidates.min_by_key(|(_, agent_resources)| {
            get_size_key(required - agent_resources.get_free() - agent_resources.get_leased())
        }) {
            self.reservations.push(Reservation { client, agent: agent.clone(), required, excludes_leases: false });
        }
    }

    /// Rescinds the offers older than `CONTESTED_OFFER_TIMEOUT` that another client could use. Returns whether there
    /// were any.
    fn rescind_contested_offers(&mut self, now: Instant, decisions: &mut Vec<Decision>) -> bool {
        let waiting = LazyCell::new(|| SHARE_METRICS.map(|metric| (metric, self.list_waiting_clients(metric))));
        let is_contested = |Offer { owner, resources, .. }: &Offer| {
            let agent_resources = &self.agents[&owner.agent];
            let waiting_clients =
                waiting.iter().flat_map(|(metric, ids)| ids.iter().map(|id| (*metric, *id, &self.clients[id])));
            waiting_clients.filter(|(_, id, _)| *id != owner.client).any(|(metric, id, other)| {
                // A driver may require the resources of several offers. The offer is added to the remaining quota,
                // because the offer itself may be what exhausts a limit.
                let freed = if other.demand.as_framework().is_some() {
                    *resources
                } else {
                    agent_resources.offered + agent_resources.get_leased()
                };
                let remaining_quota = self.sorter.get_remaining_quota(id) + *resources;
                self.propose_allocation(
                    &self.sorter,
                    (id, &other.demand),
                    metric,
                    &owner.agent,
                    agent_resources.get_free() + freed,
                    remaining_quota,
                )
                .is_some()
            })
        };
        let old_offers = self.offers.iter().filter(|(_, offer)| now >= offer.created_at + CONTESTED_OFFER_TIMEOUT);
        let expired = Vec::from_iter(old_offers.filter(|(_, offer)| is_contested(offer)).map(|(id, _)| id.clone()));
        for id in &expired {
            let offer = self.take_offer(id).expect("the offer was listed above");
            self.get_demand_mut(offer.owner.client).penalize_expired_offer(now, offer.owner.agent.clone());
            decisions.push(Decision::RescindOffer(id.clone(), offer));
        }
        !expired.is_empty()
    }
}

impl Demand {
    pub(super) fn as_framework(&self) -> Option<&super::FrameworkDemand> {
        if let Self::Framework(framework_demand) = self { Some(framework_demand) } else { None }
    }

    /// Returns whether the demand cannot endanger a guarantee, because it is a default-size driver or is revocable.
    pub(super) fn is_exempt_from_guarantees(&self) -> bool {
        matches!(self, Self::Driver(DEFAULT_DRIVER_RESOURCES))
            || self.as_framework().is_some_and(|framework_demand| framework_demand.holds_leases())
    }
}

pub(super) fn get_size_key(amount: Resources) -> (u64, u64) {
    (amount.cpu_millis, amount.memory_millis)
}
