//! Computes the number of additional agents that the waiting clients could use.

use super::allocation_cycle::{DRIVER_MEMORY_DIVISOR, is_below_driver_limit};
use super::{Allocator, DEFAULT_DRIVER_RESOURCES, Demand};
use firesteel_protocol::Resources;
use std::collections::BTreeMap;

impl Allocator {
    /// Returns how many more agents with `agent_size` are needed. Demand that exceeds a limit, or a driver that would
    /// not fit on such an agent, does not count.
    pub fn count_required_agents(&self, agent_size: Resources) -> usize {
        let has_no_open_agent = self.agents.values().all(|agent_resources| agent_resources.is_closed);
        let (mut total_demand, mut queued_driver_count, mut tenant_states) = (Resources::NONE, 0_u64, BTreeMap::new());
        for (id, client) in &self.clients {
            let top_level_group = self.sorter.get_top_level_group(*id);
            let running_driver_count = self.driver_counts.get(&top_level_group).copied().unwrap_or(0);
            let (tenant_quota, tenant_driver_count) = tenant_states
                .entry(top_level_group)
                .or_insert_with(|| (self.sorter[top_level_group].get_remaining_quota(), running_driver_count));
            let remaining_quota = self.sorter.get_remaining_quota(*id).capped_at(*tenant_quota);
            let can_start_driver =
                is_below_driver_limit(*tenant_driver_count, self.sorter[top_level_group].policy.limit);
            let requested = match &client.demand {
                Demand::Driver(required)
                    if agent_size.capped_at(remaining_quota).contains(*required) && can_start_driver =>
                {
                    (queued_driver_count, *tenant_driver_count) = (queued_driver_count + 1, *tenant_driver_count + 1);
                    *required
                }
                // A framework without explicit requests counts only while no agent accepts work. Otherwise it would
                // keep the pool at its maximum size indefinitely.
                Demand::Framework(demand)
                    if demand.has_unbounded_demand()
                        && !demand.holds_leases()
                        && !demand.is_suppressed
                        && has_no_open_agent =>
                {
                    DEFAULT_DRIVER_RESOURCES.capped_at(remaining_quota)
                }
                Demand::Framework(demand)
                    if remaining_quota.cpu_millis >= Resources::MILLIS_PER_CORE
                        && remaining_quota.memory_millis > 0 =>
                {
                    let cpu_millis =
                        remaining_quota.cpu_millis - remaining_quota.cpu_millis % Resources::MILLIS_PER_CORE;
                    demand.get_unmet_cpu_request().capped_at(Resources { cpu_millis, ..remaining_quota })
                }
                _ => continue,
            };
            *tenant_quota -= requested;
            total_demand += requested;
        }
        let driver_memory_millis = queued_driver_count * DEFAULT_DRIVER_RESOURCES.memory_millis * DRIVER_MEMORY_DIVISOR;
        let count_by_memory = total_demand.memory_millis.max(driver_memory_millis).div_ceil(agent_size.memory_millis);
        total_demand.cpu_millis.div_ceil(agent_size.cpu_millis).max(count_by_memory) as usize
    }
}
