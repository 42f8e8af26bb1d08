//! The agent pools of `firesteel autoscale`: the last report of each, and how many agents it should add.

use super::MasterState;
use firesteel_protocol::api::{Pool, Shortfall};
use firesteel_protocol::sanitize_text;
use std::time::{Duration, Instant};

/// A pool is listed for this long after its last report. A call to its cluster manager can take half of this time.
const POOL_REPORT_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_ERROR_CHARS: usize = 1000;

pub struct PoolReport {
    pool: Pool,
    expires_at: Instant,
}

impl MasterState {
    pub fn iter_live_pools(&self) -> impl Iterator<Item = &Pool> {
        self.pools.values().filter(|report| self.now < report.expires_at).map(|report| &report.pool)
    }

    pub fn handle_pool_report(&mut self, mut pool: Pool) -> Shortfall {
        let agents = self.allocator.count_required_agents(pool.job_resources);
        pool.status_message = pool.status_message.map(|error| sanitize_text(&error, MAX_ERROR_CHARS));
        self.pools.retain(|_, report| self.now < report.expires_at);
        self.pools.insert(pool.name.clone(), PoolReport { pool, expires_at: self.now + POOL_REPORT_TIMEOUT });
        Shortfall { agents, joined: self.agents.values().filter_map(|agent| agent.registration.job.clone()).collect() }
    }

    pub fn remove_pool(&mut self, name: &str) {
        self.pools.remove(name);
    }
}
