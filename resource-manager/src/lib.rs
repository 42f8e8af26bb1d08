//! The resource manager: a master that offers CPU and memory, and agents that run processes. It is independent of RDDs.

pub mod agent;
#[doc(hidden)] // Public only for the simulator.
pub mod agent_protocol;
#[doc(hidden)] // Public only for the benchmark and the simulator.
pub mod allocator;
pub mod autoscale;
pub mod config;
mod logs;
pub mod master;
mod programs;
mod web;
