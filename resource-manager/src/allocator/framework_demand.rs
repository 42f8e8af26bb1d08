//! The allocator's state for one framework in one role: its resource requests and its offer filters.

use super::drf_sorter::ShareMetric;
use super::{AllocationKind, update_entry};
use firesteel_protocol::{AgentId, Resources};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

/// As in Mesos, free resources are offered only if they contain at least one of these amounts.
const MIN_OFFER_SIZES: [Resources; 2] = [Resources { cpu_millis: 10, memory_millis: 0 }, Resources::new(0, 32)];
/// Memory that is offered to a leasing framework only for its first allocation on an agent, so that a new framework
/// does not have to wait for another one to spill.
pub const HEADROOM: Resources = Resources::new(0, 256);

const INITIAL_BACKOFF: Duration = Duration::from_millis(4);
const MAX_BACKOFF: Duration = Duration::from_secs(1);
/// How long an agent is withheld from a framework that let an offer expire. The duration doubles with each expiry until
/// the framework responds to an offer.
const INITIAL_PENALTY: Duration = Duration::from_millis(250);
const MAX_PENALTY: Duration = Duration::from_secs(16);

/// Identifies one entry of a framework's requests.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Debug)]
pub struct RequestKey {
    pub is_memory_only: bool,
    pub agent: Option<AgentId>,
}

#[derive(Clone)]
struct OfferFilter {
    refused: Resources,
    expires_at: Instant,
    /// Whether the allocator added this filter itself, to keep `refuse_seconds: 0` from causing a busy loop.
    is_backoff: bool,
}

/// A framework's resource requests and offer filters.
#[derive(Clone)]
pub struct FrameworkDemand {
    pub is_suppressed: bool,
    /// Free resources are offered only if they contain at least one of these amounts.
    pub min_offer_sizes: Vec<Resources>,
    /// Whether the framework returns resources in response to an inverse offer.
    holds_leases: bool,
    /// The resources that the framework requests in addition to its allocation. `None` means all available resources.
    requests: Option<BTreeMap<RequestKey, Resources>>,
    /// The part of each request that outstanding offers cover.
    offered: BTreeMap<RequestKey, Resources>,
    filters: BTreeMap<AgentId, Vec<OfferFilter>>,
    backoff: Duration,
    penalty: Duration,
}

/// The resources that could be allocated to a client next.
pub(super) struct AllocationCandidate {
    pub request_key: Option<RequestKey>,
    pub resources: Resources,
    pub kind: AllocationKind,
}

impl FrameworkDemand {
    /// Creates a demand for all available resources, which applies until `set_requests` is called.
    pub fn new(holds_leases: bool) -> Self {
        Self {
            is_suppressed: false,
            min_offer_sizes: MIN_OFFER_SIZES.into(),
            holds_leases,
            requests: None,
            offered: BTreeMap::new(),
            filters: BTreeMap::new(),
            backoff: INITIAL_BACKOFF,
            penalty: INITIAL_PENALTY,
        }
    }

    pub(super) fn holds_leases(&self) -> bool {
        self.holds_leases
    }

    /// Returns whether the framework requests any resources that are allocated by `metric`.
    pub(super) fn has_demand(&self, metric: ShareMetric) -> bool {
        let is_memory_only = metric == ShareMetric::Memory;
        !self.is_suppressed
            && self.requests.as_ref().map_or(!is_memory_only, |requests| {
                requests.keys().any(|request_key| request_key.is_memory_only == is_memory_only)
            })
    }

    pub(super) fn has_unbounded_demand(&self) -> bool {
        self.requests.is_none()
    }

    /// Returns whether the framework has explicitly requested more cores.
    pub(super) fn requests_cores(&self) -> bool {
        !self.is_suppressed && self.requests.iter().flat_map(BTreeMap::values).any(|amount| amount.cpu_millis > 0)
    }

    /// Returns the cores, with their memory, that are requested on any agent and not covered by an offer.
    pub(super) fn get_unmet_cpu_request(&self) -> Resources {
        let request_key = RequestKey { is_memory_only: false, agent: None };
        let requests =
            self.requests.as_ref().filter(|_| !self.is_suppressed).and_then(|requests| requests.get(&request_key));
        requests.copied().unwrap_or_default() - self.offered.get(&request_key).copied().unwrap_or_default()
    }

    /// Returns the agents that the framework's requests name.
    pub(super) fn list_requested_agents(&self) -> impl Iterator<Item = &AgentId> {
        self.requests.iter().flat_map(BTreeMap::keys).filter_map(|request_key| request_key.agent.as_ref())
    }

