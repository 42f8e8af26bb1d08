//! The allocator: a state machine that assigns the agents' CPU and memory to clients. The caller supplies the time.
//!
//! A client is an app's driver, or a framework in one of its roles. On each agent, the used, offered and free resources
//! always add up to the total, and no resource is in two offers.

mod allocation_cycle;
mod drf_sorter;
mod fair_share;
mod framework_demand;
mod groups;
mod inverse_offers;
mod pending_reason;
#[cfg(test)]
mod tests;
mod unmet_demand;

pub use drf_sorter::compute_fraction;
pub use drf_sorter::{AllocationKind, NodeId as ClientId, Policy, UNLIMITED};
pub use fair_share::TenantShare;
pub use framework_demand::FrameworkDemand;
pub use pending_reason::PendingReason;

use drf_sorter::DrfSorter;
use firesteel_protocol::{AgentId, AppId, FrameworkId, OfferId, Resources};
use framework_demand::RequestKey;
use groups::Groups;
use inverse_offers::InverseOffer;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// The resources that are allocated to a driver unless its submitter requests more.
pub const DEFAULT_DRIVER_RESOURCES: Resources = Resources::new(0, 32);

#[derive(PartialEq, Debug)]
pub enum Decision {
    /// A queued driver has received this allocation, and must be launched.
    StartDriver(Allocation),
    Offer(OfferId),
    /// The framework did not respond to the offer while another client was waiting for its resources.
    RescindOffer(OfferId, Offer),
    /// The owner must return leases with these resources within this duration.
    InverseOffer(OfferId, AllocationOwner, Resources, Duration),
    /// No client waits for the resources of this inverse offer any longer.
    RescindInverseOffer(OfferId, AllocationOwner),
    /// The owner did not return the resources of an inverse offer by its deadline.
    InverseOfferExpired(AllocationOwner),
}

/// The app and framework that a client represents.
#[derive(PartialEq, Eq, Debug)]
pub struct ClientIdentity {
    pub app: AppId,
    /// The framework and its role, or `None` for the app's driver.
    pub framework: Option<(FrameworkId, String)>,
}

/// A client on one agent.
#[derive(Clone, PartialEq, Eq, Debug)]
pub struct AllocationOwner {
    pub client: ClientId,
    pub identity: Arc<ClientIdentity>,
    pub agent: AgentId,
}

impl AllocationOwner {
    pub fn get_framework_id(&self) -> Option<&FrameworkId> {
        self.identity.framework.as_ref().map(|(id, _)| id)
    }
}

/// The resources that one process or task uses.
#[derive(Clone, PartialEq, Debug)]
pub struct Allocation {
    pub owner: AllocationOwner,
    pub resources: Resources,
    pub kind: AllocationKind,
}

#[derive(Clone, PartialEq, Debug)]
pub struct Offer {
    pub owner: AllocationOwner,
    pub resources: Resources,
    pub created_at: Instant,
    request_key: Option<RequestKey>,
    kind: AllocationKind,
}

/// One agent's resources.
#[derive(Default)]
pub struct AgentResources {
    pub total: Resources,
    pub used: Resources,
    pub offered: Resources,
    /// Whether the agent accepts no new work.
    pub is_closed: bool,
    /// Whether the agent runs in a batch job and will exit by itself, which would end any driver on it.
    is_transient: bool,
    driver_count: u64,
    process_overhead: BTreeMap<AppId, Resources>,
    leases: BTreeMap<ClientId, LeasedResources>,
}

impl AgentResources {
    fn get_free(&self) -> Resources {
        if self.is_closed { Resources::NONE } else { self.total - self.used - self.offered }
    }

    fn get_leased(&self) -> Resources {
        self.leases.values().map(|leased| leased.cpu_leases + leased.memory_leases).sum()
    }
}

/// The resources that one client has leased on one agent.
#[derive(Clone, Copy, Default, PartialEq)]
struct LeasedResources {
    cpu_leases: Resources,
    memory_leases: Resources,
}

struct Client {
    identity: Arc<ClientIdentity>,
    group: String,
    demand: Demand,
    usage: BTreeMap<AgentId, Resources>,
}

