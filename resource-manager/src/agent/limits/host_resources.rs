//! Determines the resources that an agent offers from its configuration and its host.

use crate::config::{AgentConfig, MIN_APP_RESOURCES};
use anyhow::{Context, ensure};
use firesteel_protocol::{Cpus, Resources, Size, get_machine_memory};

const MIB: u64 = 1 << 20;

/// Returns the resources of one agent. A resource that `config` does not set is this host's, divided by `agent_count`.
pub fn compute_agent_resources(config: &AgentConfig, agent_count: u64) -> anyhow::Result<Resources> {
    let cpus = match config.cpus {
        Some(cpus) => cpus,
        None => {
            Cpus((std::thread::available_parallelism()?.get() as u64 / agent_count).max(1) * Resources::MILLIS_PER_CORE)
        }
    };
    let memory = match config.mem {
        Some(memory) => memory,
        None => {
            let total_bytes = get_machine_memory().context("cannot determine this host's memory size; give --mem")?.0;
            let system_reserve_bytes = (total_bytes / 4).min(1024 * MIB);
            Size((total_bytes - system_reserve_bytes) / agent_count / MIB * MIB)
        }
    };
    let resources = Resources::from_amounts(cpus, memory);
    ensure!(
        resources.contains(MIN_APP_RESOURCES),
        "an agent with {resources} could run no app; give it at least {MIN_APP_RESOURCES} with --cpus and --mem"
    );
    Ok(resources)
}
