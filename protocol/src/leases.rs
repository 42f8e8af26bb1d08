//! The sizes of leases, on which the allocator, drivers and executors must agree.

use crate::Resources;

/// The fixed resource overhead of an executor process.
pub const EXECUTOR_OVERHEAD: Resources = Resources::new(0, 32);
/// The resources of one CPU lease: a core, and one task's working memory.
pub const CPU_LEASE: Resources = Resources::new(1, 64);
/// The maximum resources of one memory lease, which holds blocks.
pub const MEMORY_LEASE: Resources = Resources::new(0, 256);
