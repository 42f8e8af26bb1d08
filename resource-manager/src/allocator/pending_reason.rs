//! Determines why a client is still pending, for display. Allocation does not use the result.

use super::allocation_cycle::{get_size_key, is_below_driver_limit};
use super::{Allocator, ClientId, DEFAULT_DRIVER_RESOURCES, Demand};
use firesteel_protocol::{AgentId, AppId, Resources};
use std::collections::BTreeMap;

/// The reason why a client does not get the resources that it requires.
#[derive(PartialEq, Debug)]
pub enum PendingReason {
    /// No agent accepts new work.
    NoAgent,
    /// The request exceeds the total of every agent that accepts new work. `largest` is the largest of those totals.
    TooLarge { largest: Resources },
    /// The request would exceed the `limit` of the top-level `group`, which already has `allocated`.
    GroupLimit { group: String, limit: Resources, allocated: Resources },
    /// The request would exceed the app's own `limit`.
    AppLimit { limit: Resources },
    /// The guarantees of groups other than `group` leave only `available`.
    Guarantees { group: String, available: Resources },
    /// Drivers already use their maximum fraction of each agent's memory or, if `limit` is set, of that top-level
    /// group's limit.
    TooManyDrivers { limit: Option<(String, Resources)> },
    /// The resources are in use. Of the agents that are large enough, `agent` has the smallest deficit, and has `free`.
    InUse { agent: AgentId, free: Resources },
    /// The resources are free, but reserved for a request with higher priority.
    Reserved,
}

impl Allocator {
    /// Returns the resources that client `id` requires and the reason why it does not get them. Applies only to a
    /// queued driver, and to a framework that requests cores and has none.
    pub fn find_pending_reason(&self, id: ClientId) -> Option<(Resources, PendingReason)> {
        let (required, is_driver) = match &self.clients[&id].demand {
            Demand::Driver(required) => (*required, true),
            Demand::Framework(demand) if demand.requests_cores() && self.sorter[id].allocated.cpu_millis == 0 => {
                (Resources::new(1, 0) + DEFAULT_DRIVER_RESOURCES, false)
            }
            _ => return None,
        };
        let open_agents = self.agents.iter().filter(|(_, agent_resources)| !agent_resources.is_closed);
        let Some(largest) = open_agents
            .clone()
            .map(|(_, agent_resources)| agent_resources.total)
            .max_by_key(|total| get_size_key(*total))
        else {
            return Some((required, PendingReason::NoAgent));
        };
        let large_enough_agents = open_agents.filter(|(_, agent_resources)| agent_resources.total.contains(required));
        if large_enough_agents.clone().next().is_none() {
            return Some((required, PendingReason::TooLarge { largest }));
        }
        if let Some(reason) = self.find_policy_reason(id, required, is_driver) {
            return Some((required, reason));
        }
        let candidates = large_enough_agents
            .filter(|(_, agent_resources)| !is_driver || self.can_start_driver(&self.sorter, id, agent_resources));
        let reason =
            match candidates.min_by_key(|(_, agent_resources)| get_size_key(required - agent_resources.get_free())) {
                None => PendingReason::TooManyDrivers { limit: None },
                Some((agent, agent_resources)) if !agent_resources.get_free().contains(required) => {
                    PendingReason::InUse { agent: agent.clone(), free: agent_resources.get_free() }
                }
                // A framework that has declined the free resources is not waiting for another client.
                Some(_) if !is_driver && !self.has_queued_driver() => return None,
                Some(_) => PendingReason::Reserved,
            };
        Some((required, reason))
    }

    fn has_queued_driver(&self) -> bool {
        self.clients.values().any(|client| matches!(client.demand, Demand::Driver(_)))
    }

    fn find_policy_reason(&self, id: ClientId, required: Resources, is_driver: bool) -> Option<PendingReason> {
        let get_group_name = || self.clients[&id].group.split('/').next().unwrap_or_default().to_string();
        let top_level_group = self.sorter.get_top_level_group(id);
        let limit = self.sorter[top_level_group].policy.limit;
        let app = &self.sorter[self.sorter[id].parent?];
        let available = self.get_unguaranteed_resources(&self.sorter, id);
        let driver_count = self.driver_counts.get(&top_level_group).copied().unwrap_or(0);
        if !app.get_remaining_quota().contains(required) {
            Some(PendingReason::AppLimit { limit: app.policy.limit })
        } else if !self.sorter[top_level_group].get_remaining_quota().contains(required) {
            Some(PendingReason::GroupLimit {
                group: get_group_name(),
                limit,
                allocated: self.sorter[top_level_group].allocated,
            })
        } else if !available.contains(required) {
            Some(PendingReason::Guarantees { group: get_group_name(), available })
        } else if is_driver && !is_below_driver_limit(driver_count, limit) {
            Some(PendingReason::TooManyDrivers { limit: Some((get_group_name(), limit)) })
        } else {
            None
        }
    }

    /// Returns the resources that each app uses on `agent`.
    pub fn sum_app_usage_on(&self, agent: &AgentId) -> BTreeMap<&AppId, Resources> {
        let mut usage = BTreeMap::new();
        for client in self.clients.values() {
            if let Some(used) = client.usage.get(agent) {
                *usage.entry(&client.identity.app).or_default() += *used;
            }
        }
        usage
    }
}
