//! The agent's side of the protocol with its master: registration, reports, heartbeats, address probes and drains.

pub mod batch_job;
pub mod connection;
pub mod heartbeat;
pub mod probe;
pub mod process_registry;
mod replaceable_drivers;
pub mod report_queue;