    /// Returns the next resources to offer on `agent`, out of `free` and within `remaining_quota`. A framework without
    /// explicit requests gets all of them. Otherwise it gets at most one core at a time, so that waiting frameworks are
    /// served in turns. `is_on_agent` is whether the framework already has an allocation on `agent`.
    pub(super) fn propose_allocation(
        &self,
        agent: &AgentId,
        metric: ShareMetric,
        free: Resources,
        remaining_quota: Resources,
        is_on_agent: bool,
    ) -> Option<AllocationCandidate> {
        let passes_filters = |candidate: &Resources| {
            *candidate != Resources::NONE
                && !self.filters.get(agent).into_iter().flatten().any(|filter| filter.refused.contains(*candidate))
        };
        let is_large_enough =
            |candidate: &Resources| self.min_offer_sizes.iter().any(|min_size| candidate.contains(*min_size));
        let Some(requests) = self.requests.as_ref() else {
            let available = Some(free.capped_at(remaining_quota))
                .filter(|available| is_large_enough(available) && passes_filters(available))?;
            return Some(AllocationCandidate {
                request_key: None,
                resources: available,
                kind: self.get_allocation_kind(available),
            });
        };
        let available =
            if self.holds_leases && is_on_agent { free - HEADROOM } else { free }.capped_at(remaining_quota);
        let is_memory_only = metric == ShareMetric::Memory;
        [Some(agent), None].into_iter().find_map(|agent| {
            let request_key = RequestKey { is_memory_only, agent: agent.cloned() };
            let remaining = *requests.get(&request_key)? - self.offered.get(&request_key).copied().unwrap_or_default();
            let candidate = if is_memory_only {
                Some(remaining.capped_at(available))
                    .filter(|candidate| *candidate == remaining || is_large_enough(candidate))
            } else {
                let cpu_millis = remaining.cpu_millis.min(Resources::MILLIS_PER_CORE);
                let memory = u128::from(remaining.memory_millis) * u128::from(cpu_millis)
                    / u128::from(remaining.cpu_millis.max(1));
                let candidate = Resources { cpu_millis, memory_millis: memory as u64 }.capped_at(available);
                Some(candidate).filter(|candidate| cpu_millis > 0 && candidate.cpu_millis == cpu_millis)
            };
            candidate.filter(passes_filters).map(|resources| AllocationCandidate {
                request_key: Some(request_key),
                resources,
                kind: self.get_allocation_kind(resources),
            })
        })
    }

    /// Returns the kind of allocation that this framework gets for a task with `resources`.
    pub fn get_allocation_kind(&self, resources: Resources) -> AllocationKind {
        match (self.holds_leases, resources.cpu_millis) {
            (false, _) => AllocationKind::NonRevocable,
            (true, 0) => AllocationKind::MemoryLease,
            (true, _) => AllocationKind::CpuLease,
        }
    }

    /// Replaces the framework's requests. Each is for resources beyond its allocation, on one agent or (`None`) on any.
    pub fn set_requests(&mut self, requests: impl IntoIterator<Item = (Option<AgentId>, Resources)>) {
        let mut merged_requests = BTreeMap::new();
        for (agent, amount) in requests {
            update_entry(&mut merged_requests, &RequestKey { is_memory_only: amount.cpu_millis == 0, agent }, |sum| {
                *sum += amount
            });
        }
        self.requests = Some(merged_requests);
        self.reset_backoff();
    }

    pub(super) fn record_offered(&mut self, request_key: &Option<RequestKey>, amount: Resources) {
        if let Some(request_key) = request_key {
            update_entry(&mut self.offered, request_key, |offered| *offered += amount);
        }
    }

    pub(super) fn record_returned(&mut self, request_key: &Option<RequestKey>, amount: Resources) {
        if let Some(request_key) = request_key {
            update_entry(&mut self.offered, request_key, |offered| *offered -= amount);
        }
    }

    /// Subtracts the `amount` of an accepted offer from the request `request_key`.
    pub(super) fn record_used(&mut self, request_key: &Option<RequestKey>, amount: Resources) {
        if let (Some(requests), Some(request_key)) = (&mut self.requests, request_key) {
            update_entry(requests, request_key, |remaining| *remaining -= amount);
        }
        self.penalty = INITIAL_PENALTY;
        self.reset_backoff();
    }

    /// Filters out offers of `agent` that are contained in `refused`, for `duration`. A zero `duration` applies an
    /// exponential backoff instead.
    pub(super) fn add_filter(&mut self, now: Instant, agent: AgentId, refused: Resources, duration: Duration) {
        let is_backoff = duration.is_zero();
        let expires_at = now + if is_backoff { self.backoff } else { duration };
        if is_backoff {
            self.backoff = (self.backoff * 2).min(MAX_BACKOFF);
        }
        self.penalty = INITIAL_PENALTY;
        self.filters.entry(agent).or_default().push(OfferFilter { refused, expires_at, is_backoff });
    }

    /// Withholds `agent` from the framework after it let an offer expire. Otherwise the framework, which has the lowest
    /// share, would immediately be offered the same resources again.
    pub(super) fn penalize_expired_offer(&mut self, now: Instant, agent: AgentId) {
        let filter = OfferFilter { refused: super::UNLIMITED, expires_at: now + self.penalty, is_backoff: false };
        self.penalty = (self.penalty * 2).min(MAX_PENALTY);
        self.filters.entry(agent).or_default().push(filter);
    }

    /// Ends the framework's suppression, and clears its filters.
    pub fn revive_offers(&mut self) {
        self.is_suppressed = false;
        self.filters.clear();
        self.reset_backoff();
    }

    fn reset_backoff(&mut self) {
        self.backoff = INITIAL_BACKOFF;
        self.retain_filters(|filter| !filter.is_backoff);
    }

    pub(super) fn expire_filters(&mut self, now: Instant) {
        self.retain_filters(|filter| now < filter.expires_at);
    }

    pub(super) fn get_next_filter_expiry(&self) -> Option<Instant> {
        self.filters.values().flatten().map(|filter| filter.expires_at).min()
    }

    fn retain_filters(&mut self, predicate: impl Fn(&OfferFilter) -> bool) {
        self.filters.retain(|_, filters| {
            filters.retain(&predicate);
            !filters.is_empty()
        });
    }
}
