//! Plans preemption. It simulates DRF progressive filling with leased resources treated as revocable, and sends an
//! inverse offer for each lease that the simulation reassigns.

use super::allocation_cycle::{Reservation, SHARE_METRICS};
use super::drf_sorter::{DrfSorter, ShareMetric};
use super::framework_demand::HEADROOM;
use super::{Allocation, AllocationKind, AllocationOwner, Allocator, ClientId, Decision, Demand, LeasedResources};
use firesteel_protocol::leases::{CPU_LEASE, MEMORY_LEASE};
use firesteel_protocol::{AgentId, OfferId, Resources};
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

/// The deadlines of inverse offers. A core is normally returned within milliseconds, and memory once its blocks are
/// spilled, so these timeouts affect only frameworks that have hung.
const CPU_REVOCATION_TIMEOUT: Duration = Duration::from_secs(3);
const MEMORY_REVOCATION_TIMEOUT: Duration = Duration::from_secs(30);
/// The minimum time slice on a contended core when the cores do not divide evenly among the clients.
const TIME_SLICE: Duration = Duration::from_millis(250);

pub(super) struct InverseOffer {
    id: OfferId,
    owner: AllocationOwner,
    /// The resources that have not been returned yet: either only cores or only memory.
    outstanding: Resources,
    deadline: Instant,
}

/// The projected state of one agent after all inverse offers so far have been fulfilled.
#[derive(Clone)]
struct ProjectedAgent {
    free: Resources,
    leases: BTreeMap<ClientId, LeasedResources>,
    /// Whether a large driver waits for this agent. If so, only demands that are exempt from guarantees may be planned
    /// on it.
    has_large_waiter: bool,
}

#[derive(Default)]
struct PreemptionPlan {
    agents: BTreeMap<AgentId, ProjectedAgent>,
    /// The remaining demands of the frameworks that have gained resources in this plan.
    demands: BTreeMap<ClientId, Demand>,
    revocations: Revocations,
    reservations: Vec<Reservation>,
    /// The clients that gain resources on each agent.
    beneficiaries: BTreeMap<AgentId, BTreeSet<ClientId>>,
}

/// A lease that the plan takes from a client.
type PreemptedLease = (ClientId, Resources, AllocationKind);
/// The resources that each client must return on each agent: cores if the flag is set, and otherwise memory.
type Revocations = BTreeMap<(ClientId, AgentId, bool), Resources>;

fn record_revocation(revocations: &mut Revocations, agent: &AgentId, (holder, amount, kind): PreemptedLease) {
    let outstanding = if kind == AllocationKind::CpuLease { Resources { memory_millis: 0, ..amount } } else { amount };
    *revocations.entry((holder, agent.clone(), kind == AllocationKind::CpuLease)).or_default() += outstanding;
}

impl Allocator {
    /// Updates the clients' usage surpluses once per `TIME_SLICE` while cores are contended. Returns the time of the
    /// next update.
    pub(super) fn update_usage_surplus(&mut self, now: Instant) -> Option<Instant> {
        let requests_cores = |id: &ClientId| match &self.clients[id].demand {
            Demand::Driver(required) => required.cpu_millis > 0,
            other => other.as_framework().is_some_and(|framework_demand| framework_demand.requests_cores()),
        };
        let waiters = Vec::from_iter(self.clients.keys().copied().filter(requests_cores));
        let holders =
            Vec::from_iter(self.agents_with_leases.iter().flat_map(|agent| self.agents[agent].leases.keys().copied()));
        let is_contended = waiters.iter().any(|waiter| holders.iter().any(|holder| holder != waiter));
        match self.contended_since {
            Some(since) if now < since + TIME_SLICE => {}
            // Contention pauses briefly while a core is reassigned, so it is sampled only at the end of a time slice.
            Some(_) => {
                self.sorter.update_usage_surplus(
                    if is_contended { &waiters } else { &[] },
                    &holders,
                    TIME_SLICE.as_secs_f64(),
                );
                self.contended_since = is_contended.then_some(now);
            }
            None => self.contended_since = is_contended.then_some(now),
        }
        self.contended_since.map(|since| since + TIME_SLICE)
    }