enum Demand {
    /// A queued driver.
    Driver(Resources),
    /// A queued driver that is temporarily not allowed to start. It keeps its position in the queue.
    PausedDriver(Resources),
    Framework(Box<FrameworkDemand>),
    /// The client requests nothing, and is removed once it has no allocation.
    Ended,
}

/// Decides which resources are offered to which client.
#[derive(Default)]
pub struct Allocator {
    sorter: DrfSorter,
    groups: Groups,
    agents: BTreeMap<AgentId, AgentResources>,
    clients: BTreeMap<ClientId, Client>,
    offers: BTreeMap<OfferId, Offer>,
    inverse_offers: Vec<InverseOffer>,
    /// The resources that are reserved for queued drivers. Between cycles, it holds only the reservations for which
    /// leases are being revoked.
    reservations: Vec<allocation_cycle::Reservation>,
    /// The agents that have free resources.
    agents_with_free_resources: BTreeSet<AgentId>,
    /// The agents that have at least one lease.
    agents_with_leases: BTreeSet<AgentId>,
    app_usage: BTreeMap<AppId, Resources>,
    /// The number of running drivers of each top-level group.
    driver_counts: BTreeMap<ClientId, u64>,
    non_revocable: Resources,
    offer_count: u64,
    /// While cores are contended, the time at which the usage surpluses were last updated.
    contended_since: Option<Instant>,
    next_deadline: Option<Instant>,
}

impl Allocator {
    pub fn agents(&self) -> &BTreeMap<AgentId, AgentResources> {
        &self.agents
    }

    pub fn offers(&self) -> &BTreeMap<OfferId, Offer> {
        &self.offers
    }

    pub fn total(&self) -> Resources {
        self.sorter.total
    }

    pub fn app_usage(&self) -> &BTreeMap<AppId, Resources> {
        &self.app_usage
    }

    pub fn get_app_usage(&self, app: &AppId) -> Resources {
        self.app_usage.get(app).copied().unwrap_or_default()
    }

    /// Returns the resources that the tenant or role `group` uses or has been offered.
    pub fn get_group_allocation(&self, group: &str) -> Resources {
        self.groups.find_node(group).map_or(Resources::NONE, |node| self.sorter[node].allocated)
    }

    /// Returns the resources that the tenant or role `group` uses, excluding its offers.
    pub fn get_group_usage(&self, group: &str) -> Resources {
        let is_in_group = |offer: &&Offer| {
            self.sorter.iter_ancestry(offer.owner.client).any(|node| Some(node) == self.groups.find_node(group))
        };
        self.get_group_allocation(group) - self.offers.values().filter(is_in_group).map(|offer| offer.resources).sum()
    }

