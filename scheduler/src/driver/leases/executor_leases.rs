//! The app's executor on one agent, and its leases. A lease is removed from these lists as soon as its release starts.

use crate::dag::Demand;
use firesteel_executor::leases::HEARTBEAT_INTERVAL;
use firesteel_executor::messages::ExecutorId;
use firesteel_protocol::config::Config;
use firesteel_protocol::leases::{CPU_LEASE, EXECUTOR_OVERHEAD};
use firesteel_protocol::{Cpus, Resources, Size, TaskId};
use std::time::{Duration, Instant};

/// A core is released after it has been idle this long, which covers the gap between two consecutive jobs.
pub const CORE_IDLE_TIMEOUT: Duration = Duration::from_millis(100);

pub struct ExecutorLeases {
    pub executor: ExecutorId,
    pub host: String,
    pub is_connected: bool,
    pub missed_heartbeats: u32,
    pub cpu_leases: Vec<TaskId>,
    pub memory_leases: Vec<(TaskId, Resources)>,
    pub memory_demand: Resources,
    pub idle_since: Option<Instant>,
    idle_cores: Option<IdleCores>,
}

/// At least `core_count` cores have been idle continuously since `since`.
#[derive(Clone, Copy)]
struct IdleCores {
    since: Instant,
    core_count: usize,
}

impl ExecutorLeases {
    pub fn new(executor: ExecutorId, host: String) -> Self {
        let (is_connected, missed_heartbeats, cpu_leases, memory_leases, memory_demand, idle_since, idle_cores) =
            Default::default();
        Self {
            executor,
            host,
            is_connected,
            missed_heartbeats,
            cpu_leases,
            memory_leases,
            memory_demand,
            idle_since,
            idle_cores,
        }
    }

    pub fn has_timed_out(&self, config: &Config) -> bool {
        HEARTBEAT_INTERVAL * self.missed_heartbeats >= config.executor_heartbeat_timeout
    }

    pub fn list_leases(&self) -> impl Iterator<Item = &TaskId> {
        self.cpu_leases.iter().chain(self.memory_leases.iter().map(|(lease, _)| lease))
    }

    pub fn get_core_demand(&self, demand: &Demand) -> usize {
        demand.by_executor.get(&self.executor).copied().unwrap_or(0)
    }

    /// Returns the memory that the executor needs independently of its CPU leases. The part of `memory_per_core` that
    /// exceeds a CPU lease is held in memory leases, which the master can revoke for other apps.
    pub fn compute_memory_demand(&self, config: &Config) -> Resources {
        let extra_bytes_per_core = config.memory_per_core.saturating_sub(CPU_LEASE.memory().0);
        let extra_memory = Resources::from_amounts(Cpus(0), Size(extra_bytes_per_core * self.cpu_leases.len() as u64));
        let minimum = EXECUTOR_OVERHEAD + extra_memory;
        if minimum.contains(self.memory_demand) { minimum } else { self.memory_demand }
    }

    /// Returns the memory that is allocated to the executor independently of its cores.
    pub fn get_allocated_memory(&self) -> Resources {
        EXECUTOR_OVERHEAD + self.memory_leases.iter().map(|(_, memory)| *memory).sum()
    }

    /// Removes and returns the leases that satisfy an inverse offer: CPU leases if `requested` includes CPUs, and
    /// memory leases otherwise.
    pub fn take_revoked_leases(&mut self, mut requested: Resources) -> Vec<TaskId> {
        if requested.cpu_millis > 0 {
            return self.take_cpu_leases(requested.cpu_millis.div_ceil(CPU_LEASE.cpu_millis) as usize);
        }
        let mut revoked_leases = Vec::new();
        while requested != Resources::NONE
            && let Some((lease, memory)) = self.memory_leases.pop()
        {
            requested -= memory;
            revoked_leases.push(lease);
        }
        revoked_leases
    }

    fn take_cpu_leases(&mut self, count: usize) -> Vec<TaskId> {
        self.cpu_leases.split_off(self.cpu_leases.len().saturating_sub(count))
    }

    /// Removes and returns the CPU leases that have been idle for `CORE_IDLE_TIMEOUT`, and the memory leases that
    /// exceed the memory demand.
    pub fn take_unused_leases(&mut self, now: Instant, demand: &Demand, config: &Config) -> Vec<TaskId> {
        let current_idle_count =
            self.cpu_leases.len().saturating_sub(self.get_core_demand(demand) + demand.any_executor);
        let mut idle = self.idle_cores.unwrap_or(IdleCores { since: now, core_count: current_idle_count });
        idle.core_count = idle.core_count.min(current_idle_count);
        let mut unused_leases = Vec::new();
        if now >= idle.since + CORE_IDLE_TIMEOUT {
            unused_leases = self.take_cpu_leases(idle.core_count);
            idle = IdleCores { since: now, core_count: current_idle_count - idle.core_count };
        }
        self.idle_cores = Some(idle).filter(|idle| idle.core_count > 0);

        while let Some((_, memory)) = self.memory_leases.last()
            && (self.get_allocated_memory() - *memory).contains(self.compute_memory_demand(config))
        {
            unused_leases.extend(self.memory_leases.pop().map(|(lease, _)| lease));
        }
        unused_leases
    }

    /// Returns when the idle cores are due for release.
    pub fn get_release_deadline(&self) -> Option<Instant> {
        self.idle_cores.map(|idle| idle.since + CORE_IDLE_TIMEOUT)
    }
}