    /// Subtracts a released lease from the outstanding inverse offers of its owner.
    pub(super) fn apply_release_to_inverse_offers(&mut self, Allocation { owner, resources, kind }: &Allocation) {
        let mut released = match kind {
            AllocationKind::NonRevocable | AllocationKind::ProcessOverhead => return,
            AllocationKind::CpuLease => Resources { memory_millis: 0, ..*resources },
            AllocationKind::MemoryLease => *resources,
        };
        let remaining_leases = self.agents[&owner.agent].leases.get(&owner.client).copied().unwrap_or_default();
        let revocable = Resources {
            cpu_millis: remaining_leases.cpu_leases.cpu_millis,
            memory_millis: remaining_leases.memory_leases.memory_millis,
        };
        for inverse_offer in self.inverse_offers.iter_mut().filter(|inverse_offer| inverse_offer.owner == *owner) {
            (inverse_offer.outstanding, released) =
                ((inverse_offer.outstanding - released).capped_at(revocable), released - inverse_offer.outstanding);
        }
        self.inverse_offers.retain(|inverse_offer| inverse_offer.outstanding != Resources::NONE);
    }

    /// Expires, rescinds and creates inverse offers. Returns the earliest deadline of those that are outstanding.
    pub(super) fn update_inverse_offers(&mut self, now: Instant, decisions: &mut Vec<Decision>) -> Option<Instant> {
        let expired = self.inverse_offers.extract_if(.., |inverse_offer| inverse_offer.deadline <= now);
        decisions.extend(expired.map(|inverse_offer| Decision::InverseOfferExpired(inverse_offer.owner)));

        let mut plan = PreemptionPlan::default();
        if !self.agents_with_leases.is_empty() {
            let mut sorter = self.sorter.clone();
            plan.agents = self.project_agents(&mut sorter);
            for (agent, projection) in &mut plan.agents {
                projection
                    .preempt_excess_leases(&mut sorter)
                    .into_iter()
                    .for_each(|lease| record_revocation(&mut plan.revocations, agent, lease));
            }
            for metric in SHARE_METRICS {
                sorter.run_progressive_filling(&self.list_waiting_clients(metric), metric, |sorter, waiter| {
                    self.plan_next_preemption(&mut plan, sorter, waiter, metric)
                });
            }
        }
        let PreemptionPlan { revocations, reservations, beneficiaries, .. } = plan;
        self.reservations = reservations;
        let has_waiter = |owner: &AllocationOwner| {
            beneficiaries.get(&owner.agent).into_iter().flatten().any(|waiter| *waiter != owner.client)
        };
        let obsolete = self.inverse_offers.extract_if(.., |inverse_offer| {
            !has_waiter(&inverse_offer.owner)
                && self.sorter.get_limit_excess(inverse_offer.owner.client) == Resources::NONE
        });
        decisions
            .extend(obsolete.map(|inverse_offer| Decision::RescindInverseOffer(inverse_offer.id, inverse_offer.owner)));
        for ((client, agent, is_cpu_lease), outstanding) in revocations {
            self.offer_count += 1;
            let (id, owner) = (OfferId(format!("inverse-{}", self.offer_count)), self.create_owner(client, agent));
            let timeout = if is_cpu_lease { CPU_REVOCATION_TIMEOUT } else { MEMORY_REVOCATION_TIMEOUT };
            decisions.push(Decision::InverseOffer(id.clone(), owner.clone(), outstanding, timeout));
            self.inverse_offers.push(InverseOffer { id, owner, outstanding, deadline: now + timeout });
        }
        self.inverse_offers.iter().map(|inverse_offer| inverse_offer.deadline).min()
    }