    /// Returns when [`allocate`](Self::allocate) must be called next, unless an event occurs earlier.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.next_deadline
    }

    pub fn add_agent(&mut self, agent: AgentId, total: Resources) {
        self.sorter.total += total;
        self.agents.insert(agent.clone(), AgentResources { total, ..AgentResources::default() });
        self.agents_with_free_resources.insert(agent);
    }

    /// Marks `agent` as transient. A driver is placed on it only if the driver fits on no permanent agent.
    pub fn mark_transient(&mut self, agent: &AgentId) {
        self.update_agent(agent, |agent_resources| agent_resources.is_transient = true);
    }

    pub fn set_agent_closed(&mut self, agent: &AgentId, is_closed: bool) {
        self.update_agent(agent, |agent_resources| agent_resources.is_closed = is_closed);
    }

    /// Removes `agent`. The caller must first take its offers and release its allocations.
    pub fn remove_agent(&mut self, agent: &AgentId) {
        self.sorter.total -= self.agents.remove(agent).map_or(Resources::NONE, |agent_resources| agent_resources.total);
        self.agents_with_free_resources.remove(agent);
        self.reservations.retain(|reservation| reservation.agent != *agent);
    }

    /// Sets the policy of a tenant, or of a role's `/`-joined path.
    pub fn set_policy(&mut self, group: &str, policy: Policy) {
        self.groups.set_policy(&mut self.sorter, group, policy);
    }

    /// Sets the resource limit of the app that `client` belongs to, within the app's group.
    pub fn set_app_limit(&mut self, client: ClientId, limit: Resources) {
        let app = self.sorter[client].parent.expect("a client's parent node is its app");
        self.sorter.set_policy(app, Policy { limit, ..Policy::default() });
    }

    /// Queues an app's driver in `group`.
    pub fn add_driver(&mut self, group: &str, app: AppId, resources: Resources) -> ClientId {
        self.add_client(group, ClientIdentity { app, framework: None }, Demand::Driver(resources))
    }

    /// Sets whether the queued driver `id` is prevented from starting and from reserving resources.
    pub fn set_driver_paused(&mut self, id: ClientId, is_paused: bool) {
        let demand = &mut self.get_client_mut(id).demand;
        if let Demand::Driver(required) | Demand::PausedDriver(required) = *demand {
            *demand = if is_paused { Demand::PausedDriver(required) } else { Demand::Driver(required) };
        }
        if is_paused {
            self.reservations.retain(|reservation| reservation.client != id);
        }
    }

    /// Records the allocation of a driver that is already running on `agent`.
    pub fn recover_driver(&mut self, group: &str, app: AppId, agent: &AgentId, resources: Resources) -> Allocation {
        let client = self.add_client(group, ClientIdentity { app, framework: None }, Demand::Ended);
        let allocation = Allocation {
            owner: self.create_owner(client, agent.clone()),
            resources,
            kind: AllocationKind::ProcessOverhead,
        };
        self.sorter.add_allocation(client, resources, allocation.kind);
        self.record_driver(self.sorter.get_top_level_group(client), &allocation);
        allocation
    }

    fn record_driver(&mut self, top_level_group: ClientId, allocation: &Allocation) {
        *self.driver_counts.entry(top_level_group).or_default() += 1;
        self.update_agent(&allocation.owner.agent, |agent_resources| agent_resources.driver_count += 1);
        self.record_allocation(allocation, |allocated, amount| *allocated += amount);
    }

    /// Adds a client for one role of a connected framework.
    pub fn add_framework(&mut self, group: &str, identity: ClientIdentity, demand: FrameworkDemand) -> ClientId {
        self.add_client(group, identity, Demand::Framework(Box::new(demand)))
    }

    fn add_client(&mut self, group: &str, identity: ClientIdentity, demand: Demand) -> ClientId {
        let group = format!("{group}//{}", identity.app);
        let parent = self.groups.add_member(&mut self.sorter, &group);
        let id = self.sorter.add_node(Some(parent), Policy::default());
        self.clients.insert(id, Client { identity: Arc::new(identity), group, demand, usage: BTreeMap::new() });
        id
    }

    /// Ends the demand of client `id`, whose offers the caller must have taken. Afterwards `id` is valid only in the
    /// client's remaining allocations.
    pub fn deactivate_client(&mut self, id: ClientId) {
        self.get_client_mut(id).demand = Demand::Ended;
        self.reservations.retain(|reservation| reservation.client != id);
        self.remove_client_if_unused(id);
    }

    /// Returns the requests and filters of client `id`, which must be a connected framework.
    pub fn get_demand_mut(&mut self, id: ClientId) -> &mut FrameworkDemand {
        let Demand::Framework(demand) = &mut self.get_client_mut(id).demand else {
            unreachable!("only frameworks have offers")
        };
        demand
    }

    /// Removes and returns the offer `id`, and frees its resources.
    pub fn take_offer(&mut self, id: &OfferId) -> Option<Offer> {
        let offer = self.offers.remove(id)?;
        self.get_demand_mut(offer.owner.client).record_returned(&offer.request_key, offer.resources);
        self.sorter.subtract_allocation(offer.owner.client, offer.resources, offer.kind);
        self.non_revocable -=
            if offer.kind == AllocationKind::NonRevocable { offer.resources } else { Resources::NONE };
        self.update_agent(&offer.owner.agent, |agent_resources| agent_resources.offered -= offer.resources);
        Some(offer)
    }

    /// Records that a task was launched from `offer`, which `take_offer` returned.
    pub fn record_offer_used(&mut self, offer: &Offer) {
        self.get_demand_mut(offer.owner.client).record_used(&offer.request_key, offer.resources);
    }

    /// Adds a filter for `duration`, so that the client of `offer` gets no offer on its agent that `refused` contains.
    pub fn add_offer_filter(&mut self, now: Instant, offer: &Offer, refused: Resources, duration: Duration) {
        self.get_demand_mut(offer.owner.client).add_filter(now, offer.owner.agent.clone(), refused, duration);
    }

    /// Records `allocation` for a task or executor that a framework launches from offers that were just taken.
    pub fn add_allocation(&mut self, allocation: &Allocation) {
        self.sorter.add_allocation(allocation.owner.client, allocation.resources, allocation.kind);
        self.record_allocation(allocation, |allocated, amount| *allocated += amount);
    }

    pub fn release_allocation(&mut self, allocation: &Allocation) {
        if allocation.resources == Resources::NONE {
            return;
        }
        self.sorter.subtract_allocation(allocation.owner.client, allocation.resources, allocation.kind);
        self.record_allocation(allocation, |allocated, amount| *allocated -= amount);
        self.apply_release_to_inverse_offers(allocation);
        self.remove_client_if_unused(allocation.owner.client);
    }

    /// Releases the `allocation` of a driver that has exited, so that another driver may start.
    pub fn release_driver(&mut self, allocation: &Allocation) {
        self.update_agent(&allocation.owner.agent, |agent_resources| agent_resources.driver_count -= 1);
        let top_level_group = self.sorter.get_top_level_group(allocation.owner.client);
        update_entry(&mut self.driver_counts, &top_level_group, |count| *count -= 1);
        self.release_allocation(allocation);
    }

    /// Applies an allocation, or its release, to all counters except those of the `DrfSorter`.
    fn record_allocation(
        &mut self,
        Allocation { owner, resources, kind }: &Allocation,
        apply: impl Fn(&mut Resources, Resources),
    ) {
        let apply = |allocated: &mut Resources| apply(allocated, *resources);
        update_entry(&mut self.get_client_mut(owner.client).usage, &owner.agent, apply);
        update_entry(&mut self.app_usage, &owner.identity.app, apply);
        if matches!(kind, AllocationKind::NonRevocable | AllocationKind::ProcessOverhead) {
            apply(&mut self.non_revocable);
        }
        self.update_agent(&owner.agent, |agent_resources| {
            apply(&mut agent_resources.used);
            update_entry(&mut agent_resources.leases, &owner.client, |leased| match kind {
                AllocationKind::NonRevocable => {}
                AllocationKind::ProcessOverhead => {
                    update_entry(&mut agent_resources.process_overhead, &owner.identity.app, apply)
                }
                AllocationKind::CpuLease => apply(&mut leased.cpu_leases),
                AllocationKind::MemoryLease => apply(&mut leased.memory_leases),
            });
        });
    }

    fn remove_client_if_unused(&mut self, id: ClientId) {
        if matches!(&self.clients[&id], Client { demand: Demand::Ended, usage, .. } if usage.is_empty()) {
            let client = self.clients.remove(&id).expect("the client was looked up above");
            self.sorter.remove_node(id);
            self.groups.remove_member(&mut self.sorter, &client.group);
        }
    }

    fn get_client_mut(&mut self, id: ClientId) -> &mut Client {
        self.clients.get_mut(&id).expect("a client exists while it has a demand or an allocation")
    }

    pub fn create_owner(&self, client: ClientId, agent: AgentId) -> AllocationOwner {
        AllocationOwner { client, identity: self.clients[&client].identity.clone(), agent }
    }

    fn update_agent(&mut self, agent: &AgentId, update: impl FnOnce(&mut AgentResources)) {
        let agent_resources =
            self.agents.get_mut(agent).expect("an agent is removed only after its offers and allocations");
        update(agent_resources);
        for (set, is_member) in [
            (&mut self.agents_with_free_resources, agent_resources.get_free() != Resources::NONE),
            (&mut self.agents_with_leases, !agent_resources.leases.is_empty()),
        ] {
            if !is_member {
                set.remove(agent);
            } else if !set.contains(agent) {
                set.insert(agent.clone());
            }
        }
    }
}

/// Applies `update` to the value of `key` in a sparse `map`, where a missing entry means zero and no zero is stored.
fn update_entry<K: Ord + Clone, V: Default + PartialEq>(
    map: &mut BTreeMap<K, V>,
    key: &K,
    update: impl FnOnce(&mut V),
) {
    let (key, mut value) = map.remove_entry(key).unwrap_or_else(|| (key.clone(), V::default()));
    update(&mut value);
    if value != V::default() {
        map.insert(key, value);
    }
}
