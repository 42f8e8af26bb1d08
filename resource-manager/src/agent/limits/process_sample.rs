//! What one tick of the resource monitor observes of a process.

use super::memory_usage::{estimate_mapped_bytes, measure_bytes};
use crate::agent::os::process_tree::ProcessStat;
use crate::agent_protocol::ProcessId;
use firesteel_protocol::AppId;
use std::time::Duration;

/// The interval between two samples.
pub const TICK_INTERVAL: Duration = Duration::from_millis(100);

/// One process that the master launched, with all of its descendants.
pub struct ProcessTree {
    pub id: ProcessId,
    pub app: AppId,
    pub processes: Vec<ProcessStat>,
    /// Whether the tree has been killed for its memory usage, and is still exiting.
    pub is_out_of_memory: bool,
    /// The size of the tree's memfds and `/dev/shm` files, as of the latest scan.
    pub shared_file_bytes: u64,
}

impl ProcessTree {
    pub fn list_pids(&self) -> Vec<u32> {
        self.processes.iter().map(|process| process.pid).collect()
    }

    pub fn estimate_memory_bytes(&self) -> u64 {
        self.shared_file_bytes + self.processes.iter().map(|process| estimate_mapped_bytes(process.pid)).sum::<u64>()
    }

    /// Returns the memory usage with each shared page counted once. This is slow, so it only confirms an estimate.
    pub fn measure_memory_bytes(&self) -> u64 {
        measure_bytes(&self.list_pids())
    }
}
