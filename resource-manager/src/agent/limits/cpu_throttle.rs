//! Enforces CPU weights without cgroups.

use super::process_sample::{ProcessTree, TICK_INTERVAL};
use crate::agent::AgentState;
use crate::agent::os::process_tree::ProcessStat;
use crate::agent_protocol::ProcessId;
use rustix::process::Signal;
use std::collections::BTreeMap;

/// The maximum number of consecutive ticks for which a tenant is stopped, so that its executors do not time out.
const MAX_STOPPED_TICKS: u32 = 30;

/// While the CPUs are saturated, stops for one tick the tenants that have used more than their weighted share.
#[derive(Default)]
pub struct CpuThrottle {
    cpu_ticks: BTreeMap<ProcessId, u64>,
    /// For each busy tenant, its weighted CPU seconds in excess of those of the busy tenant that has used the least.
    usage_surpluses: BTreeMap<String, f64>,
    /// The stopped tenants, each with the number of consecutive ticks for which it has been stopped.
    stopped: BTreeMap<String, u32>,
}

#[derive(Default)]
struct TenantCpuUsage<'a> {
    cpu_seconds: f64,
    weight: f64,
    processes: Vec<&'a ProcessStat>,
}

impl CpuThrottle {
    pub fn throttle_tenants(&mut self, agent: &AgentState, trees: &[ProcessTree]) {
        let apps = agent.apps.lock();
        let previous_cpu_ticks = std::mem::take(&mut self.cpu_ticks);
        let mut tenants = BTreeMap::<&str, TenantCpuUsage>::new();
        for tree in trees {
            let Some(app) = apps.get(&tree.app) else { continue };
            let ticks: u64 = tree.processes.iter().map(|process| process.cpu_ticks).sum();
            self.cpu_ticks.insert(tree.id, ticks);
            let usage = tenants.entry(&app.tenant.name).or_default();
            usage.cpu_seconds += ticks.saturating_sub(*previous_cpu_ticks.get(&tree.id).unwrap_or(&ticks)) as f64
                / rustix::param::clock_ticks_per_second() as f64;
            usage.weight = app.tenant.weight;
            usage.processes.extend(&tree.processes);
        }

        let is_busy = |name: &str, usage: &TenantCpuUsage| {
            self.stopped.contains_key(name)
                || usage.cpu_seconds > TICK_INTERVAL.as_secs_f64() / 4.0
                || usage.processes.iter().any(|process| process.is_runnable)
        };
        let busy_tenants = tenants.iter().filter(|(name, usage)| is_busy(name, usage));
        let mut surpluses = BTreeMap::from_iter(busy_tenants.map(|(name, usage)| {
            (name.to_string(), self.usage_surpluses.get(*name).unwrap_or(&0.0) + usage.cpu_seconds / usage.weight)
        }));
        let min_surplus = surpluses.values().copied().fold(f64::INFINITY, f64::min);
        // The surplus is capped, so that a tenant is not penalized for long after using cores that were idle.
        let cores = agent.registration.resources.cpu_millis as f64 / 1000.0;
        for (name, surplus) in &mut surpluses {
            let max_surplus = 10.0 * TICK_INTERVAL.as_secs_f64() * cores / tenants[name.as_str()].weight;
            *surplus = (*surplus - min_surplus).min(max_surplus);
        }

        let used_cores = tenants.values().map(|usage| usage.cpu_seconds).sum::<f64>() / TICK_INTERVAL.as_secs_f64();
        let host_cores = std::thread::available_parallelism().map_or(1.0, |cores| cores.get() as f64);
        let is_saturated = used_cores >= 0.7 * cores.min(host_cores);
        let tenants_over_share =
            surpluses.iter().filter(|(_, surplus)| is_saturated && **surplus > TICK_INTERVAL.as_secs_f64());
        let ticks = tenants_over_share.map(|(name, _)| (name.clone(), self.stopped.get(name).unwrap_or(&0) + 1));
        let stopped = BTreeMap::from_iter(ticks.filter(|(_, ticks)| *ticks <= MAX_STOPPED_TICKS));
        for (name, usage) in &tenants {
            let [was_stopped, is_stopped] = [&self.stopped, &stopped].map(|names| names.contains_key(*name));
            if was_stopped || is_stopped {
                for process in &usage.processes {
                    process.send_signal(if is_stopped { Signal::STOP } else { Signal::CONT });
                }
            }
        }
        self.usage_surpluses = surpluses;
        self.stopped = stopped;
    }
}
