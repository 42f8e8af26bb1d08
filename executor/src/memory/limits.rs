//! How the memory that an app may use on one machine is divided.

use firesteel_protocol::leases::CPU_LEASE;
use firesteel_protocol::{MEMORY_LIMIT_VARIABLE, get_machine_memory};

/// The fraction of memory for blocks. The rest covers errors in their size estimates, and allocator overhead.
pub(crate) const STORAGE_FRACTION: f64 = 0.75;

/// The bytes that an app may use on one machine, and the limits that follow from them.
#[derive(Clone, Copy)]
pub struct MemoryLimits(pub u64);

impl MemoryLimits {
    /// Returns the limit that this process's agent has set, or the machine's memory if there is none.
    pub fn for_current_process() -> Self {
        let agent_limit = std::env::var(MEMORY_LIMIT_VARIABLE).ok().and_then(|size| size.parse().ok());
        Self(agent_limit.or_else(get_machine_memory).map_or(u64::MAX, |size| size.0))
    }

    /// Returns the memory for blocks and execution memory, after the working memory of `task_count` tasks.
    pub fn shared_memory_bytes(self, task_count: u64) -> u64 {
        ((self.0 as f64 * STORAGE_FRACTION) as u64).saturating_sub(task_count * CPU_LEASE.memory().0).max(self.0 / 8)
    }

    /// Returns the resident size above which an executor frees memory. The rest is for a driver on the same machine,
    /// and for growth between checks.
    pub(crate) fn high_watermark_bytes(self, task_count: u64) -> u64 {
        (self.0 - self.0 / 8).saturating_sub((1 + task_count) * (20 << 20)).max(self.0 / 2)
    }

    /// Returns what a task may hold before it allocates execution memory. The rest of its working memory is for
    /// buffers.
    pub(crate) fn task_memory_bytes(self) -> u64 {
        (self.0 / 16).min(24 << 20)
    }

    /// Returns the total capacity of the shuffle buffers that a thread may retain between tasks.
    pub(crate) fn max_retained_buffer_bytes(self) -> usize {
        (self.0 / 16).min(24 << 20) as usize
    }

    /// Returns the size limit of a value that cannot spill, such as one key's group. Growing or sending the value needs
    /// a second copy.
    pub(crate) fn max_unspillable_bytes(self) -> u64 {
        self.0 / 4
    }

    /// Returns the size limit of the unspillable values of all tasks together.
    pub(crate) fn max_total_unspillable_bytes(self) -> u64 {
        self.0 / 3
    }

    /// Returns the size limit of a job's result. The driver may share its machine with an executor that is at its
    /// limit.
    pub fn max_result_bytes(self) -> u64 {
        self.0 / 5
    }
}