    /// Plans the next allocation of `waiter`, if leases can fairly be preempted for it. Returns whether `waiter` may
    /// request more.
    fn plan_next_preemption(
        &self,
        plan: &mut PreemptionPlan,
        sorter: &mut DrfSorter,
        waiter: ClientId,
        metric: ShareMetric,
    ) -> bool {
        let (demand, unguaranteed) = (
            plan.demands.get(&waiter).unwrap_or(&self.clients[&waiter].demand),
            self.get_unguaranteed_resources(sorter, waiter),
        );
        for (agent, projection) in plan
            .agents
            .iter_mut()
            .filter(|(_, projection)| !projection.has_large_waiter || demand.is_exempt_from_guarantees())
        {
            let other_leases = projection.leases.iter().filter(|(holder, _)| **holder != waiter);
            let mut obtainable =
                projection.free + other_leases.map(|(_, leased)| leased.cpu_leases + leased.memory_leases).sum();
            if demand.as_framework().is_some_and(|framework_demand| framework_demand.has_unbounded_demand()) {
                obtainable = obtainable.capped_at(Resources { cpu_millis: 0, ..projection.free } + CPU_LEASE);
            }
            let Some(candidate) =
                self.propose_allocation(sorter, (waiter, demand), metric, agent, obtainable, unguaranteed)
            else {
                continue;
            };
            let (required, headroom) = match (demand, metric) {
                (Demand::Driver(required), _) => (*required, Resources::NONE),
                (_, ShareMetric::Memory) => (candidate.resources.capped_at(MEMORY_LEASE), HEADROOM),
                _ if candidate.resources.cpu_millis == 0 => continue,
                // A framework that already has an executor on the agent can use a core without additional memory.
                _ if candidate.kind == AllocationKind::CpuLease && self.clients[&waiter].usage.contains_key(agent) => {
                    (Resources { memory_millis: 0, ..candidate.resources }, Resources::NONE)
                }
                _ => (candidate.resources.capped_at(CPU_LEASE), Resources::NONE),
            };
            let Some(preempted) = projection.preempt_leases(sorter, waiter, (required, headroom), metric) else {
                continue;
            };

            preempted.into_iter().for_each(|lease| record_revocation(&mut plan.revocations, agent, lease));
            projection.free -= required;
            sorter.add_allocation(waiter, required, candidate.kind);
            plan.beneficiaries.entry(agent.clone()).or_default().insert(waiter);
            let Some(mut framework_demand) = demand.as_framework().cloned() else {
                plan.reservations.push(Reservation {
                    client: waiter,
                    agent: agent.clone(),
                    required,
                    excludes_leases: true,
                });
                return false;
            };
            framework_demand.record_offered(
                &candidate.request_key,
                if metric == ShareMetric::Memory { required } else { candidate.resources },
            );
            plan.demands.insert(waiter, Demand::Framework(Box::new(framework_demand)));
            return true;
        }
        if let Demand::Driver(required) = *demand
            && !demand.is_exempt_from_guarantees()
            && self.get_remaining_quota(sorter, waiter).contains(required)
            && let Some((_, outlook)) = plan.agents.iter_mut().find(|(agent, projection)| {
                !projection.has_large_waiter && self.agents[*agent].total.contains(required)
            })
        {
            outlook.has_large_waiter = true;
        }
        false
    }

    fn project_agents(&self, sorter: &mut DrfSorter) -> BTreeMap<AgentId, ProjectedAgent> {
        let open_agents = self
            .agents_with_leases
            .iter()
            .map(|agent| (agent, &self.agents[agent]))
            .filter(|(_, agent_resources)| !agent_resources.is_closed);
        let mut projections: BTreeMap<_, _> = open_agents
            .map(|(agent, agent_resources)| {
                (
                    agent.clone(),
                    ProjectedAgent {
                        free: agent_resources.get_free(),
                        leases: agent_resources.leases.clone(),
                        has_large_waiter: false,
                    },
                )
            })
            .collect();
        for InverseOffer { owner, outstanding, .. } in &self.inverse_offers {
            let Some(projection) = projections.get_mut(&owner.agent) else { continue };
            if outstanding.cpu_millis == 0 {
                projection.revoke_lease(sorter, owner.client, AllocationKind::MemoryLease, *outstanding);
            }
            for _ in 0..outstanding.cpu_millis.div_ceil(CPU_LEASE.cpu_millis) {
                projection.revoke_lease(sorter, owner.client, AllocationKind::CpuLease, CPU_LEASE);
            }
        }
        projections
    }
}

