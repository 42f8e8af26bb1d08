//! Determines the agent's resources, and enforces CPU weights and memory limits through cgroups or by polling.

pub mod cgroups;
mod cpu_throttle;
pub mod host_resources;
mod memory_usage;
mod process_sample;
pub mod resource_monitor;