impl ProjectedAgent {
    /// Preempts leases of the clients with the highest shares, until `required` is free in addition to `headroom` and
    /// fits within the limits of `waiter`. If that cannot be done fairly, preempts nothing and returns `None`.
    fn preempt_leases(
        &mut self,
        sorter: &mut DrfSorter,
        waiter: ClientId,
        (required, headroom): (Resources, Resources),
        metric: ShareMetric,
    ) -> Option<Vec<PreemptedLease>> {
        let (original, mut preempted) = (self.clone(), Vec::new());
        loop {
            // If a group's limit is the constraint, only preempting leases within that group helps.
            let limiting_group =
                sorter.iter_ancestry(waiter).find(|group| !sorter[*group].get_remaining_quota().contains(required));
            let deficit = limiting_group
                .map_or(required + headroom - self.free, |group| required - sorter[group].get_remaining_quota());
            if deficit == Resources::NONE {
                return Some(preempted);
            }
            // Memory leases are preempted first. Under the dominant metric, a CPU lease may also be preempted for its
            // working memory.
            let memory_lease = if deficit.cpu_millis > 0 {
                None
            } else {
                self.preempt_lease(sorter, waiter, limiting_group, AllocationKind::MemoryLease)
            };
            let preempt_cpu_lease = || {
                (metric == ShareMetric::Dominant)
                    .then(|| self.preempt_lease(sorter, waiter, limiting_group, AllocationKind::CpuLease))?
            };
            let Some(lease) = memory_lease.or_else(preempt_cpu_lease) else {
                preempted.into_iter().for_each(|(holder, amount, kind)| sorter.add_allocation(holder, amount, kind));
                *self = original;
                return None;
            };
            preempted.push(lease);
        }
    }

    /// Preempts one lease of `kind` for `waiter`, but only if its holder would still have the higher share without it.
    /// Otherwise the lease would immediately be reassigned to that holder.
    fn preempt_lease(
        &mut self,
        sorter: &mut DrfSorter,
        waiter: ClientId,
        limiting_group: Option<ClientId>,
        kind: AllocationKind,
    ) -> Option<PreemptedLease> {
        let (metric, step) = if kind == AllocationKind::CpuLease {
            (ShareMetric::Dominant, CPU_LEASE)
        } else {
            (ShareMetric::Memory, MEMORY_LEASE)
        };
        let is_in_group = |holder: &ClientId| {
            limiting_group.is_none_or(|group| sorter.iter_ancestry(*holder).any(|ancestor| ancestor == group))
        };
        let mut holders =
            Vec::from_iter(self.list_holders(kind).filter(|holder| *holder != waiter && is_in_group(holder)));
        holders.sort_by_cached_key(|holder| std::cmp::Reverse(sorter.get_share_path(*holder, metric)));
        for holder in holders {
            let original = (self.free, self.leases[&holder]);
            let amount = self.revoke_lease(sorter, holder, kind, step);
            if sorter.compare_shares(holder, waiter, metric).is_gt() {
                return Some((holder, amount, kind));
            }
            sorter.add_allocation(holder, amount, kind);
            self.free = original.0;
            self.leases.insert(holder, original.1);
        }
        None
    }

    /// Preempts the leases that exceed a limit, which can happen after the limit has been lowered.
    fn preempt_excess_leases(&mut self, sorter: &mut DrfSorter) -> Vec<PreemptedLease> {
        let mut preempted = Vec::new();
        for (kind, step, resource_mask) in [
            (AllocationKind::CpuLease, CPU_LEASE, Resources::new(1, 0)),
            (AllocationKind::MemoryLease, MEMORY_LEASE, MEMORY_LEASE),
        ] {
            while let Some(holder) = {
                self.list_holders(kind)
                    .find(|holder| sorter.get_limit_excess(*holder).capped_at(resource_mask) != Resources::NONE)
            } {
                preempted.push((holder, self.revoke_lease(sorter, holder, kind, step), kind));
            }
        }
        preempted
    }

    fn list_holders(&self, kind: AllocationKind) -> impl Iterator<Item = ClientId> {
        let get_amount = move |leased: &LeasedResources| {
            if kind == AllocationKind::CpuLease {
                leased.cpu_leases.cpu_millis
            } else {
                leased.memory_leases.memory_millis
            }
        };
        self.leases.iter().filter(move |(_, leased)| get_amount(leased) > 0).map(|(holder, _)| *holder)
    }

    fn revoke_lease(
        &mut self,
        sorter: &mut DrfSorter,
        holder: ClientId,
        kind: AllocationKind,
        max_amount: Resources,
    ) -> Resources {
        let leased = self.leases.entry(holder).or_default();
        let held_amount =
            if kind == AllocationKind::CpuLease { &mut leased.cpu_leases } else { &mut leased.memory_leases };
        let amount = max_amount.capped_at(*held_amount);
        *held_amount -= amount;
        self.free += amount;
        sorter.subtract_allocation(holder, amount, kind);
        amount
    }
}
